"""Pictures against the strength of a penalty."""

from collections.abc import Sequence
from typing import Protocol

import jax
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from jaxobj.inputs.arrays import is_array
from jaxobj.inputs.domains import POSITIVE
from jaxobj.inputs.types import ArrayLike
from jaxobj.penalties.leaves import leaves_of, unboxed
from jaxobj.penalties.selection import path_of, selected
from jaxobj.penalties.weights import weights
from jaxobj.plot.style import BLUE, GREEN, RED, finish, new_axes, styles
from jaxobj.training.paths.path import Path

_NAMED_PATHS = 10


def path(
    strengths: Path | ArrayLike,
    coefficients: ArrayLike | None = None,
    *,
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Coefficients against penalty strength. The ten that grow largest are in colour, and named.

    Args:
        strengths: a `Path`, or a vector of S strengths above 0.
        coefficients: of shape (S, ...). For a `Path` the default is the arrays that `jo.weights` takes.
        names: one for each coefficient.
        ax: the axes to draw on, new by default.

    Returns: the axes.

    >>> ax = plot.path([1.0, 0.1], [[0.0, 0.5], [0.9, 1.4]], names=["age", "dose"])
    """
    if isinstance(strengths, Path):
        if coefficients is None:
            coefficients, own = _weights_along(strengths)
            names = own if names is None else names
        strengths = strengths.strengths
    elif coefficients is None:
        raise TypeError("Pass what jo.path returned, or strengths and their coefficients.")
    strengths, coefficients = np.asarray(strengths, float), np.asarray(coefficients, float)
    if strengths.ndim != 1 or coefficients.shape[:1] != strengths.shape:
        raise ValueError(
            f"coefficients has shape {coefficients.shape}, but needs a row per strength: {strengths.shape}."
        )
    POSITIVE.require("strengths", strengths, advice=" They go on a log axis.")
    order = strengths.argsort()
    strengths, coefficients = strengths[order], coefficients[order].reshape(len(order), -1)
    if names is not None and len(names) != coefficients.shape[1]:
        raise ValueError(f"There are {len(names)} names for {coefficients.shape[1]} coefficients.")
    ranked = np.argsort(-np.abs(coefficients).max(0), kind="stable")
    ax, labels = ax or new_axes(), {}
    ax.plot(strengths, coefficients[:, ranked[_NAMED_PATHS:]], color="0.8", linewidth=0.8)
    for i, style in zip(ranked[:_NAMED_PATHS], styles(), strict=False):
        labels[ax.plot(strengths, coefficients[:, i], **style)[0]] = f"{i}" if names is None else list(names)[i]
    ax.set_xscale("log")
    return finish(ax, "penalty strength", "coefficient", labels, loc="center left", bbox_to_anchor=(1, 0.5))


def _weights_along(path: Path) -> tuple[np.ndarray, list[str]]:
    first = jax.tree.map(lambda x: x[0] if is_array(x) else x, path.params)
    taken = zip(leaves_of(path.params), selected(weights, first), strict=True)
    arrays = {path_of(unboxed(leaf)): np.asarray(leaf.value) for leaf, flag in taken if flag}
    names = [f"{name}{list(index)}" for name, x in arrays.items() for index in np.ndindex(x.shape[1:])]
    return np.hstack([x.reshape(len(x), -1) for x in arrays.values()]), names


class HeldOutCurve(Protocol):
    """What `jo.cross_validate` returns."""

    @property
    def strengths(self) -> ArrayLike: ...
    @property
    def mean(self) -> ArrayLike: ...
    @property
    def standard_error(self) -> ArrayLike: ...
    @property
    def best(self) -> ArrayLike: ...
    @property
    def one_se(self) -> ArrayLike: ...


def cross_validation(result: HeldOutCurve, *, ax: Axes | None = None) -> Axes:
    """The held-out loss against penalty strength, with bars of one standard error and both chosen strengths.

    A strength with no finite loss leaves a gap, and a cross on the axis. A strength of 0 has its own place there.

    Args:
        result: a `CrossValidation`.
        ax: the axes to draw on, new by default.

    Returns: the axes.

    >>> ridge = jo.objective(lambda w, x: x @ w, jo.squared_error, penalty=jo.l2(1.0), reduction="sum")
    >>> batch = np.ones((3, 1)), np.array([1.0, 2.0, 3.0])
    >>> found = jo.cross_validate(ridge, np.zeros(1), batch, strengths=[2.0, 0.1], folds="leave-one-out")
    >>> ax = plot.cross_validation(found)
    """
    if not hasattr(result, "one_se"):
        raise TypeError(f"Pass what jo.cross_validate returned, not a {type(result).__name__}.")
    curve = np.array([result.strengths, result.mean, result.standard_error], float)
    strengths, mean, error = curve[:, curve[0].argsort()]
    ax, known = ax or new_axes(), np.isfinite(mean)
    if (strengths > 0).all():
        ax.set_xscale("log")
    elif (strengths > 0).any():
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(strengths[strengths > 0].min())), linscale=0.5)
    (line,) = ax.plot(strengths, np.where(known, mean, np.nan), color=BLUE, marker="o", markersize=3, linewidth=1)
    barred = known & np.isfinite(error)
    low, high = mean[barred] - error[barred], mean[barred] + error[barred]
    ax.vlines(strengths[barred], low, high, color=BLUE, alpha=0.4, linewidth=1)
    labels: dict[Artist, str] = {line: "mean ± standard error" if barred.any() else "mean"}
    for name, chosen, colour, dash in ("best", result.best, RED, "--"), ("one_se", result.one_se, GREEN, ":"):
        if np.isfinite(strength := float(np.asarray(chosen))):
            labels[ax.axvline(strength, color=colour, linestyle=dash)] = f"{name}, {strength:.3g}"
    if not known.all():
        missing, on_axis = strengths[~known], ax.get_xaxis_transform()
        labels[ax.plot(missing, 0 * missing, "x", color="0.3", transform=on_axis, clip_on=False)[0]] = "no result"
    return finish(ax, "penalty strength", "held-out loss", labels)
