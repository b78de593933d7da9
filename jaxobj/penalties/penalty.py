"""Penalties on parameter trees, as sums of summands."""

import dataclasses
import functools
from collections import Counter
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import is_concrete, promoted
from jaxobj.inputs.conversion import as_array, in_native_order
from jaxobj.inputs.domains import NON_NEGATIVE
from jaxobj.inputs.names import function_name
from jaxobj.inputs.trees import partition_trained
from jaxobj.inputs.types import ArrayLike, Numeric, Params, PenaltyFunction, PyTree
from jaxobj.penalties.kinds import L1, L2, GroupLasso, Kind
from jaxobj.penalties.leaves import leaves_of
from jaxobj.penalties.placed import Placed, non_negative
from jaxobj.penalties.selection import Select, path_of, selected
from jaxobj.penalties.summand import Summand
from jaxobj.penalties.weights import weights


class _Text(str):
    """A string that a prompt or a notebook shows as plain text, without quotes."""

    def __repr__(self) -> str:
        return str(self)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Penalty:
    """A function of a parameter tree. It adds with `+` to other penalties and to any `params -> scalar`."""

    summands: tuple[Summand, ...] = ()
    functions: tuple[PenaltyFunction, ...] = jax.tree.static(default=())

    def __call__(self, params: PyTree) -> Array:
        values = [_as_scalar(fn, params) for fn in self.functions]
        if self.summands:
            values.append(self.placed(params).value(in_native_order(partition_trained(params)[0])))
        return functools.reduce(jnp.add, promoted(*values)) if values else jnp.zeros((), jnp.float32)

    def __add__(self, other: PenaltyFunction | Literal[0]) -> "Penalty":
        if isinstance(other, int) and other == 0:  # The start of sum().
            return self
        first, second = as_penalty(self), as_penalty(other)
        return Penalty(first.summands + second.summands, first.functions + second.functions)

    __radd__ = __add__

    def __repr__(self) -> str:
        return " + ".join([*map(str, self.summands), *map(function_name, self.functions)]) or "no penalty"

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "terms" in state:  # format 1
            state["summands"] = tuple(term.summand for term in state.pop("terms"))
        vars(self).update(state)

    @property
    def is_empty(self) -> bool:
        return not self.summands and not self.functions

    def effect(self, params: PyTree) -> Counter:
        """What the penalty does to these parameters, as far as can be known while tracing, to compare with `==`."""

        def known(kind: Kind) -> tuple:
            numbers, structure = jax.tree.flatten(kind)
            return structure, *(np.asarray(x, np.float32).tobytes() if is_concrete(x) else None for x in numbers)

        placed = self.placed(params)
        return Counter(
            [*zip(map(known, placed.kinds), placed.places, strict=True), *map(function_name, self.functions)]
        )

    def placed(self, params: PyTree) -> Placed:
        """The summands on these parameters. Plain functions are left out."""
        floats, others = partition_trained(params)
        found: dict[int, tuple[int, ...]] = {}
        for summand in self.summands:
            if id(summand.select) not in found:
                flags = selected(summand.select, params)
                found[id(summand.select)] = tuple(k for k, i in enumerate(others.places) if flags[i])
            for k in found[id(summand.select)] if summand.kind.axes else ():
                if not all(-floats[k].ndim <= axis < floats[k].ndim for axis in summand.kind.axes):
                    raise ValueError(
                        f"{summand} takes {path_of(list(leaves_of(params))[others.places[k]])!r}, whose shape "
                        f"{floats[k].shape} has no such axis. Change axis=, or leave the array out with select=."
                    )
        return Placed(tuple(s.kind for s in self.summands), tuple(found[id(s.select)] for s in self.summands))

    def prox(self, params: Params, step: ArrayLike) -> Params:
        """The tree x that minimises step · penalty(x) + ‖x − params‖²/2, with exact zeros."""
        if functions := as_penalty(self).functions:
            raise ValueError(
                f"{function_name(functions[0])} is a plain function, which has no proximal map. Call prox on the "
                "other terms, or use jo.proximal or jo.minimize, which take its gradient."
            )
        length, (floats, others) = _scalar("step", step), partition_trained(params)
        for i, penalty in self.placed(params).per_leaf(floats).items():
            given = in_native_order(floats[i])
            (w,) = promoted(given)
            floats[i] = penalty.prox(w, non_negative(length, w.dtype)).astype(
                jax.dtypes.canonicalize_dtype(given.dtype)
            )
        return others.combine(floats)

    def describe(self, params: PyTree) -> str:
        """A table of the trained arrays in `params`, with the terms that take each."""
        penalty, rows = as_penalty(self), []
        placed, leaves = penalty.placed(params), list(leaves_of(params))
        for i, leaf in enumerate(leaves[place] for place in partition_trained(params)[1].places):
            terms = [
                str(Summand(kind)) for kind, places in zip(placed.kinds, placed.places, strict=True) if i in places
            ]
            rows.append((path_of(leaf) or "(the array)", str(leaf.value.shape), " + ".join(terms) or "-"))
        rows += [("(the tree)", "", function_name(fn)) for fn in penalty.functions]
        paths, shapes = (max((len(row[k]) for row in rows), default=0) for k in (0, 1))
        return _Text("\n".join(f"{path:{paths}}  {shape:{shapes}}  {terms}" for path, shape, terms in rows))


