"""Fresh randomness for each piece of a batch or step of a loop, and for shuffling on the host."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import is_array, is_key
from jaxobj.inputs.frameworks import is_nnx, nnx_nodes
from jaxobj.inputs.types import Params, PyTree

_Result = TypeVar("_Result")


def with_fresh_keys(params: Params, kwargs: dict[str, Any], number: Array) -> tuple[Params, dict[str, Any]]:
    """Copies with `number` folded into each PRNG key among the keyword arguments, and each NNX stream in `params`.

    Other keys in `params` are part of the model, and stay as they are.
    """
    is_stream = is_nnx("RngKey")
    params = jax.tree.map(lambda x: _folded(x, number) if is_stream(x) else x, params, is_leaf=is_stream)
    return params, _folded(kwargs, number)


def _folded(tree: Params, number: Array | np.integer) -> Params:
    def fold(x: Any) -> Any:
        # Raw keys look like data. Typed as keys they serve as before, and a model that takes them for data fails.
        if is_array(x) and x.dtype == jnp.uint32 and x.shape[-1:] == jax.random.PRNGKey(0).shape:
            x = jax.random.wrap_key_data(jnp.asarray(x))
        return jnp.vectorize(lambda key: jax.random.fold_in(key, number))(x) if is_key(x) else x

    return jax.tree.map(fold, tree)


def host_generator(key: Array | None) -> np.random.Generator:
    """NumPy's, seeded by this key or else by key 0. Checkpoints hold its state, so it is always a PCG64."""
    seed = np.asarray(jax.random.key_data(jax.random.key(0) if key is None else key))
    return np.random.Generator(np.random.PCG64(seed))


def moved_on(key: Array) -> Array:
    """A key that no chunk, batch or step has had from this one."""
    return _folded(key, np.uint32(2**32 - 1))


def noting_draws(call: Callable[[], _Result], arguments: PyTree) -> tuple[_Result, bool]:
    """`call()` on one chunk, and whether it drew from an NNX stream. Raises if it changed any other NNX variable."""

    def values(*, streams: bool) -> list[Any]:
        return jax.tree.leaves([x for x in nnx_nodes("Variable", arguments) if is_nnx("RngState")(x) == streams])

    before = values(streams=True), values(streams=False)
    result = call()
    after = values(streams=True), values(streams=False)
    drew, changed = (list(map(id, a)) != list(map(id, b)) for a, b in zip(before, after, strict=True))
    if changed:
        raise ValueError(
            "The model changes its NNX state, as BatchNorm does in training, and chunked cannot combine the changes "
            "of several chunks. Call model.eval(), or use jo.accumulate in place of jo.chunked."
        )
    return result, drew


def move_streams_on(arguments: PyTree) -> None:
    """Change each NNX stream in place, as drawing from it would."""
    for key in {id(key): key for key in nnx_nodes("RngKey", arguments)}.values():
        try:
            key[...] = moved_on(key[...])
        except Exception as error:
            error.add_note(
                "chunked must move the model's NNX streams on, or each call would repeat the same noise. Pass the "
                "module as params, through nnx.jit or nnx.grad, or pass a new key as a keyword at each step and "
                "make nnx.Rngs(key) in the model."
            )
            raise
