"""Refit a path without each fold. A fold is left out by its weights, so all of them run the same programs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.domains import require_count
from jaxobj.inputs.labels import label_numbers
from jaxobj.objectives.batch import row_count
from jaxobj.objectives.keys import host_generator
from jaxobj.objectives.objective import Objective, model_loss_of
from jaxobj.objectives.parts import Parts
from jaxobj.reduction.weighting import entry_weights, live_indices
from jaxobj.tracing.compiling import compiled
from jaxobj.training.paths.path import Walked, walked
from jaxobj.training.solver.posed import OnVector, Posed

LANES = 10  # strengths that share a pass over the data


class HeldOut(NamedTuple):
    sums: np.ndarray  # Σ w·ℓ, for each strength, fold and loss
    weights: np.ndarray  # Σ w, for each fold and loss
    status: np.ndarray  # for each path that was solved, and each strength


def _parts(posed: Posed) -> Parts:
    return model_loss_of(posed.objective, "cross_validate").parts


def fold_numbers(posed: Posed, folds: Any, key: Array | None) -> np.ndarray:
    """Each row's, from 0, and −1 for one that is masked. Padding moves no row to another fold."""
    if isinstance(folds, str):
        raise ValueError(f'folds must be a count, a label for each row or "leave-one-out", but is {folds!r}.')
    numbers = np.full(row_count(posed.batch) or 0, -1)
    rows = live_indices(_parts(posed).weights(posed.batch), len(numbers))
    if np.ndim(folds):
        numbers[rows] = label_numbers("folds", folds, len(numbers), rows)
    elif (count := require_count("folds", folds)) > len(rows):
        raise ValueError(f"folds={count} is more than the {len(rows)} live rows. Use fewer.")
    else:
        numbers[rows] = host_generator(key).permutation(len(rows)) % count
    if numbers.max(initial=0) < 1:
        raise ValueError("Cross-validation needs at least two folds with live rows: one to fit, and one to hold out.")
    return numbers


def _totals(smooth: Objective, tree: Callable, keywords: Callable, batch: Any, floats: list, _: Array) -> Array:
    data = model_loss_of(smooth, "cross_validate")
    found = data.reduced(tree(floats), batch, keywords(), lambda extents: [1.0] * len(extents))
    weights = jnp.stack([x.weight for x in found.extents])
    return jnp.stack([jnp.stack(found.losses) * (weights if data.reduction == "mean" else 1), weights])


def _at_each(program: OnVector, w: Array) -> Array:
    return jax.lax.map(lambda w: program(w, jnp.ones((), w.dtype)), w, batch_size=LANES)


def totals_at(posed: Posed, w: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each loss's Σ w·ℓ at each of these vectors, and its Σ w."""
    found = np.asarray(compiled(_at_each, posed.traced(_totals))(w), np.float64)
    return found[:, 0], found[0, 1]


def held_out_folds(posed: Posed, numbers: np.ndarray, whole: Walked, limits: tuple, bar: Any) -> HeldOut:
    parts, totals, status = _parts(posed), [], [whole.status]

    def on(rows: np.ndarray) -> Posed:
        return posed.reweighted(parts.named([entry_weights(rows, w) for w in parts.weights(posed.batch)]))

    for fold in range(numbers.max() + 1):
        found = walked(on(numbers != fold), whole.strengths.astype(float), limits, bar)
        totals.append(totals_at(on(numbers == fold), found.w))
        status.append(found.status)
    return HeldOut(np.stack([x for x, _ in totals], 1), np.stack([x for _, x in totals]), np.stack(status))
