"""The pseudo-inverse of a Hessian, from its products with vectors alone.

Scaling by the diagonal keeps the digits of unscaled columns, but changes which solution has the least norm. It does
not if the weights that flat directions tie together share one scale, so those are found and given one.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_FLAT = 8  # the least eigenvalue of the scaled Hessian that is more than rounding, in units of that
_PASSES, _MOST_STEPS = 8, 10_000
_BAND = 4  # Tied weights whose scales are within this factor are looked at together.
_PROBES, _ROUNDS = 4, 100


class _Relaxed(NamedTuple):
    x: Array
    residual: Array  # its norm
    growth: Array  # about the inverse of the least eigenvalue that is not flat


class _Search(NamedTuple):
    scale: Array
    left: Array  # the tied weights that still have their own scale
    group: Array  # those that are about to share one
    found: _Relaxed
    moves: Array
    rounds: Array
    goes_on: Array


def _norm(x: Array) -> Array:
    return jnp.sqrt((x * x).sum())


class Hessian(NamedTuple):
    times: Callable[[Array], Array]
    scale: Array  # about 1/√diagonal, and 0 for the weights that are left out
    eps: float

    def scaled(self, x: Array) -> Array:
        return self.scale * self.times(self.scale * x)

    def _correction(self, residual: Array, goal: Array) -> Array:
        """Conjugate residuals. Unlike conjugate gradients they do not run off once only flat directions are left."""

        def step(state: tuple) -> tuple:
            x, r, heading, change, before, steps, _ = state
            bent = self.scaled(r)
            bend = (r * bent).sum()
            heading, change = r + bend / before * heading, bent + bend / before * change
            is_curved = bend > _FLAT * self.eps * (r * r).sum()
            length = jnp.where(is_curved, bend / (change * change).sum(), 0)
            x, r = x + length * heading, r - length * change
            return x, r, heading, change, bend, steps + 1, is_curved & (_norm(r) > goal) & (steps < most)

        most, zeros = min(20 * residual.size, _MOST_STEPS), jnp.zeros_like(residual)
        start = zeros, residual, zeros, zeros, jnp.ones_like(goal), jnp.int32(0), _norm(residual) > goal
        return jax.lax.while_loop(lambda state: state[-1], step, start)[0]

    def _relaxed(self, start: Array, b: Array) -> _Relaxed:
        """From `start` to a solution of `scaled(x) = b`. Each pass begins from the true residual."""

        def once(state: tuple) -> tuple:
            (x, before, growth), passes, _ = state
            residual = b - self.scaled(x)
            size, rounding = _norm(residual), self.eps * _norm(x)
            goes_on = (size > rounding) & (size < 0.7 * before) & (passes < _PASSES)
            goes_on &= _norm(x) >= self.eps**0.75 * _norm(start)
            goal = jnp.where(goes_on, jnp.maximum(self.eps**0.5 * size, rounding / 2), jnp.inf)
            change = self._correction(residual, goal)
            growth = jnp.maximum(growth, _norm(change) / jnp.where(goes_on, size, 1))
            return _Relaxed(x + change, size, growth), passes + 1, goes_on

        one = jnp.ones_like(b[0])
        first = _Relaxed(start, jnp.inf * one, one), jnp.int32(0), jnp.asarray(True)
        return jax.lax.while_loop(lambda state: state[-1], once, first)[0]

    def _flat_part(self, x: Array) -> _Relaxed:
        return self._relaxed(x, jnp.zeros_like(x))

    def _is_accurate(self, found: _Relaxed, growth: Array, size: Array) -> Array:
        return found.residual * jnp.maximum(found.growth, growth) <= self.eps**0.25 * size

    def _looked(self, probes: Array, state: _Search) -> _Search:
        """At all the weights, then at each band of tied ones and whatever is tied to it, and last at all again."""
        is_used, is_whole = self.scale > 0, ~state.group.any()
        hessian = self._replace(scale=jnp.where(is_whole, state.scale, self.scale))
        found = jax.vmap(hessian._flat_part)(jnp.where(jnp.where(is_whole, is_used, state.group)[None], probes, 0))
        growth = found.growth.max()
        noise = 4 * growth * found.residual.max() / jnp.sqrt(jnp.maximum(is_used.sum(dtype=growth.dtype), 1))
        moves = jnp.abs(found.x).max(0) > jnp.clip(noise, self.eps**0.5, 1e-2)

        is_closed = ~(moves & ~state.group).any()
        done = is_closed & state.group
        scale = jnp.where(done, jnp.where(done, self.scale, jnp.inf).min(), state.scale)
        left = jnp.where(state.rounds == 0, moves, state.left & ~done)
        band = left & (self.scale <= _BAND * jnp.where(left, self.scale, jnp.inf).min())
        group = jnp.where(is_whole | is_closed, band, state.group | moves)
        goes_on = (~is_whole | group.any()) & (state.rounds < _ROUNDS)
        first = _Relaxed(found.x[0], found.residual[0], growth)
        return _Search(scale, left, group, first, moves, state.rounds + 1, goes_on)

    def inverse(self) -> "Inverse":
        """It costs one solve if no direction is flat, and otherwise a few for each order of magnitude in the scale."""
        probes = jnp.asarray(np.random.default_rng(0).normal(size=(_PROBES, self.scale.size)), self.scale.dtype)
        is_used, none, zero = self.scale > 0, jnp.zeros_like(self.scale, bool), jnp.zeros_like(self.scale[0])
        start = _Search(self.scale, none, none, _Relaxed(self.scale, zero, zero), none, jnp.int32(0), jnp.asarray(True))
        end = jax.lax.while_loop(lambda state: state.goes_on, functools.partial(self._looked, probes), start)
        hessian, (flat, _, growth), size = self._replace(scale=end.scale), end.found, _norm(probes[0])
        shrunk = jnp.where(is_used, end.scale, 1) / jnp.where(is_used, self.scale, 1)
        # Where tied weights share their scale, a flat direction stays so when multiplied by any function of that.
        mixed = jnp.where(end.moves, flat * jnp.cos(7 * jnp.log(jnp.where(is_used, end.scale, 1))), 0)
        is_shared = _norm(hessian.scaled(mixed)) <= self.eps**0.25 * _norm(flat)
        is_sound = (end.rounds <= _ROUNDS) & is_shared & self._is_accurate(end.found, growth, size)
        flat = end.scale * flat * size / jnp.where(end.moves.any(), _norm(shrunk * flat), 1)
        return Inverse(hessian, self.scale * probes[0], flat, end.moves, growth, shrunk.min(), is_sound)


class Inverse(NamedTuple):
    hessian: Hessian
    probe: Array  # a random direction, which moves each weight by about its own scale
    flat: Array  # one as long, along which no curvature can be seen
    is_tied: Array  # which weights such directions move
    growth: Array
    shrunk: Array  # the least ratio of a shared scale to a weight's own
    is_sound: Array

    def times(self, b: Array) -> Array:
        """The least-norm, least-squares solution, or NaN if it cannot be vouched for."""
        hessian, has_flat = self.hessian, self.is_tied.any()
        b = hessian.scale * b
        peak = jnp.abs(b).max()  # Squares could leave the range of floats.

        def stage(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            """Take out the flat part, solve, and take out what rounding has put back."""
            x, solves = state[0], k == 1
            found = hessian._relaxed(jnp.where(has_flat & ~solves, x, 0), jnp.where(solves, x, 0))
            size = jnp.where(solves, jnp.maximum(_norm(found.x), 1), _norm(x))
            return jnp.where(solves, found.x, x - found.x), state[1] & hessian._is_accurate(found, self.growth, size)

        start = b / jnp.where(peak == 0, 1, peak), self.is_sound
        x, is_accurate = jax.lax.fori_loop(jnp.int32(0), jnp.int32(3), stage, start)
        return jnp.where(is_accurate, hessian.scale * x * peak, jnp.nan)
