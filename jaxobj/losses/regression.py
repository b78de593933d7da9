"""Errors of a real-valued prediction. Throughout, r = prediction − target."""

import jax.numpy as jnp
from jax import Array

from jaxobj.inputs.domains import FRACTION, Domain
from jaxobj.inputs.types import ArrayLike
from jaxobj.losses.kernel import elementwise
from jaxobj.numerics.cpu import log1p_near


def squared_error(prediction: ArrayLike, target: ArrayLike) -> Array:
    """r², whose minimiser is the mean.

    Args:
        prediction, target: of one shape, with r = prediction − target.

    Returns: a loss for each entry, in that shape.

    >>> jo.squared_error([3.0, 1.0], [1.0, 1.0]).tolist()
    [4.0, 0.0]
    """
    return _squared_error(prediction, target)


@elementwise()
def _squared_error(prediction: Array, target: Array) -> tuple[Array, ...]:
    r = prediction - target
    return r * r, 2 * r, -2 * r


def absolute_error(prediction: ArrayLike, target: ArrayLike) -> Array:
    """|r|, whose minimiser is the median. Its gradient at r = 0 is 0.

    Args:
        prediction, target: of one shape, with r = prediction − target.

    Returns: a loss for each entry, in that shape.

    >>> float(jo.absolute_error(jnp.uint8(10), jnp.uint8(200)))
    190.0
    """
    return _absolute_error(prediction, target)


@elementwise()
def _absolute_error(prediction: Array, target: Array) -> tuple[Array, ...]:
    r = prediction - target
    return jnp.where(r == 0, 0, jnp.abs(r)), jnp.sign(r), -jnp.sign(r)


def huber(prediction: ArrayLike, target: ArrayLike, *, delta: ArrayLike = 1.0) -> Array:
    """r²/2 where |r| ≤ δ, and δ(|r| − δ/2) beyond: least squares with a bounded pull from outliers.

    Args:
        prediction, target: of one shape, with r = prediction − target.
        delta: δ, at least 0. It may be inf.

    Returns: a loss for each entry, in that shape.

    >>> float(jo.huber(3.0, 0.0))
    2.5
    """
    return _huber(prediction, target, delta=delta)


@elementwise(delta=Domain(lambda x: x >= 0, "at least 0"))
def _huber(prediction: Array, target: Array, *, delta: Array) -> tuple[Array, ...]:
    r = prediction - target
    slope, size = jnp.where(r > delta, delta, jnp.where(r < -delta, -delta, r)), jnp.abs(r)
    pull = jnp.where(size > delta, delta, size)
    value = pull * (size - jnp.minimum(pull, jnp.finfo(r.dtype).max) / 2)
    return jnp.where((pull == 0) & jnp.isinf(r), 0, value), slope, -slope


def log_cosh(prediction: ArrayLike, target: ArrayLike) -> Array:
    """log cosh r: r²/2 near 0 and |r| − log 2 far from it, smooth throughout.

    Args:
        prediction, target: of one shape, with r = prediction − target.

    Returns: a loss for each entry, in that shape.

    >>> f"{jo.log_cosh(1e-4, 0.0):.2e}"
    '5.00e-09'
    """
    return _log_cosh(prediction, target)


@elementwise()
def _log_cosh(prediction: Array, target: Array) -> tuple[Array, ...]:
    r = prediction - target
    t = jnp.tanh(jnp.abs(r))  # Not shared with the slope: storing it would cost more than computing it twice.
    near = t * t < 0.5  # cosh² r = 1/(1 − t²) keeps small values, and cosh r = e^|r|/(1 + t) large ones.
    log = log1p_near(jnp.where(near, -t * t, t))
    return jnp.where(near, -log / 2, jnp.abs(r) - log), jnp.tanh(r), -jnp.tanh(r)


def pinball(prediction: ArrayLike, target: ArrayLike, *, quantile: ArrayLike = 0.5) -> Array:
    """max(−q·r, (1 − q)·r), whose minimiser is the q-th quantile. Its gradient at r = 0 is 0.

    Args:
        prediction, target: of one shape, with r = prediction − target.
        quantile: q, in [0, 1]. An array of them applies along the last axis.

    Returns: a loss for each entry, in that shape.

    >>> float(jo.pinball(0.0, 4.0, quantile=0.75))
    3.0
    """
    return _pinball(prediction, target, quantile=quantile)


@elementwise(quantile=FRACTION)
def _pinball(prediction: Array, target: Array, *, quantile: Array) -> tuple[Array, ...]:
    r = prediction - target
    slope = jnp.sign(r) * jnp.where(r > 0, 1 - quantile, quantile)
    return jnp.where((slope == 0) & jnp.isinf(r), 0, slope * r), slope, -slope
