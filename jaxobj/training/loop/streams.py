"""Steps on the batches of an iterable."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import jax
import numpy as np
from jax import Array

from jaxobj.inputs.types import PyTree
from jaxobj.objectives.loaders import length_of
from jaxobj.objectives.model_loss import ModelLoss
from jaxobj.objectives.objective import batches_for
from jaxobj.tracing.scans import LONGEST, Scan
from jaxobj.training.loop.pacing import Tally
from jaxobj.training.loop.step import Carry, Outcome, Setup, step
from jaxobj.training.loop.windows import Window


def _step(setup: Setup, carry: Carry, batch: Any, is_last: Array) -> tuple[Carry, Outcome]:
    return step(
        setup, carry, batch, lambda extents: cast(Tally, carry.tally).place([x.weight for x in extents], is_last != 0)
    )


def _is_traced(x: object) -> bool:
    """A number in a batch may differ at each step, so it is traced like an array."""
    return isinstance(x, (np.ndarray, Array, np.generic, float, int))


class Stream:
    longest = LONGEST  # Batches are kept until their window has been checked.
    shuffler = None

    def __init__(self, setup: Setup, batches: Iterable, epochs: int, keywords: PyTree, earlier: dict | None) -> None:
        if epochs > 1 and isinstance(batches, Iterator):
            raise ValueError(
                f"data is an iterator, which is spent after one of the {epochs} epochs. Pass a list or a data "
                "loader, or let the iterator yield every epoch."
            )
        self.steps, data = length_of(batches), setup.objective.data
        is_sum = isinstance(data, ModelLoss) and data.reduction == "sum"
        self._counts_on_length = is_sum and not setup.objective.penalty.is_empty
        if self._counts_on_length and self.steps is None:
            raise ValueError(
                "A sum's penalty is shared among an epoch's batches, but data has no length. Pass a list or a loader "
                'that has one, or use reduction="mean" with the strength divided by the total weight.'
            )
        self._setup, self._batches, self._keywords = setup, batches, keywords
        self._scan = Scan(_step, setup, is_traced=_is_traced, longest=LONGEST)
        self.tally = (
            Tally.first(len(data.parts.losses), self.steps or 0, earlier) if isinstance(data, ModelLoss) else None
        )

    def _epoch(self) -> Iterator[tuple[bool, Any]]:
        """Each batch, after whether it is the last."""
        count, held = 0, None
        for count, batch in enumerate(batches_for(self._setup.objective, self._batches, self._keywords), 1):
            if count > 1:
                yield False, held
            held = batch
        if not count:
            raise ValueError("data holds no batches to train on. If it had some before, it cannot be read twice.")
        if self._counts_on_length and count != self.steps:
            raise ValueError(
                f"len(data) is {self.steps}, but an epoch had {count} batches, so their shares of the penalty do not "
                "add up. Correct its length, or pass a list."
            )
        yield True, held

    def windows(self, epochs: int, lengths: Iterator[int]) -> Iterator[Window]:
        marked = itertools.chain.from_iterable(self._epoch() for _ in range(epochs))
        while some := list(itertools.islice(marked, next(lengths))):
            yield self._window(some)

    def _window(self, marked: list[tuple[bool, Any]]) -> Window:
        def run(carry: Carry, first: int, end: int) -> tuple[Carry, Callable[[], Outcome]]:
            waits = []
            for alike in self._scan.runs(marked[first:end]):
                carry, wait = self._scan(carry, alike)
                waits.append(wait)
            return carry, lambda: jax.tree.map(lambda *xs: np.concatenate(xs), *(wait() for wait in waits))

        return Window(len(marked), lambda i: marked[i][1], run)
