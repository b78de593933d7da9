"""Likelihoods and scores of a prediction `(location, log_scale)`.

Throughout, σ = exp(log_scale) and u = (location − target)/σ. A scalar `log_scale` serves all entries.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import broadcast_together
from jaxobj.inputs.domains import Domain
from jaxobj.inputs.types import ArrayLike, Numeric
from jaxobj.losses.kernel import Kernel, common_shape, elementwise, parts
from jaxobj.numerics.cpu import log1p_unit, reciprocal
from jaxobj.numerics.softmax import softmax
from jaxobj.numerics.special import HALF_LOG_2PI, fenced, stirling_error, times


def inverse_root(log_scale: Array) -> Array:
    """σ^−½. Multiplying by it twice divides by σ even where 1/σ would overflow, and keeps 0/σ at 0."""
    return jnp.exp(jnp.minimum(-log_scale / 2, math.log(jnp.finfo(log_scale.dtype).max) - 1))


def scaled(x: Array, root: Array) -> Array:
    """x/σ."""
    return fenced(fenced(x * root) * root)


def gaussian_nll(prediction: tuple[ArrayLike, ArrayLike], target: ArrayLike) -> Array:
    """u²/2 + log σ + ½ log 2π. With σ fixed it is least squares.

    Args:
        prediction: the tuple `(mean, log_scale)`, with σ = exp(log_scale).
        target: of the same shape as each part, with u = (mean − target)/σ.

    Returns: a loss for each entry, in that shape.

    >>> round(float(jo.gaussian_nll((1.0, 0.0), 0.0)), 4)
    1.4189
    """
    return _gaussian_nll(*parts(prediction, "mean", "log_scale"), target)


def _gaussian(mean: Array, log_scale: Array, target: Array) -> tuple[Array, ...]:
    root = inverse_root(log_scale)
    u = scaled(mean - target, root)
    pull = scaled(u, root)
    return fenced(u * u / 2 + log_scale + HALF_LOG_2PI), pull, 1 - u * u, -pull


_gaussian_nll = elementwise()(_gaussian)


def laplace_nll(prediction: tuple[ArrayLike, ArrayLike], target: ArrayLike) -> Array:
    """|u| + log σ + log 2. With σ fixed it is absolute error.

    Args:
        prediction: the tuple `(location, log_scale)`, with σ = exp(log_scale).
        target: of the same shape as each part, with u = (location − target)/σ.

    Returns: a loss for each entry, in that shape.

    >>> round(float(jo.laplace_nll((1.0, 0.0), 0.0)), 4)
    1.6931
    """
    return _laplace_nll(*parts(prediction, "location", "log_scale"), target)


@elementwise()
def _laplace_nll(location: Array, log_scale: Array, target: Array) -> tuple[Array, ...]:
    r, root = location - target, inverse_root(log_scale)
    distance, pull = scaled(r * jnp.sign(r), root), scaled(jnp.sign(r), root)
    return distance + log_scale + math.log(2), pull, 1 - distance, -pull


def student_t_nll(prediction: tuple[ArrayLike, ArrayLike], target: ArrayLike, *, df: ArrayLike) -> Array:
    """(ν + 1)/2 · log(1 + u²/ν) + log σ + log(√ν B(ν/2, ½)), whose heavy tails discount outliers.

    Args:
        prediction: the tuple `(location, log_scale)`, with σ = exp(log_scale).
        target: of the same shape as each part, with u = (location − target)/σ.
        df: ν, above 0. It may be learned, and inf gives the Gaussian.

    Returns: a loss for each entry, in that shape.

    >>> round(float(jo.student_t_nll((1.0, 0.0), 0.0, df=1)), 4)
    1.8379
    """
    return _student_t_nll(*parts(prediction, "location", "log_scale"), target, df=df)


@elementwise(df=Domain(lambda x: x > 0, "above 0"))
def _student_t_nll(location: Array, log_scale: Array, target: Array, *, df: Array) -> tuple[Array, ...]:
    df = jnp.minimum(jnp.asarray(df, location.dtype), float(jnp.finfo(location.dtype).eps) ** -3)
    r, root = location - target, inverse_root(log_scale)
    w = scaled(r, root) * jax.lax.rsqrt(df)
    # Beyond |w| = 1 the same terms are written in 1/w, so that w² cannot overflow.
    far = jnp.abs(w) > 1
    r_far, w_far = jnp.where(far, r, 1), jnp.where(far, w, 1)
    v = jnp.where(far, 1 / w_far, w)
    log_w = jnp.log(jnp.abs(r_far)) - log_scale - jnp.log(df) / 2
    spread = (df + 1) * (log1p_unit(v * v) / 2 + jnp.where(far, log_w, 0))
    damped = (df + 1) * reciprocal(1 + v * v)
    tail = damped * jnp.where(far, 1, v * v)
    pull = damped * jnp.where(far, 1 / r_far, scaled(v * jax.lax.rsqrt(df), root))
    low, high = (stirling_error(x, jnp.log(x)) for x in (df / 2, (df + 1) / 2))
    constant = low - high + (1 - df * jnp.log1p(1 / df)) / 2 + HALF_LOG_2PI
    return fenced(spread + log_scale + constant), pull, 1 - tail, -pull


def gaussian_crps(prediction: tuple[ArrayLike, ArrayLike], target: ArrayLike) -> Array:
    """σ(u(2Φ(u) − 1) + 2φ(u) − 1/√π), the continuous ranked probability score of a Gaussian.

    It is a proper score, in the target's units, and linear in outliers.

    Args:
        prediction: the tuple `(mean, log_scale)`, with σ = exp(log_scale).
        target: of the same shape as each part, with u = (mean − target)/σ.

    Returns: a loss for each entry, in that shape.

    >>> round(float(jo.gaussian_crps((0.0, 0.0), 0.0)), 4)
    0.2337
    """
    return _gaussian_crps(*parts(prediction, "mean", "log_scale"), target)


@elementwise()
def _gaussian_crps(mean: Array, log_scale: Array, target: Array) -> tuple[Array, ...]:
    r, root = mean - target, inverse_root(log_scale)
    u = scaled(r, root)
    pull = jax.lax.erf(u * math.sqrt(0.5))
    width = (math.sqrt(2 / math.pi) * jnp.exp(-u * u / 2) - math.sqrt(1 / math.pi)) / root / root
    return r * pull + width, pull, width, -pull


def gaussian_mixture_nll(prediction: tuple[ArrayLike, ArrayLike, ArrayLike], target: ArrayLike) -> Array:
    """−log Σ softmax(logits)_k N(target; mean_k, σ_k), over K components.

    Args:
        prediction: the tuple `(logits, means, log_scales)`, each (..., K). A logit of −inf removes its component.
        target: of shape (...).

    Returns: a loss for each target, of shape (...).

    >>> round(float(jo.gaussian_mixture_nll(([0.0, 0.0], [-1.0, 1.0], 0.0), 0.0)), 4)
    1.4189
    """
    return _gaussian_mixture_nll(*parts(prediction, "logits", "means", "log_scales"), target)


class _Mixture(Kernel):
    def value_shape(self, data: list[Numeric]) -> tuple[int, ...]:
        shape = common_shape(self.names[:-1], data[:-1])
        if not shape or np.shape(data[-1]) not in (shape[:-1], ()):
            raise ValueError(
                f"The components have shape {shape} and the target {np.shape(data[-1])}, but the target needs "
                f"shape {shape[:-1]}. Put components on the last axis, and squeeze a spare axis of the target."
            )
        return shape[:-1]

    def prepare(self, data: list[Numeric], dtype: Any) -> tuple[list[Array], Array]:
        components = broadcast_together(*(jnp.asarray(x, dtype) for x in data[:-1]))
        rows = components[0].shape[:-1]
        return [*components, jnp.broadcast_to(jnp.asarray(data[-1], dtype), rows)], jnp.ones(rows, bool)


def _mixture(logits: Array, means: Array, log_scales: Array, target: Array) -> tuple[Array, ...]:
    prior, removed = softmax(logits), logits == -jnp.inf
    means, log_scales = jnp.where(removed, 0, means), jnp.where(removed, 0, log_scales)
    nll, pull, stretch, _ = _gaussian(means, log_scales, target[..., None])
    posterior = softmax(prior.shifted - nll)
    share = posterior.probabilities
    value = (prior.log_total - posterior.log_total - posterior.peak)[..., 0]
    value = jnp.where(posterior.peak[..., 0] == -jnp.inf, jnp.inf, value)
    return (value, prior.probabilities - share, times(share, pull), times(share, stretch), -times(share, pull).sum(-1))


_gaussian_mixture_nll = _Mixture(_mixture, {})
