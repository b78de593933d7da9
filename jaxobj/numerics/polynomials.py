"""Polynomials, with their coefficients from the lowest power up."""

from collections.abc import Sequence

from jax import Array


def horner(coefficients: Sequence[float], x: Array) -> Array:
    result = coefficients[-1] * x
    for c in coefficients[-2:0:-1]:
        result = (result + c) * x
    return result + coefficients[0]
