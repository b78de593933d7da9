"""The penalty's first two derivatives at a solution, on the weights that are at no kink."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxobj.numerics.blocks import in_blocks
from jaxobj.numerics.vectors import parted
from jaxobj.objectives.objective import Objective
from jaxobj.penalties.kinds import L2, GroupLasso
from jaxobj.penalties.placed import Placed
from jaxobj.tracing.compiling import compiled
from jaxobj.training.solver.posed import OnVector, Posed, problem_at

_DIRECTIONS = 128  # in one call


def _plain(smooth: Objective, tree: Callable, _: Callable, batch: Any, floats: list, factor: Array) -> tuple:
    return jax.value_and_grad(lambda floats: factor * smooth.penalty(tree(floats)))(floats)


def _slopes(programs: tuple[OnVector, Placed], w: Array) -> tuple[Array, Array, Array]:
    problem = problem_at(programs, parted(w[0], programs[0].like))[0]
    return jax.vmap(problem.kinked.free)(w), jax.vmap(problem.at)(w).gradient, 2 * problem.strength(L2, w[0])


def _bent(programs: tuple[OnVector, Placed], w: Array, places: Array) -> Array:
    problem = problem_at(programs, parted(w, programs[0].like))[0]
    return problem.bent(w, jax.nn.one_hot(places, len(w), dtype=w.dtype))


class PenaltyModel:
    """At a strength of 1, for each row of `w`."""

    def __init__(self, posed: Posed, w: np.ndarray) -> None:
        self._programs, self._w = (posed.traced(_plain), posed.penalty), w
        self.is_diagonal = not (posed.objective.penalty.functions or posed.penalty.only(GroupLasso).kinds)
        self.free, self.slope, self._diagonal = jax.device_get(compiled(_slopes, self._programs)(w))

    def hessian(self, k: int) -> np.ndarray:
        """On that row's free weights: the diagonal if there is no more to it."""
        places, program = np.flatnonzero(self.free[k]).astype(np.int32), compiled(_bent, self._programs)
        if self.is_diagonal or not len(places):
            return self._diagonal[places].astype(np.float64)
        found = [program(self._w[k], block) for block in in_blocks(places, _DIRECTIONS)]
        return np.concatenate([np.asarray(x).take(places, 1) for x in found], dtype=np.float64)[: len(places)]
