"""An objective as a sum over rows: each row's score, and the curvature of all of them, from streamed chunks."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inference.estimates import Estimates
from jaxobj.inference.footprint import BUDGET, Footprint
from jaxobj.inference.held import Held
from jaxobj.inference.rank_one import has_rank_one_rows, rank_one_hessian
from jaxobj.inference.stream import Stream
from jaxobj.inputs.types import Loss
from jaxobj.numerics.blocks import even_size, in_blocks
from jaxobj.numerics.vectors import joined, parted_on_host
from jaxobj.objectives.batch import Batch
from jaxobj.objectives.objective import Objective, model_loss_of, scales_on_host
from jaxobj.objectives.parts import Parts
from jaxobj.tracing.compiling import compiled
from jaxobj.tracing.programs import trace
from jaxobj.training.solver.posed import OnVector

_MOST_ROWS = 2048  # that are added in the working precision, before float64 takes over
_LEAST_FOR_RANK_ONE = 32  # parameters. With fewer, that program does not repay its compiling.
_ROWS_ALONE = (
    "jo.covariance gives the model a few rows at a time, and each row alone. Put what has a value for each row in the "
    "batch, and not in a keyword, a closure or a loss's options, and let the model take any number of rows."
)


class Scored(NamedTuple):
    """A chunk's rows. Those that an earlier chunk had are 0."""

    scores: Array  # the gradient of each row, when it is alone
    values: Array  # likewise
    gradient: Array  # of all of them together
    together: Array  # their values then


def _scored(held: Held, floats: list[Array], chunk: list[Any], factors: Array, is_new: Array) -> Scored:
    def alone(row: list[Any], is_new: Array) -> tuple[Array, Array]:
        score, value = held.gradient(floats, jax.tree.map(lambda x: x[None], row), factors, is_new[None])
        return joined(score), value[0]

    gradient, together = held.gradient(floats, chunk, factors, is_new)
    scores, values = jax.vmap(alone)(chunk, is_new)
    return Scored(scores, jnp.where(is_new, values, 0), joined(gradient), jnp.where(is_new, together, 0))


def _bent(held: Held, floats: list[Array], chunk: list[Any], factors: Array, is_new: Array, along: list) -> Array:
    bend = jax.linearize(lambda floats: held.gradient(floats, chunk, factors, is_new)[0], floats)[1]
    return jax.vmap(lambda x: joined(bend(x)))(along)


