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

from jaxobj.training.solver.lanes import choose

_FLAT = 8  # the least eigenvalue of the scaled Hessian that is more than rounding, in units of that
_PASSES, _MOST_STEPS = 12, 10_000
_BAND = 4  # Tied weights whose scales are within this factor are looked at together.
_PROBES, _ROUNDS = 3, 100
_OTHER = 0.7  # This multiple of a vector is rounded otherwise, so solving for both shows what rounding does.


class _Relaxed(NamedTuple):
    x: Array
    residual: Array  # its size
    growth: Array  # about the inverse of the least eigenvalue that is not flat


class _Search(NamedTuple):
    shrunk: Array
    left: Array  # the tied weights that still have their own scale
    group: Array  # those that are about to share one
    first: Array  # the flat parts of the probes, before any scale was shared
    last: _Relaxed
    is_tied: Array
    growth: Array
    rounds: Array
    goes_on: Array


def _norm(x: Array) -> Array:
    return jnp.sqrt((x * x).sum())


class Hessian(NamedTuple):
    """Vectors are in units of `scale * shrunk`. Their sizes are taken in units of `scale`, where rounding is even."""

    times: Callable[[Array], Array]
    scale: Array  # about 1/√diagonal, and 0 for the weights that are left out
    shrunk: Array
    eps: float

    @property
    def unit(self) -> Array:
        return self.scale * self.shrunk

    def _scaled(self, x: Array) -> Array:
        return self.unit * self.times(self.unit * x)

    def size(self, x: Array) -> Array:
        return _norm(self.shrunk * x)

    def _miss(self, residual: Array) -> Array:
        return _norm(residual / self.shrunk)

    def _correction(self, residual: Array, goal: Array) -> Array:
        """Conjugate residuals. Unlike conjugate gradients they do not run off once only flat directions are left."""

        def step(state: tuple) -> tuple:
            x, r, heading, change, before, steps, _ = state
            bent = self._scaled(r)
            bend = (r * bent).sum()
            heading, change = r + bend / before * heading, bent + bend / before * change
            is_curved = bend > _FLAT * self.eps * self.size(r) ** 2
            length = jnp.where(is_curved, bend / (change * change).sum(), 0)
            x, r = x + length * heading, r - length * change
            return x, r, heading, change, bend, steps + 1, is_curved & (self._miss(r) > goal) & (steps < most)

        most, zeros = min(20 * residual.size, _MOST_STEPS), jnp.zeros_like(residual)
        start = zeros, residual, zeros, zeros, jnp.ones_like(goal), jnp.int32(0), self._miss(residual) > goal
        return jax.lax.while_loop(lambda state: state[-1], step, start)[0]

    def relaxed(self, start: Array, b: Array) -> _Relaxed:
        """From `start` to a solution for `b`, which for 0 is the start's flat part. Each pass has the true residual."""

        def once(state: tuple) -> tuple:
            (best, least, growth), x, passes, _ = state
            residual = b - self._scaled(x)
            miss, rounding = self._miss(residual), self.eps * self.size(x) / 4
            goes_on = (miss > rounding) & (miss < 0.9 * least) & (passes < _PASSES)
            goes_on &= _norm(x) >= self.eps * _norm(start)
            change = self._correction(
                residual, jnp.where(goes_on, jnp.maximum(self.eps**0.5 * miss, rounding), jnp.inf)
            )
            growth = jnp.maximum(growth, self.size(change) / jnp.where(goes_on, miss, 1))
            best, least = choose(miss > least, (best, least), (x, miss))
            return _Relaxed(best, least, growth), x + change, passes + 1, goes_on

        one = jnp.ones_like(b[0])
        first = _Relaxed(start, jnp.inf * one, one), start, jnp.int32(0), jnp.asarray(True)
        return jax.lax.while_loop(lambda state: state[-1], once, first)[0]

    def is_flat(self, found: _Relaxed, start: Array) -> Array:
        """Whether relaxing this start has left only what is flat."""
        return (found.residual <= 2 * _FLAT * self.eps * self.size(found.x)) | (
            _norm(found.x) <= self.eps * _norm(start)
        )

    def _looked(self, probes: Array, state: _Search) -> _Search:
        """At all the weights, then at each band of tied ones and whatever is tied to it, and last at all again."""
        is_used, is_first, is_whole = self.scale > 0, state.rounds == 0, ~state.group.any()
        hessian = self._replace(shrunk=jnp.where(is_whole, state.shrunk, 1))
        starts = jnp.where(jnp.where(is_whole, is_used, state.group)[None], probes, 0)
        found = jax.vmap(hessian.relaxed)(starts, jnp.zeros_like(starts))
        growth = jnp.where(is_first, found.growth.max(), state.growth)
        noise = jnp.abs(found.x[:_PROBES] - found.x[_PROBES:] / _OTHER).max()
        moves = jnp.abs(found.x).max(0) > jnp.clip(16 * noise, self.eps**0.6, 3e-2)
        moves &= is_first | state.is_tied

        is_closed = ~(moves & ~state.group).any()
        done = is_closed & state.group
        shrunk = jnp.where(done, jnp.where(done, self.scale, jnp.inf).min() / self.scale, state.shrunk)
        left = jnp.where(is_first, moves, state.left & ~done)
        band = left & (self.scale <= _BAND * jnp.where(left, self.scale, jnp.inf).min())
        group = jnp.where(is_whole | is_closed, band, state.group | moves)
        goes_on = (~is_whole | group.any()) & (state.rounds < _ROUNDS)
        first, is_tied = choose(is_first, (found.x, moves), (state.first, state.is_tied))
        return _Search(shrunk, left, group, first, found, is_tied, growth, state.rounds + 1, goes_on)

    def inverse(self) -> "Inverse":
        """It costs one solve if no direction is flat, and otherwise a few for each order of magnitude in the scale."""
        probes = jnp.asarray(np.random.default_rng(0).normal(size=(_PROBES, self.scale.size)), self.scale.dtype)
        probes = jnp.vstack([probes, _OTHER * probes])
        none, blank = jnp.zeros_like(self.scale, bool), _Relaxed(probes, probes[:, 0], probes[:, 0])
        start = _Search(self.shrunk, none, none, probes, blank, none, probes[0, 0], jnp.int32(0), jnp.asarray(True))
        end = jax.lax.while_loop(lambda state: state.goes_on, functools.partial(self._looked, probes), start)
        hessian, flat = self._replace(shrunk=end.shrunk), end.last.x[0]
        # Where tied weights share their unit, a flat direction stays so when multiplied by any function of that.
        mixed = jnp.where(end.is_tied, flat * jnp.cos(jnp.log(jnp.where(end.is_tied, hessian.unit, 1))), 0)
        is_shared = hessian._miss(hessian._scaled(mixed)) <= self.eps**0.25 * hessian.size(flat)
        is_sound = (end.rounds <= _ROUNDS) & is_shared & jax.vmap(hessian.is_flat)(end.last, probes).all()
        is_sound &= end.shrunk.min() > 64 * self.eps
        return Inverse(hessian, probes[0], end.first[:_PROBES], end.is_tied, end.growth, is_sound)


