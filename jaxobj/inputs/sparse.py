"""Sparse inputs, which reach a model as a BCOO and are never made dense."""

import dataclasses
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.conversion import any_array, is_instance
from jaxobj.inputs.resolution import require_resolved

if TYPE_CHECKING:
    from jax.experimental.sparse import BCOO


def bcoo(data: Array, indices: Array, shape: tuple[int, ...]) -> "BCOO":
    from jax.experimental.sparse import BCOO  # Imported here to keep `import jaxobj` quick.

    return BCOO((data, indices), shape=shape)


def as_bcoo(name: str, x: Any) -> "BCOO":
    """A sparse matrix as a list of entries, each with its row and column."""
    if is_instance(x, "scipy.sparse", "sparray", "spmatrix"):
        x = x.tocoo()
        full = np.flatnonzero(np.bincount(x.coords[-1]) == x.shape[0])  # Any other column holds a 0.
        if x.ndim == 2 and full.size:
            require_resolved(f"the full columns of {name}", x.tocsc()[:, full].toarray())
        # Up to an eighth more entries, out of range and so ignored, let a stream's batches share a few programs.
        spare = -x.nnz % max(16, 2 ** (int(x.nnz).bit_length() - 4)) if x.nnz else 1
        indices = np.vstack([np.column_stack(x.coords), np.tile(x.shape, (spare, 1))])
        return bcoo(jnp.asarray(np.pad(any_array(name, x.data), (0, spare))), jnp.asarray(indices), x.shape)
    if is_instance(x, "jax.experimental.sparse", "BCSR"):
        x = x.to_bcoo()
    if not is_instance(x, "jax.experimental.sparse", "BCOO"):
        raise TypeError(f"{name} is a sparse {type(x).__name__}. Pass a BCOO or a SciPy matrix.")
    return x.update_layout(n_batch=0) if x.n_batch else x


def with_data(x: "BCOO", data: Array) -> "BCOO":
    return bcoo(data, x.indices, x.shape)


def by_row(indices: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The order that sorts the entries by row, and where in it each of `count` rows starts and the last ends."""
    order = np.argsort(indices[:, 0], kind="stable")
    return order, np.searchsorted(indices[order, 0], np.arange(count + 1))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseRows:
    """A matrix's entries in the order of their rows, so that taking some rows reads only those."""

    data: Array
    columns: Array
    starts: Array
    shape: tuple[int, ...] = jax.tree.static()
    capacity: int = jax.tree.static()  # the most entries that the rows taken at once can have

    @classmethod
    def of(cls, x: "BCOO", taken: int) -> "SparseRows":
        indices = np.asarray(x.indices)
        order, starts = by_row(indices, x.shape[0])
        capacity = int(np.sort(np.diff(starts))[-taken:].sum())
        return cls(x.data[order], jnp.asarray(indices[order, 1:], jnp.int32), jnp.asarray(starts), x.shape, capacity)

    def take(self, index: Array) -> "BCOO":
        lengths = self.starts[index + 1] - self.starts[index]
        ends, slots = jnp.cumsum(lengths), jnp.arange(self.capacity, dtype=lengths.dtype)
        rows = jnp.searchsorted(ends, slots, "right")  # A spare slot gets a row out of range, which BCOO ignores.
        source = jnp.where(rows < len(index), (self.starts[index + 1] - ends)[rows] + slots, len(self.data))
        data = self.data.at[source].get(mode="fill", fill_value=0)
        return bcoo(data, jnp.column_stack([rows, self.columns[source]]), (len(index), *self.shape[1:]))
