"""The small probabilities at the ends of a distribution, with their derivatives, to every digit."""

import functools
import math
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.numerics.cpu import log1p_near, reciprocal
from jaxobj.numerics.polynomials import horner
from jaxobj.numerics.special import exp_remainder

ENDLESS = 1e4
"""A t at which e^−t is 0 in every precision. Unlike inf, it may be multiplied by that."""


def one_minus_exp(t: Array, decay: Array) -> Array:
    """1 − e^−t, given decay = e^−t."""
    near = jnp.abs(t) < 1
    small = jnp.where(near, t, 0)
    return jnp.where(near, small - small * small * exp_remainder(-small), 1 - decay)


@functools.cache
def _bernoulli_terms(count: int) -> list[float]:
    """The coefficients of t², t⁴ and so on in t/(e^t − 1), by dividing the series."""
    terms = [Fraction(1)]
    for n in range(1, 2 * count + 1):
        terms.append(-sum((c / math.factorial(n - k + 1) for k, c in enumerate(terms)), Fraction()))
    return [float(c) for c in terms[2::2]]


def exponential_below(t: Array, log_t: Array) -> tuple[Array, Array]:
    """−log(1 − e^−t) for t ≥ 0, and t/(e^t − 1), which is minus its derivative in log t.

    `log_t` is read only below t = 1, where it keeps the result finite although t underflows.
    """
    near = t < 1
    small, large = jnp.where(near, t, 0), jnp.where(near, 1, jnp.where(t > ENDLESS, ENDLESS, t))
    terms, square, decay = _bernoulli_terms(4 if t.dtype == jnp.float32 else 11), small * small, jnp.exp(-large)
    integrated = horner([c / (2 * k + 2) for k, c in enumerate(terms)], square)
    return (
        jnp.where(near, small / 2 - square * integrated - log_t, -log1p_near(-decay)),
        jnp.where(near, 1 - small / 2 + square * horner(terms, square), large * decay * reciprocal(1 - decay)),
    )


def _mills_ratio_on_host(x: float) -> float:
    if x < 2:
        return math.sqrt(math.pi / 2) * math.exp(x * x / 2) * math.erfc(x / math.sqrt(2))
    return 1 / functools.reduce(lambda rest, k: x + k / rest, range(200, 0, -1), x)  # Laplace's continued fraction


@functools.cache
def _mills_polynomial(pivot: float, degree: int) -> list[float]:
    """The Chebyshev interpolant of (x + pivot) times the ratio, in u = (x − pivot)/(x + pivot)."""
    scaled = np.vectorize(lambda u: 2 * pivot / (1 - u) * _mills_ratio_on_host(pivot * (1 + u) / (1 - u)))
    series = np.polynomial.Chebyshev.interpolate(scaled, degree)
    return series.convert(kind=np.polynomial.Polynomial).coef.astype(float).tolist()


def mills_ratio(x: Array) -> Array:
    """(1 − Φ(x))/φ(x) for x ≥ 0.

    It is a polynomial on every platform. The derivative of `erfcx` is a difference that cancels as x grows.
    """
    pivot, degree = (3.0, 11) if x.dtype == jnp.float32 else (5.0, 24)
    t = reciprocal(jnp.minimum(x, float(jnp.finfo(x.dtype).max) ** 0.75) + pivot)
    return t * horner(_mills_polynomial(pivot, degree), 1 - 2 * pivot * t)
