"""`jit` for loops over a user's functions, which may read globals or objects that have changed since the last call.

`jit` knows a function by its identity, and would run the old program. A user who never wrote `jit` has no reason
to expect that. So what is compiled here sees a user's code only as a `Program`, whose operations are the key.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jaxobj.inputs.types import PyTree


class _Layout(NamedTuple):
    """A tree's structure, and where each leaf is passed. Two programs may read one Ref, which JAX takes only once."""

    structure: Any
    sources: tuple[int, ...]

    def unflatten(self, leaves: list[Any]) -> Any:
        return self.structure.unflatten([leaves[i] for i in self.sources])


def compiled(driver: Callable[..., Any], programs: PyTree) -> Callable[..., Any]:
    """`driver(programs, *args)` under `jit`. The driver is one of ours, and reads nothing that changes."""
    leaves, structure = jax.tree.flatten(programs)
    firsts: dict[int, int] = {}
    sources = tuple(firsts.setdefault(id(x), i) if isinstance(x, jax.Ref) else i for i, x in enumerate(leaves))
    leaves = [x if sources[i] == i else None for i, x in enumerate(leaves)]
    return functools.partial(_jitted(driver, _Layout(structure, sources)), on_device(leaves))


@functools.lru_cache(32)
def _jitted(driver: Callable[..., Any], layout: _Layout) -> Callable[..., Any]:
    return jax.jit(lambda leaves, *args: driver(layout.unflatten(leaves), *args))


def on_device(tree: PyTree) -> Any:
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array | jax.Ref) else jax.device_put(x), tree)
