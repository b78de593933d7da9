"""The types of what users hand in."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

import jax
import numpy as np

if TYPE_CHECKING:
    from chex import ArrayTree as ArrayTree
else:
    ArrayTree = Any  # Importing chex would double the time that `import jaxobj` takes.


class SupportsArray(Protocol):
    """A table, a column or a tensor."""

    def __array__(self) -> np.ndarray: ...


AnyArray: TypeAlias = jax.Array | np.ndarray

Numeric: TypeAlias = AnyArray | float
"""An array or a Python number: what conversion gives."""

ArrayLike: TypeAlias = jax.typing.ArrayLike | SupportsArray | Sequence["ArrayLike | None"]
"""What conversion takes."""

PyTree: TypeAlias = object
"""A tree whose leaves need not be arrays, such as a framework's module. Only `jax.tree` can look inside."""

Params = TypeVar("Params")
"""A `PyTree` that comes back with the type it was given."""


class Model(Protocol):
    """`model(params, inputs, **keywords)`, which returns a prediction."""

    def __call__(self, params: Any, inputs: Any, /, *args: Any, **keywords: Any) -> Any: ...


class Loss(Protocol):
    """`loss(prediction, target)`, which returns one value per example."""

    def __call__(self, prediction: Any, target: Any, /) -> jax.Array: ...


class PenaltyFunction(Protocol):
    """`fn(params)`, which returns a scalar."""

    def __call__(self, params: Any, /) -> jax.typing.ArrayLike: ...


class ObjectiveFunction(Protocol):
    """`fn(params, batch, **keywords)`, which returns a scalar."""

    def __call__(self, params: Any, batch: Any, /, *args: Any, **keywords: Any) -> jax.Array: ...
