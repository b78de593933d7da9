"""A mask and weights as one array, lined up with the leading axes of a loss."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import Data, as_array, leading, promoted, working_dtype
from jaxobj.inputs.domains import NON_NEGATIVE, Domain, nan_unless

_ZERO_OR_ONE = Domain(lambda x: (x == 0) | (x == 1), "boolean, or 0 and 1")


def entry_weights(mask: Data | None, weight: Data | None) -> Array | None:
    """None if there is neither, a boolean mask as it is, and otherwise floats: 0 where masked, NaN if invalid.

    Concrete inputs give a concrete result under `jit` too, so that the targets can still be checked.
    """
    if mask is None and weight is None:
        return None
    mask = True if mask is None else as_array("mask", mask)
    weight = None if weight is None else as_array("weight", weight)
    with jax.ensure_compile_time_eval():
        if weight is None and jnp.result_type(mask) == bool:
            return jnp.asarray(mask)
        _ZERO_OR_ONE.require("mask", mask, advice=" Pass other numbers as weight=.")
        weights = _masked(mask, weight)
        NON_NEGATIVE.require("weight", weights)
        return _nan_if_invalid(mask, weights)


@jax.jit
def _masked(mask: Array, weight: Array | None) -> Array:
    weight = jnp.ones(()) if weight is None else weight
    if any(n != m and 1 not in (n, m) for n, m in zip(mask.shape, weight.shape, strict=False)):
        raise ValueError(
            f"mask has shape {mask.shape} and weight has shape {weight.shape}. Both must line up with the "
            "loss's leading axes."
        )
    ndim = max(mask.ndim, weight.ndim)
    dtype = working_dtype(weight, np.float32(0))
    return jnp.where(leading(mask.astype(bool), ndim), leading(weight.astype(dtype), ndim), 0)


@jax.jit
def _nan_if_invalid(mask: Array, weights: Array) -> Array:
    valid = leading(_ZERO_OR_ONE.contains(mask.astype(jnp.float32)), weights.ndim)
    weights = jnp.where(
        weights == 0, 0, weights
    )  # An entry of weight 0 has no derivative, in its weight either.
    return nan_unless(valid & NON_NEGATIVE.contains(weights), weights)


def is_live(weights: Array) -> Array:
    return weights if weights.dtype == bool else weights != 0


def lines_up(weights: Array, shape: tuple[int, ...]) -> bool:
    return weights.ndim <= len(shape) and all(n in (1, m) for n, m in zip(weights.shape, shape, strict=False))


def lined_up(weights: Array, shape: tuple[int, ...]) -> Array:
    """The weights with their axes of length 1 stretched to the leading axes of `shape`."""
    if not lines_up(weights, shape):
        raise ValueError(
            f"mask or weight has shape {weights.shape}, which does not line up with the leading axes of {shape}. "
            "Give one for each row or each entry of the loss. For class weights, pass class_weights[labels]."
        )
    return (
        weights
        if weights.shape == shape[: weights.ndim]
        else jnp.broadcast_to(weights, shape[: weights.ndim])
    )


def weight_total(weights: Array | None, shape: tuple[int, ...], like: Array) -> Array:
    """Σ w over the entries of a loss of this shape, in the precision of `like`."""
    if weights is None:
        return jnp.asarray(float(math.prod(shape)), like.dtype)
    _, weights = promoted(like, lined_up(weights, shape))
    return weights.sum() * float(math.prod(shape[weights.ndim :]))
