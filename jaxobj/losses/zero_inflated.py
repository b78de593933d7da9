"""A count likelihood mixed with a second source of zeros."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import is_concrete, is_floating
from jaxobj.inputs.conversion import as_array, require_same_order
from jaxobj.inputs.domains import NON_NEGATIVE
from jaxobj.inputs.names import function_name
from jaxobj.inputs.types import ArrayLike, Loss, Numeric, PyTree
from jaxobj.losses.kernel import elementwise, parts
from jaxobj.losses.log_link import negative_binomial_nll, poisson_nll
from jaxobj.numerics.cpu import log1p_near
from jaxobj.numerics.special import logistic
from jaxobj.numerics.tails import one_minus_exp
from jaxobj.sharding import kept


def zero_inflated(loss: Loss) -> "ZeroInflated":
    """The loss −log(π·[y = 0] + (1 − π)·p(y)), for counts y with a second source of zeros.

    Args:
        loss: −log p(y). It is `poisson_nll`, `negative_binomial_nll` or your own, which must include its constants.

    Returns: a loss whose prediction is `(logit of π, the prediction of loss)`, with the shapes and options of `loss`.

    >>> round(float(jo.zero_inflated(jo.poisson_nll)((0.0, 0.0), 0)), 4)
    0.3799
    """
    if not callable(loss):
        raise TypeError(
            f"zero_inflated takes a loss and returns one, but was given a {type(loss).__name__}. Call it as "
            "zero_inflated(jo.poisson_nll)((logit, log_rate), counts)."
        )
    plain = getattr(loss, "func", loss)
    is_ours = str(getattr(plain, "__module__", "")).startswith("jaxobj.losses")
    if is_ours and plain not in (poisson_nll, negative_binomial_nll):
        raise ValueError(
            f"{function_name(loss)} is not a plain likelihood of counts, so it cannot be zero-inflated. Use "
            "poisson_nll or negative_binomial_nll. For amounts with exact zeros, use tweedie_deviance as it is."
        )
    return ZeroInflated(loss)


@dataclasses.dataclass(frozen=True, repr=False)
class ZeroInflated:
    """What `zero_inflated` returns. Unlike a closure, it pickles, and equals another made from the same loss."""

    loss: Loss

    def __call__(self, prediction: tuple[ArrayLike, PyTree], counts: ArrayLike, /, **options: ArrayLike) -> Array:
        logit, inner = parts(prediction, "logit of an extra zero", f"prediction of {function_name(self.loss)}")
        require_same_order(prediction, counts)
        counts = as_array("counts", counts)
        loss = functools.partial(self.loss, **options)
        held = inner if is_concrete(inner) else _held_at_impossible_zeros(loss, inner, counts)
        return _zero_inflated(logit, loss(held, counts), counts)

    def __repr__(self) -> str:
        return f"zero_inflated({function_name(self.loss)})"

    __name__ = property(__repr__)


def _held_at_impossible_zeros(loss: Loss, prediction: PyTree, counts: Numeric) -> PyTree:
    """A zero at a rate that overflows has a finite loss. The rate's derivative is then 0, and not 0 · inf."""
    fixed = jax.tree.map(lambda x: x if is_concrete(x) else jax.lax.stop_gradient(x), prediction)
    nll = loss(fixed, counts)  # XLA shares this with the call that counts.
    moves = (nll != jnp.inf) | (jnp.asarray(counts) != 0) if np.shape(nll) == np.shape(counts) else jnp.array(True)

    def held(x: object, still: Array) -> object:
        return kept(moves, x, still) if is_floating(x) and x.shape == moves.shape else x

    return jax.tree.map(held, prediction, fixed)


@elementwise(counts=NON_NEGATIVE)
def _zero_inflated(logit: Array, count_nll: Array, counts: Array) -> tuple[Array, ...]:
    is_zero = counts == 0
    nll = jnp.where(is_zero, count_nll, 0)
    impossible = nll == jnp.inf
    odds = jnp.where(impossible, jnp.where(logit == -jnp.inf, -jnp.inf, jnp.inf), logit + jnp.where(impossible, 0, nll))
    prior, posterior = logistic(logit), logistic(odds)  # of an extra zero, before and after seeing a zero
    extra, counted = prior.by_side(prior.larger, prior.smaller)
    was_extra, was_counted = posterior.by_side(posterior.larger, posterior.smaller)
    above_zero = counted * one_minus_exp(nll, jnp.exp(-nll))
    of_counted = jnp.where(prior.positive, logit, 0) + prior.log_norm
    # A likely zero is 1 less a small probability. An unlikely one is its likelier source, over that source's share.
    likely = above_zero < 0.5
    unlikely = of_counted + jnp.where(posterior.positive, -logit, nll) - posterior.log_norm
    of_zero = jnp.where(likely, -log1p_near(-jnp.where(likely, above_zero, 0)), unlikely)
    return (
        jnp.where(is_zero, of_zero, of_counted + count_nll),
        jnp.where(is_zero, -was_extra * above_zero, extra),
        jnp.where(is_zero, jnp.where(impossible, 0, was_counted), 1),
    )
