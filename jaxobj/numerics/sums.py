"""Sums that take one pass over memory.

XLA's CPU backend writes the operand of an ordinary sum to memory first. A reduction of several operands at
once is instead fused with the code that produces them, so the terms never exist as an array.
"""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np

from jaxobj.numerics.devices import shard_count

_BLOCK = 4096  # Terms added in sequence: few enough to bound rounding, and blocks are shared among cores.
_SHORTEST_BLOCK = 32
_WORTH_FUSING = 1 << 15


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _fused(terms: tuple[jax.Array, ...], count: int) -> tuple[jax.Array, ...]:
    zeros = tuple(np.zeros((), x.dtype) for x in terms)
    axes = range(terms[0].ndim - count, terms[0].ndim)
    return jax.lax.reduce(terms, zeros, lambda a, b: tuple(map(operator.add, a, b)), tuple(axes))


@_fused.defjvp
def _fused_jvp(count: int, primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    return _fused(primals[0], count), tuple(t.sum(tuple(range(-count, 0))) for t in tangents[0])


def sums(*terms: jax.Array, last: int = 1) -> tuple[jax.Array, ...]:
    """Each of the terms, which have one shape, summed over its `last` axes."""
    shape, kept = terms[0].shape, terms[0].ndim - last
    axis, inner = len(shape), 1
    while axis > kept and inner * shape[axis - 1] <= _BLOCK:
        axis -= 1
        inner *= shape[axis]
    count = len(shape) - axis
    if axis > kept and 0 < inner < _SHORTEST_BLOCK:
        part = shape[axis - 1] // shard_count(terms[0], shape[axis - 1])
        block = next(n for n in range(_BLOCK // inner, 0, -1) if part % n == 0)
        shape = (*shape[: axis - 1], shape[axis - 1] // block, block, *shape[axis:])
        count, inner = count + 1, inner * block
    if terms[0].size >= _WORTH_FUSING and (axis == kept or inner >= _SHORTEST_BLOCK) and count:
        terms = tuple(x.reshape(shape) for x in terms)
        terms = _fused(terms, count) if len(terms) > 1 else (_fused_alone(terms[0], count),)
    return tuple(x.sum(tuple(range(kept, x.ndim))) for x in terms)


def _fused_alone(x: jax.Array, count: int) -> jax.Array:
    """One fused sum. It counts NaNs as well, because XLA turns a lone operand back into an ordinary sum."""
    total, nans = _fused((x, jnp.isnan(x).astype(x.dtype)), count)
    return total + jax.lax.stop_gradient(nans)


def total(x: jax.Array) -> jax.Array:
    """The sum of all entries."""
    return sums(x, last=x.ndim)[0]
