"""A regularisation path: the solutions from a strong penalty down to a weak one."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import is_array, require_untraced
from jaxobj.inputs.conversion import as_array
from jaxobj.inputs.domains import NON_NEGATIVE, require_count
from jaxobj.inputs.types import ArrayLike, ObjectiveFunction, Params
from jaxobj.numerics.vectors import parted_on_host
from jaxobj.penalties.kinds import L2
from jaxobj.progress import progress_bar
from jaxobj.training.paths.layers import penalised_leaves
from jaxobj.training.paths.linear.guess import Linear
from jaxobj.training.paths.linear.walk import LinearWalker
from jaxobj.training.paths.walk import Walker
from jaxobj.training.paths.zeroing import makes_zeros
from jaxobj.training.solver.minimize import MAX_STEPS, checked_limits, named_statuses
from jaxobj.training.solver.posed import Posed
from jaxobj.training.solver.restarts import Status


class Path(NamedTuple, Generic[Params]):
    """What `path` returns: a solution for each of S strengths.

    Attributes:
        strengths: of shape (S,). Each multiplies the objective's penalty.
        params: a tree like the parameters, each array with a new first axis of length S.
        value, converged, status: of shape (S,), as in `Solution`.

    >>> lasso = jo.objective(lambda w, x: x @ w, jo.squared_error, penalty=jo.l1(1.0))
    >>> found = jo.path(lasso, jnp.zeros(2), (jnp.eye(2), jnp.array([2.0, 1.0])), strengths=[1.5, 0.5])
    >>> (found.params != 0).sum(1).tolist(), found.converged.tolist()
    ([1, 2], [True, True])
    """

    strengths: Array
    params: Params
    value: Array
    converged: Array
    status: Array

    def __repr__(self) -> str:
        ends = np.asarray(self.strengths)[[0, -1]]
        return f"Path(strengths from {ends[0]:.4g} to {ends[1]:.4g}, {named_statuses(self.status)})"


def _top(posed: Posed, walker: Walker | LinearWalker) -> float:
    """The least multiple of the penalty that zeroes everything. Its smooth terms, if any, move that a little."""
    top = walker.zeroing(1.0)
    for _ in range(30 if posed.penalty.only(L2).kinds or posed.objective.penalty.functions else 0):
        before, top = top, walker.zeroing(top) if 0 < top < np.inf else top
        if not abs(top - before) > 1e3 * posed.eps * top:
            break
    return top


def path(
    objective: ObjectiveFunction,
    params: Params,
    batch: object,
    *,
    strengths: int | ArrayLike = 50,
    tolerance: ArrayLike | None = None,
    max_steps: int = MAX_STEPS,
    progress: bool = True,
    **model_kwargs: Any,
) -> Path[Params]:
    """`minimize` with `s * penalty` for each strength s, so that `penalty=jo.l1(1.0)` gives the Lasso's path.

    Args:
        objective, params, batch, tolerance, max_steps, **model_kwargs: as in `minimize`.
        strengths: a vector, which keeps its order, or a count: that many, geometric, from the least that zeroes
            every penalised weight down to a hundredth of it.
        progress: whether to show a bar after two seconds.

    Returns: a `Path`.

    >>> lasso = jo.objective(lambda w, x: x @ w, jo.squared_error, penalty=jo.l1(1.0))
    >>> jo.path(lasso, jnp.zeros(2), (jnp.eye(2), jnp.array([2.0, 1.0])), strengths=[1.5, 0.5]).params.round(4).tolist()
    [[0.5, 0.0], [1.5, 0.5]]
    """
    arguments = objective, params, batch, strengths, tolerance, max_steps, model_kwargs
    require_untraced("path", arguments, "Use jax.vmap over jo.minimize.")
    posed, limits = Posed(objective, params, batch, model_kwargs), checked_limits(tolerance, max_steps)
    wanted = checked_strengths(posed, strengths)
    with progress_bar(None, count_of(wanted), "strength", progress) as bar:
        return as_path(posed, walked(posed, wanted, limits, bar))


class Walked(NamedTuple):
    """A path on the host, with a vector of all the weights for each strength."""

    strengths: np.ndarray
    w: np.ndarray
    value: np.ndarray
    status: np.ndarray


def count_of(strengths: int | np.ndarray) -> int:
    return strengths if isinstance(strengths, int) else len(strengths)


def walked(posed: Posed, strengths: int | np.ndarray, limits: tuple, bar: Any) -> Walked:
    """By the shortcut for a linear model as far as that is certified, and by the general solver from there."""
    is_count = isinstance(strengths, int)
    given = np.geomspace(1, 0.01, strengths) if isinstance(strengths, int) else strengths
    order, found, top = np.argsort(-given, kind="stable"), list[tuple](), 1.0
    if (linear := Linear.of(posed)) is not None:
        shortcut = LinearWalker(posed, linear, limits, len(given))
        zeroing = _top(posed, shortcut) if is_count else shortcut.zeroing(float(given.max()) or 1.0)
        if 0 < zeroing < np.inf or not (is_count or np.isnan(zeroing)):
            top = zeroing if is_count else top
            found += _counted(shortcut.along(top * given[order]), bar)
    if len(found) < len(given):
        walker = Walker(posed, limits, len(given))
        top = _checked_top(posed, _top(posed, walker)) if is_count and not found else top
        found += _counted(walker.along(top * given[order[len(found) :]]), bar)
    w, value, status = (np.stack(x)[np.argsort(order)] for x in zip(*found, strict=True))
    posed.explain(np.nan if (status == Status.NON_FINITE).any() else 0.0)
    return Walked((top * given).astype(w.dtype), w, value, status)


def as_path(posed: Posed, found: Walked) -> Path:
    strengths, *rest = jax.device_put((found.strengths, found.value, found.status == Status.CONVERGED, found.status))
    return Path(strengths, _stacked(posed, found.w), *rest)


def _counted(solutions: Iterator[tuple], bar: Any) -> Iterator[tuple]:
    for solution in solutions:
        bar.update()
        yield solution


def _checked_top(posed: Posed, top: float) -> float:
    if not 0 < top < np.inf:
        posed.explain(top)
        raise ValueError(
            f"The least strength that zeroes every weight is {top}, so there is no range below it. A network whose "
            "layers are all zero has no gradient: pass strengths= as an array, or penalise one layer."
        )
    return top


def checked_strengths(posed: Posed, strengths: int | ArrayLike) -> int | np.ndarray:
    penalty = posed.objective.penalty
    if not (penalised_leaves(posed) or penalty.functions):
        raise ValueError("A path scales the objective's penalty, but it has none to scale. Give it penalty=jo.l1(1.0).")
    if isinstance(strengths, int | np.integer):
        if not makes_zeros(penalty):
            raise ValueError(f"{penalty} makes no zeros, so no strength is the strongest. Pass strengths= as an array.")
        return int(require_count("strengths", strengths))
    given = np.asarray(as_array("strengths", list(strengths) if isinstance(strengths, tuple) else strengths), float)
    if given.ndim != 1 or not given.size:
        raise ValueError(
            f"strengths must be a count or a vector, but has shape {given.shape}. For one, use jo.minimize."
        )
    NON_NEGATIVE.require("strengths", given)
    return given


def _stacked(posed: Posed, w: np.ndarray) -> Any:
    """The parameters with a first axis on every array, as `vmap` would give them."""
    floats = parted_on_host(w, posed.like)
    fixed = [jnp.broadcast_to(x, (len(w), *x.shape)) if is_array(x) else x for x in posed.others.leaves]
    return dataclasses.replace(posed.others, leaves=fixed).combine(jax.device_put(floats))
