"""Turn data as users hold it into arrays, and choose the precision to work in."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Data: TypeAlias = Any
"""A JAX or NumPy array, a number, or anything else that NumPy converts, such as a list."""

Tree: TypeAlias = Any
"""Any pytree."""


def as_array(name: str, x: Data) -> Data:
    """`x` as an array or a Python number. Nothing is staged, so concrete values stay concrete under jit."""
    if isinstance(x, tuple):
        raise TypeError(
            f"{name} must be one array, but is a {type(x).__name__} of {len(x)} parts. Pass one part, or use "
            "a loss that takes several, such as gaussian_nll. A LinearHead goes through jo.reduce_loss."
        )
    if type(x) in (bool, int, float):
        return x
    if isinstance(x, np.ndarray) and np.ma.is_masked(x):
        raise TypeError(f"{name} is a NumPy masked array, whose mask JAX would drop. Pass x.filled() and mask=.")
    if not isinstance(x, jax.Array):
        x = jnp.asarray(x) if isinstance(x, list) and not is_concrete(x) else _numpy_array(name, x)
    if x.dtype.kind not in "biuf" and not is_floating(x):
        raise TypeError(f"{name} must hold real numbers or booleans, but its dtype is {x.dtype}. Convert it.")
    return _unwrappable(x)


def _numpy_array(name: str, x: Data) -> np.ndarray:
    array = np.asarray(x)
    try:  # A table with columns of several types comes as objects.
        return np.asarray(x, float) if array.dtype == object else array
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} must be an array of numbers, but is a {type(x).__name__} that does not convert to floats. "
            "Check the order of the arguments, and put NaN for missing values."
        ) from None


def _unwrappable(x: Data) -> Data:
    """NumPy integers that would wrap around in JAX's 32 bits, as floats."""
    if isinstance(x, np.ndarray) and x.dtype.kind in "iu" and x.size:
        held = np.iinfo(jax.dtypes.canonicalize_dtype(x.dtype))
        if held.dtype != x.dtype and (x.min() < held.min or x.max() > held.max):
            return x.astype(np.float64)
    return x


def as_arrays(name: str, tree: Tree) -> Tree:
    """`as_array` on each leaf, where a list of numbers counts as one leaf."""

    def is_numbers(node: Any) -> bool:
        return isinstance(node, list) and all(np.isscalar(x) for x in jax.tree.leaves(node))

    return jax.tree.map(lambda x: as_array(name, x), tree, is_leaf=is_numbers)


def is_array(x: Any) -> bool:
    return isinstance(x, (np.ndarray, jax.Array, np.generic))


def is_floating(x: Any) -> bool:
    """Whether `x` is an array of real floating-point numbers."""
    return is_array(x) and jnp.issubdtype(x.dtype, jnp.floating)


def is_concrete(tree: Tree) -> bool:
    """Whether this process can read every value in `tree` now."""
    return not any(
        isinstance(x, jax.core.Tracer) or (isinstance(x, jax.Array) and not x.is_fully_addressable)
        for x in jax.tree.leaves(tree)
    )


def require_untraced(user: str, tree: Tree, instead: str) -> None:
    """Raise under `jit`, or if a transformation has reached `tree`."""
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((tree, jnp.zeros(())))):
        raise TypeError(f"{user} is a loop on the host, so it cannot go through jit, vmap or grad. {instead}")


def working_dtype(*xs: Data) -> np.dtype:
    """float64 if an input is, else float32. Integers and Python numbers follow the others."""
    sizes = [x.dtype.itemsize for x in xs if is_floating(x) and not getattr(x, "weak_type", False)]
    return jax.dtypes.canonicalize_dtype(np.float64 if max(sizes, default=8) >= 8 else np.float32)


def promoted(*xs: Data) -> list[jax.Array]:
    """The inputs in their common working precision."""
    dtype = working_dtype(*xs)
    return [jnp.asarray(x, dtype) for x in xs]


def widened(x: Data) -> Data:
    """Narrow floats as float32 and narrow integers as int32, which neither overflow nor wrap as soon."""
    if not is_array(x) or x.dtype == bool or x.dtype.itemsize >= 4:
        return x
    return x.astype(np.float32 if is_floating(x) else np.int32)


def on_host_if_concrete(*xs: Data) -> tuple[Any, ...]:
    """NumPy and the inputs as its arrays if all are concrete, and otherwise jax.numpy and theirs.

    What NumPy computes stays concrete under `jit`, so that it can still be checked.
    """
    xp = np if is_concrete(xs) else jnp
    return xp, *map(xp.asarray, xs)


def to_device_if_eager(x: Data) -> Data:
    """`x` as a JAX array, unless `jit` would make a concrete value a traced one."""
    array = x if isinstance(x, jax.Array) else jnp.asarray(x)
    return array if is_concrete(array) else x


def broadcast_together(*xs: jax.Array) -> list[jax.Array]:
    """The arrays with one shape and, under explicit sharding, one sharding, as `jnp.where` needs."""
    arrays = jnp.broadcast_arrays(*xs)
    specs = [jax.typeof(x).sharding for x in arrays]
    sharded = [sharding for sharding in specs if any(sharding.spec)]
    return [jax.sharding.reshard(x, sharded[0]) for x in arrays] if sharded else arrays


def leading(x: Data, ndim: int) -> Data:
    """`x` with axes of length 1 appended, so that it broadcasts along the leading axes of rank `ndim`."""
    return x.reshape(x.shape + (1,) * (ndim - x.ndim))
