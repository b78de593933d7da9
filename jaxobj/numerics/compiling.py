"""`jit` for loops over a user's functions, which may read globals or objects that have changed since the last call.

`jit` knows a function by its identity, and would run the old program. A user who never wrote `jit` has no reason
to expect that.
"""

import functools
import hashlib
import uuid
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxobj.inputs.arrays import Tree, is_concrete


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
def _jitted(fn: Callable, structure: Any, fingerprint: bytes) -> Callable:
    return jax.jit(lambda leaves, *args: fn(structure.unflatten(leaves), *args))


def _fingerprint(fn: Callable, *args: Tree) -> bytes:
    """A digest of the operations of `fn(*args)`, and of the values that it closes over."""
    traced = jax.make_jaxpr(lambda *xs: fn(*xs))(*args)
    digest = hashlib.sha256(str(traced).encode())
    for x in traced.consts:
        digest.update(_contents(x))
    return digest.digest()


def _contents(x: Any) -> bytes:
    if isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    return np.asarray(x).tobytes() if is_concrete(x) else uuid.uuid4().bytes  # What cannot be read matches nothing.
