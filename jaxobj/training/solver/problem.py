"""An objective on one batch, as a function of a flat vector."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import promoted
from jaxobj.penalties.interface import Combined
from jaxobj.penalties.placed import Placed

_PROBES, _ROUNDS = 8, 12

Smooth = Callable[[list[Array]], tuple[Array, list[Array]]]
"""The value and gradient of an objective, less the summands of its penalty."""


def with_penalty(smooth: Smooth, penalty: Placed, floats: list[Array]) -> tuple[Array, list[Array]]:
    """The value and gradient of the sum, with the slope at each of the penalty's kinks taken as 0."""
    value, gradient = smooth(floats)
    if not penalty.kinds:
        return value, gradient
    cost, slopes = jax.value_and_grad(penalty.value)(floats)
    return jnp.add(*promoted(value, cost)), list(map(jnp.add, gradient, slopes))


class Problem:
    def __init__(self, smooth: Smooth, penalty: Placed, floats: list[Array]) -> None:
        self._smooth, self._penalty, self._like = smooth, penalty, floats
        self.start = self._joined(floats)
        self.eps = max(float(jnp.finfo(x.dtype).eps) for x in floats)
        self._kinked = penalty.kinked.per_leaf(promoted(*floats))

    @staticmethod
    def _joined(floats: list[Array]) -> Array:
        return jnp.concatenate([x.ravel() for x in promoted(*floats)])

    def _pieces(self, w: Array) -> list[Array]:
        pieces = jax.lax.split(w, [x.size for x in self._like])
        return [piece.reshape(x.shape) for piece, x in zip(pieces, self._like, strict=True)]

    def floats(self, w: Array) -> list[Array]:
        return [piece.astype(x.dtype) for piece, x in zip(self._pieces(w), self._like, strict=True)]

    def value_and_gradient(self, w: Array) -> tuple[Array, Array]:
        value, gradient = with_penalty(self._smooth, self._penalty, self.floats(w))
        return value.astype(w.dtype), self._joined(gradient)

    def each(self, fn: Callable[..., Array], *vectors: Array) -> Array:
        """`fn(penalty, *arrays)` on each leaf's part of the vectors, as a vector. The penalty is the kinked part."""
        parts = zip(*map(self._pieces, vectors), strict=True)
        return jnp.concatenate([fn(self._kinked.get(i, Combined()), *part).ravel() for i, part in enumerate(parts)])

    def residual(self, w: Array, gradient: Array) -> Array:
        return self.each(lambda penalty, *arrays: penalty.residual(*arrays), w, gradient)

    def curvature(self, w: Array, needed: Array | bool = True) -> Array:
        """About the diagonal of the Hessian, and 0 where there is none.

        It is the scaling that gives the Hessian's rows unit length (Ruiz's method), from random probes. Unlike
        a direct estimate, that holds up when correlated features differ in scale by many orders.
        """

        def gradient(w: Array) -> Array:  # Without the strengths, a vmap over them does this work once.
            return self._joined(self._smooth(self.floats(w))[1])

        probes = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), (_PROBES, w.size))

        def refine(state: tuple) -> tuple:
            rounds, scale, _, _ = state
            rows = jax.vmap(lambda v: scale * jax.jvp(gradient, (w,), (scale * v.astype(w.dtype),))[1])(probes)
            length = jnp.sqrt((rows * rows).mean(0))
            curved = (length > 0) & (length < jnp.inf)
            length = jnp.where(curved, length, 1)
            return rounds + 1, scale * jax.lax.rsqrt(length), curved, jnp.abs(jnp.log(length)).max() > 2

        start = (0, jnp.ones_like(w), jnp.zeros_like(w, bool), jnp.asarray(needed))
        _, scale, curved, _ = jax.lax.while_loop(lambda s: s[3] & (s[0] < _ROUNDS), refine, start)
        ridge = jax.grad(lambda w: self._penalty.smooth.value(self.floats(w)))  # Its Hessian is diagonal.
        return jnp.where(curved, 1 / (scale * scale), 0) + jax.jvp(ridge, (w,), (jnp.ones_like(w),))[1]
