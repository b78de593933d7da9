"""Run a user's step on many batches in one call to the device, since a call costs as much as a small step."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import is_array
from jaxobj.inputs.trees import partition
from jaxobj.inputs.types import PyTree
from jaxobj.tracing.compiling import compiled
from jaxobj.tracing.programs import Program, trace

LONGEST = 64  # batches in one call
_BYTES = 2**20  # of their arrays


def settled(traced: Callable[[Any], Program], state: PyTree) -> tuple[Program, Any]:
    """A step's program, and the state in the dtypes that it returns, since an optimizer may widen its state."""
    program = traced(state)
    (leaves, structure), after = jax.tree.flatten(state), jax.tree.leaves(program.code.result[0])
    if [getattr(x, "dtype", None) for x in leaves] == [x.dtype for x in after]:
        return program, state
    state = jax.tree.unflatten(structure, [jnp.asarray(x, y.dtype) for x, y in zip(leaves, after, strict=True)])
    return traced(state), state


def blank_results(program: Program, count: int) -> Any:
    """Room for `count` of the second result of a step."""

    def blank(x: jax.ShapeDtypeStruct) -> Array:
        sharding = x.sharding and x.sharding.update(spec=jax.P(None, *x.sharding.spec))
        return jnp.zeros((count, *x.shape), x.dtype, out_sharding=sharding)

    return jax.tree.map(blank, program.code.result[1])


def repeated(step: Callable[[Any, Array], tuple], both: tuple, start: Any, stop: Any, first: Any = 0) -> tuple:
    """`state, results[i - first] = step(state, i)` from `start` up to `stop`, where `both` is (state, results)."""

    def body(i: Array, both: tuple) -> tuple:
        state, result = step(both[0], i)
        return state, jax.tree.map(lambda xs, x: xs.at[i - first].set(x), both[1], result)

    return jax.lax.fori_loop(start, stop, body, both)


class Run(NamedTuple):
    """Batches of one type that go to the device together."""

    batches: list[Any]
    marks: list[int]  # a number for each, such as its place
    leaves: list[list[Any]]
    types: tuple
    capacity: int


class _OtherTypes(Exception):
    """A program was called with a state of other types than it was traced for."""


def _on_run(program: Program, state: PyTree, columns: list[Any], marks: Array) -> tuple:
    """`marks` ends in the number of batches. The rest of each column is never read."""
    if not program.takes(state):
        raise _OtherTypes
    if len(marks) == 2:
        state, result = program(state, columns, marks[0])
        return state, jax.tree.map(lambda x: x[None], result)
    columns = [jnp.stack(x) if isinstance(x, tuple) else x for x in columns]

    def step(state: PyTree, i: Array) -> tuple:
        return program(state, [x[i] for x in columns], marks[i])

    return repeated(step, (state, blank_results(program, len(marks) - 1)), 0, marks[-1])


def _stacked(column: tuple, capacity: int) -> Any:
    if type(column[0]) is not np.ndarray:
        return column + column[-1:] * (capacity - len(column))
    stack = np.zeros((capacity, *column[0].shape), jax.dtypes.canonicalize_dtype(column[0].dtype))
    for i, x in enumerate(column):
        stack[i] = x
    return stack


class Scan:
    """`state, result = fn(*fixed, state, batch, mark)` over batches, traced once for each type of batch.

    A type always runs the same program, so its results do not depend on how the batches fell into runs.
    """

    def __init__(
        self, fn: Callable[..., tuple], *fixed: PyTree, is_traced: Callable[[Any], bool] = is_array, longest: int
    ) -> None:
        self._fn, self._fixed, self._is_traced, self._longest = fn, fixed, is_traced, longest
        self._known: dict[tuple, Callable[..., tuple]] = {}

    def _type_of(self, x: Any) -> object:
        if type(x) is np.ndarray:
            return x.shape, x.dtype
        if self._is_traced(x):
            return jax.typeof(x), getattr(x, "sharding", None)
        if type(x).__hash__ is None:
            raise TypeError(
                f"The batch holds a {type(x).__name__}, which JAX cannot look into. Pass a dict or a tuple."
            )
        return type(x), x

    def _capacity(self, leaves: list[Any]) -> int:
        if any(isinstance(x, Array) and len(x.sharding.device_set) > 1 for x in leaves):
            return 1
        return min(max(_BYTES // max(sum(x.nbytes for x in leaves if is_array(x)), 1), 1), self._longest)

    def runs(self, marked: Iterable[tuple[int, PyTree]], most: float = math.inf) -> list[Run]:
        """The batches in runs. It stops taking them once there are `most` runs."""
        runs: list[Run] = []
        for mark, batch in marked:
            leaves, structure = jax.tree.flatten(batch)
            types = structure, *map(self._type_of, leaves)
            if not runs or runs[-1].types != types or len(runs[-1].batches) == runs[-1].capacity:
                runs.append(Run([], [], [], types, self._capacity(leaves)))
            run = runs[-1]
            run.batches.append(batch)
            run.marks.append(mark)
            run.leaves.append(leaves)
            if len(runs) == most:
                break
        return runs

    def __call__(self, state: PyTree, run: Run) -> tuple[Any, Callable[[], Any]]:
        """The state after the run, and a function that waits for its results and gives them stacked."""
        count = len(run.batches)
        columns = [xs for xs in zip(*run.leaves, strict=True) if self._is_traced(xs[0])]
        columns = [xs[0] if run.capacity == 1 else _stacked(xs, run.capacity) for xs in columns]
        marks = np.array([*run.marks, *[0] * (run.capacity - count), count], np.int32)
        try:
            state, results = self._known[run.types](state, columns, marks)
        except (KeyError, _OtherTypes):
            results = None
        if results is None:  # Out here, an error in the user's code does not come with ours.
            program, state = self._traced(state, run.batches[0])
            self._known[run.types] = compiled(_on_run, program)
            state, results = self._known[run.types](state, columns, marks)
        return state, lambda: jax.tree.map(lambda x: np.asarray(x)[:count], results)

    def _traced(self, state: PyTree, batch: PyTree) -> tuple[Program, Any]:
        arrays, others = partition(batch, self._is_traced)

        def step(fixed: tuple, state: PyTree, arrays: list[Array], mark: Array) -> tuple:
            return self._fn(*fixed, state, others.combine(arrays), mark)

        return settled(lambda state: trace(step, state, arrays, np.int32(0), fixed=(self._fixed,)), state)
