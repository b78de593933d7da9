"""What stands in for the loss's Hessian H on some columns: all of it, its few largest directions, or its diagonal."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxobj.numerics.cholesky import inverse_root
from jaxobj.training.paths.linear.columns import Columns, DenseColumns
from jaxobj.training.paths.linear.shrinking import Shrinker

_RANK = 8


class Metric(NamedTuple):
    solve: Callable[[np.ndarray], np.ndarray]  # each row times (H + diag(stiffness))⁻¹
    stiffness: np.ndarray
    diagonal: np.ndarray  # of H
    is_whole: bool
    independence: float  # the share of a typical column that the others do not explain


def metric_for(columns: Columns, bends: np.ndarray, shrinker: Shrinker, independence: float) -> Metric:
    """`bends` are the rows' curvatures, and `independence` is that of a like set of columns."""
    hessian = columns.gram(bends) if columns.is_gram_cheap else None
    diagonal = columns.diagonal(bends) if hessian is None else np.diagonal(hessian).copy()
    scale = shrinker.levelled(diagonal)
    scale = np.where(scale > 0, scale, scale.max())
    if hessian is not None:
        # Splitting is quickest with a stiffness amid the eigenvalues. The intercept has no penalty to split from.
        stiffness = scale * independence
        stiffness[-1] = scale[-1] / 1024
        hessian[np.diag_indices_from(hessian)] += stiffness
        root = inverse_root(hessian)
        inverse = root.T @ root
        independence = max(float(np.median((1 / np.diagonal(inverse) - stiffness) / scale)), 1e-4) ** 0.8
        return Metric(lambda x: x @ inverse, stiffness, diagonal, True, independence)
    if not isinstance(columns, DenseColumns):
        return Metric(lambda x: x / (1.5 * scale), 1.5 * scale, diagonal, False, independence)

    unit = 1 / np.sqrt(scale)
    bent = np.random.default_rng(0).standard_normal((_RANK, len(unit))).astype(unit.dtype)
    for _ in range(3):
        basis = np.linalg.qr(bent.T)[0].T
        bent = columns.transposed(columns.times(basis * unit) * bends) * unit
    values, mixes = np.linalg.eigh(bent @ basis.T)
    rest = 0.6 * max(float(values[0]), 1)
    directions, changes = mixes.T @ basis * unit, 1 / (values - values[0] + rest) - 1 / rest
    stiffness = rest * scale
    return Metric(
        lambda x: x / stiffness + x @ directions.T * changes @ directions, stiffness, diagonal, False, independence
    )
