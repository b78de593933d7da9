"""The sum of the rows' outer products."""

import jax.numpy as jnp
from jax import Array

from jaxobj.training.solver.problem import product

_LEAST_TO_SPLIT = 64


def gram(rows: Array, factors: Array | None = None) -> Array:
    """Σ factor · r rᵀ. It is symmetric, so a quarter of a wide one is copied."""
    left, half = rows if factors is None else rows * factors[:, None], rows.shape[1] // 2
    if rows.shape[1] < _LEAST_TO_SPLIT:
        return product(left.T, rows)
    top, corner = product(left[:, :half].T, rows), product(left[:, half:].T, rows[:, half:])
    return jnp.vstack([top, jnp.hstack([top[:, half:].T, corner])])
