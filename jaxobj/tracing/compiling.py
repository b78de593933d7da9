"""`jit` for loops over a user's functions, which may read globals or objects that have changed since the last call.

`jit` knows a function by its identity, and would run the old program. A user who never wrote `jit` has no reason
to expect that. So what is compiled here sees a user's code only as a `Program`, whose operations are the key.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxobj.inputs.arrays import is_array
from jaxobj.inputs.trees import partition
from jaxobj.inputs.types import ArrayTree, PyTree
from jaxobj.tracing.programs import Program, trace


def compiled(driver: Callable[..., Any], programs: PyTree) -> Callable[..., Any]:
    """`driver(programs, *args)` under `jit`. The driver is one of ours, and reads nothing that changes."""
    leaves, structure = jax.tree.flatten(programs)
    return functools.partial(_jitted(driver, structure), on_device(leaves))


@functools.lru_cache(32)
def _jitted(driver: Callable[..., Any], structure: Any) -> Callable[..., Any]:
    return jax.jit(lambda leaves, *args: driver(structure.unflatten(leaves), *args))


def on_device(tree: PyTree) -> Any:
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array | jax.Ref) else jnp.asarray(x), tree)


class _OtherTypes(Exception):
    """A program was called with arguments of other types than it was traced for."""


def _call(program: Program, *args: PyTree) -> Any:
    if not program.takes(*args):
        raise _OtherTypes
    return program(*args)


def fresh_jit(
    fn: Callable[..., Any], *fixed: PyTree, is_traced: Callable[[Any], bool] = is_array
) -> Callable[..., Any]:
    """`fn(*fixed, state, batch)`, traced anew for each type of argument, and compiled unless that program is known.

    The state may be large and seldom changes its type, so that is left for `jit` to notice.
    """
    known: dict[tuple, Callable[..., Any]] = {}

    def type_of(x: Any) -> object:
        if type(x) is np.ndarray:
            return x.shape, x.dtype  # which is quicker to find
        return jax.typeof(x) if is_traced(x) else (type(x), x)

    def call(state: ArrayTree, batch: PyTree) -> Any:
        leaves, structure = jax.tree.flatten(batch)
        arrays = list(filter(is_traced, leaves))
        types = structure, *map(type_of, leaves)
        if (run := known.get(types)) is not None:
            try:
                return run(state, arrays)
            except _OtherTypes:
                pass
        others = partition(batch, is_traced)[1]
        program = trace(lambda fixed, state, xs: fn(*fixed, state, others.combine(xs)), state, arrays, fixed=(fixed,))
        known[types] = compiled(_call, program)
        return known[types](state, arrays)

    return call
