"""Penalties on parameter trees, as sums of summands."""

import dataclasses
import functools
from collections import Counter
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import is_concrete, promoted, working_dtype
from jaxobj.inputs.conversion import as_array, in_native_order
from jaxobj.inputs.domains import NON_NEGATIVE
from jaxobj.inputs.names import function_name, shown
from jaxobj.inputs.trees import partition_trained
from jaxobj.inputs.types import ArrayLike, Numeric, Params, PenaltyFunction, PyTree
from jaxobj.numerics.sums import dot
from jaxobj.penalties.kinds import Kind
from jaxobj.penalties.leaves import leaves_of
from jaxobj.penalties.placed import Placed, non_negative
from jaxobj.penalties.selection import path_of
from jaxobj.penalties.summand import Summand
from jaxobj.penalties.weights import weights


class _Text(str):
    """A string that a prompt or a notebook shows as plain text, without quotes."""

    def __repr__(self) -> str:
        return str(self)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Penalty:
    """`penalty(params) -> scalar`. Made by `l1`, `l2`, `elastic_net`, `group_lasso` or `bounds`.

    It adds to other penalties and to any `params -> scalar` with `+`, and scales with `*`.

    Args:
        params: the model's parameters, as any pytree.

    Returns: the penalty's value, a scalar.

    >>> penalty = 2 * jo.l1(0.5) + jo.l2(1.0)
    >>> float(penalty(np.array([3.0, -4.0])))
    32.0
    """

    summands: tuple[Summand, ...] = ()
    functions: tuple[PenaltyFunction, ...] = jax.tree.static(default=())
    multipliers: tuple[Numeric, ...] | None = None  # of the functions

    __array_ufunc__ = None  # so that a NumPy number leaves `*` to this class

    def __call__(self, params: PyTree) -> Array:
        values = [_as_scalar(fn, params) for fn in self.functions]
        if self.multipliers is not None:
            values = [dot([non_negative(c, working_dtype(*values)) for c in self.multipliers], values)]
        if self.summands:
            values.append(self.placed(params).value(in_native_order(partition_trained(params)[0])))
        return functools.reduce(jnp.add, promoted(*values)) if values else jnp.zeros((), jnp.float32)

    def __add__(self, other: PenaltyFunction | Literal[0]) -> "Penalty":
        if isinstance(other, int) and other == 0:  # The start of sum().
            return self
        first, second = as_penalty(self), as_penalty(other)
        multipliers = first._each + second._each if first.multipliers or second.multipliers else None
        return Penalty(first.summands + second.summands, first.functions + second.functions, multipliers)

    __radd__ = __add__

    def __mul__(self, factor: ArrayLike) -> "Penalty":
        """Every strength and plain function times a factor of at least 0. Bounds stay as they are."""
        penalty, c = as_penalty(self), as_strength("A penalty's multiplier", factor)

        def scaled(x: Numeric) -> Numeric:
            if is_concrete((c, x)):
                return float(c) * float(x)
            return jnp.multiply(*(non_negative(y, working_dtype(c, x)) for y in (c, x)))

        summands = tuple(dataclasses.replace(s, kind=s.kind.at(scaled(s.kind.strength))) for s in penalty.summands)
        return Penalty(summands, penalty.functions, tuple(map(scaled, penalty._each)) or None)

    __rmul__ = __mul__

    @property
    def _each(self) -> tuple[Numeric, ...]:
        return self.multipliers or (1.0,) * len(self.functions)

    @property
    def plain(self) -> "Penalty":
        """The plain functions alone."""
        return dataclasses.replace(self, summands=())

    def __repr__(self) -> str:
        return " + ".join([*map(str, self.summands), *self._names()]) or "no penalty"

    def _names(self) -> list[str]:
        named = zip(map(shown, self._each), map(function_name, self.functions), strict=True)
        return [name if c == "1" else f"{c} * {name}" for c, name in named]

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
        known: dict[int, list[bool]] = {}
        found = [pair for summand in self.summands for pair in summand.on(params, known)]
        return Placed.of(found, partition_trained(params)[0])

    def prox(self, params: Params, step: ArrayLike) -> Params:
        """The proximal map, with exact zeros. A penalty with a plain function in it has none.

        Args:
            params: the model's parameters.
            step: a scalar of at least 0.

        Returns: the tree x, like `params`, that minimises step · penalty(x) + ‖x − params‖²/2.

        >>> jo.l1(1.0).prox(np.array([3.0, 0.25]), 0.5).tolist()
        [2.5, 0.0]
        """
        if functions := as_penalty(self).functions:
            raise ValueError(
                f"{function_name(functions[0])} is a plain function, which has no proximal map. Call prox on the "
                "other terms, or use jo.proximal or jo.minimize, which take its gradient."
            )
        length, (floats, others) = as_strength("step", step), partition_trained(params)
        for i, penalty in self.placed(params).per_leaf(floats).items():
            given = in_native_order(floats[i])
            (w,) = promoted(given)
            floats[i] = penalty.prox(w, non_negative(length, w.dtype)).astype(
                jax.dtypes.canonicalize_dtype(given.dtype)
            )
        return others.combine(floats)

    def describe(self, params: PyTree) -> str:
        """Which terms take which arrays.

        Args:
            params: the model's parameters.

        Returns: a table as text, with a line for each trained array.

        >>> jo.l2(0.1).describe({"w": np.ones((3, 2)), "b": np.ones(2)})
        b  (2,)    -
        w  (3, 2)  l2(0.1)
        """
        penalty, rows = as_penalty(self), []
        taken = [(s, {i for _, places in s.on(params, {}) for i in places}) for s in penalty.summands]
        leaves = list(leaves_of(params))
        for i, leaf in enumerate(leaves[place] for place in partition_trained(params)[1].places):
            terms = [str(dataclasses.replace(s, select=weights)) for s, places in taken if i in places]
            rows.append((path_of(leaf) or "(the array)", str(leaf.value.shape), " + ".join(terms) or "-"))
        rows += [("(the tree)", "", name) for name in penalty._names()]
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
    if not callable(penalty) or getattr(penalty, "__module__", "") == "jaxobj.penalties.makers":
        raise TypeError(f"A penalty is jo.l2(0.01) or the like, or a function of params, but got {penalty!r}.")
    return Penalty(functions=(penalty,))


def as_strength(name: str, given: ArrayLike) -> Numeric:
    x = as_array(name, given)
    if np.ndim(x):
        raise ValueError(f"{name} must be a scalar, but has shape {np.shape(x)}. For several, use jax.vmap.")
    NON_NEGATIVE.require(name, x)
    return float(x) if is_concrete(x) else x
