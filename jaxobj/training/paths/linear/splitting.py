"""Douglas-Rachford splitting on some columns, for several strengths that share one metric.

With w = prox(x), the gradient plus stiffness · (x − w) is a subgradient of the objective. Each step brings that
toward 0 on the metric's quadratic model, and Anderson's mixing of recent steps makes up for the model's error.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxobj.training.paths.linear.columns import Columns
from jaxobj.training.paths.linear.metrics import Metric
from jaxobj.training.paths.linear.shrinking import Prox, Shrinker

_PAIRS = 6  # of past steps, to mix
_INNER = 5  # further steps on a whole metric's model, which need no pass over the data


class Slopes(NamedTuple):
    """The loss, and its first two derivatives in each row's score."""

    value: np.ndarray
    first: np.ndarray
    second: np.ndarray


class Reached(NamedTuple):
    w: np.ndarray
    slopes: Slopes
    is_done: np.ndarray
    steps: int


class _Mixer:
    def __init__(self, x: np.ndarray, weights: np.ndarray) -> None:
        self._changes, self._moves = np.zeros((2, len(x), _PAIRS, x.shape[1]), x.dtype)
        self._weights, self._count, self._last = weights, 0, (x, x)
        self._ridge = 1 + np.finfo(x.dtype).eps ** 0.6 * np.eye(_PAIRS, dtype=x.dtype)
        self._floor = np.finfo(x.dtype).tiny ** 0.9 * np.eye(_PAIRS, dtype=x.dtype)
        self._is_fresh = np.ones(len(x), bool)

    def forget(self, lanes: np.ndarray) -> None:
        self._is_fresh = lanes

    def mixed(self, x: np.ndarray, moved: np.ndarray) -> np.ndarray:
        step, slot, changes = (moved - x) * self._weights, self._count % _PAIRS, self._changes
        changes[:, slot], self._moves[:, slot] = step - self._last[0], moved - self._last[1]
        changes[self._is_fresh], self._moves[self._is_fresh] = 0, 0
        self._count, self._last, self._is_fresh = self._count + 1, (step, moved), np.zeros(len(x), bool)
        shares = np.linalg.solve(changes @ changes.mT * self._ridge + self._floor, changes @ step[..., None])
        return moved - (shares.mT @ self._moves)[:, 0]


def _stepped(metric: Metric, prox: Prox, x: np.ndarray, w: np.ndarray, gradient: np.ndarray) -> np.ndarray:
    """Toward the minimum of the model around w."""
    relaxation = 1.6 if metric.is_whole else 1.0
    x = x - relaxation * metric.solve(gradient + metric.stiffness * (x - w))
    for _ in range(_INNER if metric.is_whole else 0):
        move = prox(x) - w
        x = x - relaxation * (move + metric.solve(gradient + metric.stiffness * (x - w - 2 * move)))
    return x


def split(
    loss: Callable[[np.ndarray], Slopes],
    columns: Columns,
    shrinker: Shrinker,
    metric: Metric,
    start: tuple[np.ndarray, Slopes],
    strengths: np.ndarray,
    tolerance: float | None,
) -> Reached:
    """Until each residual is within the tolerance, or else a sliver of its L1 strength, or down to rounding."""
    (w, slopes), stiffness, eps = start, metric.stiffness, float(np.finfo(strengths.dtype).eps)
    prox, gradient = shrinker.prox(strengths[:, None] / stiffness), columns.transposed(slopes.first)
    curvature = metric.diagonal + 2 * strengths[:, None] * shrinker.l2
    sliver = strengths[:, None] * shrinker.l1 * (eps**0.5 / (8 if metric.is_whole else 2))

    # The penalty's subgradient that best cancels the gradient, from a very short proximal step.
    short = 1e-6 / stiffness.astype(float)
    nudged = w - short * gradient
    x = (w + (nudged - shrinker.prox(strengths[:, None] * short)(nudged)) * (1e6 * (1 - 8 * eps))).astype(w.dtype)

    mixer, damping = _Mixer(x, np.sqrt(stiffness)), np.ones_like(strengths)
    last, ceiling = (x, w, gradient), slopes.value + 3 * np.abs(slopes.value)
    limit = 40 if metric.is_whole else 200
    for steps in range(1, limit + 1):
        if steps == 1 or metric.is_whole or not steps % 8:
            energy = np.abs(slopes.value) + (curvature * w * w).sum(1)
            # The bound on rounding is often far too high, so an L1's weights are excused only by degrees.
            slack = np.where(sliver > 0, eps * min(8 * (steps / limit) ** 1.5, 4), 4 * eps).astype(w.dtype)
            allowed = np.maximum(sliver, slack * np.sqrt(curvature) * np.sqrt(energy)[:, None])
        is_lost = ~(slopes.value <= ceiling)
        residual = np.abs(gradient + stiffness * (x - w))
        is_done = (residual <= (allowed if tolerance is None else tolerance / 2)).all(1) & ~is_lost
        if is_done.all():
            break
        if is_lost.any():  # The model has overshot.
            x, w, gradient = _chosen(is_lost, last, (x, w, gradient))
            damping = np.where(is_lost, damping / 3, damping)
            mixer.forget(is_lost)
        last, moved = (x, w, gradient), _stepped(metric, prox, x, w, gradient)
        moved = mixer.mixed(x, moved if damping.min() == 1 else x + damping[:, None] * (moved - x))
        x, w = _chosen(is_done, (x, w), (moved, prox(moved)))
        slopes = loss(columns.times(w))
        gradient = columns.transposed(slopes.first)
    else:
        w, slopes = last[1], loss(columns.times(last[1]))
    return Reached(w, slopes, is_done, steps)


def _chosen(lanes: np.ndarray, a: tuple, b: tuple) -> tuple:
    if lanes.all() or not lanes.any():
        return a if lanes[0] else b
    return tuple(np.where(lanes[:, None], x, y) for x, y in zip(a, b, strict=True))
