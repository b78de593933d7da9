"""An objective seen from each row's predictions: how they move with the weights, and how its loss moves with them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inference.stream import Stream, as_batch_of
from jaxobj.inputs.trees import Others, copied, partition_floats
from jaxobj.inputs.types import PyTree
from jaxobj.losses.identity import require_smooth
from jaxobj.numerics.blocks import even_size, in_blocks
from jaxobj.numerics.vectors import joined, parted
from jaxobj.objectives.model_loss import ModelLoss
from jaxobj.objectives.objective import model_loss_of
from jaxobj.reduction.totals import weighted
from jaxobj.tracing.compiling import compiled
from jaxobj.tracing.programs import trace
from jaxobj.training.solver.posed import OnVector, Posed
from jaxobj.validation.folds import LANES

_ROWS, _DIRECTIONS, _TOGETHER = 2048, 256, 64  # in one call, and the directions in one pass of the model


class Row(NamedTuple):
    outputs: Array  # all that the model predicts for it, as a vector
    sums: Array  # Σ w·ℓ for each loss
    weights: Array  # Σ w likewise


class Local(NamedTuple):
    """For each strength and row. The derivatives are the objective's, in the row's outputs."""

    sums: np.ndarray
    weights: np.ndarray
    first: np.ndarray
    second: np.ndarray
    moves: np.ndarray  # of the outputs, along a given direction of the weights


def _row(data: ModelLoss, params: Others, rest: Others, kwargs: dict, floats: list, row: list, shift: Any) -> Row:
    """One row alone, so that a prediction that all rows share is its own too. `shift` is added to its outputs."""
    batch, seen = as_batch_of(rest, jax.tree.map(lambda x: x[None], row)), []

    def shifted(prediction: PyTree) -> PyTree:
        arrays, others = partition_floats(prediction)
        seen.append(joined(arrays))
        return others.combine(parted(seen[0] + shift, arrays))

    entries = data.followed_by(shifted).loss_entries(params.combine(floats), batch, copied(kwargs))
    weights = map(weighted, map(jnp.ones_like, entries), data.parts.weights(batch))
    return Row(seen[0], *(jnp.stack([x.sum() for x in xs]) for xs in (entries, weights)))


def _local(program: OnVector, chunk: list, shifts: Array, w: Array, factors: Array, direction: Array) -> Local:
    def row(w: Array, row: list, shift: Array) -> Local:
        def value(shift: Array) -> Array:
            return (program(w, row, shift).sums * factors).sum()

        found, moved = jax.jvp(lambda w: program(w, row, shift), (w,), (direction,))
        return Local._make([*found[1:], jax.grad(value)(shift), jax.hessian(value)(shift), moved.outputs])

    return jax.lax.map(lambda x: jax.vmap(row, (None, 0, 0))(x[0], chunk, x[1]), (w, shifts), batch_size=LANES)


def _columns(program: OnVector, chunk: list, w: Array, places: Array) -> Array:
    def outputs(w: Array) -> Array:
        like = program.program.code.result.outputs
        return jax.vmap(lambda row: program(w, row, jnp.zeros(like.shape, like.dtype)).outputs)(chunk)

    along = jax.linearize(outputs, w)[1]
    return jax.lax.map(lambda i: along(jax.nn.one_hot(i, len(w), dtype=w.dtype)), places, batch_size=_TOGETHER)


class Linearised:
    def __init__(self, posed: Posed) -> None:
        self.posed, self.data = posed, model_loss_of(posed.objective, "cross_validate")
        for loss in self.data.parts.losses:
            require_smooth(loss, "leave-one-out has no Newton step. Use folds=10, or a smooth loss such as huber.")
        self._stream = Stream(posed.batch, self.data.parts)
        if (count := len(self._stream.live)) < 2:
            raise ValueError("Leave-one-out needs at least two live rows.")
        self.count, self._rows = count, even_size(count, _ROWS)
        row = jax.tree.map(lambda x: x[0], self._stream.take(self._stream.live[:1]))

        def traced(shift: Any) -> Any:
            fixed = posed.others, self._stream.others, posed.kwargs
            return trace(lambda *args: _row(self.data, *args), list(posed.like), row, shift, fixed=fixed)

        try:
            self.outputs: jax.ShapeDtypeStruct = traced(0.0).code.result.outputs
        except Exception as error:
            error.add_note(
                "Leave-one-out gives the model each row alone. Put what has a value for each row in the inputs, and "
                "not in a keyword or a closure, or use folds=10."
            )
            raise
        self._program = OnVector.of(traced(self.outputs), posed.like)

    def _gathered(self, run: Callable[[slice, list], Any]) -> Any:
        """Results that have the rows on their second axis, over all the chunks."""
        found = [(run(span, chunk), is_new.argmax()) for span, chunk, is_new in self._stream.chunks(self._rows)]
        pieces = [jax.tree.map(lambda x, first=first: np.asarray(x)[:, first:], tree) for tree, first in found]
        return jax.tree.map(lambda *xs: np.concatenate(xs, 1), *pieces)

    def local(self, w: np.ndarray, shifts: np.ndarray, factors: np.ndarray, direction: np.ndarray) -> Local:
        """The objective is Σ `factors` × the sums, plus the penalty."""
        program, args = compiled(_local, self._program), jax.device_put((w, factors.astype(w.dtype), direction))
        return self._gathered(lambda span, chunk: program(chunk, shifts[:, span], *args))

    def jacobian(self, w: np.ndarray, places: np.ndarray) -> np.ndarray:
        """For each of these weights, the derivative of each row's outputs."""
        program, size = compiled(_columns, self._program), min(len(w), _DIRECTIONS)
        blocks = in_blocks(places.astype(np.int32), size)
        found = self._gathered(lambda _, chunk: [program(chunk, w, block) for block in blocks])
        return np.concatenate(found)[: len(places)]
