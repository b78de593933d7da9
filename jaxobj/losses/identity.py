"""Which of our losses a user's is, behind any wrappers, and whether that one has a kink."""

import functools
import inspect
from typing import Any

import jax

from jaxobj.inputs.names import function_name
from jaxobj.inputs.types import Loss
from jaxobj.losses.binary import hinge
from jaxobj.losses.location_scale import laplace_nll
from jaxobj.losses.multiclass import multiclass_hinge
from jaxobj.losses.regression import absolute_error, pinball

_KINKED = absolute_error, pinball, laplace_nll, hinge, multiclass_hinge


def opened(loss: Any) -> tuple[Any, dict[str, Any]]:
    """The function or the class behind any `partial` and `jit`, and the options that it is given."""
    if isinstance(loss, functools.partial):
        inner, options = opened(loss.func)
        return inner, options | loss.keywords
    if isinstance(loss, jax.stages.Wrapped) and hasattr(loss, "__wrapped__"):
        return opened(loss.__wrapped__)
    return loss if inspect.isfunction(loss) else type(loss), {}


def require_smooth(loss: Loss, consequence: str) -> None:
    if opened(loss)[0] in _KINKED:
        raise ValueError(f"{function_name(loss)} has a kink, where all of its curvature lies, so {consequence}")
