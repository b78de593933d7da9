"""Several arrays as one vector, and back."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import promoted
from jaxobj.sharding import replicated


def joined(floats: Sequence[Array]) -> Array:
    return jnp.concatenate([replicated(x).ravel() for x in promoted(*floats)])


def parted(w: Array, like: Sequence[Array | jax.ShapeDtypeStruct]) -> list[Array]:
    pieces = jax.lax.split(w, [math.prod(x.shape) for x in like])
    return [piece.reshape(x.shape).astype(x.dtype) for piece, x in zip(pieces, like, strict=True)]


def parted_on_host(w: np.ndarray, like: Sequence[jax.ShapeDtypeStruct]) -> list[np.ndarray]:
    """`parted` along the last axis. Each piece keeps the axes before that."""
    pieces = np.split(w, np.cumsum([x.size for x in like])[:-1], -1)
    return [piece.reshape(w.shape[:-1] + x.shape).astype(x.dtype) for piece, x in zip(pieces, like, strict=True)]
