"""A weighted sum and its weight, which add over any split of a batch and are divided once."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.inputs.arrays import broadcast_together, leading, promoted
from jaxobj.inputs.types import AnyArray
from jaxobj.numerics.sums import total, total_and_count
from jaxobj.reduction.weighting import is_live, lined_up, weight_total
from jaxobj.sharding import kept


@jax.jit
def weighted_mean(weighted_sum: Array, weight: Array) -> Array:
    """Σ w·x / Σ w, and 0 where there is no weight."""
    return weighted_sum / jnp.where(weight == 0, 1, weight)


class Extent(NamedTuple):
    """All of a loss's `Totals` that is known before it is computed."""

    weight: Array
    shape: tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Totals:
    sum: Array
    weight: Array
    shape: tuple[int, ...] = jax.tree.static()  # of the loss that was summed

    def reduced(self, reduction: str) -> Array:
        return self.sum if reduction == "sum" else weighted_mean(self.sum, self.weight)


@jax.jit
def weighted(values: Array, weights: AnyArray | None) -> Array:
    """w · ℓ for each entry, and exactly 0 where w is."""
    if weights is None:
        return promoted(values)[0]
    weights = leading(lined_up(weights, values.shape), values.ndim)
    values, factors = promoted(values, weights)
    values = kept(is_live(weights), values, 0)
    return values if weights.dtype == bool else values * factors


@jax.jit
def totals(values: Array, weights: AnyArray | None) -> Totals:
    values = weighted(values, weights)
    if weights is not None and weights.dtype == bool and weights.shape == values.shape:
        values, live = broadcast_together(values, weights)
        summed, count = total_and_count(values, live, values.ndim)
        return Totals(summed, count, values.shape)
    return Totals(total(values), weight_total(weights, values.shape, values), values.shape)
