"""Sums over the axes that losses need, and running sums that keep their digits."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.inputs.arrays import promoted
from jaxobj.inputs.types import Numeric
from jaxobj.numerics import cpu

total_and_count = jax.jit(cpu.sum_and_count, static_argnums=2)  # Called eagerly, it would compile every time.


def total(x: Array, last: int | None = None) -> Array:
    """The sum over the `last` axes, or over all."""
    return total_and_count(x, None, x.ndim if last is None else last)[0]


def member_mean(x: Array) -> Array:
    """The mean over the first axis, which holds an ensemble's members."""
    return cpu.first_axis_sum(x) / len(x)


def row_sum(x: Array) -> Array:
    """The sum over the last axis, which is kept."""
    return total(x, 1)[..., None]


def row_sum_and_count(x: Array, flags: Array) -> tuple[Array, Array]:
    value, count = cpu.in_one_pass(*total_and_count(x, flags, 1))
    return value[..., None], count[..., None]


def dot(factors: Sequence[Numeric], terms: Sequence[Array]) -> Array:
    """Σ factor × term, over a few scalars."""
    both = promoted(*factors, *terms)
    return functools.reduce(jnp.add, map(jnp.multiply, both[: len(factors)], both[len(factors) :]))


def compensated_add(so_far: Array, lost: Array, term: Array) -> tuple[Array, Array]:
    """A step of Kahan's summation: the new sum, and what rounding has taken from it."""
    term = term + lost
    after = so_far + term
    return after, jnp.where(jnp.isfinite(after), term - (after - so_far), 0)
