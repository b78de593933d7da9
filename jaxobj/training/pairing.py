"""Keep an optimizer that was built for one penalty from being used with another."""

from typing import Any

import optax

from jaxobj.penalties.penalty import Penalty


class ForPenalty(optax.GradientTransformationExtraArgs):
    """An optax transformation whose updates are right only for objectives with this `penalty`."""

    penalty: Penalty


def paired(init: Any, update: Any, penalty: Penalty) -> optax.GradientTransformationExtraArgs:
    optimizer = ForPenalty(init, update)
    optimizer.penalty = penalty
    return optimizer


def checked(optimizer: Any, penalty: Penalty) -> optax.GradientTransformationExtraArgs:
    """The optimizer, taking extra arguments. Raises if it is none, or belongs to another penalty."""
    if not isinstance(optimizer, optax.GradientTransformation):
        raise TypeError(
            f"optimizer must be an optax optimizer, such as optax.adam(1e-3), but is a {type(optimizer).__name__}. "
            "Check that it was called, and the order of the arguments."
        )
    if isinstance(optimizer, ForPenalty) and repr(optimizer.penalty) != repr(penalty):
        raise ValueError(
            f"The optimizer was built for an objective with {optimizer.penalty}, but this one has {penalty}. "
            "Build it again from this objective."
        )
    return optax.with_extra_args_support(optimizer)
