"""Solve for several strengths at once, on all the weights or on some columns of a linear first layer."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.inputs.conversion import is_sparse
from jaxobj.penalties.interface import Combined
from jaxobj.penalties.kinds import L1, L2, Bounds, GroupLasso
from jaxobj.penalties.placed import Placed
from jaxobj.training.paths.layers import first_layer
from jaxobj.training.paths.zeroing import holding, least_multiple
from jaxobj.training.solver.descent import Descent
from jaxobj.training.solver.flat import flattened, restricted, scaled
from jaxobj.training.solver.lanes import when
from jaxobj.training.solver.posed import OnVector, Posed, rows, value_and_gradient
from jaxobj.training.solver.restarts import Ending, solve
from jaxobj.training.solver.stages import past_kinks, past_symmetries

FEW = 128  # columns


class Block(NamedTuple):
    """Results for each strength, on all the weights."""

    w: Array
    value: Array
    status: Array
    is_kinked: Array
    is_whole: Array  # No weight that was left out should move.
    is_faithful: Array  # The whole problem has the value and gradient that the columns gave.
    scores: Array  # for each column: above 1 if it is wanted
    zeroing: Array  # the multiple of the penalty that holds the first strength's weights
    curvature: Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Tier:
    """One compiled form of the problem. With `inputs`, it takes `capacity` of their columns and of a leaf's rows."""

    whole: OnVector
    penalty: Placed
    part: OnVector
    entries: OnVector
    inputs: Array | None
    leaf: int = jax.tree.static(default=0)
    capacity: int = jax.tree.static(default=0)
    meets_kinks: bool = jax.tree.static(default=False)

    def span(self) -> slice:
        """Where the leaf is in the vector of all the weights."""
        sizes = [math.prod(x.shape) for x in self.whole.like]
        return slice(sum(sizes[: self.leaf]), sum(sizes[: self.leaf + 1]))

    def run(
        self, starts: Array, strengths: Array, holds: Array, columns: Array | None, known: Array, limits: tuple
    ) -> Block:
        """With `holds`, the L1 and group terms are infinitely strong. `known` is the loss's curvature, or zeros."""
        unit = flattened(self.penalty, [jnp.zeros(x.shape, x.dtype) for x in self.whole.like], starts.dtype)
        index: Any = slice(None)
        own, args = unit, []
        if self.inputs is not None and columns is not None:
            places, span = jnp.arange(starts.shape[1], dtype=jnp.int32), self.span()
            chosen = places[span].reshape(self.inputs.shape[-1], -1)[columns].ravel()
            index = jnp.concatenate([places[: span.start], chosen, places[span.stop :]])
            own, args = restricted(unit, index), [jnp.take(self.inputs, columns, -1, mode="clip")]
        first = holding(own, starts[0, index], holds)[1]
        curvature = known[index]
        curvature += self.part.problem(Combined(), strengths[0], *args).curvature(own.inside(first), ~curvature.any())

        def lane(start: Array, strength: Array) -> tuple[Ending, Array]:
            penalty, w = holding(scaled(own, strength), start[index], holds)
            problem = self.part.problem(penalty, strength, *args)
            ending = solve(Descent(problem, limits[0], limits[1], aim=1.0), w, curvature + 2 * problem.strength(L2, w))
            ending = past_symmetries(lambda w: self.entries(w, strength, *args), problem.eps, ending)
            ending = past_kinks(problem, limits[1], ending) if self.meets_kinks else ending
            return ending, ending.point.gradient - problem.kinked.slope(ending.point.w)

        ending, pulls = jax.vmap(lane)(starts, strengths)
        w, value, yes = ending.point.w, ending.point.value, jnp.ones_like(ending.is_kinked)
        checks: tuple = yes, yes, value
        if args:
            w = jnp.zeros_like(starts).at[:, index].set(w)
            value, pulls, *rest = jax.vmap(lambda *xs: self._checked(unit, holds, index, *xs))(w, strengths, ending)
            checks = tuple(rest)
        problem = self.whole.problem(unit)
        zeroing = when(holds, lambda: least_multiple(problem, w[0], pulls[0]), jnp.zeros_like(value[0]))
        return Block._make([w, value, ending.status, ending.is_kinked, *checks, zeroing, known if args else curvature])

    def _checked(self, unit: Combined, holds: Array, index: Any, w: Array, strength: Array, ending: Ending) -> tuple:
        problem = self.whole.problem(holding(scaled(unit, strength), w, holds)[0], strength)
        point, part = problem.at(w), ending.point
        rounding = 64 * problem.eps * jnp.sqrt(part.energy(ending.curvature))
        strengths = strength * problem._replace(penalty=unit).strength(L1, w)[index]
        allowed = rounding * jnp.sqrt(ending.curvature) + problem.eps**0.5 * strengths
        is_faithful = (jnp.abs(point.gradient[index] - part.gradient) <= allowed).all()
        is_faithful &= jnp.abs(point.value - part.value) <= rounding * jnp.sqrt(part.energy(ending.curvature))
        is_wanted = (problem.residual(point) != 0).at[index].set(False)
        pull = point.gradient - problem.kinked.slope(w)
        scores = jnp.where(w != 0, jnp.inf, _pressure(unit, w, pull) / jnp.where(strength > 0, strength, 1))
        scores = jnp.where(is_wanted, scores + 1, scores)[self.span()].reshape(self.whole.like[self.leaf].shape[0], -1)
        return point.value, pull, ~is_wanted.any(), is_faithful, scores.max(1)


def _pressure(penalty: Combined, w: Array, pull: Array) -> Array:
    """About the multiple of the penalty below which each weight at zero would move."""
    pull = Combined(tuple(part for part in penalty.parts if isinstance(part, Bounds))).residual(w, pull)
    ratios = [jnp.where(x.strength > 0, x.norm(pull) / x.strength, 1e30) for x in penalty.parts if isinstance(x, L1)]
    return jnp.stack(ratios).min(0)


def tiers(posed: Posed) -> Iterator[Tier]:
    """Ever larger forms of the problem, the last of them whole.

    The others guess that row i of the penalised leaf multiplies column i of an input, and each result is checked.
    """
    whole = posed.traced(value_and_gradient)
    layer = first_layer(posed)
    if layer is not None and posed.penalty.only(L1).kinds and not is_sparse(inputs := layer.inputs):
        count = inputs.shape[-1]
        # A Lasso keeps no more columns than there are rows, and other penalties a few times as many.
        is_lasso = len(posed.penalty.only(L1, L2).kinds) == 1 and not posed.penalty.only(GroupLasso).kinds
        larger = min(max(int(len(inputs) * (1.25 if is_lasso else 4)), 4 * FEW), 2 * count // 5)
        for capacity in [FEW] * (count >= 2 * FEW) + [larger] * (larger >= 2 * FEW):
            form = layer.narrowed(posed, capacity, inputs.dtype)
            try:
                part, entries = (posed.traced(fn, *form) for fn in (value_and_gradient, rows))
            except Exception:  # The model knows its width in some other way. Its own errors were raised on the whole.
                break
            yield Tier(whole, posed.penalty, part, entries, inputs, layer.leaf, capacity)
    yield Tier(whole, posed.penalty, whole, posed.traced(rows), None)
