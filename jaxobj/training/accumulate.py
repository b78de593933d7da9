"""Gradient accumulation that gives the whole batch's gradient, however the batch was cut."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxobj.inputs.arrays import promoted
from jaxobj.inputs.conversion import as_array
from jaxobj.inputs.domains import NON_NEGATIVE, nan_unless, require_count
from jaxobj.inputs.trees import partition_floats
from jaxobj.inputs.types import ArrayLike, Numeric, PyTree
from jaxobj.objectives.objective import Objective, model_loss_of
from jaxobj.penalties.penalty import Penalty
from jaxobj.reduction.totals import weighted_mean
from jaxobj.training.pairing import as_optimizer, first_state, is_state_seen, require_shapes
from jaxobj.training.portions import Portion, Told, told
from jaxobj.training.proximal import ProximalState
from jaxobj.training.wrappers import require_harmless_callers, require_harmless_states, states_in


class AccumulateState(NamedTuple):
    """The state of an `accumulate` optimizer.

    Attributes:
        pieces: how many batches it has held since the last update, a scalar.
        gradient: their weighted sum, as a list with an array for each floating-point parameter.
        weight: the sum of their weights, a scalar.
        inner: the state of the optimizer inside.

    >>> optimizer = jo.accumulate(optax.sgd(1.0), jo.objective(lambda w, x: w * x, jo.squared_error), 2)
    >>> int(optimizer.init(jnp.zeros(())).pieces)
    0
    """

    pieces: Array
    gradient: list[Array]  # in at least float32
    weight: Array
    inner: optax.OptState


def checked_state(optimizer: optax.GradientTransformation, penalty: Penalty, params: PyTree) -> optax.OptState:
    """`first_state`, for an optimizer that may have `proximal` somewhere inside it."""
    state = first_state(optimizer, penalty, params)
    require_harmless_states(state, params, ProximalState, AccumulateState)
    gathering = states_in(state, (AccumulateState, optax.MultiStepsState))
    if any(sam.cache is None for sam in states_in(gathering, optax.contrib.SAMState)):
        raise ValueError(
            "With opaque_mode=True, sam takes its second gradient on one batch, and would drop the others that were "
            "accumulated. Use jo.chunked with larger batches in place of accumulating."
        )
    return state


def accumulate(
    optimizer: optax.GradientTransformation, objective: Objective, steps: int
) -> optax.GradientTransformationExtraArgs:
    """`optimizer`, applied once in `steps` calls to the gradient of all those batches together.

    Args:
        optimizer: an optax optimizer, which may be a `proximal` one.
        objective: from `jo.objective`. Several means cannot be accumulated, so use `chunked` for those.
        steps: how many batches make one update.

    Returns: an optax optimizer. Call `update(grads, state, params, weight=terms.weight)` with the gradient of the
        whole objective. The updates in between are zero. A sum needs no `weight`. Other keywords reach
        `optimizer` from the last call.

    >>> fit_mean = jo.objective(lambda w, x: w * x, jo.squared_error)
    >>> optimizer, w = jo.accumulate(optax.sgd(1.0), fit_mean, 2), jnp.zeros(())
    >>> state = optimizer.init(w)
    >>> for y in jnp.array([4.0]), jnp.zeros(3):
    ...     updates, state = optimizer.update(jax.grad(fit_mean)(w, (1.0, y)), state, w, weight=len(y))
    >>> float(updates)
    2.0
    """
    data = model_loss_of(objective, "accumulate")
    is_mean = data.reduction == "mean"
    if is_mean and len(data.parts.losses) > 1:
        raise ValueError(
            "accumulate cannot be exact for several means, since each has its own Σ w and one gradient holds them "
            "all. Use jo.chunked(objective, size) on larger batches."
        )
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
        grads: PyTree, state: Any, params: PyTree = None, *, weight: ArrayLike | None = None, **extra: Any
    ) -> tuple[PyTree, Any]:
        if isinstance(state, Told):
            return update_in_fit(grads, state, params, extra)
        if is_mean and (weight is None or np.ndim(weight := as_array("weight", weight))):
            raise ValueError(
                "Accumulating a mean needs each batch's total weight: call update(grads, state, params, "
                "weight=objective.terms(params, batch).weight)."
            )
        if repeats_penalty and params is None:
            raise ValueError("Accumulating a penalised sum needs the parameters: call update(grads, state, params).")
        NON_NEGATIVE.require("weight", number := cast(Numeric, weight) if is_mean else 1.0)
        factor = jnp.asarray(number, state.weight.dtype)
        factor = nan_unless(NON_NEGATIVE.contains(factor), factor)

        # Each piece's gradient holds the penalty's once, and so does their weighted mean. A sum must drop it.
        wide, is_last = _widened(grads, state), state.pieces == steps - 1
        if repeats_penalty:
            floats, others = partition_floats(params)
            repeated = jax.grad(lambda floats: penalty(others.combine(floats)))(floats)
            wide = [g - jnp.where(is_last, 0, p.astype(g.dtype)) for g, p in zip(wide, repeated, strict=True)]
        state = _with_piece(state, wide, factor, factor)
        divisor = state.weight if is_mean else jnp.ones_like(factor)
        return _applied_if(is_last, lambda g, s: inner.update(g, s, params, **extra), grads, state, divisor)

    def update_in_fit(grads: PyTree, held: Told, params: PyTree, extra: dict[str, Any]) -> tuple[PyTree, Told]:
        """Here the pieces are already scaled to add up, and are applied as one step on all their rows would be."""
        state, values, portion = held
        assert portion is not None
        share, usual, factor, batches = (x.astype(state.weight.dtype) for x in portion[:4])
        is_last, span = portion.is_last | (state.pieces == steps - 1), jnp.minimum(batches, steps)
        state = _with_piece(state, _widened(grads, state), factor, factor * share)
        values = values + factor.astype(values.dtype) * (value := jnp.asarray(extra.get("value", 0), values.dtype))
        divisor, usual = (factor * span, usual) if is_mean else (jnp.ones_like(factor), usual * span)
        extra = extra | {"value": _whole(values, value, divisor)} if "value" in extra else extra
        whole = Portion(_whole(state.weight, share, divisor), usual, divisor, batches / span, portion.is_last)

        def apply(grads: PyTree, state: optax.OptState) -> tuple[PyTree, optax.OptState]:
            updates, state = inner.update(grads, told(state, whole), params, **extra)
            return updates, told(state, None)

        updates, state = _applied_if(is_last, apply, grads, state, divisor)
        return updates, Told(state, jnp.where(is_last, 0, values), portion)

    return optax.GradientTransformationExtraArgs(init, update)


def _widened(grads: PyTree, state: AccumulateState) -> list[Array]:
    pieces = partition_floats(grads)[0]
    require_shapes(pieces, state.gradient)
    return [g.astype(total.dtype) for g, total in zip(pieces, state.gradient, strict=True)]


def _with_piece(state: AccumulateState, piece: list[Array], factor: Array, weight: Array) -> AccumulateState:
    sums = [total + factor.astype(g.dtype) * g for total, g in zip(state.gradient, piece, strict=True)]
    return AccumulateState(state.pieces + 1, sums, state.weight + weight, state.inner)


def _whole(total: Array, last: Array, divisor: Array) -> Array:
    """If every piece was empty, what is left is the last one's part from the penalty."""
    return jnp.where(divisor == 0, last, weighted_mean(total, divisor.astype(total.dtype))).astype(last.dtype)


def _applied_if(
    is_last: Array, update: Callable[[Any, Any], tuple], grads: PyTree, state: AccumulateState, divisor: Array
) -> tuple[PyTree, AccumulateState]:
    """The update on the held gradient over `divisor`, or else zeros."""
    pieces, rest = partition_floats(grads)

    def apply(state: AccumulateState) -> tuple[PyTree, AccumulateState]:
        whole = [_whole(total, piece, divisor) for total, piece in zip(state.gradient, pieces, strict=True)]
        updates, inner = update(rest.combine(whole), state.inner)
        return updates, jax.tree.map(jnp.zeros_like, state._replace(inner=None))._replace(inner=inner)

    # The optimizer may widen its state on first use, and both branches must agree on types.
    updates, after = jax.eval_shape(apply, state)

    def wait(state: AccumulateState) -> tuple[PyTree, AccumulateState]:
        return jax.tree.map(jnp.zeros_like, updates), optax.tree.cast_like(state, after)

    return jax.lax.cond(is_last, apply, wait, state)
