"""The held-out loss along a path, and the strengths that it chooses."""

from typing import Any, Generic, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import require_untraced
from jaxobj.inputs.conversion import require_same_order
from jaxobj.inputs.types import ArrayLike, Params
from jaxobj.objectives.loaders import unpacked
from jaxobj.objectives.objective import Objective, model_loss_of, scales_on_host
from jaxobj.progress import progress_bar
from jaxobj.training.paths.path import Path, as_path, checked_strengths, count_of, walked
from jaxobj.training.solver.minimize import MAX_STEPS, checked_limits, named_statuses
from jaxobj.training.solver.posed import Posed
from jaxobj.training.solver.restarts import Status
from jaxobj.validation.folds import HeldOut, fold_numbers, held_out_folds
from jaxobj.validation.leave_one_out import held_out_rows
from jaxobj.validation.linearised import Linearised


class CrossValidation(NamedTuple, Generic[Params]):
    """What `cross_validate` returns, for S strengths.

    Attributes:
        strengths: of shape (S,). Each multiplies the objective's penalty.
        mean, standard_error: of shape (S,): the held-out loss without the penalty, and its error. Both are NaN
            where they cannot be trusted.
        best: the strength of the least mean.
        one_se: the largest strength whose mean is within one standard error of the least.
        params, path: the fit to all the rows at `best`, and the whole `Path` on them.

    >>> ridge = jo.objective(lambda w, x: x @ w, jo.squared_error, penalty=jo.l2(1.0), reduction="sum")
    >>> batch = np.ones((3, 1)), np.array([1.0, 2.0, 3.0])
    >>> found = jo.cross_validate(ridge, np.zeros(1), batch, strengths=[2.0, 0.0], folds="leave-one-out")
    >>> found.mean.round(2), found.params.round(2)
    (Array([2.04, 1.5 ], dtype=float32), Array([2.], dtype=float32))
    """

    strengths: Array
    mean: Array
    standard_error: Array
    best: Array
    one_se: Array
    params: Params
    path: Path[Params]

    def __repr__(self) -> str:
        k = int(np.nanargmin(self.mean))
        return (
            f"CrossValidation(best={float(self.best):.4g}, one_se={float(self.one_se):.4g}, "
            f"least mean {float(self.mean[k]):.4g} ± {float(self.standard_error[k]):.2g})"
        )


def cross_validate(
    objective: Objective,
    params: Params,
    batch: object,
    *,
    strengths: int | ArrayLike = 50,
    folds: int | str | ArrayLike = 10,
    key: Array | None = None,
    tolerance: ArrayLike | None = None,
    max_steps: int = MAX_STEPS,
    progress: bool = True,
    **model_kwargs: Any,
) -> CrossValidation[Params]:
    """The held-out loss at each of `path`'s strengths, and the fit to all the rows at the best of them.

    Args:
        objective: from `jo.objective`, with a penalty.
        params, batch, strengths, tolerance, max_steps, progress, **model_kwargs: as in `path`.
        folds: a count, or a label for each row, or "leave-one-out", which takes one Newton step for each row from
            the whole fit.
        key: the PRNG key that shuffles the live rows among a count of folds, `jax.random.key(0)` by default.

    Returns: a `CrossValidation`.

    >>> ridge = jo.objective(lambda w, x: x @ w, jo.squared_error, penalty=jo.l2(1.0), reduction="sum")
    >>> batch = np.ones((3, 1)), np.array([1.0, 2.0, 3.0])
    >>> jo.cross_validate(ridge, np.zeros(1), batch, strengths=[2.0, 0.0], folds="leave-one-out")
    CrossValidation(best=0, one_se=2, least mean 1.5 ± 0.75)
    """
    given = unpacked(model_loss_of(objective, "cross_validate").unpack, batch)
    arguments = objective, params, given, strengths, folds, key, tolerance, max_steps, model_kwargs
    require_untraced("cross_validate", arguments, "Call it outside them.")
    require_same_order(given, folds)
    posed, limits = Posed(objective, params, batch, model_kwargs), checked_limits(tolerance, max_steps)
    wanted = checked_strengths(posed, strengths)
    plan = Linearised(posed) if isinstance(folds, str) and folds == "leave-one-out" else fold_numbers(posed, folds, key)
    passes = 2 if isinstance(plan, Linearised) else int(plan.max()) + 2
    with progress_bar(None, passes * count_of(wanted), "fit", progress) as bar:
        whole = walked(posed, wanted, limits, bar)
        if isinstance(plan, Linearised):
            held_out = held_out_rows(plan, whole, bar)
        else:
            held_out = held_out_folds(posed, plan, whole, limits, bar)
    mean, error = _summarised(held_out, scales_on_host(objective))
    is_trusted = np.isfinite(mean) & (held_out.status == Status.CONVERGED).all(0)
    if not is_trusted.any():
        raise ValueError(
            f"No strength has a held-out loss that can be trusted. The fits ended {named_statuses(held_out.status)}. "
            "A fit diverges if its fold holds out all of a class: pass folds= as labels that spread each class. For "
            "others that failed, pass a tolerance=, more max_steps= or stronger strengths=. If all converged, a "
            "held-out loss is not finite, or a row decides its own fit, which needs folds=10 and not leave-one-out."
        )
    mean, error = (np.where(is_trusted, x, np.nan).astype(posed.dtype) for x in (mean, error))
    order = np.argsort(-whole.strengths, kind="stable")  # A tie goes to the stronger.
    k = int(order[np.nanargmin(mean[order])])
    one_se, path = whole.strengths[mean <= mean[k] + error[k]].max(), as_path(posed, whole)
    best = jax.tree.map(lambda x: x[k] if isinstance(x, Array) else x, path.params)
    return CrossValidation._make(
        [path.strengths, *jax.device_put((mean, error, whole.strengths[k], one_se)), best, path]
    )


def _summarised(held_out: HeldOut, scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Σ scale × mean at each strength, and its standard error with each fold as one draw."""
    sums, weights, count = held_out.sums, held_out.weights, len(held_out.weights)
    totals = np.where(weights.any(0), weights.sum(0), np.inf)
    with np.errstate(all="ignore"):
        means = sums.sum(1) / totals
        spread = [
            np.square((x - mean * weights) @ (scales / totals)).sum() for x, mean in zip(sums, means, strict=True)
        ]
        return means @ scales, np.sqrt(np.array(spread) * count / (count - 1))
