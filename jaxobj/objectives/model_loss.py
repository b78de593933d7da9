"""The data term of an objective: a model and a loss, on a whole batch or a chunk at a time."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.inputs.arrays import Tree, is_concrete
from jaxobj.inputs.names import function_name
from jaxobj.inputs.trees import split_floats
from jaxobj.objectives.batch import Batch, split_rows, with_arrays
from jaxobj.objectives.cleaning import finite_where_masked
from jaxobj.objectives.keys import with_fresh_keys
from jaxobj.reduction.entries import Loss
from jaxobj.reduction.linear_head import LinearHead
from jaxobj.reduction.reduce import loss_totals, weighted_entries
from jaxobj.reduction.tiles import Tiles
from jaxobj.reduction.totals import Totals
from jaxobj.reduction.weights import entry_weights


@dataclasses.dataclass(frozen=True)
class ModelLoss:
    model: Callable[..., Any]
    loss: Loss
    reduction: str
    has_aux: bool
    axis_name: Hashable | None
    chunk_size: int | None = None
    cleans_inputs: bool = True

    def cleaned_once(self, batch: Batch) -> tuple["ModelLoss", Batch]:
        """A data term and a batch for repeated use, with non-finite masked inputs replaced beforehand."""
        if self.chunk_size is not None:
            return self, batch
        inputs = finite_where_masked(batch.inputs, entry_weights(batch.mask, batch.weight))
        return dataclasses.replace(self, cleans_inputs=False), batch._replace(inputs=inputs)

    def totals(self, params: Tree, batch: Batch, kwargs: dict[str, Any]) -> tuple[Totals, Any]:
        """This device's weighted sum and weight, and the model's aux."""
        return self._run(loss_totals, Tiles.totals, params, batch, kwargs)

    def entries(self, params: Tree, batch: Batch, kwargs: dict[str, Any]) -> Array:
        """w · ℓ for each entry of the loss."""
        return self._run(weighted_entries, Tiles.values, params, batch, kwargs)[0]

    def _predict(self, params: Tree, inputs: Tree, weights: Array | None, kwargs: dict[str, Any]) -> tuple:
        inputs = finite_where_masked(inputs, weights) if self.cleans_inputs else inputs
        try:
            output = self.model(params, inputs, **kwargs)
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            error.add_note(_about_the_call(self.model, params, kwargs))
            raise
        if not self.has_aux:
            return output, None
        if not isinstance(output, tuple) or isinstance(output, LinearHead) or len(output) != 2:
            raise TypeError(
                f"With has_aux=True the model must return (prediction, aux), not a {type(output).__name__}."
            )
        return output

    def _run(
        self, finish: Callable, gather: Callable, params: Tree, batch: Batch, kwargs: dict[str, Any]
    ) -> tuple[Any, Any]:
        weights = entry_weights(batch.mask, batch.weight)
        if self.chunk_size is not None:
            batch = with_arrays(batch)
            rows, rest = split_rows(batch[:2])
            if len(rows[0]):
                return gather(self._chunks(finish, params, rows, rest.join, weights, kwargs)), None
        prediction, aux = self._predict(params, batch.inputs, weights, kwargs)
        return finish(self.loss, prediction, batch.targets, weights), aux

    def _chunks(
        self, finish: Callable, params: Tree, rows: list, join: Callable, weights: Array | None, kwargs: dict
    ) -> Tiles:
        floats, rest = split_floats(params)
        predicted = []

        def on_chunk(floats: list[Array], chunk: list[Array], weights: Array | None, i: Array) -> Any:
            inputs, targets = join(chunk)
            params, keywords = with_fresh_keys(rest.join(floats), kwargs, i)
            prediction, _ = self._predict(params, inputs, weights, keywords)
            predicted.append(_shapes_for(len(rows[0]), prediction))
            return finish(self.loss, prediction, targets, weights)

        assert self.chunk_size is not None
        tiles = Tiles(on_chunk, floats, list(map(jnp.asarray, rows)), weights, self.chunk_size, live_only=False)
        targets = join(rows)[1]
        if is_concrete(targets):  # Inside the loop they are traced, so a bad one would give NaN and no reason.
            jax.eval_shape(lambda prediction: finish(self.loss, prediction, targets, weights), predicted[0])
        return tiles


def _about_the_call(model: Callable, params: Tree, kwargs: dict[str, Any]) -> str:
    """How a model that failed was called, and the usual mistakes that this could show."""
    keywords = "".join(f", {name}=..." for name in kwargs)
    note = f"jaxobj called the model as {function_name(model)}(params, inputs{keywords})."
    if kwargs:
        note += " Other keywords go to the model. Masks and weights go in jo.Batch(inputs, targets, mask, weight)."
    if type(params).__module__.startswith("jaxobj."):
        note += f" params is a {type(params).__name__}: pass its .params."
    if str(getattr(getattr(model, "func", model), "__module__", "")).startswith(("jaxobj.losses", "optax.losses")):
        note += " That is a loss, and the order is jo.objective(model, loss)."
    return note


def _shapes_for(count: int, prediction: Tree) -> Tree:
    """The shapes that a chunk's prediction would have for `count` rows."""

    def struct(x: Any, by_row: bool = True) -> jax.ShapeDtypeStruct:
        shape = jnp.shape(x)
        return jax.ShapeDtypeStruct((count, *shape[1:]) if by_row and shape else shape, jnp.result_type(x))

    if isinstance(prediction, LinearHead):
        return LinearHead(struct(prediction.hidden), *jax.tree.map(lambda x: struct(x, False), prediction[1:]))
    return jax.tree.map(struct, prediction)
