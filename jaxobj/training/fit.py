"""What `fit` returns and raises. Pickles name this module."""

import enum
from typing import Any, Generic, NamedTuple

import numpy as np
import optax
from jax import Array

from jaxobj.inputs.results import extensible
from jaxobj.inputs.types import ArrayTree, Params


class Position(NamedTuple):
    """Where a run stands, for `resume` to go on from. It holds only arrays and numbers, in plain containers."""

    epochs: int
    step: int
    shuffler: np.ndarray | None
    tally: dict[str, Array] | None
    held: dict[str, Array]  # the optimizer's own form of each parameter that the model sees otherwise


@extensible
class Fit(NamedTuple, Generic[Params]):
    """What `fit` returns, and passes to `on_epoch`.

    Attributes:
        params: in the structure and dtypes that were given.
        history: of shape (steps,): the objective's value on each step's batch, before that step's update.
        state, model_state: the optimizer's and the model's.
        epochs: how many have been run, with those of the fits that this one resumed.
        position: the rest of what `resume` needs.

    >>> slope = jo.objective(lambda w, x: w * x, jo.squared_error)
    >>> found = jo.fit(slope, 1.0, (np.ones(4), np.zeros(4)), optax.sgd(0.25), epochs=3)
    >>> found.history.tolist(), found.epochs
    ([1.0, 0.25, 0.0625], 3)
    """

    params: Params
    history: np.ndarray
    state: optax.OptState
    model_state: ArrayTree | None = None
    position: Position | None = None

    @property
    def epochs(self) -> int:
        """How many have been run, with those of the fits that this one resumed."""
        return 0 if self.position is None else int(self.position.epochs)

    def __repr__(self) -> str:
        return f"Fit({len(self.history)} steps, objective {self.history[0]:.4g} -> {self.history[-1]:.4g})"


class Signal(enum.Enum):
    """What `on_epoch` returns to end a run of `fit`. Any other result, True included, lets it go on.

    >>> slope = jo.objective(lambda w, x: w * x, jo.squared_error)
    >>> jo.fit(slope, 1.0, (np.ones(4), np.zeros(4)), optax.sgd(0.25), epochs=3, on_epoch=lambda _: jo.STOP).epochs
    1
    """

    STOP = "stop"


STOP = Signal.STOP


class NonFiniteLoss(FloatingPointError):
    """Raised by `fit` when the loss is NaN or infinite.

    Attributes:
        step: the step at which that happened, counted from 0.
        params: the last good parameters.
        history: the objective's values before that step.

    >>> slope = jo.objective(lambda w, x: w * x, jo.squared_error)
    >>> try:
    ...     jo.fit(slope, 1.0, (np.ones(4), np.zeros(4)), optax.sgd(1e30), epochs=3)
    ... except jo.NonFiniteLoss as error:
    ...     print(error.step, error.params)
    1 1.0
    """

    step: int
    params: Any
    history: np.ndarray


class InvalidBatch(NonFiniteLoss, ValueError):
    """A non-finite loss whose cause is a bad target or weight."""
