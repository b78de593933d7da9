"""One term of a penalty: a kind, a strength and a choice of leaves."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.inputs.arrays import Data, Tree, is_concrete, promoted
from jaxobj.inputs.domains import NON_NEGATIVE, nan_unless
from jaxobj.inputs.names import shown
from jaxobj.penalties.leaves import leaves_of
from jaxobj.penalties.selection import Select, name_of, path_of
from jaxobj.penalties.shrinkage import norm
from jaxobj.penalties.weights import weights


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Term:
    strength: Data
    kind: str = jax.tree.static()
    select: Select = jax.tree.static()
    axis: tuple[int, ...] = jax.tree.static(default=())

    def __str__(self) -> str:
        axis = f", axis={self.axis[0] if len(self.axis) == 1 else self.axis}" if self.axis else ""
        select = "" if self.select is weights else f", select={name_of(self.select)}"
        return f"{self.kind}({shown(self.strength)}{axis}{select})"

    def checked_strength(self, dtype: Any) -> Array:
        return non_negative(self.strength, dtype)

    def axes_of(self, w: Array) -> tuple[int, ...]:
        return tuple(sorted({axis % w.ndim for axis in self.axis}))

    def size(self, w: Array) -> Array:
        """The term's value on one array at strength 1."""
        return (w * w if self.kind == "l2" else norm(w, self.axes_of(w))).sum()


def non_negative(x: Data, dtype: Any) -> Array:
    """`x`, which was checked if it was concrete, and is otherwise NaN if it is out of range."""
    value = jnp.asarray(x, dtype)
    return value if is_concrete(x) else nan_unless(NON_NEGATIVE.contains(value), value)


@functools.partial(jax.jit, static_argnums=1)
def value_of(terms: list[Term], places: tuple[tuple[int, ...], ...], arrays: dict[int, Array]) -> Array:
    """The sum of terms that each take the arrays at their `places`."""
    arrays = dict(zip(arrays, promoted(*arrays.values()), strict=True))
    sizes = [
        functools.reduce(jnp.add, [term.size(arrays[i]) for i in at]) for term, at in zip(terms, places, strict=True)
    ]
    values = [term.checked_strength(size.dtype) * size for term, size in zip(terms, sizes, strict=True)]
    return functools.reduce(jnp.add, values)


def require_axes(term: Term, flags: list[bool], params: Tree) -> None:
    for flag, leaf in zip(flags, leaves_of(params), strict=True):
        if flag and any(not -leaf.value.ndim <= axis < leaf.value.ndim for axis in term.axis):
            raise ValueError(
                f"{term} takes {path_of(leaf)!r}, whose shape {leaf.value.shape} has no such axis. Change axis=, "
                "or leave the array out with select=."
            )
