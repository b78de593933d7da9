"""An objective, its parameters and a batch, traced into programs from which a `Problem` can be built."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import is_concrete, is_floating, promoted, working_dtype
from jaxobj.inputs.conversion import is_sparse
from jaxobj.inputs.trees import Others, copied, partition_trained, trainable
from jaxobj.inputs.types import Numeric, ObjectiveFunction, PyTree
from jaxobj.numerics.cpu import by_platform
from jaxobj.numerics.vectors import joined, parted
from jaxobj.objectives.model_loss import ModelLoss
from jaxobj.objectives.objective import Objective, batch_for, check_batch, keywords_for, penalized
from jaxobj.penalties.interface import Combined
from jaxobj.penalties.placed import Placed
from jaxobj.tracing.compiling import on_device
from jaxobj.tracing.programs import Program, trace
from jaxobj.training.solver.flat import flattened
from jaxobj.training.solver.problem import Problem


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OnVector:
    """A program of (the trained arrays, a multiplier of the plain penalties, any more), as a function of one vector."""

    program: Program
    like: tuple[jax.ShapeDtypeStruct, ...] = jax.tree.static()
    refs: tuple[bool, ...] = jax.tree.static()  # which of its arrays it reads as a Ref

    @classmethod
    def of(cls, program: Program, like: tuple[jax.ShapeDtypeStruct, ...]) -> "OnVector":
        """It holds each Ref's value, since no branch under `vmap` may close over a Ref."""
        refs = tuple(isinstance(x, jax.Ref) for x in program.closed)
        values = [x[...] if is_ref else x for x, is_ref in zip(program.closed, refs, strict=True)]
        return cls(Program(values, program.code), like, refs)

    def __call__(self, w: Array, *args: Any) -> Any:
        def run(program: Program) -> Any:
            closed = [jax.new_ref(x) if is_ref else x for x, is_ref in zip(program.closed, self.refs, strict=True)]
            return Program(closed, program.code)(floats, *args)

        # Accelerators round the operands of products, which no solver can see through. A CPU never does.
        floats = parted(w, self.like)
        return by_platform(cpu=lambda: run(self.program), default=lambda: run(self.program.with_full_precision()))

    def problem(self, penalty: Combined, *args: Any) -> Problem:
        def smooth(w: Array) -> tuple[Array, Array]:
            value, gradient = self(w, *args)
            return value.astype(w.dtype), joined(gradient)

        return Problem(smooth, penalty, self.eps)

    @property
    def eps(self) -> float:
        return _coarsest(self.like)


def _coarsest(like: tuple[jax.ShapeDtypeStruct, ...]) -> float:
    return max(float(jnp.finfo(x.dtype).eps) for x in like)


def problem_at(programs: tuple[OnVector, Placed], floats: Sequence[Array]) -> tuple[Problem, Array]:
    """The problem with its penalty as it is, and these arrays as its vector."""
    w = joined(floats)
    return programs[0].problem(flattened(programs[1], parted(w, programs[0].like), w.dtype), jnp.ones_like(w[0])), w


