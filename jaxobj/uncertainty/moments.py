"""Weighted means over a stream of rows, and their covariance, in constant memory."""

import math

import numpy as np


class Moments:
    """Of several quantities, for each of which a row has a weighted sum s and a weight w. Below, e = s − mean · w."""

    def __init__(self, count: int) -> None:
        self.mean, self.weight, self._non_finite = np.zeros((3, count))
        self._ww, self._ew, self._ee = np.zeros((3, count, count))
        self.rows = np.zeros(count, int)

    def add(self, s: np.ndarray, w: np.ndarray) -> None:
        """More rows, on the last axis. Everything is re-centred on the new mean, so a large mean cancels nothing."""
        if not (finite := np.isfinite(s) & np.isfinite(w)).all():
            with np.errstate(invalid="ignore"):
                self._non_finite += np.where(finite, 0, s).sum(1)
            s, w = np.where(finite, s, 0), np.where(np.isfinite(w), w, 1)
        self.rows += np.count_nonzero(w, 1)
        self.weight += w.sum(1)
        shift = (s - self.mean[:, None] * w).sum(1) / np.where(self.weight == 0, 1, self.weight)
        self.mean += shift
        e, crossed = s - self.mean[:, None] * w, self._ew * shift
        self._ee += np.outer(shift, shift) * self._ww - crossed - crossed.T + e @ e.T
        self._ew += e @ w.T - shift[:, None] * self._ww
        self._ww += w @ w.T

    def combined(self, scales: dict[int, float], rows: int) -> tuple[float, float]:
        """Σ scale × mean over these quantities, and its standard error, given how many rows had any of them."""
        chosen = list(scales)
        mean = sum(scale * float(self.mean[k] + self._non_finite[k]) for k, scale in scales.items())
        if not math.isfinite(mean) or rows < 2:
            return mean, math.nan
        factors = np.array([scale / self.weight[k] if self.weight[k] else 0 for k, scale in scales.items()])
        return mean, math.sqrt(max(factors @ self._ee[np.ix_(chosen, chosen)] @ factors, 0) * rows / (rows - 1))
