"""A data term plus a penalty, as one function of `(params, batch)`."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import is_concrete, is_floating, promoted
from jaxobj.inputs.conversion import as_array, headers_of, in_native_order, require_same_order
from jaxobj.inputs.domains import Domain, require_count
from jaxobj.inputs.names import function_name, shown
from jaxobj.inputs.results import extensible
from jaxobj.inputs.types import ArrayLike, Loss, Model, Numeric, ObjectiveFunction, PenaltyFunction, PyTree
from jaxobj.objectives.batch import as_batch, as_given
from jaxobj.objectives.loaders import unpacked
from jaxobj.objectives.model_loss import ModelLoss
from jaxobj.objectives.parts import Parts
from jaxobj.penalties.penalty import Penalty, as_penalty
from jaxobj.sharding import varying, varying_axes
from jaxobj.tracing.programs import trace


@extensible
class Terms(NamedTuple):
    """The parts of an objective's value, from `Objective.terms`.

    Attributes:
        loss: the reduced loss, a scalar. With several losses, their scaled sum.
        penalty: the penalty's value, a scalar.
        weight: Σ w, or with several losses a dict of them by name. None for an objective made by `penalized`.
        aux: the model's second result under `has_aux`, or None.
        losses: with several losses, each one unscaled, by name. Otherwise None.

    >>> ridge = jo.objective(lambda w, x: x @ w, jo.squared_error, penalty=jo.l2(2.0))
    >>> terms = ridge.terms(np.ones(2), (np.eye(2), np.zeros(2)))
    >>> float(terms.loss), float(terms.penalty)
    (1.0, 4.0)
    """

    loss: Array
    penalty: Array
    weight: Any
    aux: Any
    losses: dict[str, Array] | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Objective:
    """`objective(params, batch, **model_kwargs) -> scalar`. Made by `objective`, `penalized` or `chunked`.

    Args:
        params: the model's parameters, as any pytree.
        batch: `(inputs, targets)`, a `Batch`, or what `unpack` turns into one.
        **model_kwargs: passed to the model whole.

    Returns: the reduced loss plus the penalty, or with `has_aux` the pair of that and the model's aux.

    >>> line = jo.objective(lambda w, x, shift: w * x + shift, jo.squared_error)
    >>> float(jax.grad(line)(1.0, (2.0, 0.0), shift=1.0))
    12.0
    """

    data: ModelLoss | ObjectiveFunction = dataclasses.field(metadata={"static": True})
    penalty: Penalty
    scales: tuple[Numeric, ...] | None = None  # one for each of several losses

    def __call__(self, params: PyTree, batch: object, **model_kwargs: Any) -> Any:
        terms = self.terms(params, batch, **model_kwargs)
        value = self.total(terms)
        return (value, terms.aux) if isinstance(self.data, ModelLoss) and self.data.has_aux else value

    def terms(self, params: PyTree, batch: object, **model_kwargs: Any) -> Terms:
        """The reduced loss, the penalty, the total weight and the model's aux, apart.

        Args:
            params, batch, **model_kwargs: as for calling the objective.

        Returns: the `Terms`.

        >>> float(jo.objective(lambda w, x: w * x, jo.squared_error).terms(1.0, (np.ones(2), np.zeros(2))).weight)
        2.0
        """
        params = in_native_order(params)
        if not isinstance(data := self.data, ModelLoss):
            loss = data(params, batch, **model_kwargs)
            if isinstance(loss, tuple) or np.ndim(loss):
                raise ValueError(f"{function_name(data)} must return one scalar. Reduce its result.")
            loss, penalty = promoted(loss, self.penalty(params))
            return Terms(loss, penalty, None, None)
        batch, scales = as_batch(unpacked(data.unpack, batch), model_kwargs), self.scales
        loss, losses, extents, aux = data.reduced(
            params, batch, keywords_for(model_kwargs), None if scales is None else lambda _: scales
        )
        if data.axis_name is not None:
            loss, *losses = (varying(x, _copied_along(params, data.axis_name)) for x in (loss, *losses))
        loss, penalty = promoted(loss, self.penalty(params))
        weight = data.parts.named([extent.weight for extent in extents])
        return Terms(loss, penalty, weight, aux, None if scales is None else data.parts.named(losses))

    def total(self, terms: Terms) -> Array:
        """The value of the objective, from its terms."""
        return terms.loss if self.penalty.is_empty else terms.loss + terms.penalty

    def __repr__(self) -> str:
        if not isinstance(self.data, ModelLoss):
            return f"penalized({function_name(self.data)}, {self.penalty})"
        data, parts = self.data, self.data.parts

        def listed(texts: Iterable[str]) -> str:
            if parts.names is None:
                return "".join(texts)
            return "{" + ", ".join(f"{name!r}: {text}" for name, text in zip(parts.names, texts, strict=True)) + "}"

        items = [function_name(data.model), listed(map(function_name, parts.losses))]
        scales = list(map(shown, self.scales or ()))
        items += [f"scale={listed(scales)}"] if set(scales) - {"1"} else []
        items += [] if self.penalty.is_empty else [f"penalty={self.penalty}"]
        defaults = {"reduction": "mean", "has_aux": False, "axis_name": None}
        items += [f"{key}={getattr(data, key)!r}" for key, usual in defaults.items() if getattr(data, key) != usual]
        items += [] if data.unpack is None else [f"unpack={function_name(data.unpack)}"]
        text = f"objective({', '.join(items)})"
        return text if data.chunk_size is None else f"chunked({text}, {data.chunk_size})"


def _copied_along(params: PyTree, axis_name: Hashable) -> frozenset:
    """Those of the named axes along which `shard_map` types the parameters as one copy per device.

    The value is typed likewise, so that the mean of the copies' gradients is the global one.
    """
    names = frozenset(axis_name if isinstance(axis_name, tuple) else [axis_name])
    found = {varying_axes(x) & names for x in jax.tree.leaves(params) if is_floating(x)}
    if len(found) > 1:
        raise ValueError(
            f"Only some of the parameters vary along {axis_name!r}. With axis_name, every device holds all of "
            "them: replicate them with in_specs=P(). To shard parameters, use jit without axis_name."
        )
    return found.pop() if found else frozenset()


def objective(
    model: Model,
    loss: Loss | Mapping[str, Loss],
    *,
    scale: Mapping[str, ArrayLike] | None = None,
    penalty: PenaltyFunction | None = None,
    unpack: Callable[[Any], object] | None = None,
    reduction: str = "mean",
    has_aux: bool = False,
    axis_name: Hashable | None = None,
) -> Objective:
    """A model's reduced loss plus a penalty, as one function of the parameters and a batch.

    Args:
        model: `model(params, inputs, **model_kwargs) -> prediction`, called on the whole batch.
        loss: `loss(prediction, target)`, with a value for each entry, or a dict of losses. Then the prediction and
            the targets are dicts under the same names, and each loss is reduced by itself.
        scale: for a dict of losses, a scalar by name, 1 by default. The value is Σ scale × loss + penalty.
        penalty: a `Penalty`, or any function `params -> scalar`.
        unpack: turns a batch of any form into `(inputs, targets)` or a `Batch`.
        reduction: "mean" or "sum", as in `reduce_loss`.
        has_aux: whether the model returns `(prediction, aux)`. The objective then returns `(scalar, aux)`.
        axis_name: a named axis that the batch is spread over. The value is that of the whole batch, and
            `jax.lax.pmean(grads, axis_name)` is its gradient.

    Returns: an `Objective`.

    >>> ridge = jo.objective(lambda w, x: x @ w, jo.squared_error, penalty=jo.l2(0.5))
    >>> float(ridge(np.ones(2), (np.eye(2), np.zeros(2))))
    2.0
    """
    if reduction not in ("mean", "sum"):
        raise ValueError(
            f'An objective is a scalar, so reduction must be "mean" or "sum", but is {reduction!r}. For a value '
            'per example, use jo.reduce_loss(..., reduction="none").'
        )
    parts = Parts(tuple(loss.values()), tuple(loss)) if isinstance(loss, Mapping) else Parts((loss,))
    if not parts.losses or not all(map(callable, (model, *parts.losses))):
        raise TypeError(
            "model and loss must be functions: model(params, inputs) and loss(prediction, target). Several losses go "
            "in a dict by name."
        )
    if unpack is not None and not callable(unpack):
        raise TypeError('unpack must be a function of a batch, such as lambda b: (b["image"], b["label"]).')
    if parts.names is None and scale is not None:
        raise ValueError("scale weighs several losses against each other. Pass loss as a dict by name, or no scale.")
    data = ModelLoss(model, parts.losses[0] if parts.names is None else parts, reduction, has_aux, axis_name)
    scales = None if parts.names is None else tuple(map(_scale, parts.names, parts.split("scale", scale, 1.0)))
    return Objective(dataclasses.replace(data, unpack=unpack), as_penalty(penalty), scales)


def _scale(name: str, given: ArrayLike) -> Numeric:
    x = as_array(f"scale[{name!r}]", given)
    if np.ndim(x):
        raise ValueError(f"scale[{name!r}] must be a scalar, but has shape {np.shape(x)}. To weigh rows, use weight=.")
    Domain(lambda x: abs(x) < np.inf, "finite").require(f"scale[{name!r}]", x)
    return float(x) if is_concrete(x) else x


def penalized(fn: ObjectiveFunction, penalty: PenaltyFunction | None) -> Objective:
    """An objective from a scalar function that you already have.

    Args:
        fn: `fn(params, batch) -> scalar`, which gets each batch untouched, or an `Objective`.
        penalty: a `Penalty`, or any function `params -> scalar`, to add to it.

    Returns: an `Objective`. That of a plain function has no Σ w, so `chunked`, `accumulate` and `evaluate` refuse it.

    >>> float(jo.penalized(lambda w, batch: w.sum(), jo.l1(1.0))(np.ones(2), None))
    4.0
    """
    if isinstance(fn, Objective):
        return dataclasses.replace(fn, penalty=fn.penalty + as_penalty(penalty))
    if not callable(fn):
        raise TypeError(f"An objective is a function (params, batch) -> scalar, but got a {type(fn).__name__}.")
    return Objective(fn, as_penalty(penalty))


def model_loss_of(objective: Objective, user: str) -> ModelLoss:
    """The objective's model and loss, for a `user` that must add up sums and weights."""
    if not isinstance(objective, Objective) or not isinstance(objective.data, ModelLoss):
        raise ValueError(
            f"{user} needs the total weight of each batch, which a plain function or jo.penalized does not "
            "have. Build the objective with jo.objective(model, loss)."
        )
    return objective.data


