"""The functions that make penalties."""

from typing import Any

import numpy as np

from jaxobj.inputs.arrays import is_concrete
from jaxobj.inputs.conversion import as_array
from jaxobj.inputs.domains import Domain
from jaxobj.inputs.types import ArrayLike, PyTree
from jaxobj.penalties.kinds import L1, L2, Bounds, GroupLasso, Kind
from jaxobj.penalties.options import Option
from jaxobj.penalties.penalty import Penalty, as_strength
from jaxobj.penalties.selection import Select
from jaxobj.penalties.summand import Summand
from jaxobj.penalties.weights import weights

_DOMAINS = {
    "factors": Domain(lambda x: x >= 0, "at least 0"),
    "center": Domain(lambda x: abs(x) < np.inf, "finite"),
    "lower": Domain(lambda x: x < np.inf, "a number or -inf"),
    "upper": Domain(lambda x: x > -np.inf, "a number or inf"),
}


def _single(kind: Kind, select: Select, **given: PyTree) -> Penalty:
    options = {name: Option.of(name, x, _DOMAINS[name]) for name, x in given.items() if x is not None}
    return Penalty((Summand(kind, select, options or None),))


def l1(strength: ArrayLike, *, select: Select = weights, factors: PyTree = None, center: PyTree = None) -> Penalty:
    """λ Σ f·|w − center|, which makes exact zeros, or ties with the centre, under `proximal` or `minimize`.

    Args:
        strength: λ, a scalar of at least 0.
        select: which arrays to take: a glob on the path, a list of globs, a boolean tree, or a function from the
            parameters to such a tree.
        factors: f, 1 by default. 0 leaves an entry free, and inf holds it at the centre. It is one value for every
            selected leaf, or a tree like the parameters with None where a leaf has none. An array has its leaf's
            shape, or that rank with axes of length 1.
        center: 0 by default, and given in the same way.

    Returns: a `Penalty`.

    >>> float(jo.l1(0.5)({"w": np.array([3.0, -4.0]), "b": np.array([9.0])}))
    3.5
    """
    return _single(L1(as_strength("The l1 strength", strength)), select, factors=factors, center=center)


def l2(strength: ArrayLike, *, select: Select = weights, factors: PyTree = None, center: PyTree = None) -> Penalty:
    """λ Σ f·(w − center)², with no factor of ½.

    Args:
        strength, select, factors, center: as in `l1`.

    Returns: a `Penalty`.

    >>> float(jo.l2(1.0)(np.array([3.0, 4.0])))
    25.0
    """
    return _single(L2(as_strength("The l2 strength", strength)), select, factors=factors, center=center)


def elastic_net(
    *, l1: ArrayLike, l2: ArrayLike, select: Select = weights, factors: PyTree = None, center: PyTree = None
) -> Penalty:
    """λ₁ Σ f·|w − center| + λ₂ Σ f·(w − center)².

    Args:
        l1, l2: λ₁ and λ₂, scalars of at least 0.
        select, factors, center: as in `l1`, for both terms.

    Returns: a `Penalty`.

    >>> jo.elastic_net(l1=0.1, l2=0.01)
    l1(0.1) + l2(0.01)
    """
    first, second = L1(as_strength("The l1 strength", l1)), L2(as_strength("The l2 strength", l2))
    return _single(first, select, factors=factors, center=center) + _single(
        second, select, factors=factors, center=center
    )


def group_lasso(
    strength: ArrayLike,
    *,
    axis: int | tuple[int, ...] | None = None,
    groups: ArrayLike | None = None,
    select: Select = weights,
    factors: PyTree = None,
    center: PyTree = None,
) -> Penalty:
    """λ Σ f·‖w − center‖₂ over groups, which makes whole groups zero.

    Args:
        strength, select, center: as in `l1`.
        axis: the axis or axes along which each norm is taken. For a kernel of shape (inputs, outputs), `axis=1`
            drops inputs and `axis=0` drops outputs.
        groups: in place of `axis`, a vector with a group number, from 0, for each index of the first axis.
        factors: f, for each group. With `groups`, it has an entry for each number.

    Returns: a `Penalty`.

    >>> float(jo.group_lasso(1.0, groups=[0, 0, 1], factors=[1, 2])(np.array([3.0, 4.0, -1.0])))
    7.0
    """
    if (axis is None) == (groups is None):
        raise TypeError(
            "group_lasso takes either axis=, along which to take each norm, or groups=, an id for each index."
        )
    shape: dict[str, Any]
    if groups is None:
        axes = tuple(axis) if isinstance(axis, tuple | list) else (axis,)
        if not axes or not all(isinstance(a, int | np.integer) for a in axes):
            raise ValueError(f"axis must be an integer or a tuple of them, but is {axis!r}.")
        shape = {"axes": tuple(map(int, axes))}  # type: ignore[arg-type]
    else:
        ids = as_array("groups", list(groups) if isinstance(groups, tuple) else groups)
        if not is_concrete(ids) or np.ndim(ids) != 1 or not np.size(ids):
            raise ValueError("groups must be a vector with an id for each index of the first axis, and not traced.")
        advice = " np.unique(names, return_inverse=True)[1] numbers them."
        Domain(lambda x: (x >= 0) & (x < 2**24) & (x == np.floor(x)), "whole numbers from 0").require(
            "groups", ids, advice=advice
        )
        shape = {"ids": np.array(ids, np.int32), "count": int(np.max(ids)) + 1}
    kind = GroupLasso(as_strength("The group_lasso strength", strength), **shape)
    return _single(kind, select, factors=factors, center=center)


def bounds(lower: PyTree = -np.inf, upper: PyTree = np.inf, *, select: Select = weights) -> Penalty:
    """0 where lower ≤ w ≤ upper and inf elsewhere, which `minimize`, `path`, `fit` and `proximal` keep to.

    Args:
        lower, upper: each one value for every selected leaf, or a tree like the parameters, which selects the
            leaves that it gives a value. An array has its leaf's shape, or that rank with axes of length 1.
        select: as in `l1`.

    Returns: a `Penalty`.

    >>> jo.bounds(0.0).prox(np.array([-1.0, 2.0]), 1.0).tolist()
    [0.0, 2.0]
    """
    ends = {"lower": (lower, -np.inf), "upper": (upper, np.inf)}
    return _single(
        Bounds(0.0), select, **{k: x for k, (x, none) in ends.items() if not (isinstance(x, float) and x == none)}
    )
