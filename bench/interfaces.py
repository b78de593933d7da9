"""Each way to call a loss, against the same written by hand, which checks nothing."""

import itertools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jaxobj as jo
from bench import peers
from bench.timing import OURS, Contender, Row, jitted, race

_REPEATS = 200  # of a tiny case in one scan, so that dispatch does not drown it


def _ways(entry: peers.Entry, rival: Callable) -> dict[str, tuple[Callable, Callable]]:
    """Pairs of functions of (prediction, target, mask, weight)."""

    def peer(p, y):
        return rival(jax.tree.map(lambda x: x.astype(jnp.float32), p), y)

    def reduced(p, y, *_):
        return jo.reduce_loss(entry.ours, p, y)

    def mean(p, y, *_):
        return peer(p, y).mean()

    def by_hand(p, y, mask, weight):
        return (jnp.where(mask, peer(p, y), 0) * weight).sum() / (weight * mask).sum()

    def mapped(fn):
        return lambda *args: jax.vmap(fn)(*jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]), args))

    grad = jax.value_and_grad
    return {
        "reduce_loss": (grad(reduced), grad(mean)),
        "alone": (grad(lambda p, y, *_: entry.ours(p, y).mean()), grad(mean)),
        "value only": (reduced, mean),
        "masked": (
            grad(lambda p, y, mask, _: jo.reduce_loss(entry.ours, p, y, mask=mask)),
            grad(lambda p, y, mask, _: peer(p, y).mean(where=mask)),
        ),
        "weighted": (grad(lambda p, y, m, w: jo.reduce_loss(entry.ours, p, y, mask=m, weight=w)), grad(by_hand)),
        "vmap": (mapped(grad(reduced)), mapped(grad(mean))),
        "bfloat16": (grad(reduced), grad(mean)),
        "eager": (reduced, mean),
    }


def _bfloat16(x):
    """Rounded, and moved off the hinge's kink, where optax takes a slope of ½ and jaxobj 0."""
    x = x.astype(jnp.bfloat16)
    return np.where(abs(x) == 1, x / 2, x).astype(jnp.bfloat16)


def _contender(fn: Callable, args: tuple, way: str, small: bool) -> Contender:
    if way == "eager":
        return Contender(lambda: fn(*args))
    if not small:
        return jitted(fn, *args)
    stacked = jax.tree.map(lambda x: jnp.stack([x] * _REPEATS), args)
    return jitted(lambda args: jax.lax.map(lambda x: fn(*x), args), stacked)


def interfaces(full: bool) -> Iterator[Row]:
    names = peers.ALL if full else ["binary_cross_entropy", "cross_entropy"]
    for name, small in itertools.product(names, (False, True)):
        entry, rng = peers.ALL[name], np.random.default_rng(1)
        shape = [[(1_500_000,), (32,)], [(5_000, 300), (32, 7)]][entry.has_classes][small]
        p, y = entry.data(rng, shape)
        ways = {rival: _ways(entry, loss) for rival, loss in peers.rivals(name).items()}
        for way, (ours, _) in ways["jax"].items():
            narrow = jax.tree.map(_bfloat16, p) if way == "bfloat16" else p
            args = jax.device_put((narrow, y, rng.random(shape[0]) < 0.7, rng.random(shape[0], np.float32)))
            fns = {OURS: ours} | {rival: pairs[way][1] for rival, pairs in ways.items()}
            contenders = {who: _contender(fn, args, way, small) for who, fn in fns.items()}
            yield race("interfaces", f"{name} {shape}, {way}", contenders, tolerance=1e-2, rounds=5)
