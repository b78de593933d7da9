"""All that the solver and `proximal` know of the penalty on one array."""

import abc
import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.inputs.types import Numeric


class LeafPenalty(abc.ABC):
    """A convex function of one array. A kink is a point where it has no gradient, such as an L1's zero or a bound.

    The first two methods define it. The others say how to move among its kinks, and by default find none.
    """

    @abc.abstractmethod
    def value(self, w: Array) -> Array:
        """A scalar, whose gradient takes the slope at each kink as 0."""

    @abc.abstractmethod
    def prox(self, w: Array, step: Numeric) -> Array:
        """The minimiser of value(x) + Σ (x − w)²/(2·step). The step may differ between entries."""

    def to_kinks(self, w: Array, step: Numeric) -> Array:
        """`prox`, of which only what lands on a kink need be exact."""
        return self.prox(w, step)

    def residual(self, w: Array, gradient: Array) -> Array:
        """The distance to optimality: the objective's least subgradient, from its gradient through `value`."""
        return gradient

    def free(self, w: Array) -> Array:
        """Which entries are not at a kink."""
        return jnp.ones_like(w, bool)

    def anchored(self, w: Array, gradient: Array) -> Array:
        """`w` again, but each entry at a kink is that kink's place, and so has its derivative."""
        return w

    def slope(self, w: Array) -> Array:
        return jax.grad(self.value)(w)

    def inside(self, w: Array) -> Array:
        """The nearest point where the value is finite."""
        return w

    def allowed(self, w: Array, step: Array, pull: Array, nudge: Array | None = None) -> Array:
        """The step, in which what is at a kink may leave only along `pull`.

        An optimizer that is blind to curvature passes `nudge`, the change that this step makes to its subgradient.
        """
        return step

    def stopped(self, w: Array, moved: Array) -> Array:
        """`moved`, with whatever has passed a kink on its way from `w` left exactly there."""
        return self.inside(moved)

    def step_after(self, step: Numeric) -> Numeric:
        """What is left of a proximal step for the other terms of a sum."""
        return step


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Combined(LeafPenalty):
    """The sum of penalties whose proximal maps compose in this order. That of none is 0."""

    parts: tuple[LeafPenalty, ...] = ()

    def value(self, w: Array) -> Array:
        return sum((part.value(w) for part in self.parts), jnp.zeros((), w.dtype))

    def prox(self, w: Array, step: Numeric) -> Array:
        for part in self.parts:
            w, step = part.prox(w, step), part.step_after(step)
        return self.inside(w)

    def to_kinks(self, w: Array, step: Numeric) -> Array:
        for part in self.parts:
            w, step = part.to_kinks(w, step), part.step_after(step)
        return self.inside(w)

    def residual(self, w: Array, gradient: Array) -> Array:
        return functools.reduce(lambda gradient, part: part.residual(w, gradient), self.parts, gradient)

    def free(self, w: Array) -> Array:
        return functools.reduce(jnp.logical_and, [part.free(w) for part in self.parts], jnp.ones_like(w, bool))

    def anchored(self, w: Array, gradient: Array) -> Array:
        """Where kinks coincide, an entry goes with the first that is enough to hold it."""
        found, is_held = w, jnp.zeros_like(w, bool)
        for part in self.parts:
            found = jnp.where(is_held | part.free(w), found, part.anchored(w, gradient))
            gradient = part.residual(w, gradient)
            is_held |= ~part.free(w) & (gradient == 0)
        return found

    def slope(self, w: Array) -> Array:
        return sum((part.slope(w) for part in self.parts), jnp.zeros_like(w))

    def inside(self, w: Array) -> Array:
        return functools.reduce(lambda w, part: part.inside(w), self.parts, w)

    def allowed(self, w: Array, step: Array, pull: Array, nudge: Array | None = None) -> Array:
        return functools.reduce(lambda step, part: part.allowed(w, step, pull, nudge), self.parts, step)

    def stopped(self, w: Array, moved: Array) -> Array:
        return functools.reduce(lambda moved, part: part.stopped(w, moved), self.parts, moved)
