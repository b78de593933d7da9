"""The factor that both focal losses share."""

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.numerics.special import fenced, times


def focused(log_loss: Array, miss: Array, gamma: Array | float) -> tuple[Array, Array, Array]:
    """log_loss · miss^γ, and its derivatives in log_loss and in miss."""
    # An infinite loss is kept out of the product, where it would meet a derivative of 0.
    is_infinite = jnp.isinf(log_loss)
    finite = jnp.where(is_infinite, 0, log_loss)
    if isinstance(gamma, float) and gamma >= 1:
        lower = miss ** (int(gamma) - 1)
        factor, per_miss = lower * miss, gamma * finite * lower
    else:
        # Derivatives of a quotient or a logarithm hold 1/miss², which overflows. Those of this ratio to 1 do not.
        safe = jnp.where(miss == 0, 1, miss)
        fixed = jax.lax.stop_gradient(safe)
        ratio = fenced(safe / fixed)
        factor = jnp.where((miss == 0) & (gamma > 0), 0, jnp.exp(gamma * (jnp.log(fixed) + jnp.log(ratio))))
        per_miss = times(gamma * factor, fenced(finite / fixed) / ratio)
    return jnp.where(is_infinite, log_loss, finite * factor), factor, per_miss
