"""What a model changes as it runs: the state that it returns, and that in an NNX module."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.inputs.arrays import is_array
from jaxobj.inputs.frameworks import nnx_nodes, state_and_ties
from jaxobj.inputs.types import PyTree
from jaxobj.objectives.keys import moved_on


def own_state(params: PyTree) -> dict[int, Array]:
    """The arrays of state in a module, by their places among its leaves."""
    leaves = jax.tree.leaves(params)
    return {i: leaves[i] for i in state_and_ties(params)[0] if is_array(leaves[i])}


class Watch:
    """Reads a module's state after a call, which may have added variables to it, as `sow` does."""

    def __init__(self, params: PyTree, places: list[int]) -> None:
        leaves = jax.tree.leaves_with_path(params)
        keys = {id(x) for x in jax.tree.leaves(nnx_nodes("RngKey", params))}
        self._params, self._before = params, {i: leaves[i] for i in places}
        self._keys = [i for i, (_, x) in self._before.items() if id(x) in keys]

    def state(self) -> dict[int, Array]:
        now = dict(jax.tree.leaves_with_path(self._params))
        after = {i: now.get(path, x) for i, (path, x) in self._before.items()}
        # A model that draws from a copy of a stream leaves it as it was, and would draw the same again.
        used = {path[:-2] for i, (path, x) in self._before.items() if after[i] is not x}
        return after | {i: moved_on(after[i]) for i in self._keys if self._before[i][0][:-2] not in used}


def next_state(state: PyTree, aux: Any) -> Any:
    """The model's aux, checked as the state for its next call."""
    before, after = ((jax.tree.structure(x), list(map(jnp.shape, jax.tree.leaves(x)))) for x in (state, aux))
    if before != after:
        raise ValueError(
            "With model_state, the model's aux is the next state, and must have its structure and shapes. The state "
            f"is {jax.tree.map(jnp.shape, state)}, but the aux is {jax.tree.map(jnp.shape, aux)}."
        )
    return aux
