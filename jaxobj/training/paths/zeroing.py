"""The least strength that holds every weight at its centre, where a path starts."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.inputs.arrays import on_host_if_concrete
from jaxobj.inputs.types import PyTree
from jaxobj.objectives.objective import Objective, penalized
from jaxobj.penalties.interface import Combined
from jaxobj.penalties.kinds import L1, Bounds
from jaxobj.penalties.makers import l1
from jaxobj.penalties.penalty import Penalty
from jaxobj.penalties.placed import Placed
from jaxobj.tracing.compiling import compiled
from jaxobj.training.solver.derivative import held, without_derivative
from jaxobj.training.solver.descent import Descent
from jaxobj.training.solver.flat import scaled
from jaxobj.training.solver.minimize import MAX_STEPS
from jaxobj.training.solver.posed import OnVector, Posed, problem_at, value_and_gradient
from jaxobj.training.solver.problem import Problem
from jaxobj.training.solver.restarts import solve


def makes_zeros(penalty: Penalty) -> bool:
    return any(isinstance(summand.kind, L1) for summand in penalty.summands)


def holding(penalty: Combined, w: Array, holds: Array | bool = True) -> tuple[Combined, Array]:
    """If it `holds`, a penalty that no gradient can overcome, and `w` with its weights at their centres."""
    parts: list[Any] = list(penalty.parts)
    is_bounded = any(isinstance(part, Bounds) for part in parts)  # Then a centre may be out of reach.
    for k, part in enumerate(parts):
        if isinstance(part, L1):
            center = jnp.zeros_like(w) if part.center is None else part.center
            nearest = jnp.where(holds, penalty.inside(jnp.asarray(center)), center)
            w = jnp.where(holds & (part.strength > 0), nearest, w)
            strength = jnp.where(holds & (part.strength > 0), 2.0**60, part.strength)
            parts[k] = dataclasses.replace(part, strength=strength, center=nearest if is_bounded else part.center)
    return Combined(tuple(parts)), w


def least_multiple(problem: Problem, w: Array, pull: Array) -> Array:
    """The least multiple of the penalty's L1 and group terms that holds `w` against this gradient of the rest."""
    strength, info = problem.strength(L1, w), jnp.finfo(w.dtype)
    is_held = strength > 0

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = jnp.sqrt(ends[0]) * jnp.sqrt(ends[1])
        penalty = scaled(problem.kinked, middle)
        # Within bounds that leave the centre out, a weight is held once it is pressed against them.
        holds = ~(is_held & (penalty.residual(w, pull + penalty.slope(w)) != 0)).any()
        return jnp.where(holds, ends[0], middle), jnp.where(holds, middle, ends[1])

    largest = jnp.where(is_held, jnp.abs(pull) / jnp.where(is_held, strength, 1), 0).max()
    low, high = largest * 2.0**-40, largest * 2.0**40
    ends = jax.lax.fori_loop(0, info.bits, halve, (low, high))
    found = jnp.where(ends[0] == low, 0, jnp.where(ends[1] < high, ends[1], jnp.inf))
    return jnp.where(largest > 0, found, largest) * (1 + 32 * float(info.eps))  # So that rounding revives no weight.


def zeroing_strength(objective: Objective, params: PyTree, batch: object, **model_kwargs: Any) -> Array:
    """The smallest L1 strength at which every selected weight is zero, or at its centre.

    It applies to the leaves that the objective's L1 and group lasso take, or else to `jo.weights`. With several
    such terms it is the strength of the first, the others keeping their ratio to it.

    Args:
        objective, batch, **model_kwargs: as in `minimize`.
        params: the start from which the other parameters are fitted first, such as an intercept or a weight with
            a factor of 0.

    Returns: a scalar, which is NaN if that fit is not finite. Differentiating it raises.

    >>> least_squares = jo.objective(lambda w, x: w * x, jo.squared_error)
    >>> round(float(jo.zeroing_strength(least_squares, jnp.zeros(1), (1.0, 2.0))), 4)
    4.0
    """
    objective = penalized(objective, None)
    penalty = objective.penalty if makes_zeros(objective.penalty) else objective.penalty + l1(1.0)
    first = next(summand.kind.strength for summand in penalty.summands if isinstance(summand.kind, L1))

    def relative(kind: Any) -> Any:
        xp, strength, unit = on_host_if_concrete(kind.strength, first)
        return (
            kind.at(xp.where(unit == 0, 1.0, strength / xp.where(unit == 0, 1, unit))[()])
            if isinstance(kind, L1)
            else kind
        )

    summands = tuple(dataclasses.replace(summand, kind=relative(summand.kind)) for summand in penalty.summands)
    objective = dataclasses.replace(objective, penalty=dataclasses.replace(penalty, summands=summands))
    posed = Posed(objective, params, batch, model_kwargs)
    programs = posed.traced(value_and_gradient), posed.penalty
    strength = compiled(_zeroing_strength, held(programs))(held(posed.floats))
    posed.explain(strength)
    message = "jo.zeroing_strength cannot be differentiated. Wrap its objective and batch in jax.lax.stop_gradient."
    return without_derivative(strength, programs, message)


def _zeroing_strength(programs: tuple[OnVector, Placed], floats: Sequence[Array]) -> Array:
    problem, w = problem_at(programs, floats)
    penalty, w = holding(problem.penalty, w)
    point = solve(Descent(problem._replace(penalty=penalty), None, MAX_STEPS), w).point
    return jnp.where(point.is_finite, least_multiple(problem, point.w, point.gradient), jnp.nan)
