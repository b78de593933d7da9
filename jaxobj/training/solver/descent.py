"""Line searches along L-BFGS directions, until the residual is down to rounding or stops falling.

Each pass evaluates the objective once, whether that begins a line search or continues one. Under `vmap`, no
problem then waits for another's search.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.training.solver.directions import Memory, direction, facing
from jaxobj.training.solver.lanes import choose, in_any_lane
from jaxobj.training.solver.problem import Point, Problem

_TRIALS = 40  # in one line search
_PATIENCE = 200  # evaluations without progress
_POLISH = 10  # the same, once the residual is small enough to pass
PASS = 32  # that residual, in units of rounding


class _Search(NamedTuple):
    direction: Array
    length: Array
    too_short: Array
    too_long: Array
    trials: Array  # −1 before the start has been evaluated

    @classmethod
    def along(cls, direction: Array, trials: int) -> "_Search":
        one = jnp.ones((), direction.dtype)
        return cls(direction, one, 0 * one, jnp.inf * one, jnp.asarray(trials, jnp.int32))


class Progress(NamedTuple):
    point: Point
    best: Point
    error: Array  # at most 1 once the residual passes
    steps: Array


class _State(NamedTuple):
    progress: Progress
    search: _Search
    least_error: Array
    milestone: Array  # the value at the last progress
    idle: Array
    goes_on: Array


def vanishing(value: Array) -> float:
    """A value below which squares underflow."""
    return float(jnp.finfo(value.dtype).tiny) ** 0.5


class Descent(NamedTuple):
    problem: Problem
    tolerance: Array | None
    max_steps: Array | int
    aim: Array | float = 1 / PASS  # the error at which to stop, without a tolerance

    def error(self, point: Point, curvature: Array) -> Array:
        """Each residual over what is allowed: `tolerance`, or else a few times the gradient's own rounding."""
        residual = jnp.abs(self.problem.residual(point))
        if self.tolerance is None:
            allowed = PASS * self.problem.eps * jnp.sqrt(curvature) * jnp.sqrt(point.energy(curvature))
        else:
            allowed = self.tolerance.astype(residual.dtype)
        return jnp.where(residual == 0, 0, residual / allowed)

    def run(self, start: Progress, memory: Memory, curvature: Array, needed: Array) -> tuple[Progress, Memory]:
        """From `start.point.w`. It ends on the best point seen, unless another passes."""
        search = _Search.along(jnp.zeros_like(curvature), -1)

        def advance(both: tuple[_State, Memory]) -> tuple[_State, Memory]:
            state, memory = self._advance(*both, curvature)
            return choose(both[0].goes_on, state, both[0]), memory

        first = _State(start, search, search.too_long, start.best.value, jnp.zeros((), jnp.int32), needed)
        state, memory = jax.lax.while_loop(lambda both: in_any_lane(both[0].goes_on), advance, (first, memory))
        found = state.progress
        return found._replace(point=choose(found.error <= 1, found.point, found.best)), memory

    def _advance(self, state: _State, memory: Memory, measured: Array) -> tuple[_State, Memory]:
        problem, penalty, search = self.problem, self.problem.kinked, state.search
        (point, best, _, steps), is_first = state.progress, search.trials < 0
        aim = point.w + search.length * search.direction
        trial = problem.at(w := penalty.stopped(point.w, aim))

        # The change in value as predicted by the gradient at either end. Where rounding hides the true change,
        # their mean stands in for it, so the search keeps working to the precision of the gradient.
        before, after = facing(penalty, point, w), facing(penalty, trial, point.w)
        at_start, at_end = ((gradient * (w - point.w)).sum() for gradient in (before, after))
        change, size = trial.value - point.value, jnp.abs(point.value)
        hidden = jnp.abs(change) <= PASS * problem.eps * point.energy(jnp.minimum(measured, memory.diagonal))
        change = jnp.where(hidden & (change <= size), (at_start + at_end) / 2, change)
        falls = trial.is_finite & (at_start < 0) & (change <= 1e-4 * at_start)
        is_steep = falls & (at_end < 0.9 * at_start) & (w == aim).all()
        is_endless = is_steep & (search.trials >= _TRIALS // 2) & (search.too_long == jnp.inf) & (trial.value < 0)
        could_go_on = is_steep & (search.trials < jnp.where(hidden, 3, _TRIALS // 2))  # The slope may be rounding.
        # A search that keeps failing is up against a kink. Stepping just over it teaches the memory the kink.
        over = (search.trials >= 2) & trial.is_finite & (change <= 1e-3 * size)
        accepted = is_first | (falls & ~could_go_on) | (over & ~falls)

        memory = memory.remember(w - point.w, after - before, accepted & state.goes_on)
        point = choose(accepted, trial, point)
        best = choose((trial.is_finite & (trial.value <= best.value)) | (steps == 0), trial, best)
        heading, is_settled = direction(penalty, memory, point)
        fresh = _Search.along(heading, 0)
        search = choose(accepted, fresh, _narrowed(search, falls, at_start, change))

        # Curvature that has since vanished, or that is only a kink's, must not excuse a residual.
        error = self.error(point, jnp.minimum(measured, memory.diagonal)).max()
        lower = ~(best.value >= state.milestone - 4 * problem.eps * jnp.abs(state.milestone))
        nearer = error < 0.8 * state.least_error
        idle = jnp.where(lower | nearer, 0, state.idle + 1)
        done = is_settled & (error <= (self.aim if self.tolerance is None else 1))
        stalled = (idle >= jnp.where((error <= 1) & (self.aim > 0), _POLISH, _PATIENCE)) | (search.trials >= _TRIALS)
        stalled |= ((point.value > 0) & (point.value < vanishing(size))) | (accepted & is_endless)
        goes_on = ~done & ~stalled & (steps + 1 < self.max_steps) & point.is_finite
        least, milestone = jnp.where(nearer, error, state.least_error), jnp.where(lower, best.value, state.milestone)
        return _State(Progress(point, best, error, steps + 1), search, least, milestone, idle, goes_on), memory


def _narrowed(search: _Search, falls: Array, slope: Array, change: Array) -> _Search:
    """The next trial of a search for the weak Wolfe conditions, which also hold across kinks in the loss."""
    short = jnp.where(falls, search.length, search.too_short)
    long = jnp.where(falls, search.too_long, search.length)
    parabola = jnp.clip(jnp.nan_to_num(slope / (2 * (slope - change))), 0.1, 0.5)
    length = jnp.where(long == jnp.inf, 4 * short, jnp.where(short > 0, (short + long) / 2, parabola * long))
    return _Search(search.direction, length, short, long, search.trials + 1)
