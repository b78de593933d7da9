"""The values an input may take. Outside them: an error if it is concrete, NaN if it is traced."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxobj.inputs.arrays import broadcast_together, is_concrete, widened
from jaxobj.inputs.types import Numeric


class Domain(NamedTuple):
    """A test that works on numbers and on NumPy and JAX arrays alike, and the words that finish "x must be ..."."""

    contains: Callable[[Any], Any]
    description: str

    def require(self, name: str, x: Numeric, *, nan_passes: bool = False, advice: str = "") -> None:
        """Raise if `x` is concrete and has an entry outside the domain."""
        if (type(x) in (int, float) and self.contains(x)) or not is_concrete(x):
            return
        x = widened(np.asarray(x))
        inside = self.contains(x)
        if inside.all():
            return
        outside = ~inside & ~np.isnan(x) if nan_passes else ~inside
        if outside.any():
            index = tuple(int(i) for i in np.unravel_index(outside.argmax(), x.shape))
            place = f" at index {index}" if index else ""
            raise ValueError(f"{name} must be {self.description}, but holds {x[index]}{place}.{advice}")


FRACTION = Domain(lambda x: (x >= 0) & (x <= 1), "between 0 and 1")
POSITIVE_FRACTION = Domain(lambda x: (x > 0) & (x <= 1), "above 0 and at most 1")
NON_NEGATIVE = Domain(lambda x: (x >= 0) & (x < np.inf), "finite and at least 0")
POSITIVE = Domain(lambda x: (x > 0) & (x < np.inf), "finite and above 0")

PADDING_ADVICE = " Correct it or, if it marks padding, leave it out with mask= in jo.reduce_loss or jo.Batch."


def require_count(name: str, value: object) -> int:
    """`value` as a Python integer of at least 1."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, and not traced, but is {value!r}.")
    return int(value)


def nan_unless(valid: jax.Array, x: jax.Array) -> jax.Array:
    """`x` where valid. Elsewhere NaN in the value and in every derivative, which `where` would zero."""
    valid, x = broadcast_together(valid, x)
    # Ending in a select keeps XLA from storing both factors for a sum that follows.
    return jnp.where(valid, x, x * jnp.where(valid, jnp.ones_like(x), jnp.nan))
