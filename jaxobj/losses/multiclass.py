"""Losses over classes on the last axis. Throughout, p = softmax(logits).

Labels are class indices, with one axis fewer than the prediction, or a distribution with its shape.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import promoted
from jaxobj.inputs.conversion import as_array
from jaxobj.inputs.domains import FRACTION, NON_NEGATIVE
from jaxobj.inputs.types import ArrayLike
from jaxobj.losses.classes import as_distribution, at_label, is_label, labelled, rowwise
from jaxobj.losses.focus import focused
from jaxobj.losses.kernel import Quotient
from jaxobj.numerics.softmax import Softmax, peak_of, shift, softmax
from jaxobj.numerics.special import exp_gap, times
from jaxobj.numerics.sums import row_sum, row_sum_and_count


def _log_loss(logits: Array, labels: Array, p: Softmax) -> tuple[Array, Array]:
    """Cross-entropy, with a last axis of length 1, and its slope times `p.total`."""
    if labels.ndim < logits.ndim:
        own = shift(at_label(logits, labels), p.peak)
        return p.log_total - own, jnp.where(is_label(logits, labels), -p.others(jnp.exp(own)), p.exp)
    mass = row_sum_and_count(labels, labels < 0)[0]  # As in the check of the labels, so it is found once.
    value = row_sum(times(labels, -p.shifted)) + mass * p.log_total
    return value, (mass * p.exp - labels) - labels * p.rest


def _per_row(option: Array | float) -> Array | float:
    return option if isinstance(option, float) else option[..., None]


def _is_off(option: Array | float) -> bool:
    return isinstance(option, float) and option == 0


def cross_entropy(
    logits: ArrayLike, labels: ArrayLike, *, label_smoothing: ArrayLike = 0.0, z_loss: ArrayLike = 0.0
) -> Array:
    """−Σ y_k log p_k, the categorical negative log-likelihood.

    Args:
        logits: z, of shape (..., K), with p = softmax(z).
        labels: class indices of shape (...), or a distribution of shape (..., K).
        label_smoothing: the share of the label, in [0, 1], to spread evenly over the classes with a logit above −inf.
        z_loss: adds this multiple of (log Σ e^z)². At least 0.

    Returns: a loss for each row of classes, of shape (...).

    >>> jo.cross_entropy([[0.0, 0.0], [0.0, 2.0]], [0, 1]).round(3)
    Array([0.693, 0.127], dtype=float32)
    >>> f"{jo.cross_entropy([20.0, 0.0], 0):.4e}"
    '2.0612e-09'
    """
    return _cross_entropy(logits, labels, label_smoothing=label_smoothing, z_loss=z_loss)


@labelled(label_smoothing=FRACTION, z_loss=NON_NEGATIVE)
def _cross_entropy(logits: Array, labels: Array, *, label_smoothing: Array, z_loss: Array) -> tuple:
    p = softmax(logits)
    value, slope = _log_loss(logits, labels, p)
    if _is_off(label_smoothing) and _is_off(z_loss):
        return value[..., 0], Quotient(slope, p.total)
    # Each option adds a multiple of p to the slope, and smoothing takes a constant off it.
    share = per_probability = _per_row(label_smoothing)
    uniform: Array | float = 0.0
    if not _is_off(label_smoothing):
        allowed = logits != -jnp.inf
        behind, count = row_sum_and_count(jnp.where(allowed, -p.shifted, 0), allowed)
        value = times(1 - share, value) + times(share, behind / count + p.log_total)
        uniform = jnp.where(allowed, share * p.total / count, 0)
    if not _is_off(z_loss):
        log_partition = p.peak + p.log_total
        pull = times(_per_row(z_loss), log_partition)
        value, per_probability = value + times(pull, log_partition), per_probability + 2 * pull
    return value[..., 0], Quotient((1 - share) * slope + per_probability * p.exp - uniform, p.total)


def focal(logits: ArrayLike, labels: ArrayLike, *, gamma: ArrayLike = 2.0) -> Array:
    """Cross-entropy × (1 − p_true)^γ, which turns down easy examples. p_true = Σ y_k p_k.

    Args:
        logits: z, of shape (..., K), with p = softmax(z).
        labels: class indices of shape (...), or a distribution of shape (..., K).
        gamma: γ, at least 0.

    Returns: a loss for each row of classes, of shape (...).

    >>> round(float(jo.focal([0.0, 0.0], 1)), 4)
    0.1733
    """
    return _focal(logits, labels, gamma=gamma)


@labelled(gamma=NON_NEGATIVE)
def _focal(logits: Array, labels: Array, *, gamma: Array) -> tuple:
    p = softmax(logits)
    log_loss, slope = _log_loss(logits, labels, p)
    if labels.ndim < logits.ndim:
        own = jnp.exp(shift(at_label(logits, labels), p.peak))
        miss = p.others(own) / p.total
        value, per_log_loss, per_miss = focused(log_loss, miss, _per_row(gamma))
        return value[..., 0], slope * ((per_log_loss + times(own / p.total, per_miss)) / p.total)
    miss = row_sum((1 - labels) * p.exp) / p.total
    value, per_log_loss, per_miss = focused(log_loss, miss, _per_row(gamma))
    return value[..., 0], Quotient(per_log_loss * slope + times(p.exp * (1 - labels - miss), per_miss), p.total)


def brier(logits: ArrayLike, labels: ArrayLike) -> Array:
    """Σ (p_k − y_k)², a proper score between 0 and 2.

    Args:
        logits: z, of shape (..., K), with p = softmax(z).
        labels: class indices of shape (...), or a distribution of shape (..., K).

    Returns: a loss for each row of classes, of shape (...).

    >>> float(jo.brier([0.0, 0.0], 1))
    0.5
    """
    return _brier(logits, labels)


@labelled()
def _brier(logits: Array, labels: Array) -> tuple:
    p, y = softmax(logits), as_distribution(logits, labels)
    error = (p.exp - y) - y * p.rest  # p − y, times the total
    # The slope is 2p(error − Σ p·error). A lone peak is kept out of that sum, where it would cancel.
    at_peak = p.exp == jnp.where(p.rest < 1, 1, -1)
    rest = row_sum(jnp.where(at_peak, 0, p.exp * error))
    own = row_sum(jnp.where(at_peak, p.exp * error, 0))
    centred = error * jnp.where(at_peak, p.others(p.exp), p.total) - jnp.where(at_peak, rest, rest + own)
    return (row_sum(error * error) / p.total**2)[..., 0], Quotient(p.exp * centred, p.total**3 / 2)


def multiclass_hinge(scores: ArrayLike, labels: ArrayLike, *, margin: ArrayLike = 1.0) -> Array:
    """Σ over k ≠ y of max(0, s_k − s_y + margin), the Weston-Watkins loss.

    Args:
        scores: s, of shape (..., K).
        labels: class indices of shape (...), or a distribution of shape (..., K). Then s_y is Σ y_k s_k, and each
            class's term counts 1 − y_k.
        margin: at least 0.

    Returns: a loss for each row of classes, of shape (...).

    >>> float(jo.multiclass_hinge([2.0, 1.5, -1.0], 0))
    0.5
    """
    return _multiclass_hinge(scores, labels, margin=margin)


@labelled(margin=NON_NEGATIVE)
def _multiclass_hinge(scores: Array, labels: Array, *, margin: Array) -> tuple:
    if labels.ndim < scores.ndim:
        shortfall = scores - at_label(scores, labels) + _per_row(margin)
        shortfall = jnp.where((shortfall <= 0) | is_label(scores, labels), 0, shortfall)
        value, rivals = row_sum_and_count(shortfall, shortfall > 0)
        return value[..., 0], jnp.where(is_label(scores, labels), -rivals, jnp.where(shortfall > 0, 1, shortfall))
    shortfall = scores - row_sum(times(labels, scores)) + _per_row(margin)
    shortfall = jnp.where((shortfall <= 0) | ((labels == 1) & jnp.isinf(scores)), 0, shortfall)
    rival = (1 - labels) * jnp.sign(shortfall)
    return row_sum(times(1 - labels, shortfall))[..., 0], rival - labels * row_sum(rival)


def kl_divergence_from_logits(logits: ArrayLike, target_logits: ArrayLike) -> Array:
    """KL(q ‖ p) = Σ q_k log(q_k / p_k), which is never negative.

    Args:
        logits, target_logits: both of shape (..., K), with p = softmax(logits) and q = softmax(target_logits).

    Returns: a loss for each row of classes, of shape (...).

    >>> round(float(jo.kl_divergence_from_logits([0.0, 0.0], [0.0, -120.0])), 4)
    0.6931
    """
    return _kl_divergence(logits, target_logits)


@rowwise
def _kl_divergence(logits: Array, target_logits: Array) -> tuple:
    p, q = softmax(logits), softmax(target_logits)
    # d = log p − log q. Close logits subtract exactly, so they are not shifted first.
    close = jnp.abs(p.peak - q.peak) < 1
    difference = jnp.where(close, (logits - target_logits) - (p.peak - q.peak), p.shifted - q.shifted)
    d = jnp.where(q.exp == 0, 0, difference) - (p.log_total - q.log_total)
    terms, slope = exp_gap(q.probabilities, p.probabilities, d)  # Σ q (e^d − 1 − d): no term is negative.
    value = row_sum(terms)
    return value[..., 0], slope, -times(q.probabilities, d + value)


def joint_nll(log_joint: ArrayLike, labels: ArrayLike) -> Array:
    """−log p(x, y), the generative criterion.

    `cross_entropy(log_joint, labels)` is the discriminative criterion, −log p(y | x).

    Args:
        log_joint: log p(x, k) for each class k, of shape (..., K).
        labels: class indices of shape (...), or a distribution of shape (..., K).

    Returns: a loss for each row of classes, of shape (...).

    >>> float(jo.joint_nll([-3.0, -5.0], 1))
    5.0
    """
    return _joint_nll(log_joint, labels)


@labelled()
def _joint_nll(log_joint: Array, labels: Array) -> tuple:
    if labels.ndim < log_joint.ndim:
        return (-at_label(log_joint, labels)[..., 0],)
    return -row_sum(times(labels, log_joint))[..., 0], -labels


def log_posterior(log_likelihood: ArrayLike, log_prior: ArrayLike) -> Array:
    """Bayes' rule: the log-softmax of a likelihood plus a prior.

    Args:
        log_likelihood: log p(x | k), of shape (..., K).
        log_prior: log p(k), of shape (K,) or (..., K). It need not be normalised.

    Returns: log p(k | x), of shape (..., K).

    >>> jnp.exp(jo.log_posterior([0.0, 0.0], np.log([0.25, 0.75]))).round(2).tolist()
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
