"""Losses of one logit or score per yes-or-no question. Throughout, p = 1/(1 + e^−z)."""

import jax.numpy as jnp
from jax import Array

from jaxobj.inputs.domains import FRACTION, NON_NEGATIVE, Domain
from jaxobj.inputs.types import ArrayLike
from jaxobj.losses.focus import focused
from jaxobj.losses.kernel import elementwise
from jaxobj.numerics.special import Logistic, logistic, times
from jaxobj.numerics.sums import total


def binary_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, *, label_smoothing: ArrayLike = 0.0, positive_weight: ArrayLike = 1.0
) -> Array:
    """−w·y log p − (1 − y) log(1 − p), the Bernoulli negative log-likelihood.

    Args:
        logits, labels: z and y, of one shape, with p = 1/(1 + e^−z) and y in [0, 1].
        label_smoothing: ε, in [0, 1], which makes the labels y(1 − ε) + ε/2.
        positive_weight: w, at least 0. A scalar, or one per label on the last axis.

    Returns: a loss for each entry, in that shape.

    >>> round(float(jo.binary_cross_entropy(0.0, True)), 4)
    0.6931
    """
    return _binary_cross_entropy(logits, labels, label_smoothing=label_smoothing, positive_weight=positive_weight)


@elementwise(labels=FRACTION, label_smoothing=FRACTION, positive_weight=NON_NEGATIVE)
def _binary_cross_entropy(
    logits: Array, labels: Array, *, label_smoothing: Array, positive_weight: Array
) -> tuple[Array, ...]:
    yes, no = (y * (1 - label_smoothing) + label_smoothing / 2 for y in (labels, 1 - labels))
    return _log_loss(logistic(logits), positive_weight * yes, no)


def _log_loss(p: Logistic, yes: Array, no: Array) -> tuple[Array, Array]:
    """−yes · log p − no · log(1 − p), and its slope."""
    agrees, disagrees = p.by_side(yes, no)
    value = times(disagrees, p.size) + (yes + no) * p.log_norm
    return value, p.signed(disagrees - agrees * p.exp) / (1 + p.exp)


def multilabel_cross_entropy(
    logits: ArrayLike, labels: ArrayLike, *, label_smoothing: ArrayLike = 0.0, positive_weight: ArrayLike = 1.0
) -> Array:
    """`binary_cross_entropy` summed over the last axis: one value for each set of independent labels.

    To mask single labels, use `binary_cross_entropy`, which keeps that axis.

    Args:
        logits, labels: of shape (..., labels), with the labels in [0, 1].
        label_smoothing, positive_weight: as in `binary_cross_entropy`.

    Returns: a loss for each set, of shape (...).

    >>> round(float(jo.multilabel_cross_entropy([0.0, 0.0], [1, 0])), 4)
    1.3863
    """
    return sum_over_labels(
        binary_cross_entropy(logits, labels, label_smoothing=label_smoothing, positive_weight=positive_weight)
    )


def sum_over_labels(values: Array) -> Array:
    if values.ndim == 0:
        raise ValueError("logits are a scalar, but need labels on their last axis. Use logits[..., None].")
    return total(values, 1)


def binary_focal(
    logits: ArrayLike, labels: ArrayLike, *, gamma: ArrayLike = 2.0, alpha: ArrayLike | None = None
) -> Array:
    """Cross-entropy × (1 − p_true)^γ, which turns down easy examples. p_true = y·p + (1 − y)(1 − p).

    Args:
        logits, labels: z and y, of one shape, with p = 1/(1 + e^−z) and y in [0, 1].
        gamma: γ, at least 0.
        alpha: α, in [0, 1]. If it is given, positives count α and negatives 1 − α.

    Returns: a loss for each entry, in that shape.

    >>> round(float(jo.binary_focal(0.0, 1)), 4)
    0.1733
    """
    return _binary_focal(logits, labels, gamma=gamma, **({} if alpha is None else {"alpha": alpha}))


@elementwise(labels=FRACTION, gamma=NON_NEGATIVE, alpha=FRACTION)
def _binary_focal(logits: Array, labels: Array, *, gamma: Array, alpha: Array | None = None) -> tuple[Array, ...]:
    p = logistic(logits)
    agrees, disagrees = p.by_side(labels, 1 - labels)
    miss = disagrees * p.larger + agrees * p.smaller
    log_loss, slope = _log_loss(p, labels, 1 - labels)
    value, per_log_loss, per_miss = focused(log_loss, miss, gamma)
    slope = per_log_loss * slope + times((1 - 2 * labels) * p.larger * p.smaller, per_miss)
    if alpha is None:
        return value, slope
    balance = alpha * labels + (1 - alpha) * (1 - labels)
    return times(balance, value), balance * slope


def hinge(scores: ArrayLike, labels: ArrayLike, *, margin: ArrayLike = 1.0) -> Array:
    """max(0, margin − t·s), the loss of a support vector machine.

    Args:
        scores, labels: s and its label, of one shape. t is +1 for label 1, and −1 for label 0 or −1.
        margin: at least 0.

    Returns: a loss for each entry, in that shape.

    >>> float(jo.hinge(3.0, 0))
    4.0
    """
    return _hinge(scores, labels, margin=margin)


@elementwise(labels=Domain(lambda y: (y == 1) | (y == 0) | (y == -1), "1, 0 or -1"), margin=NON_NEGATIVE)
def _hinge(scores: Array, labels: Array, *, margin: Array) -> tuple[Array, ...]:
    t = jnp.where(labels == 1, 1, -1).astype(scores.dtype)
    shortfall = margin - t * scores
    value = jnp.where(shortfall <= 0, 0, shortfall)
    return value, jnp.where(shortfall > 0, -t, value)  # Elsewhere the value is 0 or NaN, and so is the slope.
