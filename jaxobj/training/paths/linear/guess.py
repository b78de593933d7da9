"""Guess that an objective reads its parameters only through `inputs @ w + b`, and check results that rest on that."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.conversion import is_sparse
from jaxobj.objectives.objective import Objective
from jaxobj.penalties.interface import Combined
from jaxobj.tracing.compiling import compiled
from jaxobj.training.paths.layers import first_layer
from jaxobj.training.paths.linear.splitting import Slopes
from jaxobj.training.solver.descent import Descent
from jaxobj.training.solver.flat import flattened, scaled
from jaxobj.training.solver.posed import OnVector, Posed


class Check(NamedTuple):
    """What the whole problem shows at each strength."""

    value: Array
    is_stationary: Array
    unvouched: Array  # the weights for which a small residual is not yet proof
    is_faithful: Array  # Its gradient is the one that was expected.


@dataclasses.dataclass(frozen=True)
class Linear:
    """Its vectors have an entry for each column and a last one for the intercept, whether or not there is one."""

    inputs: Any  # a NumPy array, or a SciPy matrix in compressed columns
    places: np.ndarray  # of those entries among all the weights, with −1 for no intercept
    unit: Combined  # the penalty on all the weights
    loss: Callable[[np.ndarray], Slopes]  # of the rows' scores, for each strength

    @classmethod
    def of(cls, posed: Posed) -> "Linear | None":
        """The loss is the model's on one column, the scores, with a weight of 1 and an intercept of 0."""
        if (layer := first_layer(posed)) is None or len({x.dtype for x in posed.like}) > 1:
            return None
        count, size = layer.inputs.shape[-1], sum(x.size for x in posed.like)
        is_plain = all(set(places) <= {layer.leaf} for places in posed.penalty.places)
        if posed.like[layer.leaf].size != count or size > count + 1 or not is_plain:
            return None
        like, others, scores = layer.narrowed(posed, 1, posed.dtype)
        try:
            value = posed.traced(_value, like, others, scores)
        except Exception:  # The model knows its width in some other way. Its own errors are raised on the whole.
            return None
        start = sum(x.size for x in posed.like[: layer.leaf])
        places = np.append(start + np.arange(count), -1 if size == count else 0 if start else count)
        slopes = compiled(_slopes, (value, (np.arange(size - count + 1) == start).astype(posed.dtype)))

        def loss(z: np.ndarray) -> Slopes:
            return Slopes(*map(np.asarray, slopes(z.reshape(len(z), *scores.shape))))

        unit = flattened(posed.penalty, [jnp.zeros(x.shape, x.dtype) for x in posed.like], posed.dtype)
        return cls(_on_host(layer.inputs, posed.dtype), places, jax.device_get(unit), loss)

    def spread(self, x: np.ndarray) -> np.ndarray:
        """In the order of all the weights."""
        return x[..., :-1] if self.places[-1] < 0 else np.roll(x, self.places[0], -1)


def _on_host(x: Any, dtype: Any) -> Any:
    if not is_sparse(x):
        return np.asarray(x).astype(dtype, copy=False).reshape(-1, x.shape[-1])
    import scipy.sparse  # Imported here to keep `import jaxobj` quick.

    rows, columns = np.asarray(x.indices).T
    is_entry = (rows < x.shape[0]) & (columns < x.shape[1])
    return scipy.sparse.csc_array((np.asarray(x.data, dtype)[is_entry], (rows[is_entry], columns[is_entry])), x.shape)


def _value(smooth: Objective, tree: Callable, keywords: Callable, batch: Any, floats: list, factor: Array) -> Array:
    return smooth.terms(tree(floats), batch, **keywords()).loss.astype(factor.dtype)


def _slopes(both: tuple[OnVector, Array], scores: Array) -> tuple[Array, Array, Array]:
    def lane(z: Array) -> tuple[Array, Array, Array]:
        slopes = jax.value_and_grad(lambda z: both[0](both[1], jnp.ones((), z.dtype), z))
        (value, first), (_, second) = jax.jvp(slopes, (z,), (jnp.ones_like(z),))
        return value, first.ravel(), second.ravel()

    return jax.vmap(lane)(scores)


def checked(
    both: tuple[OnVector, Combined], w: Array, strengths: Array, curvature: Array, pull: Array, tolerance: Array | None
) -> Check:
    """Each row of `w` on the whole problem. `curvature` sets the scale of rounding. `pull` is the first gradient."""

    def lane(w: Array, strength: Array, curvature: Array) -> Check:
        problem = both[0].problem(scaled(both[1], strength), strength)
        point, descent = problem.at(w), Descent(problem, tolerance, 0)
        unvouched = problem.unvouched(point) if tolerance is None else jnp.ones_like(w, bool)
        is_stationary = point.is_finite & (~unvouched | (descent.error(point, curvature) <= 1)).all()
        allowed = 64 * problem.eps * jnp.sqrt(curvature) * jnp.sqrt(point.energy(curvature))
        allowed += problem.eps**0.5 * jnp.abs(pull).max()
        is_faithful = (jnp.abs(point.gradient - problem.penalty.slope(w) - pull) <= allowed).all()
        return Check(point.value, is_stationary, unvouched, is_faithful)

    return jax.vmap(lane)(w, strengths, curvature)
