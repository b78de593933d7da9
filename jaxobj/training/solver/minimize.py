"""Solve an objective on a full batch."""

import functools
from typing import Any, Generic, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import is_concrete
from jaxobj.inputs.conversion import as_array
from jaxobj.inputs.domains import NON_NEGATIVE, require_count
from jaxobj.inputs.results import extensible
from jaxobj.inputs.types import ArrayLike, ObjectiveFunction, Params, PyTree
from jaxobj.numerics.vectors import parted
from jaxobj.penalties.interface import Combined
from jaxobj.penalties.kinds import L2
from jaxobj.penalties.placed import Placed
from jaxobj.tracing.compiling import compiled
from jaxobj.training.solver.derivative import held, tracers, with_derivative
from jaxobj.training.solver.descent import Descent
from jaxobj.training.solver.posed import OnVector, Posed, problem_at, rows, value_and_gradient
from jaxobj.training.solver.restarts import Ending, Status, solve
from jaxobj.training.solver.stages import past_kinks, past_symmetries

MAX_STEPS = 20_000


@extensible
class Solution(NamedTuple, Generic[Params]):
    """What `minimize` returns.

    Attributes:
        params: a tree like the start: the solution or, if it has not converged, the best point seen.
        value: the objective there, a scalar.
        converged: whether the status is `CONVERGED`.
        steps: how many times the descent evaluated the objective.
        status: a `Status`, as an integer array.

    >>> lasso = jo.objective(lambda w, x: x @ w, jo.squared_error, penalty=jo.l1(0.5))
    >>> found = jo.minimize(lasso, jnp.zeros(2), (jnp.eye(2), jnp.array([2.0, 0.3])))
    >>> round(float(found.value), 3), bool(found.status == jo.Status.CONVERGED)
    (0.92, True)
    """

    params: Params
    value: Array
    converged: Array
    steps: Array
    status: Array | None = None

    def __repr__(self) -> str:
        if not is_concrete(self[1:]):
            return "Solution(<traced>)"
        ends = f"converged={self.converged}" if self.status is None else named_statuses(self.status)
        if np.ndim(self.value) == 0:
            return f"Solution(value={self.value:.6g}, {ends}, steps={self.steps})"
        return f"Solution({ends}, steps={np.max(self.steps)})"


def named_statuses(status: Array | np.ndarray) -> str:
    found = zip(*np.unique(np.asarray(status), return_counts=True), strict=True)
    return ", ".join((f"{count} " if np.ndim(status) else "") + Status(code).name for code, count in found)


def checked_limits(tolerance: ArrayLike | None, max_steps: ArrayLike) -> tuple[Any, Any]:
    if tolerance is not None:
        tolerance = as_array("tolerance", tolerance)
        NON_NEGATIVE.require("tolerance", tolerance)
    if is_concrete(max_steps):
        max_steps = min(require_count("max_steps", np.asarray(max_steps)[()]), 2**31 - 1)
    return tolerance, max_steps


def minimize(
    objective: ObjectiveFunction,
    params: Params,
    batch: object,
    *,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
    **model_kwargs: Any,
) -> Solution[Params]:
    """Minimise `objective(params, batch)` from `params`, with exact zeros and no step size to choose.

    It works under `jit` and `vmap`. `.params` and `.value` can be differentiated in all that the objective reads.
    The derivative is the minimiser's, and is NaN unless it has converged.

    Args:
        objective: an `Objective`, or any function `(params, batch) -> scalar`.
        params: the start, as any pytree. Its floating-point arrays are solved for.
        batch: all the data, as the objective takes it.
        tolerance: a scalar. It has converged when `kkt_residual` is within that. By default, it has when starting
            again would gain nothing beyond rounding, whatever the scale of the data.
        max_steps: the most evaluations of the objective that the descent may take.
        **model_kwargs: passed to the model whole.

    Returns: a `Solution`. Read its `.converged`, since a solve that fails to converge does not raise.

    >>> lasso = jo.objective(lambda w, x: x @ w, jo.squared_error, penalty=jo.l1(0.5))
    >>> jo.minimize(lasso, jnp.zeros(2), (jnp.eye(2), jnp.array([2.0, 0.3]))).params.round(4).tolist()
    [1.5, 0.0]
    """
    posed, limits = Posed(objective, params, batch, model_kwargs), checked_limits(tolerance, max_steps)
    given = posed.traced(value_and_gradient), posed.penalty
    programs, floats, limits = held((given, posed.floats, limits))
    entries = functools.cache(lambda: held(posed.traced(rows)))
    if is_concrete((programs, floats, limits, jnp.zeros(()))):
        ending, found = compiled(_first, programs)(floats, limits)
        if ending.is_doubtful:
            ending, found = compiled(_symmetries, entries())(ending)
        if ending.is_kinked:
            ending, found = compiled(_kinks, programs)(floats, limits, ending)
    else:
        found = compiled(_every_stage, (programs, entries()))(floats, limits)
    posed.explain(found.value if not is_concrete(found) or found.status != Status.NON_FINITE else np.nan)
    floats, value = found[:2]
    if tracers(given):
        floats, value = with_derivative(given, entries(), (floats, value), found.converged)
    return found._replace(params=posed.others.combine(floats), value=value)


