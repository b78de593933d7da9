"""A covariance of parameters, and what it implies for any function of them."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inference.curvature import Curvature
from jaxobj.inference.estimates import Estimates
from jaxobj.inference.footprint import BUDGET, Footprint
from jaxobj.inputs.arrays import is_floating, promoted
from jaxobj.inputs.domains import require_count
from jaxobj.inputs.types import Params
from jaxobj.numerics.blocks import even_size, in_blocks
from jaxobj.numerics.products import product
from jaxobj.numerics.vectors import parted
from jaxobj.reduction.linear_head import with_logits

_SHOWN = 40  # rows of the table
_PROBES = 8


class Flat(NamedTuple):
    """Random directions, by which to tell whether a function depends on one that the objective is flat in."""

    dimensions: int
    along: np.ndarray  # flat ones
    across: np.ndarray  # the others, as far as the curvature allows
    leak: float  # the most of those that rounding leaves in these

    @classmethod
    def of(cls, curvature: Curvature) -> "Flat | None":
        if not (count := curvature.flat.shape[1]):
            return None
        rng = np.random.default_rng(0)
        along, across = (x @ rng.normal(size=(x.shape[1], _PROBES)) for x in (curvature.flat, curvature.root))
        return cls(count, along, across, math.sqrt(curvature.resolution * count))


class _Linearised:
    def __init__(self, fn: Callable[[Any], Any], estimates: Estimates) -> None:
        def on_vector(w: Array) -> Any:
            result = with_logits(fn(estimates.others.combine(parted(w, estimates.like))))
            if not all(map(is_floating, jax.tree.leaves(result))):
                raise TypeError("fn must return floating-point arrays, such as logits or a mean, and not classes.")
            return jax.tree.map(lambda x: promoted(x)[0], result)

        w = jnp.asarray(estimates.vector, estimates.dtype)
        # Accelerators round the operands of products, and the changes along correlated parameters cancel.
        with contextlib.nullcontext() if jax.default_backend() == "cpu" else jax.default_matmul_precision("highest"):
            self.value, self.change = jax.linearize(on_vector, w)
        self.dtype, self.block = (
            w.dtype,
            max(1, BUDGET // (Footprint.of(jax.make_jaxpr(self.change)(w).jaxpr).size + 1)),
        )

    def squares(self, columns: np.ndarray) -> Any:
        """The sum of the squared changes along the columns."""
        blocks = jnp.asarray(in_blocks(columns.T, even_size(columns.shape[1], self.block)), self.dtype)

        def add(total: Any, directions: Array) -> tuple[Any, None]:
            return jax.tree.map(lambda x, y: x + jnp.square(y).sum(0), total, jax.vmap(self.change)(directions)), None

        return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, self.value), blocks)[0]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Covariance(Generic[Params]):
    """What `covariance` returns, for P selected entries. It prints as a table of estimates and errors.

    Attributes:
        params, kind: as given.
        standard_errors: a tree like the parameters, with 0 for those that were held fixed.
        matrix: of shape (P, P), in float64 and in the order of `jax.tree.leaves`.
        names: a name for each of its rows.

    >>> mean = jo.objective(lambda m, _: m, jo.squared_error)
    >>> jo.covariance(mean, 2.0, (None, np.array([1.0, 2.0, 3.0]))).matrix.round(4)
    array([[0.3333]])
    """

    params: Params
    kind: str
    _places: tuple[int, ...]
    _factor: np.ndarray  # F, with F Fᵀ the matrix. Unlike that, it keeps its digits when parameters are correlated.
    _flat: Flat | None = None

    @property
    def _estimates(self) -> Estimates:
        return Estimates(self.params, self._places)

    @property
    def standard_errors(self) -> Params:
        """A tree like the parameters, with 0 for those that were held fixed."""
        return self._estimates.as_tree(np.linalg.norm(self._factor, axis=1))

    @functools.cached_property
    def matrix(self) -> np.ndarray:
        """In float64, for the entries of the selected arrays, in the order of `jax.tree.leaves`."""
        return self._factor @ self._factor.T

    @property
    def names(self) -> list[str]:
        """Of the matrix's rows."""
        return self._estimates.names

    def variance(self, fn: Callable[[Params], Any]) -> Any:
        """The variance of a function of the parameters, linearised. For a prediction, that is its epistemic variance.

        Args:
            fn: `fn(params)`, which returns floating-point arrays.

        Returns: a variance for each entry of that result. It is inf where the entry depends on a flat direction.

        >>> mean = jo.objective(lambda m, _: m, jo.squared_error)
        >>> found = jo.covariance(mean, 2.0, (None, np.array([1.0, 2.0, 3.0])))
        >>> round(float(found.variance(lambda m: 3 * m)), 4)
        3.0
        """
        linear = _Linearised(fn, self._estimates)
        variances = linear.squares(self._factor)
        if (flat := self._flat) is None:
            return variances

        def unless_flat(variance: Array, value: Array, along: Array, across: Array) -> Array:
            along, across = jnp.sqrt(along / _PROBES), jnp.sqrt(across / _PROBES)
            # A saturated softmax barely responds to anything, and has the rounding of its other classes.
            largest = across.max(-1, keepdims=True, initial=0) if across.ndim else across
            rounding = 16 * jnp.finfo(along.dtype).eps * math.sqrt(flat.dimensions) * (jnp.abs(value) + largest)
            return jnp.where(along > flat.leak * across + rounding, jnp.inf, variance)

        return jax.tree.map(unless_flat, variances, linear.value, *map(linear.squares, (flat.along, flat.across)))

    def sample(self, fn: Callable[[Params], Any], key: Array, count: int) -> Any:
        """Draws of a function of the parameters, linearised. They do not move along flat directions.

        Args:
            fn: as in `variance`.
            key: a PRNG key.
            count: how many to draw.

        Returns: the result of `fn`, each array with a new first axis of length `count`.

        >>> mean = jo.objective(lambda m, _: m, jo.squared_error)
        >>> found = jo.covariance(mean, 2.0, (None, np.array([1.0, 2.0, 3.0])))
        >>> found.sample(lambda m: m * np.ones(3), jax.random.key(0), 100).shape
        (100, 3)
        """
        count, linear = require_count("count", count), _Linearised(fn, self._estimates)
        normal = jax.random.normal(key, (count, self._factor.shape[1]), linear.dtype)

        def draw(direction: Array) -> Any:
            return jax.tree.map(jnp.add, linear.value, linear.change(direction))

        directions = product(normal, jnp.asarray(self._factor.T, linear.dtype))
        return jax.lax.map(draw, directions, batch_size=min(count, linear.block))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "matrix"}

    def __repr__(self) -> str:
        estimates = self._estimates
        cells = zip(estimates.names, estimates.vector, np.linalg.norm(self._factor, axis=1), strict=True)
        rows = [("", "estimate", "standard error"), *((name, f"{x:.6g}", f"{error:.4g}") for name, x, error in cells)]
        flat = "" if self._flat is None else f", flat directions left out: {self._flat.dimensions}"
        title = f"Covariance({self.kind}, parameters: {len(rows) - 1}{flat})"
        if len(rows) > _SHOWN + 1:
            rows = [*rows[: _SHOWN // 2 + 1], ("...", "", ""), *rows[-_SHOWN // 2 :]]
        a, b, c = (max(map(len, column)) for column in zip(*rows, strict=True))
        return "\n".join([title, *(f"{name:{a}}  {x:>{b}}  {error:>{c}}".rstrip() for name, x, error in rows)])
