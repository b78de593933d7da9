"""An objective on one batch, as a function of a flat vector."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import Tree, promoted
from jaxobj.inputs.trees import split_floats
from jaxobj.objectives.model_loss import ModelLoss
from jaxobj.objectives.objective import Objective
from jaxobj.penalties.penalty import Penalty
from jaxobj.penalties.shrinkage import Shrinkage

_PROBES, _ROUNDS = 8, 12


class Problem:
    def __init__(self, objective: Objective, params: Tree, batch: Any, kwargs: dict[str, Any]) -> None:
        floats, self._rest = split_floats(params)
        if isinstance(objective.data, ModelLoss):
            data, batch = objective.data.cleaned_once(batch)
            objective = Objective(data, objective.penalty)
        self._objective, self._batch, self._kwargs = objective, batch, kwargs
        self._like = [promoted(x)[0] for x in floats]
        self.start = jnp.concatenate([x.ravel() for x in promoted(*floats)])
        self.eps = max(float(jnp.finfo(x.dtype).eps) for x in self._like)
        penalties = objective.penalty.per_leaf(self._rest.join(promoted(*floats)))
        self._penalties = [penalties[i] for i in self._rest.places]

    def _pieces(self, w: Array) -> list[Array]:
        pieces = jax.lax.split(w, [x.size for x in self._like])
        return [piece.reshape(x.shape) for piece, x in zip(pieces, self._like, strict=True)]

    def params(self, w: Array) -> Tree:
        return self._rest.join(self.floats(w))

    def floats(self, w: Array) -> list[Array]:
        return [piece.astype(x.dtype) for piece, x in zip(self._pieces(w), self._like, strict=True)]

    def _value(self, objective: Objective, w: Array) -> Array:
        return objective.total(objective.terms(self.params(w), self._batch, **self._kwargs)).astype(w.dtype)

    def value_and_gradient(self, w: Array) -> tuple[Array, Array]:
        """Of the whole objective, with the slope of each kink of the penalty taken as 0."""
        return jax.value_and_grad(functools.partial(self._value, self._objective))(w)

    def each(self, fn: Callable[..., Array], *vectors: Array) -> Array:
        """`fn(penalty, *arrays)` on each leaf's part of the vectors, as a vector."""
        parts = zip(self._penalties, *map(self._pieces, vectors), strict=True)
        return jnp.concatenate([jnp.broadcast_to(fn(*part), part[1].shape).ravel() for part in parts])

    def residual(self, w: Array, gradient: Array) -> Array:
        return self.each(Shrinkage.residual, w, gradient)

    def curvature(self, w: Array, needed: Array | bool = True) -> Array:
        """About the diagonal of the Hessian, and 0 where there is none.

        It is the scaling that gives the Hessian's rows unit length (Ruiz's method), from random probes. Unlike
        a direct estimate, that holds up when correlated features differ in scale by many orders.
        """
        # Without the strengths, a vmap over them does this work once.
        smooth = Objective(self._objective.data, Penalty(functions=self._objective.penalty.functions))
        gradient = jax.grad(functools.partial(self._value, smooth))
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
        ridge = self.each(lambda penalty, x: jnp.zeros_like(x) if penalty.l2 is None else 2 * penalty.l2, w)
        return jnp.where(curved, 1 / (scale * scale), 0) + ridge
