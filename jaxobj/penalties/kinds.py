"""The penalties on one array: L2, L1, the group lasso and bounds."""

import dataclasses
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import leading
from jaxobj.inputs.types import AnyArray, Numeric
from jaxobj.penalties.interface import LeafPenalty
from jaxobj.sharding import replicated, spread_like


@dataclasses.dataclass(frozen=True, eq=False)
class Kind(LeafPenalty):
    """A penalty of w − `center` that is proportional to its strength. Once it is on an array, either may be one."""

    strength: Numeric
    axes: tuple[int, ...] = jax.tree.static(default=())  # along which it takes a norm
    center: Numeric | None = None
    _class: type | None = jax.tree.static(default=None)

    name: ClassVar[str]  # of the function that makes it
    stage: ClassVar[int]  # The proximal map of a sum applies those of lower stages first.

    def __post_init__(self) -> None:
        # JAX finds the trees of two dataclasses equal if their fields are, so `jit` could take one kind for another.
        object.__setattr__(self, "_class", type(self))

    def at(self, strength: Numeric) -> Self:
        return dataclasses.replace(self, strength=strength)

    def norms_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """An array's shape, with length 1 along `axes`."""
        return tuple(1 if {k, k - len(shape)} & set(self.axes) else n for k, n in enumerate(shape))

    def _offset(self, w: Array) -> Array:
        return w if self.center is None else w - self.center

    def _point(self, offset: Array) -> Array:
        return offset if self.center is None else offset + self.center

    def _total(self, terms: Array) -> Array:
        return (terms * self.strength).sum() if np.ndim(self.strength) else terms.sum() * self.strength


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class L2(Kind):
    name, stage = "l2", 0

    def value(self, w: Array) -> Array:
        x = self._offset(w)
        return self._total(x * x)

    def prox(self, w: Array, step: Numeric) -> Array:
        return jnp.where(step * self.strength == 0, w, self._point(self._offset(w) / (1 + 2 * step * self.strength)))

    def slope(self, w: Array) -> Array:
        return 2 * self.strength * self._offset(w)

    def step_after(self, step: Numeric) -> Numeric:
        return step / (1 + 2 * step * self.strength)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class L1(Kind):
    name, stage = "l1", 2

    def norm(self, x: Array) -> Array:
        return jnp.abs(x) * (x != 0).astype(x.dtype)  # At 0, the derivative of `abs` alone is 1.

    def _unit(self, x: Array) -> Array:
        return jnp.sign(x)

    def _dot(self, x: Array, y: Array) -> Array:
        return x * y

    def _shrunk(self, x: Array, amount: Numeric) -> Array:
        """x with its norm reduced by `amount`, and exactly 0 if that is all of it."""
        size = self.norm(x)
        return jnp.where(size <= amount, 0, self._unit(x) * (size - amount))

    def _at_kink(self, w: Array) -> Array:
        return (self.norm(self._offset(w)) == 0) & (self.strength != 0)

    def value(self, w: Array) -> Array:
        return self._total(self.norm(self._offset(w)))

    def prox(self, w: Array, step: Numeric) -> Array:
        amount = step * self.strength
        return jnp.where(amount == 0, w, self._point(self._shrunk(self._offset(w), amount)))

    def residual(self, w: Array, gradient: Array) -> Array:
        return jnp.where(self._at_kink(w), self._shrunk(gradient, self.strength), gradient)

    def free(self, w: Array) -> Array:
        return jnp.broadcast_to(~self._at_kink(w), w.shape)

    def anchored(self, w: Array, gradient: Array) -> Array:
        return jnp.where(self._at_kink(w), self._point(jnp.zeros_like(w)), w)

    def slope(self, w: Array) -> Array:
        return self._unit(self._offset(w)) * self.strength

    def allowed(self, w: Array, step: Array, pull: Array, nudge: Array | None = None) -> Array:
        heading = self._unit(pull)
        return jnp.where(self._at_kink(w), jnp.maximum(self._dot(step, heading), 0) * heading, step)

    def stopped(self, w: Array, moved: Array) -> Array:
        x = self._offset(w)
        passed = (self.norm(x) > 0) & (self._dot(self._unit(x), self._offset(moved)) <= 0) & (self.strength != 0)
        return jnp.where(passed, self._point(jnp.zeros_like(w)), moved)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class GroupLasso(L1):
    """An L1 whose entries are groups: along `axes`, or else the indices of the first axis that have the same id."""

    ids: AnyArray | None = None
    count: int = jax.tree.static(default=0)  # of the ids

    name, stage = "group_lasso", 3

    def norm(self, x: Array) -> Array:
        squares = self._dot(x, x)
        return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))

    def _unit(self, x: Array) -> Array:
        size = self.norm(x)
        return x / jnp.where(size == 0, 1, size)

    def _dot(self, x: Array, y: Array) -> Array:
        if self.ids is None:
            return (x * y).sum(sorted({axis % x.ndim for axis in self.axes}), keepdims=True)
        sums = jax.ops.segment_sum(replicated((x * y).sum(tuple(range(1, x.ndim)))), self.ids, self.count)
        return spread_like(leading(sums[self.ids], x.ndim), x)

    def value(self, w: Array) -> Array:
        norms = self.norm(self._offset(w))
        if self.ids is None:
            return self._total(norms)
        return self._total(norms / self._dot(jnp.ones_like(norms), jnp.ones_like(norms)))  # Each index has its group's.

    def to_kinks(self, w: Array, step: Numeric) -> Array:
        return self._point(self._shrunk(self._offset(w) / step, self.strength) * step)

    def prox(self, w: Array, step: Numeric) -> Array:
        """The result is x·r/(r + amount), whose norm r comes from Newton's method on a nearly linear equation."""
        if not np.ndim(step):
            return super().prox(w, step)
        x, amount = self._offset(w), step * self.strength
        is_off = self.norm(jnp.broadcast_to(amount, w.shape)) == 0
        amount = jnp.where(is_off, 1, amount)

        def improved(_: Array, r: Array) -> Array:
            u = x / (r + amount)
            size, slope = self.norm(u), self._dot(u, u / (r + amount))
            return jnp.maximum(r + (size - 1) * size * size / jnp.where(slope == 0, 1, slope), 0)

        r = jax.lax.fori_loop(0, 30, improved, 0 * self.norm(x))
        return jnp.where(is_off, w, self._point(x * r / (r + amount)))

    def allowed(self, w: Array, step: Array, pull: Array, nudge: Array | None = None) -> Array:
        step = super().allowed(w, step, pull)
        return (
            step if nudge is None else jnp.where(self.strength == 0, step, self._turned(self._offset(w), step, nudge))
        )

    def _turned(self, w: Array, step: Array, nudge: Array) -> Array:
        """A group's step as a change of length, and a turn that is damped and leaves the length alone.

        The norm's curvature across a group is strength/‖w‖. Undamped, a small group would swing from side to side.
        And if sideways noise added to its length, it would hover near zero without ever arriving.
        """
        heading, size = self._unit(w), self.norm(w)
        along = self._dot(step, heading)
        # However small the group, it turns no faster than `nudge` would turn its subgradient at zero.
        give, stiffness = size * self.norm(nudge), self.norm(step) * self.strength
        turn = (step - along * heading) * give / jnp.where(give == 0, 1, give + stiffness)
        sideways = self._dot(turn, turn)
        length = jnp.where(size == 0, 1, jnp.sqrt(size * size + sideways))
        growth = (along - sideways / (length + size)) / length
        return jnp.where(size == 0, step, turn + (w + turn) * growth)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Bounds(Kind):
    """0 between the bounds and inf outside. Its strength does nothing, unless it is NaN."""

    lower: Numeric = -np.inf
    upper: Numeric = np.inf

    name, stage = "bounds", 4

    def value(self, w: Array) -> Array:
        outside = ((w < self.lower) | (w > self.upper)).any()
        return jnp.where(outside, jnp.inf, 0).astype(w.dtype) + 0 * jnp.sum(self.strength)

    def inside(self, w: Array) -> Array:
        return jnp.where(w < self.lower, self.lower, jnp.where(w > self.upper, self.upper, w))

    def prox(self, w: Array, step: Numeric) -> Array:
        return self.inside(w) + 0 * self.strength

    def residual(self, w: Array, gradient: Array) -> Array:
        is_held = ((w <= self.lower) & (gradient > 0)) | ((w >= self.upper) & (gradient < 0))
        return jnp.where(is_held, 0, gradient)

    def free(self, w: Array) -> Array:
        return (w > self.lower) & (w < self.upper)

    def anchored(self, w: Array, gradient: Array) -> Array:
        is_low = (w <= self.lower) & ((w < self.upper) | (gradient > 0))
        return jnp.where(is_low, self.lower, jnp.where(w >= self.upper, self.upper, w))

    def slope(self, w: Array) -> Array:
        return jnp.zeros_like(w)

    def allowed(self, w: Array, step: Array, pull: Array, nudge: Array | None = None) -> Array:
        return jnp.where(self.free(w) | (jnp.sign(pull) * step > 0), step, 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Pin(Bounds):
    """Bounds that meet at the centre, where a factor is inf. Unlike others, they go with a group lasso."""

    stage = 1
