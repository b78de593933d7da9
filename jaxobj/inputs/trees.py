"""Part some leaves of a tree from the others, and put them together again."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxobj.inputs.arrays import is_array, is_floating
from jaxobj.inputs.conversion import in_native_order
from jaxobj.inputs.frameworks import loose_state, state_and_ties, tied
from jaxobj.inputs.types import Params, PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Others:
    """What `partition` leaves of a tree."""

    leaves: list[Any]  # None in the places of those taken
    places: tuple[int, ...] = jax.tree.static()
    structure: Any = jax.tree.static()
    ties: tuple[tuple[int, int], ...] = jax.tree.static(default=())  # places that repeat an earlier one

    def combine(self, taken: Sequence[object]) -> Any:
        """The whole tree, with these in place of the leaves that were taken."""
        leaves = list(self.leaves)
        for i, x in zip(self.places, taken, strict=True):
            leaves[i] = x
        for i, first in self.ties:
            leaves[i] = leaves[first]
        tree = self.structure.unflatten(leaves)
        return tied(tree, dict(self.ties)) if self.ties else tree

    def as_none(self) -> "Others":
        """With None for each of the other leaves, as optax wants."""
        return dataclasses.replace(self, leaves=[None] * len(self.leaves), ties=())


def partition(
    tree: PyTree, take: Callable[[Any], bool], is_leaf: Callable[[Any], bool] | None = None
) -> tuple[list[Any], Others]:
    """The leaves that `take` accepts, in order, and the others."""
    leaves, structure = jax.tree.flatten(tree, is_leaf)
    taken = {i: x for i, x in enumerate(leaves) if take(x)}
    others = [None if i in taken else x for i, x in enumerate(leaves)]
    return list(taken.values()), Others(others, tuple(taken), structure)


def partition_floats(tree: PyTree) -> tuple[list[jax.Array], Others]:
    return partition(tree, is_floating)


def partition_trained(params: PyTree) -> tuple[list[jax.Array], Others]:
    """The floating-point arrays that are no framework's state, with a shared one taken once."""
    (leaves, structure), (state, ties) = jax.tree.flatten(params), state_and_ties(params)
    taken: dict[int, Any] = {i: x for i, x in enumerate(leaves) if is_floating(x) and i not in state and i not in ties}
    others = [None if i in taken or i in ties else x for i, x in enumerate(leaves)]
    return list(taken.values()), Others(others, tuple(taken), structure, tuple(ties.items()))


def trainable(params: Params) -> Params:
    """The parameters, with Python floats in plain containers as arrays. In a module, they are settings.

    Raises for integers and complex numbers that look meant to be trained, which would silently stay as they are.
    """

    def converted(path: tuple, x: Any) -> Any:
        name = f"params{jax.tree_util.keystr(path)}"
        if type(x) is complex or (is_array(x) and jnp.issubdtype(x.dtype, jnp.complexfloating)):
            raise TypeError(
                f"{name} is complex, so it cannot be trained. Hold its real and imaginary parts as two arrays, or "
                "pass it to the model as a keyword argument if it is fixed."
            )
        if type(x) is int or (is_array(x) and x.ndim and jnp.issubdtype(x.dtype, jnp.signedinteger)):
            raise TypeError(
                f"{name} is an integer, so it cannot be trained. Start from a float, such as 0.0, or pass it to "
                "the model as a keyword argument if it is fixed."
            )
        return jnp.asarray(x) if type(x) is float else x

    for path in loose_state(params):
        raise ValueError(
            f"params{path} is the model's state, which would be trained as a weight. Take it out of params, and pass "
            "it to jo.fit as model_state=, or to the model as a keyword argument if it is fixed."
        )
    params = jax.tree.map_with_path(converted, params, is_leaf=lambda x: not isinstance(x, dict | list | tuple))
    if not partition_trained(params)[0]:
        raise ValueError(
            "params holds no floating-point array to train. Start from jnp.zeros(...), or in NNX, from nnx.Param."
        )
    return in_native_order(params)


def copied(tree: Params) -> Params:
    """The same leaves in new containers, which a model may change, as it does in drawing from an NNX stream."""
    return jax.tree.map(lambda x: x, tree)
