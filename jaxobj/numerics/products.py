"""Products of matrices that keep every digit, on any platform."""

import jax.numpy as jnp
from jax import Array

from jaxobj.numerics.cpu import by_platform

_LEAST_TO_SPLIT = 64


def product(a: Array, b: Array) -> Array:
    """`a @ b` with every digit, which accelerators would round. On JAX 0.12, asking a CPU for that slows it."""
    return by_platform(a, b, cpu=jnp.matmul, default=lambda a, b: jnp.matmul(a, b, precision="highest"))


def gram(rows: Array, factors: Array | None = None) -> Array:
    """Σ factor · r rᵀ. It is symmetric, so a quarter of a wide one is copied."""
    left, half = rows if factors is None else rows * factors[:, None], rows.shape[1] // 2
    if rows.shape[1] < _LEAST_TO_SPLIT:
        return product(left.T, rows)
    top, corner = product(left[:, :half].T, rows), product(left[:, half:].T, rows[:, half:])
    return jnp.vstack([top, jnp.hstack([top[:, half:].T, corner])])
