"""From a `Fit` to the loop's carry, and back."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxobj.inputs.arrays import is_key, widened, working_dtype
from jaxobj.inputs.conversion import as_arrays
from jaxobj.inputs.trees import copied
from jaxobj.inputs.types import PyTree
from jaxobj.tracing.compiling import on_device
from jaxobj.training.accumulate import AccumulateState, checked_state
from jaxobj.training.fit import Fit, Position
from jaxobj.training.loop.model_state import own_state
from jaxobj.training.loop.step import Carry, Setup
from jaxobj.training.portions import listening, plain
from jaxobj.training.proximal import ProximalState
from jaxobj.training.wrappers import states_in


def position_of(resume: Fit | None) -> Position:
    if resume is not None and not isinstance(resume, Fit):
        raise TypeError(
            f"resume must be the Fit that jo.fit returned, but is a {type(resume).__name__}. Restore a checkpoint "
            "with a Fit as its template."
        )
    if resume is None or resume.position is None:
        return Position(0, 0 if resume is None else len(resume.history), None, None, {})
    return resume.position


def first_carry(setup: Setup, params: PyTree, floats: list[Array], model_state: PyTree, resume: Fit | None) -> Carry:
    position = position_of(resume)
    floats = [jnp.asarray(widened(x), jnp.result_type(widened(x))) for x in floats]  # Never weakly typed.
    state = checked_state(setup.optimizer, setup.objective.penalty, setup.others.as_none().combine(floats))
    if resume is not None:
        state = _like(state, resume.state)
        model_state = resume.model_state if resume.model_state is not None else model_state
        held = [jnp.asarray(position.held.get(str(k), x)) for k, x in enumerate(floats)]
        shown = zip(_outside_sam(setup, held, state), setup.dtypes, strict=True)
        # What the user has changed since stays changed.
        floats = [
            jnp.where(widened(x.astype(dtype)) == w, h, w) for (x, dtype), h, w in zip(shown, held, floats, strict=True)
        ]
    state = listening(state, (ProximalState, AccumulateState), jnp.zeros((), working_dtype(*floats)))
    model_state = on_device(jax.tree.map(lambda x: x if is_key(x) else as_arrays("model_state", x), model_state))
    return Carry(
        setup.inside(floats),
        on_device(own_state(params)),
        model_state,
        state,
        jnp.asarray(position.step, jnp.int32),
        None,
    )


def _like(fresh: optax.OptState, stored: optax.OptState) -> optax.OptState:
    """The stored arrays, in the containers of a fresh state, whose modules are in the mode of this run's."""
    found = [[(path, np.shape(x)) for path, x in jax.tree.leaves_with_path(state)] for state in (fresh, stored)]
    if found[0] != found[1]:
        raise ValueError(
            "resume holds the state of another optimizer, or of other parameters. Pass the same optimizer and "
            "resume.params, or leave resume out to start the optimizer afresh."
        )
    return jax.tree.unflatten(jax.tree.structure(fresh), on_device(jax.tree.leaves(stored)))


def _outside_sam(setup: Setup, floats: list[Array], state: optax.OptState) -> list[Array]:
    """The parameters before the adversarial steps that `sam` may be in the middle of."""
    for sam in states_in(state, optax.contrib.SAMState):
        before, tree = dict(jax.tree.leaves_with_path(sam.cache)), setup.others.as_none().combine(floats)
        floats = [
            jnp.where(sam.steps_since_sync == 0, x, before[path]) if path in before else x
            for path, x in jax.tree.leaves_with_path(tree)
        ]
    return floats


def as_fit(setup: Setup, carry: Carry, history: np.ndarray, epochs: int, shuffler: np.ndarray | None) -> Fit[Any]:
    shown = _outside_sam(setup, carry.floats, carry.state)
    held = {
        str(k): x
        for k, (x, y, dtype) in enumerate(zip(carry.floats, shown, setup.dtypes, strict=True))
        if x is not y or x.dtype != dtype
    }
    position = Position(epochs, int(carry.step), shuffler, carry.tally and carry.tally._asdict(), held)
    model_state: Any = copied(carry.model_state)
    return Fit(setup.params(shown, carry.own_state), history, plain(carry.state), model_state, position)
