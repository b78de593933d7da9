"""`jit` for loops over a user's functions, which may read globals or objects that have changed since the last call.

`jit` knows a function by its identity, and would run the old program. A user who never wrote `jit` has no reason
to expect that. So what is compiled here sees a user's code only as a `Program`, whose operations are the key.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

from jaxobj.inputs.types import PyTree


def compiled(driver: Callable[..., Any], programs: PyTree) -> Callable[..., Any]:
    """`driver(programs, *args)` under `jit`. The driver is one of ours, and reads nothing that changes."""
    leaves, structure = jax.tree.flatten(programs)
    return functools.partial(_jitted(driver, structure), on_device(leaves))


@functools.lru_cache(32)
def _jitted(driver: Callable[..., Any], structure: Any) -> Callable[..., Any]:
    return jax.jit(lambda leaves, *args: driver(structure.unflatten(leaves), *args))


def on_device(tree: PyTree) -> Any:
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array | jax.Ref) else jax.device_put(x), tree)
