"""The data term of an objective: a model and its losses, on a whole batch or a chunk at a time."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.inputs.arrays import is_concrete, is_key
from jaxobj.inputs.conversion import is_sparse
from jaxobj.inputs.names import function_name
from jaxobj.inputs.trees import partition_floats
from jaxobj.inputs.types import Loss, Model, Numeric, PyTree
from jaxobj.numerics.sums import dot
from jaxobj.objectives.batch import Batch, Rows
from jaxobj.objectives.cleaning import finite_where_masked
from jaxobj.objectives.keys import move_streams_on, noting_draws, with_fresh_keys
from jaxobj.objectives.parts import Parts
from jaxobj.reduction.linear_head import LinearHead, is_head, with_logits
from jaxobj.reduction.reduce import loss_totals, weighted_entries
from jaxobj.reduction.tiles import Tiles
from jaxobj.reduction.totals import Extent, Totals
from jaxobj.reduction.weighting import live_in_any

Scales = Callable[[list[Extent]], Sequence[Numeric]]
"""What to multiply each reduced loss by."""


class Reduced(NamedTuple):
    scaled: Array  # Σ scale × loss
    losses: list[Array]
    extents: list[Extent]
    aux: Any


@dataclasses.dataclass(frozen=True)
class ModelLoss:
    model: Model
    loss: Loss | Parts
    reduction: str
    has_aux: bool
    axis_name: Hashable | None
    chunk_size: int | None = None
    cleans_inputs: bool = True
    unpack: Callable[[Any], object] | None = None

    @property
    def parts(self) -> Parts:
        return self.loss if isinstance(self.loss, Parts) else Parts((self.loss,))

    def cleaned_once(self, batch: Batch) -> tuple["ModelLoss", Batch]:
        """A data term and a batch for repeated use, with non-finite masked inputs replaced beforehand."""
        if self.chunk_size is not None:
            return self, batch
        inputs = finite_where_masked(batch.inputs, live_in_any(self.parts.weights(batch)))
        return dataclasses.replace(self, cleans_inputs=False), batch._replace(inputs=inputs)

    def reduced(self, params: PyTree, batch: Batch, kwargs: dict[str, Any], scales: Scales | None) -> Reduced:
        """The losses of the whole batch, across `axis_name` too. Only a lone loss may have no `scales`."""
        finishes = [functools.partial(loss_totals, loss) for loss in self.parts.losses]
        found, aux = self._run(finishes, params, batch, kwargs)
        if isinstance(found, Tiles) and scales is not None and len(finishes) > 1:
            return self._in_one_pass(found, scales)
        totals = self._across(found.totals() if isinstance(found, Tiles) else found)
        losses, extents = [x.reduced(self.reduction) for x in totals], [Extent(x.weight, x.shape) for x in totals]
        return Reduced(losses[0] if scales is None else dot(scales(extents), losses), losses, extents, aux)

    def _across(self, sums: Any) -> Any:
        return sums if self.axis_name is None else jax.lax.psum(sums, self.axis_name)

    def _in_one_pass(self, tiles: Tiles, scales: Scales) -> Reduced:
        """The divisors are known beforehand, so each chunk can form one gradient for all the losses."""
        extents = [Extent(self._across(weight), shape) for weight, shape in tiles.extents()]

        def reduced(sums: Sequence[Numeric]) -> list[Array]:
            return [Totals(jnp.asarray(x), *e).reduced(self.reduction) for x, e in zip(sums, extents, strict=True)]

        *sums, scaled = self._across(tiles.sums(reduced(scales(extents))))
        return Reduced(scaled, reduced(sums), extents, None)

    def entries(
        self, functions: Sequence[Sequence[Loss]], params: PyTree, batch: Batch, kwargs: dict[str, Any]
    ) -> list[list[Array]]:
        """w · f for each entry, with a list of functions f in place of each loss."""
        found, _ = self._run([functools.partial(weighted_entries, fs) for fs in functions], params, batch, kwargs)
        return found.values() if isinstance(found, Tiles) else found

    def loss_entries(self, params: PyTree, batch: Batch, kwargs: dict[str, Any]) -> list[Array]:
        """w · ℓ for each entry of each loss."""
        return [x for (x,) in self.entries([[loss] for loss in self.parts.losses], params, batch, kwargs)]

    def prediction(self, params: PyTree, inputs: PyTree, /, **kwargs: Any) -> Any:
        """The model's, without its aux, and with any `LinearHead` as logits."""
        output = self.model(params, inputs, **kwargs)
        return with_logits(output[0] if self.has_aux else output)

    def followed_by(self, change: Callable[[Any], PyTree]) -> "ModelLoss":
        """The same losses of `change(prediction)`, which is called once for the whole batch."""

        def model(*args: Any, **kwargs: Any) -> PyTree:
            return change(self.prediction(*args, **kwargs))

        return dataclasses.replace(self, model=model, has_aux=False, chunk_size=None)

    def _predict(self, params: PyTree, inputs: PyTree, weights: list[Any], kwargs: dict[str, Any]) -> tuple:
        inputs = finite_where_masked(inputs, live_in_any(weights)) if self.cleans_inputs else inputs
        try:
            output = self.model(params, inputs, **kwargs)
        except Exception as error:
            error.add_note(_about_the_call(self.model, params, kwargs))
            raise
        if not self.has_aux:
            return self.parts.predictions(output), None
        if not isinstance(output, tuple) or isinstance(output, LinearHead) or len(output) != 2:
            raise TypeError(
                f"With has_aux=True the model must return (prediction, aux), not a {type(output).__name__}."
            )
        return self.parts.predictions(output[0]), output[1]

    def _finished(self, finishes: Sequence[Callable], predictions: list, targets: PyTree, weights: list) -> list[Any]:
        results = []
        for k, args in enumerate(zip(predictions, self.parts.split("the targets", targets), weights, strict=True)):
            try:
                results.append(finishes[k](*args))
            except Exception as error:
                if self.parts.names is not None:
                    error.add_note(f"This is about the loss {self.parts.names[k]!r}.")
                raise
        return results

    def _run(
        self, finishes: Sequence[Callable], params: PyTree, batch: Batch, kwargs: dict[str, Any]
    ) -> tuple[list[Any] | Tiles, Any]:
        """`finish(prediction, target, weights)` for each loss, or the tiles of that, and the model's aux."""
        weights = self.parts.weights(batch)
        if self.chunk_size is not None:
            rows = Rows.of(Batch(batch.inputs, batch.targets), self.chunk_size)
            if rows.count:
                return self._chunks(finishes, params, rows, weights, kwargs), None
        predictions, aux = self._predict(params, batch.inputs, weights, kwargs)
        return self._finished(finishes, predictions, batch.targets, weights), aux

    def _chunks(self, finishes: Sequence[Callable], params: PyTree, rows: Rows, weights: list, kwargs: dict) -> Tiles:
        if any(map(is_sparse, rows.arrays)):
            raise TypeError(
                "chunked cannot cut a sparse matrix, since the number of entries in a chunk is not known in advance. "
                "Use the objective unchunked, which keeps the matrix sparse."
            )
        floats, others = partition_floats(params)
        predicted, draws = [], []

        def on_chunk(floats: list[Array], chunk: list[Array], weights: list, i: Array) -> list[Any]:
            inputs, targets, *_ = rows.others.combine(chunk)
            fresh, keywords = with_fresh_keys(others.combine(floats), kwargs, i)
            (predictions, _), drew = noting_draws(
                lambda: self._predict(fresh, inputs, weights, keywords), (fresh, keywords)
            )
            predicted.append(_shapes_for(rows.count, predictions))
            draws.append(drew)
            return self._finished(finishes, predictions, targets, weights)

        assert self.chunk_size is not None
        tiles = Tiles(on_chunk, floats, list(map(jnp.asarray, rows.arrays)), weights, self.chunk_size)
        if any(draws):
            move_streams_on((params, kwargs))
        targets = rows.whole().targets
        if is_concrete(targets):  # Inside the loop they are traced, so a bad one would give NaN and no reason.
            jax.eval_shape(lambda predictions: self._finished(finishes, predictions, targets, weights), predicted[0])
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

    def of(x: Any) -> Any:
        if is_head(x):
            return jax.tree.map(lambda x: struct(x, False), x)._replace(hidden=struct(x.hidden))
        return struct(x)

    return jax.tree.map(of, prediction, is_leaf=is_head)
