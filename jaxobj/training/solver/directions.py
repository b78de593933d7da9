"""L-BFGS directions on the weights that are free to move, with a diagonal scaling that is learned too."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxobj.penalties.shrinkage import Shrinkage, norm, unit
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


def is_vanishing(problem: Problem, w: Array, gradient: Array, diagonal: Array) -> Array:
    """Which weights are best at zero, by the diagonal model of the objective."""

    def on_leaf(penalty: Shrinkage, w: Array, gradient: Array, diagonal: Array) -> Array:
        pull = diagonal * w - (gradient - penalty.kink_gradient(w))
        return (penalty.beyond_kinks(pull) == 0) & bool(penalty.kinks)

    return problem.each(on_leaf, w, gradient, diagonal)


def direction(problem: Problem, memory: Memory, w: Array, gradient: Array) -> Array:
    """A direction of descent in which weights leave zero only the way that the gradient pulls them."""
    residual = problem.residual(w, gradient)
    vanishing = is_vanishing(problem, w, gradient, memory.diagonal)

    newton, plain = (
        jnp.where(vanishing, -w, problem.each(Shrinkage.allowed_step, w, d, -residual))
        for d in (_newton_step(memory, ~vanishing, residual), -residual / memory.diagonal)
    )
    return jnp.where((newton * residual).sum() < 0, newton, plain)


def kink_change(penalty: Shrinkage, w: Array, moved: Array) -> Array:
    """Terms that add up to the change in the L1 and group penalties, without cancellation."""
    slopes = jnp.zeros_like(w)
    for strength, axes in penalty.kinks:
        sizes = norm(w, axes) + norm(moved, axes)
        slopes += strength * (w + moved) / jnp.where(sizes == 0, 1, sizes)
    return slopes * (moved - w)


def gradient_change(penalty: Shrinkage, w: Array, moved: Array, change: Array) -> Array:
    """The change in the objective's gradient, less its jumps at kinks."""
    for strength, axes in penalty.kinks:
        smooth = (norm(w, axes) > 0) & (norm(moved, axes) > 0) & bool(axes)
        change -= jnp.where(smooth, 0, strength * (unit(moved, axes) - unit(w, axes)))
    return change
