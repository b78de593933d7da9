"""How `fit` tells `proximal` and `accumulate` what part of the objective a step's gradient stands for.

It travels in their states, which every wrapper passes on, where some drop the keywords of `update`.
"""

from typing import Any, NamedTuple

import jax
import optax
from jax import Array


class Portion(NamedTuple):
    share: Array  # of the penalty, in this gradient
    usual: Array  # that of a full batch
    divisor: Array  # that a mean's Σ w·ℓ was divided by
    batches: Array  # of this epoch, with this one, where a short batch counts in part
    is_last: Array  # in its epoch


class Told(NamedTuple):
    """An optimizer's state while `fit` runs."""

    state: Any
    values: Array  # the objective's, added up like the gradients that `accumulate` holds
    portion: Portion | None = None


def _is_told(node: object) -> bool:
    return isinstance(node, Told)


def listening(state: optax.OptState, kinds: tuple[type, ...], zero: Array) -> optax.OptState:
    """With each state of these kinds, at any depth, ready to be told. They keep the next as `inner`."""

    def listens(node: object) -> bool:
        return isinstance(node, kinds)

    def wrapped(node: Any) -> Any:
        return Told(node._replace(inner=listening(node.inner, kinds, zero)), zero) if listens(node) else node

    return jax.tree.map(wrapped, state, is_leaf=listens)


def told(state: optax.OptState, portion: Portion | None) -> optax.OptState:
    """With the outermost listeners told. Each tells those inside it."""
    return jax.tree.map(lambda x: x._replace(portion=portion) if _is_told(x) else x, state, is_leaf=_is_told)


def plain(state: optax.OptState) -> optax.OptState:
    """The reverse of `listening`."""

    def unwrapped(node: Any) -> Any:
        return node.state._replace(inner=plain(node.state.inner)) if _is_told(node) else node

    return jax.tree.map(unwrapped, state, is_leaf=_is_told)
