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
    """`history` holds the objective's value on each step's batch, before that step's update."""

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
    STOP = "stop"


STOP = Signal.STOP
"""What `on_epoch` returns to end the run."""


class NonFiniteLoss(FloatingPointError):
    """Raised by `fit`. It carries the `step`, counted from 0, the last good `params`, and the `history` before."""

    step: int
    params: Any
    history: np.ndarray


class InvalidBatch(NonFiniteLoss, ValueError):
    """A non-finite loss whose cause is a bad target or weight."""
