"""Pictures of losses, training and uncertainty. Each takes an optional matplotlib `ax` and returns it.

Lines differ in dash as well as colour, and the colours are Okabe and Ito's, for colour-blind readers.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from jax.scipy.special import ndtri
from matplotlib.axes import Axes

from jaxobj.inputs.arrays import is_array
from jaxobj.inputs.domains import FRACTION, POSITIVE
from jaxobj.inputs.names import function_name
from jaxobj.inputs.types import ArrayLike
from jaxobj.penalties.leaves import leaves_of, unboxed
from jaxobj.penalties.selection import path_of, selected
from jaxobj.penalties.weights import weights
from jaxobj.training.fit import Fit
from jaxobj.training.paths.path import Path
from jaxobj.uncertainty import calibration
from jaxobj.uncertainty.ensembles import Uncertainty

__all__ = ["history", "losses", "path", "prediction", "reliability"]

_BLUE, _ORANGE = "#0072B2", "#E69F00"
_COLOURS = [_BLUE, "#D55E00", "#009E73", "#CC79A7", _ORANGE, "#56B4E9", "#000000"]
_NAMED_PATHS = 10


def _styles() -> Iterator[dict[str, Any]]:
    dashes = itertools.cycle(["-", "--", "-.", ":"])
    return ({"color": colour, "linestyle": next(dashes)} for colour in itertools.cycle(_COLOURS))


def _new_axes(columns: int = 1) -> Any:
    return plt.subplots(1, columns, figsize=(2 + 3.6 * columns, 3.6), layout="constrained")[1]


def _finish(ax: Axes, x: str, y: str, labels: Mapping[Any, Any], **legend: Any) -> Axes:
    ax.set(xlabel=x, ylabel=y)
    ax.spines[["top", "right"]].set_visible(False)
    if labels:
        # Users' names stay text: "$" starts no formula, and "_" hides no entry.
        texts = ax.legend(list(labels), ["name"] * len(labels), frameon=False, **legend).get_texts()
        for text, label in zip(texts, labels.values(), strict=True):
            text.set(text=str(label), parse_math=False, usetex=False)
    return ax


def losses(
    functions: Callable | Sequence[Callable] | Mapping[str, Callable],
    target: ArrayLike = 0.0,
    *,
    span: tuple[float, float] = (-4, 4),
    ax: Sequence[Axes] | None = None,
) -> Any:
    """Losses of one number against the prediction, and beside them their gradients. `ax` is a pair of axes.

    Wrap a loss of several parts, as in `{"Gaussian": lambda mean, y: jo.gaussian_nll((mean, 0.0), y)}`.
    """
    if isinstance(functions, Mapping):
        named = list(functions.items())
    else:
        named = [(function_name(fn), fn) for fn in ([functions] if callable(functions) else functions)]
    axes = _new_axes(2) if ax is None else ax
    if np.shape(np.array(axes, dtype=object)) != (2,):
        raise ValueError("ax must be a pair of axes, for the values and the gradients: plt.subplots(1, 2)[1].")
    grid, labels = jnp.linspace(*span, 401), {}
    for (name, fn), style in zip(named, _styles(), strict=False):
        values, slopes = jax.vmap(jax.value_and_grad(lambda p, fn=fn: fn(p, target)))(grid)
        labels[axes[0].plot(grid, values, **style)[0]] = name
        axes[1].plot(grid, slopes, **style)
    _finish(axes[0], f"prediction (target {target})", "loss", labels)
    _finish(axes[1], f"prediction (target {target})", "gradient", {})
    return axes


def history(runs: Fit | ArrayLike | Mapping[str, Fit | ArrayLike], *, ax: Axes | None = None) -> Axes:
    """The objective at each step, for a result of `fit` or a dict of them. Long runs show means of 300 spans."""
    ax = ax or _new_axes()
    labels: dict[Any, Any] = {}
    named = runs if isinstance(runs, Mapping) else {None: runs}
    for (name, run), style in zip(named.items(), _styles(), strict=False):
        values = np.asarray(run.history if isinstance(run, Fit) else run, float)
        if values.ndim != 1 or not values.size:
            raise ValueError(f"A history is one value for each step, but this has shape {values.shape}.")
        spans = np.array_split(np.stack([np.arange(len(values)), values]), min(len(values), 300), axis=1)
        (line,) = ax.plot(*np.transpose([span.mean(1) for span in spans]), **style)
        labels |= {} if name is None else {line: name}
    return _finish(ax, "step", "objective", labels)


def path(
    strengths: Path | ArrayLike,
    coefficients: ArrayLike | None = None,
    *,
    names: Sequence[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Coefficients against penalty strength, from a `Path`, or from strengths and a row of `coefficients` for each.

    Of a `Path` it draws `coefficients` if they are given, and else the arrays that `jo.weights` takes. The ten that
    grow largest are in colour, and named.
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
    ax, labels = ax or _new_axes(), {}
    ax.plot(strengths, coefficients[:, ranked[_NAMED_PATHS:]], color="0.8", linewidth=0.8)
    for i, style in zip(ranked[:_NAMED_PATHS], _styles(), strict=False):
        labels[ax.plot(strengths, coefficients[:, i], **style)[0]] = f"{i}" if names is None else list(names)[i]
    ax.set_xscale("log")
    return _finish(ax, "penalty strength", "coefficient", labels, loc="center left", bbox_to_anchor=(1, 0.5))


def _weights_along(path: Path) -> tuple[np.ndarray, list[str]]:
    first = jax.tree.map(lambda x: x[0] if is_array(x) else x, path.params)
    taken = zip(leaves_of(path.params), selected(weights, first), strict=True)
    arrays = {path_of(unboxed(leaf)): np.asarray(leaf.value) for leaf, flag in taken if flag}
    names = [f"{name}{list(index)}" for name, x in arrays.items() for index in np.ndindex(x.shape[1:])]
    return np.hstack([x.reshape(len(x), -1) for x in arrays.values()]), names


def reliability(
    logits: ArrayLike,
    labels: ArrayLike,
    bins: int = 15,
    *,
    mask: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Accuracy against confidence in each bin. A marker's area shows its bin's share of the data."""
    table = calibration.reliability(logits, labels, bins, mask, weight)
    share, confidence, accuracy = (np.asarray(x)[np.asarray(table.weight) > 0] for x in table)
    ax = ax or _new_axes()
    (diagonal,) = ax.plot([0, 1], [0, 1], color="0.4", linestyle="--", linewidth=1)
    (line,) = ax.plot(confidence, accuracy, color=_BLUE, linewidth=1)
    ax.scatter(confidence, accuracy, 10 + 400 * share / share.sum(), color=_BLUE, clip_on=False, zorder=3)
    error = calibration.calibration_error(logits, labels, bins, mask=mask, weight=weight)
    legend = {diagonal: "calibrated", line: f"model, error {error:.3f}"}
    return _finish(ax, "confidence", "accuracy", legend, loc="upper left")


