"""`jit` for loops over a user's functions, which may read globals or objects that have changed since the last call.

`jit` knows a function by its identity, and would run the old program. A user who never wrote `jit` has no reason
to expect that.
"""

import functools
import hashlib
import zlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxobj.inputs.arrays import Tree, is_concrete
from jaxobj.numerics.closures import hoist


def jit_as_it_is_now(fn: Callable, fixed: Tree, probe: Callable | None = None) -> Callable:
    """`fn(fixed, *args)`, compiled. An earlier program is reused only if `fn` still traces as it did then.

    That is looked at once, on the first call. `probe` is a cheaper function that shows as much as `fn`.
    """
    leaves, structure = jax.tree.flatten(fixed)
    leaves = [x if isinstance(x, jax.Array) else jnp.asarray(x) for x in leaves]
    compiled: list[Callable] = []

    def call(*args: Tree) -> Tree:
        if not compiled:
            compiled.append(_jitted(fn, structure, _fingerprint(probe or fn, fixed, *args)))
        return compiled[0](leaves, *args)

    return call


@functools.lru_cache(32)
def _jitted(fn: Callable, structure: Any, fingerprint: tuple) -> Callable:
    def on_leaves(leaves: list[Any], *args: Tree) -> Tree:
        pure, closed, _ = hoist(fn, structure.unflatten(leaves), *args)  # For its copies of NumPy arrays.
        return pure(closed, leaves, *args)

    return jax.jit(on_leaves)


def _fingerprint(fn: Callable, *args: Tree) -> tuple:
    """Digests of the operations of `fn(*args)`, and of what their text leaves out."""
    traced = jax.make_jaxpr(lambda *xs: fn(*xs))(*args)
    return hashlib.sha256(str(traced).encode()).digest(), *_unprinted(traced)


def _unprinted(traced: Any) -> Iterator[Hashable]:
    """The closed-over arrays and the host callbacks, at any depth."""
    # Told by their attributes, since importing the jaxpr types from jax.extend would double our import time.
    yield from map(_checksum, getattr(traced, "consts", ()))
    for equation in traced.eqns:
        if "callback" in equation.params:
            yield repr(equation.params["callback"])
        for value in equation.params.values():
            for inner in value if type(value) is tuple else [value]:
                if hasattr(inner, "eqns"):
                    yield from _unprinted(inner)


def _checksum(x: Any) -> Hashable:
    if not is_concrete(x):
        return object()  # What cannot be read matches nothing.
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    return zlib.crc32(np.asarray(x).ravel().view(np.uint8).data)
