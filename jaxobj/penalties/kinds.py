"""The penalties on one array: L1, the group lasso and L2."""

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.types import Numeric
from jaxobj.numerics.special import times
from jaxobj.penalties.interface import LeafPenalty


@dataclasses.dataclass(frozen=True, eq=False)
class Kind(LeafPenalty):
    """A penalty that is proportional to its strength, over groups along `axes` if it has any."""

    strength: Numeric
    axes: tuple[int, ...] = jax.tree.static(default=())
    _class: type | None = jax.tree.static(default=None)

    name: ClassVar[str]  # of the function that makes it
    stage: ClassVar[int]  # The proximal map of a sum applies those of lower stages first.
    is_smooth: ClassVar[bool] = False

    def __post_init__(self) -> None:
        # JAX finds the trees of two dataclasses equal if their fields are, so `jit` could take one kind for another.
        object.__setattr__(self, "_class", type(self))

    def at(self, strength: Numeric) -> Self:
        return dataclasses.replace(self, strength=strength)

    def plus(self, other: Self, w: Array) -> Self:
        """The sum with another of this kind, on this array."""
        if {axis % w.ndim for axis in self.axes} != {axis % w.ndim for axis in other.axes}:
            raise ValueError(
                f"Two group lassos take an array of shape {w.shape} along different axes. Overlapping groups have "
                "no exact proximal map, so keep one, or part them with select=."
            )
        return self.at(self.strength + other.strength)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class L1(Kind):
    name, stage = "l1", 0

    def _norm(self, x: Array) -> Array:
        return jnp.abs(x) * (x != 0).astype(x.dtype)  # At 0, the derivative of `abs` alone is 1.

    def _unit(self, x: Array) -> Array:
        return jnp.sign(x)

    def _dot(self, x: Array, y: Array) -> Array:
        return x * y

    def _shrunk(self, x: Array, amount: Numeric) -> Array:
        """x with its norm reduced by `amount`, and exactly 0 if that is all of it."""
        size = self._norm(x)
        return jnp.where(size <= amount, 0, self._unit(x) * (size - amount))

    def value(self, w: Array) -> Array:
        return self._norm(w).sum() * self.strength

    def prox(self, w: Array, step: Numeric) -> Array:
        if np.ndim(step):
            return self._shrunk(w / step, self.strength) * step
        return self._shrunk(w, times(step, jnp.asarray(self.strength)))

    def residual(self, w: Array, gradient: Array) -> Array:
        return jnp.where(self._norm(w) == 0, self._shrunk(gradient, self.strength), gradient)

    def free(self, w: Array) -> Array:
        return jnp.broadcast_to(self._norm(w) != 0, w.shape)

    def slope(self, w: Array) -> Array:
        return self._unit(w) * self.strength

    def allowed(self, w: Array, step: Array, pull: Array, nudge: Array | None = None) -> Array:
        heading = self._unit(pull)
        return jnp.where(self._norm(w) == 0, jnp.maximum(self._dot(step, heading), 0) * heading, step)

    def stopped(self, w: Array, moved: Array) -> Array:
        return jnp.where((self._norm(w) > 0) & (self._dot(self._unit(w), moved) <= 0), 0, moved)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class GroupLasso(L1):
    """An L1 whose entries are groups, so that it differs only in its geometry."""

    name, stage = "group_lasso", 1

    def _norm(self, x: Array) -> Array:
        squares = self._dot(x, x)
        return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))

    def _unit(self, x: Array) -> Array:
        size = self._norm(x)
        return x / jnp.where(size == 0, 1, size)

    def _dot(self, x: Array, y: Array) -> Array:
        return (x * y).sum(sorted({axis % x.ndim for axis in self.axes}), keepdims=True)

    def allowed(self, w: Array, step: Array, pull: Array, nudge: Array | None = None) -> Array:
        step = super().allowed(w, step, pull)
        return step if nudge is None else self._turned(w, step, nudge)

    def _turned(self, w: Array, step: Array, nudge: Array) -> Array:
        """A group's step as a change of length, and a turn that is damped and leaves the length alone.

        The norm's curvature across a group is strength/‖w‖. Undamped, a small group would swing from side to side.
        And if sideways noise added to its length, it would hover near zero without ever arriving.
        """
        heading, size = self._unit(w), self._norm(w)
        along = self._dot(step, heading)
        # However small the group, it turns no faster than `nudge` would turn its subgradient at zero.
        give, stiffness = size * self._norm(nudge), self._norm(step) * self.strength
        turn = (step - along * heading) * give / jnp.where(give == 0, 1, give + stiffness)
        sideways = self._dot(turn, turn)
        length = jnp.where(size == 0, 1, jnp.sqrt(size * size + sideways))
        growth = (along - sideways / (length + size)) / length
        return jnp.where(size == 0, step, turn + (w + turn) * growth)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class L2(Kind):
    name, stage, is_smooth = "l2", 2, True

    def value(self, w: Array) -> Array:
        return (w * w).sum() * self.strength

    def prox(self, w: Array, step: Numeric) -> Array:
        return w / (1 + 2 * step * self.strength)

    def residual(self, w: Array, gradient: Array) -> Array:
        return gradient

    def free(self, w: Array) -> Array:
        return jnp.ones_like(w, bool)
