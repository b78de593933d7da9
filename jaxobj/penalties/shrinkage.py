"""The penalty on one array: its value, its proximal map, and its distance from optimality."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.numerics.special import times


@jax.custom_jvp
def _absolute(x: Array) -> Array:
    return jnp.abs(x)


_absolute.defjvps(lambda tangent, _, x: tangent * jnp.sign(x))


def norm(x: Array, axes: tuple[int, ...]) -> Array:
    """The Euclidean norm along `axes`, which are kept, with gradient 0 at 0. With no axes, |x|."""
    if not axes:
        return _absolute(x)
    squares = (x * x).sum(axes, keepdims=True)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def unit(x: Array, axes: tuple[int, ...]) -> Array:
    """x / norm(x), and 0 at 0."""
    if not axes:
        return jnp.sign(x)
    size = norm(x, axes)
    return x / jnp.where(size == 0, 1, size)


def shrunk(x: Array, amount: Array, axes: tuple[int, ...]) -> Array:
    """x with its norm reduced by `amount`, and exactly 0 if that is all of it."""
    size = norm(x, axes)
    return jnp.where(size <= amount, 0, unit(x, axes) * (size - amount))


class Shrinkage(NamedTuple):
    """l1 Σ|w| + group Σ‖w‖ + l2 Σw², with norms along `axes`. A strength of None is an absent term."""

    l1: Array | None = None
    group: Array | None = None
    l2: Array | None = None
    axes: tuple[int, ...] = ()

    @property
    def kinks(self) -> list[tuple[Array, tuple[int, ...]]]:
        """The strength and axes of each term that makes zeros, in the order that their proximal maps compose."""
        return [(s, axes) for s, axes in ((self.l1, ()), (self.group, self.axes)) if s is not None]

    def prox(self, w: Array, step: Array | float) -> Array:
        """The minimiser of step · penalty(x) + ‖x − w‖²/2."""
        w = self.beyond_kinks(w, step)
        return w if self.l2 is None else w / (1 + 2 * step * self.l2)

    def beyond_kinks(self, x: Array, step: Array | float = 1.0) -> Array:
        """The part of a pull x on zero weights that the penalty cannot hold back."""
        for strength, axes in self.kinks:
            x = shrunk(x, times(step, strength), axes)
        return x

    def kink_gradient(self, w: Array) -> Array:
        """The gradient of the L1 and group terms, taken as 0 at their kinks."""
        return sum((strength * unit(w, axes) for strength, axes in self.kinks), jnp.zeros_like(w))

    def residual(self, w: Array, gradient: Array) -> Array:
        """The least subgradient of the objective, from its gradient that takes the kinks' slopes as 0."""
        for strength, axes in self.kinks:
            gradient = jnp.where(norm(w, axes) == 0, shrunk(gradient, strength, axes), gradient)
        return gradient

    def allowed_step(self, w: Array, step: Array, pull: Array) -> Array:
        """The step, in which a zero weight or group may move only along `pull`."""
        for _, axes in self.kinks:
            heading = unit(pull, axes)
            along = jnp.maximum((step * heading).sum(axes, keepdims=True), 0)
            step = jnp.where(norm(w, axes) == 0, along * heading, step)
        return step

    def stopped_at_zero(self, w: Array, moved: Array) -> Array:
        """`moved`, with each weight or group that has passed through zero on its way from `w` left there."""
        for _, axes in self.kinks:
            crossed = (norm(w, axes) > 0) & ((unit(w, axes) * moved).sum(axes, keepdims=True) <= 0)
            moved = jnp.where(crossed, 0, moved)
        return moved
