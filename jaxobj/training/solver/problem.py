"""An objective on one batch, as a function of a flat vector."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.penalties.interface import Combined
from jaxobj.penalties.kinds import L1, L2, Kind

PROBES = 8  # vectors in one pass over the data
_ROUNDS = 12


class Point(NamedTuple):
    w: Array
    value: Array
    gradient: Array

    @property
    def is_finite(self) -> Array:
        return jnp.isfinite(self.value) & jnp.isfinite(self.gradient).all()

    def energy(self, curvature: Array) -> Array:
        """The size of the terms that make up the value, which sets the scale of rounding."""
        return jnp.abs(self.value) + (curvature * self.w * self.w).sum()


class Scaling(NamedTuple):
    """The search for a scale that gives a Hessian's rows unit length (Ruiz's method), from random probes.

    Unlike a direct estimate of the diagonal, that holds up when correlated features differ in scale by many orders.
    """

    scale: Array
    is_curved: Array
    rounds: Array
    goes_on: Array

    @classmethod
    def start(cls, w: Array, needed: Array) -> "Scaling":
        return cls(jnp.ones_like(w), jnp.zeros_like(w, bool), jnp.int32(0), needed)

    @property
    def probes(self) -> Array:
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), (PROBES, self.scale.size))
        return self.scale[None] * jnp.asarray(signs).astype(self.scale.dtype)

    def refined(self, bent: Array) -> "Scaling":
        """From the Hessian times the probes."""
        rows, rounds = self.scale[None] * bent, self.rounds + 1
        peak = jnp.abs(rows).max(0)  # Their squares could leave the range of floats.
        curved = (peak > 0) & (peak < jnp.inf)
        length = jnp.where(curved, peak, 1) * jnp.sqrt((jnp.where(curved[None], rows / peak[None], 1) ** 2).mean(0))
        goes_on = (jnp.abs(jnp.log(length)).max() > 2) & (rounds < _ROUNDS)
        return Scaling(self.scale * jax.lax.rsqrt(length), curved, rounds, goes_on)


class Problem(NamedTuple):
    smooth: Callable[[Array], tuple[Array, Array]]  # the value and gradient, less the summands of the penalty
    penalty: Combined
    eps: float

    @property
    def kinked(self) -> Combined:
        return Combined(tuple(part for part in self.penalty.parts if not isinstance(part, L2)))

    def strength(self, of: type[Kind], w: Array) -> Array:
        """Each entry's, over the kinds of this class."""
        strengths = [part.strength for part in self.penalty.parts if isinstance(part, of)]
        return functools.reduce(jnp.add, strengths, jnp.zeros_like(w))

    def at(self, w: Array) -> Point:
        """With the slope at each of the penalty's kinks taken as 0."""
        value, gradient = self.smooth(w)
        return Point(w, value + self.penalty.value(w), gradient + self.penalty.slope(w))

    def residual(self, point: Point) -> Array:
        return self.kinked.residual(point.w, point.gradient)

    def bent(self, w: Array, vectors: Array) -> Array:
        """The Hessian times each of the vectors."""
        return jax.vmap(lambda v: jax.jvp(lambda w: self.at(w).gradient, (w,), (v,))[1])(vectors)

    def curvature(self, w: Array, needed: Array) -> Array:
        """About the diagonal of the Hessian, and 0 where there is none."""
        smooth, start = self._replace(penalty=Combined()), Scaling.start(w, needed)
        return self.diagonal(
            jax.lax.while_loop(lambda s: s.goes_on, lambda s: s.refined(smooth.bent(w, s.probes)), start)
        )

    def diagonal(self, smooth: Scaling) -> Array:
        """The curvature, from the scaling of the smooth part."""
        return jnp.where(smooth.is_curved, (1 / smooth.scale) ** 2, 0) + 2 * self.strength(L2, smooth.scale)

    def unvouched(self, point: Point) -> Array:
        """The entries for which the penalty alone does not prove that little is left to gain, whatever the curvature.

        Under an L1 the gain is at most the residual's share of the strength, times the penalty. Under an L2 it is
        at most residual² / (4 · strength).
        """
        residual = jnp.abs(self.residual(point))
        ridge = self.strength(L2, point.w) * (self.eps * jnp.abs(point.value) * 128 / point.w.size)
        share = jnp.clip(
            500 * self.eps * jnp.abs(point.value) / (self.kinked.value(point.w) + 1e-30), self.eps**0.5, self.eps**0.25
        )
        is_held = ~self.kinked.free(point.w) & (residual == 0)
        return ~(is_held | (residual < share * self.strength(L1, point.w)) | (residual * residual < ridge))
