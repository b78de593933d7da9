"""What inference knows of our losses: which are likelihoods, and their Fisher information."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.inputs.arrays import is_concrete
from jaxobj.inputs.names import function_name
from jaxobj.inputs.types import Loss
from jaxobj.losses.binary import binary_cross_entropy, multilabel_cross_entropy
from jaxobj.losses.censored import censored_nll
from jaxobj.losses.identity import opened
from jaxobj.losses.location_scale import gaussian_mixture_nll, gaussian_nll, student_t_nll
from jaxobj.losses.log_link import gamma_nll, negative_binomial_nll, poisson_nll
from jaxobj.losses.multiclass import cross_entropy, joint_nll
from jaxobj.losses.ordinal import ordinal_nll
from jaxobj.losses.zero_inflated import ZeroInflated
from jaxobj.numerics.special import change_of

_NOT_FOR_A_LIKELIHOOD = {"label_smoothing": 0, "z_loss": 0, "positive_weight": 1}  # options, unless at these values


def _gaussian(prediction: tuple[Array, Array]) -> tuple:
    return jnp.exp(-2 * prediction[1]), 2.0


def _student_t(prediction: tuple[Array, Array], *, df: Array) -> tuple:
    return (1 - 2 / (df + 3)) * jnp.exp(-2 * prediction[1]), 2 - 6 / (df + 3)


def _gamma(prediction: tuple[Array, Array]) -> tuple:
    c = jnp.exp(prediction[1])
    series = 1 / 2 + (1 / 6 - (1 / 30 - (1 / 42 - 1 / (30 * c * c)) / (c * c)) / (c * c)) / c
    return c, jnp.where(c > 12, series, c * (c * jax.scipy.special.polygamma(1, c) - 1))  # which would cancel


Information = Callable[..., tuple]
"""From a prediction and the loss's options, the Fisher information in each part, where that is diagonal."""

OBSERVED = "observed"  # The loss's Hessian does not depend on the target, so it is the Fisher information.

# Each true negative log-likelihood, or the class of its instances, with its Fisher information if that is known.
_LIKELIHOODS: dict[Any, Information | str | None] = {
    gaussian_nll: _gaussian,
    student_t_nll: _student_t,
    gamma_nll: _gamma,
    poisson_nll: OBSERVED,
    cross_entropy: OBSERVED,
    binary_cross_entropy: OBSERVED,
    multilabel_cross_entropy: OBSERVED,
    negative_binomial_nll: None,
    gaussian_mixture_nll: None,
    joint_nll: None,
    censored_nll: None,
    ordinal_nll: None,
    ZeroInflated: None,
}


def require_likelihood(loss: Loss, kind: str) -> None:
    """Raise for one of our losses that is no likelihood. Anyone else's is taken at their word."""
    function, options = opened(loss)
    is_bent = any(
        name in options and not (is_concrete(options[name]) and (jnp.asarray(options[name]) == plain).all())
        for name, plain in _NOT_FOR_A_LIKELIHOOD.items()
    )
    if function.__module__.startswith("jaxobj.") and (function not in _LIKELIHOODS or is_bent):
        raise ValueError(
            f'kind="{kind}" needs a negative log-likelihood, and {function_name(loss)} is not one, so its curvature '
            'has no scale. Use kind="robust", or a likelihood: for least squares, gaussian_nll with a log_scale.'
        )


def _along(change: Any, fn: Callable[[Any], Array], at: Any) -> Array:
    return jax.jvp(fn, (at,), (change,))[1]


def with_fisher_information(loss: Loss) -> Loss:
    """A loss with the same value, no slope, and the Fisher information as its Hessian in the prediction.

    With no slope, the model's own second derivatives drop out of the objective's Hessian.
    """
    function, options = opened(loss)
    if (information := _LIKELIHOODS.get(function)) is None:
        known = ", ".join(f.__name__ for f, found in _LIKELIHOODS.items() if found is not None)
        raise ValueError(
            f'kind="laplace" needs the Fisher information of {function_name(loss)}, which is not known. Use '
            f'kind="likelihood" at a minimum, or one of {known}.'
        )

    def quadratic(prediction: Any, target: Any) -> Array:
        at, change = jax.lax.stop_gradient(prediction), jax.tree.map(change_of, prediction)
        value = loss(at, target)
        if isinstance(information, str):
            slope = functools.partial(_along, change, lambda x: loss(x, target))
            return value + _along(change, slope, at) / 2
        pairs = zip(information(at, **options), change, strict=True)
        return value + sum(jnp.broadcast_to(f, value.shape) * jnp.square(x) for f, x in pairs) / 2

    return quadratic