class Posed:
    def __init__(self, objective: ObjectiveFunction, params: PyTree, batch: object, kwargs: dict[str, Any]) -> None:
        self.objective, self.params = penalized(objective, None), trainable(params)
        self.batch, self.kwargs = batch_for(self.objective, batch, kwargs), keywords_for(kwargs)
        self.floats, self.others = partition_trained(self.params)
        self.like = tuple(jax.ShapeDtypeStruct(x.shape, working_dtype(x)) for x in self.floats)
        self.dtype, self.eps = working_dtype(*self.floats), _coarsest(self.like)
        self.penalty = self.objective.penalty.placed(self.params)
        data, self.cleaned = self.objective.data, self.batch
        if isinstance(data, ModelLoss):
            data, self.cleaned = data.cleaned_once(self.batch)
        # Moved once, for all the programs that read it.
        self.cleaned = jax.tree.map(lambda x: _moved(x) if isinstance(x, np.ndarray) else x, self.cleaned)
        self.smooth = on_device(Objective(data, self.objective.penalty.plain, self.objective.scales))

    def start(self) -> np.ndarray:
        """The given parameters as one vector on the host."""
        return np.concatenate([np.asarray(x, self.dtype).ravel() for x in self.floats])

    def reweighted(self, weight: object) -> "Posed":
        """With this in place of the mask and the weights. It must leave out all that they do."""
        posed = copy.copy(self)
        posed.batch, posed.cleaned = (x._replace(mask=None, weight=weight) for x in (self.batch, self.cleaned))
        return posed

    def traced(
        self, fn: Callable[..., Any], like: tuple | None = None, inputs: Others | None = None, *more: Any
    ) -> OnVector:
        """`value_and_gradient` or `rows`. With `inputs`, those that it leaves out are the program's last arguments."""
        like = like or self.like

        def on_floats(
            smooth: Objective, others: Others, batch: Any, kwargs: dict, floats: list, factor: Array, *xs: Array
        ) -> Any:
            batch = batch if inputs is None else batch._replace(inputs=batch.inputs.combine(xs))
            return fn(smooth, others.combine, lambda: copied(kwargs), batch, floats, factor)

        batch = self.cleaned if inputs is None else self.cleaned._replace(inputs=inputs)
        factor = jax.ShapeDtypeStruct((), self.dtype)
        return OnVector.of(
            trace(on_floats, list(like), factor, *more, fixed=(self.smooth, self.others, batch, self.kwargs)), like
        )

    def explain(self, value: Numeric) -> None:
        """Raise for what is wrong with the batch, if a value from it is not finite or cannot be seen."""
        if is_concrete(value) and np.isfinite(value).all():
            return
        check_batch(self.objective, self.params, self.batch, self.kwargs)
        if isinstance(data := self.objective.data, ModelLoss) and is_concrete((value, self.batch)):
            inputs = dataclasses.replace(data, chunk_size=None).cleaned_once(self.batch)[1].inputs
            for path, x in jax.tree.leaves_with_path(inputs, is_sparse):
                _require_finite(f"inputs{jax.tree_util.keystr(path)}", x)


def _moved(x: np.ndarray) -> Array:
    """By way of a copy that starts at a multiple of 64 bytes, which a CPU device then takes as it is."""
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    space = np.empty(x.size * dtype.itemsize + 64, np.uint8)
    aligned = np.ndarray(x.shape, dtype, space, -space.ctypes.data % 64)
    aligned[...] = x
    return jax.device_put(aligned)


def _require_finite(name: str, x: Any) -> None:
    values = np.asarray(x.data if is_sparse(x) else x) if is_sparse(x) or is_floating(x) else np.zeros(1)
    for index in np.argwhere(~np.isfinite(values))[:1]:
        place = np.asarray(x.indices)[index[0]] if is_sparse(x) else index
        columns = f", column {', '.join(map(str, place[1:]))}" if len(place) > 1 else ""
        raise ValueError(
            f"{name} holds {values[tuple(index)]} in row {place[0]}{columns}. Fill it in, or leave the row out with "
            "mask= in jo.Batch."
        )


def value_and_gradient(
    smooth: Objective, tree: Callable, keywords: Callable, batch: Any, floats: list, factor: Array
) -> tuple:
    def value(floats: list[Array]) -> Array:
        terms = smooth.terms(tree(floats), batch, **keywords())
        loss, penalty, times = promoted(terms.loss, terms.penalty, factor)
        return loss if smooth.penalty.is_empty else loss + times * penalty

    return jax.value_and_grad(value)(floats)


def rows(smooth: Objective, tree: Callable, keywords: Callable, batch: Any, floats: list, factor: Array) -> Array:
    """The loss's entries as a vector. A plain function has none, and its gradient stands in."""
    if not isinstance(data := smooth.data, ModelLoss):
        return joined(value_and_gradient(smooth, tree, keywords, batch, floats, factor)[1])
    return joined(data.loss_entries(tree(floats), batch, keywords()))
