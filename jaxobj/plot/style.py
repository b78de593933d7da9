"""The look that the pictures share.

Lines differ in dash as well as colour, and the colours are Okabe and Ito's, for colour-blind readers.
"""

import itertools
from collections.abc import Iterator, Mapping
from statistics import NormalDist
from typing import Any

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from jaxobj.inputs.domains import Domain

BLUE, RED, GREEN, ORANGE = "#0072B2", "#D55E00", "#009E73", "#E69F00"
_COLOURS = [BLUE, RED, GREEN, "#CC79A7", ORANGE, "#56B4E9", "#000000"]
_LEVEL = Domain(lambda x: (x >= 0) & (x < 1), "at least 0 and below 1")


def styles() -> Iterator[dict[str, Any]]:
    dashes = itertools.cycle(["-", "--", "-.", ":"])
    return ({"color": colour, "linestyle": next(dashes)} for colour in itertools.cycle(_COLOURS))


def new_axes(columns: int = 1, height: float = 3.6) -> Any:
    return plt.subplots(1, columns, figsize=(2 + 3.6 * columns, height), layout="constrained")[1]


def finish(ax: Axes, x: str, y: str, labels: Mapping[Any, Any], **legend: Any) -> Axes:
    ax.set(xlabel=x, ylabel=y)
    ax.spines[["top", "right"]].set_visible(False)
    if labels:
        # Users' names stay text: "$" starts no formula, and "_" hides no entry.
        texts = ax.legend(list(labels), ["name"] * len(labels), frameon=False, **legend).get_texts()
        for text, label in zip(texts, labels.values(), strict=True):
            text.set(text=str(label), parse_math=False, usetex=False)
    return ax


def half_width(level: float) -> float:
    """How many standard deviations a Gaussian's central interval reaches to each side."""
    _LEVEL.require("level", level, advice=" For 95%, pass 0.95.")
    return NormalDist().inv_cdf((1 + float(level)) / 2)


def percent(level: float) -> str:
    return f"{100 * float(level):g}%"
