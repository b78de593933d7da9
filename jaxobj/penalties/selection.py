"""Resolve a `select=` argument against a parameter tree."""

import fnmatch
import glob
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
import optax

from jaxobj.inputs.arrays import is_concrete
from jaxobj.inputs.trees import partition_trained
from jaxobj.inputs.types import PyTree
from jaxobj.penalties.leaves import Leaf, leaves_of, unboxed

Select: TypeAlias = str | Sequence[str] | Callable[[Any], PyTree] | PyTree
"""A glob, a list of globs, a boolean tree, or a function that returns such a tree."""


def path_of(leaf: Leaf) -> str:
    return "/".join(leaf.path)


def entry_names(leaf: Leaf) -> list[str]:
    """A name for each entry of a leaf, such as "head/kernel[0, 1]"."""
    name = path_of(unboxed(leaf)) or "params"
    return [f"{name}{list(index) if index else ''}" for index in np.ndindex(np.shape(leaf.value))]


def _is_flag(x: Any) -> bool:
    return is_concrete(x) and np.ndim(x) == 0 and np.asarray(x).dtype == bool


def _globs(select: Select) -> list[str]:
    items: list[Any] = list(select) if isinstance(select, list | tuple) else [select]
    return items if all(isinstance(item, str) for item in items) else []


def _matches(leaf: Leaf, pattern: str) -> bool:
    return any(fnmatch.fnmatchcase(path_of(form), pattern) for form in (leaf, unboxed(leaf)))


def globs_for(leaves: list[Leaf], flags: list[bool]) -> list[str]:
    """A short `select=` that takes just the flagged leaves."""
    paths = [unboxed(leaf).path for leaf in leaves]
    unwanted = {path[-1:] for path, flag in zip(paths, flags, strict=True) if not flag}
    globs = [
        f"*/{glob.escape(path[-1])}" if len(path) > 1 and path[-1:] not in unwanted else glob.escape("/".join(path))
        for path, flag in zip(paths, flags, strict=True)
        if flag
    ]
    return list(dict.fromkeys(globs))


def selected(select: Select, params: PyTree) -> list[bool]:
    """For each leaf of `params`, whether it is a trained array that `select` takes."""
    if globs := _globs(select):
        leaves = list(leaves_of(params))
        matches = [[_matches(leaf, pattern) for leaf in leaves] for pattern in globs]
        for pattern, found in zip(globs, matches, strict=True):
            _trained_among(found, pattern, params)
        flags = list(map(any, zip(*matches, strict=True)))
    else:
        # A boolean tree that is an Equinox module is callable too.
        is_tree = any(map(_is_flag, jax.tree.leaves(select)))
        flags = _spread(select(params) if callable(select) and not is_tree else select, params)
    return _trained_among(flags, select, params)


def _trained_among(flags: list[bool], select: Select, params: PyTree) -> list[bool]:
    others = partition_trained(params)[1]
    trained, first = set(others.places), dict(others.ties)
    taken = trained.intersection(first.get(i, i) for i, flag in enumerate(flags) if flag)
    if not taken and not _is_part(params):
        paths = [path_of(leaf) or "(the array)" for i, leaf in enumerate(leaves_of(params)) if i in trained]
        raise ValueError(
            f"select={name_of(select)} takes none of the parameters, so the penalty would be 0. The "
            f'floating-point arrays are {paths}. Pass a glob that matches some, or select="*" for all.'
        )
    return [i in taken for i in range(len(flags))]


def _is_part(params: PyTree) -> bool:
    """Whether this is one part of an `optax.partition`, so that what is selected may be in another."""
    nodes = jax.tree.leaves(params, lambda x: isinstance(x, optax.MaskedNode))
    return any(isinstance(x, optax.MaskedNode) for x in nodes)


def _spread(flags: PyTree, params: PyTree) -> list[bool]:
    """A flag for each leaf, from a boolean tree that may stop at whole subtrees."""
    if not all(map(_is_flag, jax.tree.leaves(flags))):
        raise TypeError(
            "select must be a glob, a list of globs, a tree of Python booleans with one for each leaf or subtree, or "
            "a function that returns such a tree. It chooses whole arrays, so split an array to penalise part of it."
        )
    try:
        return jax.tree.leaves(jax.tree.broadcast(flags, params))
    except ValueError as error:
        raise ValueError(f"The tree given by select must have the structure of the parameters. {error}") from None


def name_of(select: Select) -> str:
    return repr(select) if _globs(select) else getattr(select, "__name__", "<tree>")
