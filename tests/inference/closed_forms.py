"""Least squares and the softmax in NumPy."""

import numpy as np
from scipy.special import softmax

rng = np.random.default_rng(0)
X = np.column_stack([np.ones(60), rng.normal(size=(60, 2)) * [3, 0.1]])
Y = X @ [1, 2, -3] + rng.normal(size=60) * (1 + np.abs(X[:, 1]))
LABELS = (rng.gumbel(size=(60, 3)) + X @ rng.normal(size=(3, 3)) / 3).argmax(1)


def product(w, x):
    return x @ w


def sandwich(hessian, scores, clusters=None):
    if clusters is not None:
        scores = np.array([scores[clusters == label].sum(0) for label in np.unique(clusters)])
    inverse = np.linalg.pinv(hessian, 1e-11)
    return inverse @ np.cov(scores.T) @ inverse * len(scores)


def ridge(x=X, y=Y, weight=None, penalty=0.0, center=0.0):
    """The minimiser of Σ weight · r² + Σ penalty · (w − center)², its Hessian and the rows' scores."""
    weight, penalty = np.ones(len(y)) if weight is None else weight, penalty * np.ones(x.shape[1])
    half = (x.T * weight) @ x + np.diag(penalty)
    w = np.linalg.solve(half, x.T @ (weight * y) + penalty * center)
    return w, 2 * half, 2 * (weight * (x @ w - y))[:, None] * x


def softmax_terms(w, x, labels):
    """The Hessian of the summed cross-entropy of x @ w, and the rows' scores."""
    p = softmax(x @ w, 1)
    inner = p[:, :, None] * (np.eye(w.shape[1]) - p[:, None])
    hessian = np.einsum("ni,nj,nkl->ikjl", x, x, inner, optimize=True).reshape(w.size, -1)
    return hessian, (x[:, :, None] * (p - np.eye(w.shape[1])[labels])[:, None]).reshape(len(x), -1)


def softmax_fit(x=X, labels=LABELS):
    w = np.zeros((x.shape[1], labels.max() + 1))
    for _ in range(20):
        hessian, scores = softmax_terms(w, x, labels)
        w -= (np.linalg.pinv(hessian, 1e-11) @ scores.sum(0)).reshape(w.shape)
    return w, hessian, scores


def assert_covariance(result, expected, tolerance=1e-4):
    """Each entry relative to the two standard errors that it joins."""
    errors = np.sqrt(np.diag(expected))
    np.testing.assert_allclose(
        result.matrix / errors / errors[:, None], expected / errors / errors[:, None], 0, tolerance
    )
