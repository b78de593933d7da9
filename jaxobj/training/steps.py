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
from jaxobj.inputs.trees import Others
from jaxobj.inputs.types import PyTree
from jaxobj.objectives.batch import Rows, with_arrays
from jaxobj.objectives.keys import with_fresh_keys
from jaxobj.objectives.model_loss import ModelLoss
from jaxobj.objectives.objective import Objective, Terms, batches_for, model_loss_of
from jaxobj.reduction.totals import weighted_mean
from jaxobj.tracing.compiling import compiled, fresh_jit
from jaxobj.tracing.programs import Program, trace
from jaxobj.training.accumulate import AccumulateState
from jaxobj.training.wrappers import states_in


class Carry(NamedTuple):
    floats: list[Array]
    state: optax.OptState
    step: Array
    losses: Array | None  # Σ w·ℓ over the batches that `accumulate` is holding


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Setup:
    """What stays the same from step to step."""

    objective: Objective  # with its strengths as arrays, so that one program serves them all
    others: Others  # the parameters that are not trained
    kwargs: dict[str, Any]
    optimizer: optax.GradientTransformation = jax.tree.static()


class Window(NamedTuple):
    """Steps that are under way, and what it takes to repeat them."""

    start: Carry
    length: int
    batch: Callable[[int], Any]
    values: Callable[[], np.ndarray]  # Waits for the device.


def first_carry(floats: list[Array], state: optax.OptState) -> Carry:
    held = states_in(state, AccumulateState)
    floats = [jnp.asarray(x, jnp.result_type(x)) for x in floats]  # No longer weakly typed, as after any step.
    return Carry(floats, state, jnp.zeros((), jnp.int32), jnp.zeros_like(held[0].weight) if held else None)


def step(setup: Setup, carry: Carry, batch: Any) -> tuple[Carry, Array]:
    def value_of(floats: list[Array]) -> tuple[Array, Terms]:
        params, kwargs = with_fresh_keys(setup.others.combine(floats), setup.kwargs, carry.step)
        terms = setup.objective.terms(params, batch, **kwargs)
        return setup.objective.total(terms), terms._replace(aux=None)

    (value, terms), grads = jax.value_and_grad(value_of, has_aux=True)(carry.floats)
    extra, losses = {"value": value}, carry.losses
    if losses is not None:
        extra, losses = _with_held_batches(setup.objective, terms, states_in(carry.state, AccumulateState)[0], losses)
    params, grads = map(setup.others.as_none().combine, (carry.floats, grads))
    updates, state = optax.with_extra_args_support(setup.optimizer).update(grads, carry.state, params, **extra)
    return Carry(jax.tree.leaves(optax.apply_updates(params, updates)), state, carry.step + 1, losses), value


def _with_held_batches(objective: Objective, terms: Terms, held: AccumulateState, losses: Array) -> tuple[dict, Array]:
    """The keywords for `accumulate`, whose optimizer must see the value of all its batches, and the new `losses`."""
    is_mean = model_loss_of(objective, "accumulate").reduction == "mean"
    assert terms.weight is not None
    loss, weight, so_far, held_weight = promoted(terms.loss, terms.weight, losses, held.weight)
    total = jnp.where(held.pieces == 0, 0, so_far) + (loss * weight if is_mean else loss)
    whole = terms._replace(loss=weighted_mean(total, held_weight + weight) if is_mean else total)
    return {"value": objective.total(whole), "weight": weight}, total.astype(losses.dtype)


def fresh_step(setup: Setup) -> Callable[..., tuple[Carry, Array]]:
    """`step`, compiled. A number in a batch may differ at each step, so it is traced."""
    return fresh_jit(step, setup, is_traced=lambda x: isinstance(x, (Array, np.ndarray, np.generic, float, int)))


class StreamSteps:
    longest = 32  # Batches are kept until their window has been checked.

    def __init__(self, setup: Setup, batches: Iterable, epochs: int, keywords: PyTree) -> None:
        if epochs > 1 and isinstance(batches, Iterator):
            raise ValueError(
                f"data is an iterator, which is spent after one of the {epochs} epochs. Pass a list or a data "
                "loader, or let the iterator yield every epoch."
            )
        self.total = epochs * len(batches) if isinstance(batches, Sized) else None
        self._step = fresh_step(setup)
        passes = (batches_for(setup.objective, batches, keywords) for _ in range(epochs))
        self._stream = itertools.chain.from_iterable(passes)

    def send(self, start: Carry, length: int) -> tuple[Carry, Window] | None:
        carry, batches, values = start, [], []
        for batch in itertools.islice(self._stream, length):
            carry, value = self._step(carry, batch)
            batches.append(batch)
            values.append(value)
        window = Window(start, len(batches), batches.__getitem__, lambda: np.fromiter(map(np.asarray, values), float))
        return (carry, window) if batches else None


