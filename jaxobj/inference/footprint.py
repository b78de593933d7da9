"""What a function's trace tells of its memory and its precision."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax.numpy as jnp
import numpy as np

if TYPE_CHECKING:
    from jax.extend.core import Jaxpr

BUDGET = 2**23  # numbers that a piece of work aims to hold at once


class Footprint(NamedTuple):
    size: int  # numbers in all of its intermediate arrays
    coarsest: np.dtype  # among its floats

    @classmethod
    def of(cls, jaxpr: "Jaxpr") -> "Footprint":
        arrays = list(_arrays(jaxpr))
        floats = [x.dtype for x in arrays if jnp.issubdtype(x.dtype, jnp.floating) and not x.weak_type]
        coarsest = max(floats, key=lambda x: float(jnp.finfo(x).eps), default=np.dtype(np.float64))
        return cls(sum(math.prod(x.shape) for x in arrays), coarsest)

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.coarsest).eps)


def _arrays(jaxpr: "Jaxpr") -> Iterator[Any]:
    from jax.extend.core import jaxprs_in_params  # Imported here to keep `import jaxobj` quick.

    for equation in jaxpr.eqns:
        yield from (x.aval for x in equation.outvars if hasattr(x.aval, "weak_type"))
        for inner in jaxprs_in_params(equation.params):
            yield from _arrays(inner)
