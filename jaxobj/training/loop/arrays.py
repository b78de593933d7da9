"""Steps on the shuffled rows of arrays, which stay on the device."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.types import PyTree
from jaxobj.objectives.batch import Rows, with_arrays
from jaxobj.objectives.keys import host_generator
from jaxobj.objectives.model_loss import ModelLoss
from jaxobj.tracing.compiling import compiled, on_device
from jaxobj.tracing.programs import Program, trace
from jaxobj.tracing.scans import blank_results, repeated, settled
from jaxobj.training.loop.pacing import ArrayPace
from jaxobj.training.loop.step import Carry, Outcome, Setup, step
from jaxobj.training.loop.windows import Window


def _step(setup: Setup, rows: Rows, pace: ArrayPace, carry: Carry, index: Array, i: Array) -> tuple[Carry, Outcome]:
    return step(setup, carry, rows.take(index), lambda extents: (pace.place(extents, len(index), i), None))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Epoch:
    """The step on a full batch and, if rows are left over, that on the short one that ends each epoch."""

    full: Program
    short: Program | None
    steps: int = jax.tree.static()
    left_over: int = jax.tree.static()

    def run(self, carry: Carry, order: Array, span: Array) -> tuple[Carry, Outcome]:
        """The steps in a span, on the rows that `order` has for each."""
        first, end = span

        def repeat(program: Program, size: int | None, start: Array, stop: Array, both: tuple) -> tuple:
            def one(carry: Carry, i: Array) -> tuple[Carry, Outcome]:
                return program(carry, order[i, :size], i % self.steps)

            return repeated(one, both, start, jnp.minimum(stop, end), first)

        both = carry, blank_results(self.full, Arrays.longest)
        if (short := self.short) is None:
            return repeat(self.full, None, first, end, both)

        def epoch(number: Array, both: tuple) -> tuple:
            last = (number + 1) * self.steps - 1
            both = repeat(self.full, None, jnp.maximum(first, number * self.steps), last, both)
            return repeat(short, self.left_over, jnp.maximum(first, last), last + 1, both)

        return jax.lax.fori_loop(first // self.steps, -(-end // self.steps), epoch, both)


class Arrays:
    longest = 4096
    tally = None

    def __init__(self, setup: Setup, batch: PyTree, size: int, key: Array | None, shuffler: np.ndarray | None) -> None:
        data = setup.objective.data
        rows = Rows.of(batch if isinstance(data, ModelLoss) else with_arrays("data", batch), size)
        if not rows.count:
            raise ValueError("data holds no batches to train on.")
        weights = data.parts.weights(rows.whole()) if isinstance(data, ModelLoss) else []
        self._pace = pace = on_device(ArrayPace.of(weights, rows.count, min(size, rows.count)))
        self._setup, self._rows, self.steps = setup, rows.ready_for(pace.size), pace.steps
        self._generator = _generator(key, shuffler)
        self._compiled: Callable | None = None

    @property
    def shuffler(self) -> np.ndarray:
        """The generator's state, as 32-bit words, which any checkpoint can hold."""
        state: Any = self._generator.bit_generator.state
        numbers = *state["state"].values(), state["has_uint32"], state["uinteger"]
        return np.stack([np.frombuffer(n.to_bytes(16, "little"), "<u4") for n in numbers]).astype(np.uint32)

    def _compile(self, carry: Carry) -> Carry:
        def traced(size: int, carry: Carry) -> Program:
            index = jax.ShapeDtypeStruct((size,), np.int32)
            return trace(_step, carry, index, np.int32(0), fixed=(self._setup, self._rows, self._pace))

        full, carry = settled(functools.partial(traced, self._pace.size), carry)
        left_over = self._pace.count % self._pace.size
        epoch = _Epoch(full, traced(left_over, carry) if left_over else None, self.steps, left_over)
        self._compiled = compiled(_Epoch.run, epoch)
        return carry

    def windows(self, epochs: int, lengths: Iterator[int]) -> Iterator[Window]:
        count, size = self._pace.count, self._pace.size
        together = max(1, min(2**16 // count, self.longest // self.steps))  # Short epochs go several at a time.
        for done in range(0, epochs, together):
            order = np.zeros((together, self.steps * size), np.int32)  # What is left as 0 is never read.
            drawn = min(together, epochs - done)
            for rows in order[:drawn]:
                rows[:count] = self._generator.permutation(count) if size < count else np.arange(count)
            on_steps, first = jnp.asarray(order.reshape(-1, size)), 0
            while length := min(drawn * self.steps - first, self.longest):
                window = self._window(on_steps, first, min(length, next(lengths)))
                first += window.length
                yield window

    def _window(self, order: Array, offset: int, length: int) -> Window:
        def run(carry: Carry, first: int, end: int) -> tuple[Carry, Callable[[], Outcome]]:
            carry = self._compile(carry) if self._compiled is None else carry
            assert self._compiled is not None
            carry, outcomes = self._compiled(carry, order, np.array([offset + first, offset + end], np.int32))
            return carry, lambda: jax.tree.map(lambda x: np.asarray(x)[: end - first], outcomes)

        def batch(i: int) -> Any:
            left = self._pace.count - (offset + i) % self.steps * self._pace.size
            return self._rows.take(order[offset + i, :left])

        return Window(length, batch, run)


def _generator(key: Array | None, words: np.ndarray | None) -> np.random.Generator:
    generator = host_generator(key)
    if words is not None:
        state, inc, has, held = (int.from_bytes(x.tobytes(), "little") for x in np.asarray(words, "<u4"))
        bits = generator.bit_generator
        bits.state = {**bits.state, "state": {"state": state, "inc": inc}, "has_uint32": has, "uinteger": held}
    return generator
