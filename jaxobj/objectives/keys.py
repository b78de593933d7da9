"""Fresh randomness for each piece of a batch or step of a loop."""

import re
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.inputs.arrays import is_array


def fold_keys(kwargs: dict[str, Any], number: Array) -> dict[str, Any]:
    """The keyword arguments with `number` folded into each PRNG key among them.

    A raw key from `jax.random.PRNGKey` is only a uint32 pair, so its name must hold "key" or "rng".
    """

    def fold(path: tuple, x: Any) -> Any:
        if not is_array(x):
            return x
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jnp.vectorize(lambda key: jax.random.fold_in(key, number))(x)
        is_raw = x.dtype == jnp.uint32 and x.shape == (2,) and re.search("key|rng", jax.tree_util.keystr(path))
        return jax.random.fold_in(x, number) if is_raw else x

    return jax.tree.map_with_path(fold, kwargs)
