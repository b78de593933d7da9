"""Losses over classes on the last axis. Throughout, p = softmax(logits).

Labels are class indices, with one axis fewer than the prediction, or a distribution with its shape.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import Data, as_array, promoted
from jaxobj.inputs.domains import FRACTION, NON_NEGATIVE
from jaxobj.losses.focus import focused
from jaxobj.losses.rows import as_distribution, at_label, is_label, labelled, rowwise
from jaxobj.numerics.softmax import peak_of, shift, softmax
from jaxobj.numerics.sums import row_sum, row_sum_and_count
from jaxobj.numerics.special import exp_gap, times


class _LogLoss(NamedTuple):
    """Cross-entropy and what its variants build on. Values per row keep a last axis of length 1."""

    value: Array
    slope: Array
    probabilities: Array
    log_total: Array  # log Σ exp(logits − peak)
    peak: Array
    miss: Array  # Σ (1 − y) p
    miss_slope: Array


def _log_loss(logits: Array, labels: Array) -> _LogLoss:
    # The labelled class is kept out of the sum of exponentials. What remains is 1 − p to full precision.
    peak = peak_of(logits)
    shifted = shift(logits, peak)
    exp = jnp.exp(shifted)
    if labels.ndim < logits.ndim:
        hot = is_label(logits, labels)
        others = jnp.where(hot, 0, exp)
        rest = others.sum(-1, keepdims=True)
        behind = -shift(at_label(logits, labels), peak)
        own = jnp.exp(-behind)
        scale, log_total = 1 / (rest + own), jnp.log1p(rest + (own - 1))
        slope, p = jnp.where(hot, -rest, others) * scale, jnp.where(hot, own, others) * scale
        return _LogLoss(behind + log_total, slope, p, log_total, peak, rest * scale, slope * (own * scale))

    hot = labels > 0.75  # Without such a class the loss is at least 0.5, and nothing cancels.
    rest, y_rest = (row_sum(jnp.where(hot, 0, x)) for x in (exp, labels))
    own, y_own = (row_sum(jnp.where(hot, x, 0)) for x in (exp, labels))
    behind, missed = row_sum(times(labels, -shifted)), row_sum((1 - labels) * exp)
    scale, log_total, mass = 1 / (rest + own), jnp.log1p(rest + (own - 1)), y_own + y_rest
    p, miss = exp * scale, missed * scale
    slope = jnp.where(hot, (y_rest * own - y_own * rest) * scale, mass * p - labels)
    return _LogLoss(behind + mass * log_total, slope, p, log_total, peak, miss, p * (1 - labels - miss))


def _per_row(option: Array | float) -> Array | float:
    return option if isinstance(option, float) else option[..., None]


def _is_off(option: Array | float) -> bool:
    return isinstance(option, float) and option == 0


def cross_entropy(logits: Data, labels: Data, *, label_smoothing: Data = 0.0, z_loss: Data = 0.0) -> Array:
    """−Σ y_k log p_k, the categorical negative log-likelihood.

    Smoothing moves a share ε of the label evenly onto the classes whose logit is above −inf. `z_loss` adds
    that multiple of (log Σ e^z)².

    >>> f"{cross_entropy([20.0, 0.0], 0):.4e}"
    '2.0612e-09'
    """
    return _cross_entropy(logits, labels, label_smoothing=label_smoothing, z_loss=z_loss)


@labelled(label_smoothing=FRACTION, z_loss=NON_NEGATIVE)
def _cross_entropy(
    logits: Array, labels: Array, *, label_smoothing: Array, z_loss: Array
) -> tuple[Array, ...]:
    loss = _log_loss(logits, labels)
    value, slope = loss.value, loss.slope
    if not _is_off(label_smoothing):
        share, allowed = _per_row(label_smoothing), logits != -jnp.inf
        behind, count = row_sum_and_count(jnp.where(allowed, -shift(logits, loss.peak), 0), allowed)
        value = times(1 - share, value) + times(share, behind / count + loss.log_total)
        slope = (1 - share) * slope + share * (loss.probabilities - jnp.where(allowed, 1 / count, 0))
    if not _is_off(z_loss):
        log_partition = loss.peak + loss.log_total
        pull = times(_per_row(z_loss), log_partition)
        value, slope = value + times(pull, log_partition), slope + 2 * pull * loss.probabilities
    return value[..., 0], slope


def focal(logits: Data, labels: Data, *, gamma: Data = 2.0) -> Array:
    """Cross-entropy × (1 − p_true)^γ, which turns down easy examples. p_true = Σ y_k p_k.

    >>> round(float(focal([0.0, 0.0], 1)), 4)
    0.1733
    """
    return _focal(logits, labels, gamma=gamma)


@labelled(gamma=NON_NEGATIVE)
def _focal(logits: Array, labels: Array, *, gamma: Array) -> tuple[Array, ...]:
    loss = _log_loss(logits, labels)
    value, per_log_loss, per_miss = focused(loss.value, loss.miss, _per_row(gamma))
    return value[..., 0], per_log_loss * loss.slope + times(loss.miss_slope, per_miss)


def brier(logits: Data, labels: Data) -> Array:
    """Σ (p_k − y_k)², a proper score between 0 and 2.

    >>> float(brier([0.0, 0.0], 1))
    0.5
    """
    return _brier(logits, labels)


@labelled()
def _brier(logits: Array, labels: Array) -> tuple[Array, ...]:
    soft, y = softmax(logits), as_distribution(logits, labels)
    p, doubt = soft.probabilities, soft.rest / soft.total
    sure = p > 0.75
    error = jnp.where(sure, (1 - y) - doubt, p - y)
    value, own, rest = map(row_sum, (error * error, jnp.where(sure, p * error, 0), jnp.where(sure, 0, p * error)))
    return value[..., 0], 2 * p * (jnp.where(sure, error * doubt, error - own) - rest)


def multiclass_hinge(scores: Data, labels: Data, *, margin: Data = 1.0) -> Array:
    """Σ over k ≠ y of max(0, s_k − s_y + margin), the Weston-Watkins loss.

    For a distribution of labels, s_y is Σ y_k s_k, and each class's term counts 1 − y_k.

    >>> float(multiclass_hinge([2.0, 1.5, -1.0], 0))
    0.5
    """
    return _multiclass_hinge(scores, labels, margin=margin)


@labelled(margin=NON_NEGATIVE)
def _multiclass_hinge(scores: Array, labels: Array, *, margin: Array) -> tuple[Array, ...]:
    y = as_distribution(scores, labels)
    own = at_label(scores, labels) if labels.ndim < scores.ndim else row_sum(times(y, scores))
    shortfall = scores - own + _per_row(margin)
    shortfall = jnp.where((shortfall <= 0) | ((y == 1) & jnp.isinf(scores)), 0, shortfall)
    rival = (1 - y) * jnp.sign(shortfall)
    value, count = row_sum(times(1 - y, shortfall)), row_sum(rival)
    return value[..., 0], rival - y * count


def kl_divergence_from_logits(logits: Data, target_logits: Data) -> Array:
    """KL(q ‖ p) = Σ q_k log(q_k / p_k), where q = softmax(target_logits). Never negative.

    >>> round(float(kl_divergence_from_logits([0.0, 0.0], [0.0, -120.0])), 4)
    0.6931
    """
    return _kl_divergence(logits, target_logits)


@rowwise
def _kl_divergence(logits: Array, target_logits: Array) -> tuple[Array, ...]:
    p, q = softmax(logits), softmax(target_logits)
    # d = log p − log q. Close logits subtract exactly, so they are not shifted first.
    close = jnp.abs(p.peak - q.peak) < 1
    difference = jnp.where(close, (logits - target_logits) - (p.peak - q.peak), p.shifted - q.shifted)
    d = jnp.where(q.exp == 0, 0, difference) - (p.log_total - q.log_total)
    terms, slope = exp_gap(q.probabilities, p.probabilities, d)  # Σ q (e^d − 1 − d): no term is negative.
    value = row_sum(terms)
    return value[..., 0], slope, -times(q.probabilities, d + value)


def joint_nll(log_joint: Data, labels: Data) -> Array:
    """−log p(x, y), the generative criterion, from log p(x, k) for each class k.

    `cross_entropy(log_joint, labels)` is the discriminative criterion, −log p(y | x).

    >>> float(joint_nll([-3.0, -5.0], 1))
    5.0
    """
    return _joint_nll(log_joint, labels)


@labelled()
def _joint_nll(log_joint: Array, labels: Array) -> tuple[Array, ...]:
    y = as_distribution(log_joint, labels)
    return -row_sum(times(y, log_joint))[..., 0], -y


def log_posterior(log_likelihood: Data, log_prior: Data) -> Array:
    """Bayes' rule: log p(k | x) from log p(x | k) and log p(k), with classes on the last axis.

    The prior has one entry per class, or the likelihood's shape. It need not be normalised.

    >>> jnp.exp(log_posterior([0.0, 0.0], np.log([0.25, 0.75]))).round(2).tolist()
    [0.25, 0.75]
    """
    log_likelihood, log_prior = as_array("log_likelihood", log_likelihood), as_array("log_prior", log_prior)
    shape = np.shape(log_likelihood)
    if not shape or np.shape(log_prior) not in (shape, shape[-1:]):
        raise ValueError(
            f"log_prior has shape {np.shape(log_prior)}, but a log_likelihood of shape {shape} needs one "
            "entry for each class on its last axis."
        )
    return _log_posterior(log_likelihood, log_prior)


@jax.jit
def _log_posterior(log_likelihood: Array, log_prior: Array) -> Array:
    log_likelihood, log_prior = promoted(log_likelihood, log_prior)
    # Shift first: a log-likelihood of −1e7 would swallow the prior.
    joint = shift(log_likelihood, peak_of(log_likelihood)) + jnp.broadcast_to(log_prior, log_likelihood.shape)
    return softmax(joint).log_probabilities
