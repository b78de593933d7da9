"""The likelihood of one of K ordered classes, from cumulative logits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import broadcast_together, is_concrete, widened
from jaxobj.inputs.domains import PADDING_ADVICE
from jaxobj.inputs.types import AnyArray, ArrayLike, Numeric
from jaxobj.losses.classes import at_label, class_indices, is_label
from jaxobj.losses.kernel import Kernel
from jaxobj.numerics.intervals import logistic_beyond
from jaxobj.numerics.tails import ENDLESS, exponential_below
from jaxobj.sharding import is_sharded


def ordinal_nll(logits: ArrayLike, labels: ArrayLike) -> Array:
    """−log(P(y ≤ label) − P(y ≤ label − 1)), for K ordered classes.

    Args:
        logits: those of P(y ≤ k), of shape (..., K − 1). `intercepts - score[..., None]` gives the proportional-odds
            model. Each row must increase, though it may start with several −inf or end with several inf, which
            exclude classes.
        labels: class indices from 0 to K − 1, of shape (...).

    Returns: a loss for each row of classes, of shape (...).

    >>> round(float(jo.ordinal_nll([-1.0, 1.0], 1)), 4)
    0.7719
    """
    return _ordinal_nll(logits, labels)


def _in_order(before: AnyArray, after: AnyArray) -> AnyArray:
    return (after > before) | ((after == before) & (abs(after) == np.inf))


def _require_increasing(logits: np.ndarray) -> None:
    wrong = ~_in_order(logits[..., :-1], logits[..., 1:]) & ~np.isnan(logits).any(-1, keepdims=True)
    if wrong.any():
        *row, k = (int(i) for i in np.unravel_index(wrong.argmax(), wrong.shape))
        raise ValueError(
            f"The logits of P(y ≤ k) must increase along the last axis, but {logits[*row, k]} at index {(*row, k)} "
            f"is followed by {logits[*row, k + 1]}. Start the intercepts in order, as np.arange(K - 1.0), and keep "
            "them so by building them as a cumulative sum of positive steps."
        )


def _increases(logits: Array) -> Array:
    def of_rows(z: Array) -> Array:
        return jnp.all(_in_order(z[..., :-1], z[..., 1:]), -1)

    if not is_sharded(logits, -1):
        return of_rows(logits)
    sharding = jax.typeof(logits).sharding
    rows = sharding.update(spec=jax.P(*sharding.spec[:-1]))
    return jax.sharding.auto_axes(of_rows, out_sharding=rows)(jax.lax.stop_gradient(logits))


class _Ordinal(Kernel):
    def value_shape(self, data: list[Numeric]) -> tuple[int, ...]:
        shape, label_shape = map(np.shape, data)
        if not shape or not shape[-1] or label_shape != shape[:-1]:
            raise ValueError(
                f"logits have shape {shape} and labels {label_shape}, but K classes need K - 1 logits on the last "
                "axis, and one class index for each row. Pass intercepts - score[..., None], and squeeze a spare "
                "axis of the labels."
            )
        class_indices(shape[-1] + 1).require("labels", data[1], nan_passes=True, advice=PADDING_ADVICE)
        if is_concrete(data[0]):
            _require_increasing(widened(np.asarray(data[0])))
        return label_shape

    def prepare(self, data: list[Numeric], dtype: Any) -> tuple[list[Array], Array]:
        logits, labels = jnp.asarray(data[0], dtype), widened(jnp.asarray(data[1]))
        labels = labels.astype(jnp.int32) if labels.dtype == bool else labels
        increases, labels = broadcast_together(_increases(logits), labels)
        return [logits, labels.astype(jnp.int32)], increases & class_indices(logits.shape[-1] + 1).contains(labels)


def _ordinal(logits: Array, labels: Array) -> tuple[Array, ...]:
    lower, upper = at_label(logits, labels - 1), at_label(logits, labels)
    no_lower = (labels[..., None] == 0) | (lower == -jnp.inf)
    no_upper = (labels[..., None] == logits.shape[-1]) | (upper == jnp.inf)
    lower, upper = jnp.where(no_lower, 0, lower), jnp.where(no_upper, 0, upper)
    width = jnp.where(no_lower | no_upper, ENDLESS, upper - lower)
    (of_lower, below), (of_upper, above) = logistic_beyond(lower, no_lower), logistic_beyond(-upper, no_upper)
    of_width, per_log_width = exponential_below(width, jnp.log(width))
    squeeze = per_log_width / width
    slope = jnp.where(is_label(logits, labels), -above - squeeze, 0)
    return (of_lower + of_upper + of_width)[..., 0], jnp.where(is_label(logits, labels - 1), below + squeeze, slope)


_ordinal_nll = _Ordinal(_ordinal, {})
