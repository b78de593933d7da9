"""What tracing can tell about how an array is spread over devices."""

import math

import jax
import jax.numpy as jnp

from jaxobj.inputs.arrays import Data, Tree, broadcast_together, is_array, leading


def shard_count(x: jax.Array, length: int) -> int:
    """The most equal parts that the devices could have cut an axis of this length into.

    A reshape that keeps these parts whole moves no data. Automatic sharding is not visible while tracing,
    so this counts the devices.
    """
    mesh = jax.typeof(x).sharding.mesh
    sizes = [size for name, size in mesh.shape.items() if name not in mesh.manual_axes]
    return math.gcd(length, jax.device_count() if mesh.empty else math.prod(sizes))


def take_rows(x: jax.Array, index: jax.Array) -> jax.Array:
    """`x[index]` for indices in range. Under explicit sharding, the rows are spread as those of `x` if they divide."""
    sharding = jax.typeof(x).sharding
    if shard_count(x, len(index)) % shard_count(x, len(x)):
        sharding = sharding.update(spec=jax.P(None, *sharding.spec[1:]))
    return x.at[index].get(mode="promise_in_bounds", out_sharding=sharding)


def kept(keep: jax.Array, x: jax.Array, otherwise: Data) -> jax.Array:
    """`x` where `keep`, which lines up with its leading axes and need not be sharded as it is."""
    keep, x, otherwise = broadcast_together(leading(keep, x.ndim), x, jnp.asarray(otherwise, x.dtype))
    return jnp.where(keep, x, otherwise)


def varying_axes(tree: Tree) -> frozenset:
    """The axes of an enclosing `shard_map` along which some leaf differs between devices."""
    arrays = [x for x in jax.tree.leaves(tree) if is_array(x)]
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))


def varying(x: jax.Array, axes: frozenset) -> jax.Array:
    """`x`, typed as differing between devices along `axes`."""
    missing = tuple(axes - varying_axes(x))
    return jax.lax.pcast(x, missing, to="varying") if missing else x
