"""LinearHead against whole logits: value and gradient in the hidden states and the kernel."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxobj as jo
from bench.losses import load_torch, torch_contender
from bench.timing import OURS, Row, jitted, race

LARGE = (16384, 4096, 128256)


def _ours(layer, labels):
    return jo.reduce_loss(jo.cross_entropy, jo.LinearHead(*layer), labels, mask=labels >= 0)


def _whole(layer, labels):
    logits = jnp.dot(*layer, preferred_element_type=jnp.float32)
    values = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
    return values.mean(where=labels >= 0)


def _products(layer, labels):
    """The three products alone, in tiles, since writing all the logits would be slower."""
    hidden, kernel = layer

    def tile(total, rows):
        logits = rows @ kernel
        return total + jax.lax.optimization_barrier(rows.T) @ logits, logits @ kernel.T

    size = math.gcd(len(hidden), 256 if jax.default_backend() == "cpu" else 4096)
    return jax.lax.scan(tile, jnp.zeros_like(kernel), hidden.reshape(-1, size, hidden.shape[1]))


def _torch(torch, layer, labels):
    options = torch.nn.LinearCrossEntropyOptions()
    return torch.nn.functional.linear_cross_entropy(layer[0], layer[1].T, labels, options=options)


def _case(tokens: int, features: int, classes: int, masked: float, dtype) -> Row:
    rng = np.random.default_rng(0)
    hidden, kernel = (rng.standard_normal(s, np.float32) for s in [(tokens, features), (features, classes)])
    layer = jnp.asarray(hidden, dtype), jnp.asarray(kernel / np.float32(features**0.5), dtype)
    labels = jnp.asarray(np.where(rng.permutation(tokens) < masked * tokens, -100, rng.integers(classes, size=tokens)))
    contenders = {
        OURS: jitted(jax.value_and_grad(_ours), layer, labels),
        "optax": jitted(jax.value_and_grad(_whole), layer, labels),
    }
    if not masked:
        contenders["floor"] = jitted(_products, layer, labels, checked=False)
    if load_torch():
        contenders["torch"] = torch_contender(_torch, (layer[0], np.asfortranarray(layer[1])), labels)
    name = f"{tokens} x {features} x {classes} {np.dtype(dtype)}, {masked:.0%} masked"
    return race("head", name, contenders, tolerance=3e-3 if dtype == jnp.float32 else 3e-2, rounds=3)


def head(full: bool) -> Iterator[Row]:
    cases = [(4096, 128, 32768, jnp.float32)] + [(2048, 768, 50257, jnp.float32), (3072, 256, 5000, jnp.float32)] * full
    cases += [(*LARGE, jnp.bfloat16)] * (jax.default_backend() != "cpu")
    for *shape, dtype in cases:
        for masked in 0, 0.6:
            yield _case(*shape, masked, dtype)
