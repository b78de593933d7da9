"""The covariance of an objective's minimiser, from its curvature and its rows' scores."""

import functools
from typing import Any, cast

import jax
import numpy as np

from jaxobj.inference import refusals
from jaxobj.inference.curvature import Curvature
from jaxobj.inference.estimates import Estimates
from jaxobj.inference.likelihoods import require_likelihood, with_fisher_information
from jaxobj.inference.priors import Prior
from jaxobj.inference.result import Covariance, Flat
from jaxobj.inference.shifts import without_shifts
from jaxobj.inference.spread import spread_of
from jaxobj.inference.sums import RowSums
from jaxobj.inputs.arrays import require_untraced
from jaxobj.inputs.conversion import require_same_order
from jaxobj.inputs.labels import label_numbers
from jaxobj.inputs.trees import partition_trained, trainable
from jaxobj.inputs.types import ArrayLike, Loss, Params, PyTree
from jaxobj.losses.identity import require_smooth
from jaxobj.objectives.loaders import unpacked
from jaxobj.objectives.objective import Objective, batch_for, keywords_for, model_loss_of, scales_on_host
from jaxobj.penalties.penalty import as_strength
from jaxobj.penalties.selection import Select, selected
from jaxobj.training.solver.posed import Posed

MOST_PARAMETERS = 6000


def _checked_losses(objective: Objective, kind: str, clusters: object, prior: float) -> tuple[Loss, ...]:
    """The losses whose Hessian is this kind's curvature."""
    losses = model_loss_of(objective, "covariance").parts.losses
    if kind not in ("robust", "likelihood", "laplace"):
        raise ValueError(f'kind must be "robust", "likelihood" or "laplace", but is {kind!r}.')
    if kind != "robust" and clusters is not None:
        raise ValueError(f'kind="{kind}" takes all rows as independent. For clusters, use kind="robust".')
    if kind != "robust" and scales_on_host(objective).tolist() != [1]:
        raise ValueError(
            f'A scaled loss, or a sum of several losses, is no likelihood, as kind="{kind}" needs. Use kind="robust".'
        )
    if kind != "laplace" and prior:
        raise ValueError(f'prior= is for kind="laplace". For kind="{kind}", fit with jo.l2 in the objective.')
    for loss in losses:
        require_smooth(loss, "a Hessian says nothing of the errors. Use a smooth loss, or refit on resampled rows.")
        if kind != "robust":
            require_likelihood(loss, kind)
    return tuple(without_shifts(x, with_fisher_information(x) if kind == "laplace" else x) for x in losses)


def _estimates(params: PyTree, select: Select) -> Estimates:
    params = trainable(params)
    try:
        places = tuple(i for i, flag in enumerate(selected(select, params)) if flag)
    except ValueError as error:
        raise ValueError(str(error).replace(", so the penalty would be 0", "")) from None
    # A copy, since NumPy arrays and NNX modules change in place.
    floats, others = partition_trained(params)
    estimates = Estimates(others.combine([x if isinstance(x, jax.Array) else x.copy() for x in floats]), places)
    if not 0 < (size := sum(x.size for x in estimates.arrays)) <= MOST_PARAMETERS:
        raise ValueError(
            f"covariance takes from 1 to {MOST_PARAMETERS} parameters, since it forms a matrix of their number "
            f'squared, but has {size}. Choose some with select=, such as the last layer: select="head/*".'
        )
    for i in np.flatnonzero(~np.isfinite(estimates.vector))[:1]:
        raise ValueError(f"{estimates.names[i]} is {estimates.vector[i]}. Pass the parameters of a fit that succeeded.")
    return estimates


def _root(matrix: np.ndarray) -> np.ndarray:
    """R with R Rᵀ = matrix, which may be singular, and whose diagonal may be of any scales."""
    size = np.sqrt(np.maximum(np.diagonal(matrix), 0))
    divisor = np.where(size > 0, size, 1)
    values, vectors = np.linalg.eigh(matrix / divisor / divisor[:, None])
    return size[:, None] * vectors * np.sqrt(np.maximum(values, 0))


