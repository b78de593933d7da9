"""Keep non-finite inputs in masked rows from reaching the model."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.inputs.arrays import Tree, is_floating, leading
from jaxobj.reduction.masking import first_live
from jaxobj.reduction.weights import is_live


def finite_where_masked(inputs: Tree, weights: Array | None) -> Tree:
    """Inputs whose non-finite values in masked rows are replaced, since 0 · NaN would reach the gradient."""
    if weights is None:
        return inputs
    return jax.tree.map(lambda x: _finite(x, weights) if is_floating(x) and x.ndim and x.size else x, inputs)


@jax.jit
def _finite(x: Array, weights: Array) -> Array:
    live = leading(is_live(weights), 1)
    depth = 0
    while depth < min(x.ndim, live.ndim) and live.shape[depth] in (1, x.shape[depth]):
        depth += 1
    if not depth:
        return x
    here = jnp.broadcast_to(live.any(tuple(range(depth, live.ndim))), x.shape[:depth])
    keep = leading(here, x.ndim) | jnp.isfinite(x)
    if depth > 1 and x.shape[-1] == x.shape[1]:  # −inf over the positions of a live row is an attention bias.
        keep |= (x == -jnp.inf) & leading(here.any(tuple(range(1, depth))), x.ndim)
    stand_in = first_live(x, here)
    return jnp.where(keep, x, jnp.where(jnp.isfinite(stand_in), stand_in, 1))
