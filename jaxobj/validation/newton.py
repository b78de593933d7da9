"""How each row's outputs move in one Newton step toward the fit without it, for a model linear in its weights.

With J, s and D the row's Jacobian and its loss's first two derivatives, and K = J H⁻¹ Jᵀ, they move by
K (I − D K)⁻¹ s. The eigenvalues of D K are the row's leverages.
"""

import contextlib

import numpy as np

from jaxobj.inference.curvature import Curvature
from jaxobj.numerics.cholesky import inverse_root


def newton_steps(
    jacobian: np.ndarray, first: np.ndarray, second: np.ndarray, slope: np.ndarray, bend: np.ndarray, eps: float
) -> tuple[np.ndarray, float]:
    """How each row's outputs move without it, and about 1 less the largest leverage."""
    jacobian, width = jacobian.reshape(len(jacobian), first.size), first.shape[1]
    if bend.ndim == 1 and (bend > 0).sum() > first.size + 1:
        jacobian, slope, bend = _fewer(jacobian, slope, bend)
    # Rounding in a row's one curvature leaves a flat direction flat, but not so in a matrix of them.
    noise = eps if width > 1 else max(64 * eps**2, float(np.finfo(float).eps))
    for dtype in dict.fromkeys([jacobian.dtype, np.dtype(float)]):  # float32 is twice as quick, where it is enough.
        args = (x.astype(dtype, copy=False) for x in (jacobian, first, second, slope, bend))
        with contextlib.suppress(np.linalg.LinAlgError):
            steps, gap, error = _solved(*args, noise=noise if dtype == np.float64 else None)
            if dtype == np.float64 or error < 0.01 * gap:
                return steps, gap
    return np.zeros_like(first), 0.0


def _fewer(jacobian: np.ndarray, slope: np.ndarray, bend: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Under a ridge only inner products count, and one weight for each output can have the same ones."""
    is_held = bend > 0
    scaled = np.column_stack([jacobian[is_held], slope[is_held]]) / np.sqrt(bend[is_held, None])
    values, vectors = np.linalg.eigh(scaled.T @ scaled)
    fewer = (vectors * np.sqrt(np.maximum(values, 0))).T
    jacobian = np.vstack([jacobian[~is_held], fewer[:, :-1]])
    return jacobian, np.r_[slope[~is_held], fewer[:, -1]], np.r_[bend[~is_held], np.ones(len(fewer))]


def _solved(*problem: np.ndarray, noise: float | None) -> tuple[np.ndarray, float, float]:
    """As `newton_steps`, with the rounding error of a leverage. With `noise`, a direction that flat is left out."""
    jacobian, first, second, slope, bend = problem
    count, width = first.shape
    bent = np.einsum("mnd,nde->mne", jacobian.reshape(-1, count, width), second).reshape(jacobian.shape)
    hessian = bent @ jacobian.T + (np.diag(bend) if bend.ndim == 1 else bend)
    try:
        root = inverse_root(hessian)
        inflation = float((np.square(root).sum(0) * np.diagonal(hessian)).max(initial=0))
    except np.linalg.LinAlgError:
        inflation = np.inf
    if not 1e3 * inflation * (noise or 1e-9) < 1:
        if noise is None or (curvature := Curvature(hessian, noise)).falling.size:
            raise np.linalg.LinAlgError("The linearised objective shows no minimum.")
        root = curvature.root.T
    whitened = np.matmul(root, jacobian, out=bent).reshape(-1, count, width)
    spread = np.einsum("mnd,mne->nde", whitened, whitened)
    # What the solver left of the way to the minimum.
    drift = -np.tensordot(root @ (jacobian @ first.ravel() + slope), whitened, 1)[..., None]
    rest = np.eye(width) - second @ spread
    gains = np.linalg.inv(rest) if width > 1 else 1 / rest
    steps = drift + spread @ gains @ (first[..., None] + second @ drift)
    gaps = np.sign(np.linalg.det(rest) if width > 1 else rest[:, 0, 0]) / np.abs(gains).max((1, 2))
    return steps[..., 0], float(gaps.min()), inflation * len(root) ** 0.5 * float(np.finfo(root.dtype).eps)