def prediction(
    x: ArrayLike,
    mean: ArrayLike,
    uncertainty: Uncertainty,
    *,
    data: tuple[ArrayLike, ArrayLike] | None = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """A predicted mean over x, with central intervals from the variances of `regression_uncertainty`.

    The inner band is the aleatoric part, and the hatched one is what the epistemic part adds to it. `data` is a
    pair of x and y to scatter.
    """
    FRACTION.require("level", level)
    columns = [np.squeeze(np.asarray(c, float)) for c in (x, mean, uncertainty.aleatoric, uncertainty.total)]
    if any(c.ndim != 1 or c.shape != columns[0].shape for c in columns):
        raise ValueError(
            f"x, mean and the uncertainty need one value per point, but have shapes {[c.shape for c in columns[:3]]}. "
            "For an ensemble, pass means.mean(0)."
        )
    x, mean, aleatoric, total = (c[columns[0].argsort()] for c in columns)
    inner, outer = (float(ndtri((1 + level) / 2)) * np.sqrt(variance) for variance in (aleatoric, total))
    ax = ax or _new_axes()
    hatched: dict[str, Any] = {"facecolor": (_ORANGE, 0.2), "edgecolor": _ORANGE, "hatch": "///", "linewidth": 0}
    ax.fill_between(x, mean - outer, mean - inner, **hatched)
    labels = {
        ax.plot(x, mean, color=_BLUE)[0]: "mean",
        ax.fill_between(x, mean - inner, mean + inner, facecolor=(_BLUE, 0.25)): f"aleatoric, {level:.0%}",
        ax.fill_between(x, mean + inner, mean + outer, **hatched): "with epistemic",
    }
    if data is not None:
        labels[ax.scatter(np.asarray(data[0]), np.asarray(data[1]), s=4, color="0.25", linewidths=0)] = "data"
    return _finish(ax, "input", "prediction", labels)
