"""Solve an objective on a full batch."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import is_concrete, promoted
from jaxobj.inputs.conversion import as_array
from jaxobj.inputs.domains import NON_NEGATIVE, require_count
from jaxobj.inputs.trees import Others, partition_trained, trainable
from jaxobj.inputs.types import ArrayLike, ObjectiveFunction, Params, PyTree
from jaxobj.numerics.cpu import by_platform
from jaxobj.objectives.model_loss import ModelLoss
from jaxobj.objectives.objective import Objective, batch_for, check_batch, keywords_for, penalized
from jaxobj.penalties.kinds import Kind
from jaxobj.penalties.penalty import Penalty, l1
from jaxobj.penalties.placed import Placed
from jaxobj.tracing.compiling import compiled, on_device
from jaxobj.tracing.programs import trace
from jaxobj.training.solver.descent import Descent
from jaxobj.training.solver.problem import Problem, Smooth, with_penalty

_MAX_STEPS = 20_000


class Solution(NamedTuple, Generic[Params]):
    """`steps` counts evaluations of the objective. If not `converged`, `params` is the best point seen."""

    params: Params
    value: Array
    converged: Array
    steps: Array

    def __repr__(self) -> str:
        if is_concrete(self[1:]) and np.ndim(self.value) == 0:
            return f"Solution(value={self.value:.6g}, converged={self.converged}, steps={self.steps})"
        if is_concrete(self[1:]):
            return f"Solution({np.sum(self.converged)} of {np.size(self.value)} converged, steps={np.max(self.steps)})"
        return "Solution(<traced>)"


def _run(
    fn: Callable, objective: Objective, params: PyTree, batch: object, kwargs: dict[str, Any], *options: Any
) -> Any:
    """`fn(smooth, penalty, floats, *options)`, compiled. Its first result is NaN if a target or weight is bad."""
    batch, kwargs = batch_for(objective, batch, kwargs), keywords_for(kwargs)
    floats, others = partition_trained(params)
    floats = [promoted(x)[0] for x in floats]
    data, cleaned = (
        objective.data.cleaned_once(batch) if isinstance(objective.data, ModelLoss) else (objective.data, batch)
    )
    smooth = Objective(data, Penalty(functions=objective.penalty.functions), objective.scales)

    def value_and_gradient(
        smooth: Objective, others: Others, batch: object, kwargs: dict[str, Any], floats: list[Array]
    ) -> tuple:
        def value(floats: list[Array]) -> Array:
            keywords = jax.tree.map(lambda x: x, kwargs)  # A copy, whose NNX streams the model may draw from.
            return smooth.total(smooth.terms(others.combine(floats), batch, **keywords))

        return jax.value_and_grad(value)(floats)

    program = trace(value_and_gradient, floats, fixed=(on_device(smooth), others, cleaned, kwargs))
    bound = jax.tree_util.Partial(fn, program, objective.penalty.placed(params))
    results = compiled(_in_full_precision, bound)(floats, *options)
    first = jax.tree.leaves(results)[0]
    if not is_concrete(first) or np.isnan(first):
        check_batch(objective, params, batch, kwargs)
    return results


def _in_full_precision(bound: jax.tree_util.Partial, *args: Any) -> Any:
    """With accelerators kept from rounding the operands of products, which no solver can see through."""
    program, penalty = bound.args
    exact = jax.default_matmul_precision("highest")(lambda: bound.func(program.with_full_precision(), penalty, *args))
    # A CPU never rounds them, and on JAX 0.12 "highest" makes its matrix-vector products up to 12 times slower.
    return by_platform(cpu=lambda: bound(*args), default=exact)


@jax.custom_jvp
@jax.jit
def _not_differentiable(arrays: list[Array]) -> list[Array]:
    """The arrays. If JAX drops the rule that raises, the square root of 0 makes each derivative NaN."""
    return [x + 0 * jnp.sqrt(jnp.where(jnp.isfinite(x), x - jax.lax.stop_gradient(x), 0)) for x in arrays]


@_not_differentiable.defjvp
def _refuse(primals: tuple, tangents: tuple) -> tuple:
    raise TypeError(
        "jo.minimize cannot be differentiated: the derivative of its loop is not that of the minimiser. Wrap its "
        "inputs in jax.lax.stop_gradient, or differentiate the optimality conditions with jax.lax.custom_root."
    )


def minimize(
    objective: ObjectiveFunction,
    params: Params,
    batch: object,
    *,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike = _MAX_STEPS,
    **model_kwargs: Any,
) -> Solution[Params]:
    """Minimise `objective(params, batch)` from `params`, with exact zeros and no step size to choose.

    It has converged when `kkt_residual` is at most `tolerance`. By default it goes on until each parameter's
    residual is down to rounding, whatever the scale of the data. It works under `jit` and `vmap`.

    >>> import jaxobj as jo
    >>> lasso = jo.objective(lambda w, x: x @ w, jo.squared_error, penalty=jo.l1(0.5))
    >>> minimize(lasso, jnp.zeros(2), (jnp.eye(2), jnp.array([2.0, 0.3]))).params.round(4).tolist()
    [1.5, 0.0]
    """
    if tolerance is not None:
        tolerance = as_array("tolerance", tolerance)
        NON_NEGATIVE.require("tolerance", tolerance)
    if is_concrete(max_steps):
        max_steps = min(require_count("max_steps", np.asarray(max_steps)[()]), 2**31 - 1)
    params = trainable(params)
    value, floats, converged, steps = _run(
        _solve, penalized(objective, None), params, batch, model_kwargs, tolerance, max_steps
    )
    value, *floats = _not_differentiable([value, *floats])
    return Solution(partition_trained(params)[1].combine(floats), value, converged, steps)


def _solve(
    smooth: Smooth, penalty: Placed, floats: list[Array], tolerance: Array | None, max_steps: Array | int
) -> tuple:
    problem = Problem(smooth, penalty, floats)
    point, converged, steps = Descent(problem, tolerance, max_steps).run(problem.start)
    return point.value, problem.floats(point.w), converged, steps


def kkt_residual(objective: ObjectiveFunction, params: PyTree, batch: object, **model_kwargs: Any) -> Array:
    """The largest entry of the objective's least subgradient, which is 0 exactly at a stationary point.

    For a zero weight that is how far the loss's gradient exceeds the L1 strength. Kinks in the loss, such as
    the hinge's, are not allowed for.

    >>> import jaxobj as jo
    >>> lasso = jo.objective(lambda w, x: w * x, jo.squared_error, penalty=jo.l1(1.0))
    >>> float(kkt_residual(lasso, jnp.zeros(1), (1.0, 2.0)))
    3.0
    """
    return _run(_kkt_residual, penalized(objective, None), trainable(params), batch, model_kwargs)


def _kkt_residual(smooth: Smooth, penalty: Placed, floats: list[Array]) -> Array:
    problem = Problem(smooth, penalty, floats)
    value, gradient = problem.value_and_gradient(problem.start)
    residual = jnp.abs(problem.residual(problem.start, gradient))
    return jnp.where(jnp.isnan(value) | jnp.isnan(residual).any(), jnp.nan, residual.max())


def zeroing_strength(objective: Objective, params: PyTree, batch: object, **model_kwargs: Any) -> Array:
    """The smallest L1 strength at which every selected weight is zero: where a regularisation path starts.

    It applies to the leaves that the objective's L1 and group lasso take, or else to `jo.weights`. With several
    such terms it is the strength of the first, the others keeping their ratio to it. The other parameters, such as
    an intercept, are fitted first. It is NaN if that fit is not finite.

    >>> import jaxobj as jo
    >>> least_squares = jo.objective(lambda w, x: w * x, jo.squared_error)
    >>> round(float(zeroing_strength(least_squares, jnp.zeros(1), (1.0, 2.0))), 4)
    4.0
    """
    is_smooth = all(summand.kind.is_smooth for summand in penalized(objective, None).penalty.summands)
    objective = penalized(objective, l1(1.0) if is_smooth else None)
    return _run(_zeroing_strength, objective, trainable(params), batch, model_kwargs)


def _zeroing_strength(smooth: Smooth, penalty: Placed, floats: list[Array]) -> Array:
    kinked = penalty.kinked
    first = kinked.kinds[0].strength
    ratios = [jnp.where(first == 0, 1, kind.strength / jnp.where(first == 0, 1, first)) for kind in kinked.kinds]
    unit = Placed(tuple(map(Kind.at, kinked.kinds, ratios)), kinked.places).per_leaf(promoted(*floats))
    rest = [i for i in range(len(floats)) if i not in unit]

    def at_zero(others: list[Array]) -> tuple[Array, list[Array]]:
        given = dict(zip(rest, others, strict=True))
        return with_penalty(smooth, penalty.smooth, [given.get(i, jnp.zeros_like(w)) for i, w in enumerate(floats)])

    def of_others(others: list[Array]) -> tuple[Array, list[Array]]:
        value, gradient = at_zero(others)
        return value, [gradient[i] for i in rest]

    fitted = _solve(of_others, Placed(), [floats[i] for i in rest], None, _MAX_STEPS)[1] if rest else []
    pulls = promoted(*at_zero(fitted)[1])
    info = jnp.finfo(pulls[0].dtype)

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = jnp.sqrt(ends[0]) * jnp.sqrt(ends[1])
        holds = jnp.stack([~unit[i].residual(0 * pulls[i], pulls[i] / middle).any() for i in unit]).all()
        return jnp.where(holds, ends[0], middle), jnp.where(holds, middle, ends[1])

    largest = jnp.stack([jnp.abs(pulls[i]).max() for i in unit]).max()
    low, high = jax.lax.fori_loop(0, info.bits, halve, (largest * 2.0**-40, largest * 2.0**40))
    high = jnp.where(high < largest * 2.0**40, high, jnp.where(largest > 0, jnp.inf, largest))
    return high * (1 + 32 * float(info.eps))  # So that rounding revives no weight.
