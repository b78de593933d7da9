"""A short minibatch loop on the host."""

import time
from collections.abc import Iterable
from typing import Any, Generic, NamedTuple

import jax
import numpy as np
import optax
from jax import Array

from jaxobj.inputs.arrays import is_floating, require_untraced
from jaxobj.inputs.domains import require_count
from jaxobj.inputs.trees import partition_floats, trainable
from jaxobj.inputs.types import ObjectiveFunction, Params
from jaxobj.objectives.batch import is_one_batch
from jaxobj.objectives.keys import with_fresh_keys
from jaxobj.objectives.objective import batch_for, check_batch, keywords_for, penalized
from jaxobj.progress import progress_bar
from jaxobj.tracing.compiling import on_device
from jaxobj.training.accumulate import checked_state
from jaxobj.training.pairing import as_optimizer
from jaxobj.training.steps import ArraySteps, Setup, StreamSteps, Window, first_carry, fresh_step

_WINDOW_SECONDS = 0.1


class Fit(NamedTuple, Generic[Params]):
    """`history` holds the objective's value at each step, before that step's update."""

    params: Params
    history: np.ndarray
    state: optax.OptState

    def __repr__(self) -> str:
        return f"Fit({len(self.history)} steps, objective {self.history[0]:.4g} -> {self.history[-1]:.4g})"


class NonFiniteLoss(FloatingPointError):
    """Raised by `fit`. It carries the `step`, counted from 0, the last good `params`, and the `history` before."""

    step: int
    params: Any
    history: np.ndarray


class InvalidBatch(NonFiniteLoss, ValueError):
    """A non-finite loss whose cause is a bad target or weight."""


def fit(
    objective: ObjectiveFunction,
    params: Params,
    data: Iterable[object],
    optimizer: optax.GradientTransformation,
    *,
    epochs: int = 1,
    batch_size: int | None = None,
    key: Array | None = None,
    model_kwargs: dict[str, Any] | None = None,
    progress: bool = True,
) -> Fit[Params]:
    """Train the floating-point arrays in `params` with an optax optimizer.

    `data` is one batch of arrays, or an iterable of batches. Arrays are moved to the device, shuffled by `key`
    each epoch, and cut into batches of `batch_size` (32 by default), the last one short. PRNG keys
    in `model_kwargs` are folded with the step number. A non-finite loss raises `NonFiniteLoss`.

    >>> import jax.numpy as jnp, jaxobj as jo
    >>> slope = jo.objective(lambda w, x: w * x, jo.squared_error)
    >>> data = np.ones(100), np.full(100, 3.0)
    >>> round(float(fit(slope, jnp.zeros(()), data, optax.sgd(0.3), epochs=5).params), 4)
    3.0
    """
    objective, epochs = penalized(objective, None), require_count("epochs", epochs)
    require_untraced("fit", (objective, params, key, model_kwargs), "Loop in Python, or transform your own step.")
    optimizer = as_optimizer(optimizer)
    floats, others = partition_floats(trainable(params))
    setup = Setup(on_device(objective), others, keywords_for(model_kwargs or {}), optimizer)
    source: ArraySteps | StreamSteps
    if is_one_batch(data):
        size = 32 if batch_size is None else require_count("batch_size", batch_size)
        source = ArraySteps(
            setup, batch_for(objective, data, model_kwargs), epochs, size, jax.random.key(0) if key is None else key
        )
    elif batch_size is not None:
        raise ValueError("batch_size cuts up arrays, but data is an iterable of batches. Leave it out.")
    else:
        source = StreamSteps(setup, data, epochs, model_kwargs)

    carry = first_carry(floats, checked_state(optimizer, objective.penalty, others.as_none().combine(floats)))
    history: list[np.ndarray] = []
    recent: list[Window] = []  # The last window that was finite, then the one being checked.
    with progress_bar(None, source.total, "step", progress) as bar:

        def check(window: Window) -> None:
            values = window.values()
            recent[:] = [*recent[-1:], window]
            if not np.isfinite(values).all():
                raise _failure(setup, recent, history, values)
            history.append(values)
            bar.set_postfix_str(f"objective={values.mean():.4g}", refresh=False)
            bar.update(len(values))

        # A window's values are read only once the next is under way, so the device is never idle.
        length, pending, clock = 1, None, time.perf_counter()
        while (sent := source.send(carry, length)) is not None:
            if pending is not None:
                check(pending)
            carry, pending = sent
            elapsed, clock = time.perf_counter() - clock, time.perf_counter()
            length = min(2 * length, source.longest) if elapsed < _WINDOW_SECONDS else max(length // 2, 1)
        if pending is None:
            raise ValueError("data holds no batches to train on.")
        check(pending)
    if not _all_finite(carry.floats) and _all_finite(floats):
        raise _failure(setup, recent, history[:-1], np.append(history[-1], np.nan))
    # The streams move on, so that more training has new randomness.
    trained, _ = with_fresh_keys(others.combine(carry.floats), {}, carry.step)
    return Fit(trained, np.concatenate(history), carry.state)


def _all_finite(floats: list[Array]) -> bool:
    return all(np.isfinite(x).all() for x in jax.device_get(floats))


def _failure(setup: Setup, windows: list[Window], history: list, values: np.ndarray) -> NonFiniteLoss:
    """Replay the last steps to find the last good parameters, so that no step has to keep a copy."""
    bad = int(np.isfinite(values).argmin())
    steps = [(window, i) for window in windows[:-1] for i in range(window.length)]
    steps += [(windows[-1], i) for i in range(bad)]
    carry = good = windows[0].start
    replay = fresh_step(setup)
    for window, i in steps:
        good, (carry, _) = carry, replay(carry, window.batch(i))
    if steps:  # If the newest parameters still do well on the batch before, the fault is in the new batch.
        _, value = replay(carry, steps[-1][0].batch(steps[-1][1]))
        good = carry if np.isfinite(value) and _all_finite(carry.floats) else good

    params, before = setup.others.combine(good.floats), np.concatenate([*history, values[:bad]])
    kind, cause = NonFiniteLoss, "Lower the learning rate." if len(before) else "Look at the initial parameters."
    try:
        if bad < windows[-1].length:
            batch = windows[-1].batch(bad)
            check_batch(setup.objective, params, batch, setup.kwargs)
            if not _all_finite(list(filter(is_floating, jax.tree.leaves(batch)))):
                cause = f"That batch holds NaN or inf: leave it out with mask= in jo.Batch. Already masked? {cause}"
    except ValueError as invalid:
        kind, cause = InvalidBatch, f"In that batch, {invalid}"
    advice = "The last good parameters are in this error's .params."
    error = kind(f"The objective is {values[bad]} at step {len(before)}. {cause} {advice}")
    error.step, error.params, error.history = len(before), params, before
    return error
