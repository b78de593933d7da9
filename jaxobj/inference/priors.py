"""The slope and the curvature of an objective's penalty, in the selected parameters."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxobj.inference.estimates import Estimates
from jaxobj.inputs.arrays import promoted
from jaxobj.inputs.trees import Others, partition_trained
from jaxobj.numerics.vectors import joined, parted
from jaxobj.penalties.kinds import L1, L2, Bounds
from jaxobj.penalties.penalty import Penalty
from jaxobj.tracing.compiling import compiled
from jaxobj.tracing.programs import trace
from jaxobj.training.solver.posed import OnVector


def _plain(penalty: Penalty, others: Others, floats: list[Array], directions: Array) -> tuple[Array, Array]:
    gradient, bend = jax.linearize(jax.grad(lambda floats: promoted(penalty(others.combine(floats)))[0]), floats)
    return joined(gradient), jax.lax.map(lambda x: joined(bend(parted(x, floats))), directions, batch_size=64)


class Prior:
    """An L2 is exact, in float64. Plain functions are differentiated. A term with a kink that acts is refused."""

    def __init__(self, penalty: Penalty, estimates: Estimates) -> None:
        self.estimates, self.plain = estimates, penalty.plain
        floats, others = partition_trained(estimates.params)
        by_place = {others.places[i]: x.parts for i, x in penalty.placed(estimates.params).per_leaf(floats).items()}
        kinds: list[Any] = [by_place.get(i, ()) for i in estimates.places]
        arrays = [np.asarray(x, np.float64) for x in estimates.arrays]

        def over(of: type, fn: Callable[[Any, np.ndarray], Any]) -> np.ndarray:
            on_host = [[jax.device_get(kind) for kind in each if isinstance(kind, of)] for each in kinds]
            return estimates.joined(
                [sum(fn(kind, w) for kind in each) for each, w in zip(on_host, arrays, strict=True)]
            )

        for cause, mend, acts in (
            ("An L1 or a group lasso acts on", "Refit without it on other rows", over(L1, lambda x, _: x.strength)),
            ("A bound holds", "Refit without it", over(Bounds, lambda x, w: (w <= x.lower) | (w >= x.upper))),
        ):
            if acts.any():
                raise ValueError(
                    f"{cause} {estimates.names[np.flatnonzero(acts)[0]]}, and an interval from the curvature would "
                    f"ignore the selection that this makes. {mend}, or hold that array fixed with select=."
                )
        self.diagonal = 2 * over(L2, lambda x, _: x.strength)
        self._slope = 2 * over(L2, lambda x, w: x.strength * (w if x.center is None else w - x.center))

    def _of_plain(self, directions: np.ndarray, at: np.ndarray | None = None) -> tuple[np.ndarray | float, ...]:
        if self.plain.is_empty:
            return 0.0, 0.0
        like, dtype = self.estimates.like, self.estimates.dtype
        along, w = directions.T.astype(dtype), (self.estimates.vector if at is None else at).astype(dtype)
        program = OnVector.of(trace(_plain, list(like), along, fixed=(self.plain, self.estimates.others)), like)
        return tuple(np.asarray(x, np.float64).T for x in compiled(OnVector.__call__, program)(w, along))

    def slope(self) -> np.ndarray:
        return self._slope + self._of_plain(np.zeros((len(self._slope), 1)))[0]

    def bent(self, directions: np.ndarray, at: np.ndarray | None = None) -> np.ndarray:
        """The Hessian times each column."""
        return self.diagonal[:, None] * directions + self._of_plain(directions, at)[1]
