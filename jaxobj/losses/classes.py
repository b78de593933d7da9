"""Kernels with one value per row of classes, and the two forms that labels take."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import broadcast_together, is_concrete, is_floating, widened
from jaxobj.inputs.domains import NON_NEGATIVE, PADDING_ADVICE, Domain
from jaxobj.inputs.types import Numeric
from jaxobj.losses.kernel import Formula, Kernel
from jaxobj.numerics.sums import row_sum, total_and_count
from jaxobj.sharding import is_sharded

_ABOUT_ONE = Domain(lambda x: abs(x - 1) <= 0.01, "1")  # Wide enough for rows rounded to bfloat16.


def class_indices(count: int) -> Domain:
    def contains(y: Any) -> Any:
        return (y >= 0) & (y < count) & (y == y // 1 if jnp.issubdtype(jnp.result_type(y), jnp.floating) else True)

    return Domain(contains, f"whole numbers from 0 to {count - 1}")


def _rows_of(name: str, logits: Numeric) -> tuple[int, ...]:
    shape = np.shape(logits)
    if not shape or shape[-1] < 2:
        raise ValueError(
            f"{name} has shape {shape}, but needs at least 2 classes on its last axis. For one logit per "
            "example, use binary_cross_entropy, binary_focal, hinge or multilabel_entropy."
        )
    return shape[:-1]


def _require_labels(logits: Numeric, labels: Numeric) -> None:
    shape, label_shape = np.shape(logits), np.shape(labels)
    if label_shape == shape[:-1]:
        if is_floating(labels) and shape[-1] > 2 ** (jnp.finfo(labels.dtype).nmant + 1) + 1:
            raise ValueError(f"{labels.dtype} cannot tell {shape[-1]} classes apart. Use integer labels.")

        class_indices(shape[-1]).require("labels", labels, nan_passes=True, advice=PADDING_ADVICE)
    elif label_shape != shape:
        mend = "Use labels.squeeze(-1)." if label_shape == (*shape[:-1], 1) else "Put classes on the last axis."
        raise ValueError(
            f"labels have shape {label_shape}, but a prediction of shape {shape} needs class indices of shape "
            f"{shape[:-1]} or a distribution of shape {shape}. {mend}"
        )
    elif is_concrete(labels):
        NON_NEGATIVE.require("A distribution of labels", labels, nan_passes=True, advice=PADDING_ADVICE)
        _ABOUT_ONE.require(
            "Labels with the shape of the prediction are a distribution, so each row's sum",
            np.asarray(labels).sum(-1, dtype=np.float64),
            nan_passes=True,
            advice=" For independent labels use binary_cross_entropy or multilabel_cross_entropy, and leave "
            "out padded rows with mask=.",
        )


class _Labelled(Kernel):
    def value_shape(self, data: list[Numeric]) -> tuple[int, ...]:
        rows = _rows_of(self.names[0], data[0])
        _require_labels(*data)
        return rows

    def prepare(self, data: list[Numeric], dtype: Any) -> tuple[list[Array], Array]:
        logits, labels = jnp.asarray(data[0], dtype), widened(jnp.asarray(data[1]))
        if labels.ndim < logits.ndim:
            labels = labels.astype(jnp.int32) if labels.dtype == bool else labels
            return [logits, labels.astype(jnp.int32)], class_indices(logits.shape[-1]).contains(labels)
        logits, labels = broadcast_together(logits, labels.astype(dtype))
        mass, negatives = total_and_count(labels, labels < 0, 1)
        return [logits, labels], _ABOUT_ONE.contains(mass) & (negatives == 0)


class _Rowwise(Kernel):
    def value_shape(self, data: list[Numeric]) -> tuple[int, ...]:
        if np.shape(data[-1]) != np.shape(data[0]):
            raise ValueError(
                f"{self.names[0]} has shape {np.shape(data[0])} and {self.names[-1]} has shape "
                f"{np.shape(data[-1])}, but they must be equal. For class indices, use cross_entropy."
            )
        return _rows_of(self.names[0], data[0])

    def prepare(self, data: list[Numeric], dtype: Any) -> tuple[list[Array], Array]:
        return broadcast_together(*(jnp.asarray(x, dtype) for x in data)), jnp.ones(np.shape(data[0])[:-1], bool)


def labelled(**domains: Domain) -> Callable[[Formula], Kernel]:
    """Decorate a formula of scores and labels, which reach it as int32 indices or as a distribution."""
    return lambda formula: _Labelled(formula, domains)


def rowwise(formula: Formula) -> Kernel:
    """Decorate a formula of one or two arrays of logits."""
    return _Rowwise(formula, {})


def is_label(scores: Array, labels: Array) -> Array:
    """True at each row's class index."""
    sharding = jax.typeof(scores).sharding
    return (
        jax.lax.broadcasted_iota(jnp.int32, scores.shape, scores.ndim - 1, out_sharding=sharding) == labels[..., None]
    )


def at_label(scores: Array, labels: Array) -> Array:
    """Each row's score at its class index, keeping the last axis."""
    if is_sharded(scores, -1):
        return row_sum(jnp.where(is_label(scores, labels), scores, 0))
    return jnp.take_along_axis(scores, labels[..., None], -1, mode="clip", wrap_negative_indices=False)


def as_distribution(scores: Array, labels: Array) -> Array:
    return labels if labels.ndim == scores.ndim else is_label(scores, labels).astype(scores.dtype)