def covariance(
    objective: Objective,
    params: Params,
    batch: object,
    *,
    kind: str = "robust",
    clusters: ArrayLike | None = None,
    select: Select = "*",
    prior: ArrayLike = 0.0,
    **model_kwargs: Any,
) -> Covariance[Params]:
    """How far the fitted `params` would vary over samples, or how sure a posterior is of them.

    Args:
        objective: from `jo.objective`, with a smooth loss. H below is its Hessian as a sum over rows.
        params: the fit. Except for "laplace", it must be the objective's minimiser on this batch.
        batch, **model_kwargs: as for calling the objective.
        kind: one of these.

            - "robust": H⁻¹ (Σ s sᵀ) H⁻¹ for the rows' centred scores s. It holds for a wrong model.
            - "likelihood": H⁻¹, for an NLL. Weights count as repeated rows, and the penalty as a prior.
            - "laplace": the same from the Fisher information, for networks and away from a minimum.
        clusters: for "robust", a label for each row. Rows with one label may be correlated, and share a score.
        select: which arrays to cover, in any form that `l1` takes. The others are held fixed.
        prior: for "laplace", a scalar precision to add to every selected entry.

    Returns: a `Covariance`.

    >>> mean = jo.objective(lambda m, _: m, jo.squared_error)
    >>> round(float(jo.covariance(mean, 2.0, (None, np.array([1.0, 2.0, 3.0]))).standard_errors), 4)
    0.5774
    """
    data = model_loss_of(objective, "covariance")
    given = unpacked(data.unpack, batch)
    require_untraced("covariance", (objective, params, given, clusters, prior, model_kwargs), "Call it outside them.")
    precision = float(as_strength("prior", prior))
    losses = _checked_losses(objective, kind, clusters, precision)
    estimates = _estimates(params, select)
    penalty = Prior(objective.penalty, estimates)
    rows = batch_for(objective, given, (model_kwargs, clusters))
    require_same_order(given, clusters)
    sums = RowSums(objective, estimates, rows, keywords_for(model_kwargs))
    groups = None if clusters is None else label_numbers("clusters", clusters, sums.stream.count, sums.stream.live)
    if kind == "robust" and (sums.count if groups is None else groups.max() + 1) < 2:
        raise ValueError('kind="robust" measures the spread between live rows or clusters, so it needs at least two.')

    # All that follows is in the units of the rows' values, whose weights are about 1.
    share, precision = sums.penalty_weight / sums.unit, precision / sums.unit

    def of_prior(directions: np.ndarray, at: np.ndarray | None = None) -> np.ndarray:
        return share * penalty.bent(directions, at) + precision * directions

    def bent(directions: np.ndarray, at: np.ndarray | None = None) -> np.ndarray:
        return sums.bent(losses, directions, at) + of_prior(directions, at)

    pull = share * penalty.slope()
    spread_in = functools.partial(spread_of, sums, -pull if kind == "robust" else None, groups)
    spread, hessian = spread_in(None), sums.hessian(losses)
    diagonal, hessian = np.diagonal(hessian).copy(), hessian + of_prior(np.eye(sums.size))
    if not all(np.isfinite(x).all() for x in jax.tree.leaves((spread, hessian))):
        Posed(objective, params, rows, model_kwargs).explain(np.nan)
        raise ValueError(
            "The objective or its first two derivatives are not finite at these parameters. Look for NaN in the "
            "targets, for inputs whose squares overflow, and for a model that divides by a batch's spread."
        )
    refusals.require_independent_rows(sums, spread, diagonal)
    if kind != "laplace":
        refusals.require_curved(sums, spread, diagonal)

    curvature = Curvature(hessian, sums.eps)
    if is_coarse := curvature.condition > sums.eps**-0.4:
        basis = curvature.whitening().astype(estimates.dtype).astype(np.float64)
        curvature = curvature.refined(basis, basis.T @ bent(basis))
    refusals.require_rising(estimates, curvature)
    if kind != "robust":
        refusals.require_resolved_prior(estimates, curvature, share * penalty.diagonal + precision)
    root, unit = curvature.root, sums.unit
    if kind != "laplace":
        refusals.require_identified(sums, curvature)
        noise = curvature.kept / np.sqrt(unit)
        if kind == "robust":
            whitened = spread_in(root).squares if is_coarse else [root.T @ x @ root for x in spread.squares]
            noise = _root(whitened[0])
        step = refusals.newton_step(sums, curvature, spread.gradient + pull, spread, noise)
        near = 1e-3 * np.abs(estimates.vector) + (
            1e-2 * np.linalg.norm(root @ noise, axis=1) if kind == "robust" else 0
        )
        if is_coarse or (np.abs(step) > near).any():
            refusals.require_settled(estimates, curvature, step, bent)
    factor = root @ (noise if groups is None else _root(whitened[1])) if kind == "robust" else root / np.sqrt(unit)
    return Covariance(cast(Params, estimates.params), kind, estimates.places, factor, Flat.of(curvature))
