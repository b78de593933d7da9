"""The likelihood of a value that is known only to lie between two ends."""

import math
from collections.abc import Callable
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import broadcast_together, is_concrete, widened
from jaxobj.inputs.domains import PADDING_ADVICE
from jaxobj.inputs.types import AnyArray, ArrayLike, Numeric
from jaxobj.losses.kernel import Kernel, common_shape, parts
from jaxobj.losses.location_scale import inverse_root, scaled
from jaxobj.numerics.intervals import Interval, Surprise, gaussian_interval, gumbel_min_interval, logistic_interval
from jaxobj.numerics.tails import ENDLESS

_FROM_EVENTS = (
    "For values y that are exact where `observed` and otherwise lower bounds, pass (y, np.where(observed, y, np.inf))."
)


def censored_nll(
    prediction: tuple[ArrayLike, ArrayLike],
    target: tuple[ArrayLike, ArrayLike],
    *,
    distribution: Literal["gaussian", "logistic", "gumbel_min"] = "gaussian",
) -> Array:
    """−log P(lower < y ≤ upper), for a prediction `(location, log_scale)` and a target `(lower, upper)`.

    Equal ends give the density, and an open end is −inf or inf. On log times, the three distributions are the
    log-normal, log-logistic and Weibull survival models, less the Jacobian: log t for each exact time.

    >>> censored_nll((0.0, 0.0), ([0.0, 0.0], [0.0, np.inf])).round(3)
    Array([0.919, 0.693], dtype=float32)
    """
    if not isinstance(distribution, str) or distribution not in _KERNELS:
        raise ValueError(
            f'distribution must be "gaussian", "logistic" or "gumbel_min", but is {distribution!r}. On log times '
            "these are the log-normal, log-logistic and Weibull models."
        )
    if not isinstance(target, tuple) or len(target) != 2:
        size = f" of {len(target)}" if isinstance(target, tuple) else ""
        raise TypeError(
            f"The target must be a tuple (lower, upper), but is a {type(target).__name__}{size}. {_FROM_EVENTS}"
        )
    return _KERNELS[distribution](*parts(prediction, "location", "log_scale"), *target)


def _is_interval(lower: AnyArray, upper: AnyArray) -> AnyArray:
    return (lower <= upper) & (lower < np.inf) & (upper > -np.inf)


def _require_intervals(*ends: Numeric) -> None:
    lower, upper = np.broadcast_arrays(*(widened(np.asarray(x)) for x in ends))
    wrong = ~_is_interval(lower, upper) & ~np.isnan(lower) & ~np.isnan(upper)
    if wrong.any():
        index = tuple(int(i) for i in np.unravel_index(wrong.argmax(), wrong.shape))
        place = f" at index {index}" if index else ""
        raise ValueError(
            f"The target must be (lower, upper) with lower ≤ upper, and finite where they are equal, but holds "
            f"({lower[index]}, {upper[index]}){place}. It is not (time, event).{PADDING_ADVICE}"
        )


class _Censored(Kernel):
    def value_shape(self, data: list[Numeric]) -> tuple[int, ...]:
        shape = common_shape(self.names, data)
        if any(jnp.result_type(end) == np.bool_ for end in data[2:]):
            raise TypeError(f"The target must be (lower, upper), but an end is boolean. {_FROM_EVENTS}")
        if is_concrete(data[2:]):
            _require_intervals(*data[2:])
        return shape

    def prepare(self, data: list[Numeric], dtype: Any) -> tuple[list[Array], Array]:
        location, log_scale, lower, upper = arrays = broadcast_together(*(jnp.asarray(x, dtype) for x in data))
        return arrays, ~jnp.isnan(location) & ~jnp.isnan(log_scale) & _is_interval(lower, upper)


def _standardised(location: Array, log_scale: Array, lower: Array, upper: Array, root: Array) -> Interval:
    # An end so far out that its square would overflow changes no digit, and counts as open.
    limit = math.sqrt(jnp.finfo(lower.dtype).max) / 4
    no_lower = (lower == -jnp.inf) | (scaled(jnp.where(lower == -jnp.inf, 0, lower) - location, root) < -limit)
    no_upper = (upper == jnp.inf) | (scaled(jnp.where(upper == jnp.inf, 0, upper) - location, root) > limit)
    is_open = no_lower | no_upper
    gap = jnp.where(is_open, 1, upper - lower)  # from the ends as given, which subtract exactly when close
    return Interval(
        scaled(jnp.where(no_lower, 0, lower - location), root),
        scaled(jnp.where(no_upper, 0, upper - location), root),
        jnp.where(is_open, ENDLESS, scaled(jnp.where(is_open, 0, gap), root)),
        jnp.log(jnp.where(gap == 0, 1, gap)) - log_scale,
        no_lower,
        no_upper,
        gap == 0,
    )


def _kernel(surprise: Callable[[Interval], Surprise]) -> Kernel:
    def _censored_nll(location: Array, log_scale: Array, lower: Array, upper: Array) -> tuple[Array, ...]:
        root = inverse_root(log_scale)
        found = surprise(_standardised(location, log_scale, lower, upper, root))
        return found.value, -scaled(found.per_shift, root), found.per_log_scale

    return _Censored(_censored_nll, {})


_KERNELS = {
    "gaussian": _kernel(gaussian_interval),
    "logistic": _kernel(logistic_interval),
    "gumbel_min": _kernel(gumbel_min_interval),
}
