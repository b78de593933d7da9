"""The training steps of `fit`, sent to the device a window at a time, from arrays or from an iterable."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxobj.inputs.arrays import promoted
from jaxobj.inputs.trees import Rest, for_jit
from jaxobj.numerics.compiling import jit_as_it_is_now
from jaxobj.numerics.devices import take_rows
from jaxobj.objectives.batch import split_rows, with_dead_rows
from jaxobj.objectives.keys import with_fresh_keys
from jaxobj.objectives.objective import Objective, Terms, batch_for, batches_for, model_loss_of
from jaxobj.reduction.totals import weighted_mean
from jaxobj.training.accumulate import AccumulateState
from jaxobj.training.pairing import states_in


class Carry(NamedTuple):
    floats: list[Array]
    state: optax.OptState
    step: Array
    losses: Array | None  # Σ w·ℓ over the batches that `accumulate` is holding


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Setup:
    """What stays the same from step to step."""

    objective: Objective
    rest: Rest
    kwargs: Rest
    optimizer: optax.GradientTransformation = jax.tree.static()


class Window(NamedTuple):
    """Steps that are under way, and what it takes to repeat them."""

    start: Carry
    length: int
    batch: Callable[[int], Any]
    values: Callable[[], np.ndarray]  # Waits for the device.


def first_carry(floats: list[Array], state: optax.OptState) -> Carry:
    held = states_in(state, AccumulateState)
    return Carry(floats, state, jnp.zeros((), jnp.int32), jnp.zeros_like(held[0].weight) if held else None)


def step(setup: Setup, carry: Carry, batch: Any) -> tuple[Carry, Array]:
    def value_of(floats: list[Array]) -> tuple[Array, Terms]:
        params, kwargs = with_fresh_keys(setup.rest.join(floats), setup.kwargs.join([]), carry.step)
        terms = setup.objective.terms(params, batch, **kwargs)
        return setup.objective.total(terms), terms._replace(aux=None)

    (value, terms), grads = jax.value_and_grad(value_of, has_aux=True)(carry.floats)
    extra, losses = {"value": value}, carry.losses
    if losses is not None:
        extra, losses = _with_held_batches(setup.objective, terms, states_in(carry.state, AccumulateState)[0], losses)
    params, grads = setup.rest.alone(carry.floats), setup.rest.alone(grads)
    updates, state = optax.with_extra_args_support(setup.optimizer).update(grads, carry.state, params, **extra)
    return Carry(jax.tree.leaves(optax.apply_updates(params, updates)), state, carry.step + 1, losses), value


def _with_held_batches(objective: Objective, terms: Terms, held: AccumulateState, losses: Array) -> tuple[dict, Array]:
    """The keywords for `accumulate`, whose optimizer must see the value of all its batches, and the new `losses`."""
    is_mean = model_loss_of(objective, "accumulate").reduction == "mean"
    loss, weight, so_far, held_weight = promoted(terms.loss, terms.weight, losses, held.weight)
    total = jnp.where(held.pieces == 0, 0, so_far) + (loss * weight if is_mean else loss)
    whole = terms._replace(loss=weighted_mean(total, held_weight + weight) if is_mean else total)
    return {"value": objective.total(whole), "weight": weight}, total.astype(losses.dtype)


class StreamSteps:
    longest = 32  # Batches are kept until their window has been checked.

    def __init__(self, setup: Setup, batches: Iterable, epochs: int) -> None:
        if epochs > 1 and isinstance(batches, Iterator):
            raise ValueError(
                f"data is an iterator, which is spent after one of the {epochs} epochs. Pass a list or a data "
                "loader, or let the iterator yield every epoch."
            )
        self.total = epochs * len(batches) if isinstance(batches, Sized) else None
        self._step = jit_as_it_is_now(step, setup)
        self._stream = itertools.chain.from_iterable(batches_for(setup.objective, batches) for _ in range(epochs))

    def send(self, start: Carry, length: int) -> tuple[Carry, Window] | None:
        carry, batches, values = start, [], []
        for batch in itertools.islice(self._stream, length):
            carry, value = self._step(carry, batch)
            batches.append(batch)
            values.append(value)
        window = Window(start, len(batches), batches.__getitem__, lambda: np.fromiter(map(np.asarray, values), float))
        return (carry, window) if batches else None


def _rows_at(data: Rest, index: Array) -> Any:
    """The batch of these rows. An index of ~i stands for a masked copy of row i."""
    rows, rest = split_rows(data.join([]))
    batch = rest.join([take_rows(x, jnp.where(index < 0, ~index, index)) for x in rows])
    return with_dead_rows(batch, index >= 0) if len(rows[0]) % len(index) else batch


def _step_at(fixed: tuple[Setup, Rest], carry: Carry, order: Array, i: Array, *_: Array) -> tuple[Carry, Array]:
    return step(fixed[0], carry, _rows_at(fixed[1], order[i]))


def _steps(fixed: tuple[Setup, Rest], carry: Carry, order: Array, first: Array, count: Array) -> tuple[Carry, Array]:
    def one(i: Array, carry: Carry) -> tuple[Carry, Array]:
        return _step_at(fixed, carry, order, first + i)

    def body(i: Array, both: tuple[Carry, Array]) -> tuple[Carry, Array]:
        carry, value = one(i, both[0])
        return carry, both[1].at[i].set(value)

    after, value = jax.eval_shape(one, count, carry)  # An optimizer may widen its state on first use.
    start = optax.tree.cast_like(carry, after), jnp.zeros(ArraySteps.longest, value.dtype)
    return jax.lax.fori_loop(jnp.zeros_like(count), count, body, start)


class ArraySteps:
    longest = 1024

    def __init__(self, setup: Setup, data: Any, epochs: int, size: int, key: Array) -> None:
        data = batch_for(setup.objective, data)
        self._count = len(split_rows(data)[0][0])
        self._size = min(size, max(self._count, 1))
        self._per_epoch = -(-self._count // self._size)
        if self._count % self._size:
            model_loss_of(setup.objective, f"Padding {self._count} rows to batches of {size}")
        self.total = self._left = epochs * self._per_epoch
        self._data = jax.tree.map(jnp.asarray, for_jit(data))
        self._run = jit_as_it_is_now(_steps, (setup, self._data), _step_at)
        self._shuffler = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        self._order, self._next = jnp.zeros(0), 0

    def _shuffled(self) -> np.ndarray:
        order = self._shuffler.permutation(self._count).astype(np.int32)
        return np.concatenate([order, ~order[: -self._count % self._size]]).reshape(self._per_epoch, self._size)

    def send(self, start: Carry, length: int) -> tuple[Carry, Window] | None:
        if not self._left:
            return None
        if self._next == len(self._order):
            epochs = max(1, 4096 // self._count)  # Short epochs are sent several at a time.
            self._order, self._next = jnp.asarray(np.concatenate([self._shuffled() for _ in range(epochs)])), 0
        order, first = self._order, self._next
        length = min(length, len(order) - first, self._left)
        self._next, self._left = first + length, self._left - length
        carry, values = self._run(start, order, first, length)

        def batch(i: int) -> Any:
            return _rows_at(self._data, order[first + i])

        return carry, Window(start, length, batch, lambda: np.asarray(values)[:length].astype(float))
