"""Verify what a covariance from the curvature takes for granted, and otherwise say what is wrong."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jaxobj.inference.curvature import Curvature
from jaxobj.inference.estimates import Estimates
from jaxobj.inference.shifts import only_shifts
from jaxobj.inference.spread import Spread
from jaxobj.inference.sums import RowSums

_REFIT = "Pass the .params of a converged jo.minimize of this objective on this batch."
_FOR_NETWORKS = ' For a network, use kind="laplace".'


def require_independent_rows(sums: RowSums, spread: Spread, diagonal: np.ndarray) -> None:
    """Each row alone must have the value and the gradient that it has among others. `diagonal` is the Hessian's."""
    eps, energy = max(sums.values_eps, sums.eps), np.abs(diagonal) @ np.square(sums.estimates.vector)
    # The terms in `energy` allow for a near-perfect fit, whose residuals are mostly rounding.
    values_agree = spread.value_gap <= eps**0.5 * spread.value_size + 64 * eps**1.5 * energy
    allowed = eps**0.5 * spread.gradient_size + 64 * eps * np.sqrt(np.abs(diagonal) * energy)
    if not (values_agree and (spread.gradient_gap <= allowed).all()):
        raise ValueError(
            "A row's loss depends on the other rows or on its place among them, so it has no score of its own. Put "
            "BatchNorm and dropout in their evaluation mode, and centre or scale the inputs outside the model."
        )


def require_curved(sums: RowSums, spread: Spread, diagonal: np.ndarray) -> None:
    """A slope with no curvature in any row is the mark of a kinked loss, which a penalty's curvature would hide."""
    for i in np.flatnonzero((diagonal == 0) & (spread.gradient_size > 0))[:1]:
        raise ValueError(
            f"The loss has a slope in {sums.estimates.names[i]} but no curvature in any row, as a kinked loss does, "
            "so a Hessian says nothing of its error. Use a smooth loss, or refit on resampled rows."
        )


def require_identified(sums: RowSums, curvature: Curvature) -> None:
    """Each flat direction must shift some prediction in a way that its loss ignores."""
    if not (directions := curvature.flat).size:
        return
    losses, top = tuple(map(only_shifts, sums.held.data.parts.losses)), 1.0
    for least in sums.eps**0.5, 1e4 * sums.eps:  # As in `Curvature.refined`, a second look is finer.
        directions = directions.astype(sums.estimates.dtype).astype(np.float64)
        values, vectors = np.linalg.eigh(directions.T @ sums.bent(losses, directions))
        top = max(top, values.max())
        if values.min() > least * top:
            return
        unshifted = directions @ vectors[:, values <= least * top]
        directions, top = directions @ vectors / np.sqrt(np.maximum(values, sums.eps * top)), 1.0
    finer = " If they are only nearly redundant, centre the inputs or enable x64." if sums.eps > 1e-10 else ""
    raise ValueError(
        f"The data cannot determine these parameters, or tell them apart: "
        f"{curvature.named(unshifted, sums.estimates.names)}. Drop a column that others imply, add jo.l2, or hold an "
        f"array fixed with select=.{finer}{_FOR_NETWORKS}"
    )


def require_resolved_prior(estimates: Estimates, curvature: Curvature, precision: np.ndarray) -> None:
    """Where a prior alone sets the variance, it must not be lost in the rounding of the data's curvature."""
    is_lost = np.square(curvature.flat / curvature.scale[:, None])[precision > 0].sum(0) > 0.01
    if is_lost.any():
        raise ValueError(
            f"Only the prior determines {curvature.named(curvature.flat[:, is_lost], estimates.names)}, and it is too "
            f"weak for {estimates.dtype} beside the data. Strengthen it, scale the inputs, or enable x64."
        )


def require_rising(estimates: Estimates, curvature: Curvature) -> None:
    if curvature.falling.size:
        raise ValueError(
            f"The objective curves downward along {curvature.named(curvature.falling[:, :4], estimates.names)}, so "
            f"this is not a minimum, or the data cannot tell these parameters apart. {_REFIT}{_FOR_NETWORKS}"
        )


def newton_step(
    sums: RowSums, curvature: Curvature, gradient: np.ndarray, spread: Spread, noise: np.ndarray
) -> np.ndarray:
    """The step to the minimum, which must be small beside the errors, or else within rounding.

    `noise @ noise.T` is the covariance of `curvature.root.T @ gradient` over samples.
    """
    estimates, root = sums.estimates, curvature.root
    pull = root.T @ gradient
    step, errors = -root @ pull, np.linalg.norm(root @ noise, axis=1)
    # A solver cannot see a gain below the rounding of the value, and the parameters have their own rounding.
    held = estimates.joined([max(float(jnp.finfo(x.dtype).eps), 16 * sums.eps) for x in estimates.arrays])
    rounding = 16 * sums.eps * spread.value_size + np.square(held * estimates.vector / curvature.scale).sum()
    allowed = errors / 4 + np.linalg.norm(root, axis=1) * np.sqrt(rounding)
    if pull @ pull > np.square(noise).sum() / 100 + rounding or (np.abs(step) > allowed).any():
        i = int(np.argmax(np.abs(step) / np.where(allowed > 0, allowed, np.inf)))
        raise ValueError(
            f"These parameters are not at a minimum: a Newton step would move {estimates.names[i]} by {step[i]:.3g}, "
            f"beside a standard error of {errors[i]:.3g}. {_REFIT}{_FOR_NETWORKS}"
        )
    return step


def require_settled(
    estimates: Estimates, curvature: Curvature, step: np.ndarray, bent: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> None:
    """The curvature must be the same after the Newton step and a few roundings. `bent(directions, at)` measures it.

    It is not where a parameter runs off, or along a curved valley, although the gradient is small in both.
    """
    rng, root, w = np.random.default_rng(0), curvature.root, estimates.vector
    probes = curvature.kept @ rng.normal(size=(curvature.kept.shape[1], 8))
    at = w + step + 8 * curvature.eps * w * rng.choice([-1, 1], len(w))
    change = np.nan_to_num(root.T @ bent(root @ probes, at) - probes, nan=1, posinf=1, neginf=1)
    directions, sizes, _ = np.linalg.svd(change / np.sqrt(8), full_matrices=False)
    if sizes[0] > 0.2:
        raise ValueError(
            f"The curvature along {curvature.named(root @ directions[:, :1], estimates.names)} changes within one "
            "Newton step, so there is no proper minimum: these parameters run off, as for separable classes, or the "
            f"data cannot tell them apart. Add jo.l2, or drop them.{_FOR_NETWORKS}"
        )
