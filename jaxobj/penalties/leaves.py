"""The leaves of a parameter tree, each with its path and its surroundings."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax

from jaxobj.inputs.types import PyTree


class Leaf(NamedTuple):
    value: Any
    path: tuple[str, ...]
    containers: tuple[type, ...]  # from the root down, one for each part of the path
    siblings: dict[str, Any]  # the leaves in the same container, by name


@functools.cache
def _is_box(container: type) -> bool:
    """Whether this is an NNX `Variable` or a Linen `Partitioned`, which wrap one array under the name "value"."""
    bases = container.__mro__
    return any(b.__name__ in ("Variable", "AxisMetadata") and b.__module__.startswith("flax") for b in bases)


def _children(node: PyTree) -> list[tuple[tuple, Any]]:
    return jax.tree.flatten_with_path(node, is_leaf=lambda keys, _: len(keys) > 0, is_leaf_takes_path=True)[0]


def leaves_of(params: PyTree) -> Iterator[Leaf]:
    """In the order of `jax.tree.leaves`."""
    return _walk(Leaf(params, (), (), {}))


def _walk(node: Leaf) -> Iterator[Leaf]:
    children = _children(node.value)
    if children and not children[0][0]:
        yield node
        return
    named = [(jax.tree_util.keystr(keys, simple=True), child) for keys, child in children]
    container: type = type(node.value)
    siblings = node.siblings if _is_box(container) else dict(named)
    for name, child in named:
        yield from _walk(Leaf(child, (*node.path, name), (*node.containers, container), siblings))


def unboxed(leaf: Leaf) -> Leaf:
    """The leaf as if it stood in place of the Flax box that holds it."""
    if leaf.containers and _is_box(leaf.containers[-1]):
        return leaf._replace(path=leaf.path[:-1], containers=leaf.containers[:-1])
    return leaf


def is_state(leaf: Leaf) -> bool:
    """Whether a framework marks this leaf as state that is not trained."""
    for container in leaf.containers:
        if _is_box(container) and not any(base.__name__ in ("Param", "AxisMetadata") for base in container.__mro__):
            return True
        if container.__module__.startswith("equinox") and container.__name__ in ("State", "StateIndex"):
            return True
    return "batch_stats" in leaf.path
