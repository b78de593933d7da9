"""Control flow that stays cheap under `vmap`, where each problem is a lane.

A loop whose condition differs between lanes copies its whole state at each pass, and such a branch runs both sides.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


@jax.custom_batching.custom_vmap
def in_any_lane(flag: Array) -> Array:
    return flag


@in_any_lane.def_vmap
def _over_lanes(_: int, __: list[bool], flags: Array) -> tuple[Array, bool]:
    return in_any_lane(flags.any()), False


def choose(condition: Array, a: Any, b: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), a, b)


def when(needed: Array, fn: Callable[[], Any], otherwise: Any) -> Any:
    """`fn()` where it is needed, which is not run at all if it is needed nowhere."""
    return jax.lax.cond(in_any_lane(needed), lambda: choose(needed, fn(), otherwise), lambda: otherwise)


# One matrix at a time. On a CPU a batch waits for threads of XLA's pool, and hangs if sharding has taken them all.
eigh = jax.custom_batching.sequential_vmap(lambda x: jnp.linalg.eigh(x))
qr = jax.custom_batching.sequential_vmap(lambda x: jnp.linalg.qr(x))
thin_svd = jax.custom_batching.sequential_vmap(lambda x: jnp.linalg.svd(x, full_matrices=False))
