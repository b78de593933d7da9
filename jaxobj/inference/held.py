"""The losses of a chunk of rows, as a function of the selected arrays."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.inference.stream import as_batch_of
from jaxobj.inputs.trees import Others
from jaxobj.objectives.model_loss import ModelLoss
from jaxobj.reduction.linear_head import with_logits


class Held(NamedTuple):
    """All that a chunk's losses depend on, besides the chunk and the selected arrays."""

    data: ModelLoss
    params: Others
    batch: Others
    kwargs: dict[str, Any]

    def keywords(self) -> dict[str, Any]:
        return jax.tree.map(lambda x: x, self.kwargs)  # a copy, whose NNX streams the model may draw from

    def prediction(self, *args: Any, **kwargs: Any) -> Any:
        """The model's, without its aux, and with any `LinearHead` as logits."""
        output = self.data.model(*args, **kwargs)
        return with_logits(output[0] if self.data.has_aux else output)

    def entries(self, floats: list[Array], chunk: list[Any]) -> list[Array]:
        functions = [[loss] for loss in self.data.parts.losses]
        params, batch = self.params.combine(floats), as_batch_of(self.batch, chunk)
        return [x for (x,) in self.data.entries(functions, params, batch, self.keywords())]

    def values(self, floats: list[Array], chunk: list[Any], factors: Array) -> Array:
        """Each row's part of the objective."""
        rows = [x.sum(tuple(range(1, x.ndim))) for x in self.entries(floats, chunk)]
        return functools.reduce(jnp.add, [factors[k].astype(x.dtype) * x for k, x in enumerate(rows)])

    def gradient(self, floats: list[Array], chunk: list[Any], factors: Array, is_new: Array) -> tuple[list, Array]:
        def total(floats: list[Array]) -> tuple[Array, Array]:
            values = self.values(floats, chunk, factors)
            return jnp.where(is_new, values, 0).sum(), values

        return jax.grad(total, has_aux=True)(floats)
