"""A batch: converting one, counting its rows, and taking some of them. Every function that is given one comes here."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import is_array, is_concrete, is_floating
from jaxobj.inputs.conversion import (
    any_array,
    as_array,
    as_arrays,
    is_list_of_numbers,
    is_plain,
    is_sparse,
    require_same_order,
)
from jaxobj.inputs.resolution import require_resolved
from jaxobj.inputs.sparse import SparseRows, as_bcoo
from jaxobj.inputs.trees import Others, partition
from jaxobj.inputs.types import ArrayLike, PyTree
from jaxobj.reduction.linear_head import heads_in
from jaxobj.sharding import take_rows
from jaxobj.tracing.compiling import on_device


class Batch(NamedTuple):
    """Inputs and targets, with a mask and weights. Without those two, a plain pair will do.

    Attributes:
        inputs: what the model is called on: any pytree, usually with the rows on each array's first axis.
        targets: what the loss compares the prediction with. For several losses, a dict by name.
        mask, weight: as in `reduce_loss`. For several losses, each is one array for all, or a dict by name.

    >>> batch = jo.Batch(np.ones(2), np.array([3.0, np.nan]), mask=[True, False])
    >>> float(jo.objective(lambda w, x: w * x, jo.squared_error)(1.0, batch))
    4.0
    """

    inputs: Any
    targets: Any
    mask: ArrayLike | Mapping[str, ArrayLike | None] | None = None
    weight: ArrayLike | Mapping[str, ArrayLike | None] | None = None


def as_batch(given: object, beside: PyTree = None, *, is_sample: bool = True) -> Batch:
    """A pair or a `Batch`, as a `Batch` of arrays.

    Tables `beside` it, such as the model's keywords, must be in its order. A stream's later batches are not taken as
    a sample of how its columns vary.
    """
    batch = named(given)
    # Most batches need nothing, and a loop over small ones spends much of its time here.
    if all(_is_ready(x, is_sample) for x in batch[:2]) and all(_is_ready(x, is_sample, dict) for x in batch[2:]):
        return batch
    require_same_order(batch, beside)
    batch = Batch(
        with_arrays("inputs", batch.inputs),
        as_arrays("targets", batch.targets),
        *map(_as_weights, ("mask", "weight"), batch[2:]),
    )
    by_row = [x for x in jax.tree.leaves(batch[2:]) if is_array(x) and x.ndim]
    if by_row and len(by_row[0]) > 1:
        _refuse_hidden_rows(batch[:1], len(by_row[0]), _holds_non_finite)
    if is_sample:
        require_resolved("inputs", batch.inputs, _live(batch[2:]))
        if isinstance(batch.targets, dict):
            for name, target in batch.targets.items():
                own = [x.get(name) if isinstance(x, dict) else x for x in batch[2:]]
                require_resolved(f"targets[{name!r}]", target, _live(own))
        else:
            require_resolved("targets", batch.targets, _live(batch[2:]))
    return batch


def _is_ready(x: Any, is_sample: bool, *containers: type) -> bool:
    if type(x) in (containers or (dict, tuple)):
        return all(_is_ready(item, is_sample, *containers) for item in (x.values() if type(x) is dict else x))
    return x is None or ((not is_sample or type(x) is not np.ndarray) and is_plain(x))


def _as_weights(name: str, x: object) -> Any:
    if isinstance(x, Mapping):
        return {key: item if item is None else as_array(f"{name}[{key!r}]", item) for key, item in x.items()}
    return x if x is None else as_array(name, x)


def _live(weights: Iterable[object]) -> list[np.ndarray]:
    return [np.asarray(x) != 0 for x in weights if is_array(x) and x.ndim and is_concrete(x)]


def as_given(name: str, tree: PyTree, *, is_sample: bool = True) -> Any:
    """What is not ours to interpret, a plain function's batch or a model's keywords, with only its arrays converted."""
    tree = with_arrays(name, tree, lists=False)
    if is_sample:
        require_resolved(name, tree)
    return tree


def named(batch: object) -> Batch:
    if isinstance(batch, Batch):
        return batch
    if not isinstance(batch, tuple | list):
        raise TypeError(
            f"A batch is a pair (inputs, targets) or a jo.Batch, but got a {type(batch).__name__}. To take it as it "
            "is, give jo.objective an unpack= that turns it into one."
        )
    if any(isinstance(item, Batch) for item in batch):
        raise TypeError("This takes one batch, but got several. Concatenate them, or use jo.fit or jo.evaluate.")
    if len(batch) != 2:
        raise ValueError(
            f"A batch is a pair (inputs, targets), but this has {len(batch)} items. A third could be a mask or "
            "weights, so name it: jo.Batch(inputs, targets, mask=..., weight=...), or do so in jo.objective's "
            "unpack=."
        )
    return Batch(*batch)


def with_arrays(name: str, tree: PyTree, *, lists: bool = True) -> Any:
    """The tree with its tables, tensors, sparse matrices and `lists` of numbers as arrays, and the rest as it is."""

    def is_whole(node: object) -> bool:
        return is_sparse(node) or (lists and is_list_of_numbers(node) and not (isinstance(node, list) and not node))

    def converted(path: tuple, x: object) -> object:
        if isinstance(x, Array | str | np.generic | jax.Ref) or not (is_whole(x) or hasattr(type(x), "__array__")):
            return x
        return (as_bcoo if is_sparse(x) else any_array)(name + jax.tree_util.keystr(path), x)

    leaves, structure = jax.tree.flatten_with_path(tree, is_whole)
    arrays = [converted(*leaf) for leaf in leaves]
    # Not a copy unless it must be, since a model may change an NNX object in place.
    return (
        tree
        if all(x is given for x, (_, given) in zip(arrays, leaves, strict=True))
        else jax.tree.unflatten(structure, arrays)
    )


def _has_rows(x: object) -> bool:
    return x.ndim > 0 if is_array(x) else is_sparse(x)


def row_count(batch: Batch) -> int | None:
    """That of the targets, or else of the inputs, and None if neither has rows."""
    arrays = filter(_has_rows, jax.tree.leaves((batch.targets, batch.inputs), is_sparse))
    return next((x.shape[0] for x in arrays), None)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows:
    """The arrays of a converted batch, which all have its rows on their first axis, and whatever else it holds."""

    arrays: list[Any]
    others: Others
    count: int = jax.tree.static()

    @classmethod
    def of(cls, batch: PyTree, size: int) -> "Rows":
        """Raises unless all that has rows would move when `size` of them are taken."""
        data = batch[:2] if isinstance(batch, Batch) else batch
        count = next((x.shape[0] for x in jax.tree.leaves(data, is_sparse) if _has_rows(x)), 0)
        if isinstance(batch, Batch):  # One mask or weight may serve all rows.
            weights = jax.tree.map(lambda x: x.repeat(count, 0) if np.shape(x)[:1] == (1,) else x, batch[2:])
            batch = Batch(*batch[:2], *weights)
        layers = {id(x) for head in heads_in(batch) for x in head[1:]}
        arrays, others = partition(batch, lambda x: _has_rows(x) and id(x) not in layers, is_sparse)
        if len({x.shape[0] for x in arrays}) != 1:
            raise ValueError(
                f"To be cut into rows, a batch's arrays need one length on their first axis, but their shapes are "
                f"{[x.shape for x in arrays]}. Pass what all rows share as a keyword argument of the model, and "
                "stack a list of rows with np.stack."
            )
        if count > size:
            _refuse_hidden_rows(data, count)
        return cls(arrays, others, count)

    def whole(self) -> Any:
        return self.others.combine(self.arrays)

    def ready_for(self, size: int) -> "Rows":
        """On the device, in a form from which `take` can draw up to `size` rows."""
        arrays = [SparseRows.of(x, size) if is_sparse(x) and size < self.count else x for x in self.arrays]
        return dataclasses.replace(self, arrays=on_device(arrays))

    def take(self, index: Array) -> Any:
        """The batch of these rows. All of them stay in their order, in step with what the model holds for each."""
        if len(index) == self.count:
            return self.whole()
        taken = [x.take(index) if isinstance(x, SparseRows) else take_rows(x, index) for x in self.arrays]
        return self.others.combine(taken)


def _holds_non_finite(node: PyTree) -> bool:
    floats = [x for x in jax.tree.leaves(node) if isinstance(x, float) or is_floating(x)]
    return is_concrete(floats) and not all(np.isfinite(x).all() for x in floats)


def _refuse_hidden_rows(data: PyTree, count: int, matters: Callable[[PyTree], bool] = lambda _: True) -> None:
    """Raise for a container with an item for each row, which would not be cut or masked by its items."""

    def hides_rows(node: object) -> bool:
        if node is data or isinstance(node, str) or _has_rows(node) or is_array(node) or not isinstance(node, Sized):
            return False
        if any(map(_has_rows, jax.tree.leaves(node, is_sparse))):
            return isinstance(node, list) and len(node) == count
        return len(node) == count or (isinstance(node, Mapping) and jax.tree_util.all_leaves([node]))

    for node in filter(matters, filter(hides_rows, jax.tree.leaves(data, hides_rows))):
        raise TypeError(
            f"The batch holds a {type(node).__name__} that could have an item for each of its {count} rows, and "
            "cannot be cut or masked. Pass rows as one array, such as np.stack(rows), and several arrays as a "
            "tuple or a dict."
        )
