"""The derivative of a minimiser, from the optimality conditions on the weights that are not at a kink."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxobj.inputs.arrays import is_floating
from jaxobj.inputs.types import PyTree
from jaxobj.numerics.special import change_of
from jaxobj.numerics.vectors import parted
from jaxobj.penalties.interface import Combined
from jaxobj.penalties.placed import Placed
from jaxobj.tracing.compiling import compiled
from jaxobj.training.solver.inverse import Hessian, Inverse
from jaxobj.training.solver.posed import OnVector, problem_at
from jaxobj.training.solver.problem import Point, Problem

_Programs = tuple[OnVector, Placed]
_Found = tuple[list[Array], Array]  # the trained arrays and the value


def held(tree: PyTree) -> Any:
    """The tree without its derivatives."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if isinstance(x, jax.core.Tracer) else x, tree)


@jax.jit
def _spoiled(results: PyTree, inputs: PyTree, is_sound: Array | bool = False) -> Any:
    """The results. Unless `is_sound`, their derivative in each of the inputs is NaN, as that of 0 · √0 is."""
    moves = [change_of(x.sum(dtype=jnp.float32)) for x in jax.tree.leaves(inputs) if is_floating(x)]
    zero = 0 * jnp.sqrt(jnp.where(is_sound, 1, sum(moves, jnp.float32(0))))
    return jax.tree.map(lambda x: x + zero.astype(x.dtype), results)


def tracers(tree: PyTree) -> list[Array]:
    return [x for x in jax.tree.leaves(tree) if isinstance(x, jax.core.Tracer)]


def without_derivative(result: Array, inputs: PyTree, message: str) -> Array:
    """A result from `held(inputs)`, whose derivative in them raises. If JAX drops the rule, it is NaN."""

    def refuse(*_: tuple) -> tuple:
        raise TypeError(message)

    refusing = jax.custom_jvp(lambda result, inputs: _spoiled(result, inputs))
    refusing.defjvp(refuse)
    return refusing(result, tracers(inputs)) if tracers(inputs) else result


def with_derivative(programs: _Programs, entries: OnVector, found: _Found, converged: Array) -> _Found:
    """What a solve of `held(programs)` has found, as a function of the programs. `entries` gives the rows' losses."""
    leaves, structure = jax.tree.flatten((programs, entries))
    places = [k for k, x in enumerate(leaves) if isinstance(x, jax.core.Tracer)]

    # Only tracers are arguments, so that concrete numbers stay so.
    @jax.custom_jvp
    def solution(traced: list[Array], found: _Found, converged: Array) -> _Found:
        """JAX drops a rule only once it has used it, so at worst a second derivative sees this body, and is NaN."""
        return _spoiled(found, traced)

    def rule(primals: tuple, tangents: tuple) -> tuple[_Found, _Found]:
        given, found = dict(zip(places, primals[0], strict=True)), solution(*primals)
        both = jax.tree.unflatten(structure, [given.get(k, x) for k, x in enumerate(fixed)])
        moving = {k: t for k, t in zip(places, tangents[0], strict=True) if _moves(t)}
        return found, compiled(_changes, both)(found[0], primals[2], moving)

    fixed = [None if isinstance(x, jax.core.Tracer) else x for x in leaves]
    solution.defjvp(rule, symbolic_zeros=True)
    return solution([leaves[k] for k in places], found, converged)


def _moves(tangent: Any) -> bool:
    return not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0


def _changes(
    both: tuple[_Programs, OnVector], floats: list[Array], converged: Array, moving: dict[int, Array]
) -> _Found:
    """The tangents of the solution, for those of some of the programs' leaves."""
    programs, entries = both
    leaves, structure = jax.tree.flatten(programs)
    problem, w = problem_at(programs, floats)
    still, at = problem_at(*held((programs, floats)))
    point, free = still.at(at), still.kinked.free(at)

    inverse, is_smooth = _examined(still, point, free)
    is_stationary = converged & is_smooth
    is_sound = is_stationary & _is_symmetry(lambda w: held(entries)(w, jnp.ones_like(w[0])), still, at, inverse)

    def conditions(chosen: dict[int, Array]) -> tuple[Array, Array, Array]:
        """With the free weights fixed, and the others moving with their kinks."""
        moved = problem_at(jax.tree.unflatten(structure, [chosen.get(k, x) for k, x in enumerate(leaves)]), floats)[0]
        new = moved.at(moved.kinked.anchored(w, point.gradient))
        return new.w, new.gradient, new.value

    def times(v: Array) -> Array:
        return jnp.where(free, problem.bent(w, jnp.where(free, v, 0)[None])[0], 0)

    chosen = {k: leaves[k] for k in moving}
    carried, pull, value = jax.jvp(conditions, (chosen,), (moving,))[1]
    step = jax.lax.custom_linear_solve(times, jnp.where(free, pull, 0), lambda _, b: inverse.times(b), symmetric=True)
    # The solve's own derivative leaves out how flat directions turn.
    has_flat = (inverse.is_tied | free & (inverse.hessian.scale == 0)).any()
    change = (carried - step) * _spoiled(jnp.ones_like(w[0]), leaves, ~has_flat)
    total = sum((t.sum().astype(w.dtype) for t in moving.values()), jnp.zeros_like(value))
    change, value = _or_nan(is_sound, change, total), _or_nan(is_stationary, value, total)
    return parted(change, programs[0].like), value


