"""Each row's loss after one Newton step toward the fit without it."""

from typing import Any

import numpy as np

from jaxobj.objectives.objective import scales_on_host
from jaxobj.training.paths.path import Walked
from jaxobj.training.solver.restarts import Status
from jaxobj.validation.folds import HeldOut, totals_at
from jaxobj.validation.linearised import Linearised, Local
from jaxobj.validation.newton import newton_steps
from jaxobj.validation.penalty_model import PenaltyModel

MOST_FREE, MOST_ENTRIES = 4000, 5 * 10**8  # in the Hessian's side, and in the rows' derivatives


def held_out_rows(model: Linearised, whole: Walked, bar: Any) -> HeldOut:
    posed, is_solved = model.posed, whole.status == Status.CONVERGED
    penalty, (sums, totals) = PenaltyModel(posed, whole.w), totals_at(posed, whole.w)
    free = penalty.free & is_solved[:, None]
    _require_room(model, penalty, free)
    factors = scales_on_host(posed.objective)
    factors /= np.where(totals == 0, np.inf, totals) if model.data.reduction == "mean" else 1
    places = np.flatnonzero(free.any(0))
    probe = np.where(free, np.abs(whole.w), 0).max(0) * np.random.default_rng(0).standard_normal(free.shape[1], "f")
    shifts = np.zeros((len(free), model.count, *model.outputs.shape), model.outputs.dtype)
    local = model.local(whole.w, shifts, factors, probe)
    _require_plain_rows(Local(*(x[is_solved] for x in local)), sums[is_solved], posed.eps)

    # If the outputs move alike along a random direction at every strength, one Jacobian serves them all.
    moves = local.moves[some := is_solved.argmax()]
    is_linear = np.allclose(local.moves[is_solved], moves, 0, 64 * posed.eps * np.abs(moves).max(0))
    shared = model.jacobian(whole.w[some], places) if is_linear else None
    # A step that holds the zeros still means little once a row all but decides a weight.
    least_gap = 1e-7 if penalty.free.all() and is_linear else 1e-2
    is_trusted = np.zeros(len(free), bool)
    for k in np.flatnonzero(is_solved).tolist():
        jacobian = model.jacobian(whole.w[k], np.flatnonzero(free[k])) if shared is None else shared[free[k, places]]
        strength, rows = float(whole.strengths[k]), (local.first[k], local.second[k])
        of_penalty = strength * penalty.slope[k, free[k]].astype(np.float64), strength * penalty.hessian(k)
        with np.errstate(all="ignore"):
            shifts[k], gap = newton_steps(jacobian, *rows, *of_penalty, posed.eps)
        is_trusted[k] = gap > least_gap
        bar.update()
    held_out = model.local(whole.w, shifts, factors, probe).sums.astype(np.float64)
    held_out[~is_trusted] = np.nan
    return HeldOut(held_out, local.weights[0].astype(np.float64), whole.status[None])


def _require_room(model: Linearised, penalty: PenaltyModel, free: np.ndarray) -> None:
    (width,), most = model.outputs.shape, int(free.sum(1).max())
    entries = model.count * width * max(int(free.any(0).sum()), len(free) * width)
    if entries > MOST_ENTRIES or (min(most, model.count * width) if penalty.is_diagonal else most) > MOST_FREE:
        raise ValueError(
            f"Leave-one-out takes up to {MOST_FREE} free weights and {MOST_ENTRIES:.0e} derivatives of the rows' "
            f"outputs, but this path has {most} and {entries:.0e}. Use folds=10, or stronger strengths=."
        )


def _require_plain_rows(local: Local, sums: np.ndarray, eps: float) -> None:
    """Each row alone must have the loss that it has among the others, and that loss must be curved."""
    allowed = eps**0.5 * np.abs(local.sums).sum(1, np.float64).max(0, initial=0)
    if (np.abs(local.sums.sum(1, np.float64) - sums) > allowed).any():
        raise ValueError(
            "A row's loss depends on the other rows or on its place among them, so it cannot be left out alone. Use "
            "folds=10, or put BatchNorm and dropout in their evaluation mode and centre the inputs outside the model."
        )
    if local.first.any() and not local.second.any():
        raise ValueError("The loss has no curvature in any row, so leave-one-out has no Newton step. Use folds=10.")
