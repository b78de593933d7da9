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

from jaxobj.inputs.arrays import Tree, promoted
from jaxobj.inputs.domains import Domain
from jaxobj.objectives.objective import Objective
from jaxobj.penalties.shrinkage import Shrinkage, norm, unit
from jaxobj.training.pairing import as_optimizer, first_state, is_in_chain, states_in


class ProximalState(NamedTuple):
    step: Array
    subgradient: Tree  # None for leaves without an L1 or group term
    inner: optax.OptState


def proximal(
    optimizer: optax.GradientTransformation, objective: Objective, *, averaging: float | None = None
) -> optax.GradientTransformationExtraArgs:
    """`optimizer`, with exact zeros from the objective's L1 and group lasso terms.

    Give `update` the gradient of the whole objective, and the parameters. Its fixed points are the objective's
    minimisers. Clipping, schedules and freezing go inside, and only `accumulate` may go around it.

    `averaging`, in (0, 1], is the share of each new gradient in the decision to revive a zero weight. By
    default it falls as 1/√step, which outlasts minibatch noise.

    >>> import jaxobj as jo
    >>> lasso = jo.objective(lambda w, x: w * x, jo.squared_error, penalty=jo.l1(1.0))
    >>> optimizer, w = proximal(optax.sgd(0.1), lasso), jnp.array([0.05])
    >>> updates, _ = optimizer.update(jax.grad(lasso)(w, (1.0, 0.3)), optimizer.init(w), w)
    >>> optax.apply_updates(w, updates).tolist()
    [0.0]
    """
    if not isinstance(objective, Objective):
        raise TypeError("proximal reads the penalty from jo.objective(...) or jo.penalized(fn, penalty). Pass one.")
    if averaging is not None:
        Domain(lambda x: (x > 0) & (x <= 1), "above 0 and at most 1").require("averaging", averaging)
    inner = optax.with_extra_args_support(as_optimizer(optimizer))

    def init(params: Tree) -> ProximalState:
        if is_in_chain():
            raise ValueError(
                "jo.proximal is a link of a chain, whose other links would change which weights are zero. Put the "
                "chain inside: jo.proximal(optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3)), objective)."
            )
        leaves, structure = jax.tree.flatten(params)
        pairs = zip(objective.penalty.per_leaf(params), leaves, strict=True)
        subgradient = [p.kink_gradient(*promoted(w)) if p.kinks else None for p, w in pairs]
        inner_state = first_state(inner, objective.penalty, params)
        if states_in(inner_state, ProximalState):
            raise ValueError("The optimizer already has jo.proximal in it, which would count the penalty twice.")
        if states_in(inner_state, optax.contrib.ScheduleFreeState):
            raise ValueError(
                "A schedule-free optimizer keeps its own copy of the parameters, in which proximal can make no "
                "zeros. Use one such as optax.adam, with a decaying learning rate."
            )
        return ProximalState(jnp.zeros((), jnp.int32), jax.tree.unflatten(structure, subgradient), inner_state)

    def update(grads: Tree, state: ProximalState, params: Tree = None, **extra: Any) -> tuple[Tree, ProximalState]:
        if params is None:
            raise ValueError("proximal needs the parameters: call update(grads, state, params).")
        structure: Any
        leaves, structure = jax.tree.flatten(params)
        penalties = objective.penalty.per_leaf(params)
        sparse = [i for i, p in enumerate(penalties) if p.kinks]
        pulls, subgradient = structure.flatten_up_to(grads), structure.flatten_up_to(state.subgradient)
        given = list(pulls)
        for i in sparse:
            s = subgradient[i]
            pulls[i] = pulls[i].astype(s.dtype) + jnp.where(leaves[i] == 0, s, 0)
            given[i] = pulls[i].astype(given[i].dtype)
        updates, inner_state = inner.update(jax.tree.unflatten(structure, given), state.inner, params, **extra)

        count, updates = optax.safe_increment(state.step), structure.flatten_up_to(updates)
        for i in sparse:
            s, u = subgradient[i], updates[i]
            rate = 0.3 * jax.lax.rsqrt(count.astype(s.dtype)) if averaging is None else averaging
            w, step = leaves[i].astype(s.dtype), u.astype(s.dtype)
            step, subgradient[i] = _step(penalties[i], w, step, s, pulls[i], rate)
            updates[i] = step.astype(u.dtype) if u.dtype == leaves[i].dtype else step  # −w must stay exact.
        return structure.unflatten(updates), ProximalState(count, structure.unflatten(subgradient), inner_state)

    return optax.GradientTransformationExtraArgs(init, update)


def _step(penalty: Shrinkage, w: Array, u: Array, s: Array, pull: Array, rate: Any) -> tuple[Array, Array]:
    """The update to apply in place of the optimizer's u, and the new subgradient."""
    averaged = s - rate * jnp.where(jnp.isfinite(pull), pull, 0)
    excess = penalty.residual(w, averaged)
    step = penalty.allowed_step(w, u, excess)
    if penalty.group is not None:
        step = _turned(w, step, rate * pull, penalty.group, penalty.axes)
    step = jnp.where(penalty.stopped_at_zero(w, w + step) == 0, -w, step)
    step = jnp.where((u == 0) | ~jnp.isfinite(u), u, step)
    return step, jnp.where(w == 0, averaged - excess, penalty.kink_gradient(w))


def _turned(w: Array, u: Array, nudge: Array, strength: Array, axes: tuple[int, ...]) -> Array:
    """A group's update as a change of length, and a turn that is damped and leaves the length alone.

    The norm's curvature across a group is strength/‖w‖. Undamped, a small group would swing from side to side.
    And if sideways noise added to its length, it would hover near zero without ever arriving.
    """
    heading, size = unit(w, axes), norm(w, axes)
    along = (u * heading).sum(axes, keepdims=True)
    # However small the group, it turns no faster than `nudge` would turn its subgradient at zero.
    give, stiffness = size * norm(nudge, axes), strength * norm(u, axes)
    turn = (u - along * heading) * give / jnp.where(give == 0, 1, give + stiffness)
    sideways = (turn * turn).sum(axes, keepdims=True)
    length = jnp.where(size == 0, 1, jnp.sqrt(size * size + sideways))
    growth = (along - sideways / (length + size)) / length
    return jnp.where(size == 0, u, turn + (w + turn) * growth)
