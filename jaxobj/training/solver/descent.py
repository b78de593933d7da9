"""The solver's loop: line searches, restarts, and the test of convergence.

Each pass evaluates the objective once, whether that begins a line search or continues one. Under `vmap`, no
problem then waits for another's search.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.training.solver.directions import Memory, direction, facing, fresh_memory, remember, to_kinks
from jaxobj.training.solver.problem import Problem

_TRIALS = 40  # in one line search
_PATIENCE = 200  # evaluations without progress before a restart
_POLISH = 10  # the same, once the residual is small enough to pass
_PASS = 32  # that residual, in units of rounding


class Point(NamedTuple):
    w: Array
    value: Array
    gradient: Array


class _Search(NamedTuple):
    direction: Array
    length: Array
    too_short: Array
    too_long: Array
    trials: Array


class State(NamedTuple):
    point: Point
    best: Point
    search: _Search
    memory: Memory
    curvature: Array  # measured at the last restart
    error: Array  # at most 1 once converged
    least_error: Array
    milestone: Array  # the value at the last progress
    idle: Array
    steps: Array


def _choose(condition: Array, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), a, b)


class Descent(NamedTuple):
    problem: Problem
    tolerance: Array | None
    max_steps: Array | int

    def run(self, w: Array) -> tuple[Point, Array, Array]:
        """The solution or else the best point seen, whether it converged, and the evaluations made."""
        point = Point(w, *self.problem.value_and_gradient(w))

        def attempt(carry: tuple[State, Array]) -> tuple[State, Array]:
            before = carry[0]
            state = jax.lax.while_loop(self._goes_on, self._advance, before)
            alive = (state.steps < self.max_steps) & _is_finite(state.point)
            stuck = ~(state.error <= 1) & alive
            again = self._restart(state.point, state.best, state.steps, stuck)
            gained = state.milestone < before.milestone
            return _choose(stuck, again, state), stuck & gained

        first = self._restart(point, point, jnp.zeros((), jnp.int32), True)
        state, _ = jax.lax.while_loop(lambda carry: carry[1], attempt, (first, jnp.asarray(True)))
        converged = (state.error <= 1) & _is_finite(state.point)
        return _choose(converged, state.point, state.best), converged, state.steps

    def _restart(self, point: Point, best: Point, steps: Array, needed: Array | bool) -> State:
        curvature = self.problem.curvature(point.w, needed)
        memory = fresh_memory(curvature)
        error = self._error(point, curvature)
        search = self._new_search(point, memory)
        return State(point, best, search, memory, curvature, error, error, best.value, jnp.zeros_like(steps), steps)

    def _new_search(self, point: Point, memory: Memory) -> _Search:
        one = jnp.ones_like(point.value)
        d = direction(self.problem, memory, point.w, point.gradient)
        return _Search(d, one, 0 * one, jnp.inf * one, jnp.zeros((), jnp.int32))

    def _error(self, point: Point, curvature: Array) -> Array:
        """The residual over what is allowed: `tolerance`, or else a few times the gradient's own rounding."""
        residual = jnp.abs(self.problem.residual(point.w, point.gradient))
        if self.tolerance is None:
            allowed = _PASS * self.problem.eps * jnp.sqrt(curvature) * jnp.sqrt(_energy(point, curvature))
        else:
            allowed = self.tolerance.astype(residual.dtype)
        return jnp.where(residual == 0, 0, residual / allowed).max()

    def _goes_on(self, state: State) -> Array:
        passes = state.error <= 1
        done = state.error <= (1 / _PASS if self.tolerance is None else 1)
        point = state.point
        held, step = to_kinks(self.problem, point.w, point.gradient, state.memory.diagonal)
        done &= ~(held & (step != 0)).any()
        stalled = (state.idle >= jnp.where(passes, _POLISH, _PATIENCE)) | (state.search.trials >= _TRIALS)
        return ~done & ~stalled & (state.steps < self.max_steps) & _is_finite(point)

    def _advance(self, state: State) -> State:
        problem, point, search = self.problem, state.point, state.search
        aim = point.w + search.length * search.direction
        w = problem.each(lambda penalty, *arrays: penalty.stopped(*arrays), point.w, aim)
        trial = Point(w, *problem.value_and_gradient(w))

        # The change in value as predicted by the gradient at either end. Where rounding hides the true change,
        # their mean stands in for it, so the search keeps working to the precision of the gradient.
        before, after = (problem.each(facing, p.w, p.gradient, q.w) for p, q in ((point, trial), (trial, point)))
        at_start, at_end = ((gradient * (w - point.w)).sum() for gradient in (before, after))
        curvature = jnp.minimum(state.curvature, state.memory.diagonal)
        change = trial.value - point.value
        hidden = jnp.abs(change) <= _PASS * problem.eps * _energy(point, curvature)
        change = jnp.where(hidden, (at_start + at_end) / 2, change)
        falls = _is_finite(trial) & (at_start < 0) & (change <= 1e-4 * at_start)
        could_go_on = (at_end < 0.9 * at_start) & (w == aim).all() & (search.trials < _TRIALS // 2)
        # A search that keeps failing is up against a kink. Stepping just over it teaches the memory the kink.
        over = (search.trials >= 2) & _is_finite(trial) & (change <= 1e-3 * jnp.abs(point.value))
        accepted = (falls & ~could_go_on) | (over & ~falls)

        memory = remember(state.memory, w - point.w, after - before, accepted)
        point = _choose(accepted, trial, point)
        search = _choose(accepted, self._new_search(point, memory), _narrowed(search, falls, at_start, change))
        best = _choose(_is_finite(trial) & (trial.value <= state.best.value), trial, state.best)

        # Curvature that has since vanished, or that is only a kink's, must not excuse a residual.
        error = self._error(point, jnp.minimum(state.curvature, memory.diagonal))
        lower = best.value < state.milestone - 4 * problem.eps * jnp.abs(state.milestone)
        nearer = error < 0.8 * state.least_error
        return State(
            point,
            best,
            search,
            memory,
            state.curvature,
            error,
            jnp.where(nearer, error, state.least_error),
            jnp.where(lower, best.value, state.milestone),
            jnp.where(lower | nearer, 0, state.idle + 1),
            state.steps + 1,
        )


def _narrowed(search: _Search, falls: Array, slope: Array, change: Array) -> _Search:
    """The next trial of a search for the weak Wolfe conditions, which also hold across kinks in the loss."""
    short = jnp.where(falls, search.length, search.too_short)
    long = jnp.where(falls, search.too_long, search.length)
    parabola = jnp.clip(jnp.nan_to_num(slope / (2 * (slope - change))), 0.1, 0.5)
    length = jnp.where(long == jnp.inf, 4 * short, jnp.where(short > 0, (short + long) / 2, parabola * long))
    return _Search(search.direction, length, short, long, search.trials + 1)


def _energy(point: Point, curvature: Array) -> Array:
    """The size of the terms that make up the value, which sets the scale of rounding."""
    return jnp.abs(point.value) + (curvature * point.w * point.w).sum()


def _is_finite(point: Point) -> Array:
    return jnp.isfinite(point.value) & jnp.isfinite(point.gradient).all()
