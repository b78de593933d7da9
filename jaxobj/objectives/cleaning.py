"""Keep non-finite inputs in masked rows from reaching the model."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.inputs.arrays import is_floating, leading
from jaxobj.inputs.conversion import is_sparse
from jaxobj.inputs.sparse import with_data
from jaxobj.inputs.types import AnyArray, PyTree
from jaxobj.reduction.masking import first_live
from jaxobj.reduction.weighting import is_live, live_rows


def finite_where_masked(inputs: PyTree, weights: AnyArray | None) -> PyTree:
    """Inputs whose non-finite values in masked rows are replaced, since 0 · NaN would reach the gradient."""
    if weights is None:
        return inputs

    def cleaned(x: Any) -> Any:
        if is_sparse(x):
            return with_data(x, _finite_entries(x.data, x.indices[:, 0], weights)) if _shares(x, weights) else x
        return _finite(x, weights) if is_floating(x) and x.size and _shares(x, weights) else x

    return jax.tree.map(cleaned, inputs, is_leaf=is_sparse)


def _shares(x: AnyArray, weights: AnyArray) -> int:
    """How many leading axes the input has in common with the mask."""
    fits = [n in (1, m) for n, m in zip(weights.shape or (1,), x.shape, strict=False)]
    return [*fits, False].index(False)


@jax.jit
def _finite(x: Array, weights: Array) -> Array:
    live, depth = leading(is_live(weights), 1), _shares(x, weights)
    here = jnp.broadcast_to(live.any(tuple(range(depth, live.ndim))), x.shape[:depth])
    stand_in = first_live(x, here)
    return jnp.where(leading(here, x.ndim) | jnp.isfinite(x), x, jnp.where(jnp.isfinite(stand_in), stand_in, 1))


@jax.jit
def _finite_entries(data: Array, rows: Array, weights: Array) -> Array:
    live = live_rows(leading(weights, 1)).at[rows].get(mode="clip")
    return jnp.where(leading(live, data.ndim) | jnp.isfinite(data), data, jnp.zeros_like(data))