def _with_solution(ending: Ending, like: tuple) -> tuple[Ending, Solution]:
    point, status, steps, *_ = ending
    return ending, Solution(parted(point.w, like), point.value, status == Status.CONVERGED.value, steps, status)


def _first(programs: tuple[OnVector, Placed], floats: list[Array], limits: tuple) -> tuple[Ending, Solution]:
    problem, w = problem_at(programs, floats)
    return _with_solution(solve(Descent(problem, *limits), w), programs[0].like)


def _symmetries(entries: OnVector, ending: Ending) -> tuple[Ending, Solution]:
    ending = past_symmetries(lambda w: entries(w, jnp.ones_like(w[0])), entries.eps, ending)
    return _with_solution(ending, entries.like)


def _kinks(
    programs: tuple[OnVector, Placed], floats: list[Array], limits: tuple, ending: Ending
) -> tuple[Ending, Solution]:
    return _with_solution(past_kinks(problem_at(programs, floats)[0], limits[1], ending), programs[0].like)


def _every_stage(both: tuple[tuple[OnVector, Placed], OnVector], floats: list[Array], limits: tuple) -> Solution:
    problem, w = problem_at(both[0], floats)
    # Measured out here, the first curvature is found once for a whole `vmap` over strengths.
    curvature = problem._replace(penalty=Combined()).curvature(problem.kinked.inside(w), jnp.asarray(True))
    ending = solve(Descent(problem, *limits), w, curvature + 2 * problem.strength(L2, w))
    found = _with_solution(ending, both[1].like)[1]
    return found if limits[0] is not None else _kinks(both[0], floats, limits, _symmetries(both[1], ending)[0])[1]


def kkt_residual(objective: ObjectiveFunction, params: PyTree, batch: object, **model_kwargs: Any) -> Array:
    """The largest entry of the objective's least subgradient, which is 0 exactly at a stationary point.

    For a zero weight that is how far the loss's gradient exceeds the L1 strength. Kinks in the loss, such as
    the hinge's, are not allowed for.

    Args:
        objective, batch, **model_kwargs: as in `minimize`.
        params: the point to check.

    Returns: a scalar of at least 0, in the units of the gradient.

    >>> lasso = jo.objective(lambda w, x: w * x, jo.squared_error, penalty=jo.l1(1.0))
    >>> float(jo.kkt_residual(lasso, jnp.zeros(1), (1.0, 2.0)))
    3.0
    """
    posed = Posed(objective, params, batch, model_kwargs)
    residual = compiled(_kkt_residual, (posed.traced(value_and_gradient), posed.penalty))(posed.floats)
    posed.explain(residual)
    return residual


def _kkt_residual(programs: tuple[OnVector, Placed], floats: list[Array]) -> Array:
    problem, w = problem_at(programs, floats)
    point = problem.at(w)
    residual = jnp.where(problem.kinked.inside(w) == w, jnp.abs(problem.residual(point)), jnp.inf)
    return jnp.where(jnp.isnan(point.value) | jnp.isnan(residual).any(), jnp.nan, residual.max())
