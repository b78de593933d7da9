"""Descend, look at where that led, and start again from there until the verdict is in."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.penalties.kinds import L1
from jaxobj.training.solver.descent import PASS, Descent, Progress
from jaxobj.training.solver.directions import Memory
from jaxobj.training.solver.kinks import LARGEST
from jaxobj.training.solver.lanes import choose, in_any_lane, when
from jaxobj.training.solver.problem import Point
from jaxobj.training.solver.survey import DENSE, surveyed
from jaxobj.training.solver.verdict import Finding, Spectrum, examine


class Status(enum.IntEnum):
    """Why a solve ended. Results hold it as an integer array, which `==` compares with these.

    Attributes:
        CONVERGED: starting again from here gains nothing beyond rounding, or the given tolerance is met.
        DIVERGED: the value is least only as some parameter runs off, as with separable classes.
        STALLED: no progress, and no proof of a minimum. Often float32 is too coarse.
        MAX_STEPS: the steps ran out.
        NON_FINITE: the value or the gradient is not finite.

    >>> status = np.array([0, 0, 2])  # as in a Path
    >>> [jo.Status(code).name for code in status[status != jo.Status.CONVERGED]]
    ['STALLED']
    """

    CONVERGED = 0
    DIVERGED = 1
    STALLED = 2
    MAX_STEPS = 3
    NON_FINITE = 4


_RUNNING, _RESTARTS = -1, 100


class Ending(NamedTuple):
    point: Point
    status: Array
    steps: Array
    curvature: Array
    spectrum: Spectrum
    is_doubtful: Array  # It has stalled only for its unresolved directions.
    is_kinked: Array  # It has stalled with a gradient that is far from 0.


class _Round(NamedTuple):
    progress: Progress
    status: Array
    curvature: Array
    first_curvature: Array
    finding: Finding
    before: Array  # the value at the last verdict
    is_doubtful: Array
    is_kinked: Array


def solve(descent: Descent, w: Array, curvature: Array | None = None) -> Ending:
    """`curvature` is that at `w`, if it is known."""
    problem, infinite, no = descent.problem, jnp.full((), jnp.inf, w.dtype), jnp.asarray(False)
    point, memory = Point(problem.kinked.inside(w), infinite, jnp.zeros_like(w)), Memory.empty(w, problem.penalty)
    blank = Finding.none_yet(point.w)
    known = jnp.zeros_like(w) if curvature is None else curvature

    def once(carry: tuple[_Round, Memory, Array]) -> tuple[_Round, Memory, Array]:
        (old, memory, number), is_first = carry, carry[2] == 0
        point, is_running = old.progress.point, old.status == _RUNNING
        passes = old.progress.error <= 1
        is_judged = is_running & ~is_first & point.is_finite & ~(passes & (descent.tolerance is not None))
        # One unvouched weight, such as an intercept, needs no scale relative to others.
        is_measured = jnp.where(
            is_first, curvature is None, is_judged & ~(passes & (problem.unvouched(point).sum() <= 1))
        )
        stale = jnp.where(is_first, known, jnp.minimum(old.curvature, memory.diagonal))
        survey = surveyed(problem, point, stale, memory.hints, is_measured, is_judged)
        measured = survey.curvature
        is_small = descent._replace(tolerance=None).error(point, measured) <= 1
        finding = when(is_judged, lambda: examine(problem, point, survey, is_small), old.finding)

        new = _judged(descent, old._replace(curvature=measured), finding, is_small.all(), number)
        first = old._replace(curvature=measured, first_curvature=measured)
        new = choose(is_first, first, choose(is_running, new, old))
        goes_on, memory = new.status == _RUNNING, memory.restarted(measured)
        if w.size <= DENSE:
            directions, values, _, is_resolved, *_ = finding.spectrum
            steps = jnp.where(is_resolved[:, None], directions, 0)
            memory = memory.seeded(steps, steps * jnp.abs(values)[:, None] * measured[None])
        start = new.progress._replace(point=point._replace(w=jnp.where(goes_on, finding.lower, point.w)))
        # A small residual has misled, so the aim tightens, and beyond a single rounding it is dropped.
        aim = descent.aim * jnp.where(is_first, 1, jnp.where((number == 1) & (descent.aim >= 1), 1 / PASS, 0))
        aim = aim.astype(w.dtype)
        progress, memory = descent._replace(aim=aim).run(start, memory, measured, goes_on)
        return new._replace(progress=choose(goes_on, progress, new.progress)), memory, number + 1

    zero = jnp.zeros((), jnp.int32)
    start = _Round(Progress(point, point, infinite, zero), zero + _RUNNING, known, known, blank, infinite, no, no)
    end, *_ = jax.lax.while_loop(lambda x: in_any_lane(x[0].status == _RUNNING), once, (start, memory, zero))
    return Ending(end.progress.point, end.status, end.progress.steps, end.curvature, end.finding.spectrum, *end[-2:])


def _judged(descent: Descent, old: _Round, finding: Finding, is_small: Array, number: Array) -> _Round:
    (point, _, error, steps), eps = old.progress, descent.problem.eps
    size, energy = jnp.abs(point.value), point.energy(old.curvature)
    # As a σ collapses, rounding the other parameters comes to change the value itself.
    has_grown = (point.value < 0) | ((size > 1e-3) & (energy > 1e8 * point.energy(old.first_curvature)))
    has_collapsed = has_grown & ~(eps * eps * energy < 1e-4 * size) & (energy > 0)
    # Curvature that was there and has gone is a plateau's. So is none at all.
    loose = descent.problem.unvouched(point)
    is_flat = loose & (old.curvature == 0)
    is_lost = (is_flat & (old.first_curvature > 0)).any() & (not descent.problem.kinked.parts) | is_flat.all()
    is_minimum = finding.is_minimum & ~(is_lost & (point.value != 0)) & (descent.tolerance is None)

    # A slope without curvature is a kink's, where L-BFGS soon only crawls.
    little = jnp.where(is_flat.any() & ~is_small & (point.w.size <= LARGEST), 1e-3, 4 * eps) * size
    has_gained = ~(point.value >= old.before - little) | (finding.gain < old.finding.gain / 2)
    is_done = finding.is_minimum & (is_small | (error <= 1)) & (descent.tolerance is None)
    # Unresolved directions may hold more than a symmetry where the terms of the value largely cancel, or where a
    # residual that passes for rounding is much of an L1's strength.
    l1 = descent.problem.strength(L1, point.w)
    is_blurred = (eps * energy > 1e-3 * size) | ((l1 > 0) & (jnp.abs(descent.problem.residual(point)) > l1 / 16)).any()
    is_done &= ~(finding.spectrum.is_doubtful & is_blurred & (number == 1))
    goes_on = ((finding.lower != point.w).any() | (has_gained & ~is_done)) & (number < _RESTARTS)
    is_doubtful = is_minimum & finding.spectrum.is_doubtful
    verdicts = {
        Status.NON_FINITE: ~point.is_finite,
        Status.CONVERGED: (error <= 1) & (descent.tolerance is not None),
        _RUNNING: goes_on & (steps < descent.max_steps),
        Status.DIVERGED: finding.runs_off | has_collapsed,
    }
    status = jnp.where(
        is_minimum & ~is_doubtful,
        Status.CONVERGED.value,
        jnp.where(steps < descent.max_steps, Status.STALLED.value, Status.MAX_STEPS.value),
    )
    for verdict, holds in reversed(verdicts.items()):
        status = jnp.where(holds, int(verdict), status)
    is_stalled = status == Status.STALLED.value
    is_kinked = is_stalled & ~is_small & ~finding.is_minimum & (descent.tolerance is None)
    old = old._replace(is_doubtful=is_stalled & is_doubtful, is_kinked=is_kinked)
    return old._replace(status=status.astype(jnp.int32), finding=finding, before=point.value)
