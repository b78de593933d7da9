"""Factor a Hessian on the host: a root of its inverse, and the directions in which it is flat."""

import copy
from collections.abc import Sequence

import numpy as np

_EPS = float(np.finfo(np.float64).eps)


class Curvature:
    """A symmetric matrix H whose entries are good to `eps`, scaled to a unit diagonal so that units do not matter.

    `root @ root.T` is its inverse. Where H is singular that is the pseudo-inverse, and the columns of `flat` span the
    directions in which H is lost in rounding. Those of `falling`, in which it is negative, are left out of `root` too.
    """

    def __init__(self, matrix: np.ndarray, eps: float = _EPS) -> None:
        matrix = np.asarray(matrix, np.float64)
        size = np.abs(np.diagonal(matrix))
        self.eps, self.scale = eps, 1 / np.sqrt(np.where(size > 0, size, 1))
        values, vectors = np.linalg.eigh(self.scale[:, None] * (matrix + matrix.T) / 2 * self.scale)
        self._noise = eps * np.abs(values).max(initial=1)
        self._spectrum = values, vectors
        self.condition = np.abs(values).max(initial=1) / max(np.abs(values).min(initial=1), self._noise)
        self.resolution = 16 * self._noise  # the least scaled curvature that is told from none
        self._part(values, vectors, self.scale[:, None] * vectors, self.resolution)

    def _part(self, values: np.ndarray, vectors: np.ndarray, directions: np.ndarray, least: float) -> None:
        rises = values > least
        self.falling = directions[:, values < -least]
        self.flat = self.simplest(directions[:, np.abs(values) <= least])
        self.kept = vectors[:, rises]  # rootᵀ H root is the projection onto these
        # Turned back by the vectors, each column stays near one parameter, and unrelated parameters never mix.
        root = (directions[:, rises] / np.sqrt(values[rises])) @ self.kept.T
        unit = self.flat / np.linalg.norm(self.flat, axis=0)
        self.root = root - unit @ np.linalg.lstsq(unit, root, rcond=None)[0] if unit.size else root

    def whitening(self) -> np.ndarray:
        """A basis B in which BᵀHB is near the identity, except where H is too flat for this measurement to tell."""
        values, vectors = self._spectrum
        return self.scale[:, None] * vectors / np.sqrt(np.maximum(np.abs(values), 4 * self._noise))

    def refined(self, basis: np.ndarray, matrix: np.ndarray) -> "Curvature":
        """From BᵀHB, measured afresh along `whitening`. The error falls from eps · condition to eps · √condition."""
        finer = copy.copy(self)
        values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
        least = max((100 * self.eps) ** 2 / (4 * self._noise), 8 * len(values) * _EPS)
        finer.resolution = least * 4 * self._noise
        finer._part(values, self._spectrum[1] @ vectors, basis @ vectors, least)
        return finer

    def simplest(self, directions: np.ndarray) -> np.ndarray:
        """Columns with the same span, each of which moves few parameters, and has length 1 in scaled units."""
        if not directions.size:
            return directions
        scaled = np.linalg.qr(directions / self.scale[:, None])[0]
        # Each pivot is the parameter that moves most, once those before it are held still.
        left, taken, pivots = np.square(scaled).sum(1), np.zeros((scaled.shape[1],) * 2), []
        for k in range(len(taken)):
            pivots.append(int(left.argmax()))
            row = scaled[pivots[-1]] - taken[:k].T @ (taken[:k] @ scaled[pivots[-1]])
            taken[k] = row / np.linalg.norm(row)
            left -= np.square(scaled @ taken[k])
        scaled = np.linalg.solve(scaled[sorted(pivots)].T, scaled.T).T
        # Rounding on a parameter with a large unit would outweigh all the rest, once the scaling is undone.
        crumbs, (values, vectors) = np.where(np.abs(scaled) < np.sqrt(self.eps), scaled, 0), self._spectrum
        scaled -= crumbs * (np.abs(values) @ np.square(vectors.T @ crumbs) < self.resolution / 10)
        return self.scale[:, None] * scaled / np.linalg.norm(scaled, axis=0)

    def named(self, directions: np.ndarray, names: Sequence[str]) -> str:
        """The parameters that move along these columns, in groups that move together."""

        def listed(items: list[str], separator: str, most: int) -> str:
            return separator.join(items[:most]) + (f"{separator}and {len(items) - most} more" if items[most:] else "")

        sizes = np.abs(self.simplest(directions)).T / self.scale
        groups = sorted({tuple(np.flatnonzero(x > x.max() / 100).tolist()) for x in sizes})
        return listed([listed([names[i] for i in group], ", ", 8) for group in groups], "; ", 4)
