"""Finish a solve that has stalled at the kinks of a loss, such as the hinge's, and prove its result.

Shor's r-algorithm stretches space across each kink that it meets. The gradients that it gathers near the end give
lower bounds on the objective, and the best mixture of them is the proof (Lewis and Overton, 2013).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxobj.numerics.products import product
from jaxobj.penalties.kinds import L1
from jaxobj.training.solver.lanes import choose, qr
from jaxobj.training.solver.problem import Point, Problem

LARGEST = 256  # parameters, since the work of a step is their number squared
_WALKS, _IDLE = 4, 8  # how many to try, and the laps without progress that end one
_GAP = 5e-6  # of the value, that the proof must reach


class _Walk(NamedTuple):
    w: Array
    space: Array
    heading: Array
    length: Array
    moves: Array  # along this heading
    turned_at: Array  # the gradient there


def _walked(walk: _Walk, gradient: Array) -> _Walk:
    """On along the heading while the value falls, and then a turn."""
    turns = ~((gradient * walk.heading).sum() < 0)
    across = _unit(product(gradient - walk.turned_at, walk.space))
    space = walk.space - jnp.where(turns, 2 / 3, 0) * jnp.outer(product(walk.space, across), across)
    heading = jnp.where(turns, -product(space, _unit(product(gradient, space))), walk.heading)
    length = walk.length * jnp.where(turns, jnp.where(walk.moves == 1, 0.95, 1), jnp.where(walk.moves >= 3, 1.2, 1))
    size = jnp.abs(space).max()
    moves, turned_at = choose(turns, (1, gradient), (walk.moves + 1, walk.turned_at))
    return _Walk(walk.w + length * heading, space / size, heading / size, length * size, moves, turned_at)


def _unit(x: Array) -> Array:
    x = x / jnp.maximum(jnp.abs(x).max(), jnp.finfo(x.dtype).tiny)
    return x / jnp.maximum(jnp.linalg.norm(x), 1)


def _least_in_hull(vectors: Array) -> Array:
    """The weights of the shortest vector in the convex hull of the rows, by Wolfe's method."""
    count, most = len(vectors), vectors.shape[1] + 1
    lifted = jnp.hstack([vectors, jnp.linalg.norm(vectors, axis=1).mean() * jnp.ones_like(vectors[:, :1])])

    def improved(state: tuple) -> tuple:
        weights, is_level, rounds, _ = state
        point = product(weights, vectors)
        along = jnp.where(weights > 0, jnp.inf, product(vectors, point))
        enters = is_level & (jnp.arange(count) == along.argmin()) & ((weights > 0).sum() < most)
        chosen = jnp.argsort(~((weights > 0) | enters))[:most]
        is_used = ((weights > 0) | enters)[chosen]
        q, r = qr(jnp.where(is_used[:, None], lifted[chosen], 0).T)
        r = jnp.where(is_used[None], r, jnp.eye(most, dtype=r.dtype))
        aim = solve_triangular(r, jnp.where(is_used, q[-1], 0))
        aim = jnp.zeros_like(weights).at[chosen].set(aim / aim.sum())
        limits = jnp.where(aim < 0, weights / (weights - aim), jnp.inf)
        share = jnp.minimum(limits.min(), 1)
        moved = jnp.where(limits == share, 0, jnp.maximum(weights + share * (aim - weights), 0))
        goes_on = (
            (share > 0) & jnp.isfinite(aim).all() & (~is_level | enters.any() & (along.min() < (point * point).sum()))
        )
        return jnp.where(goes_on, moved, weights), share == 1, rounds + 1, goes_on

    first = jax.nn.one_hot(jnp.linalg.norm(vectors, axis=1).argmin(), count, dtype=vectors.dtype)
    weights = jax.lax.while_loop(lambda s: s[3] & (s[2] < 6 * most), improved, (first, True, 0, True))[0]
    return weights / weights.sum()


def _gap(best: Point, near: Point, reach: Array) -> Array:
    """A bound on what a convex objective can gain within `reach` of the best point, from the planes at those near."""
    offsets = jnp.abs(best.value - near.value - (near.gradient * (best.w[None] - near.w)).sum(1))
    vectors = jnp.hstack([near.gradient * reach[None], offsets[:, None]])
    least = product(_least_in_hull(jnp.nan_to_num(vectors, nan=1e9)), vectors)
    return jnp.linalg.norm(least[:-1]) + least[-1]


