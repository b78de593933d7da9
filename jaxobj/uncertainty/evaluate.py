"""The expected loss and metrics, with their standard errors, from a stream of held-out batches."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import require_untraced
from jaxobj.inputs.results import extensible
from jaxobj.inputs.types import Loss, PyTree
from jaxobj.objectives.batch import Batch, row_count
from jaxobj.objectives.keys import with_fresh_keys
from jaxobj.objectives.loaders import is_one_batch, length_of
from jaxobj.objectives.model_loss import ModelLoss
from jaxobj.objectives.objective import Objective, batches_for, keywords_for, model_loss_of
from jaxobj.objectives.parts import Parts
from jaxobj.progress import progress_bar, window_lengths
from jaxobj.reduction.totals import weighted
from jaxobj.tracing.programs import trace
from jaxobj.tracing.scans import LONGEST, Run, Scan
from jaxobj.uncertainty.moments import Moments


@extensible
class Evaluation(NamedTuple):
    """What `evaluate` returns.

    Attributes:
        mean: Σ w·ℓ / Σ w. With several losses, Σ scale × mean.
        standard_error: that of the mean. It takes rows as independent, and lets the entries within a row, such as
            a sequence's tokens, be correlated. It is NaN for one row.
        rows: how many have any live entry.
        weight: Σ w, or with several losses a dict of them by name.
        metrics: an `Evaluation` for each metric, or None. With several losses, they are under the losses' names.
        losses: with several losses, an `Evaluation` for each. Otherwise None.

    >>> classifier = jo.objective(lambda _, scores: scores, jo.cross_entropy)
    >>> jo.evaluate(classifier, None, (np.eye(2), [0, 0]), metrics={"right": jo.accuracy}).metrics["right"]
    Evaluation(0.5 ± 0.5, 2 rows)
    """

    mean: float
    standard_error: float
    rows: int
    weight: Any
    metrics: dict[str, Any] | None = None
    losses: dict[str, "Evaluation"] | None = None

    def __repr__(self) -> str:
        more = "".join(f", {key}={value}" for key in ("losses", "metrics") if (value := getattr(self, key)))
        return f"Evaluation({self.mean:.6g} ± {self.standard_error:.2g}, {self.rows} rows{more})"


def _metrics_by_loss(parts: Parts, metrics: object) -> list[Mapping[str, Loss]]:
    found: list[Any] = [{} if x is None else x for x in parts.split("metrics", metrics)]
    if not all(isinstance(x, Mapping) and all(map(callable, x.values())) for x in found):
        example = parts.named([{"accuracy": "..."}] * len(found))
        raise TypeError(f"metrics must hold functions of (prediction, target) by name, as in {example}.")
    return found


def _per_row(
    data: ModelLoss, functions: list[list[Loss]], params: PyTree, kwargs: dict[str, Any], batch: Batch
) -> list[Array]:
    """For each function, each row's weighted sum and its weight, as (2, rows)."""
    return [
        jnp.stack([x.sum(tuple(range(1, x.ndim))).ravel() for x in (values, weighted(jnp.ones_like(values), weights))])
        for entries, weights in zip(
            data.entries(functions, params, batch, kwargs), data.parts.weights(batch), strict=True
        )
        for values in entries
    ]


