"""Some columns of the inputs, and a last one for the intercept. Each row of an argument belongs to one strength."""

import functools
from typing import Any

import numpy as np

_TILE = 2**19  # entries that stay in cache


class DenseColumns:
    """With an intercept they are centred, which keeps its digits apart from theirs. Without, its column is 0."""

    def __init__(self, inputs: np.ndarray, chosen: np.ndarray, bends: np.ndarray, has_intercept: bool) -> None:
        self._x = inputs.take(np.append(chosen, 0), 1)
        self.means = bends @ self._x * (has_intercept / bends.sum())
        self._x -= self.means
        self._x[:, -1], self.means[-1] = has_intercept, 0
        rows, count = self._x.shape
        self.is_gram_cheap = count < 1000 or count * (1 + 2 * count / rows) < 2500

    def times(self, w: np.ndarray) -> np.ndarray:
        return w @ self._x.T

    def transposed(self, slopes: np.ndarray) -> np.ndarray:
        return slopes @ self._x

    def diagonal(self, bends: np.ndarray) -> np.ndarray:
        return np.einsum("i,ij,ij->j", bends, self._x, self._x)

    def gram(self, bends: np.ndarray) -> np.ndarray:
        roots, size = np.sqrt(bends)[:, None], max(_TILE // self._x.shape[1], 1024)
        tiles = (self._x[i : i + size] * roots[i : i + size] for i in range(0, len(bends), size))
        return functools.reduce(np.add, (x.T @ x for x in tiles))

    def taken(self, places: np.ndarray) -> np.ndarray:
        return self._x[:, places]


class SparseColumns:
    """The same for a SciPy matrix in compressed columns, whose means are taken off in each product."""

    def __init__(self, inputs: Any, chosen: np.ndarray, bends: np.ndarray, has_intercept: bool) -> None:
        self._x = inputs[:, chosen]
        self._x.resize(len(bends), len(chosen) + 1)
        self._rows = self._x.T
        self.means = self._rows @ bends * (has_intercept / bends.sum())
        self._shifts = np.append(-self.means[:-1], self.means.dtype.type(has_intercept))
        self.is_gram_cheap = len(chosen) ** 2 <= min(2 * self._x.nnz, 2000**2)

    def times(self, w: np.ndarray) -> np.ndarray:
        return (self._x @ w.T).T + (w @ self._shifts)[:, None]

    def transposed(self, slopes: np.ndarray) -> np.ndarray:
        return (self._rows @ slopes.T).T + slopes.sum(1, keepdims=True) * self._shifts

    def diagonal(self, bends: np.ndarray) -> np.ndarray:
        squares = self._rows.power(2) @ bends
        return np.maximum(squares + self._shifts * (2 * (self._rows @ bends) + self._shifts * bends.sum()), 0)

    def gram(self, bends: np.ndarray) -> np.ndarray:
        crossed = np.outer(self._rows @ bends + self._shifts * (bends.sum() / 2), self._shifts)
        return (self._rows @ self._x.multiply(bends[:, None])).toarray() + crossed + crossed.T

    def taken(self, places: np.ndarray) -> np.ndarray:
        return self._x[:, places].toarray() + self._shifts[places]


Columns = DenseColumns | SparseColumns
