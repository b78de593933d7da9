"""Steps that go to the device together, and what to say when one of them fails."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxobj.objectives.objective import check_batch
from jaxobj.training.fit import InvalidBatch, NonFiniteLoss
from jaxobj.training.loop.step import Carry, Outcome, Setup, all_finite


class Window(NamedTuple):
    length: int
    batch: Callable[[int], Any]
    run: Callable[[Carry, int, int], tuple[Carry, Callable[[], Outcome]]]
    """From one of its steps up to another: the carry after, and a function that waits for the outcomes."""


class Sent(NamedTuple):
    window: Window
    start: Carry
    outcomes: Callable[[], Outcome]


def _failures(outcomes: Outcome) -> np.ndarray:
    return np.asarray(~np.isfinite(outcomes.value) if outcomes.failed is None else outcomes.failed)


class Runner:
    """Runs windows, and keeps their history. A window is read only once the next is under way."""

    def __init__(self, setup: Setup, history: np.ndarray, bar: Any) -> None:
        self._setup, self._bar = setup, bar
        self._values, self._count = np.array(history, float), len(history)
        self._checked: Sent | None = None

    @property
    def history(self) -> np.ndarray:
        return self._values[: self._count]

    def run(self, carry: Carry, windows: Iterable[Window]) -> Carry:
        start, first, pending = carry, self._count, None
        for window in windows:
            after, outcomes = window.run(carry, 0, window.length)
            if pending is not None:
                self._check(pending)
            carry, pending = after, Sent(window, carry, functools.cache(outcomes))
        assert pending is not None
        self._check(pending)
        if not np.isfinite(self.history[first:]).any():  # The optimizer has skipped every batch.
            raise _failure(self._setup, None, pending, 0, self.history[: -pending.window.length])
        if not all_finite(carry.floats) and all_finite(start.floats):
            raise _failure(self._setup, None, pending, pending.window.length, self.history)
        return carry

    def _check(self, sent: Sent) -> None:
        values, failed = sent.outcomes().value, np.flatnonzero(_failures(sent.outcomes()))
        if self._count + len(values) > len(self._values):
            self._values = np.resize(self._values, 2 * (self._count + len(values)))
        self._values[self._count : self._count + len(values)] = values
        for bad in map(int, failed):
            raise _failure(self._setup, self._checked, sent, bad, self._values[: self._count + bad])
        self._checked, self._count = sent, self._count + len(values)
        self._bar.set_postfix_str(f"objective={values.mean():.4g}", refresh=False)
        self._bar.update(len(values))


def _failure(setup: Setup, earlier: Sent | None, sent: Sent, bad: int, history: np.ndarray) -> NonFiniteLoss:
    """The error for step `bad` of `sent`, or for its last update if that is its length.

    It replays the last steps to find the last good parameters, so that no step has to keep a copy.
    """
    good, before = sent.start, sent if bad else earlier
    if before is not None:
        run, last = before.window.run, (bad or before.window.length) - 1
        older = run(before.start, 0, last)[0]
        newer = run(older, last, last + 1)[0]
        # If the newest parameters still do well on the batch before, the fault is in the new batch.
        good = newer if all_finite(newer.floats) and not _failures(run(newer, last, last + 1)[1]()).any() else older

    params, value = setup.params(good.floats, good.own_state), np.nan
    kind, cause = NonFiniteLoss, "Lower the learning rate." if len(history) else "Look at the initial parameters."
    try:
        if bad < sent.window.length:
            batch, value = sent.window.batch(bad), float(sent.outcomes().value[bad])
            check_batch(setup.objective, params, batch, setup.keywords(good))
            if not all_finite(batch):
                cause = f"That batch holds NaN or inf: leave it out with mask= in jo.Batch. Already masked? {cause}"
    except ValueError as invalid:
        kind, cause = InvalidBatch, f"In that batch, {invalid}"
    found = "The gradient is not finite" if np.isfinite(value) else f"The objective is {value}"
    error = kind(f"{found} at step {len(history)}. {cause} The last good parameters are in this error's .params.")
    error.step, error.params, error.history = len(history), params, history
    return error
