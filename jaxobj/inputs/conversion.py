"""Turn one piece of data, as users hold it, into an array.

A library's types are looked up only if it is already imported, since otherwise no object can have them.
"""

import array
import collections
import sys
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from jaxobj.inputs.arrays import is_array, is_concrete, is_key
from jaxobj.inputs.types import AnyArray, ArrayTree, Numeric, Params, PyTree

_PLAIN = frozenset(map(np.dtype, "?bBhHiefd"))  # NumPy types that JAX reads as they are
_NUMBERS = frozenset(map(np.dtype, "bBhHiIlLefd"))  # A table of only these converts without objects.


def is_instance(x: object, module: str, *names: str) -> bool:
    """Whether `x` has one of these types from a library that jaxobj does not import."""
    return module in sys.modules and isinstance(x, tuple(getattr(sys.modules[module], name) for name in names))


def is_sparse(x: object) -> bool:
    return is_instance(x, "jax.experimental.sparse", "JAXSparse") or is_instance(
        x, "scipy.sparse", "sparray", "spmatrix"
    )


def is_plain(x: object) -> TypeGuard[AnyArray]:
    """Whether this is an array of a usual type, which needs no conversion."""
    if type(x) is np.ndarray:
        return x.dtype in _PLAIN or (x.dtype == np.int64 and not _would_wrap(x))
    return isinstance(x, jax.Array) and x.dtype in _PLAIN


def is_list_of_numbers(node: object) -> bool:
    """Whether this list, or the like, is data and not a part of a tree. It may be nested, and have gaps."""
    if isinstance(node, range | array.array | memoryview | collections.deque):
        return True

    def holds_numbers(x: object) -> bool:
        if isinstance(x, list | tuple):
            return set(map(type, x)) <= {float, int, bool} or all(map(holds_numbers, x))
        if is_array(x):
            return not x.ndim and not is_key(x)
        return isinstance(x, float | int) or x is None or x is getattr(sys.modules.get("pandas"), "NA", None)

    return isinstance(node, list) and holds_numbers(node) and (not node or any(x is not None for x in node))


def as_array(name: str, x: object) -> Numeric:
    """`x` as an array of real numbers, or a Python number. Concrete values stay concrete under `jit`."""
    if x is None:
        raise TypeError(f"{name} is None, but must be an array. With several losses, give it under this loss's name.")
    if isinstance(x, tuple):
        raise TypeError(
            f"{name} must be one array, but is a {type(x).__name__} of {len(x)} parts. Pass one part, or use "
            "a loss that takes several, such as gaussian_nll. A LinearHead goes through jo.reduce_loss."
        )
    if isinstance(x, float | int) and not isinstance(x, np.generic):
        return x
    x = any_array(name, x)
    if x.dtype not in _PLAIN and not any(jnp.issubdtype(x.dtype, kind) for kind in (jnp.integer, jnp.floating)):
        raise TypeError(f"{name} must hold real numbers or booleans, but its dtype is {x.dtype}. Convert it.")
    return x


def as_arrays(name: str, tree: PyTree) -> ArrayTree:
    """`as_array` on each leaf, where a list of numbers counts as one leaf."""
    return jax.tree.map(lambda x: as_array(name, x), tree, is_leaf=lambda x: is_list_of_numbers(x) or is_sparse(x))


def any_array(name: str, x: Any) -> AnyArray:
    """`x` as an array, of any dtype, that JAX reads without harm."""
    if is_plain(x) or isinstance(x, jax.Array):
        return x
    if isinstance(x, list) and not is_concrete(x):
        return jnp.asarray(x)
    if is_sparse(x) or (is_instance(x, "torch", "Tensor") and x.layout != sys.modules["torch"].strided):
        raise TypeError(
            f"{name} is a sparse {type(x).__name__}. Make it dense. Only a model's inputs may be sparse, as a "
            "SciPy matrix or a BCOO."
        )
    if isinstance(x, np.ma.MaskedArray) and np.ma.is_masked(x):
        raise TypeError(f"{name} is a NumPy masked array, whose mask JAX would drop. Pass x.filled() and mask=.")
    if is_instance(x, "torch", "Tensor"):
        is_bfloat16 = x.dtype == sys.modules["torch"].bfloat16  # which NumPy lacks
        x = x.float().numpy(force=True).astype(jnp.bfloat16) if is_bfloat16 else x.numpy(force=True)
    if columns := _columns(x):
        return _readable(np.column_stack([any_array(f"Column {key!r} of {name}", column) for key, column in columns]))
    return _readable(_numbers(name, x))


