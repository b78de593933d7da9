"""A softmax over the last axis that keeps the digits of a confident prediction."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.numerics.cpu import unfused
from jaxobj.numerics.sums import row_sum_and_count


def peak_of(logits: Array) -> Array:
    return unfused(jax.lax.stop_gradient(logits).max(-1, keepdims=True))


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

    def others(self, exp: Array) -> Array:
        """total − exp, which is exact at the peak."""
        return self.rest + (1 - exp)


@jax.custom_jvp
def _sum_less_one(exp: Array) -> Array:
    """Σ exp − 1, where the largest is 1. The ones are counted apart, so nothing small is lost."""
    below, ones = row_sum_and_count(jnp.where(exp == 1, exp - 1, exp), exp == 1)
    return below + (ones - 1)


_sum_less_one.defjvps(lambda tangent, *_: tangent.sum(-1, keepdims=True))


def softmax(logits: Array) -> Softmax:
    peak = peak_of(logits)
    shifted = shift(logits, peak)
    exp = jnp.exp(shifted)
    rest = _sum_less_one(exp)
    return Softmax(peak, shifted, exp, rest, 1 + rest, jnp.log1p(rest))
