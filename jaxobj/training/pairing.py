"""Keep an optimizer from being used where its updates would be wrong."""

import inspect
import traceback
from contextvars import ContextVar, copy_context
from typing import Any

import jax
import optax

from jaxobj.inputs.arrays import Tree
from jaxobj.penalties.penalty import Penalty

_LINE_SEARCHES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState
_PENALTY_IN_USE: ContextVar[Penalty] = ContextVar("penalty")  # Reaches an optimizer through whatever wraps it.


def as_optimizer(optimizer: Any) -> optax.GradientTransformation:
    if isinstance(optimizer, optax.MultiSteps):
        return optimizer.gradient_transformation()
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(
            f"optimizer must be an optax optimizer, such as optax.adam(1e-3), but is a {type(optimizer).__name__}. "
            "Check that it was called, and the order of the arguments."
        )
    return optimizer


def states_in(state: optax.OptState, kinds: type | tuple[type, ...]) -> list[Any]:
    """The states of these kinds that an optimizer's state is, or has anywhere inside it."""
    return [x for x in jax.tree.leaves(state, lambda x: isinstance(x, kinds)) if isinstance(x, kinds)]


def is_in_chain() -> bool:
    """Whether an `optax.chain` is calling. Nothing that a link is given shows that, so this reads the stack."""
    frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
    in_optax = [frame.f_code for frame in frames if frame.f_globals.get("__name__", "").startswith("optax.")]
    return any(code.co_qualname.startswith(("chain.", "named_chain.")) for code in in_optax)


def first_state(optimizer: optax.GradientTransformation, penalty: Penalty, params: Tree) -> optax.OptState:
    """`optimizer.init(params)`, for a loop or a wrapper that serves an objective with this penalty.

    Raises for a line search, and inside the `first_state` of another penalty.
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
    return state
