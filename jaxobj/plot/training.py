"""Pictures of losses, and of how they fall in training."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib.axes import Axes

from jaxobj.inputs.names import function_name
from jaxobj.inputs.types import ArrayLike
from jaxobj.plot.style import finish, new_axes, styles
from jaxobj.training.fit import Fit


def losses(
    functions: Callable | Sequence[Callable] | Mapping[str, Callable],
    target: ArrayLike = 0.0,
    *,
    span: tuple[float, float] = (-4, 4),
    ax: Sequence[Axes] | None = None,
) -> Any:
    """Losses of one number against the prediction, and beside them their gradients.

    Args:
        functions: a loss, a list of them, or a dict by name. Wrap a loss of several parts, as in
            `{"Gaussian": lambda mean, y: jo.gaussian_nll((mean, 0.0), y)}`.
        target: the scalar that each loss is given as its target.
        span: the least and the greatest prediction.
        ax: a pair of axes to draw on, new by default.

    Returns: the pair of axes.

    >>> values, gradients = plot.losses([jo.squared_error, jo.huber])
    """
    if isinstance(functions, Mapping):
        named = list(functions.items())
    else:
        named = [(function_name(fn), fn) for fn in ([functions] if callable(functions) else functions)]
    axes = new_axes(2) if ax is None else ax
    if np.shape(np.array(axes, dtype=object)) != (2,):
        raise ValueError("ax must be a pair of axes, for the values and the gradients: plt.subplots(1, 2)[1].")
    grid, labels = jnp.linspace(*span, 401), {}
    for (name, fn), style in zip(named, styles(), strict=False):
        values, slopes = jax.vmap(jax.value_and_grad(lambda p, fn=fn: fn(p, target)))(grid)
        labels[axes[0].plot(grid, values, **style)[0]] = name
        axes[1].plot(grid, slopes, **style)
    finish(axes[0], f"prediction (target {target})", "loss", labels)
    finish(axes[1], f"prediction (target {target})", "gradient", {})
    return axes


def history(runs: Fit | ArrayLike | Mapping[str, Fit | ArrayLike], *, ax: Axes | None = None) -> Axes:
    """The objective at each step. Long runs show means of 300 spans.

    Args:
        runs: a `Fit`, a vector with a value for each step, or a dict of those by name.
        ax: the axes to draw on, new by default.

    Returns: the axes.

    >>> ax = plot.history({"slow": [4.0, 3.0, 2.5], "fast": [4.0, 2.0, 1.0]})
    """
    ax = ax or new_axes()
    labels: dict[Any, Any] = {}
    named = runs if isinstance(runs, Mapping) else {None: runs}
    for (name, run), style in zip(named.items(), styles(), strict=False):
        values = np.asarray(run.history if isinstance(run, Fit) else run, float)
        if values.ndim != 1 or not values.size:
            raise ValueError(f"A history is one value for each step, but this has shape {values.shape}.")
        spans = np.array_split(np.stack([np.arange(len(values)), values]), min(len(values), 300), axis=1)
        (line,) = ax.plot(*np.transpose([span.mean(1) for span in spans]), **style)
        labels |= {} if name is None else {line: name}
    return finish(ax, "step", "objective", labels)
