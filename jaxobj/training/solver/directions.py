"""L-BFGS directions on the weights that are free to move, with a diagonal scaling that is learned too."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

from jaxobj.numerics.products import product
from jaxobj.penalties.interface import Combined, LeafPenalty
from jaxobj.penalties.kinds import L1
from jaxobj.training.solver.lanes import choose
from jaxobj.training.solver.problem import Point

_MANY, _FEW = 2048, 6  # parameters, and the pairs that are enough for as many under an L1


class Memory(NamedTuple):
    """A ring of pairs. The oldest, at `slot`, is the next to be written, and is never used."""

    steps: Array  # (pairs, parameters)
    changes: Array  # of the gradient, over those steps
    bends: Array  # step · change, and 0 for a pair that is not to be used
    slot: Array
    diagonal: Array  # of the Hessian
    flattest: Array  # of all the steps so far, along which a parameter may be running off
    flatness: Array  # its curvature, over that of the diagonal

    @classmethod
    def empty(cls, w: Array, penalty: Combined) -> "Memory":
        # Small problems can afford more. Under an L1 the free weights keep changing, and old pairs say little.
        is_sparse = w.size >= _MANY and any(isinstance(part, L1) for part in penalty.parts)
        pairs = 1 + (_FEW if is_sparse else min(max(6400 // w.size, 20), 100, 10 * w.size))
        zeros = jnp.zeros((pairs, w.size), w.dtype)
        return cls(zeros, zeros, zeros[:, 0], jnp.zeros((), jnp.int32), jnp.ones_like(w), zeros[0], zeros[0, 0] + 1)

    def restarted(self, curvature: Array) -> "Memory":
        known = curvature > 0
        count = jnp.maximum(known.sum(dtype=curvature.dtype), 1)
        typical = jnp.exp(jnp.log(jnp.where(known, curvature, 1)).sum() / count)
        diagonal = jnp.where(known, curvature, typical)
        return self._replace(bends=jnp.zeros_like(self.bends), slot=jnp.zeros_like(self.slot), diagonal=diagonal)

    def seeded(self, steps: Array, changes: Array) -> "Memory":
        """With these as its first pairs. If they are conjugate, the next step is Newton's."""
        count = len(steps)
        arrays = (
            x.at[:count].set(new) for x, new in zip(self, (steps, changes, (steps * changes).sum(1)), strict=False)
        )
        return Memory._make([*arrays, self.slot + count, *self[4:]])

    def remember(self, step: Array, change: Array, accepted: Array) -> "Memory":
        """Add a pair, and give the diagonal the diagonal of its BFGS update (Gilbert and Lemaréchal, 1989)."""
        b, y = self.diagonal, jnp.where(step == 0, 0, change)
        bend, own = (step * y).sum(), b * step * step
        b = b * ((y * (y / b)).sum() / bend) * jnp.maximum(1 - own / own.sum(), 1e-3) + y * (y / bend)
        b = jnp.minimum(b, 2 * self.diagonal)  # A step over a kink shows a curvature that is not there.
        useful = accepted & (bend > 0) & ((b > 0) & (b < jnp.inf)).all()
        steps, changes = (
            x.at[self.slot].set(jnp.where(useful, new, 0)) for x, new in zip(self, (step, change), strict=False)
        )
        slot, places = (self.slot + useful.astype(jnp.int32)) % len(steps), jnp.arange(len(steps), dtype=jnp.int32)
        bends = jnp.where(places == slot, 0, jnp.where(places == self.slot, bend, self.bends))
        flatness = bend / own.sum()
        flattest = choose(useful & (flatness < self.flatness), (step, flatness), self[5:])
        return Memory(steps, changes, bends, slot, jnp.where(useful, b, self.diagonal), *flattest)

    @property
    def hints(self) -> Array:
        """Directions in which the objective has been slow to settle."""
        return jnp.vstack([self.flattest, self.steps])

    def newton_step(self, free: Array, gradient: Array) -> Array:
        """The two-loop recursion as two triangular solves, for the Hessian of the free weights alone."""
        s, y, count = self.steps, self.changes, len(self.steps)
        places = jnp.arange(count, dtype=jnp.int32)
        order, back = (places + self.slot) % count, (places - self.slot) % count  # to oldest first, and from it
        if count > _FEW + 1:
            products = product(jnp.where(free[None], s, 0), y.T)
        else:  # One product of two flat matrices is several times slower, and copies the steps.
            products = jax.lax.map(lambda k: product(s, jnp.where(free, y[k], 0)), places).T
        products = products[order[:, None], order[None]]
        bends, whole = jnp.diagonal(products), self.bends[order]
        # A pair that mostly moved weights which are now fixed says little about the others.
        usable = (whole > 0) & (bends > 0.1 * whole)
        upper = jnp.where(usable[:, None] & usable[None], products, jnp.eye(count, dtype=s.dtype))
        gradient = jnp.where(free, gradient, 0)
        alpha = solve_triangular(upper, jnp.where(usable, product(s, gradient)[order], 0))
        middle = jnp.where(free, (gradient - product(alpha[back], y)) / self.diagonal, 0)
        beta = solve_triangular(upper, jnp.where(usable, bends * alpha - product(y, middle)[order], 0), trans="T")
        return -(middle + product(beta[back], s))


def direction(penalty: LeafPenalty, memory: Memory, point: Point) -> tuple[Array, Array]:
    """A direction of descent, in which weights leave a kink only the way that the gradient pulls them.

    Weights that are best at a kink, by the diagonal model, head straight there. The flag says that all are there.
    """
    w, residual = point.w, penalty.residual(point.w, point.gradient)
    best = penalty.to_kinks(w - (point.gradient - penalty.slope(w)) / memory.diagonal, 1 / memory.diagonal)
    held = ~penalty.free(best)
    newton, plain = (
        jnp.where(held, best - w, penalty.allowed(w, d, -residual))
        for d in (memory.newton_step(~held, residual), -residual / memory.diagonal)
    )
    return jnp.where((newton * residual).sum() < 0, newton, plain), ~(held & (best != w)).any()


def facing(penalty: LeafPenalty, point: Point, other: Array) -> Array:
    """The objective's gradient at a point, with each kink's slope taken on the side of `other`."""
    w, gradient = point.w, point.gradient
    return jnp.where(penalty.free(w), gradient, gradient + (penalty.slope((w + other) / 2) - penalty.slope(w)))
