"""Which of optax's transformations may go around `proximal`, and which inside it.

Around it, only those known to pass gradients, parameters and updates through unchanged. Anything else would change
the gradient that `proximal` weighs against the penalty, or move weights off the zeros that it lands on.
"""

import inspect
import traceback
from typing import Any

import jax
import numpy as np
import optax

from jaxobj.inputs.types import PyTree

_HARMLESS = {
    "apply_if_finite": optax.ApplyIfFiniteState,
    "conditionally_mask": optax.ConditionallyMaskState,
    "inject_hyperparams": optax.InjectStatefulHyperparamsState,
    "masked": optax.MaskedState,
    "MultiSteps": optax.MultiStepsState,
    "partition": optax.PartitionState,
}

# Their updates lead back to a point of their own, which has none of the zeros.
_ANCHORED = {
    optax.contrib.MechanicState: "mechanize",
    optax.contrib.SAMState: "sam",
    optax.contrib.ScheduleFreeState: "A schedule-free optimizer",
    optax.LookaheadState: "lookahead",
}


def states_in(state: PyTree, kinds: type | tuple[type, ...]) -> list[Any]:
    """The states of these kinds that an optimizer's state is, or has anywhere inside it."""
    return [x for x in jax.tree.leaves(state, lambda x: isinstance(x, kinds)) if isinstance(x, kinds)]


def require_plain_steps(state: optax.OptState) -> None:
    """Raise for an optimizer that cannot go inside `proximal`."""
    for found in states_in(state, tuple(_ANCHORED)):
        raise ValueError(
            f"{_ANCHORED[type(found)]} keeps its own copy of the parameters, in which proximal can make no zeros. "
            "Use an optimizer such as optax.adam, with a decaying learning rate."
        )


def _refusal(wrapper: str) -> ValueError:
    return ValueError(
        f"jo.proximal is inside {wrapper}, which would change which weights are zero. Put a chain inside instead: "
        "jo.proximal(optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3)), objective). Around it may go "
        f"jo.accumulate and optax's {', '.join(_HARMLESS)}."
    )


def require_harmless_states(state: PyTree, params: PyTree, proximal: type[Any], ours: type) -> None:
    """Raise unless each `proximal` state in this one is held by harmless wrappers or `ours`, and fits `params`."""
    shapes = {path: np.shape(x) for path, x in jax.tree.leaves_with_path(params)}

    def visit(node: Any) -> None:
        if isinstance(node, proximal):
            if any(shapes.get(path) != x.shape for path, x in jax.tree.leaves_with_path(node.subgradient)):
                raise _refusal("a wrapper that reshapes the parameters, such as optax.flatten")
        elif type(node) in (ours, *_HARMLESS.values()):
            for field in node:
                for child in field.values() if type(field) is dict else [field]:
                    visit(child)
        elif states_in(node, proximal):
            name = type(node).__name__
            raise _refusal(
                "a chain" if isinstance(node, dict) or name == "tuple" else f"the wrapper that keeps a {name}"
            )

    visit(state)


def require_harmless_callers(*, state_is_seen: bool) -> None:
    """Raise for a harmful wrapper whose `init` is calling.

    In the user's own loop, nothing that a wrapped optimizer is given shows what wraps it, so this reads the stack.
    Where the whole state will be seen, it looks only for what leaves no mark on that.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        code = frame.f_code
        if frame.f_globals.get("__name__", "").startswith("optax.") and code.co_name in ("init", "init_fn"):
            name = code.co_qualname.partition(".")[0]
            if name == "MultiSteps" and not frame.f_locals["self"]._use_grad_mean:
                raise _refusal("a MultiSteps with use_grad_mean=False")
            if name not in _HARMLESS and not state_is_seen:
                raise _refusal(f"optax's {name}")