def _tables(
    data: ModelLoss, functions: list[list[Loss]], fixed: tuple, batches: Iterable[Batch], longest: int
) -> Iterator[list[np.ndarray]]:
    """`_per_row` of the batches, some at a time, as (2, rows). They are read while the device works on the next."""

    def step(params: PyTree, kwargs: dict[str, Any], _: None, batch: Batch, number: Array) -> tuple[None, list[Array]]:
        params, kwargs = with_fresh_keys(params, kwargs, number)
        return None, _per_row(data, functions, params, kwargs, batch)

    def read(sent: list[tuple[Run, Callable[[], list[np.ndarray]]]]) -> list[np.ndarray]:
        results = [wait() for _, wait in reversed(sent)][::-1]  # Only the first of these waits.
        tables = [np.hstack([x.swapaxes(0, 1).reshape(2, -1) for x in xs]) for xs in zip(*results, strict=True)]
        for (run, _), result in zip(sent, results, strict=True) if any(np.isnan(x).any() for x in tables) else ():
            for i in np.flatnonzero(np.any([np.isnan(x).any((1, 2)) for x in result], 0)):
                trace(functools.partial(_per_row, data, functions, batch=run.batches[i]), fixed=fixed)  # It may raise.
        return tables

    scan, lengths, pending = Scan(step, *fixed, longest=longest), window_lengths(longest), None
    numbered = ((number, batch) for number, batch in enumerate(batches) if row_count(batch) != 0)
    # Batches are kept until they have been checked, so no more than a few large ones are sent at once.
    while sent := [(run, scan(None, run)[1]) for run in scan.runs(itertools.islice(numbered, next(lengths)), 8)]:
        if pending is not None:
            yield read(pending)
        pending = sent
    if pending is not None:
        yield read(pending)


def evaluate(
    objective: Objective,
    params: PyTree,
    batches: Iterable[object],
    *,
    metrics: Mapping[str, Loss] | Mapping[str, Mapping[str, Loss]] | None = None,
    progress: bool = True,
    **model_kwargs: Any,
) -> Evaluation:
    """The mean loss Σ w·ℓ / Σ w over one batch or an iterable of them, without the penalty.

    Args:
        objective: from `jo.objective`.
        params, **model_kwargs: as for calling the objective.
        batches: one batch or an iterable of them. They may differ in size, and are streamed in constant memory.
        metrics: more functions of `(prediction, target)` by name, each with a value per example, to average in the
            same pass. With several losses, a dict of such dicts under the losses' names.
        progress: whether to show a bar after two seconds.

    Returns: an `Evaluation`.

    >>> error = jo.objective(lambda w, x: w * x, jo.absolute_error)
    >>> jo.evaluate(error, 0.0, [(np.ones(1), np.array([1.0])), (np.ones(2), np.array([2.0, 3.0]))])
    Evaluation(2 ± 0.58, 3 rows)
    """
    data = model_loss_of(objective, "evaluate")
    require_untraced("evaluate", (params, model_kwargs, objective.scales), "Loop in Python, or use objective.terms.")
    parts, by_loss = data.parts, _metrics_by_loss(data.parts, metrics)
    functions = [[loss, *more.values()] for loss, more in zip(parts.losses, by_loss, strict=True)]
    *firsts, count = itertools.accumulate(map(len, functions), initial=0)
    batches = [batches] if is_one_batch(batches, data.unpack) else batches
    moments, rows, are_paired, total = Moments(count), 0, True, length_of(batches)
    with progress_bar(batches_for(objective, batches, model_kwargs), total, "batch", progress) as bar:
        fixed = params, keywords_for(model_kwargs)
        for tables in _tables(data, functions, fixed, bar, 1 if total is not None and total < 8 else LONGEST):
            sums, weights = both = np.zeros((2, count, max(x.shape[1] for x in tables)))
            for k, x in enumerate(tables):
                both[:, k, : x.shape[1]] = x
            moments.add(sums, weights)
            rows += int(np.count_nonzero(weights[firsts].any(0)))
            are_paired &= len({tables[k].shape for k in firsts}) == 1
    if not rows:
        raise ValueError("There is no live row to evaluate: the batches are empty, spent, or wholly masked.")

    def alone(k: int) -> Evaluation:
        own = int(moments.rows[k])
        return Evaluation(*moments.combined({k: 1.0}, own), own, float(moments.weight[k]))

    found = [{name: alone(k) for k, name in enumerate(more, i + 1)} for i, more in zip(firsts, by_loss, strict=True)]
    losses = [alone(k)._replace(metrics=more or None) for k, more in zip(firsts, found, strict=True)]
    if objective.scales is None:
        return losses[0]
    mean, error = moments.combined(dict(zip(firsts, map(float, objective.scales), strict=True)), rows)
    weight, measured = parts.named([x.weight for x in losses]), {k: x for k, x in parts.named(found).items() if x}
    return Evaluation(mean, error if are_paired else math.nan, rows, weight, measured or None, parts.named(losses))
