"""A batch, and the ways to convert, cut and pad one."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxobj.inputs.arrays import Data, Tree, as_array, as_arrays, is_array, leading
from jaxobj.inputs.trees import Rest, split


class Batch(NamedTuple):
    """Inputs (any pytree) and targets, with a mask and weights that line up with the loss's leading axes."""

    inputs: Tree
    targets: Tree
    mask: Data | None = None
    weight: Data | None = None


def as_batch(batch: Any) -> Batch:
    if isinstance(batch, Batch):
        return batch
    if isinstance(batch, tuple | list) and any(isinstance(item, Batch) for item in batch):
        raise TypeError("This takes one batch, but got several. Concatenate them, or use jo.fit or jo.evaluate.")
    if isinstance(batch, tuple | list) and len(batch) == 2:
        return Batch(*batch)
    if isinstance(batch, tuple | list):
        raise ValueError(
            f"A batch is a pair (inputs, targets), but this has {len(batch)} items. A third could be a mask or "
            "weights, so name it: jo.Batch(inputs, targets, mask=..., weight=...)."
        )
    raise TypeError(f"A batch is a pair (inputs, targets) or a jo.Batch, but got a {type(batch).__name__}.")


def is_one_batch(data: Any) -> bool:
    """Whether `data` is a batch, as against an iterable of batches."""
    if isinstance(data, Batch | dict) or is_array(data):
        return True
    if not isinstance(data, tuple | list) or not data:
        return False
    if not all(isinstance(item, Batch) or _is_pair_of_data(item) for item in data):
        return not (isinstance(data, list) and all(isinstance(item, dict) for item in data))
    if isinstance(data, tuple) and len(data) == 2 and not any(isinstance(item, Batch) for item in data):
        raise ValueError(
            "A pair of pairs could be one batch or two. Pass jo.Batch(inputs, targets) for one, or a list for two."
        )
    return False


def _is_pair_of_data(item: Any) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and not any(map(np.isscalar, item))


def with_arrays(batch: Batch) -> Batch:
    """The batch with its lists and tables as arrays that `jit` takes unharmed, and a mask or weight for each row."""
    if _is_plain(batch):
        return batch

    def converted(x: Any) -> Any:
        return as_array("inputs", x) if hasattr(x, "__array__") and not isinstance(x, jax.Array) else x

    def per_row(x: Data) -> Data:
        x = as_array("mask or weight", x)
        lengths = [len(y) for y in jax.tree.leaves((targets, inputs)) if np.ndim(y)] if np.shape(x)[:1] == (1,) else []
        return x.repeat(lengths[0], 0) if lengths else x

    inputs, targets = jax.tree.map(converted, batch.inputs), as_arrays("targets", batch.targets)
    return Batch(inputs, targets, *(x if x is None else per_row(x) for x in batch[2:]))


def _is_plain(batch: Batch) -> bool:
    """A quick test that `with_arrays` has nothing to do, for loops over many small batches."""
    for x in jax.tree.leaves(batch):
        if type(x) is np.ndarray:
            if x.dtype.char not in "f?idBe" and as_array("A batch's array", x) is not x:
                return False
        elif not isinstance(x, jax.Array):
            return False
    return all(x is None or (is_array(x) and x.shape[:1] != (1,)) for x in batch[2:])


def split_rows(tree: Tree) -> tuple[list[Data], Rest]:
    """The arrays in `tree`, which must have the same rows, and the rest of it."""
    rows, rest = split(tree, lambda x: is_array(x) and x.ndim > 0)
    if len({x.shape[0] for x in rows}) != 1:
        raise ValueError(
            f"To be cut into rows, a batch's arrays need one length on their first axis, but their shapes are "
            f"{[x.shape for x in rows]}. Pass what all rows share as a keyword argument of the model."
        )
    return rows, rest


def with_dead_rows(batch: Batch, live: Data) -> Batch:
    """The batch with its rows masked, as well, where `live` is False."""
    if batch.mask is None:
        return batch._replace(mask=live)
    mask = jnp.asarray(batch.mask)
    return batch._replace(mask=jnp.where(leading(live, mask.ndim), mask, jnp.zeros_like(mask)))