class RowSums:
    """The data term is `unit` times the sum of the rows' values, which are scaled to have weights of about 1.

    The objective as a sum is that, plus `penalty_weight` times the penalty.
    """

    def __init__(self, objective: Objective, estimates: Estimates, batch: Batch, kwargs: dict[str, Any]) -> None:
        data = dataclasses.replace(model_loss_of(objective, "covariance"), chunk_size=None)
        self.estimates, self.stream = estimates, Stream(batch, data.parts)
        self.held = Held(data, estimates.others, self.stream.others, kwargs)
        self.count, self.size = len(self.stream.live), len(estimates.vector)
        shapes, width = self._survey()
        totals, scales = self.stream.weight_totals(shapes), scales_on_host(objective)
        self.unit, self.penalty_weight = totals.max() / self.count, 1.0
        if data.reduction == "mean":
            self.penalty_weight, scales = totals.max(), scales * totals.max() / np.where(totals == 0, np.inf, totals)
        self.factors = (scales / self.unit).astype(estimates.dtype)
        most = BUDGET // (self.size + width + self.stream.row_size)
        rows = max(2, min(most, _MOST_ROWS, max(256, BUDGET // (width * self.size))))
        self.rows = min(self.count, max(2, even_size(self.count, rows)))  # Even chunks overlap the least.
        self.block = even_size(self.size, max(1, BUDGET // (self.rows * width)))  # directions at once
        self._programs: dict[object, Callable[..., Any]] = {}

    def _survey(self) -> tuple[list[tuple[int, ...]], int]:
        """The shape of a row's entries in each loss, and how many numbers a row holds for each direction."""
        held, like, sizes = self.held, list(self.estimates.like), list[Footprint]()
        for count in 1, 2:
            chunk = self.stream.take(self.stream.live[:1].repeat(count))

            def linear(floats: list[Array], chunk: list[Any], sizes: list[Footprint] = sizes) -> list[Array]:

                entries, predict = held.entries(floats, chunk), functools.partial(held.prediction, chunk=chunk)
                sizes.append(Footprint.of(jax.make_jaxpr(jax.linearize(predict, floats)[1])(floats).jaxpr))
                return entries

            try:
                program = trace(linear, like, chunk)
            except Exception as error:
                error.add_note(_ROWS_ALONE)
                raise
            for x in program.code.result:
                if x.shape[:1] != (count,):
                    raise ValueError(f"On {count} of the rows, the loss has shape {x.shape}. {_ROWS_ALONE}")
        self.values_eps, self.eps = Footprint.of(program.code.jaxpr).eps, sizes[1].eps
        self.eps = max(self.eps, *(float(jnp.finfo(x.dtype).eps) for x in (*like, *program.code.result)))
        if self.eps > 1e-6:
            raise ValueError(
                f"The model takes the selected parameters through {sizes[1].coarsest}, which has too few digits for a "
                "curvature. Have it compute in float32 here. The parameters themselves may be of any type."
            )
        return [x.shape[1:] for x in program.code.result], max(1, sizes[1].size - sizes[0].size)

    def _compiled(self, fn: Callable[..., Any], losses: Sequence[Loss], *more: Any) -> Callable[..., Any]:
        data, like = self.held.data, self.estimates.like
        data = dataclasses.replace(data, loss=Parts(tuple(losses), data.parts.names))
        args = list(like), self.stream.take(self.stream.live[: self.rows]), self.factors, np.ones(self.rows, bool)
        program = trace(lambda *xs: fn(Held(data, *xs[:3]), *xs[3:]), *args, *more, fixed=self.held[1:])
        return compiled(OnVector.__call__, OnVector.of(program, like))

    def scores(self, order: np.ndarray | None = None) -> Iterator[tuple[slice, np.ndarray, Scored]]:
        """The live rows, or these, a chunk at a time: the chunk's span of them, which are new, and their scores."""
        if _scored not in self._programs:
            self._programs[_scored] = self._compiled(_scored, self.held.data.parts.losses)
        w, factors = jax.device_put((self.estimates.vector.astype(self.estimates.dtype), self.factors))
        for span, chunk, is_new in self.stream.chunks(self.rows, order):
            yield span, is_new, self._programs[_scored](w, chunk, factors, is_new)

    def hessian(self, losses: tuple[Loss, ...]) -> np.ndarray:
        """That of the sum of the rows' values, under these losses."""
        row = self.stream.take(self.stream.live[:1])
        if self.size < _LEAST_FOR_RANK_ONE or not has_rank_one_rows(self.held, self.estimates.like, row):
            return self.bent(losses, np.eye(self.size))
        program, total = self._compiled(rank_one_hessian, losses), np.zeros((self.size, self.size))
        w, factors = jax.device_put((self.estimates.vector.astype(self.estimates.dtype), self.factors))
        for part in one_behind(program(w, x, factors, is_new) for _, x, is_new in self.stream.chunks(self.rows)):
            total += np.asarray(part)
        return total

    def bent(self, losses: tuple[Loss, ...], directions: np.ndarray, at: np.ndarray | None = None) -> np.ndarray:
        """The Hessian of the sum of the rows' values, under these losses, times each column of `directions`."""
        like, count, dtype = self.estimates.like, directions.shape[1], self.estimates.dtype
        # A narrower program is worth compiling only where it saves much work.
        block = min(count, self.block) if self.count * self.size * self.block > 2**32 else self.block
        if (losses, block) not in self._programs:
            along = [jax.ShapeDtypeStruct((block, *x.shape), x.dtype) for x in like]
            self._programs[losses, block] = self._compiled(_bent, losses, along)
        blocks = [jax.device_put(parted_on_host(x, like)) for x in in_blocks(directions.T.astype(dtype), block)]
        w, factors = jax.device_put(((self.estimates.vector if at is None else at).astype(dtype), self.factors))
        results = (
            (k, self._programs[losses, block](w, chunk, factors, is_new, along))
            for _, chunk, is_new in self.stream.chunks(self.rows)
            for k, along in enumerate(blocks)
        )
        total = np.zeros((len(blocks), block, self.size))
        for k, result in one_behind(results):
            total[k] += np.asarray(result)
        return total.reshape(-1, self.size)[:count].T


def one_behind(results: Iterator[Any]) -> Iterator[Any]:
    """The same items, each given only once the next is under way, so that the device need not wait for the host."""
    pending = next(results)
    for result in results:
        yield pending
        pending = result
    yield pending
