"""Add up the rows' scores: their total, and their spread by row and by cluster."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inference.sums import RowSums, Scored, one_behind
from jaxobj.numerics.products import gram, product


class Spread(NamedTuple):
    """Sums over the rows."""

    gradient: np.ndarray
    gradient_size: np.ndarray  # Σ |s|
    gradient_gap: np.ndarray  # between the rows alone and together
    value_size: np.ndarray
    value_gap: np.ndarray
    squares: list[np.ndarray]  # G/(G − 1) · Σ (s − mean)(s − mean)ᵀ by row, and then by cluster, if asked for


@functools.partial(jax.jit, static_argnames="is_squared")
def _summed(
    scored: Scored, is_new: Array, ids: Array | None, centres: Array, basis: Array | None, is_squared: bool
) -> tuple[list[Array], list[Array], list[Array]]:
    """A chunk's part of the `Spread`'s vectors and matrices, and the scores of its first and last cluster."""
    scores, values, gradient, together = scored
    gaps = jnp.abs(scores.sum(0) - gradient), jnp.abs(values).sum(), jnp.abs(values - together).sum()
    vectors = [gradient, jnp.abs(scores).sum(0), *gaps]

    def square(scores: Array, counts: Array, centre: Array) -> list[Array]:
        centred = jnp.where(counts[:, None], scores - centre[None], 0)
        centred = centred if basis is None else product(centred, basis)
        return [centred.sum(0), gram(centred)]

    if ids is None:
        return vectors, square(scores, is_new, centres[0]) if is_squared else [], []
    # The clusters at a chunk's ends may go on in its neighbours.
    sums, place = jax.ops.segment_sum(scores, ids, len(ids), indices_are_sorted=True), jnp.arange(len(ids))
    squares = square(scores, is_new, centres[0]) + square(sums, (place > 0) & (place < ids[-1]), centres[1])
    return vectors, squares, [sums[0], sums[ids[-1]]]


def spread_of(
    sums: RowSums, total: np.ndarray | None, clusters: np.ndarray | None = None, basis: np.ndarray | None = None
) -> Spread:
    """`total` is about what the scores add up to, so that they are centred before they are squared.

    Without it there are no squares. With a `basis`, they are those of the scores times that.
    """
    dtype, counts = sums.estimates.dtype, [sums.count, 1 if clusters is None else int(clusters.max()) + 1]
    centres = np.stack([np.zeros(sums.size) if total is None else total / n for n in counts]).astype(dtype)
    fixed = jax.device_put((centres, None if basis is None else basis.astype(dtype)))
    order = None if clusters is None else np.argsort(clusters, kind="stable")
    labels = None if clusters is None else clusters[order]

    def started(span: slice, is_new: np.ndarray, scored: Scored) -> tuple:
        if labels is None:
            return (), _summed(scored, is_new, None, *fixed, total is not None)
        first = labels[span][is_new.argmax()]
        ids = np.maximum(labels[span] - first, 0).astype(np.int32)
        return dict.fromkeys([first, labels[span][-1]]), _summed(scored, is_new, ids, *fixed, True)

    found: list[Any] = []
    edges: dict[int, np.ndarray] = {}
    chunks = sums.scores(None if order is None else sums.stream.live[order])
    for ends, (vectors, squares, at_ends) in one_behind(started(*chunk) for chunk in chunks):
        found = found or [np.zeros(x.shape) for x in vectors + squares]
        for so_far, x in zip(found, vectors + squares, strict=True):
            so_far += np.asarray(x)
        for label, x in zip(ends, at_ends, strict=False):
            edges[label] = edges.get(label, 0) + np.asarray(x, np.float64)
    if edges:
        centred = np.array(list(edges.values())) - centres[1]
        centred = centred if basis is None else centred @ basis
        found[-2:] = found[-2] + centred.sum(0), found[-1] + centred.T @ centred
    moments = zip(found[5::2], found[6::2], counts, strict=False)
    return Spread._make([*found[:5], [(square - np.outer(x, x) / n) * n / (n - 1) for x, square, n in moments]])
