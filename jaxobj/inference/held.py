"""The losses of a chunk of rows, as a function of the selected arrays."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.inference.stream import as_batch_of
from jaxobj.inputs.trees import Others, copied
from jaxobj.objectives.model_loss import ModelLoss


class Held(NamedTuple):
    """All that a chunk's losses depend on, besides the chunk and the selected arrays."""

    data: ModelLoss
    params: Others
    batch: Others
    kwargs: dict[str, Any]

    def prediction(self, floats: list[Array], chunk: list[Any]) -> Any:
        inputs = as_batch_of(self.batch, chunk).inputs
        return self.data.prediction(self.params.combine(floats), inputs, **copied(self.kwargs))

    def entries(self, floats: list[Array], chunk: list[Any]) -> list[Array]:
        return self.data.loss_entries(self.params.combine(floats), as_batch_of(self.batch, chunk), copied(self.kwargs))

    def values(self, floats: list[Array], chunk: list[Any], factors: Array) -> Array:
        """Each row's part of the objective."""
        rows = [x.sum(tuple(range(1, x.ndim))) for x in self.entries(floats, chunk)]
        return functools.reduce(jnp.add, [factors[k].astype(x.dtype) * x for k, x in enumerate(rows)])

    def gradient(self, floats: list[Array], chunk: list[Any], factors: Array, is_new: Array) -> tuple[list, Array]:
        def total(floats: list[Array]) -> tuple[Array, Array]:
            values = self.values(floats, chunk, factors)
            return jnp.where(is_new, values, 0).sum(), values

        return jax.grad(total, has_aux=True)(floats)
