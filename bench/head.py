"""LinearHead against whole logits: value and gradient in the hidden states and the kernel."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxobj as jo
from bench.losses import load_torch, torch_contender
from bench.timing import OURS, Contender, Row, jitted, race

LARGE = (16384, 4096, 128256)


def _ours(layer, labels, tile=None):
    return jo.reduce_loss(jo.cross_entropy, jo.LinearHead(*layer, tile=tile), labels, mask=labels >= 0)


def _whole(layer, labels):
    logits = jnp.dot(*layer, preferred_element_type=jnp.float32)
    values = optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(labels, 0))
    return values.mean(where=labels >= 0)


def _chunked(layer, labels):
    """The usual way to save memory by hand: a scan over tiles, each of which is computed again for its gradient."""
    (hidden, kernel), size = layer, 256 if jax.default_backend() == "cpu" else 4096
    spare = -len(labels) % size
    tiles = jnp.pad(hidden, [(0, spare), (0, 0)]), jnp.pad(labels, (0, spare), constant_values=-1)

    @jax.checkpoint
    def tile(both):
        logits = jnp.dot(both[0], kernel, preferred_element_type=jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.maximum(both[1], 0)).sum(where=both[1] >= 0)

    return jax.lax.map(tile, [x.reshape(-1, size, *x.shape[1:]) for x in tiles]).sum() / (labels >= 0).sum()


def _square(dtype) -> tuple[Contender, int]:
    """A large square product, which shows the machine's rate, and its count of operations."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    x = jax.random.normal(jax.random.key(0), (side, side), dtype)
    return jitted(jnp.dot, x, x, checked=False), 2 * side**3


def _torch(torch, layer, labels):
    options = torch.nn.LinearCrossEntropyOptions()
    return torch.nn.functional.linear_cross_entropy(layer[0], layer[1].T, labels, options=options)


def case(tokens: int, features: int, classes: int, masked: float, dtype, tile: int | None = None) -> Row:
    rng = np.random.default_rng(0)
    hidden, kernel = (rng.standard_normal(s, np.float32) for s in [(tokens, features), (features, classes)])
    layer = jnp.asarray(hidden, dtype), jnp.asarray(kernel / np.float32(features**0.5), dtype)
    labels = jnp.asarray(np.where(rng.permutation(tokens) < masked * tokens, -100, rng.integers(classes, size=tokens)))
    contenders = {
        OURS: jitted(jax.value_and_grad(functools.partial(_ours, tile=tile)), layer, labels),
        "optax": jitted(jax.value_and_grad(_whole), layer, labels),
        "chunked": jitted(jax.value_and_grad(_chunked), layer, labels),
    }
    contenders["square"], operations = _square(dtype)
    if load_torch():
        contenders["torch"] = torch_contender(_torch, (layer[0], np.asfortranarray(layer[1])), labels)
    name = f"{tokens} x {features} x {classes} {np.dtype(dtype)}, {masked:.0%} masked" + f", tile {tile}" * bool(tile)
    row = race("head", name, contenders, tolerance=3e-3 if dtype == jnp.float32 else 3e-2, rounds=3)
    needed = 6 * int((labels >= 0).sum()) * features * classes
    share = row.ratios.pop("square") * needed / operations
    row.note = f"{needed / row.seconds[OURS] / 1e9:.0f} GFLOP/s, {share:.0%} of a square product's rate"
    return row


def head(full: bool) -> Iterator[Row]:
    cases = [(3000, 128, 30011, jnp.float32)]
    cases += [(*shape, jnp.float32) for shape in [(4096, 128, 32768), (2048, 768, 50257), (3072, 256, 5000)]] * full
    cases += [(*LARGE, jnp.bfloat16)] * (jax.default_backend() != "cpu")
    for *shape, dtype in cases:
        for masked in 0, 0.6:
            yield case(*shape, masked, dtype)
