"""The spread of one predicted distribution, in nats."""

import jax.numpy as jnp
from jax import Array

from jaxobj.inputs.types import ArrayLike
from jaxobj.losses.binary import sum_over_labels
from jaxobj.losses.classes import rowwise
from jaxobj.losses.kernel import elementwise
from jaxobj.numerics.softmax import softmax
from jaxobj.numerics.special import HALF_LOG_2PI, logistic, times
from jaxobj.numerics.sums import row_sum


def entropy(logits: ArrayLike) -> Array:
    """−Σ p_k log p_k, where p = softmax(logits).

    Args:
        logits: of shape (..., K). For probabilities, pass `jnp.log(p)`.

    Returns: the entropy in nats, of shape (...).

    >>> round(float(jo.entropy([0.0, 0.0, -jnp.inf])), 4)
    0.6931
    """
    return _entropy(logits)


@rowwise
def _entropy(logits: Array) -> tuple[Array, ...]:
    p = softmax(logits)
    behind = jnp.where(p.exp == 0, 0, -p.shifted)
    mean_behind = row_sum(p.exp * behind) / p.total
    return (p.log_total + mean_behind)[..., 0], p.probabilities * (behind - mean_behind)


def multilabel_entropy(logits: ArrayLike) -> Array:
    """−Σ (p log p + (1 − p) log(1 − p)) over independent labels, where p = 1/(1 + e^−z).

    Args:
        logits: z, of shape (..., labels).

    Returns: the entropy in nats, of shape (...).

    >>> round(float(jo.multilabel_entropy([0.0, 0.0])), 4)
    1.3863
    """
    return sum_over_labels(_binary_entropy(logits))


@elementwise()
def _binary_entropy(logits: Array) -> tuple[Array, ...]:
    p = logistic(logits)
    tail = times(p.smaller, p.size)
    return p.log_norm + tail, p.signed(-tail * p.larger)


def gaussian_entropy(log_scale: ArrayLike) -> Array:
    """log σ + ½ log 2πe.

    Args:
        log_scale: log σ, of any shape.

    Returns: the entropy in nats, in that shape.

    >>> round(float(jo.gaussian_entropy(0.0)), 4)
    1.4189
    """
    return _gaussian_entropy(log_scale)


@elementwise()
def _gaussian_entropy(log_scale: Array) -> tuple[Array, ...]:
    return (log_scale + (HALF_LOG_2PI + 0.5),)
