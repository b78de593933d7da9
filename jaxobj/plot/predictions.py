"""Pictures of predictions and of how far to trust them."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from jaxobj.inputs.types import ArrayLike
from jaxobj.plot.style import BLUE, ORANGE, finish, half_width, new_axes, percent, styles
from jaxobj.uncertainty import calibration
from jaxobj.uncertainty.ensembles import Uncertainty

Bounds: TypeAlias = tuple[ArrayLike, ArrayLike]


def reliability(
    logits: ArrayLike,
    labels: ArrayLike,
    bins: int = 15,
    *,
    mask: ArrayLike | None = None,
    weight: ArrayLike | None = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Accuracy against confidence in each bin. A marker's area shows its bin's share of the data.

    A bar is Wilson's interval for the bin's accuracy, which keeps its width when every row is right. Entries count
    as independent, and weights as importance.

    Args:
        logits, labels, bins, mask, weight: as in `calibration_error`.
        level: the probability of each bar.
        ax: the axes to draw on, new by default.

    Returns: the axes.

    >>> ax = plot.reliability(np.log([[0.9, 0.1], [0.4, 0.6]]), [0, 1])
    """
    reach, table = half_width(level), calibration.reliability(logits, labels, bins, mask, weight)
    share, confidence, accuracy, rows = (np.asarray(x, float)[np.asarray(table.weight) > 0] for x in table)
    ax = ax or new_axes()
    (diagonal,) = ax.plot([0, 1], [0, 1], color="0.4", linestyle="--", linewidth=1)
    (line,) = ax.plot(confidence, accuracy, color=BLUE, linewidth=1)
    ax.scatter(confidence, accuracy, 10 + 150 * share / share.sum(), color=BLUE, clip_on=False, zorder=3)
    bars = ax.vlines(confidence, *_wilson(accuracy.clip(0, 1), rows, reach), color=BLUE, alpha=0.4, linewidth=2)
    error = calibration.calibration_error(logits, labels, bins, mask=mask, weight=weight)
    legend = {diagonal: "calibrated", line: f"model, error {error:.3f}", bars: f"{percent(level)} interval"}
    return finish(ax, "confidence", "accuracy", legend, loc="upper left")


def _wilson(share: np.ndarray, count: np.ndarray, reach: float) -> tuple[np.ndarray, np.ndarray]:
    """The probabilities from which an observed share is `reach` of their own standard errors away."""
    middle, half = count * share + reach**2 / 2, reach * np.sqrt(count * share * (1 - share) + reach**2 / 4)
    return (middle - half) / (count + reach**2), (middle + half) / (count + reach**2)


