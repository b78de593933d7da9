"""Walk a linear model down its strengths on the columns that are likely to be needed."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.numerics.blocks import first_block
from jaxobj.penalties.interface import Combined
from jaxobj.tracing.compiling import compiled
from jaxobj.training.paths.linear.columns import Columns, DenseColumns, SparseColumns
from jaxobj.training.paths.linear.guess import Linear, checked
from jaxobj.training.paths.linear.metrics import metric_for
from jaxobj.training.paths.linear.shrinking import Shrinker
from jaxobj.training.paths.linear.splitting import Slopes, split
from jaxobj.training.paths.zeroing import least_multiple
from jaxobj.training.solver.posed import Posed, value_and_gradient
from jaxobj.training.solver.problem import Problem
from jaxobj.training.solver.restarts import Status

_LANES, _CHECKED = 10, 25  # strengths that share a pass over the data, in solving and in checking
_ATTEMPTS = 12  # at one strength
_LOOSE = 256  # the most weights that the penalty need not vouch for


class _Lane(NamedTuple):
    strength: np.floating
    w: np.ndarray
    pull: np.ndarray  # the loss's gradient
    curvature: np.ndarray  # the Hessian's diagonal, on the columns in use
    slopes: Slopes


class LinearWalker:
    """It stops at the first strength that it cannot solve or certify, and leaves the rest to the general solver."""

    def __init__(self, posed: Posed, linear: Linear, limits: tuple, count: int) -> None:
        self._linear, self._dtype, self._eps = linear, posed.dtype, posed.eps
        self._tolerance, self._max_steps = None if limits[0] is None else float(limits[0]), int(limits[1])
        self._check = compiled(checked, (posed.traced(value_and_gradient), linear.unit))
        self._is_dense, self._has_intercept = isinstance(linear.inputs, np.ndarray), bool(linear.places[-1] >= 0)
        # A sparse product gains little from company, and a lone strength starts much nearer its solution.
        self._lanes, self._checked = min(_LANES if self._is_dense else 1, count), min(_CHECKED, count)
        self._all, self._independence = Shrinker(linear.unit.parts, linear.places), 1.0
        start = posed.start()[linear.places]
        self._start = np.append(np.zeros_like(start[:-1]), start[-1] * self._has_intercept)
        self._bends = np.ones(linear.inputs.shape[0], posed.dtype)
        self._recent: list[_Lane] = []

    def zeroing(self, guess: float) -> float:
        """As the general walker's, and NaN if it fails."""
        self._recent = []
        with np.errstate(all="ignore"):
            self._recent = list(itertools.islice(self._solved(np.array([guess]), holds=True), 1))
        if not self._recent:
            return np.nan
        w, pull = (self._linear.spread(x) for x in self._recent[0][1:3])
        top = float(_least_multiple(self._linear.unit, w, pull))
        self._recent, self._start = [self._recent[0]._replace(strength=self._dtype.type(top))], self._recent[0].w
        return top

    def along(self, strengths: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """Each strength's weights, value and status. They must descend, and `zeroing` must have succeeded."""
        lanes = self._solved(strengths, holds=False)
        while True:
            with np.errstate(all="ignore"):
                some = list(itertools.islice(lanes, self._checked))
                good = self._certified(some) if some else []
            yield from good
            if len(good) < self._checked:
                return

    def _certified(self, lanes: list[_Lane]) -> list[tuple[np.ndarray, ...]]:
        spread, places = self._linear.spread, self._linear.places
        padded = lanes + lanes[-1:] * (self._checked - len(lanes))
        strengths, w, curvature = (np.stack([x[k] for x in padded]) for k in (0, 1, 3))
        w, tolerance = spread(w), None if self._tolerance is None else np.asarray(self._tolerance)
        check = jax.device_get(self._check(w, strengths, spread(curvature), spread(lanes[0].pull), tolerance))
        is_loose = check.unvouched[:, places] & (places >= 0)
        loose = np.flatnonzero(is_loose.any(0)[:-1] & (tolerance is None))
        if len(loose) > _LOOSE or not check.is_faithful[0]:
            return []
        index = np.append(loose, -1)
        x = self._columns(loose, self._bends).taken(np.arange(len(index)))

        def is_good(k: int) -> bool:
            own = is_loose[k, index]
            return check.is_stationary[k] and (
                tolerance is not None or self._is_minimum(lanes[k], x[:, own], index[own])
            )

        good = itertools.takewhile(is_good, range(len(lanes)))
        return [(w[k], check.value[k], np.array(Status.CONVERGED, np.int32)) for k in good]

    def _is_minimum(self, lane: _Lane, x: np.ndarray, index: np.ndarray) -> bool:
        """Whether the loss is convex here, and these weights' Hessian is sound, so that none of them is running off."""
        first, second = lane.slopes[1:]
        if not second.min() >= -self._eps * second.max():
            return False
        if not len(index):
            return True
        hessian = x.T * second @ x + np.diag(2 * lane.strength * self._all.l2[index])
        unit = 1 / np.sqrt(np.diagonal(hessian))
        if not np.isfinite(unit).all() or np.linalg.eigvalsh(hessian * unit * unit[:, None])[0] < 1e3 * self._eps:
            return False
        # Where the penalty does not stop it, Newton's step moves a runaway's rows as far as ever.
        free = lane.strength * (self._all.l1 + self._all.l2)[index] == 0
        step = x[:, free] @ np.linalg.solve(hessian[np.ix_(free, free)], first @ x[:, free])
        return bool(np.abs(step[second > 0]).max(initial=0) * second.sum() <= 0.01 * np.abs(first).sum())

    def _columns(self, chosen: np.ndarray, bends: np.ndarray) -> Columns:
        kind = DenseColumns if self._is_dense else SparseColumns
        return kind(self._linear.inputs, chosen, bends, self._has_intercept)

    def _predicted(self, strengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each strength's weights and gradient, on the line through two recent solutions."""
        if not self._recent:
            return np.tile(self._start, (len(strengths), 1)), np.zeros((len(strengths), len(self._start)), self._dtype)
        old, new = self._recent[0], self._recent[-1]
        if not old.strength > new.strength:
            shares = np.nan_to_num(np.minimum(strengths / new.strength, 1))
            return np.tile(new.w, (len(strengths), 1)), shares[:, None] * new.pull
        reach = np.clip((new.strength - strengths) / (old.strength - new.strength), 0, 4)[:, None]
        w = new.w + reach * (new.w - old.w)
        w[:, :-1] *= w[:, :-1] * new.w[:-1] > 0
        return w, new.pull + reach * (new.pull - old.pull)

    def _excess(self, pulls: np.ndarray, strengths: np.ndarray) -> np.ndarray:
        """How far each gradient is beyond what holds its weight at 0."""
        return self._all.norm(self._all.prox(strengths[:, None], smooth=False)(-pulls))

    def _chosen(self, w: np.ndarray, pulls: np.ndarray, strengths: np.ndarray, urgent: np.ndarray) -> np.ndarray:
        """The columns in use, and the likeliest others, those that are `urgent` first."""
        margin = 0.85 * max(strengths[-1] / strengths[0], 0.25) ** 0.5
        scores = (self._excess(pulls, margin * strengths) / strengths[:, None]).max(0) / self._all.l1
        scores = np.where(self._all.norm((w != 0).any(0)[None] * np.ones_like(w[:1]))[0] > 0, np.inf, scores)
        scores = np.where(self._all.l1 * strengths[-1] == 0, np.inf, np.where(urgent, (scores + 1) * 1e3, scores))[:-1]
        count = min(int(1.6 * np.isinf(scores).sum()) + (128 if self._is_dense else 2048), len(scores))
        return np.flatnonzero((scores >= np.partition(scores, -count)[-count]) & (scores > 0))

    def _solved(self, strengths: np.ndarray, *, holds: bool) -> Iterator[_Lane]:
        left, failed, attempts, steps = strengths.astype(self._dtype), list[_Lane](), 0, 0
        urgent = np.zeros(len(self._start), bool)
        while len(left) and attempts < _ATTEMPTS:
            now = first_block(left, self._lanes)
            w, pulls = self._predicted(now)
            if failed:
                near = [failed[min(k, len(failed) - 1)] for k in range(len(now))]
                w = np.stack([x.w for x in near])
                pulls = np.stack(
                    [x.pull * (s / x.strength if s < x.strength else 1) for x, s in zip(near, now, strict=True)]
                )
            penalty = self._all.held() if holds else self._all
            w = penalty.prox(np.zeros_like(w))(w)
            chosen = np.flatnonzero((w[0] != 0)[:-1] | (self._all.l1 == 0)[:-1]) if holds else None
            chosen = self._chosen(w, pulls, now, urgent) if chosen is None else chosen
            try:
                lanes, is_done, taken = self._attempt(chosen, w, now, holds)
            except np.linalg.LinAlgError:
                return
            pulls, is_left_out = np.stack([x.pull for x in lanes]), np.ones(len(self._start), bool)
            is_left_out[chosen], is_left_out[-1] = False, False
            wanted = (self._excess(pulls, now * (1 + self._eps**0.5 / 2 * (self._tolerance is None))) > 0) & is_left_out
            count = min(int(np.append(is_done & ~(wanted.any(1) & (not holds)), False).argmin()), len(left))
            attempts, steps = (0, 0) if count else (attempts + 1, steps + taken)
            if max(steps, taken) > self._max_steps:
                return
            left, failed = left[count:], lanes[count : len(left)]
            urgent = wanted[min(count, len(now) - 1)] | (~is_left_out & (not count))
            self._recent = (self._recent + lanes[:count])[-(3 if self._lanes > 1 else 2) :]
            yield from lanes[:count]

    def _attempt(
        self, chosen: np.ndarray, starts: np.ndarray, strengths: np.ndarray, holds: bool
    ) -> tuple[list[_Lane], np.ndarray, int]:
        """Solve on these columns. Also returns which lanes are solved there, and the steps taken."""
        linear, index, columns = self._linear, np.append(chosen, -1), self._columns(chosen, self._bends)
        shrinker, w = Shrinker(linear.unit.parts, linear.places[index]), starts[:, index]
        shrinker = shrinker.held() if holds else shrinker
        w[:, -1] += w @ columns.means
        slopes = linear.loss(columns.times(w))
        bends = np.maximum(slopes.second.max(0), 0)
        if not 0 < bends.sum() < np.inf:
            raise np.linalg.LinAlgError("The loss has no curvature.")
        metric = metric_for(columns, bends, shrinker, self._independence)
        self._bends, self._independence = bends, metric.independence if len(chosen) > 1 else 1.0
        w, slopes, is_done, steps = split(
            linear.loss, columns, shrinker, metric, (w, slopes), strengths, self._tolerance
        )
        w[:, -1] -= w @ columns.means
        # What passes for rounding is set by the curvature at the start, so that must not have gone.
        is_done &= 4 * slopes.second.max(0).sum() > bends.sum()
        whole, curvature = np.zeros_like(starts), np.zeros_like(starts)
        whole[:, index] = w
        curvature[:, index] = metric.diagonal + columns.means**2 * bends.sum() + 2 * strengths[:, None] * shrinker.l2
        first = slopes.first[:1] if holds else slopes.first
        pulls = np.broadcast_to(np.column_stack([first @ linear.inputs, first.sum(1)]), starts.shape)
        return list(map(_Lane, strengths, whole, pulls, curvature, map(Slopes, *slopes))), is_done, steps


@jax.jit
def _least_multiple(unit: Combined, w: Array, pull: Array) -> Array:
    return least_multiple(Problem(lambda w: (jnp.zeros(()), pull), unit, 0.0), w, pull)
