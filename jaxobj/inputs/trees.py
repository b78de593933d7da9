"""Part the floating-point arrays of a tree from whatever else it holds."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxobj.inputs.arrays import Data, Tree, is_array, is_floating


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rest:
    """A tree with some leaves taken out. It passes through `jit`, with what is not an array as static."""

    arrays: dict[int, Data]
    others: tuple[tuple[int, Any], ...] = jax.tree.static()
    places: tuple[int, ...] = jax.tree.static()  # of the leaves taken out
    structure: Any = jax.tree.static()

    def join(self, taken: list[Any]) -> Tree:
        leaves = self.arrays | dict(self.others) | dict(zip(self.places, taken, strict=True))
        return self.structure.unflatten([leaves[i] for i in range(len(leaves))])

    def alone(self, taken: list[Any]) -> Tree:
        """The tree of the taken leaves, with None for the others."""
        leaves = dict(zip(self.places, taken, strict=True))
        return self.structure.unflatten([leaves.get(i) for i in range(self.structure.num_leaves)])


def split(tree: Tree, take: Callable[[Any], bool]) -> tuple[list[Data], Rest]:
    leaves, structure = jax.tree.flatten(tree)
    taken: dict[int, Any] = {}
    arrays: dict[int, Any] = {}
    others: dict[int, Any] = {}
    for i, x in enumerate(leaves):
        (taken if take(x) else arrays if is_array(x) else others)[i] = x
    return list(taken.values()), Rest(arrays, tuple(others.items()), tuple(taken), structure)


def split_floats(tree: Tree) -> tuple[list[Data], Rest]:
    return split(tree, is_floating)


def for_jit(tree: Tree) -> Rest:
    """A tree that may hold strings, functions and flags, in a form that `jit` takes. `.join([])` undoes it."""
    return split(tree, lambda _: False)[1]


def trainable(params: Tree) -> Tree:
    """The parameters, with Python floats in plain containers as arrays. In a module, they are settings.

    Raises for integers and complex numbers that look meant to be trained, which would silently stay as they are.
    """

    def converted(path: tuple, x: Any) -> Any:
        if type(x) is complex or (is_array(x) and jnp.issubdtype(x.dtype, jnp.complexfloating)):
            raise TypeError(
                f"params{jax.tree_util.keystr(path)} is complex, so it cannot be trained. Hold its real and "
                "imaginary parts as two arrays, or pass it to the model as a keyword argument if it is fixed."
            )
        if type(x) is int or (is_array(x) and x.ndim and jnp.issubdtype(x.dtype, jnp.signedinteger)):
            raise TypeError(
                f"params{jax.tree_util.keystr(path)} is an integer, so it cannot be trained. Start from a float, "
                "such as 0.0, or pass it to the model as a keyword argument if it is fixed."
            )
        return jnp.asarray(x) if type(x) is float else x

    params = jax.tree.map_with_path(converted, params, is_leaf=lambda x: not isinstance(x, dict | list | tuple))
    if not split_floats(params)[0]:
        raise ValueError("params holds no floating-point array to train. Start from jnp.zeros(...).")
    return params
