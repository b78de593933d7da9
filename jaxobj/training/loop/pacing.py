"""How much each batch counts, so that the steps of an epoch add up to a multiple of the whole objective.

A mean's batch counts as its Σ w over that of a usual batch. A sum's batch counts in full, with its share of the
penalty. Dividing each batch by its own Σ w, or giving each the whole penalty, would move the minimiser.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import on_host_if_concrete, working_dtype
from jaxobj.inputs.types import AnyArray, Numeric
from jaxobj.reduction.totals import Extent
from jaxobj.training.portions import Portion


class Place(NamedTuple):
    """What a source of batches knows of the one at hand."""

    weights: list[Array]  # each loss's Σ w in a usual batch
    fraction: Numeric  # of the data, in a usual batch
    fill: Numeric  # this batch's rows, over a usual one's
    mean_fill: Numeric  # over an epoch
    batches: Numeric
    is_last: Array | bool


@functools.partial(jax.jit, static_argnames=("is_mean", "is_even"))
def paced(weights: list[Array], place: Place, *, is_mean: bool, is_even: bool) -> tuple[list[Numeric], Portion]:
    """Each loss's factor, from its Σ w, and the portion. If `is_even`, all steps have one share of the penalty."""
    fill: Numeric = place.mean_fill if is_even else place.fill
    ratios: list[Numeric] = [1.0] * len(weights)
    divisor: Numeric
    share, usual, divisor = fill * place.fraction, place.fraction, 1.0
    if is_mean:
        ratios = [_ratio(weight, typical, fill) for weight, typical in zip(weights, place.weights, strict=True)]
        share, usual, divisor = ratios[0] if len(ratios) == 1 and not is_even else fill, 1.0, place.weights[0]
    numbers = [jnp.asarray(x, weights[0].dtype) for x in (share, usual, divisor, place.batches)]
    return ratios, Portion._make([*numbers, jnp.asarray(place.is_last)])


def _ratio(weight: Array, usual: Array, otherwise: Numeric) -> Array:
    usual = usual.astype(weight.dtype)
    return jnp.where(usual == 0, otherwise, weight / jnp.where(usual == 0, 1, usual))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ArrayPace:
    """Of arrays, whose total weight is known beforehand."""

    densities: list[Numeric | None]  # each loss's mean weight, if it has weights
    count: int = jax.tree.static()
    size: int = jax.tree.static()

    @classmethod
    def of(cls, weights: list[AnyArray | None], count: int, size: int) -> "ArrayPace":
        def density(weights: AnyArray) -> Numeric:
            xp, weights = on_host_if_concrete(weights)
            return weights.mean(dtype=np.float64 if xp is np else working_dtype())

        return cls(jax.tree.map(density, weights), count, size)

    @property
    def steps(self) -> int:
        return -(-self.count // self.size)

    def place(self, extents: list[Extent], rows: int, step: Array) -> Place:
        """That of this step of an epoch, which has this many rows."""
        weights = [
            jnp.asarray(1 if density is None else density, weight.dtype) * (math.prod(shape) * self.size / rows)
            for density, (weight, shape) in zip(self.densities, extents, strict=True)
        ]
        fill, full_batches = rows / self.size, self.count / self.size
        so_far = step.astype(weights[0].dtype) + fill
        return Place(weights, 1 / full_batches, fill, full_batches / self.steps, so_far, step == self.steps - 1)


class Tally(NamedTuple):
    """Of a stream, whose usual batch is the mean of those seen. It moves only between epochs, once one has ended."""

    running: Array  # for each loss
    settled: Array
    least: Array
    most: Array
    batches: Array  # in `running`
    step: Array  # of this epoch, and −1 before the first of a run
    length: Array  # of an epoch, or 0 if that is not known

    @classmethod
    def first(cls, losses: int, length: int, earlier: dict[str, Array] | None) -> "Tally":
        """That of an earlier run goes on, unless its epochs had another length."""
        zeros = np.zeros(losses, working_dtype())
        fields = zeros, zeros, zeros + np.inf, zeros, np.int32(0), np.int32(0), np.int32(length)
        goes_on = earlier and earlier["length"] == length and len(earlier["running"]) == losses
        return jax.device_put(
            (cls(**earlier) if earlier and goes_on else cls._make(fields))._replace(step=jnp.int32(-1))
        )

    @jax.jit
    def place(self, seen: list[Array], is_last: Array) -> tuple[Place, "Tally"]:
        """That of a batch with these Σ w, and the tally after it."""
        weights = jnp.stack([x.astype(self.running.dtype) for x in seen])
        # A run that begins with a batch unlike any before has another stream.
        is_new = (self.step < 0) & ((weights < self.least) | (weights > self.most)).any()
        running, settled, most, batches = (jnp.where(is_new, 0, x) for x in (*self[:2], *self[3:5]))
        least = jnp.where(is_new, jnp.inf, self.least)

        counts = jnp.isfinite(weights).all()  # A bad batch may be skipped.
        weights, batches = jnp.where(counts, weights, running), batches + counts.astype(batches.dtype)
        running += (weights - running) / jnp.maximum(batches, 1).astype(running.dtype)
        usual, step = jnp.where(settled == 0, running, settled), jnp.maximum(self.step, 0) + 1
        ends = jnp.minimum(least, weights), jnp.maximum(most, weights)
        after = Tally(
            running, jnp.where(is_last, running, settled), *ends, batches, jnp.where(is_last, 0, step), self.length
        )
        return Place(list(usual), 1 / jnp.maximum(self.length, 1).astype(usual.dtype), 1.0, 1.0, step, is_last), after
