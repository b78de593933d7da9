"""A softmax's shift: a change of the prediction, the same along its last axis, that leaves the loss as it is."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import is_floating
from jaxobj.inputs.types import Loss
from jaxobj.numerics.special import change_of


def _largest(x: Array) -> Array:
    return jnp.where(jnp.isfinite(x), jnp.abs(x), 0).max(initial=0)


def _ignores_shift(loss: Loss, prediction: Any, target: Any, place: int) -> Array:
    """Whether a shift of this leaf of the prediction changes no entry's loss or slope, to within rounding."""
    leaves, structure = jax.tree.flatten(jax.lax.stop_gradient(prediction))
    x = leaves[place]

    def total(x: Array) -> Array:
        return loss(jax.tree.unflatten(structure, [*leaves[:place], x, *leaves[place + 1 :]]), target).sum()

    uneven = np.cos(np.arange(x.shape[-1]) ** 2.0)
    slope, bend = jax.linearize(jax.grad(total), x)
    bent = bend(jnp.broadcast_to(jnp.asarray(uneven, x.dtype), x.shape))
    noise = 64 * jnp.finfo(x.dtype).eps
    size = _largest(jnp.abs(bent).sum(-1)) + _largest(jnp.abs(slope).sum(-1))
    return jnp.maximum(_largest(slope.sum(-1)), _largest(bent.sum(-1))) < noise * size


def _shifts(loss: Loss, prediction: Any, target: Any) -> Iterator[tuple[int, Array]]:
    """For each leaf whose last axis the loss takes away, its place and the change in its mean, if that is ignored."""
    rank = jax.eval_shape(lambda x: loss(x, target), prediction).ndim
    for place, x in enumerate(jax.tree.leaves(prediction)):
        if is_floating(x) and x.ndim == rank + 1 and x.shape[-1] > 1:
            mean = change_of(x).sum(-1) / jnp.maximum(jnp.isfinite(x).sum(-1), 1).astype(x.dtype)
            yield place, jnp.where(_ignores_shift(loss, prediction, target, place), mean, 0)


def without_shifts(loss: Loss, curved: Loss) -> Loss:
    """`curved`, which ignores the same shifts as `loss`, with so little rounding along them that it looks flat."""

    def centred(prediction: Any, target: Any) -> Array:
        leaves, structure = jax.tree.flatten(prediction)
        for place, mean in _shifts(loss, prediction, target):
            leaves[place] = leaves[place] - mean[..., None]
        return curved(jax.tree.unflatten(structure, leaves), target)

    return centred


def only_shifts(loss: Loss) -> Loss:
    """A loss that curves only along the shifts that this one ignores."""

    def squared(prediction: Any, target: Any) -> Array:
        value = jax.lax.stop_gradient(loss(prediction, target))
        return sum((jnp.square(mean) for _, mean in _shifts(loss, prediction, target)), value)

    return squared
