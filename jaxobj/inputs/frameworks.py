"""What the types of NNX and Equinox declare about the leaves of a model."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxobj.inputs.conversion import is_instance
from jaxobj.inputs.types import PyTree


def is_nnx(*kinds: str) -> Callable[[object], bool]:
    return lambda node: is_instance(node, "flax.nnx", *kinds)


def nnx_nodes(kind: str, tree: PyTree) -> list[Any]:
    return list(filter(is_nnx(kind), jax.tree.leaves(tree, is_nnx(kind))))


_is_variable, _is_module, _is_param = is_nnx("Variable"), is_nnx("Module"), is_nnx("Param")


def _is_declared(node: object) -> bool:
    return _is_variable(node) or _is_module(node) or is_instance(node, "equinox.nn", "State", "StateIndex")


def _size(node: PyTree) -> int:
    return len(jax.tree.leaves(node))


def state_and_ties(params: PyTree) -> tuple[set[int], dict[int, int]]:
    """The places among the leaves that hold state, and for those of a shared NNX variable, where it first stands."""
    state: set[int] = set()
    ties: dict[int, int] = {}
    first: dict[int, int] = {}
    start = 0
    for outer in jax.tree.leaves(params, _is_declared):
        if not _is_declared(outer):
            start += 1
            continue
        for node in jax.tree.leaves(outer, _is_variable):
            places = range(start, start := start + _size(node))
            if _is_variable(node) and first.setdefault(id(node), places.start) != places.start:
                ties.update(zip(places, itertools.count(first[id(node)])))
            elif not _is_param(node):
                state.update(places)
    return state, ties


def tied(params: PyTree, ties: dict[int, int]) -> Any:
    """With each shared variable as one object again, which flattening a module undoes."""
    nodes, structure = jax.tree.flatten(params, _is_variable)
    starts = list(itertools.accumulate(map(_size, nodes), initial=0))[:-1]
    at = dict(zip(starts, nodes, strict=True))
    return jax.tree.unflatten(structure, [at[ties[i]] if i in ties else x for i, x in zip(starts, nodes, strict=True)])


def loose_state(params: PyTree) -> Iterator[str]:
    """The paths of state that only a model's aux can move: Linen's collection of statistics, and Equinox's `State`."""

    def is_state(node: object) -> bool:
        return is_instance(node, "equinox.nn", "State")

    for path, node in jax.tree.leaves_with_path(params, is_state):
        if is_state(node) or jax.tree_util.DictKey("batch_stats") in path:
            yield jax.tree_util.keystr(path)
