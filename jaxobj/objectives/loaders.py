"""Data as loaders give it: unpacking a batch, and telling one batch from several."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any

import jax
import numpy as np

from jaxobj.inputs.conversion import is_sparse
from jaxobj.objectives.batch import Batch, as_batch, named

Unpack = Callable[[Any], object]


def unpacked(unpack: Unpack | None, given: object) -> object:
    """`unpack(given)` as a `Batch`, which is never unpacked again."""
    if unpack is None or isinstance(given, Batch):
        return given
    try:
        batch = named(unpack(given))
    except Exception as error:
        error.add_note(
            f"jaxobj called unpack on a {type(given).__name__}, and it must return (inputs, targets) or a jo.Batch. "
            "To fit and evaluate, a dict, a tuple or a table is one batch, and a list of them is several."
        )
        raise
    return Batch(*map(_with_dicts, batch))


def _with_dicts(x: object) -> Any:
    """A mapping that JAX cannot look into, such as a tokenizer's output, as a dict."""
    if type(x) is tuple:
        return tuple(map(_with_dicts, x))
    if type(x) is dict or (isinstance(x, Mapping) and jax.tree_util.all_leaves([x])):
        return {key: _with_dicts(item) for key, item in x.items()}
    return x


def length_of(batches: Iterable) -> int | None:
    """How many batches there are, if the iterable says. A `DataLoader` has a `__len__` even where that raises."""
    length = operator.length_hint(batches, -1) if isinstance(batches, Sized) else -1
    return None if length < 0 else length


def _is_table(x: object) -> bool:
    return is_sparse(x) or hasattr(type(x), "__array__")


def is_one_batch(data: object, unpack: Unpack | None) -> bool:
    """Whether `data` is a batch, as against an iterable of batches."""
    if isinstance(data, Batch | Mapping) or _is_table(data):
        return True
    if not isinstance(data, tuple | list) or not data:
        return unpack is not None and not isinstance(data, Iterable) and not hasattr(data, "__getitem__")
    if all(isinstance(item, Batch) for item in data):
        return False
    if unpack is not None:
        return isinstance(data, tuple) or not _are_batches(data, unpack)
    if not all(isinstance(item, Batch) or _is_pair_of_data(item) for item in data):
        return not (isinstance(data, list) and all(isinstance(item, Mapping) for item in data))
    if isinstance(data, tuple) and len(data) == 2 and not any(isinstance(item, Batch) for item in data):
        raise ValueError(
            "A pair of pairs could be one batch or two. Pass jo.Batch(inputs, targets) for one, or a list for two."
        )
    return False


def _is_pair_of_data(item: object) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and not any(map(np.isscalar, item))


def _are_batches(items: list[Any], unpack: Unpack) -> bool:
    """Whether a list holds batches, or the columns of one, as PyTorch's `DataLoader` gives them."""
    if not any(map(_is_table, items)):
        return True
    if len({(type(x), len(x.shape), str(getattr(x, "dtype", ""))) if _is_table(x) else None for x in items}) > 1:
        return False
    rows = [np.shape(x)[:1] for x in jax.tree.leaves(as_batch(unpacked(unpack, items[0])).inputs, is_sparse)]
    if tuple(items[0].shape[:1]) not in rows:
        raise ValueError(
            "A list of like arrays is taken as several batches, but unpack does not keep the rows of the first. If "
            "they are the columns of one batch, pass them as a tuple."
        )
    return True
