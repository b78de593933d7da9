"""Make the values that a function closes over into arguments."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxobj.inputs.arrays import Tree


def hoist(fn: Callable[..., Tree], *args: Tree) -> tuple[Callable[..., Tree], list[Any], Tree]:
    """Trace `fn(*args)` once. Returns `pure(closed, *args)`, `closed`, and the shapes of the result.

    Unlike `jax.closure_convert` this takes integer values too, which a derivative rule may not close over.
    """
    traced, shapes = jax.make_jaxpr(lambda *xs: fn(*xs), return_shape=True)(*args)
    jaxpr, structure = traced.jaxpr, jax.tree.structure(shapes)

    def pure(closed: list[Any], *xs: Tree) -> Tree:
        return jax.tree.unflatten(structure, jax.core.eval_jaxpr(jaxpr, closed, *jax.tree.leaves(xs)))

    # While anything holds JAX's 32-bit form of a NumPy array, JAX ignores changes to that array. So hold a copy.
    return pure, [x if isinstance(x, jax.Array) else np.array(x) for x in traced.consts], shapes
