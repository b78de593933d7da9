"""L-BFGS directions on the weights that are free to move, with a diagonal scaling that is learned too."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxobj.penalties.interface import LeafPenalty
from jaxobj.training.solver.problem import Problem


class Memory(NamedTuple):
    steps: Array  # (pairs, parameters), oldest first
    changes: Array  # of the gradient, over those steps
    diagonal: Array  # of the Hessian


def fresh_memory(curvature: Array) -> Memory:
    known = curvature > 0
    typical = jnp.exp(jnp.log(jnp.where(known, curvature, 1)).sum() / jnp.maximum(known.sum(dtype=curvature.dtype), 1))
    pairs = min(max(6400 // curvature.size, 20), 100, 10 * curvature.size)  # Small problems can afford more.
    empty = jnp.zeros((pairs, curvature.size), curvature.dtype)
    return Memory(empty, empty, jnp.where(known, curvature, typical))


def remember(memory: Memory, step: Array, change: Array, accepted: Array) -> Memory:
    """Add a pair, and give the diagonal the diagonal of its BFGS update (Gilbert and Lemaréchal, 1989)."""
    b, y = memory.diagonal, jnp.where(step == 0, 0, change)
    bend, own = (step * y).sum(), b * step * step
    b = b * ((y * y / b).sum() / bend) * jnp.maximum(1 - own / own.sum(), 1e-3) + y * y / bend
    b = jnp.minimum(b, 2 * memory.diagonal)  # A step over a kink shows a curvature that is not there.
    useful = accepted & (bend > 0) & (b > 0).all() & jnp.isfinite(b).all()
    new = Memory(jnp.vstack([memory.steps[1:], step]), jnp.vstack([memory.changes[1:], change]), b)
    return jax.tree.map(lambda new, old: jnp.where(useful, new, old), new, memory)


def _newton_step(memory: Memory, free: Array, gradient: Array) -> Array:
    """The two-loop recursion as two triangular solves, for the Hessian of the free weights alone."""
    s, y = (jnp.where(free[None], x, 0) for x in memory[:2])
    products = s @ y.T
    bends = jnp.diagonal(products)
    # A pair that mostly moved weights which are now fixed says little about the others.
    usable = bends > 0.1 * (memory.steps * memory.changes).sum(1)
    upper = jnp.where(usable[:, None] & usable[None], products, jnp.eye(len(s), dtype=s.dtype))
    gradient = jnp.where(free, gradient, 0)
    alpha = solve_triangular(upper, jnp.where(usable, s @ gradient, 0))
    middle = (gradient - alpha @ y) / memory.diagonal
    beta = solve_triangular(upper, jnp.where(usable, bends * alpha - y @ middle, 0), trans="T")
    return -(middle + beta @ s)


def _best_kink(penalty: LeafPenalty, w: Array, gradient: Array, diagonal: Array) -> Array:
    best = penalty.prox(w - (gradient - penalty.slope(w)) / diagonal, 1 / diagonal)
    return jnp.where(penalty.free(best), jnp.inf, best - w)


def to_kinks(problem: Problem, w: Array, gradient: Array, diagonal: Array) -> tuple[Array, Array]:
    """Which weights are best at a kink, by the diagonal model of the objective, and the step that takes them there."""
    step = problem.each(_best_kink, w, gradient, diagonal)
    return step != jnp.inf, step


def direction(problem: Problem, memory: Memory, w: Array, gradient: Array) -> Array:
    """A direction of descent in which weights leave a kink only the way that the gradient pulls them."""
    residual = problem.residual(w, gradient)
    held, step = to_kinks(problem, w, gradient, memory.diagonal)
    newton, plain = (
        jnp.where(held, step, problem.each(lambda penalty, *arrays: penalty.allowed(*arrays), w, d, -residual))
        for d in (_newton_step(memory, ~held, residual), -residual / memory.diagonal)
    )
    return jnp.where((newton * residual).sum() < 0, newton, plain)


def facing(penalty: LeafPenalty, w: Array, gradient: Array, other: Array) -> Array:
    """The objective's gradient at `w`, with each kink's slope taken on the side of `other`."""
    return jnp.where(penalty.free(w), gradient, gradient + (penalty.slope((w + other) / 2) - penalty.slope(w)))
