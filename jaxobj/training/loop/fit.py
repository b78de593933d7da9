"""A minibatch loop on the host."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxobj.inputs.arrays import require_untraced
from jaxobj.inputs.domains import require_count
from jaxobj.inputs.trees import partition_trained, trainable
from jaxobj.inputs.types import ObjectiveFunction, Params, PyTree
from jaxobj.objectives.loaders import is_one_batch
from jaxobj.objectives.model_loss import ModelLoss
from jaxobj.objectives.objective import Objective, batch_for, keywords_for, penalized, unpack_of
from jaxobj.progress import progress_bar, window_lengths
from jaxobj.tracing.compiling import on_device
from jaxobj.training.fit import STOP, Fit
from jaxobj.training.loop.arrays import Arrays
from jaxobj.training.loop.resuming import as_fit, first_carry, position_of
from jaxobj.training.loop.step import Setup
from jaxobj.training.loop.streams import Stream
from jaxobj.training.loop.windows import Runner
from jaxobj.training.pairing import as_optimizer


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
    model_state: PyTree = None,
    resume: Fit | None = None,
    on_epoch: Callable[[Fit[Params]], object] | None = None,
    progress: bool = True,
) -> Fit[Params]:
    """Train the floating-point arrays in `params` with an optax optimizer, toward the whole data's minimiser.

    Args:
        objective: an `Objective`, or any function `(params, batch) -> scalar`.
        params: the start, as any pytree or an NNX module.
        data: one batch of arrays with the rows on their first axis, or an iterable of batches.
        optimizer: any first-order optax optimizer. For exact zeros, wrap it in `proximal`.
        epochs: how many passes to make over the data.
        batch_size: for arrays, the rows in a step, 32 by default. The last batch of an epoch may be short.
        key: for arrays, the PRNG key that shuffles them each epoch, `jax.random.key(0)` by default.
        model_kwargs: keywords for the model. PRNG keys among them are folded with the step number.
        model_state: the first state of a model that is called with `state=`, and whose aux is the next.
        resume: an earlier `Fit` to go on from, for `epochs` more. Pass its `.params` as `params`.
        on_epoch: called with the `Fit` so far after each epoch. It may return `STOP`.
        progress: whether to show a bar after two seconds.

    Returns: a `Fit`. A loss that is not finite raises `NonFiniteLoss`.

    >>> slope = jo.objective(lambda w, x: w * x, jo.squared_error)
    >>> data = np.ones(100), np.full(100, 3.0)
    >>> round(float(jo.fit(slope, jnp.zeros(()), data, optax.sgd(0.3), epochs=5).params), 4)
    3.0
    """
    objective, epochs, position = penalized(objective, None), require_count("epochs", epochs), position_of(resume)
    require_untraced("fit", (objective, params, key, model_kwargs), "Loop in Python, or transform your own step.")
    if model_state is not None or (resume is not None and resume.model_state is not None):
        _require_stateful(objective, model_kwargs or {})
    if on_epoch is not None and not callable(on_epoch):
        raise TypeError(f"on_epoch must be a function of the Fit so far, but is a {type(on_epoch).__name__}.")
    if isinstance(objective.data, ModelLoss):  # Each batch is whole, as in `evaluate`.
        objective = dataclasses.replace(objective, data=dataclasses.replace(objective.data, axis_name=None))
    params = trainable(params)
    floats, others = partition_trained(params)
    dtypes = tuple(map(jnp.result_type, floats))
    setup = Setup(on_device(objective), others, keywords_for(model_kwargs or {}), dtypes, as_optimizer(optimizer))
    source: Arrays | Stream
    if is_one_batch(data, unpack_of(objective)):
        size = 32 if batch_size is None else require_count("batch_size", batch_size)
        source = Arrays(setup, batch_for(objective, data, model_kwargs), size, key, position.shuffler)
    elif batch_size is not None:
        raise ValueError("batch_size cuts up arrays, but data is an iterable of batches. Leave it out.")
    else:
        source = Stream(setup, data, epochs, model_kwargs, position.tally)

    carry = first_carry(setup, params, floats, model_state, resume)._replace(tally=source.tally)
    lengths, done = window_lengths(source.longest), int(position.epochs)
    with progress_bar(None, source.steps and epochs * source.steps, "step", progress) as bar:
        runner = Runner(setup, np.zeros(0) if resume is None else resume.history, bar)
        for span in [epochs] if on_epoch is None else itertools.repeat(1, epochs):
            carry, done = runner.run(carry, source.windows(span, lengths)), done + span
            if on_epoch is not None and on_epoch(as_fit(setup, carry, runner.history, done, source.shuffler)) is STOP:
                break
    return as_fit(setup, carry, runner.history.copy(), done, source.shuffler)


def _require_stateful(objective: Objective, model_kwargs: dict[str, Any]) -> None:
    if not (isinstance(objective.data, ModelLoss) and objective.data.has_aux):
        raise ValueError(
            "model_state needs jo.objective(..., has_aux=True), and a model(params, inputs, state) that returns "
            "(prediction, next state)."
        )
    if "state" in model_kwargs:
        raise ValueError("model_state reaches the model as state=, so leave that out of model_kwargs.")
