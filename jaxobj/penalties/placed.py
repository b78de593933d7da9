"""A penalty whose selections have been resolved against one tree, so that it holds only numbers."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxobj.inputs.arrays import is_concrete, promoted, working_dtype
from jaxobj.inputs.domains import NON_NEGATIVE, nan_unless
from jaxobj.inputs.types import AnyArray, Numeric
from jaxobj.penalties.interface import Combined, LeafPenalty
from jaxobj.penalties.kinds import Kind


def non_negative(x: Numeric, dtype: Any) -> Array:
    """`x`, which was checked if it was concrete, and is otherwise NaN if it is out of range."""
    value = jnp.asarray(x, dtype)
    return value if is_concrete(x) else nan_unless(NON_NEGATIVE.contains(value), value)


def _checked(kind: Kind, dtype: Any) -> Kind:
    return kind.at(non_negative(kind.strength, dtype))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Placed:
    """Each kind applies to the arrays at its `places` in the list of the tree's floating-point arrays."""

    kinds: tuple[Kind, ...] = ()
    places: tuple[tuple[int, ...], ...] = jax.tree.static(default=())

    def _where(self, is_smooth: bool) -> "Placed":
        kept = [i for i, kind in enumerate(self.kinds) if kind.is_smooth == is_smooth]
        return Placed(tuple(self.kinds[i] for i in kept), tuple(self.places[i] for i in kept))

    @property
    def smooth(self) -> "Placed":
        """The part that a gradient describes in full."""
        return self._where(True)

    @property
    def kinked(self) -> "Placed":
        return self._where(False)

    def value(self, floats: Sequence[AnyArray]) -> Array:
        if not self.kinds:
            return jnp.zeros((), jnp.float32)
        return _value(self, {i: floats[i] for places in self.places for i in places})

    def per_leaf(self, floats: Sequence[Array]) -> dict[int, LeafPenalty]:
        """The whole penalty on each array that has one, in the precision that it is worked in."""
        found: dict[int, dict[int, Kind]] = {}
        for kind, places in zip(self.kinds, self.places, strict=True):
            checked = functools.cache(functools.partial(_checked, kind))
            for i in places:
                stages, new = found.setdefault(i, {}), checked(working_dtype(floats[i]))
                stages[new.stage] = stages[new.stage].plus(new, floats[i]) if new.stage in stages else new
        return {i: Combined(tuple(stages[k] for k in sorted(stages))) for i, stages in sorted(found.items())}


@jax.jit
def _value(penalty: Placed, taken: dict[int, Array]) -> Array:
    taken = dict(zip(taken, promoted(*taken.values()), strict=True))
    kinds = [_checked(kind, working_dtype(*taken.values())) for kind in penalty.kinds]
    values = [kind.value(taken[i]) for kind, places in zip(kinds, penalty.places, strict=True) for i in places]
    return functools.reduce(jnp.add, values)
