"""The expected loss, and its standard error, from a stream of held-out batches."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import require_untraced
from jaxobj.inputs.types import PyTree
from jaxobj.objectives.batch import Batch, is_empty, is_one_batch
from jaxobj.objectives.keys import with_fresh_keys
from jaxobj.objectives.objective import Objective, batches_for, check_batch, keywords_for, model_loss_of
from jaxobj.penalties.penalty import Penalty
from jaxobj.progress import progress_bar
from jaxobj.reduction.totals import weighted
from jaxobj.reduction.weighting import entry_weights
from jaxobj.tracing.compiling import fresh_jit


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


def _per_row(objective: Objective, params: PyTree, kwargs: dict[str, Any], number: Array, batch: Batch) -> Array:
    """Each row's weighted loss and its weight, as (2, rows)."""
    params, kwargs = with_fresh_keys(params, kwargs, number)
    values = model_loss_of(objective, "evaluate").entries(params, batch, kwargs)
    weights = weighted(jnp.ones_like(values), entry_weights(batch.mask, batch.weight))
    return jnp.stack([x.sum(tuple(range(1, values.ndim))).ravel() for x in (values, weights)])


def _results(objective: Objective, params: PyTree, batches: Iterable, kwargs: dict[str, Any]) -> Iterator[np.ndarray]:
    """`_per_row` of each batch that has rows. A result is read while the device works on the next."""
    per_row = fresh_jit(_per_row, objective, params, kwargs)

    def read(batch: Batch, result: Array) -> np.ndarray:
        values = np.asarray(result)
        if np.isnan(values).any():
            check_batch(objective, params, batch, kwargs)
        return values

    pending = None
    for number, batch in enumerate(batches):
        if not is_empty(batch):
            result = per_row(np.int32(number), batch)
            if pending is not None:
                yield read(*pending)
            pending = batch, result
    if pending is not None:
        yield read(*pending)


def evaluate(
    objective: Objective, params: PyTree, batches: Iterable[object], *, progress: bool = True, **model_kwargs: Any
) -> Evaluation:
    """The mean loss Σ w·ℓ / Σ w over one batch or an iterable of them, without the penalty.

    The standard error takes rows as independent, and lets the entries within a row, such as a sequence's
    tokens, be correlated. Batches may differ in size, and are streamed in constant memory.

    >>> import jaxobj as jo
    >>> error = jo.objective(lambda w, x: w * x, jo.absolute_error)
    >>> evaluate(error, 0.0, [(np.ones(1), np.array([1.0])), (np.ones(2), np.array([2.0, 3.0]))])
    Evaluation(2 ± 0.58, 3 rows)
    """
    require_untraced("evaluate", (params, model_kwargs), "Loop in Python, or use objective.terms(...).loss.")
    objective = Objective(model_loss_of(objective, "evaluate"), Penalty())
    batches = [batches] if is_one_batch(batches) else batches
    moments = _Moments()
    total = len(batches) if isinstance(batches, Sized) else None
    with progress_bar(batches_for(objective, batches, model_kwargs), total, "batch", progress) as bar:
        results = _results(objective, params, bar, keywords_for(model_kwargs))
        while some := list(itertools.islice(results, 32)):
            moments = moments.plus(*np.concatenate(some, 1, dtype=np.float64))
    if not moments.rows:
        raise ValueError("There is no live row to evaluate: the batches are empty, spent, or wholly masked.")
    n = moments.rows
    error = math.sqrt(max(moments.ee, 0) * n / (n - 1)) / moments.w if n > 1 else math.nan
    return Evaluation(float(moments.mean), float(error), n, float(moments.w))