def _or_nan(is_sound: Array, change: Array, total: Array) -> Array:
    """Through the sum of all the tangents, the NaN reaches every input in reverse mode too."""
    return change + jnp.where(is_sound, 0, total) * jnp.where(is_sound, jnp.ones_like(total), jnp.nan)


def _examined(problem: Problem, point: Point, free: Array) -> tuple[Inverse, Array]:
    """The inverse of the free weights' Hessian, and whether that Hessian tells how the gradient changes nearby.

    It does not at a kink of the loss, where the gradient jumps and need not be 0.
    """
    w, eps = point.w, problem.eps

    def on_free(v: Array) -> tuple[Array, Array]:
        moved = problem.at(jnp.where(free, v, w))
        return moved.value, jnp.where(free, moved.gradient, 0)

    reduced = Problem(on_free, Combined(), eps)
    curvature = reduced.curvature(w, jnp.asarray(True))
    scale = jnp.where(curvature > 0, jax.lax.rsqrt(jnp.where(curvature > 0, curvature, 1)), 0)
    inverse = Hessian(lambda v: reduced.bent(w, v[None])[0], scale, jnp.ones_like(w), eps).inverse()

    # A step well above rounding, and beyond where the residual points. The penalty's own kinks are known.
    residual, energy = jnp.where(free, point.gradient, 0), point.energy(curvature)
    reach = jnp.maximum(jnp.sqrt(eps * jnp.where(energy > 0, energy, 1)), 2 * jnp.abs(scale * residual).max())
    way = jnp.where(free, jnp.where(scale > 0, reach * scale * inverse.probe, eps**0.5 * (1 + jnp.abs(w))), 0)
    loss = problem._replace(penalty=Combined())
    ends = jax.vmap(lambda w: problem.smooth(w)[1])(jnp.stack([w + way, w - way]))
    seen, expected = (ends[0] - ends[1]) / 2, loss.bent(w, way[None])[0]
    # Rounding in the model may hide a change, so only one that is too large counts.
    excess, size = jnp.abs(seen) - jnp.abs(expected), jnp.maximum(reach, jnp.abs(scale * expected).max())
    is_smooth = jnp.where(scale > 0, scale * excess <= size / 4, (excess <= 0) & (residual == 0))
    return inverse, (is_smooth | ~free).all()


def _is_symmetry(rows: Callable[[Array], Array], problem: Problem, w: Array, inverse: Inverse) -> Array:
    """Whether what looks flat changes no row's loss and leaves the penalty alone.

    A valley that is too narrow does not, nor do the spare weights of a Lasso that has more of them than rows.
    """

    def changes(x: Array) -> tuple[Array, Array, Array]:
        way = inverse.hessian.scale * x
        tied = jnp.where(inverse.is_tied, way, 0)
        slopes, (pull, bent) = jax.jvp(rows, (w,), (way,))[1], jax.jvp(problem.penalty.slope, (w,), (tied,))
        is_balanced = jnp.abs((tied * pull).sum()) <= problem.eps**0.5 * jnp.linalg.norm(tied * pull)
        return jnp.abs(slopes).mean().astype(w.dtype), jnp.abs((tied * bent).sum()), is_balanced

    length = jnp.linalg.norm(inverse.probe) / jnp.linalg.norm(inverse.flats, axis=1).max()
    slopes, bends, is_balanced = jax.vmap(changes)(jnp.vstack([inverse.probe, length * inverse.flats]))
    is_level = (slopes[1:] <= 128 * problem.eps * slopes[0]) & (bends[1:] <= problem.eps**0.5 * bends[0])
    return ~inverse.is_tied.any() | (is_level & is_balanced[1:]).all()
