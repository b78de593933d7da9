"""A softmax over the last axis that keeps the digits of a confident prediction."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.numerics.sums import sums


def peak_of(logits: Array) -> Array:
    return jax.lax.stop_gradient(logits).max(-1, keepdims=True)


def shift(logits: Array, peak: Array) -> Array:
    """logits − peak, where a logit of +inf is the peak."""
    return jnp.where(logits == jnp.inf, 0, logits - peak)


class Softmax(NamedTuple):
    """p = exp / total, and log p = shifted − log_total. Values per row keep a last axis of length 1."""

    peak: Array
    shifted: Array
    exp: Array
    rest: Array  # total − 1, not found by subtraction
    total: Array
    log_total: Array

    @property
    def probabilities(self) -> Array:
        return self.exp * (1 / self.total)

    @property
    def log_probabilities(self) -> Array:
        return self.shifted - self.log_total


def softmax(logits: Array) -> Softmax:
    peak = peak_of(logits)
    shifted = shift(logits, peak)
    exp = jnp.exp(shifted)
    below, at_peak = row_sums(jnp.where(exp == 1, 0, exp), jnp.where(exp == 1, exp, 0))
    rest = below + (at_peak - 1)
    return Softmax(peak, shifted, exp, rest, below + at_peak, jnp.log1p(rest))


def row_sums(*terms: Array) -> list[Array]:
    """Each term summed over the last axis, which is kept, in one pass."""
    return [x[..., None] for x in sums(*terms)]
