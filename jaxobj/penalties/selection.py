"""Resolve a `select=` argument against a parameter tree."""

import fnmatch
from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy as np

from jaxobj.inputs.arrays import Tree, is_concrete, is_floating
from jaxobj.penalties.leaves import Leaf, leaves_of, unboxed

Select: TypeAlias = str | Callable[[Tree], Tree] | Tree


def path_of(leaf: Leaf) -> str:
    return "/".join(leaf.path)


def _is_flag(x: Tree) -> bool:
    return is_concrete(x) and np.ndim(x) == 0 and np.asarray(x).dtype == bool


def selected(select: Select, params: Tree) -> list[bool]:
    """For each leaf of `params`, whether it is a floating-point array that `select` takes."""
    if isinstance(select, str):
        flags = [
            any(fnmatch.fnmatchcase(path_of(form), select) for form in (leaf, unboxed(leaf)))
            for leaf in leaves_of(params)
        ]
    else:
        # A boolean tree that is an Equinox module is callable too.
        is_function = callable(select) and not any(map(_is_flag, jax.tree.leaves(select)))
        flags = _spread(select(params) if is_function else select, params)
    chosen = [flag and is_floating(x) for flag, x in zip(flags, jax.tree.leaves(params), strict=True)]
    if not any(chosen):
        paths = [path_of(leaf) or "(the array)" for leaf in leaves_of(params) if is_floating(leaf.value)]
        raise ValueError(
            f"select={name_of(select)} takes none of the parameters, so the penalty would be 0. The "
            f'floating-point arrays are {paths}. Pass a glob that matches some, or select="*" for all.'
        )
    return chosen


def _spread(flags: Tree, params: Tree) -> list[bool]:
    """A flag for each leaf, from a boolean tree that may stop at whole subtrees."""
    if not all(map(_is_flag, jax.tree.leaves(flags))):
        raise TypeError(
            "select must be a glob, a tree of Python booleans with one for each leaf or subtree, or a function "
            "that returns such a tree. It chooses whole arrays, so split an array to penalise part of it."
        )
    try:
        return jax.tree.leaves(jax.tree.broadcast(flags, params))
    except ValueError as error:
        raise ValueError(f"The tree given by select must have the structure of the parameters. {error}") from None


def name_of(select: Select) -> str:
    return repr(select) if isinstance(select, str) else getattr(select, "__name__", "<tree>")
