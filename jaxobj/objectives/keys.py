"""Fresh randomness for each piece of a batch or step of a loop."""

import re
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.inputs.arrays import Tree, is_array
from jaxobj.penalties.leaves import lineage


def with_fresh_keys(params: Tree, kwargs: dict[str, Any], number: Array) -> tuple[Tree, dict[str, Any]]:
    """With `number` folded into each PRNG key among the keyword arguments, and each NNX stream in `params`.

    Other keys in `params` are part of the model, and stay as they are.
    """

    def is_stream(node: Any) -> bool:
        kind: type = type(node)
        return "RngKey" in lineage(kind)

    params = jax.tree.map(lambda x: _folded(x, number) if is_stream(x) else x, params, is_leaf=is_stream)
    return params, _folded(kwargs, number)


def _folded(tree: Tree, number: Array) -> Tree:
    def fold(path: tuple, x: Any) -> Any:
        if not is_array(x):
            return x
        if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
            return jnp.vectorize(lambda key: jax.random.fold_in(key, number))(x)
        if x.dtype != jnp.uint32 or x.shape != jax.random.PRNGKey(0).shape:
            return x
        if not re.search("key|rng", name := jax.tree_util.keystr(path), re.IGNORECASE):
            raise TypeError(
                f"The model's keyword argument {name} could be a raw PRNG key, which must change with each step or "
                "chunk, or data, which must not. Make a key with jax.random.key, or give data another dtype."
            )
        return jax.random.fold_in(x, number)

    return jax.tree.map_with_path(fold, tree)
