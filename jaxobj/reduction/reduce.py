"""The one place where a loss is masked, weighted and divided."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jax import Array

from jaxobj.inputs.conversion import as_array, require_same_order
from jaxobj.inputs.types import AnyArray, ArrayLike, Loss, PyTree
from jaxobj.reduction.entries import loss_entries
from jaxobj.reduction.linear_head import heads_in, through_heads, with_logits
from jaxobj.reduction.tiles import Tiles
from jaxobj.reduction.totals import Totals, totals, weighted
from jaxobj.reduction.weighting import entry_weights


def reduce_loss(
    loss: Loss,
    prediction: PyTree,
    target: PyTree,
    *,
    mask: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    reduction: str = "mean",
) -> Array:
    """Σ w·ℓ / Σ w over the live entries of `loss(prediction, target)`, for our losses and anyone's.

    An entry that is masked or has weight 0 adds nothing to the value or any derivative, whatever it holds.

    Args:
        loss: a function `(prediction, target)` with a value ℓ for each entry.
        prediction, target: as `loss` takes them. A `LinearHead` may stand for logits.
        mask: true or 1 for the entries that count. It lines up with the leading axes of ℓ, so for ℓ of shape
            (rows, tokens) it is (rows,) or (rows, tokens).
        weight: w, finite and at least 0, lined up in the same way.
        reduction: "mean", "sum" for Σ w·ℓ, or "none" for w·ℓ. The mean of no entries is 0.

    Returns: a scalar, or with "none" an array in the shape of ℓ.

    >>> float(jo.reduce_loss(jo.squared_error, [3.0, 1.0], [1.0, np.nan], mask=[True, False]))
    4.0
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", but is {reduction!r}.')
    require_same_order(prediction, target, mask, weight)
    weights = entry_weights(mask, weight)
    if reduction == "none":
        return weighted_entries([loss], prediction, target, weights)[0]
    return loss_totals(loss, prediction, target, weights).reduced(reduction)


def _in_tiles(pair: tuple[PyTree, PyTree]) -> bool:
    shapes = [np.shape(as_array("LinearHead", head.hidden)) for head in heads_in(pair)]
    return any(len(shape) > 1 and 0 not in shape for shape in shapes)


def weighted_entries(
    losses: Sequence[Loss], prediction: PyTree, target: PyTree, weights: AnyArray | None
) -> list[Array]:
    """w · ℓ for each of several functions of one prediction, whose logits are formed once."""
    if _in_tiles(pair := (prediction, target)):
        return [x.reshape(shape) for x, shape in through_heads(weighted, Tiles.values, losses, pair, weights)]
    prediction, target = with_logits(pair)
    return [weighted(loss_entries(loss, prediction, target, weights), weights) for loss in losses]


def loss_totals(loss: Loss, prediction: PyTree, target: PyTree, weights: AnyArray | None) -> Totals:
    if _in_tiles(pair := (prediction, target)):
        ((summed, shape),) = through_heads(totals, Tiles.totals, [loss], pair, weights)
        return dataclasses.replace(summed, shape=shape)
    prediction, target = with_logits(pair)
    return totals(loss_entries(loss, prediction, target, weights), weights)
