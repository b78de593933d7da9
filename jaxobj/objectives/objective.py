"""A data term plus a penalty, as one function of `(params, batch)`."""

import dataclasses
import inspect
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import is_floating, promoted
from jaxobj.inputs.conversion import headers_of, in_native_order, require_same_order
from jaxobj.inputs.domains import require_count
from jaxobj.inputs.names import function_name
from jaxobj.inputs.types import Loss, Model, ObjectiveFunction, PenaltyFunction, PyTree
from jaxobj.objectives.batch import as_batch, as_given
from jaxobj.objectives.model_loss import ModelLoss
from jaxobj.penalties.penalty import Penalty, as_penalty
from jaxobj.sharding import varying, varying_axes
from jaxobj.tracing.programs import trace


class Terms(NamedTuple):
    """The parts of an objective. `weight` is Σ w, and None for an objective made by `penalized`."""

    loss: Array
    penalty: Array
    weight: Array | None
    aux: Any


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Objective:
    """`objective(params, batch, **model_kwargs) -> scalar`. Made by `objective`, `penalized` or `chunked`."""

    data: ModelLoss | ObjectiveFunction = dataclasses.field(metadata={"static": True})
    penalty: Penalty

    def __call__(self, params: PyTree, batch: object, **model_kwargs: Any) -> Any:
        terms = self.terms(params, batch, **model_kwargs)
        value = self.total(terms)
        return (value, terms.aux) if isinstance(self.data, ModelLoss) and self.data.has_aux else value

    def terms(self, params: PyTree, batch: object, **model_kwargs: Any) -> Terms:
        """The reduced loss, the penalty, the total weight and the model's aux, apart."""
        params = in_native_order(params)
        if isinstance(self.data, ModelLoss):
            totals, aux = self.data.totals(params, as_batch(batch, model_kwargs), keywords_for(model_kwargs))
            totals = totals.across(self.data.axis_name)
            loss, weight = totals.reduced(self.data.reduction), totals.weight
            if self.data.axis_name is not None:
                loss = varying(loss, _copied_along(params, self.data.axis_name))
        else:
            loss, weight, aux = self.data(params, batch, **model_kwargs), None, None
            if isinstance(loss, tuple) or np.ndim(loss):
                raise ValueError(f"{function_name(self.data)} must return one scalar. Reduce its result.")
        loss, penalty = promoted(loss, self.penalty(params))
        return Terms(loss, penalty, weight, aux)

    def total(self, terms: Terms) -> Array:
        """The value of the objective, from its terms."""
        return terms.loss if self.penalty.is_empty else terms.loss + terms.penalty

    def __repr__(self) -> str:
        if not isinstance(self.data, ModelLoss):
            return f"penalized({function_name(self.data)}, {self.penalty})"
        data, shown = self.data, [function_name(self.data.model), function_name(self.data.loss)]
        shown += [] if self.penalty.is_empty else [f"penalty={self.penalty}"]
        defaults = {"reduction": "mean", "has_aux": False, "axis_name": None}
        shown += [f"{key}={getattr(data, key)!r}" for key, usual in defaults.items() if getattr(data, key) != usual]
        text = f"objective({', '.join(shown)})"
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
    loss: Loss,
    *,
    penalty: PenaltyFunction | None = None,
    reduction: str = "mean",
    has_aux: bool = False,
    axis_name: Hashable | None = None,
) -> Objective:
    """The reduced loss of `model(params, inputs, **model_kwargs)`, plus a penalty on `params`.

    A batch is `(inputs, targets)` or a `Batch`. With `has_aux`, the model returns `(prediction, aux)` and the
    objective `(scalar, aux)`. With `axis_name`, the value is that of the whole batch across the axis, and
    `jax.lax.pmean(grads, axis_name)` is its gradient.

    >>> import jaxobj as jo
    >>> ridge = objective(lambda w, x: x @ w, jo.squared_error, penalty=jo.l2(0.5))
    >>> float(ridge(np.ones(2), (np.eye(2), np.zeros(2))))
    2.0
    """
    if reduction not in ("mean", "sum"):
        raise ValueError(
            f'An objective is a scalar, so reduction must be "mean" or "sum", but is {reduction!r}. For a value '
            'per example, use jo.reduce_loss(..., reduction="none").'
        )
    if not callable(model) or not callable(loss):
        raise TypeError("model and loss must be functions: model(params, inputs) and loss(prediction, target).")
    return Objective(ModelLoss(model, loss, reduction, has_aux, axis_name), as_penalty(penalty))


def penalized(fn: ObjectiveFunction, penalty: PenaltyFunction | None) -> Objective:
    """An objective from an existing `(params, batch) -> scalar`, which gets each batch untouched.

    >>> import jaxobj as jo
    >>> float(penalized(lambda w, batch: w.sum(), jo.l1(1.0))(np.ones(2), None))
    4.0
    """
    if isinstance(fn, Objective):
        return Objective(fn.data, fn.penalty + as_penalty(penalty))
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


def batch_for(objective: Objective, batch: object, beside: PyTree, *, is_sample: bool = True) -> Any:
    """The batch in a form that `jit` takes unharmed. That of a plain function keeps its structure, lists included."""
    if isinstance(objective.data, ModelLoss):
        return as_batch(batch, beside, is_sample=is_sample)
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
        batch = batch_for(objective, given, (keywords, headers), is_sample=headers is None)
        headers = headers_of(given) if headers is None else headers
        yield jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, batch) if is_loader else batch


def check_batch(objective: Objective, params: PyTree, batch: object, model_kwargs: dict[str, Any]) -> None:
    """Raise what calling the objective would about the batch's concrete values, without computing it."""
    trace(lambda params, kwargs: objective.terms(params, batch, **kwargs).loss, fixed=(params, model_kwargs))


def chunked(objective: Objective, size: int) -> Objective:
    """The same objective, at most `size` rows at a time, in memory that does not grow with the batch.

    Rows must be independent in the model and the loss. Each chunk gets its own fold of any PRNG key among the
    keyword arguments.

    >>> import jaxobj as jo
    >>> whole = jo.objective(lambda w, x: w * x, jo.squared_error)
    >>> float(chunked(whole, 2)(1.0, (np.arange(5.0), np.zeros(5))))
    6.0
    """
    data = model_loss_of(objective, "chunked")
    if data.has_aux:
        raise ValueError("chunked cannot combine the aux of several chunks. Use has_aux=False, or jo.accumulate.")
    return Objective(dataclasses.replace(data, chunk_size=require_count("size", size)), objective.penalty)
