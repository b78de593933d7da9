"""A generalised linear model, where a row's Hessian has rank one, so the whole takes one symmetric product."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxobj.inference.held import Held
from jaxobj.inputs.arrays import is_floating
from jaxobj.numerics.products import gram
from jaxobj.numerics.vectors import joined
from jaxobj.tracing.programs import trace


def _is_constant(fn: Callable[[list[Array]], Any], floats: list[Array]) -> bool:
    """Whether JAX knows from the operations alone that the derivative of `fn` is 0."""
    moves: list[bool] = []

    @jax.custom_jvp
    def probe(x: Any) -> Any:
        return x

    @functools.partial(probe.defjvp, symbolic_zeros=True)
    def _(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
        moves.extend(not isinstance(x, SymbolicZero) for x in jax.tree.leaves(tangents))
        return primals[0], tangents[0]

    jax.jvp(lambda floats: probe(fn(floats)), (floats,), (floats,))
    return not any(moves)


def has_rank_one_rows(held: Held, like: Sequence[jax.ShapeDtypeStruct], row: list[Any]) -> bool:
    """Whether the model gives a row one number, with no second derivative in the selected arrays."""
    found = []

    def examine(floats: list[Array], row: list[Any]) -> None:

        is_one = is_floating(x := held.prediction(floats, row)) and x.size == 1
        found.append(is_one and _is_constant(jax.grad(lambda floats: held.prediction(floats, row).sum()), floats))

    trace(examine, list(like), row)
    return found[0]


def rank_one_hessian(held: Held, floats: list[Array], chunk: list[Any], factors: Array, is_new: Array) -> Array:
    """That of a chunk's new rows."""

    def shifted(row: list[Any], floats: list[Array], shift: Array) -> tuple[Array, Array]:
        """The row's value when its prediction is shifted, and that prediction."""
        seen = []

        def moved(prediction: Array) -> Array:
            seen.append(prediction)
            return prediction + shift.astype(prediction.dtype)

        return held._replace(data=held.data.followed_by(moved)).values(floats, row, factors)[0], seen[0].sum()

    def alone(row: list[Any], is_new: Array) -> tuple[Array, Array]:
        row, zero = jax.tree.map(lambda x: x[None], row), jnp.zeros((), factors.dtype)
        slope = joined(jax.grad(lambda floats: shifted(row, floats, zero)[1])(floats))
        bend = jax.jacfwd(jax.grad(lambda shift: shifted(row, floats, shift)[0]))(zero)
        return slope, jnp.where(is_new, bend, 0)

    return gram(*jax.vmap(alone)(chunk, is_new))
