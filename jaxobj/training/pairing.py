"""Keep an optimizer from being used where its updates would be wrong."""

from typing import Any

import jax
import optax

from jaxobj.inputs.arrays import Tree
from jaxobj.penalties.penalty import Penalty

_LINE_SEARCHES = optax.ScaleByZoomLinesearchState, optax.ScaleByBacktrackingLinesearchState


class _ForPenalty(optax.GradientTransformationExtraArgs):
    penalty: Penalty


def paired(init: Any, update: Any, penalty: Penalty) -> optax.GradientTransformationExtraArgs:
    """An optax transformation whose updates are right only for objectives with this penalty."""
    optimizer = _ForPenalty(init, update)
    optimizer.penalty = penalty
    return optimizer


def require_optimizer(optimizer: Any) -> None:
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(
            f"optimizer must be an optax optimizer, such as optax.adam(1e-3), but is a {type(optimizer).__name__}. "
            "Check that it was called, and the order of the arguments."
        )


def holds(state: optax.OptState, kinds: type | tuple[type, ...]) -> bool:
    """Whether an optimizer's state is, or has anywhere inside it, a state of these kinds."""
    return any(isinstance(x, kinds) for x in jax.tree.leaves(state, lambda x: isinstance(x, kinds)))


def first_state(optimizer: optax.GradientTransformation, penalty: Penalty, params: Tree) -> optax.OptState:
    """`optimizer.init(params)`. Raises for a line search, and for an optimizer built for another penalty."""
    if isinstance(optimizer, _ForPenalty) and optimizer.penalty.effect(params) != penalty.effect(params):
        raise ValueError(
            f"The optimizer was built for an objective with {optimizer.penalty}, but this one has another "
            f"strength or selection: {penalty}. Build it again from this objective."
        )
    state = optimizer.init(params)
    if holds(state, _LINE_SEARCHES):
        raise ValueError(
            "This takes a first-order optimizer, such as optax.adam, and not a line search, such as optax.lbfgs. "
            "For L-BFGS on a full batch, use jo.minimize(objective, params, batch)."
        )
    return state