def finish(problem: Problem, start: Point, curvature: Array, budget: Array) -> tuple[Point, Array, Array]:
    """The best point, whether it is proved to be a minimum, and the evaluations made."""
    penalty, count = problem.kinked, 4 * start.w.size + 32
    # How far each weight's slope swings, over moves that are as large as the weights.
    slopes = jax.lax.map(
        lambda t: problem.smooth(penalty.inside(t * start.w))[1], jnp.array([-1, 0, 0.5, 2], start.w.dtype)
    )
    swing = jnp.nan_to_num(jnp.abs(slopes), posinf=0).max(0) + jnp.abs(start.gradient) + problem.strength(L1, start.w)
    swing = jnp.where(swing > 0, swing, 1)
    reach = (jnp.linalg.norm(swing * start.w) + jnp.abs(start.value)) / swing

    def walled(w: Array) -> tuple[Point, Point]:
        """The point inside the bounds, and `w` itself on an objective that rises steeply beyond them."""
        point = problem.at(penalty.inside(w))
        beyond, wall = w - point.w, 4 * swing
        gradient = jnp.where(beyond == 0, point.gradient, jnp.sign(beyond) * wall)
        return point, Point(w, point.value + (wall * jnp.abs(beyond)).sum(), gradient)

    def step(both: tuple[_Walk, Point], _: None) -> tuple[tuple[_Walk, Point], Point]:
        (walk, best), (point, seen) = both, walled(both[0].w)
        return (_walked(walk, seen.gradient), choose(point.is_finite & (point.value <= best.value), point, best)), seen

    def lap(state: tuple) -> tuple:
        walk, best, steps, gap, idle, walks = state
        (walk, better), near = jax.lax.scan(step, (walk, best), length=count)
        size, gained = jnp.abs(better.value), best.value - better.value
        new = jax.lax.cond(gained <= _GAP * size, lambda: _gap(better, near, reach / 64), lambda: jnp.inf + gap)
        idle = jnp.where((gained > problem.eps * size) | (new < gap / 2), jnp.minimum(idle, 0), idle + 1)
        # A walk that has shrunk to a point meets no new gradients.
        gap, is_spent = jnp.fmin(gap, new), (idle >= _IDLE) | ~jnp.isfinite(walk.w).all()
        again = is_spent & ~is_proved(better, gap) & (walks < _WALKS)
        walk, idle = choose(again, (walk_from(better.w), -2 * _IDLE), (walk, jnp.where(is_spent, _IDLE, idle)))
        return walk, better, steps + count, gap, idle, walks + again.astype(jnp.int32)

    def walk_from(w: Array) -> _Walk:
        return _Walk(w, jnp.diag(reach), jnp.zeros_like(w), jnp.asarray(1e-3, w.dtype), jnp.int32(0), jnp.zeros_like(w))

    def is_proved(best: Point, gap: Array) -> Array:
        return gap + problem.eps * best.energy(curvature) <= _GAP * jnp.abs(best.value)

    def goes_on(state: tuple) -> Array:
        _, best, steps, gap, idle, _ = state
        is_exact = gap <= 4 * problem.eps**0.85 * jnp.abs(best.value)
        return ~(is_exact & is_proved(best, gap)) & (idle < _IDLE) & (steps + count <= budget)

    first = walk_from(start.w), start, jnp.int32(0), jnp.full_like(start.value, jnp.inf), jnp.int32(0), jnp.int32(1)
    _, best, steps, gap, *_ = jax.lax.while_loop(goes_on, lap, first)

    # The walk goes through the penalty's kinks, so a weight that belongs on one ends beside it.
    size, close = jnp.abs(best.value), problem.eps**0.7 * reach
    below, above = (penalty.stopped(best.w, best.w + x) for x in (-close, close))
    snapped = problem.at(jnp.where(penalty.free(below), jnp.where(penalty.free(above), best.w, above), below))
    best = choose(snapped.value <= best.value + _GAP / 2 * size, snapped, best)
    return best, is_proved(best, gap), steps
