"""Solve an objective on a full batch."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import Data, Tree, is_concrete, promoted
from jaxobj.inputs.domains import NON_NEGATIVE, require_count
from jaxobj.inputs.trees import Rest, for_jit, split, split_floats, trainable
from jaxobj.numerics.compiling import jit_as_it_is_now
from jaxobj.numerics.products import in_full_precision
from jaxobj.objectives.objective import Objective, batch_for, check_batch, penalized
from jaxobj.penalties.penalty import Penalty, l1
from jaxobj.penalties.shrinkage import norm
from jaxobj.training.solver.descent import Descent
from jaxobj.training.solver.problem import Problem

_MAX_STEPS = 20_000


class Solution(NamedTuple):
    """`steps` counts evaluations of the objective. If not `converged`, `params` is the best point seen."""

    params: Tree
    value: Array
    converged: Array
    steps: Array

    def __repr__(self) -> str:
        if is_concrete(self[1:]) and np.ndim(self.value) == 0:
            return f"Solution(value={self.value:.6g}, converged={self.converged}, steps={self.steps})"
        if is_concrete(self[1:]):
            return f"Solution({np.sum(self.converged)} of {np.size(self.value)} converged, steps={np.max(self.steps)})"
        return "Solution(<traced>)"


def _run(fn: Callable, objective: Callable, params: Tree, batch: Any, kwargs: dict[str, Any], *options: Any) -> Any:
    """`fn`, compiled, on a user's arguments. The first of its results is NaN if a target or weight is bad."""
    objective = penalized(objective, None)
    batch = batch_for(objective, batch)
    bound = jax.tree_util.Partial(fn, (objective, for_jit((params, batch, kwargs))))
    results = jit_as_it_is_now(in_full_precision, bound, lambda call, *_: _kkt_residual(*call.args))(*options)
    first = jax.tree.leaves(results)[0]
    if not is_concrete(first) or np.isnan(first):
        check_batch(objective, params, batch, kwargs)
    return results


@jax.custom_jvp
def _not_differentiable(x: Tree) -> Tree:
    return x


@_not_differentiable.defjvp
def _refuse(primals: tuple, tangents: tuple) -> tuple:
    raise TypeError(
        "jo.minimize cannot be differentiated: the derivative of its loop is not that of the minimiser. Wrap its "
        "inputs in jax.lax.stop_gradient, or differentiate the optimality conditions with jax.lax.custom_root."
    )


def minimize(
    objective: Callable[..., Any],
    params: Tree,
    batch: Any,
    *,
    tolerance: Data | None = None,
    max_steps: Data = _MAX_STEPS,
    **model_kwargs: Any,
) -> Solution:
    """Minimise `objective(params, batch)` from `params`, with exact zeros and no step size to choose.

    It has converged when `kkt_residual` is at most `tolerance`. By default it goes on until each parameter's
    residual is down to rounding, whatever the scale of the data. It works under `jit` and `vmap`.

    >>> import jaxobj as jo
    >>> lasso = jo.objective(lambda w, x: x @ w, jo.squared_error, penalty=jo.l1(0.5))
    >>> minimize(lasso, jnp.zeros(2), (jnp.eye(2), jnp.array([2.0, 0.3]))).params.round(4).tolist()
    [1.5, 0.0]
    """
    if tolerance is not None:
        NON_NEGATIVE.require("tolerance", tolerance)
    if is_concrete(max_steps):
        max_steps = min(require_count("max_steps", np.asarray(max_steps)[()]), 2**31 - 1)
    params = trainable(params)
    value, floats, converged, steps = _run(_solve, objective, params, batch, model_kwargs, tolerance, max_steps)
    floats, value = _not_differentiable((floats, value))
    return Solution(split_floats(params)[1].join(floats), value, converged, steps)


def _solve(given: tuple[Objective, Rest], tolerance: Array | None, max_steps: Data) -> tuple:
    problem = Problem(given[0], *given[1].join([]))
    point, converged, steps = Descent(problem, tolerance, max_steps).run(problem.start)
    return point.value, problem.floats(point.w), converged, steps


def kkt_residual(objective: Callable[..., Any], params: Tree, batch: Any, **model_kwargs: Any) -> Array:
    """The largest entry of the objective's least subgradient, which is 0 exactly at a stationary point.

    For a zero weight that is how far the loss's gradient exceeds the L1 strength. Kinks in the loss, such as
    the hinge's, are not allowed for.

    >>> import jaxobj as jo
    >>> lasso = jo.objective(lambda w, x: w * x, jo.squared_error, penalty=jo.l1(1.0))
    >>> float(kkt_residual(lasso, jnp.zeros(1), (1.0, 2.0)))
    3.0
    """
    return _run(_kkt_residual, objective, trainable(params), batch, model_kwargs)


def _kkt_residual(given: tuple[Objective, Rest]) -> Array:
    problem = Problem(given[0], *given[1].join([]))
    value, gradient = problem.value_and_gradient(problem.start)
    residual = jnp.abs(problem.residual(problem.start, gradient))
    return jnp.where(jnp.isnan(value) | jnp.isnan(residual).any(), jnp.nan, residual.max())


def zeroing_strength(objective: Objective, params: Tree, batch: Any, **model_kwargs: Any) -> Array:
    """The smallest L1 strength at which every selected weight is zero: where a regularisation path starts.

    It applies to the leaves that the objective's L1 takes, or its group lasso, or else to `jo.weights`. The
    other parameters, such as an intercept, are fitted first. It is NaN if that fit is not finite.

    >>> import jaxobj as jo
    >>> least_squares = jo.objective(lambda w, x: w * x, jo.squared_error)
    >>> round(float(zeroing_strength(least_squares, jnp.zeros(1), (1.0, 2.0))), 4)
    4.0
    """
    return _run(_zeroing_strength, objective, trainable(params), batch, model_kwargs)


def _zeroing_strength(given: tuple[Objective, Rest]) -> Array:
    objective, (params, batch, model_kwargs) = given[0], given[1].join([])
    sparse = [term for term in objective.penalty.terms if term.kind != "l2"]
    penalties = (Penalty(tuple(sparse)) if sparse else l1(1.0)).per_leaf(params)
    if any(len(penalty.kinks) > 1 for penalty in penalties):
        raise ValueError("With L1 and group lasso on one array there is no single strength. Pass one at a time.")
    ridge = tuple(term for term in objective.penalty.terms if term.kind == "l2")
    smooth = dataclasses.replace(objective, penalty=Penalty(ridge, objective.penalty.functions))

    flags = iter(penalties)
    chosen, rest = split(params, lambda _: bool(next(flags).kinks))
    zeros = [jnp.zeros_like(*promoted(w)) for w in chosen]

    def value(zeros: list[Array], rest: Rest, batch: Any) -> Array:
        return smooth.total(smooth.terms(rest.join(zeros), batch, **model_kwargs))

    if split_floats(rest)[0]:
        others = penalized(lambda rest, batch: value(zeros, rest, batch), None)
        fitted = _solve((others, for_jit((rest, batch, {}))), None, _MAX_STEPS)[1]
        rest = split_floats(rest)[1].join(fitted)
    gradients = jax.grad(value)(zeros, rest, batch)
    pulls = [norm(g, penalties[i].axes).max() for i, g in zip(rest.places, gradients, strict=True)]
    largest = jnp.stack(promoted(*pulls)).max()
    return largest * (1 + 32 * float(jnp.finfo(largest.dtype).eps))  # So that rounding revives no weight.