def _columns(x: Any) -> list[tuple[object, object]]:
    """Those of a table whose library would turn dates into numbers, or numbers into objects, in converting it whole."""
    if is_instance(x, "pandas", "DataFrame") and not _NUMBERS.issuperset(x.dtypes):
        return list(x.items())
    if is_instance(x, "polars", "DataFrame"):
        return list(x.to_dict().items())
    if is_instance(x, "pyarrow", "Table"):
        return [(key, column.combine_chunks()) for key, column in zip(x.column_names, x.columns, strict=True)]
    return []


def _numbers(name: str, x: Any) -> np.ndarray:
    try:
        found = np.asarray(x)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths. Pad them to one length, and pass mask=.") from None
    if found.dtype.kind in "biufc" or (found.dtype.kind == "V" and jnp.issubdtype(found.dtype, jnp.number)):  # bfloat16
        return found
    if found.dtype.kind in "SUT" or (found.dtype == object and any(isinstance(v, str | bytes) for v in found.flat)):
        raise TypeError(
            f"{name} holds text. Leave it out, or encode it as numbers: np.unique(x, return_inverse=True)[1] gives "
            "class indices, and pandas.get_dummies gives features."
        )
    if found.dtype != object:
        raise TypeError(f"{name} must hold numbers, but its dtype is {found.dtype}. Convert it.")
    try:
        missing = sys.modules["pandas"].isna(found) if "pandas" in sys.modules else False
        return np.where(missing, np.nan, found).astype(float)
    except (TypeError, ValueError):
        raise TypeError(
            f"{name} must be an array of numbers, but is a {type(x).__name__} that does not convert to floats. "
            + ("Stack its rows, or leave out what is not a number." if found.ndim else "Check the arguments' order.")
        ) from None


def _readable(x: np.ndarray) -> np.ndarray:
    """In this machine's byte order, and as floats if they are integers that would wrap around in JAX's 32 bits."""
    x = x.astype(np.float64 if x.dtype.type is np.longdouble else x.dtype.newbyteorder("="), copy=False)
    return x.astype(np.float64) if x.dtype.kind in "iu" and _would_wrap(x) else x


def _would_wrap(x: np.ndarray) -> bool:
    held = jax.dtypes.canonicalize_dtype(x.dtype)
    return held != x.dtype and bool((x.astype(held) != x).any())


def require_same_order(*trees: PyTree) -> None:
    """Raise for pandas objects with the same labels in different orders, since arrays pair up by position."""
    seen: list[list[Any]] = [[], []]
    for x in jax.tree.leaves(trees) if "pandas" in sys.modules else ():
        if isinstance(x, jax.Array | np.ndarray) or not is_instance(x, "pandas", "Series", "DataFrame"):
            continue
        for labels, others, axis in zip(x.axes, seen, ("index", "columns"), strict=False):
            if any(map(labels.equals, others)):
                continue
            if any(len(labels) == len(o) and labels.isin(o).all() and o.isin(labels).all() for o in others):
                raise ValueError(
                    f"Two pandas objects have the same labels in their {axis}, in different orders. To pair them by "
                    f"label, use y.reindex({axis}=x.{axis}). To pair them by position, pass .to_numpy()."
                )
            others.append(labels)


def headers_of(tree: PyTree) -> list[Any]:
    """The pandas tables in a tree without their rows, for `require_same_order` to hold later ones to."""
    return [x.iloc[:0] for x in jax.tree.leaves(tree) if is_instance(x, "pandas", "DataFrame")]


def in_native_order(tree: Params) -> Params:
    """With its NumPy arrays in this machine's byte order, which JAX takes for granted once it knows their shapes."""

    def is_swapped(x: object) -> bool:
        return isinstance(x, np.ndarray) and not x.dtype.isnative

    if not any(map(is_swapped, jax.tree.leaves(tree))):
        return tree
    return jax.tree.map(lambda x: _readable(x) if is_swapped(x) else x, tree)
