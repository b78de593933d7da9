"""Gradient accumulation that gives the whole batch's gradient, however the batch was cut."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxobj.inputs.arrays import promoted
from jaxobj.inputs.conversion import as_array
from jaxobj.inputs.domains import NON_NEGATIVE, nan_unless, require_count
from jaxobj.inputs.trees import partition_floats
from jaxobj.inputs.types import ArrayLike, PyTree
from jaxobj.objectives.objective import Objective, model_loss_of
from jaxobj.penalties.penalty import Penalty
from jaxobj.reduction.totals import weighted_mean
from jaxobj.training.pairing import as_optimizer, first_state, is_state_seen, require_shapes
from jaxobj.training.proximal import ProximalState
from jaxobj.training.wrappers import require_harmless_callers, require_harmless_states, states_in


class AccumulateState(NamedTuple):
    pieces: Array  # since the last update
    gradient: list[Array]  # their weighted sum, in at least float32, for each floating-point parameter
    weight: Array
    inner: optax.OptState


def checked_state(optimizer: optax.GradientTransformation, penalty: Penalty, params: PyTree) -> optax.OptState:
    """`first_state`, for an optimizer that may have `proximal` somewhere inside it."""
    state = first_state(optimizer, penalty, params)
    require_harmless_states(state, params, ProximalState, AccumulateState)
    return state


def accumulate(
    optimizer: optax.GradientTransformation, objective: Objective, steps: int
) -> optax.GradientTransformationExtraArgs:
    """`optimizer`, applied once in `steps` calls to the gradient of all those batches together.

    Call `update(grads, state, params, weight=terms.weight)` with the gradient of the whole objective. The
    updates in between are zero. A sum needs no `weight`. Other keywords reach `optimizer` from the last call.

    >>> import jaxobj as jo
    >>> fit_mean = jo.objective(lambda w, x: w * x, jo.squared_error)
    >>> optimizer, w = accumulate(optax.sgd(1.0), fit_mean, 2), jnp.zeros(())
    >>> state = optimizer.init(w)
    >>> for y in jnp.array([4.0]), jnp.zeros(3):
    ...     updates, state = optimizer.update(jax.grad(fit_mean)(w, (1.0, y)), state, w, weight=len(y))
    >>> float(updates)
    2.0
    """
    is_mean = model_loss_of(objective, "accumulate").reduction == "mean"
    inner = optax.with_extra_args_support(as_optimizer(optimizer))
    steps, penalty = require_count("steps", steps), objective.penalty
    repeats_penalty = not is_mean and not penalty.is_empty

    def init(params: PyTree) -> AccumulateState:
        floats, inner_state = partition_floats(params)[0], checked_state(inner, penalty, params)
        if states_in(inner_state, ProximalState):
            require_harmless_callers(state_is_seen=is_state_seen())
        zeros, (weight, *_) = [jnp.zeros_like(*promoted(x)) for x in floats], promoted(0, *floats)
        return AccumulateState(jnp.zeros((), jnp.int32), zeros, weight, inner_state)

    def update(
        grads: PyTree, state: AccumulateState, params: PyTree = None, *, weight: ArrayLike | None = None, **extra: Any
    ) -> tuple[PyTree, AccumulateState]:
        if is_mean and (weight is None or np.ndim(as_array("weight", weight))):
            raise ValueError(
                "Accumulating a mean needs each batch's total weight: call update(grads, state, params, "
                "weight=objective.terms(params, batch).weight)."
            )
        if repeats_penalty and params is None:
            raise ValueError("Accumulating a penalised sum needs the parameters: call update(grads, state, params).")
        weight = as_array("weight", weight) if is_mean else 1.0
        NON_NEGATIVE.require("weight", weight)
        weight = jnp.asarray(weight, state.weight.dtype)
        weight = nan_unless(NON_NEGATIVE.contains(weight), weight)

        # Each piece's gradient holds the penalty's once, and so does their weighted mean. A sum must drop it.
        pieces, rest = partition_floats(grads)
        require_shapes(pieces, state.gradient)
        wide = [g.astype(total.dtype) for g, total in zip(pieces, state.gradient, strict=True)]
        is_last = state.pieces == steps - 1
        if repeats_penalty:
            floats, others = partition_floats(params)
            repeated = jax.grad(lambda floats: penalty(others.combine(floats)))(floats)
            wide = [g - jnp.where(is_last, 0, p.astype(g.dtype)) for g, p in zip(wide, repeated, strict=True)]
        sums = [total + weight.astype(g.dtype) * g for total, g in zip(state.gradient, wide, strict=True)]
        state = AccumulateState(state.pieces + 1, sums, state.weight + weight, state.inner)

        def apply(state: AccumulateState) -> tuple[PyTree, AccumulateState]:
            whole = state.gradient
            if is_mean:  # If every piece was empty, what is left is the penalty's gradient.
                means = [weighted_mean(total, state.weight.astype(total.dtype)) for total in whole]
                whole = [jnp.where(state.weight == 0, g, mean) for g, mean in zip(wide, means, strict=True)]
            whole = [g.astype(piece.dtype) for g, piece in zip(whole, pieces, strict=True)]
            updates, inner_state = inner.update(rest.combine(whole), state.inner, params, **extra)
            return updates, jax.tree.map(jnp.zeros_like, state._replace(inner=None))._replace(inner=inner_state)

        # The optimizer may widen its state on first use, and both branches must agree on types.
        updates, after = jax.eval_shape(apply, state)

        def wait(state: AccumulateState) -> tuple[PyTree, AccumulateState]:
            return jax.tree.map(jnp.zeros_like, updates), optax.tree.cast_like(state, after)

        return jax.lax.cond(is_last, apply, wait, state)

    return optax.GradientTransformationExtraArgs(init, update)