class Inverse(NamedTuple):
    hessian: Hessian
    probe: Array  # a random direction, in units of the scale
    flats: Array  # likewise, some along which no curvature can be seen
    is_tied: Array  # which weights those move
    growth: Array
    is_sound: Array

    def times(self, b: Array) -> Array:
        """The least-norm, least-squares solution, or NaN if it cannot be vouched for."""
        hessian = self.hessian

        def allowed(x: Array) -> Array:
            return hessian.eps**0.25 * jnp.maximum(hessian.size(x), hessian.shrunk.min())

        def stage(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
            """Take out the flat part, solve, and take out what rounding has put back."""
            x, solves = state[0], k == 1
            start = jnp.where(self.is_tied & ~solves, x, 0)
            found = hessian.relaxed(start, jnp.where(solves, x, 0))
            is_solved = found.residual * jnp.maximum(found.growth, self.growth) <= allowed(found.x)
            rest = jnp.where(self.is_tied, x - found.x, x)
            x, is_done = choose(solves, (found.x, is_solved), (rest, hessian.is_flat(found, start)))
            return x, state[1] & is_done

        def solved(b: Array) -> tuple[Array, Array]:
            return jax.lax.fori_loop(jnp.int32(0), jnp.int32(3), stage, (b, self.is_sound))

        # Squares could leave the range of floats.
        b = hessian.unit * b
        peak = jnp.abs(b).max()
        b /= jnp.where(peak == 0, 1, peak)
        (x, again), is_done = jax.vmap(solved)(jnp.stack([b, _OTHER * b]))
        is_sound = is_done[0] & (hessian.size(x - again / _OTHER) <= allowed(x) / 4)
        return jnp.where(is_sound, hessian.unit * x * peak, jnp.nan)
