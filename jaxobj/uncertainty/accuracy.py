"""Whether a classifier is right, as a metric for `evaluate`."""

import jax.numpy as jnp
from jax import Array

from jaxobj.inputs.types import ArrayLike
from jaxobj.losses.classes import at_label, labelled


def accuracy(scores: ArrayLike, labels: ArrayLike) -> Array:
    """1 where the label is the first of the highest scores on the last axis, else 0, and NaN if a score is.

    Args:
        scores: of shape (..., K).
        labels: class indices of shape (...), or a distribution of shape (..., K), which gives its share at that class.

    Returns: a value for each row of classes, of shape (...).

    >>> jo.accuracy([[1.0, 3.0], [2.0, 2.0]], [1, 1]).tolist()
    [1.0, 0.0]
    """
    try:
        return _accuracy(scores, labels)
    except ValueError as error:
        error.add_note("For one logit per label, the accuracy is `lambda logits, y: (logits > 0) == y`.")
        raise


@labelled()
def _accuracy(scores: Array, labels: Array) -> tuple:
    best = jnp.argmax(scores, -1).astype(jnp.int32)  # which is a NaN's place, if there is one
    right = (best == labels).astype(scores.dtype) if labels.ndim < scores.ndim else at_label(labels, best)[..., 0]
    return (jnp.where(jnp.isnan(at_label(scores, best)[..., 0]), jnp.nan, right),)
