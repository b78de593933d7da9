"""The factor that both focal losses share."""

import jax.numpy as jnp
from jax import Array

from jaxobj.numerics.special import times


def focused(log_loss: Array, miss: Array, gamma: Array | float) -> tuple[Array, Array, Array]:
    """log_loss · miss^γ, and its derivatives in log_loss and in miss."""
    if isinstance(gamma, float) and gamma >= 1:
        lower = miss ** (int(gamma) - 1)
        return log_loss * lower * miss, lower * miss, gamma * log_loss * lower
    safe = jnp.where(miss == 0, 1, miss)
    factor = jnp.where((miss == 0) & (gamma > 0), 0, jnp.exp(gamma * jnp.log(safe)))
    return log_loss * factor, factor, times(gamma * factor, log_loss / safe)