def prediction(
    x: ArrayLike,
    mean: ArrayLike,
    uncertainty: Uncertainty | None = None,
    *,
    bounds: Bounds | Mapping[str, Bounds] | None = None,
    data: tuple[ArrayLike, ArrayLike] | None = None,
    level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """A predicted mean over x, with Gaussian bands, or bounds of your own, or both.

    Args:
        x, mean: of shape (points,), in any order.
        uncertainty: from `regression_uncertainty`, for the Gaussian bands. The inner is the aleatoric part, and
            the hatched one is what the epistemic part adds to it.
        bounds: `(lower, upper)`, or a dict of named pairs. An infinite bound reaches the picture's edge.
        data: a pair of x and y to scatter.
        level: the probability that the Gaussian bands hold.
        ax: the axes to draw on, new by default.

    Returns: the axes.

    >>> x = np.linspace(0, 1, 20)
    >>> ax = plot.prediction(x, x**2, bounds=(x**2 - 0.1, x**2 + 0.1))
    """
    if uncertainty is not None and not hasattr(uncertainty, "aleatoric"):
        raise TypeError(
            f"uncertainty must come from jo.regression_uncertainty, but is a {type(uncertainty).__name__}. Pass "
            "the ends of an interval as bounds=(lower, upper)."
        )
    reach, points = half_width(level), np.squeeze(np.asarray(x, float))
    if points.ndim != 1:
        raise ValueError(f"x has shape {points.shape}, but needs one value per point. Pass one feature.")
    grid, centre = np.sort(points), _along(points, "mean", mean, " For an ensemble, pass means.mean(0).")
    variances = [] if uncertainty is None else [uncertainty.aleatoric, uncertainty.total]
    spreads = [reach * np.sqrt(_along(points, "The uncertainty", variance)) for variance in variances]
    named = {} if bounds is None else bounds if isinstance(bounds, Mapping) else {"interval": bounds}
    bands = {name: _ends(points, pair) for name, pair in named.items()}
    ax = ax or new_axes()
    labels: dict[Artist, str] = {ax.plot(grid, centre, color=BLUE)[0]: "mean"}
    if spreads:
        labels |= _gaussian_bands(ax, grid, centre, spreads[0], spreads[1], level)
    dots: dict[Artist, str] = {}
    if data is not None:
        dots[ax.scatter(np.asarray(data[0]), np.asarray(data[1]), 4, color="0.25", linewidths=0, zorder=1.5)] = "data"
    labels |= _given_bands(ax, grid, bands, after_gaussian=bool(spreads))
    return finish(ax, "input", "prediction", labels | dots)


def _along(points: np.ndarray, name: str, values: ArrayLike, advice: str = "") -> np.ndarray:
    """One value for each point, from left to right."""
    column = np.squeeze(np.asarray(values, float))
    if column.shape not in ((), points.shape):
        raise ValueError(f"{name} has shape {column.shape}, but needs one value per point: {points.shape}.{advice}")
    return np.broadcast_to(column, points.shape)[points.argsort()]


def _ends(points: np.ndarray, pair: Bounds) -> np.ndarray:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError("bounds must be a tuple (lower, upper), or a dict of such tuples by name.")
    ends = np.stack([_along(points, "A bound", end) for end in pair])
    if (ends[0] > ends[1]).any():
        raise ValueError("A lower bound is above its upper bound. Pass (lower, upper), and sort quantiles that cross.")
    return ends


def _gaussian_bands(
    ax: Axes, x: np.ndarray, mean: np.ndarray, inner: np.ndarray, outer: np.ndarray, level: float
) -> dict[Artist, str]:
    hatched: dict[str, Any] = {"facecolor": (ORANGE, 0.2), "edgecolor": ORANGE, "hatch": "///", "linewidth": 0}
    ax.fill_between(x, mean - outer, mean - inner, **hatched)
    return {
        ax.fill_between(x, mean - inner, mean + inner, facecolor=(BLUE, 0.25)): f"aleatoric, {percent(level)}",
        ax.fill_between(x, mean + inner, mean + outer, **hatched): "with epistemic",
    }


def _given_bands(ax: Axes, x: np.ndarray, bands: dict[str, np.ndarray], after_gaussian: bool) -> dict[Artist, str]:
    if not bands:
        return {}
    every = np.concatenate(list(bands.values()))
    ax.update_datalim(np.column_stack([np.tile(x, len(every)), every.ravel()]))
    ax.autoscale_view()
    bottom, top = sorted(ax.get_ylim())
    if np.isinf(every).any():
        ax.set_ylim(ax.get_ylim())
    looks, labels = styles(), dict[Artist, str]()
    if after_gaussian:
        next(looks)
    for (name, ends), look in zip(bands.items(), looks, strict=False):
        # Far enough to stay off the picture if its limits are widened.
        lower, upper = np.nan_to_num(
            ends, nan=np.nan, neginf=bottom - 100 * (top - bottom), posinf=top + 100 * (top - bottom)
        )
        colours = {"facecolor": (look["color"], 0.15), "edgecolor": look["color"]}
        labels[ax.fill_between(x, lower, upper, linestyle=look["linestyle"], linewidth=0.8, **colours)] = name
    return labels
