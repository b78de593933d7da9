"""The live rows of a batch, a chunk at a time, so that the whole is never copied or moved to the device."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import is_key
from jaxobj.inputs.conversion import is_sparse
from jaxobj.inputs.sparse import bcoo, by_row
from jaxobj.objectives.batch import Batch, Rows
from jaxobj.objectives.parts import Parts
from jaxobj.reduction.weighting import live_indices
from jaxobj.sharding import take_rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Padded:
    """Rows of a sparse matrix with the same number of entries each, so that `vmap` can take them one at a time."""

    data: Any
    columns: Any  # out of range for a spare entry, which BCOO ignores
    shape: tuple[int, ...] = jax.tree.static()  # of one row

    def matrix(self) -> Any:
        count, width = self.data.shape[:2]
        rows = jnp.repeat(jnp.arange(count, dtype=self.columns.dtype), width)
        indices = jnp.column_stack([rows, self.columns.reshape(count * width, self.columns.shape[2])])
        return bcoo(self.data.reshape(count * width, *self.data.shape[2:]), indices, (count, *self.shape))


class _SparseSource:
    def __init__(self, x: Any) -> None:
        self.data, self.indices, self.shape = np.asarray(x.data), np.asarray(x.indices), x.shape
        self.order, self.starts = by_row(self.indices, x.shape[0])
        self.width = int(np.diff(self.starts).max())

    def take(self, index: np.ndarray) -> _Padded:
        slots = self.starts[index, None] + np.arange(self.width)
        is_spare = slots >= self.starts[index + 1, None]
        entries = self.order[np.where(is_spare, 0, slots)]
        data, columns = self.data[entries], self.indices[entries, 1:].astype(np.int32)
        data[is_spare], columns[is_spare] = 0, self.shape[1 : self.indices.shape[1]]
        return _Padded(data, columns, self.shape[1:])


def _source(x: Any) -> Any:
    if is_sparse(x):
        return _SparseSource(x)
    is_on_host = isinstance(x, Array) and [device.platform for device in x.devices()] == ["cpu"] and not is_key(x)
    return np.asarray(x) if is_on_host else x


def _taken(x: Any, index: np.ndarray, is_run: bool) -> Any:
    if isinstance(x, _SparseSource):
        return x.take(index)
    if isinstance(x, np.ndarray):
        rows = x[index[0] : index[-1] + 1] if is_run else x[index]
        return rows.astype(jax.dtypes.canonicalize_dtype(x.dtype), copy=False)
    rows = take_rows(x, index)
    return np.asarray(rows) if len(x.devices()) > 1 else rows


def as_batch_of(others: Any, chunk: list[Any]) -> Batch:
    """The batch that a chunk stands for, given its stream's `others`."""
    return others.combine([x.matrix() if isinstance(x, _Padded) else x for x in chunk])


class Stream:
    def __init__(self, batch: Batch, parts: Parts) -> None:
        self.weights = [None if x is None else np.asarray(x) for x in parts.weights(batch)]
        rows = Rows.of(Batch(batch.inputs, batch.targets, None, parts.named(self.weights)), 1)
        self.count, self.others, self.sources = rows.count, rows.others, list(map(_source, rows.arrays))
        self.live = live_indices(self.weights, self.count)
        if not self.live.size:
            raise ValueError("There is no live row: the batch is empty or wholly masked.")

    @property
    def row_size(self) -> int:
        """How many numbers a row holds."""
        return sum(x.size for x in jax.tree.leaves(self.take(self.live[:1])))

    def weight_totals(self, shapes: list[tuple[int, ...]]) -> np.ndarray:
        """Σ w for each loss, whose entries in one row have these shapes."""

        def total(weights: np.ndarray | None, shape: tuple[int, ...]) -> float:
            return self.count * math.prod(shape) * (1.0 if weights is None else float(weights.mean(dtype=np.float64)))

        return np.array(list(map(total, self.weights, shapes)))

    def take(self, index: np.ndarray) -> list[Any]:
        is_run = bool((np.diff(index) == 1).all())
        return [_taken(x, index, is_run) for x in self.sources]

    def chunks(self, size: int, order: np.ndarray | None = None) -> Iterator[tuple[slice, list[Any], np.ndarray]]:
        """`size` live rows at a time, each with its span of `order` and which of its rows are new.

        The last overlaps the one before, so that all have one shape and hold only real rows.
        """
        order = self.live if order is None else order
        for first in range(0, len(order), size):
            start = min(first, len(order) - size)
            span = slice(start, start + size)
            yield span, jax.device_put(self.take(order[span])), np.arange(start, start + size) >= first
