"""The expected loss, and its standard error, from a stream of held-out batches."""

import math
from collections.abc import Iterable, Sized
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import Tree
from jaxobj.inputs.progress import progress_bar
from jaxobj.inputs.trees import Rest, for_jit
from jaxobj.objectives.batch import Batch, as_batch, is_one_batch, split_rows, with_arrays, with_dead_rows
from jaxobj.objectives.keys import fold_keys
from jaxobj.objectives.objective import Objective, check_batch, model_loss_of
from jaxobj.penalties.penalty import Penalty
from jaxobj.reduction.totals import weighted
from jaxobj.reduction.weights import entry_weights


class Evaluation(NamedTuple):
    """`rows` counts those with any live entry, and `weight` is Σ w. One row has a standard error of NaN."""

    mean: float
    standard_error: float
    rows: int
    weight: float

    def __repr__(self) -> str:
        return f"Evaluation({self.mean:.6g} ± {self.standard_error:.2g}, {self.rows} rows)"


class _Moments(NamedTuple):
    """Of rows with loss sums s and weights w, where e = s − mean · w."""

    rows: int = 0
    mean: float = 0.0
    w: float = 0.0
    ww: float = 0.0
    ew: float = 0.0
    ee: float = 0.0

    def plus(self, s: np.ndarray, w: np.ndarray) -> "_Moments":
        """With more rows. Everything is re-centred on the new mean, so a large mean cancels nothing."""
        rows, total = self.rows + int(np.count_nonzero(w)), self.w + w.sum()
        if not (np.isfinite(s).all() and math.isfinite(self.mean)):
            return _Moments(rows, sum(s[~np.isfinite(s)].tolist(), float(self.mean)), total, ee=math.nan)
        shift = (s - self.mean * w).sum() / total if total else 0.0
        e = s - (self.mean + shift) * w
        ee = self.ee - 2 * shift * self.ew + shift**2 * self.ww + e @ e
        ew = self.ew - shift * self.ww + e @ w
        return _Moments(rows, self.mean + shift, total, self.ww + w @ w, ew, ee)


@jax.jit
def _per_row(objective: Objective, inputs: Rest, batch: Rest, number: Array) -> tuple[Array, Array]:
    (params, kwargs), rows = inputs.join([]), batch.join([])
    values = model_loss_of(objective, "evaluate").entries(params, rows, fold_keys(kwargs, number))
    weights = weighted(jnp.ones_like(values), entry_weights(rows.mask, rows.weight))
    within = tuple(range(1, values.ndim))
    return values.sum(within), weights.sum(within)


def _padded(batch: Batch, usual: int) -> Batch:
    """Masked copies of rows added up to the usual size or a power of 2, so that few sizes need compiling."""
    rows, rest = split_rows(batch)
    count = len(rows[0])
    size = usual if usual // 2 < count <= usual else 1 << (count - 1).bit_length()
    if size == count:
        return batch
    index = np.arange(size)
    return with_dead_rows(rest.join([np.asarray(x)[index % count] for x in rows]), index < count)


def evaluate(
    objective: Objective, params: Tree, batches: Iterable | Any, *, progress: bool = True, **model_kwargs: Any
) -> Evaluation:
    """The mean loss Σ w·ℓ / Σ w over one batch or an iterable of them, without the penalty.

    The standard error takes rows as independent, and lets the entries within a row, such as a sequence's
    tokens, be correlated. Batches may differ in size, and are streamed in constant memory.

    >>> import jaxobj as jo
    >>> error = jo.objective(lambda w, x: w * x, jo.absolute_error)
    >>> evaluate(error, 0.0, [(np.ones(1), np.array([1.0])), (np.ones(2), np.array([2.0, 3.0]))])
    Evaluation(2 ± 0.58, 3 rows)
    """
    objective = Objective(model_loss_of(objective, "evaluate"), Penalty())
    batches = [batches] if is_one_batch(batches) else batches
    inputs, moments, pending, first = for_jit((params, model_kwargs)), _Moments(), None, 0

    def added(batch: Batch, results: tuple[Array, Array]) -> _Moments:
        s, w = (np.asarray(x, np.float64).ravel() for x in results)
        if np.isnan(s).any():
            check_batch(objective, params, batch, model_kwargs)
        return moments.plus(s, w)

    with progress_bar(len(batches) if isinstance(batches, Sized) else None, "batch", progress) as bar:
        for number, given in enumerate(batches):
            batch = with_arrays(as_batch(given))
            count = len(split_rows(batch)[0][0])
            if count:
                first = first or count
                results = _per_row(objective, inputs, for_jit(_padded(batch, first)), number)
                moments = moments if pending is None else added(*pending)  # The device is busy meanwhile.
                pending = batch, results
            bar.update()
    moments = moments if pending is None else added(*pending)
    if not moments.rows:
        raise ValueError("There is no live row to evaluate: the batches are empty, spent, or wholly masked.")
    n = moments.rows
    error = math.sqrt(max(moments.ee, 0) * n / (n - 1)) / moments.w if n > 1 else math.nan
    return Evaluation(float(moments.mean), float(error), n, float(moments.w))
