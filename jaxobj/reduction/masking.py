"""Keep masked entries out of a loss's value and all of its derivatives, whatever they hold."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec

from jaxobj.inputs.arrays import is_concrete, is_floating, leading, to_device_if_eager
from jaxobj.inputs.types import AnyArray, ArrayTree, Loss, Numeric, PyTree
from jaxobj.sharding import kept, varying, varying_axes
from jaxobj.tracing.programs import Program, trace


def first_live(x: AnyArray, live: AnyArray) -> Array:
    """The first live entry of `x`, with the mask's axes kept at length 1. Any entry, if none is live."""
    x, live, index = jnp.asarray(x), jnp.asarray(live), []
    for length in live.shape:
        here = live.any(tuple(range(1, live.ndim)))
        first = jnp.where(here, jnp.arange(length, dtype=jnp.int32), length - 1).min()
        live = (live & leading(jnp.arange(length, dtype=jnp.int32) == first, live.ndim)).any(0)
        index.append(jnp.stack([first, first]))  # XLA would make one index a slice, and gather all shards for it.
    sharding = jax.typeof(x).sharding
    spec = PartitionSpec(None, *sharding.spec[len(index) :])
    pair = x.at[tuple(index)].get(mode="promise_in_bounds", out_sharding=sharding.update(spec=spec))
    return jax.lax.stop_gradient(pair).max(0).reshape((1,) * len(index) + x.shape[len(index) :])


def _has_entries(x: AnyArray, live: AnyArray) -> bool:
    return np.shape(x)[: live.ndim] == live.shape


def _from_a_live_device(stand_in: Array, any_live: Array, axes: tuple) -> Array:
    rank = jax.lax.axis_index(axes)
    chosen = rank == jax.lax.pmax(jnp.where(any_live, rank, -1), axes)
    return jax.lax.psum(jnp.where(chosen, stand_in, jnp.zeros_like(stand_in)), axes).astype(stand_in.dtype)


@functools.partial(jax.jit, static_argnums=2)
def _filled(tree: PyTree, live: Array, across: tuple = ()) -> PyTree:
    """Masked entries replaced by copies of a live one, which are valid wherever zeros might not be."""

    def fill(x: Array) -> Array:
        if not _has_entries(x, live) or not live.ndim or not live.size:
            return x
        stand_in = first_live(x, live)
        return kept(live, x, _from_a_live_device(stand_in, live.any(), across) if across else stand_in)

    return jax.tree.map(fill, tree)


def _filled_on_host(x: AnyArray, live: AnyArray) -> Numeric:
    """`_filled` for a concrete target, which then stays concrete under `jit`, for the loss to check."""
    if not _has_entries(x, live):
        return x
    x = np.asarray(x)
    stand_in = x[np.unravel_index(live.argmax(), live.shape)]
    return to_device_if_eager(np.where(leading(live, x.ndim), x, stand_in))


def _is_traced_float(x: AnyArray) -> bool:
    return is_floating(x) and not is_concrete(x)


def _gated(x: AnyArray, live: AnyArray) -> AnyArray:
    """The same values, through which derivatives pass only where live."""
    return kept(live, x, jax.lax.stop_gradient(x)) if _is_traced_float(x) else x


def masked_call(loss: Loss, prediction: ArrayTree, target: ArrayTree, live: AnyArray) -> Array:
    """The loss's values, in which masked entries are arbitrary but pass no derivative on."""
    if is_concrete(live) and np.any(live):
        target = jax.tree.map(lambda x: _filled_on_host(x, live) if is_concrete(x) else _filled(x, live), target)
        return loss(_filled(prediction, live), target)

    live = jnp.asarray(live)
    axes = varying_axes(live)
    prediction, target = jax.tree.map(lambda x: varying(x, axes), (prediction, target))
    program = trace(loss, prediction, target)
    closed = program.closed
    # Inside shard_map, a closed-over value sums its derivative over devices, some of which may have no live entry.
    across = tuple({axis for x in closed if _is_traced_float(x) for axis in axes - varying_axes(x)})
    leaves = jax.tree.leaves((prediction, target))
    shared = closed + [x for x in leaves if not _has_entries(x, live)]
    # Gates are free, and stop what would flow back into a masked entry. A value shared by all entries sums
    # their derivatives before its gate, so then the masked ones must be finite as well. Padded class indices
    # are few, and replacing them spares jax_debug_nans a NaN.
    if any(map(_is_traced_float, shared)):
        prediction, target = _filled((prediction, target), live, across)
    elif all(np.size(x) > live.size for x in jax.tree.leaves(prediction)):
        target = jax.tree.map(lambda x: x if is_floating(x) else _filled(x, live), target)
    prediction, target = jax.tree.map(
        lambda x: _gated(x, live if _has_entries(x, live) else live.any()), (prediction, target)
    )
    any_live = jax.lax.psum(live.any(), across) > 0 if across else live.any()
    return Program([_gated(x, any_live) for x in closed], program.code)(prediction, target)
