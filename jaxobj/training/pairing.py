"""Keep an optimizer from being used where its updates would be wrong."""

from contextvars import ContextVar, copy_context

import numpy as np
import optax
from jax import Array

from jaxobj.inputs.types import PyTree
from jaxobj.penalties.penalty import Penalty
from jaxobj.training.wrappers import states_in

_LINE_SEARCHES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
_PENALTY_IN_USE: ContextVar[Penalty] = ContextVar("penalty")  # Reaches an optimizer through whatever wraps it.


def as_optimizer(optimizer: object) -> optax.GradientTransformation:
    if isinstance(optimizer, optax.MultiSteps):
        return optimizer.gradient_transformation()
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(
            f"optimizer must be an optax optimizer, such as optax.adam(1e-3), but is a {type(optimizer).__name__}. "
            "Check that it was called, and the order of the arguments."
        )
    return optimizer


def require_shapes(grads: list[Array], params: list[Array]) -> None:
    for g, w in zip(grads, params, strict=True):
        if np.shape(g) != w.shape:
            raise ValueError(
                f"A gradient has shape {np.shape(g)}, but its parameter has shape {w.shape}. Pass the gradient of the "
                "whole objective, and not one for each example."
            )


def is_state_seen() -> bool:
    """Whether this is inside the `first_state` of a loop or a wrapper of ours."""
    return _PENALTY_IN_USE.get(None) is not None


def first_state(optimizer: optax.GradientTransformation, penalty: Penalty, params: PyTree) -> optax.OptState:
    """`optimizer.init(params)`, for a loop or a wrapper that serves an objective with this penalty.

    Raises for a line search, for dpsgd, and inside the `first_state` of another penalty.
    """
    in_use = _PENALTY_IN_USE.get(penalty)
    if in_use is not penalty and in_use.effect(params) != penalty.effect(params):
        raise ValueError(
            f"The optimizer was built for an objective with {penalty}, but this one has another strength or "
            f"selection: {in_use}. Build it again from this objective."
        )
    context = copy_context()
    context.run(_PENALTY_IN_USE.set, penalty)
    state = context.run(optimizer.init, params)
    if states_in(state, _LINE_SEARCHES):
        raise ValueError(
            "This takes a first-order optimizer, such as optax.adam, and not a line search, such as optax.lbfgs. "
            "For L-BFGS on a full batch, use jo.minimize(objective, params, batch)."
        )
    if states_in(state, optax.contrib.DifferentiallyPrivateAggregateState):
        raise ValueError(
            "dpsgd takes a gradient for each example, but this passes on that of the whole objective. Use it alone, "
            "in a loop of your own, on jax.vmap(jax.grad(objective), (None, 0))."
        )
    return state
