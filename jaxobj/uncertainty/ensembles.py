"""Split an ensemble's uncertainty into the noise its members agree on and their disagreement."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import is_concrete, promoted
from jaxobj.inputs.conversion import as_array
from jaxobj.inputs.types import ArrayLike, Numeric
from jaxobj.losses.kernel import common_shape
from jaxobj.numerics.softmax import softmax
from jaxobj.numerics.special import exp_gap, logistic
from jaxobj.numerics.sums import member_mean, total
from jaxobj.uncertainty.entropies import entropy, multilabel_entropy


class Uncertainty(NamedTuple):
    """An ensemble's uncertainty about each prediction: entropies for classes, and variances for regression.

    Attributes:
        total: the sum of the other two, which have its shape.
        aleatoric: the noise that the members agree on.
        epistemic: their disagreement, which is the only part that more data shrinks.

    >>> jo.regression_uncertainty([[1.0, 5.0], [3.0, 5.0]], 0.0).epistemic.tolist()
    [1.0, 0.0]
    """

    total: Array
    aleatoric: Array
    epistemic: Array

    def __repr__(self) -> str:
        if not is_concrete(self):
            return "Uncertainty(<traced>)"
        means = ", ".join(f"{name}={np.mean(x):.4g}" for name, x in self._asdict().items())
        return f"Uncertainty({means}{f', averaged over {np.shape(self.total)}' if np.ndim(self.total) else ''})"


def _members(name: str, x: ArrayLike, *axes: str) -> Numeric:
    x = as_array(name, x)
    if np.ndim(x) < len(axes) or not np.shape(x)[0]:
        raise ValueError(f"{name} has shape {np.shape(x)}, but needs ({', ..., '.join(axes)}). Stack the members.")
    return x


def classification_uncertainty(logits: ArrayLike) -> Uncertainty:
    """The entropy of the mean prediction, the members' mean entropy, and their difference, in nats.

    The difference is found as the mean KL divergence of the members from their mean, so it is never negative.

    Args:
        logits: of shape (members, ..., K).

    Returns: an `Uncertainty` of those three, each of shape (...).

    >>> jo.classification_uncertainty([[9.0, -9.0], [-9.0, 9.0]])
    Uncertainty(total=0.6931, aleatoric=2.894e-07, epistemic=0.6931)
    """
    return _classification(_members("logits", logits, "members", "classes"))


def _disagreement(p: Array, log_p: Array, mean: Array) -> Array:
    """Terms, none negative, that add up over outcomes to each member's KL divergence from the mean."""
    is_zero = mean == 0
    d = jnp.log(jnp.where(is_zero, 1, mean)) - log_p
    return exp_gap(jnp.where(is_zero, 0, p), mean, d)[0]


def _split(entropies: Array, disagreement: Array) -> Uncertainty:
    aleatoric, epistemic = member_mean(entropies), member_mean(total(disagreement, 1))
    return Uncertainty(aleatoric + epistemic, aleatoric, epistemic)


@jax.jit
def _classification(logits: Array) -> Uncertainty:
    (logits,) = promoted(logits)
    p = softmax(logits)
    mean = member_mean(p.probabilities)[None]
    return _split(entropy(logits), _disagreement(p.probabilities, p.log_probabilities, mean))


def multilabel_uncertainty(logits: ArrayLike) -> Uncertainty:
    """`classification_uncertainty` for independent labels, summed over them.

    Args:
        logits: of shape (members, ..., labels).

    Returns: an `Uncertainty` in nats, with fields of shape (...).

    >>> jo.multilabel_uncertainty([[0.0], [0.0]])
    Uncertainty(total=0.6931, aleatoric=0.6931, epistemic=0)
    """
    return _multilabel(_members("logits", logits, "members", "labels"))


@jax.jit
def _multilabel(logits: Array) -> Uncertainty:
    (logits,) = promoted(logits)
    p = logistic(logits)
    # The means take their own sigmoids, since sharing these would have XLA store them.
    means = [member_mean(jax.nn.sigmoid(z))[None] for z in (logits, -logits)]
    sides = zip(p.by_side(p.larger, p.smaller), p.by_side(-p.log_norm, -p.size - p.log_norm), means, strict=True)
    yes, no = (_disagreement(*side) for side in sides)
    return _split(multilabel_entropy(logits), yes + no)


def regression_uncertainty(means: ArrayLike, log_scales: ArrayLike) -> Uncertainty:
    """The predictive variance, the members' mean σ², and the variance of their means.

    Args:
        means: of shape (members, ...).
        log_scales: log σ, of the same shape or a scalar.

    Returns: an `Uncertainty` of those three, each of shape (...).

    >>> jo.regression_uncertainty([1e6 - 2, 1e6 + 2], [0.0, 0.0])
    Uncertainty(total=5, aleatoric=1, epistemic=4)
    """
    means, log_scales = _members("means", means, "members"), as_array("log_scales", log_scales)
    common_shape(["means", "log_scales"], [means, log_scales])
    return _regression(means, log_scales)


@jax.jit
def _regression(means: Array, log_scales: Array) -> Uncertainty:
    means, log_scales = jnp.broadcast_arrays(*promoted(means, log_scales))
    aleatoric = member_mean(jnp.exp(2 * log_scales))
    offsets = means - member_mean(means)[None]  # Exact, but still off centre by the rounding of a large mean.
    epistemic = member_mean(jnp.square(offsets - member_mean(offsets)[None]))
    return Uncertainty(aleatoric + epistemic, aleatoric, epistemic)
