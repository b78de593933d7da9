"""Whether a point is a minimum, from the Hessian there and from the objective far along its flattest directions.

A small gradient proves nothing: it is also what a plateau, a narrow valley and a parameter that runs off look like.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.numerics.products import product
from jaxobj.penalties.kinds import L1
from jaxobj.training.solver.descent import PASS, vanishing
from jaxobj.training.solver.lanes import eigh, thin_svd
from jaxobj.training.solver.problem import PROBES, Point, Problem
from jaxobj.training.solver.survey import Survey, rank

_RESOLVED = 16  # the least eigenvalue of the scaled Hessian that is more than rounding, in units of that
_REACHES = np.array([-1, 1 / 2, -1 / 2, *(4.0**-k - 1 for k in (1, 2, 3, 5, 8))])  # −1 takes a direction out of w.
_BLUR = 1e-8  # of the value: what a direction that is known only from the solver's steps may be off by
_SKETCH = 1024  # sums of rows


class Spectrum(NamedTuple):
    """Eigenpairs of the scaled Hessian in a subspace. Those that only fill the shape have an eigenvalue of 0."""

    directions: Array  # of unit length once divided by the scale
    values: Array
    is_real: Array
    is_resolved: Array
    slopes: Array  # of the objective along each
    allowed: Array  # the gain that is only rounding

    @property
    def is_doubtful(self) -> Array:
        return (self.is_real & ~self.is_resolved).any()


class Finding(NamedTuple):
    spectrum: Spectrum
    gain: Array  # of a Newton step
    is_minimum: Array  # if its unresolved directions hide nothing
    runs_off: Array
    lower: Array  # a point with a lower value, or else the same point

    @classmethod
    def none_yet(cls, w: Array) -> "Finding":
        zeros, no, inf = jnp.zeros(rank(w), w.dtype), jnp.asarray(False), jnp.full((), jnp.inf, w.dtype)
        spectrum = Spectrum(jnp.zeros((len(zeros), w.size), w.dtype), zeros, zeros > 0, zeros > 0, zeros, inf)
        return cls(spectrum, inf, no, no, w)


def _spectrum(survey: Survey, eps: float) -> tuple[Array, Array, Array, Array]:
    _, vectors, is_real, hessian = survey
    # The filling is set far below, so that none of it mixes into a flat direction.
    largest = jnp.maximum(jnp.abs(hessian).sum(1).max(), 1e-3)
    values, mixes = eigh(hessian - jnp.diag(jnp.where(is_real, 0, 2 * largest)))
    is_real = ~(values < -1.5 * largest)
    values = jnp.where(is_real, values, 0)
    is_resolved = jnp.abs(values) > _RESOLVED * eps * jnp.abs(values).max()
    return product(mixes.T, vectors), values, is_real, is_resolved


def examine(problem: Problem, point: Point, survey: Survey, is_small: Array) -> Finding:
    """`is_small` says which residuals are down to rounding."""
    w, eps, size, curvature = point.w, problem.eps, jnp.abs(point.value), survey.curvature
    loose, residual, root = problem.unvouched(point), problem.residual(point), jnp.sqrt(curvature)
    wanted, energy = loose & (curvature > 0), point.energy(curvature)
    directions, values, is_real, is_resolved = _spectrum(survey, eps)
    slopes, parts = product(directions, residual), product(directions, w * curvature)

    # Rounding the parameters alone changes the value by `floor`.
    floor, crossed = (4 * eps) ** 2 * energy, eps * jnp.sqrt(size) * jnp.sqrt(energy)
    noise = 8 * (eps * size + crossed) + floor
    gain = jnp.where(is_resolved, slopes * (slopes / (2 * jnp.abs(values))), 0).sum()
    is_level = (is_resolved | (jnp.abs(slopes) <= PASS * eps * jnp.sqrt(energy))).all()
    is_covered = (~loose | is_small | (wanted & (wanted.sum(dtype=jnp.int32) <= len(values)))).all()
    allowed = PASS * eps * size + jnp.minimum(crossed, 1e-4 * size) + floor
    spectrum = Spectrum(directions, values, is_real, is_resolved, slopes, allowed)
    passes = is_covered & is_level & (gain <= allowed) & (values.min() >= -8 * _RESOLVED * eps * values.max())

    # Directions along which, by the Hessian, taking w to 0 costs next to nothing; all of w; one that bends down;
    # and one that moves each slight weight downhill by its own size.
    can_run = loose & jnp.isinf(problem.kinked.inside(jnp.where(w > 0, jnp.inf, -jnp.inf).astype(w.dtype)))
    costs = jnp.abs(values) * parts * parts / 2
    is_weak = (jnp.abs(values) < 1e3 * PASS * eps + _BLUR) & ((costs < 1e-2 * size + noise) | ~is_resolved)
    is_faint, steepest = curvature * w * w <= noise / 8, jnp.argmin(values)
    is_saddle = is_resolved[steepest] & (values[steepest] < -1e3 * eps)
    ways = jnp.stack(
        [jnp.where(is_faint, w, 0), product(jnp.where(is_weak, parts, 0), directions), jnp.where(passes, 0, w)]
    )
    down = jnp.where(is_saddle, directions[steepest] * jnp.sqrt(1e3 * noise / jnp.abs(values[steepest])), 0)
    # Where the loss is flat, an L1's slope may be as small as rounding, and still lead far.
    flat, l1 = product(jnp.where(is_resolved, 0, slopes), directions), problem.strength(L1, w)
    flat /= jnp.abs(flat).max()
    slide = flat * ((l1 * w * flat).sum() / (l1 * flat * flat).sum())
    down = jnp.where(is_saddle | ~jnp.isfinite(slide).all(), down, slide)
    is_slight = loose & (curvature * w * w <= 1e-3 * size + noise / 8)
    signs = jnp.where(residual == 0, (-1.0) ** np.arange(w.size).astype(w.dtype), -jnp.sign(residual))
    ways = jnp.vstack([jnp.where(can_run[None], ways, 0), down, jnp.where(is_slight, signs * jnp.abs(w), 0)])
    rises = _rises(problem, point, ways)

    inward, outward, margin = rises[:3, 0], rises[:3, 1], noise + vanishing(size)
    margins = margin + np.array([0, 1, 0], w.dtype) * jnp.minimum(jnp.where(is_weak, costs, 0).sum(), _BLUR * size)
    is_one_sided = ~(inward <= 2 * margins)
    is_cliff = (jnp.abs(ways[0]).max() > 16) & ~passes & ~jnp.isfinite(outward[0])
    runs_off = (is_one_sided & (jnp.abs(outward) <= jnp.fmin(margins, inward / 300))).any() | (
        is_one_sided[0] & is_cliff
    )
    runs_off &= (point.value != 0) | (point.gradient != 0).any() | ((rises > 0) & (rises < vanishing(size))).any()
    # On a plateau the Hessian says that these moves cost little, and they do not.
    blur, expected = 8 * noise + eps * energy, 2 * (root * jnp.abs(ways[4])).sum() ** 2
    is_plateau = ~((jnp.abs(inward[0]) <= blur) & (jnp.abs(rises[4, 1:3]) <= blur + expected).all())
    # Unless the value rises alike on both sides, as around a quartic's minimum.
    is_plateau &= (point.value != 0) & ~(rises[4, 1:3].min() > blur + rises[4, 1:3].max() / 2)
    way, reach = jnp.unravel_index(jnp.argmin(jnp.where(jnp.isfinite(rises), rises, 0)), rises.shape)
    is_endless = (jnp.abs(ways[0]).max() > 1e9) & (point.value < 0) & (outward[0] < point.value / 4)
    is_lower = (rises[way, reach] < -4 * margin) & ~is_endless
    lower = jnp.where(is_lower, problem.kinked.inside(w + jnp.asarray(_REACHES, w.dtype)[reach] * ways[way]), w)
    return Finding(spectrum, gain, passes & ~is_plateau & ~is_lower, runs_off | is_endless, lower)


def _rises(problem: Problem, point: Point, ways: Array) -> Array:
    """The change in value at each of the reaches along each way."""
    is_idle = ~(ways != 0).any(1)
    order = jnp.argsort(is_idle)

    def along(i: Array, rises: Array) -> Array:
        points = point.w[None] + jnp.asarray(_REACHES, ways.dtype)[:, None] * ways[order[i]][None]
        return rises.at[order[i]].set(
            jax.vmap(lambda w: problem.at(problem.kinked.inside(w)).value)(points) - point.value
        )

    blank = jnp.zeros((len(ways), len(_REACHES)), ways.dtype)
    return jax.lax.fori_loop(jnp.int32(0), (~is_idle).sum(dtype=jnp.int32), along, blank)


def hides_nothing(rows: Callable[[Array], Array], w: Array, spectrum: Spectrum, eps: float) -> Array:
    """Whether each unresolved direction is a symmetry, such as a softmax's shift, or a valley whose floor is level.

    The rows' slopes show these with twice the digits that the Hessian does, and their squares stand in for it.
    """

    def sketched(direction: Array) -> Array:
        slopes = jax.jvp(rows, (w,), (direction,))[1]
        signs = jax.random.rademacher(jax.random.key(0), slopes.shape, slopes.dtype)
        width = max(min(slopes.size, _SKETCH), len(spectrum.values))
        return jnp.pad(slopes * signs, (0, -slopes.size % width)).reshape(-1, width).sum(0)

    slopes = jax.lax.map(sketched, spectrum.directions, batch_size=PROBES)
    mixes, sizes, _ = thin_svd(jnp.where(spectrum.is_real[:, None], slopes, 0))
    changes_rows = sizes > 2 * PASS * eps * sizes[0]
    steps = jnp.where(changes_rows, product(spectrum.slopes, mixes) * sizes[0] / sizes, 0)
    gain = (steps * steps).sum() / (2 * jnp.abs(spectrum.values).max())
    return (changes_rows.sum() <= spectrum.is_resolved.sum()) | (4 * gain <= spectrum.allowed)
