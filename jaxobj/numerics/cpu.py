"""Tricks for XLA's CPU backend, each beside the plain form that every other platform gets.

The choice is made when a program is lowered, so it follows the platform that will run it and not the host.

The backend stores a value with several readers if it counts it as costly, such as a quotient, and does not
vectorise `log1p`. It also stores the terms of an ordinary sum. A reduction of several operands is instead fused
with the code that produces them, and is vectorised if only one of them is added as floating-point numbers.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.numerics.polynomials import horner
from jaxobj.sharding import is_sharded, shard_count

_Result = TypeVar("_Result")

_BLOCK = 4096  # Terms added in sequence: few enough to bound rounding, and blocks are shared among cores.
_SHORTEST_BLOCK = 32
_WORTH_FUSING = 1 << 15


def by_platform(*args: Any, cpu: Callable[..., _Result], default: Callable[..., _Result]) -> _Result:
    return jax.lax.platform_dependent(*args, cpu=cpu, default=default)


def _same(x: Any) -> Any:
    return x


@functools.cache
def _log1p_over_x(low: float, degree: int) -> list[float]:
    """The integral of an interpolant of 1/(1 + x) on [low, 1], so that the derivatives are good too."""
    x = low + (1 - low) * (1 + np.polynomial.chebyshev.chebpts2(degree + 1)) / 2  # with both ends
    slope = np.polynomial.Chebyshev.fit(x, 1 / (1 + x), degree)
    return slope.convert(kind=np.polynomial.Polynomial).integ().coef[1:].astype(float).tolist()


def _log1p_from(low: float, degree: int) -> Callable[[Array], Array]:
    @jax.custom_jvp
    def log1p(x: Array) -> Array:
        if x.dtype != jnp.float32:
            return jnp.log1p(x)
        return by_platform(x, cpu=lambda x: x * horner(_log1p_over_x(low, degree), x), default=jnp.log1p)

    log1p.defjvps(lambda tangent, _, x: tangent / (1 + x))
    return log1p


log1p_unit = _log1p_from(0, 8)
"""log(1 + x) for x in [0, 1]."""

log1p_near = _log1p_from(-0.5, 15)
"""log(1 + x) for x in [−½, 1]."""


def _newton_reciprocal(x: Array) -> Array:
    bits = jnp.maximum(0x7EF311C7 - jax.lax.bitcast_convert_type(x, jnp.int32), 0)
    guess = jax.lax.bitcast_convert_type(bits, x.dtype)
    for _ in range(2):  # The first guess is within 5%, and each step cubes the error.
        error = 1 - x * guess
        guess += guess * (error + error * error)
    return guess


@jax.custom_jvp
def reciprocal(x: Array) -> Array:
    """1/x for finite, normal x > 0."""
    return by_platform(x, cpu=_newton_reciprocal, default=jnp.reciprocal) if x.dtype == jnp.float32 else 1 / x


reciprocal.defjvps(lambda tangent, result, _: -tangent * result * result)


def unfused(x: Array) -> Array:
    """The result of a reduction, kept from pulling the formula that reads it into its own pass."""
    return by_platform(x, cpu=lambda x: jnp.where(jnp.isnan(x), jnp.nan, x), default=_same)


def stored(x: Array) -> Array:
    """A transposed operand, written out. Folded into its product, the transpose makes that three times slower."""
    return by_platform(x, cpu=jax.lax.optimization_barrier, default=_same)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _fused(x: Array, flags: Array | None, axes: tuple[int, ...]) -> tuple[Array, Array]:
    # JAX differentiates `reduce` only if each operand is a float that depends on x. So the count travels as the
    # bits of one, through a select that XLA removes.
    to_int = functools.partial(jax.lax.bitcast_convert_type, new_dtype=f"int{8 * x.dtype.itemsize}")
    to_float = functools.partial(jax.lax.bitcast_convert_type, new_dtype=x.dtype)
    counted = (jnp.isnan(x) if flags is None else flags).astype(f"int{8 * x.dtype.itemsize}")
    operands, zero = (x, jnp.where(True, to_float(counted), x)), np.zeros((), x.dtype)
    value, bits = jax.lax.reduce(
        operands, (zero, zero), lambda a, b: (a[0] + b[0], to_float(to_int(a[1]) + to_int(b[1]))), axes
    )
    count = to_int(bits).astype(x.dtype)
    # XLA drops a count that nothing reads. Adding the number of NaNs changes no result.
    return (value + count if flags is None else value), count


@_fused.defjvp
def _fused_jvp(axes: tuple[int, ...], primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    value, count = _fused(*primals, axes)
    return (value, count), (tangents[0].sum(axes), jnp.zeros_like(count))


def _is_worth_fusing(x: Array) -> bool:
    # JAX cannot differentiate `reduce` under explicit sharding.
    return x.size >= _WORTH_FUSING and not any(is_sharded(x, axis) for axis in range(x.ndim))


def _blocks(x: Array, kept: int) -> tuple[tuple[int, ...], int]:
    """A shape for x, and how many of its last axes make a block. None do, if fusing would not pay."""
    shape, axis, inner = x.shape, x.ndim, 1
    if not _is_worth_fusing(x):
        return shape, 0
    while axis > kept and inner * shape[axis - 1] <= _BLOCK:
        axis -= 1
        inner *= shape[axis]
    if axis == kept or inner >= _SHORTEST_BLOCK:
        return shape, x.ndim - axis
    part = shape[axis - 1] // shard_count(x, axis - 1)
    block = next(n for n in range(_BLOCK // inner, 0, -1) if part % n == 0)
    if block * inner < _SHORTEST_BLOCK:
        return shape, 0
    return (*shape[: axis - 1], shape[axis - 1] // block, block, *shape[axis:]), x.ndim - axis + 1


def sum_and_count(x: Array, flags: Array | None, last: int) -> tuple[Array, Array]:
    """The sum of x over its `last` axes, and the number of `flags` set there, which means nothing without any."""
    kept = x.ndim - last
    shape, fused = _blocks(x, kept)

    def plain(x: Array, counts: Array | None) -> tuple[Array, Array]:
        axes = tuple(range(kept, x.ndim))
        return x.sum(axes), (jnp.zeros_like(x) if counts is None else counts.astype(x.dtype)).sum(axes)

    def in_blocks(x: Array, flags: Array | None) -> tuple[Array, Array]:
        axes = tuple(range(len(shape) - fused, len(shape)))
        return plain(*_fused(x.reshape(shape), None if flags is None else flags.reshape(shape), axes))

    return by_platform(x, flags, cpu=in_blocks, default=plain) if fused else plain(x, flags)


def first_axis_sum(x: Array) -> Array:
    if len(x) > _SHORTEST_BLOCK or not _is_worth_fusing(x):
        return x.sum(0)
    return by_platform(x, cpu=lambda x: _fused(x, None, (0,))[0], default=lambda x: x.sum(0))


def in_one_pass(value: Array, count: Array) -> tuple[Array, Array]:
    """A sum and a count that each read the other, so that XLA merges the value's pass for them with the slope's."""

    def entangled(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        return pair[0] + 0 * pair[1], jnp.where(jnp.isnan(pair[0]), pair[0], pair[1])

    return by_platform((value, count), cpu=entangled, default=_same)
