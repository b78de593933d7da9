"""One training step of `fit`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxobj.inputs.arrays import is_floating, promoted
from jaxobj.inputs.trees import Others, copied
from jaxobj.inputs.types import PyTree
from jaxobj.numerics.sums import dot
from jaxobj.objectives.keys import with_fresh_keys
from jaxobj.objectives.model_loss import ModelLoss
from jaxobj.objectives.objective import Objective
from jaxobj.penalties.penalty import Penalty
from jaxobj.reduction.totals import Extent
from jaxobj.training.accumulate import AccumulateState
from jaxobj.training.loop.model_state import Watch, next_state
from jaxobj.training.loop.pacing import Place, Tally, paced
from jaxobj.training.portions import Portion, told
from jaxobj.training.proximal import ProximalState
from jaxobj.training.wrappers import states_in


class Carry(NamedTuple):
    floats: list[Array]  # in at least float32
    own_state: dict[int, Array]
    model_state: PyTree
    state: optax.OptState
    step: Array
    tally: Tally | None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Setup:
    """What stays the same from step to step."""

    objective: Objective  # with its strengths as arrays, so that one program serves them all
    others: Others  # the parameters that are not trained
    kwargs: dict[str, Any]
    dtypes: tuple[Any, ...] = jax.tree.static()  # in which the model sees the trained ones
    optimizer: optax.GradientTransformation = jax.tree.static()

    def params(self, floats: list[Array], own_state: dict[int, Array]) -> Any:
        """As the model sees them."""
        others = dataclasses.replace(self.others, leaves=[own_state.get(*x) for x in enumerate(self.others.leaves)])
        return others.combine([x.astype(dtype) for x, dtype in zip(floats, self.dtypes, strict=True)])

    def inside(self, floats: list[Array]) -> list[Array]:
        """Within the penalty's bounds."""
        penalty = self.objective.penalty
        if not any(summand.options for summand in penalty.summands):
            return floats
        return penalty.placed(self.others.combine(floats)).inside(floats)

    def keywords(self, carry: Carry) -> dict[str, Any]:
        """The model's, as copies that it may change."""
        kwargs = with_fresh_keys(None, self.kwargs, carry.step)[1]
        return kwargs if carry.model_state is None else kwargs | {"state": copied(carry.model_state)}


class Outcome(NamedTuple):
    value: Array  # of the objective on this batch
    failed: Array | None = None  # None where that is the same as a value that is not finite


Locate = Callable[[list[Extent]], tuple[Place, Tally | None]]
"""A batch's place among the others, and the tally after it."""


def _counted(setup: Setup, carry: Carry, batch: Any, locate: Locate, floats: list[Array]) -> tuple[Array, tuple]:
    """The part of the objective that this batch stands for, and then its own value, its portion and the new carry."""
    objective, data = setup.objective, setup.objective.data
    params, kwargs = setup.params(floats, carry.own_state), setup.keywords(carry)
    watch, penalty = Watch(params, list(carry.own_state)), objective.penalty(setup.others.combine(floats))
    if not isinstance(data, ModelLoss):  # Nothing is known of its weights, so each batch counts the same.
        value = jnp.add(*promoted(Objective(data, Penalty()).terms(params, batch, **kwargs).loss, penalty))
        return value, (value, None, carry._replace(own_state=watch.state()))

    scales = objective.scales or (1.0,)
    found: list[Any] = []
    # optax's MultiSteps averages several steps, of which a proximal inside it is told only the last.
    is_even = bool(states_in(states_in(carry.state, optax.MultiStepsState), ProximalState))

    def factors(extents: list[Extent]) -> list[Array]:
        place, tally = locate(extents)
        ratios, portion = paced([x.weight for x in extents], place, is_mean=data.reduction == "mean", is_even=is_even)
        found.extend([portion, tally])
        return [jnp.multiply(*promoted(scale, ratio)) for scale, ratio in zip(scales, ratios, strict=True)]

    counted, losses, _, aux = data.reduced(params, batch, kwargs, factors)
    portion, tally = found
    model_state = None if carry.model_state is None else next_state(carry.model_state, aux)
    after = carry._replace(own_state=watch.state(), model_state=model_state, tally=tally)
    value, counted, share, penalty = promoted(dot(scales, losses), counted, portion.share, penalty)
    return counted + share * penalty, (value + penalty, portion, after)


def step(setup: Setup, carry: Carry, batch: Any, locate: Locate) -> tuple[Carry, Outcome]:
    both = jax.value_and_grad(lambda floats: _counted(setup, carry, batch, locate, floats), has_aux=True)
    portion: Portion | None
    (counted, (value, portion, after)), grads = both(carry.floats)
    as_tree = setup.others.as_none().combine
    extra: dict[str, Any] = {"value": counted}
    if states_in(carry.state, optax.contrib.SAMState):  # It takes this keyword and no other.
        extra = {"grad_fn": lambda params, _: as_tree(both(jax.tree.leaves(params))[1])}

    def updated(carry: Carry, grads: list[Array], portion: Portion | None, extra: dict[str, Any]) -> Carry:
        params, optimizer = as_tree(carry.floats), optax.with_extra_args_support(setup.optimizer)
        updates, state = optimizer.update(as_tree(grads), told(carry.state, portion), params, **extra)
        floats = setup.inside(jax.tree.leaves(optax.apply_updates(params, updates)))
        return carry._replace(floats=floats, state=told(state, None))

    after = after._replace(step=carry.step + 1)
    if not states_in(carry.state, optax.ApplyIfFiniteState):
        return updated(after, grads, portion, extra), Outcome(value)

    # The optimizer skips a bad batch, so the model's state does too, and only bad parameters are a failure.
    is_good = all_finite((value, after.own_state, after.model_state))
    own_state, model_state = jax.tree.map(
        functools.partial(jnp.where, is_good), *((x.own_state, x.model_state) for x in (after, carry))
    )
    after = after._replace(own_state=own_state, model_state=model_state)
    after = updated(after, [jnp.where(is_good, g, jnp.nan) for g in grads], portion, extra)
    if portion is not None and (held := states_in(after.state, AccumulateState)):
        # If it skipped an epoch's last batch, an empty one takes its place, so that those before are applied.
        zeros, share, extra = jax.tree.map(_zeroed, (grads, portion.share, extra))
        empty = functools.partial(updated, grads=zeros, portion=portion._replace(share=share), extra=extra)
        after = jax.lax.cond(portion.is_last & (held[0].pieces > 0), empty, lambda x: x, after)
    return after, Outcome(value, ~all_finite(after.floats))


def _zeroed(x: object) -> object:
    return jnp.zeros_like(x) if is_floating(x) else x


def all_finite(tree: PyTree) -> Array:
    return _all_finite(list(filter(is_floating, jax.tree.leaves(tree))))


@jax.jit
def _all_finite(floats: list[Array]) -> Array:
    return jnp.array([jnp.isfinite(x).all() for x in floats], bool).all()
