"""Refuse data whose variation would be lost in float32."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxobj.inputs.arrays import working_dtype
from jaxobj.inputs.types import PyTree

_LOST = 2.0**-10  # the share of a column's range that rounding may take


def require_resolved(name: str, tree: PyTree, live: Sequence[np.ndarray] = ()) -> None:
    """Raise for a column of a NumPy array, such as timestamps, that is too large for how little its live rows vary."""
    for path, x in jax.tree.leaves_with_path(tree):
        if isinstance(x, np.ndarray) and x.ndim and x.dtype.char in "diIlLqQ" and working_dtype() != np.float64:
            _require_resolved(name + jax.tree_util.keystr(path), x, live)


def _require_resolved(name: str, x: np.ndarray, live: Sequence[np.ndarray]) -> None:
    keep = np.ones(len(x), bool)
    for flags in live:
        keep &= flags.any(tuple(range(1, flags.ndim))) if len(flags) == len(x) else True
    rows = np.flatnonzero(keep)
    table = x.reshape(len(x), math.prod(x.shape[1:]))
    if len(rows) < 3:  # Two values may be close by chance, so take all the entries as one column.
        table = table[rows].reshape(-1, 1)
        rows = np.arange(len(table))
    if len(rows) < 3:
        return
    with np.errstate(all="ignore"):
        low, high = _ends(table[rows[:16]])
        # Within ±1, such a column is a saturated probability or activation, and as good as constant.
        columns = np.flatnonzero(~(high - low > abs(high) * 2.0**-24 / _LOST) & ~(abs(high) <= 1))
        if not columns.size:
            return
        values = table[np.ix_(rows, columns)].astype(float)
        (low, high), rounding = _ends(values), _ends(abs(values - values.astype(np.float32)))[1]
        varies = high - low > abs(high) * 2.0**-44  # by more than float64's own rounding
        lost = varies & (rounding > _LOST * (high - low)) & np.isfinite(rounding)
    for i in np.flatnonzero(lost):
        column = f"Column {columns[i]} of {name}" if table.shape[1] > 1 else name
        raise ValueError(
            f"{column} runs only from {low[i]:.15g} to {high[i]:.15g}, and float32 would round those differences "
            'away. Centre it by subtracting its mean, or enable x64: jax.config.update("jax_enable_x64", True). '
            "If it holds ids, or the differences are noise, pass jnp.asarray of it."
        )


def _ends(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's least and greatest value, ignoring NaN."""
    return np.fmin.reduce(values, 0, float), np.fmax.reduce(values, 0, float)
