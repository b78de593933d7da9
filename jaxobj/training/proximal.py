"""Exact zeros from any first-order optax optimizer.

A minimiser has a subgradient s of the penalty that cancels the smooth gradient. Where a weight is not zero, s
is the penalty's own gradient and the optimizer works as usual. Where it is zero, s is a running average of
the negated gradient, and the weight stays zero until that average is more than the penalty can hold. The
average's rate has no units, so nothing depends on the scale of the data or on the optimizer's step.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxobj.inputs.arrays import promoted
from jaxobj.inputs.domains import POSITIVE_FRACTION
from jaxobj.inputs.names import function_name
from jaxobj.inputs.trees import partition_trained
from jaxobj.inputs.types import ArrayTree, PyTree
from jaxobj.objectives.objective import Objective
from jaxobj.penalties.interface import Combined, LeafPenalty
from jaxobj.penalties.kinds import Bounds
from jaxobj.training.pairing import as_optimizer, first_state, is_state_seen, require_shapes
from jaxobj.training.portions import Portion, Told, told
from jaxobj.training.wrappers import require_harmless_callers, require_plain_steps, states_in


class ProximalState(NamedTuple):
    """The state of a `proximal` optimizer.

    Attributes:
        step: how many updates there have been, a scalar.
        subgradient: a tree like the parameters, with the penalty's slope at each weight. At a zero, that is a
            running average of the negated gradient.
        inner: the state of the optimizer inside.

    >>> lasso = jo.objective(lambda w, x: w * x, jo.squared_error, penalty=jo.l1(0.5))
    >>> jo.proximal(optax.sgd(0.1), lasso).init(jnp.array([-2.0])).subgradient.tolist()
    [-0.5]
    """

    step: Array
    subgradient: ArrayTree  # None for leaves without an L1, a group term or bounds
    inner: optax.OptState


def proximal(
    optimizer: optax.GradientTransformation, objective: Objective, *, averaging: float | None = None
) -> optax.GradientTransformationExtraArgs:
    """`optimizer`, with exact zeros from the objective's L1 and group lasso terms, and within its bounds.

    Its fixed points are the objective's minimisers. Only what passes gradients and updates through unchanged may go
    around it, such as `accumulate` or `optax.apply_if_finite`.

    Args:
        optimizer: any first-order optax optimizer, with its clipping, schedules and freezing inside.
        objective: the `Objective` whose penalty it follows.
        averaging: in (0, 1], the share of each new gradient in the decision to revive a zero weight. By default
            it falls as 1/√step, which outlasts minibatch noise.

    Returns: an optax optimizer, whose `update` needs the gradient of the whole objective, and the parameters.

    >>> lasso = jo.objective(lambda w, x: w * x, jo.squared_error, penalty=jo.l1(1.0))
    >>> optimizer, w = jo.proximal(optax.sgd(0.1), lasso), jnp.array([0.05])
    >>> updates, _ = optimizer.update(jax.grad(lasso)(w, (1.0, 0.3)), optimizer.init(w), w)
    >>> optax.apply_updates(w, updates).tolist()
    [0.0]
    """
    if not isinstance(objective, Objective):
        raise TypeError("proximal reads the penalty from jo.objective(...) or jo.penalized(fn, penalty). Pass one.")
    if averaging is not None:
        POSITIVE_FRACTION.require("averaging", averaging)
    for fn in objective.penalty.functions:
        if hasattr(fn, "prox"):
            raise TypeError(
                f"The penalty {function_name(fn)} has a prox of its own, which proximal cannot use. Build it from "
                "jo.l1, jo.l2 and jo.group_lasso. If it is smooth, pass `lambda params: penalty(params)`."
            )
    inner = optax.with_extra_args_support(as_optimizer(optimizer))

    def kinked(params: PyTree) -> dict[int, Combined]:
        """The penalties that a gradient does not describe, by their places among all the leaves."""
        floats, others = partition_trained(params)
        return {others.places[k]: p for k, p in objective.penalty.placed(params).kinked.per_leaf(floats).items()}

    def init(params: PyTree) -> ProximalState:
        require_harmless_callers(state_is_seen=is_state_seen())
        (leaves, structure), penalties = jax.tree.flatten(params), kinked(params)
        subgradient = [
            penalties[i].slope(penalties[i].inside(*promoted(w))) if i in penalties else None
            for i, w in enumerate(leaves)
        ]
        inner_state = first_state(inner, objective.penalty, params)
        if states_in(inner_state, ProximalState):
            raise ValueError("The optimizer already has jo.proximal in it, which would count the penalty twice.")
        require_plain_steps(inner_state)
        return ProximalState(jnp.zeros((), jnp.int32), jax.tree.unflatten(structure, subgradient), inner_state)

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> tuple[Any, Any]:
        if not isinstance(state, Told):
            return update_on(None, grads, state, params, extra)
        updates, after = update_on(state.portion, grads, state.state, params, extra)
        return updates, state._replace(state=after)

    def update_on(
        portion: Portion | None, grads: PyTree, state: ProximalState, params: PyTree, extra: dict[str, Any]
    ) -> tuple[Any, ProximalState]:
        if params is None:
            raise ValueError("proximal needs the parameters: call update(grads, state, params).")
        structure: Any
        (leaves, structure), penalties = jax.tree.flatten(params), kinked(params)
        pulls, subgradient = structure.flatten_up_to(grads), structure.flatten_up_to(state.subgradient)
        require_shapes([pulls[i] for i in penalties], [leaves[i] for i in penalties])
        given, weights = (
            list(pulls),
            {i: p.inside(leaves[i].astype(subgradient[i].dtype)) for i, p in penalties.items()},
        )
        for i, penalty in penalties.items():
            s = subgradient[i]
            share, usual = (1, 1) if portion is None else (x.astype(s.dtype) for x in portion[:2])
            pull = pulls[i].astype(s.dtype) + jnp.where(
                penalty.free(weights[i]), 0, share * (s - penalty.slope(weights[i]))
            )
            given[i], pulls[i] = pull.astype(given[i].dtype), pull / usual
        updates, inner_state = inner.update(structure.unflatten(given), told(state.inner, portion), params, **extra)

        count, updates = optax.safe_increment(state.step), structure.flatten_up_to(updates)
        for i, penalty in penalties.items():
            s, u = subgradient[i], updates[i]
            rate = 0.3 * jax.lax.rsqrt(count.astype(s.dtype)) if averaging is None else averaging
            step, subgradient[i] = _step(penalty, weights[i], u.astype(s.dtype), s, pulls[i], rate)
            dtype = u.dtype if u.dtype == leaves[i].dtype else step.dtype  # −w must stay exact.
            updates[i] = _kept_inside(penalty, leaves[i], weights[i], step, dtype)
        return structure.unflatten(updates), ProximalState(
            count, structure.unflatten(subgradient), told(inner_state, None)
        )

    return optax.GradientTransformationExtraArgs(init, update)


def _step(penalty: LeafPenalty, w: Array, u: Array, s: Array, pull: Array, rate: Array | float) -> tuple[Array, Array]:
    """The update to apply in place of the optimizer's u, and the new subgradient."""
    averaged = s - rate * jnp.where(jnp.isfinite(pull), pull, 0)
    excess = -penalty.residual(w, penalty.slope(w) - averaged)
    step = penalty.allowed(w, u, excess, rate * pull)
    stopped = penalty.stopped(w, w + step)
    step = jnp.where(penalty.free(stopped), step, stopped - w)
    step = jnp.where((u == 0) | ~jnp.isfinite(u), u, step)
    return step, jnp.where(penalty.free(w), penalty.slope(w), averaged - excess)


def _kept_inside(penalty: Combined, given: Array, w: Array, step: Array, dtype: Any) -> Array:
    """The update for `given`, of which w is the projection, such that adding it cannot round past a bound."""
    if not any(isinstance(part, Bounds) for part in penalty.parts):
        return step.astype(dtype)
    update = (step + (w - given.astype(w.dtype))).astype(dtype)
    landed = (given.astype(dtype) + update).astype(given.dtype).astype(w.dtype)
    inward = penalty.inside(landed) - landed
    beyond = jnp.nextafter(jax.lax.stop_gradient(update), jnp.where(inward > 0, jnp.inf, -jnp.inf).astype(dtype))
    return jnp.where(jnp.abs(inward) > 0, beyond, update)
