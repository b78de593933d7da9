"""The sum of the rows' outer products."""

import numpy as np
from jax import Array

from jaxobj.training.solver.problem import product


def gram(rows: Array, is_negative: Array | None = None) -> np.ndarray:
    """Σ ±r rᵀ. On a CPU it is NumPy's, which forms one triangle where XLA forms both."""
    if is_negative is not None and (signs := np.asarray(is_negative)[:, None]).any():
        return gram(rows * (~signs).astype(rows.dtype)) - gram(rows * signs.astype(rows.dtype))
    if any(device.platform != "cpu" for device in rows.devices()):
        return np.asarray(product(rows.T, rows))
    with np.errstate(all="ignore"):
        return (on_host := np.asarray(rows)).T @ on_host
