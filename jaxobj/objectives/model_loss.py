"""The data term of an objective: a model and a loss, on a whole batch or a chunk at a time."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.inputs.arrays import is_concrete, is_key
from jaxobj.inputs.conversion import is_sparse
from jaxobj.inputs.names import function_name
from jaxobj.inputs.trees import partition_floats
from jaxobj.inputs.types import AnyArray, Loss, Model, PyTree
from jaxobj.objectives.batch import Batch, Rows
from jaxobj.objectives.cleaning import finite_where_masked
from jaxobj.objectives.keys import move_streams_on, noting_draws, with_fresh_keys
from jaxobj.reduction.linear_head import LinearHead
from jaxobj.reduction.reduce import loss_totals, weighted_entries
from jaxobj.reduction.tiles import Tiles
from jaxobj.reduction.totals import Totals
from jaxobj.reduction.weighting import entry_weights


@dataclasses.dataclass(frozen=True)
class ModelLoss:
    model: Model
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

    def totals(self, params: PyTree, batch: Batch, kwargs: dict[str, Any]) -> tuple[Totals, Any]:
        """This device's weighted sum and weight, and the model's aux."""
        return self._run(loss_totals, Tiles.totals, params, batch, kwargs)

    def entries(self, params: PyTree, batch: Batch, kwargs: dict[str, Any]) -> Array:
        """w · ℓ for each entry of the loss."""
        return self._run(weighted_entries, Tiles.values, params, batch, kwargs)[0]

    def _predict(self, params: PyTree, inputs: PyTree, weights: AnyArray | None, kwargs: dict[str, Any]) -> tuple:
        inputs = finite_where_masked(inputs, weights) if self.cleans_inputs else inputs
        try:
            output = self.model(params, inputs, **kwargs)
        except Exception as error:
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
        self, finish: Callable, gather: Callable, params: PyTree, batch: Batch, kwargs: dict[str, Any]
    ) -> tuple[Any, Any]:
        weights = entry_weights(batch.mask, batch.weight)
        if self.chunk_size is not None:
            rows = Rows.of(Batch(batch.inputs, batch.targets), self.chunk_size)
            if rows.count:
                return gather(self._chunks(finish, params, rows, weights, kwargs)), None
        prediction, aux = self._predict(params, batch.inputs, weights, kwargs)
        return finish(self.loss, prediction, batch.targets, weights), aux

    def _chunks(self, finish: Callable, params: PyTree, rows: Rows, weights: AnyArray | None, kwargs: dict) -> Tiles:
        if any(map(is_sparse, rows.arrays)):
            raise TypeError(
                "chunked cannot cut a sparse matrix, since the number of entries in a chunk is not known in advance. "
                "Use the objective unchunked, which keeps the matrix sparse."
            )
        floats, others = partition_floats(params)
        predicted, draws = [], []

        def on_chunk(floats: list[Array], chunk: list[Array], weights: Array | None, i: Array) -> Any:
            inputs, targets, *_ = rows.others.combine(chunk)
            fresh, keywords = with_fresh_keys(others.combine(floats), kwargs, i)
            (prediction, _), drew = noting_draws(
                lambda: self._predict(fresh, inputs, weights, keywords), (fresh, keywords)
            )
            predicted.append(_shapes_for(rows.count, prediction))
            draws.append(drew)
            return finish(self.loss, prediction, targets, weights)

        assert self.chunk_size is not None
        tiles = Tiles(on_chunk, floats, list(map(jnp.asarray, rows.arrays)), weights, self.chunk_size)
        if any(draws):
            move_streams_on((params, kwargs))
        targets = rows.whole().targets
        if is_concrete(targets):  # Inside the loop they are traced, so a bad one would give NaN and no reason.
            jax.eval_shape(lambda prediction: finish(self.loss, prediction, targets, weights), predicted[0])
        return tiles


def _about_the_call(model: Callable, params: PyTree, kwargs: dict[str, Any]) -> str:
    """How a model that failed was called, and the usual mistakes that this could show."""
    keywords = "".join(f", {name}=..." for name in kwargs)
    note = f"jaxobj called the model as {function_name(model)}(params, inputs{keywords})."
    note += " A table reaches it as one array, so pass a dict of its columns to read them by name."
    if kwargs:
        note += (
            " Other keywords go to the model whole, so what has a value for each row goes in the inputs, as a tuple "
            "or a dict. Masks and weights go in jo.Batch(inputs, targets, mask, weight)."
        )
    if any(map(is_key, jax.tree.leaves(kwargs))):
        note += (
            " In fit, evaluate and chunked, a uint32 keyword with the shape of raw PRNG keys arrives as keys of the "
            "kind that jax.random.key makes. Give data another dtype."
        )
    if type(params).__module__.startswith("jaxobj."):
        note += f" params is a {type(params).__name__}: pass its .params."
    if str(getattr(getattr(model, "func", model), "__module__", "")).startswith(("jaxobj.losses", "optax.losses")):
        note += " That is a loss, and the order is jo.objective(model, loss)."
    return note


def _shapes_for(count: int, prediction: PyTree) -> PyTree:
    """The shapes that a chunk's prediction would have for `count` rows."""

    def struct(x: Any, by_row: bool = True) -> Any:
        shape = jnp.shape(x)
        return jax.ShapeDtypeStruct((count, *shape[1:]) if by_row and shape else shape, jnp.result_type(x))

    if isinstance(prediction, LinearHead):
        return LinearHead(struct(prediction.hidden), *jax.tree.map(lambda x: struct(x, False), prediction[1:]))
    return jax.tree.map(struct, prediction)
