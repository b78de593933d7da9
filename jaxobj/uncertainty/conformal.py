"""Split conformal prediction: a bound on a new row's score, from the scores of held-out rows."""

from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import broadcast_together, is_concrete, leading, promoted, widened
from jaxobj.inputs.conversion import as_array, require_same_order
from jaxobj.inputs.domains import POSITIVE_FRACTION, nan_unless
from jaxobj.inputs.types import AnyArray, ArrayLike, Numeric
from jaxobj.reduction.weighting import entry_weights, is_live, lined_up

_LARGEST_DENOMINATOR = 10**8  # Three times this fits an int32.
_TRACED_DENOMINATOR = 10**6  # A float32 tells these steps apart.


def conformal_threshold(scores: ArrayLike, *, level: ArrayLike = 0.95, mask: ArrayLike | None = None) -> Array:
    """The ⌈(n + 1) × level⌉-th smallest of n live held-out scores: inf if there are too few, and NaN if one is.

    A new score that is exchangeable with them is at most this with probability at least `level`.

    Args:
        scores: any loss on rows that the fit has not seen, of any shape but a scalar's. Each entry is one score.
        level: a scalar in (0, 1]. The rank is found in integers, from the nearest fraction with a denominator up
            to 10⁸, so 0.9 is 9/10 exactly. A traced level is rounded up to six decimals.
        mask: as in `reduce_loss`.

    Returns: a scalar.

    >>> float(jo.conformal_threshold(np.arange(1.0, 20.0), level=0.9))
    18.0
    """
    require_same_order(scores, mask)
    scores, level, weights = as_array("scores", scores), as_array("level", level), entry_weights(mask, None)
    if not np.ndim(scores):
        raise ValueError('scores is a scalar, but needs one value for each held-out row. Use reduction="none".')
    if np.ndim(level):
        raise ValueError(f"level has shape {np.shape(level)}, but must be a scalar. For several, use jax.vmap.")
    POSITIVE_FRACTION.require("level", level, advice=" For 95%, pass 0.95.")
    weights = np.array(True) if weights is None else leading(lined_up(weights, np.shape(scores)), np.ndim(scores))
    return _threshold(scores, weights, *_as_fraction(level), POSITIVE_FRACTION.contains(level))


def _as_fraction(level: Numeric) -> tuple[Array | int, int]:
    if is_concrete(level):
        shortest = str(widened(np.asarray(level) + 0)[()])  # so that a float32 0.9 is 0.9 too
        return Fraction(shortest).limit_denominator(_LARGEST_DENOMINATOR).as_integer_ratio()
    (level,) = promoted(level)
    steps = jnp.ceil(_TRACED_DENOMINATOR * (level - jnp.finfo(level.dtype).eps))
    return jnp.clip(steps, 0, _TRACED_DENOMINATOR).astype(jnp.int32), _TRACED_DENOMINATOR


def _ceiling(count: Array, numerator: Array, denominator: Array, bits: int) -> Array:
    """⌈count × numerator/denominator⌉ by long multiplication, since the product would overflow."""
    quotient = remainder = jnp.zeros_like(count)
    for bit in reversed(range(bits)):
        carry, remainder = jnp.divmod(2 * remainder + ((count >> bit) & 1) * numerator, denominator)
        quotient = 2 * quotient + carry
    return quotient + jnp.sign(remainder)


def _smallest(x: Array, rank: Array) -> Array:
    """The rank-th smallest, by bisection on the bits. Counting is faster than a sort, and moves no shard."""
    integers = jnp.iinfo(f"int{8 * x.dtype.itemsize}")
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(x), integers.dtype)
    keys = jnp.where(bits < 0, bits ^ integers.max, bits)  # in the order of the floats

    def halved(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        middle = (low & high) + ((low ^ high) >> 1)
        enough = (keys <= middle).sum(dtype=rank.dtype) >= rank
        return jnp.where(enough, low, middle), jnp.where(enough, middle, high)

    start = jnp.zeros_like(rank + (keys == 0).sum(dtype=rank.dtype), integers.dtype)  # typed as the loop leaves it
    _, key = jax.lax.fori_loop(0, integers.bits + 1, halved, (start + integers.min, start + integers.max))
    return jnp.where(keys <= key, x, -jnp.inf).max(initial=-jnp.inf)


@jax.jit
def _threshold(scores: Array, weights: AnyArray, numerator: Array, denominator: Array, is_level: Array) -> Array:
    scores, weights = broadcast_together(*promoted(scores), weights)
    live = is_live(weights)
    scores, count = jnp.where(live, scores, jnp.inf), live.sum(dtype=int)
    rank = _ceiling(count + 1, numerator.astype(int), denominator.astype(int), (scores.size + 1).bit_length())
    found = jnp.where(rank > count, jnp.inf, _smallest(scores, jnp.maximum(rank, 1)))
    return nan_unless(is_level & ~jnp.isnan(scores).any() & ~jnp.isnan(weights).any(), found)
