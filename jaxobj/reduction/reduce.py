"""The one place where a loss is masked, weighted and divided."""

import dataclasses

import numpy as np
from jax import Array

from jaxobj.inputs.arrays import Data, Tree
from jaxobj.reduction.entries import Loss, loss_entries
from jaxobj.reduction.linear_head import LinearHead, through_head
from jaxobj.reduction.totals import Totals, totals, weighted
from jaxobj.reduction.weights import entry_weights


def reduce_loss(
    loss: Loss,
    prediction: Tree,
    target: Tree,
    *,
    mask: Data | None = None,
    weight: Data | None = None,
    reduction: str = "mean",
) -> Array:
    """Σ w·ℓ / Σ w over the live entries of `loss(prediction, target)`, for our losses and anyone's.

    `mask` and `weight` line up with the loss's leading axes. An entry that is masked or has weight 0 adds
    nothing to the value or any derivative, whatever it holds, and the mean of no entries is 0. With
    `reduction="sum"` the result is Σ w·ℓ, and with `"none"` it is w·ℓ for each entry.

    >>> import jaxobj as jo
    >>> float(reduce_loss(jo.squared_error, [3.0, 1.0], [1.0, np.nan], mask=[True, False]))
    4.0
    """
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'reduction must be "mean", "sum" or "none", but is {reduction!r}.')
    weights = entry_weights(mask, weight)
    if reduction == "none":
        return weighted_entries(loss, prediction, target, weights)
    return loss_totals(loss, prediction, target, weights).reduced(reduction)


def _in_tiles(prediction: Tree) -> bool:
    return isinstance(prediction, LinearHead) and np.ndim(prediction.hidden) > 1 and np.size(prediction.hidden) > 0


def _whole(prediction: Tree) -> Tree:
    return prediction.logits() if isinstance(prediction, LinearHead) else prediction


def weighted_entries(loss: Loss, prediction: Tree, target: Tree, weights: Array | None) -> Array:
    if _in_tiles(prediction):
        tiles, shape = through_head(weighted, loss, prediction, target, weights)
        return tiles.values().reshape(shape)
    return weighted(loss_entries(loss, _whole(prediction), target, weights), weights)


def loss_totals(loss: Loss, prediction: Tree, target: Tree, weights: Array | None) -> Totals:
    if _in_tiles(prediction):
        tiles, shape = through_head(totals, loss, prediction, target, weights)
        return dataclasses.replace(tiles.totals(), shape=shape)
    return totals(loss_entries(loss, _whole(prediction), target, weights), weights)
