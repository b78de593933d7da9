"""Split an ensemble's uncertainty into the noise its members agree on and their disagreement."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import Data, as_array, is_concrete, promoted
from jaxobj.losses.kernel import common_shape
from jaxobj.losses.multiclass import kl_divergence_from_logits
from jaxobj.numerics.softmax import softmax
from jaxobj.uncertainty.entropies import entropy


class Uncertainty(NamedTuple):
    """`total` = `aleatoric` + `epistemic`. More data shrinks only the last."""

    total: Array
    aleatoric: Array
    epistemic: Array

    def __repr__(self) -> str:
        if not is_concrete(self):
            return "Uncertainty(<traced>)"
        means = ", ".join(f"{name}={np.mean(x):.4g}" for name, x in self._asdict().items())
        return (
            f"Uncertainty({means}{f', averaged over {np.shape(self.total)}' if np.ndim(self.total) else ''})"
        )


def _members(name: str, x: Data, *axes: str) -> Data:
    x = as_array(name, x)
    if np.ndim(x) < len(axes) or not len(x):
        raise ValueError(
            f"{name} has shape {np.shape(x)}, but needs ({', ..., '.join(axes)}). Stack the members."
        )
    return x


def classification_uncertainty(logits: Data) -> Uncertainty:
    """The entropy of the mean prediction, the members' mean entropy, and their difference, in nats.

    `logits` is (members, ..., classes). The difference is found as the mean KL divergence of the members from
    their mean, so it is never negative.

    >>> classification_uncertainty([[9.0, -9.0], [-9.0, 9.0]])
    Uncertainty(total=0.6931, aleatoric=2.894e-07, epistemic=0.6931)
    """
    return _classification(_members("logits", logits, "members", "classes"))


@jax.jit
def _classification(logits: Array) -> Uncertainty:
    (logits,) = promoted(logits)
    aleatoric = entropy(logits).mean(0)
    log_p = softmax(logits).log_probabilities
    excluded = (log_p == -jnp.inf).all(0, keepdims=True)
    log_mean = jax.nn.logsumexp(jnp.where(excluded, 0, log_p), 0, keepdims=True) - math.log(len(logits))
    log_mean = jnp.broadcast_to(jnp.where(excluded, -jnp.inf, log_mean), logits.shape)
    epistemic = kl_divergence_from_logits(log_mean, log_p).mean(0)
    return Uncertainty(aleatoric + epistemic, aleatoric, epistemic)


def multilabel_uncertainty(logits: Data) -> Uncertainty:
    """`classification_uncertainty` for independent labels, summed over them. `logits` is (members, ..., labels).

    >>> multilabel_uncertainty([[0.0], [0.0]])
    Uncertainty(total=0.6931, aleatoric=0.6931, epistemic=0)
    """
    return _multilabel(_members("logits", logits, "members", "labels"))


@jax.jit
def _multilabel(logits: Array) -> Uncertainty:
    both = jnp.stack([logits, jnp.zeros_like(logits)], -1)
    return jax.tree.map(lambda x: x.sum(-1), _classification(both))


def regression_uncertainty(means: Data, log_scales: Data) -> Uncertainty:
    """The predictive variance, the members' mean σ², and the variance of their means. Members are on axis 0.

    >>> regression_uncertainty([1e6 - 2, 1e6 + 2], [0.0, 0.0])
    Uncertainty(total=5, aleatoric=1, epistemic=4)
    """
    means, log_scales = _members("means", means, "members"), as_array("log_scales", log_scales)
    common_shape(["means", "log_scales"], [means, log_scales])
    return _regression(means, log_scales)


@jax.jit
def _regression(means: Array, log_scales: Array) -> Uncertainty:
    means, log_scales = jnp.broadcast_arrays(*promoted(means, log_scales))
    aleatoric = jnp.exp(2 * log_scales).mean(0)
    offsets = means - means[:1]  # Exact, where the mean of large numbers is not.
    epistemic = jnp.square(offsets - offsets.mean(0, keepdims=True)).mean(0)
    return Uncertainty(aleatoric + epistemic, aleatoric, epistemic)
