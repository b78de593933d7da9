"""Turn a formula that returns its value and its slopes into a differentiable, compiled function."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxobj.inputs.arrays import broadcast_together, working_dtype
from jaxobj.inputs.conversion import as_array, require_same_order
from jaxobj.inputs.domains import PADDING_ADVICE, Domain, nan_unless
from jaxobj.inputs.types import ArrayLike, Numeric

Formula = Callable[..., tuple]
"""Returns the value, then its derivative in the first argument, the second, and so on, as far as it likes."""


class Quotient(NamedTuple):
    """A row's slope as numerator / denominator, with one denominator for the row.

    In reverse mode the division then joins the row's other factors, and the pass over classes is one product.
    """

    numerator: Array
    denominator: Array


def _along(slope: Array | Quotient, tangent: Array, ndim: int) -> Array:
    if isinstance(slope, Quotient):
        return _along(slope.numerator, tangent, ndim) / slope.denominator[..., 0]
    return (slope * tangent).sum(tuple(range(ndim, slope.ndim)))


def with_slopes(formula: Formula) -> Callable[..., Array]:
    """The formula's value, differentiated by the formula's own slopes.

    Arguments past the last slope, such as targets and options, are left to autodiff, as are the slopes
    themselves in higher derivatives. A slope with one axis more than the value belongs to a row.

    JAX may drop the rule, as it does inside a `scan`, so the value must have the same derivatives as written.
    """

    @jax.custom_jvp
    def value(*args: Any) -> Array:
        return formula(*args)[0]

    def by_autodiff(args: tuple, i: int, tangent: Array) -> Array:
        return jax.jvp(lambda x: formula(*args[:i], x, *args[i + 1 :])[0], (args[i],), (tangent,))[1]

    def rule(args: tuple, tangents: tuple) -> tuple[Array, Array]:
        result, slopes = value(*args), formula(*args)[1:]
        moving = [i for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]
        changes = [
            _along(slopes[i], tangents[i], result.ndim) if i < len(slopes) else by_autodiff(args, i, tangents[i])
            for i in moving
        ]
        return result, functools.reduce(jnp.add, changes)

    value.defjvp(rule, symbolic_zeros=True)
    return value


class Kernel:
    """A formula behind everything that losses have in common: conversion, checks, precision and `jit`.

    The formula's positional parameters are data, and its keyword-only ones are options. Subclasses say how
    the shapes of the data relate.
    """

    def __init__(self, formula: Formula, domains: dict[str, Domain]) -> None:
        self.formula, self.domains = formula, domains
        self.names = inspect.getfullargspec(formula).args
        compute = functools.wraps(formula)(lambda *args: self._compute(*args))
        del compute.__wrapped__
        self._compiled = jax.jit(compute, static_argnums=2)

    def value_shape(self, data: list[Numeric]) -> tuple[int, ...]:
        """The shape of the result. Raises if the data do not belong together."""
        raise NotImplementedError

    def prepare(self, data: list[Numeric], dtype: Any) -> tuple[list[Array], Array]:
        """The data as the formula takes them, and which results are valid."""
        raise NotImplementedError

    def __call__(self, *data: ArrayLike, **options: ArrayLike) -> Array:
        require_same_order(*data, *options.values())
        arrays = [as_array(name, x) for name, x in zip(self.names, data, strict=True)]
        shape = self.value_shape(arrays)
        for name, x in zip(self.names, arrays, strict=True):
            if name in self.domains:
                self.domains[name].require(name, x, nan_passes=True, advice=PADDING_ADVICE)
        given = {name: as_array(name, x) for name, x in options.items()}
        for name, x in given.items():
            self.domains[name].require(name, x)
            _require_fit(name, getattr(x, "shape", ()), shape)
        # Small whole numbers are compiled in, so that a formula can skip a term of weight 0 or unroll a power.
        fixed = {name: float(x) for name, x in given.items() if type(x) in (int, float) and x in range(5)}
        varying = {name: x for name, x in given.items() if name not in fixed}
        return self._compiled(arrays, varying, tuple(fixed.items()))

    def _compute(self, arrays: list[Numeric], varying: dict[str, Numeric], fixed: tuple) -> Array:
        dtype = working_dtype(*arrays)
        data, valid = self.prepare(arrays, dtype)
        options = {name: jnp.array(x, dtype, ndmin=valid.ndim) for name, x in varying.items()}
        for name, x in (*zip(self.names, data, strict=True), *options.items()):
            if name in self.domains:
                valid &= self.domains[name].contains(x)
        formula, count, names = self.formula, len(data), tuple(options)

        def positional(*args: Array) -> tuple[Array, ...]:
            return formula(*args[:count], **dict(zip(names, args[count:], strict=True)), **dict(fixed))

        return nan_unless(valid, with_slopes(positional)(*data, *options.values()))


def _require_fit(name: str, shape: tuple[int, ...], value_shape: tuple[int, ...]) -> None:
    pairs = zip(shape[::-1], value_shape[::-1], strict=False)
    if len(shape) > len(value_shape) or any(n not in (1, m) for n, m in pairs):
        raise ValueError(
            f"{name} has shape {shape}, which does not broadcast to the loss's shape {value_shape}. "
            "Pass a scalar, or an array that matches the loss's last axes."
        )


def common_shape(names: list[str], data: list[Numeric]) -> tuple[int, ...]:
    """The one shape that all the data have, scalars aside."""
    shapes = {name: np.shape(x) for name, x in zip(names, data, strict=True) if np.ndim(x)}
    if len(set(shapes.values())) > 1:
        listed = " and ".join(f"{name} has shape {shape}" for name, shape in shapes.items())
        raise ValueError(
            f"{listed}, but they must be equal, or scalar. Drop a spare axis with squeeze(-1), or use "
            "jnp.broadcast_to if one is meant to be repeated."
        )
    return next(iter(shapes.values()), ())


class _Elementwise(Kernel):
    def value_shape(self, data: list[Numeric]) -> tuple[int, ...]:
        return common_shape(self.names, data)

    def prepare(self, data: list[Numeric], dtype: Any) -> tuple[list[Array], Array]:
        arrays = broadcast_together(*(jnp.asarray(x, dtype) for x in data))
        return arrays, jnp.ones_like(arrays[0], bool)


def elementwise(**domains: Domain) -> Callable[[Formula], Kernel]:
    """Decorate the formula of a loss with one value per entry, giving the domains of targets and options."""
    return lambda formula: _Elementwise(formula, domains)


def parts(prediction: object, *names: str) -> tuple[ArrayLike, ...]:
    """The parts of a prediction that must be a tuple. An array is never unpacked along its rows."""
    if not isinstance(prediction, tuple) or len(prediction) != len(names):
        size = f" of {len(prediction)}" if isinstance(prediction, tuple) else ""
        raise TypeError(
            f"The prediction must be a tuple ({', '.join(names)}), but is a {type(prediction).__name__}{size}. "
            "Have the model return a tuple, as in (out[..., 0], out[..., 1])."
        )
    return prediction
