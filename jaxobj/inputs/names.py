"""Short names for users' functions and values, in reprs and errors."""

import functools
from typing import Any

import numpy as np

from jaxobj.inputs.arrays import is_concrete, is_floating


def function_name(fn: Any) -> str:
    """A short name for a function, a partial or a callable object."""
    if isinstance(fn, functools.partial):
        options = ", ".join(f"{key}={shown(value)}" for key, value in fn.keywords.items())
        return f"{function_name(fn.func)}({options})"
    return getattr(fn, "__name__", type(fn).__name__)


def shown(x: Any) -> str:
    if np.ndim(x) or not is_concrete(x):
        return "<array>"
    return f"{float(x):g}" if isinstance(x, float) or is_floating(x) else str(x)
