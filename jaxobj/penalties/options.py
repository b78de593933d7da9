"""An option that may differ between a tree's leaves: one value for all, or a tree of values."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax

from jaxobj.inputs.arrays import is_concrete, is_key
from jaxobj.inputs.conversion import as_array, is_list_of_numbers
from jaxobj.inputs.domains import Domain
from jaxobj.inputs.names import shown
from jaxobj.inputs.types import Numeric, PyTree

_Path = tuple[str, ...]


def _path(keys: tuple) -> _Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Option:
    """Values by path. A list of numbers is one array, unless the parameters have a list or a tuple there too."""

    values: list[Numeric]
    paths: tuple[_Path, ...] = jax.tree.static()
    gaps: tuple[tuple[int, ...] | None, ...] = jax.tree.static()  # where each list holds None, if it is a list

    @classmethod
    def of(cls, name: str, tree: PyTree, domain: Domain) -> "Option":
        values, paths, gaps = [], [], []
        for keys, x in jax.tree.leaves_with_path(tree, is_list_of_numbers):
            is_numeric = isinstance(x, int | float) or is_list_of_numbers(x) or hasattr(type(x), "__array__")
            if keys and (is_key(x) or not is_numeric):  # A module has settings and keys among its leaves.
                continue
            label, missing = name + jax.tree_util.keystr(keys), None
            if isinstance(x, list):
                missing, x = tuple(i for i, item in enumerate(x) if item is None), [0 if v is None else v for v in x]
            value = as_array(label, x)
            domain.require(label, value)
            values.append(np.array(value) if isinstance(value, np.ndarray) else value)
            paths.append(_path(keys))
            gaps.append(missing)
        return cls(values, tuple(paths), tuple(gaps))

    def _items(self, sequences: set[_Path]) -> Iterator[tuple[_Path, Any]]:
        values: list[Any] = self.values
        for value, path, gaps in zip(values, self.paths, self.gaps, strict=True):
            if gaps is not None and path in sequences:
                yield from (
                    ((*path, str(i)), x)
                    for i, x in enumerate(np.asarray(value) if is_concrete(value) else value)
                    if i not in gaps
                )
            elif gaps:
                raise ValueError(
                    "None stands for a leaf without a value, and not for an entry of an array. Give a number."
                )
            else:
                yield path, value

    def on(self, name: str, params: PyTree) -> tuple[Numeric | None, dict[int, Numeric]]:
        """The value for all leaves if there is one, and the others by their places among the leaves."""

        def is_absent(x: object) -> bool:  # as in the trees that an optimizer sees
            return x is None or isinstance(x, optax.MaskedNode)

        nodes = jax.tree.leaves_with_path(params, is_absent)
        sequences = {_path(keys[:i]) for keys, _ in nodes for i, key in enumerate(keys) if hasattr(key, "idx")}
        given = dict(self._items(sequences))
        if () in given:
            return given[()], {}
        paths = [(_path(keys), is_absent(x)) for keys, x in nodes]
        known = {path[:i] for path, _ in paths for i in range(len(path) + 1)}
        absent = {path for path, flag in paths if flag}
        for path in given:
            if path not in known and not any(path[:i] in absent for i in range(len(path))):
                raise ValueError(
                    f"{name} has a value at {'/'.join(path)!r}, where the parameters have nothing. Give it their "
                    "structure, with None where a leaf has no value, or pass one array for all."
                )
        leaves = [path for path, flag in paths if not flag]
        return None, {
            i: given[path[:k]] for i, path in enumerate(leaves) for k in range(len(path) + 1) if path[:k] in given
        }

    def __str__(self) -> str:
        is_scalar = self.paths == ((),) and not np.ndim(self.values[0])
        return shown(self.values[0]) if is_scalar else "<array>" if self.paths == ((),) else "<tree>"
