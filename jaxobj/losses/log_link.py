"""Likelihoods of counts and of positive amounts, predicted as the log of their mean μ.

Each is computed as a deviance, which is 0 at μ = y, plus what Stirling's formula leaves of its constant. The
textbook forms subtract terms of size y log y, which at a count of a million leaves no digit in float32.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import is_concrete
from jaxobj.inputs.conversion import as_array
from jaxobj.inputs.domains import NON_NEGATIVE, PADDING_ADVICE, POSITIVE, Domain, nan_unless
from jaxobj.inputs.types import ArrayLike
from jaxobj.losses.kernel import elementwise, parts
from jaxobj.numerics.cpu import log1p_unit, reciprocal
from jaxobj.numerics.special import (
    HALF_LOG_2PI,
    exp_gap,
    exp_in_parts,
    exp_remainder,
    log_gap,
    log_ratio,
    logistic,
    stirling_error,
    stirling_error_and_slope,
    times,
    vanishing,
)


def _against_count(log_mean: Array, y: Array) -> tuple[Array, Array, Array]:
    """log(μ/y), log y, and log y! − y log y + y. At y = 0, where y log y cancels, log y is taken as 0."""
    safe, zero = jnp.where(y == 0, 1, y), jnp.where(y == 0, y, 0)
    d, log_y = log_ratio(log_mean, safe)
    series = zero * (1 - np.euler_gamma + zero * (math.pi**2 / 12))  # 0, with the derivatives of log y! + y
    return d, log_y, jnp.where(y == 0, series, stirling_error(safe, log_y) + log_y / 2 + HALF_LOG_2PI)


def poisson_nll(log_rate: ArrayLike, counts: ArrayLike) -> Array:
    """μ − y log μ + log y!, the Poisson negative log-likelihood.

    Args:
        log_rate: log μ. For an exposure t, pass `log_rate + log(t)`.
        counts: y, of the same shape. They are at least 0, and need not be whole.

    Returns: a loss for each entry, in that shape.

    >>> round(float(jo.poisson_nll(np.log(1e6), 1e6)), 3)
    7.827
    """
    return _poisson_nll(log_rate, counts)


@elementwise(counts=NON_NEGATIVE)
def _poisson_nll(log_rate: Array, counts: Array) -> tuple[Array, ...]:
    d, _, constant = _against_count(log_rate, counts)
    deviance, excess = exp_gap(counts, jnp.exp(log_rate), d)
    return deviance + constant, excess, jax.lax.digamma(counts + 1) - log_rate


def gamma_nll(prediction: tuple[ArrayLike, ArrayLike], target: ArrayLike) -> Array:
    """c·y/μ − c log(c·y/μ) + log y + log Γ(c), for amounts of variance μ²/c.

    Args:
        prediction: the tuple `(log_mean, log_concentration)`, or log μ and log c.
        target: y, above 0, of the same shape as each part.

    Returns: a loss for each entry, in that shape.

    >>> round(float(jo.gamma_nll((0.0, 0.0), 2.0)), 4)
    2.0
    """
    return _gamma_nll(*parts(prediction, "log_mean", "log_concentration"), target)


@elementwise(target=POSITIVE)
def _gamma_nll(log_mean: Array, log_concentration: Array, target: Array) -> tuple[Array, ...]:
    limit = math.log(jnp.finfo(target.dtype).max) - 10  # Beyond it, any miss counts as an infinite loss.
    log_c = jnp.where(log_concentration > limit, limit, log_concentration)
    c, (d, log_y) = jnp.exp(log_c), log_ratio(log_mean, target)
    deviance, excess = (
        jnp.where((log_concentration > limit) & (x != 0), jnp.copysign(jnp.inf, x), x)
        for x in exp_gap(c, jnp.exp(log_c - d), -d)
    )
    error, error_slope = stirling_error_and_slope(c, log_c)
    value = deviance + error - log_concentration / 2 + log_y + HALF_LOG_2PI
    return value, -excess, deviance + error_slope - 0.5, (excess + 1) / target


def negative_binomial_nll(prediction: tuple[ArrayLike, ArrayLike], counts: ArrayLike) -> Array:
    """−log[Γ(y + c)/(Γ(c) y!) · c^c μ^y/(c + μ)^(c + y)], for counts of variance μ + μ²/c.

    Args:
        prediction: the tuple `(log_mean, log_concentration)`, or log μ and log c. c = inf gives the Poisson.
        counts: y, at least 0, of the same shape as each part.

    Returns: a loss for each entry, in that shape.

    >>> round(float(jo.negative_binomial_nll((0.0, 0.0), 1)), 4)
    1.3863
    """
    return _negative_binomial_nll(*parts(prediction, "log_mean", "log_concentration"), counts)


@elementwise(counts=NON_NEGATIVE)
def _negative_binomial_nll(log_mean: Array, log_concentration: Array, counts: Array) -> tuple[Array, ...]:
    info = jnp.finfo(counts.dtype)
    log_c = jnp.minimum(log_concentration, 0.6 * math.log(info.max))  # Poisson to every digit, and finite.
    c, y, odds = jnp.exp(log_c), counts, logistic(log_mean - log_c)
    share, complement = odds.by_side(odds.larger, odds.smaller)  # μ/(c + μ) and c/(c + μ)
    log_share, log_complement = odds.by_side(-odds.log_norm, -odds.size - odds.log_norm)
    d, log_y, constant = _against_count(log_mean, y)
    near = (jnp.abs(d) < 1) & (y > 0)
    small = jnp.where(near, d, 0)
    excess = jnp.where(near, y * complement * small * (1 + small * exp_remainder(small)), c * share - y * complement)

    # With n = y + c, the loss is the deviance of y from n·share plus that of c from n·complement.
    log_n_over_larger = log1p_unit(jnp.where(y > c, c, y) * reciprocal(jnp.where(y > c, y, jnp.maximum(c, info.tiny))))
    log_n_over_c = jnp.where(y > c, log_y - log_c, 0) + log_n_over_larger
    log_n_over_y = jnp.where(y > c, 0, log_c - log_y) + log_n_over_larger
    of_counts = log_gap(y, excess, log_n_over_y + log_share)
    of_c = log_gap(c, -excess, log_n_over_c + log_complement)
    error_c, slope_c = stirling_error_and_slope(c, log_c)
    error_n, slope_n = stirling_error_and_slope(y + c, log_c + log_n_over_c)
    n = jnp.maximum(y + c, info.tiny)
    value = of_counts + of_c + vanishing(y == 0, error_c - error_n + log_n_over_c / 2 + constant)
    per_log_c = of_c + vanishing(y == 0, slope_c - slope_n * (c / n) - y / n / 2)
    return value, excess, per_log_c, jax.lax.digamma(y + 1) - jax.lax.digamma(n) - log_share


_TWEEDIE_TARGETS = "finite, at least 0 for a power of 1 or more, and above 0 for a power of 2 or more"


def _tweedie_support(target: Any, power: Any) -> Any:
    return (abs(target) < np.inf) & ((target > 0) | (power <= 0) | ((target == 0) & (power < 2)))


def tweedie_deviance(log_mean: ArrayLike, target: ArrayLike, *, power: ArrayLike) -> Array:
    """2[y^(2−p)/((1 − p)(2 − p)) − y·μ^(1−p)/(1 − p) + μ^(2−p)/(2 − p)], and its limits at p = 1 and 2.

    This is the unit deviance for variance ∝ μ^p.

    Args:
        log_mean, target: log μ and y, of one shape.
        power: p. It is at most 0 (for any y), in [1, 2) (for y at least 0), or at least 2 (for y above 0).

    Returns: a loss for each entry, in that shape.

    >>> float(jo.tweedie_deviance(0.0, 0.0, power=1.5))
    4.0
    """
    if isinstance(power, float) and power == 1.5:
        return _usual_tweedie_deviance(log_mean, target)
    value = _tweedie_deviance(log_mean, target, power=power)
    given = as_array("target", target), as_array("power", power)
    if is_concrete(given):
        targets, powers = np.broadcast_arrays(*given)
        support = Domain(lambda y: _tweedie_support(y, powers), _TWEEDIE_TARGETS)
        support.require("target", targets, nan_passes=True, advice=PADDING_ADVICE)
    return value


@elementwise(target=NON_NEGATIVE)
def _usual_tweedie_deviance(log_mean: Array, target: Array) -> tuple[Array, ...]:
    """At power 1.5 the deviance is a square, 4(√μ − √y)²/√μ, and needs no logarithm."""
    scale, rest = exp_in_parts(log_mean / 2)
    is_zero = target == 0
    gap = (scale - jnp.sqrt(jnp.where(is_zero, 1, target))) + scale * rest
    value = jnp.where(is_zero, scale * (1 + rest), gap * (gap / jnp.where(is_zero, 1, scale * (1 + rest))))
    # The slope shares no root or quotient with the value, since XLA would store it.
    slope = ((scale - target / jnp.where(is_zero, 1, scale)) + scale * rest * (2 + rest)) / (1 + rest)
    return jnp.where(scale == jnp.inf, jnp.inf, 4 * value), jnp.where(scale == jnp.inf, jnp.inf, 2 * slope)


def _power_gap(base: Array, grown: Array, d: Array, a: Array | float) -> Array:
    """base · (e^(a·d) − 1 − a·d)/a, given grown = base · e^(a·d). Its limit at a = 0 is 0."""
    step = times(a, d)
    near = jnp.abs(step) < 1
    small = jnp.where(near, step, 0)
    far = (grown - base) / jnp.where(near, 1, a) - base * d
    return jnp.where(near, times(base * small * exp_remainder(small), d), far)


@elementwise(power=Domain(lambda p: (abs(p) < np.inf) & ((p <= 0) | (p >= 1)), "at most 0, or at least 1"))
def _tweedie_deviance(log_mean: Array, target: Array, *, power: Array) -> tuple[Array, ...]:
    a, b, positive = 2 - power, 1 - power, target > 0
    d, log_y = log_ratio(log_mean, jnp.where(positive, target, 1))
    d = jnp.where(positive, d, 0)
    y_a, mean_a = jnp.exp(a * log_y), jnp.exp(times(a, log_mean))
    y_mean_b = times(target, jnp.exp(times(b, jnp.where((target == 0) & (b < 0), 0, log_mean))))
    inside = _power_gap(y_a, mean_a, d, a) - _power_gap(y_a, y_mean_b, d, b)
    at_most_zero = mean_a / jnp.where(a > 0, a, 1) - y_mean_b / jnp.where(b > 0, b, jnp.inf)
    overflows = jnp.isinf(d) | (jnp.isinf(mean_a) & jnp.isinf(y_mean_b))
    value = jnp.where(positive, jnp.where(overflows, jnp.inf, inside), at_most_zero)
    slope = jnp.where(positive, exp_gap(y_mean_b, mean_a, d)[1], mean_a - y_mean_b)
    slope = jnp.where(positive & (jnp.isinf(y_mean_b) | jnp.isinf(mean_a)), jnp.copysign(jnp.inf, d), slope)
    valid = _tweedie_support(target, power)
    return nan_unless(valid, 2 * value), nan_unless(valid, 2 * slope)
