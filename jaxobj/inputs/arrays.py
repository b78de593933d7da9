"""What kind of array something is, and the precision to work in."""

from typing import Any, TypeGuard, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxobj.inputs.types import AnyArray, Numeric, PyTree

Like = TypeVar("Like", bound=Numeric)
Shaped = TypeVar("Shaped", bound=AnyArray)


def is_array(x: object) -> TypeGuard[AnyArray]:
    return isinstance(x, (np.ndarray, jax.Array, np.generic))


def is_floating(x: object) -> TypeGuard[AnyArray]:
    """Whether `x` is an array of real floating-point numbers."""
    return is_array(x) and jnp.issubdtype(x.dtype, jnp.floating)


def is_key(x: object) -> bool:
    return is_array(x) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def is_concrete(tree: PyTree) -> bool:
    """Whether this process can read every value in `tree` now."""
    return not any(
        isinstance(x, jax.core.Tracer | jax.Ref) or (isinstance(x, jax.Array) and not x.is_fully_addressable)
        for x in jax.tree.leaves(tree)
    )


def require_untraced(user: str, tree: PyTree, instead: str) -> None:
    """Raise under `jit`, or if a transformation has reached `tree`."""
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((tree, jnp.zeros(())))):
        raise TypeError(f"{user} is a loop on the host, so it cannot go through jit, vmap or grad. {instead}")


def working_dtype(*xs: Numeric) -> np.dtype:
    """float64 if an input is, else float32. Integers and Python numbers follow the others."""
    sizes = [x.dtype.itemsize for x in xs if is_floating(x) and not getattr(x, "weak_type", False)]
    return jax.dtypes.canonicalize_dtype(np.float64 if max(sizes, default=8) >= 8 else np.float32)


def promoted(*xs: Numeric) -> list[jax.Array]:
    """The inputs in their common working precision."""
    dtype = working_dtype(*xs)
    return [jnp.asarray(x, dtype) for x in xs]


def widened(x: Like) -> Like:
    """Narrow floats as float32 and narrow integers as int32, which neither overflow nor wrap as soon."""
    if not is_array(x) or x.dtype == bool or x.dtype.itemsize >= 4:
        return x
    return cast(Like, x.astype(np.float32 if is_floating(x) else np.int32))


def on_host_if_concrete(*xs: Numeric) -> tuple[Any, ...]:
    """NumPy and the inputs as its arrays if all are concrete, and otherwise jax.numpy and theirs.

    What NumPy computes stays concrete under `jit`, so that it can still be checked.
    """
    xp = np if is_concrete(xs) else jnp
    return xp, *map(xp.asarray, xs)


def to_device_if_eager(x: Numeric) -> Numeric:
    """`x` as a JAX array, unless `jit` would make a concrete value a traced one."""
    array = x if isinstance(x, jax.Array) else jnp.asarray(x)
    return array if is_concrete(array) else x


def broadcast_together(*xs: AnyArray) -> list[jax.Array]:
    """The arrays with one shape and, under explicit sharding, one sharding, as `jnp.where` needs."""
    arrays = jnp.broadcast_arrays(*xs)
    specs = [jax.typeof(x).sharding for x in arrays]
    sharded = [sharding for sharding in specs if any(sharding.spec)]
    return [jax.sharding.reshard(x, sharded[0]) for x in arrays] if sharded else arrays


def leading(x: Shaped, ndim: int) -> Shaped:
    """`x` with axes of length 1 appended, so that it broadcasts along the leading axes of rank `ndim`."""
    return cast(Shaped, x.reshape(x.shape + (1,) * (ndim - x.ndim)))