def scales_on_host(objective: Objective) -> np.ndarray:
    """Each loss's scale, which is 1 for a lone loss."""
    return np.array(objective.scales or [1.0], np.float64)


def unpack_of(objective: Objective) -> Callable[[Any], object] | None:
    return objective.data.unpack if isinstance(objective.data, ModelLoss) else None


def batch_for(objective: Objective, batch: object, beside: PyTree, *, is_sample: bool = True) -> Any:
    """The batch in a form that `jit` takes unharmed. That of a plain function keeps its structure, lists included."""
    if isinstance(objective.data, ModelLoss):
        return as_batch(unpacked(objective.data.unpack, batch), beside, is_sample=is_sample)
    require_same_order(batch, beside)
    return as_given("batch", batch, is_sample=is_sample)


def keywords_for(model_kwargs: dict[str, Any]) -> dict[str, Any]:
    """The model's keyword arguments, likewise."""
    return as_given("keywords", model_kwargs)


def batches_for(objective: Objective, batches: Iterable, keywords: PyTree) -> Iterator:
    """`batch_for` each. A loader may refill its arrays while JAX still reads them, so those are copied."""
    if inspect.isroutine(batches):
        raise TypeError(f"The data is the function {function_name(batches)}. Call it, and pass the batches it gives.")
    is_loader = not isinstance(batches, list | tuple)
    headers = None
    for given in batches:
        given = unpacked(unpack_of(objective), given)
        batch = batch_for(objective, given, (keywords, headers), is_sample=headers is None)
        headers = headers_of(given) if headers is None else headers
        yield jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, batch) if is_loader else batch


def check_batch(objective: Objective, params: PyTree, batch: object, model_kwargs: dict[str, Any]) -> None:
    """Raise what calling the objective would about the batch's concrete values, without computing it."""
    trace(lambda params, kwargs: objective.terms(params, batch, **kwargs).loss, fixed=(params, model_kwargs))


def chunked(objective: Objective, size: int) -> Objective:
    """The same objective, a few rows at a time, in memory that does not grow with the batch.

    Each chunk gets its own fold of any PRNG key among the keyword arguments.

    Args:
        objective: from `jo.objective`, without `has_aux`. Rows must be independent in its model and its loss, and
            on the first axis of every array in the batch.
        size: the most rows in a chunk.

    Returns: an `Objective` with the same value and derivatives.

    >>> whole = jo.objective(lambda w, x: w * x, jo.squared_error)
    >>> float(jo.chunked(whole, 2)(1.0, (np.arange(5.0), np.zeros(5))))
    6.0
    """
    data = model_loss_of(objective, "chunked")
    if data.has_aux:
        raise ValueError("chunked cannot combine the aux of several chunks. Use has_aux=False, or jo.accumulate.")
    return dataclasses.replace(objective, data=dataclasses.replace(data, chunk_size=require_count("size", size)))