def _step_on_rows(setup: Setup, rows: Rows, carry: Carry, index: Array) -> tuple[Carry, Array]:
    return step(setup, carry, rows.take(index))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Epoch:
    """The step on a full batch and, if rows are left over, that on the short one that ends each epoch."""

    full: Program
    short: Program | None
    steps: int = jax.tree.static()
    left_over: int = jax.tree.static()

    def run(self, carry: Carry, order: Array, first: Array, end: Array) -> tuple[Carry, Array]:
        """The steps from `first` up to `end`, on the rows that `order` has for each, and their values."""

        def repeat(program: Program, size: int | None, start: Array, stop: Array, both: tuple) -> tuple:
            def body(i: Array, both: tuple[Carry, Array]) -> tuple[Carry, Array]:
                carry, value = program(both[0], order[i, :size])
                return carry, both[1].at[i - first].set(value)

            return jax.lax.fori_loop(start, jnp.minimum(stop, end), body, both)

        both = carry, jnp.zeros(ArraySteps.longest, self.full.code.result[1].dtype)
        if (short := self.short) is None:
            return repeat(self.full, None, first, end, both)

        def epoch(number: Array, both: tuple) -> tuple:
            last = (number + 1) * self.steps - 1
            both = repeat(self.full, None, jnp.maximum(first, number * self.steps), last, both)
            return repeat(short, self.left_over, last, last + 1, both)

        return jax.lax.fori_loop(first // self.steps, -(-end // self.steps), epoch, both)


def _dtypes(tree: PyTree) -> list[Any]:
    return [x.dtype if hasattr(x, "dtype") else type(x) for x in jax.tree.leaves(tree)]


class ArraySteps:
    longest = 1024

    def __init__(self, setup: Setup, batch: PyTree, epochs: int, size: int, key: Array) -> None:
        rows = Rows.of(batch if isinstance(setup.objective.data, ModelLoss) else with_arrays("data", batch), size)
        self._setup, self._size = setup, min(size, max(rows.count, 1))
        self._rows, self._per_epoch = rows.ready_for(self._size), -(-rows.count // self._size)
        self.total = self._left = epochs * self._per_epoch
        self._shuffler = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        self._order, self._next = jnp.zeros(0), 0
        self._run: Callable | None = None

    def _compile(self, carry: Carry) -> tuple[Callable, Carry]:
        def traced(size: int) -> Program:
            index = jax.ShapeDtypeStruct((size,), np.int32)
            return trace(_step_on_rows, carry, index, fixed=(self._setup, self._rows))

        full, left_over = traced(self._size), self._rows.count % self._size
        after = full.code.result[0]  # An optimizer may widen its state on first use.
        if _dtypes(after) != _dtypes(carry):
            carry = jax.tree.map(lambda x, y: x if _dtypes(x) == _dtypes(y) else jnp.asarray(x, y.dtype), carry, after)
            full = traced(self._size)
        epoch = _Epoch(full, traced(left_over) if left_over else None, self._per_epoch, left_over)
        return compiled(_Epoch.run, epoch), carry

    def _shuffled(self) -> np.ndarray:
        """The rows of each step. The end of a short batch's line is never read."""
        return np.resize(self._shuffler.permutation(self._rows.count).astype(np.int32), (self._per_epoch, self._size))

    def send(self, start: Carry, length: int) -> tuple[Carry, Window] | None:
        if not self._left:
            return None
        if self._run is None:
            self._run, start = self._compile(start)
        if self._next == len(self._order):
            epochs = max(1, 4096 // self._rows.count)  # Short epochs are sent several at a time.
            self._order, self._next = jnp.asarray(np.concatenate([self._shuffled() for _ in range(epochs)])), 0
        order, first = self._order, self._next
        length = min(length, len(order) - first, self._left)
        self._next, self._left = first + length, self._left - length
        carry, values = self._run(start, order, first, first + length)

        def batch(i: int) -> Any:
            return self._rows.take(order[first + i, : self._rows.count - (first + i) % self._per_epoch * self._size])

        return carry, Window(start, length, batch, lambda: np.asarray(values)[:length].astype(float))
