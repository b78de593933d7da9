"""Whether stated confidence matches how often a model is right."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri

from jaxobj.inputs.arrays import leading
from jaxobj.inputs.conversion import as_array, require_same_order
from jaxobj.inputs.domains import FRACTION, require_count
from jaxobj.inputs.types import AnyArray, ArrayLike
from jaxobj.losses.classes import at_label, labelled
from jaxobj.losses.kernel import elementwise, parts
from jaxobj.numerics.softmax import shift, softmax
from jaxobj.numerics.sums import total
from jaxobj.reduction.entries import loss_entries
from jaxobj.reduction.reduce import reduce_loss
from jaxobj.reduction.totals import weighted, weighted_mean
from jaxobj.reduction.weighting import entry_weights, weight_total
from jaxobj.sharding import kept


class Reliability(NamedTuple):
    """For each bin of confidence: its total weight, the mean confidence and accuracy in it, and its effective size."""

    weight: Array
    confidence: Array
    accuracy: Array
    rows: Array  # (Σ w)²/Σ w²: as many rows of equal weight would give the accuracy as surely


@labelled()
def _confidence(logits: Array, labels: Array) -> tuple[Array, ...]:
    p = softmax(logits)  # The exponential is 1, but not constant, since the peak is held fixed.
    return ((jnp.exp(shift(logits.max(-1, keepdims=True), p.peak)) / p.total)[..., 0],)


@labelled()
def _correct(logits: Array, labels: Array) -> tuple[Array, ...]:
    choice = logits.argmax(-1).astype(jnp.int32)
    if labels.ndim < logits.ndim:
        return ((choice == labels).astype(logits.dtype),)
    return (at_label(labels, choice)[..., 0],)


def _entries(
    logits: ArrayLike, labels: ArrayLike, mask: ArrayLike | None, weight: ArrayLike | None
) -> tuple[Array, Array, AnyArray | None]:
    """Each row's confidence, whether it is correct, and its weight."""
    if np.ndim(as_array("logits", logits)) == 1 and np.ndim(as_array("labels", labels)):
        raise ValueError(
            "logits need classes on their last axis. For one logit z, pass jnp.stack([jnp.zeros_like(z), z], -1)."
        )
    require_same_order(logits, labels, mask, weight)
    weights = entry_weights(mask, weight)
    return loss_entries(_confidence, logits, labels, weights), loss_entries(_correct, logits, labels, weights), weights


def _sum_by_bin(x: Array, confidence: Array, weights: AnyArray | None, bins: int) -> Array:
    index = jnp.clip(jnp.ceil(jnp.nan_to_num(confidence) * bins) - 1, 0, bins - 1).astype(jnp.int32)
    inside = index[None] == leading(jnp.arange(bins, dtype=jnp.int32), index.ndim + 1)
    # A sum per bin, since adding one row at a time into a float32 bin would stall at millions of rows.
    return total(kept(inside, weighted(x, weights)[None], 0), index.ndim)


def reliability(
    logits: ArrayLike, labels: ArrayLike, bins: int, mask: ArrayLike | None, weight: ArrayLike | None
) -> Reliability:
    confidence, correct, weights = _entries(logits, labels, mask, weight)
    count, stated, found = (
        _sum_by_bin(x, confidence, weights, require_count("bins", bins))
        for x in (jnp.ones_like(confidence), confidence, correct)
    )
    rows = count
    if weights is not None and weights.dtype != bool:
        relative = jnp.asarray(weights / jnp.where(weights.any(), weights.max(), 1))  # whose squares stay in range
        first, second = (_sum_by_bin(jnp.ones_like(confidence), confidence, w, bins) for w in (relative, relative**2))
        rows = jnp.maximum(first * weighted_mean(first, second), count > 0)
    return Reliability(count, weighted_mean(stated, count), weighted_mean(found, count), rows)


def calibration_error(
    logits: ArrayLike,
    labels: ArrayLike,
    bins: int = 15,
    *,
    mask: ArrayLike | None = None,
    weight: ArrayLike | None = None,
) -> Array:
    """The expected calibration error: |accuracy − confidence| of the top class, averaged over equal-width bins.

    Args:
        logits: of shape (..., K). For one logit z per example, pass `jnp.stack([jnp.zeros_like(z), z], -1)`.
        labels: class indices of shape (...), or a distribution of shape (..., K).
        bins: how many bins of confidence divide [0, 1].
        mask, weight: as in `reduce_loss`.

    Returns: a scalar from 0 to 1.

    >>> round(float(jo.calibration_error(jnp.log(jnp.array([[0.9, 0.1]] * 2)), [0, 1])), 4)
    0.4
    """
    return _calibration_error(*_entries(logits, labels, mask, weight), require_count("bins", bins))


@functools.partial(jax.jit, static_argnums=3)
def _calibration_error(confidence: Array, correct: Array, weights: AnyArray | None, bins: int) -> Array:
    gaps = _sum_by_bin(correct - confidence, confidence, weights, bins)
    return weighted_mean(jnp.abs(gaps).sum(), weight_total(weights, confidence.shape, gaps))


def gaussian_coverage(
    prediction: tuple[ArrayLike, ArrayLike],
    target: ArrayLike,
    *,
    level: ArrayLike = 0.95,
    mask: ArrayLike | None = None,
    weight: ArrayLike | None = None,
) -> Array:
    """The share of targets inside a predicted Gaussian's central interval.

    Args:
        prediction: the tuple `(mean, log_scale)`.
        target: of the same shape as each part.
        level: the interval's probability.
        mask, weight: as in `reduce_loss`.

    Returns: a scalar, which is near `level` if the scales are right.

    >>> float(jo.gaussian_coverage((jnp.zeros(4), 0.0), jnp.array([0.0, 1.0, 1.9, 2.0])))
    0.75
    """

    def covered(prediction: tuple[ArrayLike, ArrayLike], target: ArrayLike) -> Array:
        return _covered(*prediction, target, level=level)

    return reduce_loss(covered, parts(prediction, "mean", "log_scale"), target, mask=mask, weight=weight)


@elementwise(level=FRACTION)
def _covered(mean: Array, log_scale: Array, target: Array, *, level: Array) -> tuple[Array, ...]:
    half_width = -ndtri(jnp.asarray((1 - level) / 2, mean.dtype)) * jnp.exp(log_scale)
    return (jnp.heaviside(half_width - jnp.abs(mean - target), 1),)
