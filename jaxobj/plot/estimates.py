"""The picture of a fit's estimates and how sure they are."""

import contextlib
from collections.abc import Sequence
from typing import Protocol

import numpy as np
from matplotlib.axes import Axes

from jaxobj.inputs.arrays import is_floating
from jaxobj.inputs.types import PyTree
from jaxobj.penalties.leaves import leaves_of
from jaxobj.penalties.selection import entry_names, selected
from jaxobj.penalties.weights import weights
from jaxobj.plot.style import BLUE, finish, half_width, new_axes, percent

_MOST_ROWS = 60


class Estimates(Protocol):
    """What `jo.covariance` returns: two trees of one structure, where what was held fixed has an error of 0."""

    @property
    def params(self) -> PyTree: ...
    @property
    def standard_errors(self) -> PyTree: ...


def coefficients(
    covariance: Estimates, *, names: Sequence[str] | None = None, level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """Each estimate with its Gaussian interval. Leaves that were held fixed are left out.

    Of more than 60 estimates, it draws the 60 that are most standard errors from 0.

    Args:
        covariance: a `Covariance`.
        names: one for each estimate, in leaf order. It may instead have one for each entry of the arrays that
            `jo.weights` takes, or of the only array of that size, and then only those are drawn.
        level: the probability of each interval.
        ax: the axes to draw on, new by default.

    Returns: the axes.

    >>> mean = jo.objective(lambda m, _: m, jo.squared_error)
    >>> ax = plot.coefficients(jo.covariance(mean, 2.0, (None, np.array([1.0, 2.0, 3.0]))), names=["mean"])
    """
    if not hasattr(covariance, "standard_errors"):
        raise TypeError(f"Pass what jo.covariance returned, not a {type(covariance).__name__}.")
    reach, (values, errors, leaves, labels) = half_width(level), _entries(covariance)
    rows = np.arange(len(values)) if names is None else _named(covariance.params, leaves, len(names))
    if names is not None:
        labels[rows] = [str(name) for name in names]
    count = len(rows)
    with np.errstate(divide="ignore", invalid="ignore"):
        rows = np.sort(rows[np.argsort(-np.abs(values[rows] / errors[rows]), kind="stable")[:_MOST_ROWS]])
    values, errors, places = values[rows], errors[rows], np.arange(len(rows))
    ax, bounded = ax or new_axes(height=max(2, 0.9 + 0.22 * len(rows))), np.isfinite(errors)
    ax.axvline(0, color="0.4", linestyle="--", linewidth=1)
    ax.plot(values, places, "o", color=BLUE, markersize=4)
    ax.hlines(places[bounded], *(values[bounded] + side * reach * errors[bounded] for side in (-1, 1)), color=BLUE)
    for place in places[~bounded]:  # A bare dot would look certain.
        ax.axhline(place, color=BLUE, linestyle=":", linewidth=1)
    ax.set_yticks(places, labels[rows].tolist(), parse_math=False, usetex=False)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    shown = "" if count == len(rows) else f"the {len(rows)} of {count} that are most standard errors from 0"
    return finish(ax, f"estimate, with its {percent(level)} interval", shown, {})


def _entries(covariance: Estimates) -> list[np.ndarray]:
    """For each estimated entry: its value, its standard error, the number of its leaf, and its name."""
    params, found = covariance.params, []
    errors = {leaf.path: leaf.value for leaf in leaves_of(covariance.standard_errors)}
    for k, leaf in enumerate(leaves_of(params)):
        if (is_floating(leaf.value) or isinstance(leaf.value, float)) and np.any(errors.get(leaf.path, 0)):
            value, error = (np.asarray(x, float) for x in (leaf.value, errors[leaf.path]))
            names = np.array(entry_names(leaf), object)
            found.append((value.ravel(), error.ravel(), np.full(value.size, k), names))
    if not found:
        raise ValueError("Every standard error is 0, so there is nothing to draw. Check jo.covariance's select=.")
    return [np.concatenate(column) for column in zip(*found, strict=True)]


def _named(params: PyTree, leaves: np.ndarray, count: int) -> np.ndarray:
    """Which entries this many names are for, given each one's leaf."""
    if count == len(leaves):
        return np.arange(count)
    with contextlib.suppress(ValueError):  # jo.weights refuses a tree whose leaves it cannot tell apart.
        if (is_weight := np.array(selected(weights, params))[leaves]).sum() == count:
            return np.flatnonzero(is_weight)
    if (fits := np.bincount(leaves)[leaves] == count).sum() == count:
        return np.flatnonzero(fits)
    raise ValueError(
        f"There are {count} names for {len(leaves)} estimates. Name every estimate, in leaf order, or only the weights."
    )
