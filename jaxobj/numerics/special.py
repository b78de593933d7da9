"""Elementary functions in the forms that losses need to avoid cancellation, overflow and 0 × inf."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.types import AnyArray, Numeric
from jaxobj.numerics.cpu import log1p_unit, reciprocal
from jaxobj.numerics.polynomials import horner

HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_LOG_2_HEAD, _LOG_2_TAIL = 355 / 512, -2.1219444005469058e-4  # An exponent times the head is exact.


def times(weight: Numeric, x: Array) -> Array:
    """weight · x, with 0 · ±inf = 0."""
    return jnp.where((weight == 0) & jnp.isinf(x), 0, x) * weight


def fenced(x: Array) -> Array:
    """`x`, rounded as it stands. XLA would merge constants, as from (x − a) − b to x − (a + b), or in products."""
    return jnp.where(jnp.isnan(x), jnp.nan, x)


def vanishing(where: Array, x: Array) -> Array:
    """`x`, which is 0 but for rounding `where` that is set, as exactly 0 there and with its derivatives kept."""
    return x - jnp.where(where, jax.lax.stop_gradient(x), 0)


class Logistic(NamedTuple):
    """The logistic function at z and at −z, from one exponential.

    Each side of 0 is an analytic formula of its own, so derivatives of every order are right at z = 0.
    """

    positive: Array
    size: Array  # |z|
    log_norm: Array  # log(1 + e^−|z|)
    exp: Array  # e^−|z|
    larger: Array
    smaller: Array

    def by_side(self, if_positive: Array, if_negative: Array) -> tuple[Array, Array]:
        """The pair as it is where z > 0, and swapped elsewhere."""
        return (jnp.where(self.positive, if_positive, if_negative), jnp.where(self.positive, if_negative, if_positive))

    def signed(self, x: Array) -> Array:
        return jnp.where(self.positive, x, -x)


def logistic(z: Array) -> Logistic:
    size = jnp.where(z > 0, z, -z)
    e = jnp.exp(-size)
    larger = reciprocal(1 + e)
    return Logistic(z > 0, size, log1p_unit(e), e, larger, e * larger)


def exp_remainder(d: Array, small: bool = False) -> Array:
    """(e^d − 1 − d)/d² for |d| ≤ 1 or, if `small`, ½ log 2."""
    terms = (9 if d.dtype == jnp.float32 else 17) - 3 * small
    return horner([1 / math.factorial(k + 2) for k in range(terms)], d)


def log_gap(x: Array, excess: Array, log_ratio: Array) -> Array:
    """excess − x log(1 + excess/x), given a value of that logarithm which is good away from 0."""
    near = jnp.abs(excess) < x / 2
    small = jnp.where(near, excess, 0)
    v = small * reciprocal(jnp.where(near, x + small / 2, 1)) / 2  # The logarithm is 2 artanh v.
    series = horner([2 / (2 * k + 3) for k in range(6 if x.dtype == jnp.float32 else 16)], v * v)
    return jnp.where(near, v * (small - x * v * v * series), excess - times(x, jnp.minimum(log_ratio, 1e4)))


def exp_gap(base: Array, grown: Array, d: Array) -> tuple[Array, Array]:
    """base · (e^d − 1 − d) and base · (e^d − 1), given grown = base · e^d.

    The first is the deviance in KL and in the count and gamma likelihoods.
    """
    d = jnp.minimum(d, 1e4)  # Beyond 1e4, grown is inf: avoid inf − inf.
    near = (jnp.abs(d) < 1) & (base != 0)
    small = jnp.where(near, d, 0)
    curve = small * small * exp_remainder(small)
    rise = jnp.where(near, base * (small + curve), grown - base)
    return jnp.where(near, base * curve, rise - times(base, d)), rise


def exp_in_parts(x: Array) -> tuple[Array, Array]:
    """s and m in e^x = s(1 + m), where s is a power of 2, so that (s − y) + s·m keeps its digits near e^x = y."""
    info = jnp.finfo(x.dtype)
    x = jnp.clip(x, (info.minexp - 1) * math.log(2), info.maxexp * math.log(2))
    k = jnp.floor(x * (1 / math.log(2)) + 0.5)
    r = (x - k * _LOG_2_HEAD) - k * _LOG_2_TAIL
    # The sum's last bits are the exponent of 2^k. One step beyond the normal range, they spell 0 or inf.
    bits = jax.lax.bitcast_convert_type(k + (2.0**info.nmant + info.maxexp - 1), f"int{info.bits}")
    return jax.lax.bitcast_convert_type(bits << info.nmant, x.dtype), r + r * r * exp_remainder(r, small=True)


def log_ratio(log_x: Array, y: Array) -> tuple[Array, Array]:
    """log_x − log y, and log y, for y > 0. The first is free of the rounding of a large log y."""
    info = jnp.finfo(y.dtype)
    integer = np.dtype(f"int{info.bits}")
    bits = jax.lax.bitcast_convert_type(y, integer)
    k = (bits - np.asarray(math.sqrt(0.5), y.dtype).view(integer)) >> info.nmant
    k = jnp.clip(k, info.minexp, -info.minexp)
    log_rest = jnp.log(y * jax.lax.bitcast_convert_type((info.maxexp - 1 - k) << info.nmant, y.dtype))
    k = k.astype(y.dtype)
    return fenced(log_x - k * _LOG_2_HEAD) - (log_rest + k * _LOG_2_TAIL), log_rest + k * math.log(2)


@functools.cache
def _stirling_polynomial() -> list[float]:
    """The Chebyshev interpolant of x times `stirling_error`, in 1/x on [0, 1]. `lgamma` has too few digits for it."""
    scaled = np.vectorize(lambda t: (math.lgamma(1 / t) + (1 / t - 0.5) * math.log(t) + 1 / t - HALF_LOG_2PI) / t)
    series = np.polynomial.Chebyshev.interpolate(scaled, 8, domain=[0, 1])
    return series.convert(kind=np.polynomial.Polynomial).coef.astype(float).tolist()


def stirling_error(x: Array, log_x: Array) -> Array:
    """log Γ(x) − ((x − ½) log x − x + ½ log 2π): what is left of log Γ once its large terms are cancelled."""
    if x.dtype == jnp.float32:
        below = jnp.where(x < 1, x, 0)
        t = reciprocal(jnp.where(x < 1, x + 1, x))
        step_down = jnp.where(x < 1, (below + 0.5) * (log1p_unit(below) - log_x) - 1, 0)
        return t * horner(_stirling_polynomial(), t) + step_down
    below, t = jnp.where(x < 15, x, 1), 1 / jnp.where(x < 15, 15, x)
    series = t * horner([1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360], t * t)
    return jnp.where(x < 15, jax.lax.lgamma(below + 1) - (below + 0.5) * log_x + below - HALF_LOG_2PI, series)


def stirling_error_and_slope(x: Array, log_x: Array) -> tuple[Array, Array]:
    """`stirling_error` and its derivative in log x."""
    return jax.jvp(stirling_error, (x, log_x), (x, jnp.ones_like(x)))


def change_of(x: AnyArray) -> Array:
    """0, with the derivatives of x where that is finite."""
    return jnp.where(jnp.isfinite(x), x - jax.lax.stop_gradient(x), 0)
