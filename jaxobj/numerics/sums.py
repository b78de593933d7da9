"""Sums whose terms never exist as an array.

XLA's CPU backend writes the operand of an ordinary sum to memory first. A reduction of several operands is
instead fused with the code that produces them, and is vectorised if just one operand is floating-point. So
each sum is taken together with an integer count.
"""

import functools
import operator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.numerics.devices import shard_count

_BLOCK = 4096  # Terms added in sequence: few enough to bound rounding, and blocks are shared among cores.
_SHORTEST_BLOCK = 32
_WORTH_FUSING = 1 << 15


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _fused(x: Array, flags: Array | None, axes: tuple[int, ...]) -> tuple[Array, Array]:
    counted = (jnp.isnan(x) if flags is None else flags).astype(jnp.int32)
    zeros = np.zeros((), x.dtype), np.int32(0)
    value, count = jax.lax.reduce((x, counted), zeros, lambda a, b: tuple(map(operator.add, a, b)), axes)
    # XLA drops a count that nothing reads. Adding the number of NaNs changes no result.
    return (value + count.astype(x.dtype) if flags is None else value), count.astype(x.dtype)


@_fused.defjvp
def _fused_jvp(axes: tuple[int, ...], primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    value, count = _fused(*primals, axes)
    return (value, count), (tangents[0].sum(axes), jnp.zeros_like(count))


def _blocks(x: Array, kept: int) -> tuple[tuple[int, ...], int]:
    """A shape for x, and how many of its last axes make a block. None do, if fusing would not pay."""
    shape, axis, inner = x.shape, x.ndim, 1
    if x.size < _WORTH_FUSING:
        return shape, 0
    while axis > kept and inner * shape[axis - 1] <= _BLOCK:
        axis -= 1
        inner *= shape[axis]
    if axis == kept or inner >= _SHORTEST_BLOCK:
        return shape, x.ndim - axis
    part = shape[axis - 1] // shard_count(x, shape[axis - 1])
    block = next(n for n in range(_BLOCK // inner, 0, -1) if part % n == 0)
    if block * inner < _SHORTEST_BLOCK:
        return shape, 0
    return (*shape[: axis - 1], shape[axis - 1] // block, block, *shape[axis:]), x.ndim - axis + 1


@functools.partial(jax.jit, static_argnums=2)  # Called eagerly, `lax.reduce` would compile every time.
def total_and_count(x: Array, flags: Array | None, last: int) -> tuple[Array, Array]:
    """The sum of x over its `last` axes, and the number of `flags` that are set there."""
    kept = x.ndim - last
    shape, fused = _blocks(x, kept)
    if fused:
        block = tuple(range(len(shape) - fused, len(shape)))
        x, count = _fused(x.reshape(shape), None if flags is None else flags.reshape(shape), block)
    else:
        count = x if flags is None else flags.astype(x.dtype)
    axes = tuple(range(kept, x.ndim))
    return x.sum(axes), count.sum(axes)


def total(x: Array, last: int | None = None) -> Array:
    """The sum over the `last` axes, or over all."""
    return total_and_count(x, None, x.ndim if last is None else last)[0]


def member_mean(x: Array) -> Array:
    """The mean over a first axis that is short, such as an ensemble's members."""
    return _fused(x, None, (0,))[0] / len(x) if len(x) <= _SHORTEST_BLOCK else x.mean(0)


def row_sum(x: Array) -> Array:
    """The sum over the last axis, which is kept."""
    return total(x, 1)[..., None]


def row_sum_and_count(x: Array, flags: Array) -> tuple[Array, Array]:
    value, count = total_and_count(x, flags, 1)
    # Each result reads the other, so that XLA merges the value's copy of this pass with the slope's.
    return (value + 0 * count)[..., None], jnp.where(jnp.isnan(value), value, count)[..., None]
