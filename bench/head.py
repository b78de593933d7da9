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


def cases(tokens: int, features: int, classes: int, masked: float, dtype, tiles=(None,)) -> Iterator[Row]:
    keys, rng = jax.random.split(jax.random.key(0)), np.random.default_rng(0)
    layer = (
        jax.random.normal(keys[0], (tokens, features), dtype),
        jax.random.normal(keys[1], (features, classes), dtype),
    )
    layer = layer[0], layer[1] * features**-0.5
    labels = jnp.asarray(np.where(rng.permutation(tokens) < masked * tokens, -100, rng.integers(classes, size=tokens)))
    rivals = {
        name: jitted(jax.value_and_grad(loss), layer, labels)
        for name, loss in [("optax", _whole), ("chunked", _chunked)]
    }
    rivals["square"], operations = _square(dtype)
    if tiles == (None,) and load_torch():
        rivals["torch"] = torch_contender(_torch, (layer[0], np.asfortranarray(layer[1])), labels)
    needed = 6 * int((labels >= 0).sum()) * features * classes
    for tile in tiles:
        name = f"{tokens} x {features} x {classes} {np.dtype(dtype)}, {masked:.0%} masked" + f", tile {tile}" * bool(
            tile
        )
        ours = jitted(jax.value_and_grad(functools.partial(_ours, tile=tile)), layer, labels)
        row = race("head", name, {OURS: ours} | rivals, tolerance=3e-3 if dtype == jnp.float32 else 3e-2, rounds=3)
        share = row.ratios.pop("square") * needed / operations
        row.note = f"{needed / row.seconds[OURS] / 1e9:.0f} GFLOP/s, {share:.0%} of a square product's rate"
        yield row


def head(full: bool) -> Iterator[Row]:
    shapes = [(3000, 128, 30011)] + [(4096, 128, 32768), (2048, 768, 50257), (3072, 256, 5000)] * full
    for shape in shapes:
        for masked in 0, 0.6:
            yield from cases(*shape, masked, jnp.float32)
    if jax.default_backend() != "cpu":
        for masked in 0, 0.6:
            yield from cases(*LARGE, masked, jnp.bfloat16)
