"""What tracing can tell about how an array is spread over devices."""

import math

import jax
import jax.numpy as jnp

from jaxobj.inputs.arrays import broadcast_together, is_array, leading
from jaxobj.inputs.types import AnyArray, Numeric, PyTree


def _split_by(x: jax.Array, axis: int) -> tuple:
    names = jax.typeof(x).sharding.spec[axis]
    return () if names is None else names if isinstance(names, tuple) else (names,)


def is_sharded(x: jax.Array, axis: int) -> bool:
    """Whether explicit sharding spreads this axis, which then allows no gather, scatter or slice."""
    return bool(_split_by(x, axis))


def shard_count(x: jax.Array, axis: int = 0) -> int:
    """The most equal parts that the devices could have cut this axis into. A reshape that keeps them moves no data.

    The type of `x` names its mesh, but not which of the automatic axes split it, so those all count.
    """
    mesh = jax.typeof(x).sharding.mesh
    return math.gcd(x.shape[axis], math.prod(mesh.shape[name] for name in (*mesh.auto_axes, *_split_by(x, axis))))


@jax.jit
def take_rows(x: jax.Array, index: jax.Array) -> jax.Array:
    """`x[index]` for indices in range. Under explicit sharding, the rows are spread as those of `x` if they divide."""
    sharding = jax.typeof(x).sharding
    if len(index) % shard_count(x):
        sharding = sharding.update(spec=jax.P(None, *sharding.spec[1:]))
    return x.at[index].get(mode="promise_in_bounds", out_sharding=sharding)


def replicated(x: jax.Array) -> jax.Array:
    """`x`, whole on every device if explicit sharding spreads it."""
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=jax.P())) if any(sharding.spec) else x


def spread_like(x: jax.Array, like: AnyArray) -> jax.Array:
    """`x`, which is a scalar or broadcasts to `like` at its rank, with the explicit sharding of that."""
    sharding = jax.typeof(like).sharding
    if not any(sharding.spec) or x.ndim != like.ndim:
        return x
    spec = [names if n > 1 else None for n, names in zip(x.shape, sharding.spec, strict=True)]
    return jax.sharding.reshard(x, sharding.update(spec=jax.P(*spec)))


def kept(keep: AnyArray, x: AnyArray, otherwise: Numeric) -> jax.Array:
    """`x` where `keep`, which lines up with its leading axes and need not be sharded as it is."""
    keep, x, otherwise = broadcast_together(leading(keep, x.ndim), x, jnp.asarray(otherwise, x.dtype))
    return jnp.where(keep, x, otherwise)


def varying_axes(tree: PyTree) -> frozenset:
    """The axes of an enclosing `shard_map` along which some leaf differs between devices."""
    arrays = [x for x in jax.tree.leaves(tree) if is_array(x)]
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))


def varying(x: jax.Array, axes: frozenset) -> jax.Array:
    """`x`, typed as differing between devices along `axes`."""
    missing = tuple(axes - varying_axes(x))
    return jax.lax.pcast(x, missing, to="varying") if missing else x
