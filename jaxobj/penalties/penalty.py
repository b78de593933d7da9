"""Penalties on parameter trees, as sums of terms."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import Data, Tree, as_array, is_concrete, is_floating, promoted, working_dtype
from jaxobj.inputs.domains import NON_NEGATIVE
from jaxobj.inputs.names import function_name
from jaxobj.penalties.leaves import leaves_of
from jaxobj.penalties.selection import Select, path_of, selected
from jaxobj.penalties.shrinkage import Shrinkage
from jaxobj.penalties.term import Term, non_negative, require_axes, value_of
from jaxobj.penalties.weights import weights


class _Text(str):
    """A string that a prompt or a notebook shows as plain text, without quotes."""

    def __repr__(self) -> str:
        return str(self)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Penalty:
    """A function of a parameter tree. It adds with `+` to other penalties and to any `params -> scalar`."""

    terms: tuple[Term, ...] = ()
    functions: tuple[Callable[[Tree], Array], ...] = jax.tree.static(default=())

    def __call__(self, params: Tree) -> Array:
        values = [_as_scalar(fn, params) for fn in self.functions]
        if self.terms:
            chosen = list(self._chosen(params))
            arrays = {i: x for i, x in enumerate(jax.tree.leaves(params)) if any(f[i] for _, f in chosen)}
            places = tuple(tuple(np.flatnonzero(flags).tolist()) for _, flags in chosen)
            terms = [dataclasses.replace(term, select=weights) for term in self.terms]  # A key for jit's cache.
            values.append(value_of(terms, places, arrays))
        return functools.reduce(jnp.add, promoted(*values)) if values else jnp.zeros((), jnp.float32)

    def __add__(self, other: "Penalty | Callable[[Tree], Array]") -> "Penalty":
        if isinstance(other, int) and other == 0:  # The start of sum().
            return self
        other = as_penalty(other)
        return Penalty(self.terms + other.terms, self.functions + other.functions)

    __radd__ = __add__

    def __repr__(self) -> str:
        return " + ".join([*map(str, self.terms), *map(function_name, self.functions)]) or "no penalty"

    @property
    def is_empty(self) -> bool:
        return not self.terms and not self.functions

    def effect(self, params: Tree) -> Counter:
        """What the penalty does to these parameters, as far as can be known while tracing, to compare with `==`."""
        terms = [
            (term.kind, term.axis, np.float32(term.strength) if is_concrete(term.strength) else None, *flags)
            for term, flags in self._chosen(params)
        ]
        return Counter([*terms, *map(function_name, self.functions)])

    def _chosen(self, params: Tree) -> Iterator[tuple[Term, list[bool]]]:
        found: dict[int, list[bool]] = {}
        for term in self.terms:
            if id(term.select) not in found:
                found[id(term.select)] = selected(term.select, params)
            if term.axis:
                require_axes(term, found[id(term.select)], params)
            yield term, found[id(term.select)]

    def per_leaf(self, params: Tree) -> list[Shrinkage]:
        """For each leaf, the terms on it with like ones merged. Plain functions are left out."""
        leaves = jax.tree.leaves(params)
        merged: list[dict[str, Any]] = [{} for _ in leaves]
        for term, flags in self._chosen(params):
            strength = functools.cache(term.checked_strength)
            field = term.kind.removesuffix("_lasso")
            for i in np.flatnonzero(flags):
                found, new = merged[i], strength(working_dtype(leaves[i]))
                found[field] = found[field] + new if field in found else new
                if term.axis and found.setdefault("axes", term.axes_of(leaves[i])) != term.axes_of(leaves[i]):
                    raise ValueError(
                        f"Two group lassos take {path_of(list(leaves_of(params))[i])!r} along different axes. "
                        "Overlapping groups have no exact proximal map, so keep one, or part them with select=."
                    )
        return [Shrinkage(**found) for found in merged]

    def prox(self, params: Tree, step: Data) -> Tree:
        """The tree x that minimises step · penalty(x) + ‖x − params‖²/2, with exact zeros."""
        if self.functions:
            raise ValueError(
                f"{function_name(self.functions[0])} is a plain function, which has no proximal map. Call prox "
                "on the other terms, or use jo.proximal or jo.minimize, which take its gradient."
            )
        step = _scalar("step", step)
        leaves, structure = jax.tree.flatten(params)
        for i, shrinkage in enumerate(self.per_leaf(params)):
            if shrinkage.kinks or shrinkage.l2 is not None:
                (w,) = promoted(leaves[i])
                dtype = jax.dtypes.canonicalize_dtype(leaves[i].dtype)
                leaves[i] = shrinkage.prox(w, non_negative(step, w.dtype)).astype(dtype)
        return jax.tree.unflatten(structure, leaves)

    def describe(self, params: Tree) -> str:
        """A table of the floating-point arrays in `params`, with the terms that take each."""
        chosen, rows = list(self._chosen(params)), []
        for i, leaf in enumerate(leaves_of(params)):
            if is_floating(leaf.value):
                terms = [str(dataclasses.replace(term, select=weights)) for term, flags in chosen if flags[i]]
                rows.append((path_of(leaf) or "(the array)", str(leaf.value.shape), " + ".join(terms) or "-"))
        rows += [("(the tree)", "", function_name(fn)) for fn in self.functions]
        paths, shapes = (max((len(row[k]) for row in rows), default=0) for k in (0, 1))
        return _Text("\n".join(f"{path:{paths}}  {shape:{shapes}}  {terms}" for path, shape, terms in rows))


def _as_scalar(fn: Callable[[Tree], Array], params: Tree) -> Array:
    value = fn(params)
    if np.ndim(value):
        raise ValueError(f"The penalty {function_name(fn)} returned shape {np.shape(value)}. Sum it to a scalar.")
    return value


def as_penalty(penalty: Penalty | Callable[[Tree], Array] | None) -> Penalty:
    if isinstance(penalty, Penalty):
        return penalty
    if penalty is None:
        return Penalty()
    if not callable(penalty) or penalty in (l1, l2, elastic_net, group_lasso):
        raise TypeError(f"A penalty is jo.l2(0.01) or the like, or a function of params, but got {penalty!r}.")
    return Penalty(functions=(penalty,))


def _scalar(name: str, x: Data) -> Data:
    x = as_array(name, x)
    if np.ndim(x):
        raise ValueError(f"{name} must be a scalar, but has shape {np.shape(x)}. For several, use jax.vmap.")
    NON_NEGATIVE.require(name, x)
    return float(x) if is_concrete(x) else x


def _single(kind: str, strength: Data, select: Select, axis: tuple[int, ...] = ()) -> Penalty:
    return Penalty((Term(_scalar(f"The {kind} strength", strength), kind, select, axis),))


def l1(strength: Data, *, select: Select = weights) -> Penalty:
    """λ Σ|w|, which makes weights exactly zero under `proximal` or `minimize`.

    `select` is a glob on the path, a boolean tree, or a function from the parameters to such a tree.

    >>> float(l1(0.5)({"w": np.array([3.0, -4.0]), "b": np.array([9.0])}))
    3.5
    """
    return _single("l1", strength, select)


def l2(strength: Data, *, select: Select = weights) -> Penalty:
    """λ Σ w², with no factor of ½.

    >>> float(l2(1.0)(np.array([3.0, 4.0])))
    25.0
    """
    return _single("l2", strength, select)


def elastic_net(*, l1: Data, l2: Data, select: Select = weights) -> Penalty:
    """λ₁ Σ|w| + λ₂ Σ w².

    >>> elastic_net(l1=0.1, l2=0.01)
    l1(0.1) + l2(0.01)
    """
    return _single("l1", l1, select) + _single("l2", l2, select)


def group_lasso(strength: Data, *, axis: int | tuple[int, ...], select: Select = weights) -> Penalty:
    """λ Σ ‖w‖₂ with the norm taken along `axis`, which makes whole groups zero.

    For a kernel of shape (inputs, outputs), `axis=1` drops inputs and `axis=0` drops outputs.

    >>> float(group_lasso(1.0, axis=1)(np.array([[3.0, 4.0], [0.0, 0.0]])))
    5.0
    """
    axes = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
    if not axes or not all(isinstance(a, int | np.integer) for a in axes):
        raise ValueError(f"axis must be an integer or a tuple of them, but is {axis!r}.")
    return _single("group_lasso", strength, select, tuple(map(int, axes)))
