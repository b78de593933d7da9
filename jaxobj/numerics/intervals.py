"""−log of the probability of an interval under a standard distribution, however far out or narrow it is.

F(upper) − F(lower) cancels in both cases, so none of these forms it.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxobj.numerics.cpu import reciprocal
from jaxobj.numerics.special import HALF_LOG_2PI, fenced, logistic
from jaxobj.numerics.tails import ENDLESS, exponential_below, mills_ratio, one_minus_exp


class Interval(NamedTuple):
    """Ends in units of σ. A point has a width of 0 and a `log_width` of −log σ, which gives its density."""

    lower: Array  # 0 where open
    upper: Array
    width: Array  # `ENDLESS` where an end is open
    log_width: Array
    no_lower: Array
    no_upper: Array
    is_point: Array


class Surprise(NamedTuple):
    """−log of a probability, and its derivatives as both ends move up, and in log σ."""

    value: Array
    per_shift: Array
    per_log_scale: Array


def logistic_beyond(end: Array, is_open: Array) -> tuple[Array, Array]:
    """−log(1 − F(end)) for the logistic F, and its derivative F(end). Both are 0 where the end is open."""
    p = logistic(end)
    value, slope = jnp.where(p.positive, end, 0) + p.log_norm, jnp.where(p.positive, p.larger, p.smaller)
    return jnp.where(is_open, 0, value), jnp.where(is_open, 0, slope)


def logistic_interval(z: Interval) -> Surprise:
    """The probability is a product: (1 − F(lower)) · F(upper) · (1 − e^−width)."""
    of_lower, below = logistic_beyond(z.lower, z.no_lower)
    of_upper, above = logistic_beyond(-z.upper, z.no_upper)
    of_width, per_log_width = exponential_below(z.width, z.log_width)
    # The two tails are in the ratio e^(lower + upper), and nearly cancel if the interval is nearly centred.
    centred = (jnp.abs(z.lower + z.upper) < 1) & ~z.no_lower & ~z.no_upper
    offset = jnp.where(centred, z.lower + z.upper, 0)
    per_shift = jnp.where(centred, below * (1 - above) * one_minus_exp(offset, offset), below - above)
    return Surprise(of_lower + of_upper + of_width, per_shift, per_log_width + z.upper * above - z.lower * below)


def gumbel_min_interval(z: Interval) -> Surprise:
    """With the hazard H = e^z, the probability is e^−H(lower) · (1 − e^−t), where t = H(upper) · (1 − e^−width)."""
    hazard = jnp.where(z.no_lower, 0, jnp.exp(z.lower))
    of_width, per_log_width = exponential_below(z.width, z.log_width)
    log_t = z.upper - of_width
    t = jnp.exp(jnp.where(z.no_upper | (log_t > math.log(ENDLESS)), math.log(ENDLESS), log_t))
    of_t, per_log_t = exponential_below(jnp.where(z.is_point, 0, t), log_t)
    near_mode = (jnp.abs(z.lower) < 1) & ~z.no_lower
    per_shift = jnp.where(near_mode, fenced(1 - per_log_t) - one_minus_exp(-z.lower, hazard), hazard - per_log_t)
    return Surprise(hazard + of_t, per_shift, per_log_t * (z.upper + per_log_width) - z.lower * hazard)


def _around_midpoint(middle: Array, half: Array) -> tuple[Array, Array, Array]:
    """The mean of φ over middle ± half, divided by φ(middle), and its derivatives in middle and in −log σ.

    It is Σ He_n(middle) · half^n/(n + 1)! over even n, for half and middle · half up to ½.
    """
    p, q = middle * half, half * half
    odd, even = p, p * p - q
    mean, per_p, per_log_half = even / 6, odd / 3, even / 3
    for n in range(4, 11 if middle.dtype == jnp.float32 else 23, 2):
        odd = p * even - (n - 2) * q * odd
        even = p * odd - (n - 1) * q * even
        c = 1 / math.factorial(n + 1)
        mean, per_p, per_log_half = mean + c * even, per_p + n * c * odd, per_log_half + n * c * even
    return 1 + mean, half * per_p, p * per_p + per_log_half


def gaussian_interval(z: Interval) -> Surprise:
    """Mirrored so that its middle is at least 0, an interval is narrow, or lies in the upper tail, or spans 0."""
    is_open = z.no_lower | z.no_upper
    mirrored = z.no_lower | (~is_open & (z.lower + z.upper < 0))
    near, far = jnp.where(mirrored, -z.upper, z.lower), jnp.where(mirrored, -z.lower, z.upper)
    middle = jnp.where(is_open, 1, (near + far) / 2)
    fall = middle * z.width  # log φ(near) − log φ(far)
    narrow = (fall < 1) & (z.width < 1)
    spans = ~narrow & (near < 0)

    anchor = jnp.where(narrow, middle, near)
    mean, per_middle, per_log_size = _around_midpoint(jnp.where(narrow, middle, 0), jnp.where(narrow, z.width / 2, 0))
    decay, inner = jnp.exp(-fall), jnp.where(spans, near, 0)
    # Each tail, in units of φ(near).
    near_tail, far_tail = mills_ratio(jnp.where(near < 0, -near, near)), decay * mills_ratio(far)
    density = jnp.exp(-inner * inner / 2) * math.exp(-HALF_LOG_2PI)
    outside = density * (near_tail + far_tail)
    mass = fenced(jnp.where(narrow, mean, jnp.where(spans, 1 - outside, near_tail - far_tail)))
    rounded_off = outside - fenced(1 - mass)
    unit = jnp.where(spans, rounded_off, anchor * anchor / 2 + HALF_LOG_2PI - jnp.where(narrow, z.log_width, 0))

    share = jnp.where(spans, density, 1) * reciprocal(mass)
    per_shift = jnp.where(narrow, middle - per_middle * share, one_minus_exp(fall, decay) * share)
    per_log_scale = jnp.where(narrow, 1 - middle * middle + per_log_size * share, (far * decay - near) * share)
    found = fenced(unit) - jnp.log(mass), jnp.where(mirrored, -per_shift, per_shift), per_log_scale
    return Surprise(*(jnp.where(z.no_lower & z.no_upper, 0, x) for x in found))