def _as_scalar(fn: PenaltyFunction, params: PyTree) -> Any:
    value = fn(params)
    if np.ndim(value):
        raise ValueError(f"The penalty {function_name(fn)} returned shape {np.shape(value)}. Sum it to a scalar.")
    return value


def as_penalty(penalty: object) -> Penalty:
    """A subclass may compute anything, so like any other callable it counts as a plain function."""
    if type(penalty) is Penalty:
        return penalty
    if penalty is None:
        return Penalty()
    if not callable(penalty) or penalty in (l1, l2, elastic_net, group_lasso):
        raise TypeError(f"A penalty is jo.l2(0.01) or the like, or a function of params, but got {penalty!r}.")
    return Penalty(functions=(penalty,))


def _scalar(name: str, given: ArrayLike) -> Numeric:
    x = as_array(name, given)
    if np.ndim(x):
        raise ValueError(f"{name} must be a scalar, but has shape {np.shape(x)}. For several, use jax.vmap.")
    NON_NEGATIVE.require(name, x)
    return float(x) if is_concrete(x) else x


def _single(kind: type[Kind], strength: ArrayLike, select: Select, axis: tuple[int, ...] = ()) -> Penalty:
    return Penalty((Summand(kind(_scalar(f"The {kind.name} strength", strength), axis), select),))


def l1(strength: ArrayLike, *, select: Select = weights) -> Penalty:
    """λ Σ|w|, which makes weights exactly zero under `proximal` or `minimize`.

    `select` is a glob on the path, a list of globs, a boolean tree, or a function from the parameters to such a tree.

    >>> float(l1(0.5)({"w": np.array([3.0, -4.0]), "b": np.array([9.0])}))
    3.5
    """
    return _single(L1, strength, select)


def l2(strength: ArrayLike, *, select: Select = weights) -> Penalty:
    """λ Σ w², with no factor of ½.

    >>> float(l2(1.0)(np.array([3.0, 4.0])))
    25.0
    """
    return _single(L2, strength, select)


def elastic_net(*, l1: ArrayLike, l2: ArrayLike, select: Select = weights) -> Penalty:
    """λ₁ Σ|w| + λ₂ Σ w².

    >>> elastic_net(l1=0.1, l2=0.01)
    l1(0.1) + l2(0.01)
    """
    return _single(L1, l1, select) + _single(L2, l2, select)


def group_lasso(strength: ArrayLike, *, axis: int | tuple[int, ...], select: Select = weights) -> Penalty:
    """λ Σ ‖w‖₂ with the norm taken along `axis`, which makes whole groups zero.

    For a kernel of shape (inputs, outputs), `axis=1` drops inputs and `axis=0` drops outputs.

    >>> float(group_lasso(1.0, axis=1)(np.array([[3.0, 4.0], [0.0, 0.0]])))
    5.0
    """
    axes = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    if not axes or not all(isinstance(a, int | np.integer) for a in axes):
        raise ValueError(f"axis must be an integer or a tuple of them, but is {axis!r}.")
    return _single(GroupLasso, strength, select, tuple(map(int, axes)))
