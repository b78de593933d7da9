"""A mask and weights as one array, lined up with the leading axes of a loss."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import Shaped, leading, on_host_if_concrete, promoted, working_dtype
from jaxobj.inputs.conversion import as_array
from jaxobj.inputs.domains import NON_NEGATIVE, Domain, nan_unless
from jaxobj.inputs.types import AnyArray, ArrayLike
from jaxobj.numerics.sums import total
from jaxobj.sharding import kept

_ZERO_OR_ONE = Domain(lambda x: (x == 0) | (x == 1), "boolean, or 0 and 1")


def entry_weights(mask: ArrayLike | None, weight: ArrayLike | None) -> AnyArray | None:
    """None if there is neither, a boolean mask as it is, and otherwise floats: 0 where masked, NaN if invalid."""
    if mask is None and weight is None:
        return None
    mask = True if mask is None else as_array("mask", mask)
    if weight is None and jnp.result_type(mask) == jnp.bool_:
        return on_host_if_concrete(mask)[1]
    _ZERO_OR_ONE.require("mask", mask, advice=" Pass other numbers as weight=.")
    weight = 1 if weight is None else as_array("weight", weight)
    dtype = working_dtype(weight, np.zeros((), np.float32))
    xp, mask, weight = on_host_if_concrete(mask, weight)
    if xp is np and 0 < float(weight.max(initial=0)) < float(np.finfo(dtype).tiny):
        raise ValueError(f"Every weight is too small for {dtype}, and would count as 0. Divide them by the largest.")
    if any(n != m and 1 not in (n, m) for n, m in zip(mask.shape, weight.shape, strict=False)):
        raise ValueError(
            f"mask has shape {mask.shape} and weight has shape {weight.shape}. Both must line up with the "
            "loss's leading axes."
        )
    mask, weight = (leading(x, max(mask.ndim, weight.ndim)).astype(dtype) for x in (mask, weight))
    if xp is np:
        weights: AnyArray = np.where(mask, weight, 0)
        NON_NEGATIVE.require("weight", weights)
        return weights
    weights = kept((mask != 0) & (weight != 0), weight, 0)  # At weight 0 there is no derivative in the weight.
    return nan_unless(_ZERO_OR_ONE.contains(mask) & NON_NEGATIVE.contains(weights), weights)


def is_live(weights: Shaped) -> Shaped:
    return weights if weights.dtype == bool else cast(Shaped, weights != 0)


def live_rows(weights: AnyArray) -> Array:
    return jnp.any(is_live(weights), tuple(range(1, weights.ndim)))


def live_indices(weights: Sequence[AnyArray | None], count: int) -> np.ndarray:
    """Which of `count` rows have a live entry in any of several losses, on the host."""
    live = np.zeros(count, bool)
    for w in weights:
        rows = np.array(True) if w is None else np.asarray(np.any(w, tuple(range(1, w.ndim))))
        live |= np.asarray(lined_up(rows, live.shape))
    return np.flatnonzero(live)


def live_in_any(weights: Sequence[AnyArray | None]) -> AnyArray | None:
    """Where any of several losses is live, on the leading axes that their weights have in common."""
    if any(w is None for w in weights):
        return None
    if len(weights) == 1:
        return weights[0]
    live = [is_live(w) for w in weights if w is not None]
    live = [leading(x, max(map(np.ndim, live))) for x in live]
    differs = [len(set(lengths) - {1}) > 1 for lengths in zip(*(x.shape for x in live), strict=True)]
    beyond = tuple(range([*differs, True].index(True), len(differs)))
    return cast(AnyArray, functools.reduce(operator.or_, [x.any(beyond) for x in live]))


def lines_up(weights: AnyArray, shape: tuple[int, ...]) -> bool:
    return weights.ndim <= len(shape) and all(n in (1, m) for n, m in zip(weights.shape, shape, strict=False))


def lined_up(weights: Shaped, shape: tuple[int, ...]) -> Shaped | Array:
    """The weights with their axes of length 1 stretched to the leading axes of `shape`."""
    if not lines_up(weights, shape):
        raise ValueError(
            f"mask or weight has shape {weights.shape}, which does not line up with the leading axes of {shape}. "
            "Give one for each row or each entry of the loss. For class weights, pass class_weights[labels]. "
            "To mask single labels of a multi-label loss, use binary_cross_entropy."
        )
    return weights if weights.shape == shape[: weights.ndim] else jnp.broadcast_to(weights, shape[: weights.ndim])


def weight_total(weights: AnyArray | None, shape: tuple[int, ...], like: Array) -> Array:
    """Σ w over the entries of a loss of this shape, in the precision of `like`."""
    if weights is None:
        return jnp.asarray(float(math.prod(shape)), like.dtype)
    _, weights = promoted(like, lined_up(weights, shape))
    return total(weights) * float(math.prod(shape[weights.ndim :]))
