"""A regularisation path: a loop on the host over blocks of strengths, each starting where the last ended."""

import dataclasses
import itertools
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import is_array, require_untraced
from jaxobj.inputs.conversion import as_array
from jaxobj.inputs.domains import NON_NEGATIVE, require_count
from jaxobj.inputs.types import ArrayLike, ObjectiveFunction, Params
from jaxobj.penalties.kinds import L2
from jaxobj.progress import progress_bar
from jaxobj.tracing.compiling import compiled
from jaxobj.training.paths.blocks import FEW, Block, Tier, penalised_leaves, tiers
from jaxobj.training.paths.zeroing import makes_zeros
from jaxobj.training.solver.minimize import MAX_STEPS, checked_limits, named_statuses
from jaxobj.training.solver.posed import Posed
from jaxobj.training.solver.restarts import Status

_LANES = 10  # strengths at a time, which share each pass over the data
_RETRIES = 4  # with other columns, before taking more


class Path(NamedTuple, Generic[Params]):
    """Each field has an entry for each strength, and so does each array in `params`, on its first axis."""

    strengths: Array
    params: Params
    value: Array
    converged: Array
    status: Array

    def __repr__(self) -> str:
        ends = np.asarray(self.strengths)[[0, -1]]
        return f"Path(strengths from {ends[0]:.4g} to {ends[1]:.4g}, {named_statuses(self.status)})"


class _Walker:
    """Solves blocks in the smallest tier that is enough, and returns only results that hold on the whole problem."""

    def __init__(self, posed: Posed, limits: tuple, lanes: int) -> None:
        self._limits, self._lanes, self._tiers = limits, lanes, tiers(posed)
        self._tier, self._dtype = next(self._tiers), posed.dtype
        self._start = np.concatenate([np.asarray(x, posed.dtype).ravel() for x in posed.floats])
        self._starts: Any = self._start[None]
        self._scores: Any = np.zeros(0)
        self._curvature: Any = np.zeros_like(self._start)
        # A network that a strong penalty has zeroed has no gradient, and would stay so at every weaker one.
        self._is_warm = len(penalised_leaves(posed)) == 1

    @property
    def takes_columns(self) -> bool:
        return self._tier.inputs is not None

    def _padded(self, x: np.ndarray) -> np.ndarray:
        return x[np.minimum(np.arange(self._lanes), len(x) - 1)]

    def _run(self, strengths: np.ndarray, holds: bool) -> Block:
        tier, columns = self._tier, None
        if tier.inputs is not None:
            scores = self._scores if self._scores.size else np.zeros(tier.inputs.shape[-1])
            columns = np.sort(np.argpartition(-scores, tier.capacity)[: tier.capacity]).astype(np.int32)
        args = (
            self._padded(self._starts),
            self._padded(strengths).astype(self._dtype),
            np.bool_(holds),
            columns,
            self._curvature,
        )
        return jax.device_get(compiled(Tier.run, tier)(*args, self._limits))

    def solved(self, strengths: np.ndarray, *, holds: bool = False) -> tuple[Block, int]:
        """A block, and how many of these strengths it has solved, from the first on."""
        for retries in itertools.count(1):
            block, tier = self._run(strengths, holds), self._tier
            if block.is_kinked.any() and not tier.meets_kinks:
                self._tier = dataclasses.replace(tier, meets_kinks=True)
                continue
            is_good = block.is_whole & block.is_faithful
            count = min(int(np.append(is_good, False).argmin()), len(strengths))
            if not block.is_faithful.all():
                *_, self._tier = self._tiers
            elif self._is_warm and np.isfinite(block.w).all() and (block.status != Status.DIVERGED).all():
                self._starts, self._curvature = block.w[min(count, self._lanes - 1) :], block.curvature
            if self._tier.inputs is not None:
                self._scores = block.scores[min(count, self._lanes - 1) :].max(0)
                is_crowded = np.isinf(self._scores).sum() > 0.7 * tier.capacity
                if (is_crowded and (count < self._lanes or tier.capacity == FEW)) or (
                    retries % _RETRIES == 0 and not count
                ):
                    self._tier = next(self._tiers)
            if count:
                return block, count
        raise AssertionError

    def zeroing(self, guess: float) -> float:
        return float(self.solved(np.array([guess]), holds=True)[0].zeroing)


