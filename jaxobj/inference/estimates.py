"""The selected parameters as one vector, with a name for each entry."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxobj.inputs.arrays import is_floating, working_dtype
from jaxobj.inputs.trees import Others, partition_trained
from jaxobj.inputs.types import AnyArray, PyTree
from jaxobj.numerics.vectors import parted_on_host
from jaxobj.penalties.leaves import leaves_of
from jaxobj.penalties.selection import entry_names


@dataclasses.dataclass(frozen=True)
class Estimates:
    params: PyTree
    places: tuple[int, ...]  # of the selected arrays among the leaves

    @functools.cached_property
    def arrays(self) -> list[AnyArray]:
        leaves = jax.tree.leaves(self.params)
        return [leaves[i] for i in self.places]

    @functools.cached_property
    def like(self) -> tuple[jax.ShapeDtypeStruct, ...]:
        return tuple(jax.ShapeDtypeStruct(x.shape, working_dtype(x)) for x in self.arrays)

    @property
    def dtype(self) -> np.dtype:
        return working_dtype(*self.arrays)

    @functools.cached_property
    def vector(self) -> np.ndarray:
        return self.joined(self.arrays)

    @functools.cached_property
    def others(self) -> Others:
        """What is held fixed. Its trained arrays are in the working precision, as the solver has them."""
        floats, others = partition_trained(self.params)
        leaves = list(others.leaves)
        for i, x in zip(others.places, floats, strict=True):
            leaves[i] = None if i in self.places else jnp.asarray(x, working_dtype(x))
        return dataclasses.replace(others, leaves=leaves, places=self.places)

    def joined(self, values: Sequence[Any]) -> np.ndarray:
        """A float64 vector from a value for each selected array, which may be one for all of its entries."""
        pairs = zip(values, self.arrays, strict=True)
        return np.concatenate([np.broadcast_to(np.asarray(x, np.float64), like.shape).ravel() for x, like in pairs])

    def as_tree(self, vector: np.ndarray) -> Any:
        """A tree like the parameters, with zeros for the floats that are held fixed."""
        arrays = list(map(jnp.asarray, parted_on_host(vector, self.like)))
        leaves = [jnp.zeros_like(x) if is_floating(x) else x for x in self.others.leaves]
        return dataclasses.replace(self.others, leaves=leaves).combine(arrays)

    @functools.cached_property
    def names(self) -> list[str]:
        leaves = list(leaves_of(self.params))
        return [name for i in self.places for name in entry_names(leaves[i])]
