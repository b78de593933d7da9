"""The Hessian at a point: about its diagonal, and then all of it in a subspace.

One loop serves both, since the objective's second derivative is most of what there is to compile in a large model.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.numerics.products import product
from jaxobj.penalties.interface import Combined
from jaxobj.training.solver.lanes import in_any_lane, qr, when
from jaxobj.training.solver.problem import PROBES, Point, Problem, Scaling

DENSE = 64  # The Hessian is whole for up to this many weights that the penalty does not vouch for.


class Survey(NamedTuple):
    curvature: Array
    vectors: Array  # orthonormal once multiplied by the curvature's root, or zeros
    is_real: Array  # which of them do not only fill the shape
    hessian: Array  # between them


def rank(w: Array) -> int:
    """Of the subspace, in whole passes. With many weights, each of its vectors costs much memory."""
    return -(-min(w.size, DENSE if w.size < 4096 else 2 * PROBES) // PROBES) * PROBES


def surveyed(
    problem: Problem, point: Point, known: Array, steps: Array, needs_curvature: Array, needs_subspace: Array
) -> Survey:
    """The curvature is `known` unless it is needed. `steps` are some of the solver's."""
    w, smooth = point.w, problem._replace(penalty=Combined())

    def stage(k: Array, found: Survey) -> Survey:
        is_first = k == 0
        wanted = ~is_first & needs_subspace
        vectors, is_real = when(wanted, lambda: _subspace(problem, point, found.curvature, steps), blank)
        rows = jnp.where(is_real, np.arange(1, len(vectors) + 1, dtype=np.int32), 0).max()

        def one_pass(state: tuple[Scaling, Array, Array]) -> tuple[Scaling, Array, Array]:
            scaling, hessian, row = state
            some = jnp.where(is_first, scaling.probes, jax.lax.dynamic_slice_in_dim(vectors, row, PROBES))
            bent = smooth.bent(w, some)

            def filled() -> tuple[Scaling, Array, Array]:
                own = jax.vmap(lambda v: jax.jvp(problem.penalty.slope, (w,), (v,))[1])(some)
                block = product(bent + own, vectors.T)
                return scaling, jax.lax.dynamic_update_slice_in_dim(hessian, block, row, 0), row + PROBES

            return jax.lax.cond(is_first, lambda: (scaling.refined(bent), hessian, row), filled)

        start = Scaling.start(w, is_first & needs_curvature), found.hessian, jnp.int32(0)
        scaling, hessian, _ = jax.lax.while_loop(lambda state: state[0].goes_on | (state[2] < rows), one_pass, start)
        curvature = jnp.where(is_first & needs_curvature, problem.diagonal(scaling), found.curvature)
        return Survey(curvature, vectors, is_real, hessian)

    blank = jnp.zeros((rank(w), w.size), w.dtype), jnp.zeros(rank(w), bool)
    first = Survey(known, *blank, jnp.zeros((rank(w), rank(w)), w.dtype))
    begin, end = (x.astype(jnp.int32) for x in (~in_any_lane(needs_curvature), in_any_lane(needs_subspace)))
    return jax.lax.fori_loop(begin, end + 1, stage, first)


def _subspace(problem: Problem, point: Point, curvature: Array, steps: Array) -> tuple[Array, Array]:
    wanted, root = problem.unvouched(point) & (curvature > 0), jnp.sqrt(curvature)
    scale = jnp.where(wanted, 1 / root, 0)
    hints = [steps[0] * root, point.w * root, problem.residual(point) * scale, steps[1 : DENSE - 2] * root[None]]
    basis = _basis(wanted, jnp.vstack(hints))
    return basis * scale[None], (basis != 0).any(1)


def _basis(wanted: Array, hints: Array) -> Array:
    """Orthonormal rows, and zeros: all the wanted axes if they fit, or else the span of the hints on them."""
    rows = np.arange(1, rank(wanted) + 1, dtype=np.int32)
    axes = (wanted[None] & (jnp.cumsum(wanted, dtype=jnp.int32)[None] == rows[:, None])).astype(hints.dtype)
    if wanted.size <= len(rows):
        return axes

    def spanned() -> Array:
        vectors = jnp.where(wanted[None], hints[: len(rows)], 0)
        vectors = jnp.nan_to_num(vectors / jnp.linalg.norm(vectors, axis=1, keepdims=True), posinf=0, neginf=0)
        q, r = qr(vectors.T)
        is_new = jnp.abs(jnp.diagonal(r)) > jnp.finfo(r.dtype).eps ** 0.5
        return jnp.pad(jnp.where(is_new[:, None], q.T, 0), ((0, len(rows) - len(vectors)), (0, 0)))

    return when(wanted.sum(dtype=jnp.int32) > len(rows), spanned, axes)