def _top(posed: Posed, walker: _Walker) -> float:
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

    `strengths` is an array, which keeps its order, or a count: that many, geometric, from the least that zeroes
    every penalised weight down to a hundredth of it.

    >>> import jaxobj as jo
    >>> lasso = jo.objective(lambda w, x: x @ w, jo.squared_error, penalty=jo.l1(1.0))
    >>> path(lasso, jnp.zeros(2), (jnp.eye(2), jnp.array([2.0, 1.0])), strengths=[1.5, 0.5]).params.round(4).tolist()
    [[0.5, 0.0], [1.5, 0.5]]
    """
    arguments = objective, params, batch, strengths, tolerance, max_steps, model_kwargs
    require_untraced("path", arguments, "Use jax.vmap over jo.minimize.")
    posed = Posed(objective, params, batch, model_kwargs)
    penalty, is_count = posed.objective.penalty, isinstance(strengths, int | np.integer)
    if not (penalised_leaves(posed) or penalty.functions):
        raise ValueError("path scales the objective's penalty, but it has none to scale. Give it penalty=jo.l1(1.0).")
    if is_count and not makes_zeros(penalty):
        raise ValueError(f"{penalty} makes no zeros, so no strength is the strongest. Pass strengths= as an array.")
    given = np.ones(require_count("strengths", strengths)) if is_count else _checked(strengths)
    walker = _Walker(posed, checked_limits(tolerance, max_steps), min(_LANES, len(given)))
    with progress_bar(None, len(given), "strength", progress) as bar:
        top = _top(posed, walker) if is_count else walker.zeroing(1.0) if walker.takes_columns else 0.0
        if is_count and not 0 < top < np.inf:
            posed.explain(top)
            raise ValueError(
                f"The least strength that zeroes every weight is {top}, so there is no range below it. A network whose "
                "layers are all zero has no gradient: pass strengths= as an array, or penalise one layer."
            )
        given = top * np.geomspace(1, 0.01, len(given)) if is_count else given
        order, found = np.argsort(-given, kind="stable"), list[tuple[np.ndarray, ...]]()
        while len(found) < len(given):
            block, count = walker.solved(given[order[len(found) :]][:_LANES])
            found += zip(*(x[:count] for x in block[:3]), strict=True)
            bar.update(count)
    w, value, status = (np.stack(x)[np.argsort(order)] for x in zip(*found, strict=True))
    posed.explain(np.nan if (status == Status.NON_FINITE).any() else 0.0)
    ordered, value, converged, status = jax.device_put(
        (given.astype(w.dtype), value, status == Status.CONVERGED, status)
    )
    return Path(ordered, _stacked(posed, w), value, converged, status)


def _checked(strengths: ArrayLike) -> np.ndarray:
    given = np.asarray(as_array("strengths", list(strengths) if isinstance(strengths, tuple) else strengths), float)
    if given.ndim != 1 or not given.size:
        raise ValueError(
            f"strengths must be a count or a vector, but has shape {given.shape}. For one, use jo.minimize."
        )
    NON_NEGATIVE.require("strengths", given)
    return given


def _stacked(posed: Posed, w: np.ndarray) -> Any:
    """The parameters with a first axis on every array, as `vmap` would give them."""
    pieces = np.split(w, np.cumsum([x.size for x in posed.like])[:-1], 1)
    floats = [piece.reshape(len(w), *x.shape).astype(x.dtype) for piece, x in zip(pieces, posed.like, strict=True)]
    fixed = [jnp.broadcast_to(x, (len(w), *x.shape)) if is_array(x) else x for x in posed.others.leaves]
    return dataclasses.replace(posed.others, leaves=fixed).combine(jax.device_put(floats))
