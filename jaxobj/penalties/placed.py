"""A penalty whose selections have been resolved against one tree, so that it holds only numbers."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import is_concrete, is_floating, on_host_if_concrete, promoted, working_dtype
from jaxobj.inputs.domains import NON_NEGATIVE, nan_unless
from jaxobj.inputs.types import AnyArray, Numeric
from jaxobj.penalties.interface import Combined
from jaxobj.penalties.kinds import L1, L2, Bounds, GroupLasso, Kind, Pin
from jaxobj.sharding import spread_like


def non_negative(x: Numeric, dtype: Any) -> Array:
    """`x`, which was checked if it was concrete, and is otherwise NaN if it is out of range."""
    value = jnp.asarray(x, dtype)
    return value if is_concrete(x) else nan_unless(NON_NEGATIVE.contains(value), value)


def _checked(kind: Kind, held: Any, dtype: Any) -> Kind:
    """In the working precision. Centres and bounds are first rounded as the array is `held`, so it can land on them."""
    points = {name: getattr(kind, name, None) for name in ("center", "lower", "upper")}
    rounded: dict[str, Any] = {k: jnp.asarray(x, held).astype(dtype) for k, x in points.items() if x is not None}
    return dataclasses.replace(kind, strength=non_negative(kind.strength, dtype), **rounded)


def _beside(kind: Kind, w: AnyArray) -> Kind:
    """With its arrays of numbers sharded as the leaf is."""
    return jax.tree.map(lambda x: spread_like(jnp.asarray(x), w) if is_floating(x) else x, kind)


def _verified(kind: Kind, holds: Any, fault: str) -> Kind:
    if not is_concrete(holds):
        return kind.at(nan_unless(holds.all(), jnp.asarray(kind.strength)))
    if not np.all(holds):
        raise ValueError(fault)
    return kind


def _compatible(kinds: list[Kind], shape: tuple[int, ...]) -> list[Kind]:
    """The kinds on one array. What rules their sum out raises or, if it is traced, makes a strength NaN."""
    boxes = [kind for kind in kinds if isinstance(kind, Bounds)]
    norms: list[Kind] = [kind for kind in kinds if isinstance(kind, L1)]
    if any(isinstance(kind, GroupLasso) for kind in norms):
        if not all(isinstance(box, Pin) for box in boxes):
            raise ValueError(
                f"Bounds and a group lasso take the same array of shape {shape}, and their sum has no exact proximal "
                "map. Keep one, or part them with select=."
            )
        norms += boxes
    first = kinds[0]
    if len(norms) > 1 and any(kind.center is not None for kind in norms):
        _, *centers = on_host_if_concrete(*(0.0 if kind.center is None else kind.center for kind in norms))
        for other in centers[1:]:
            fault = f"Two terms with kinks have different centres on an array of shape {shape}. Give them the same."
            first = _verified(first, other == centers[0], fault)
    if boxes:
        xp, *ends = on_host_if_concrete(*(end for box in boxes for end in (box.lower, box.upper)))
        lower, upper = functools.reduce(xp.maximum, ends[::2]), functools.reduce(xp.minimum, ends[1::2])
        fault = (
            f"The bounds on an array of shape {shape} leave no value. Keep lower ≤ upper, and pinned centres between."
        )
        first = _verified(first, lower <= upper, fault)
    return [first, *kinds[1:]]


def _sum(a: Any, b: Any, shape: tuple[int, ...]) -> list[Kind]:
    """Two kinds of one stage, as few as their proximal maps allow."""
    if isinstance(a, L2):
        return [a, b]
    if isinstance(a, Bounds):
        lower, upper = jnp.maximum(a.lower, b.lower), jnp.minimum(a.upper, b.upper)
        return [dataclasses.replace(a, strength=a.strength + b.strength, lower=lower, upper=upper)]
    fault = (
        f"Two group lassos take an array of shape {shape} along different axes or groups. Overlapping groups have no "
        "exact proximal map, so keep one, or part them with select=."
    )
    a = _verified(a, {axis % len(shape) for axis in a.axes} == {axis % len(shape) for axis in b.axes}, fault)
    if isinstance(a, GroupLasso) and a.ids is not None:
        a = _verified(a, a.ids == b.ids, fault)
    return [a.at(a.strength + b.strength)]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Placed:
    """Each kind applies to the arrays at its `places` in the list of the tree's trained arrays."""

    kinds: tuple[Kind, ...] = ()
    places: tuple[tuple[int, ...], ...] = jax.tree.static(default=())

    @classmethod
    def of(cls, found: Sequence[tuple[Kind, tuple[int, ...]]], floats: Sequence[AnyArray]) -> "Placed":
        kinds, on_leaf = [kind for kind, _ in found], dict[int, list[int]]()
        for k, (_, places) in enumerate(found):
            for i in places:
                on_leaf.setdefault(i, []).append(k)
        for i, ks in on_leaf.items():
            kinds[ks[0]] = _compatible([kinds[k] for k in ks], floats[i].shape)[0]
        return cls(tuple(kinds), tuple(places for _, places in found))

    def only(self, *classes: type[Kind]) -> "Placed":
        kept = [i for i, kind in enumerate(self.kinds) if isinstance(kind, classes)]
        return Placed(tuple(self.kinds[i] for i in kept), tuple(self.places[i] for i in kept))

    @property
    def kinked(self) -> "Placed":
        """The part that a gradient does not describe in full."""
        return self.only(L1, Bounds)

    def value(self, floats: Sequence[AnyArray]) -> Array:
        if not any(self.places):
            return jnp.zeros((), jnp.float32)
        return _value(self, {i: floats[i] for places in self.places for i in places})

    def per_leaf(self, floats: Sequence[AnyArray]) -> dict[int, Combined]:
        """The whole penalty on each array that has one, in the precision that it is worked in."""
        found: dict[int, dict[int, list[Kind]]] = {}
        for kind, places in zip(self.kinds, self.places, strict=True):
            checked = functools.cache(functools.partial(_checked, kind))
            for i in places:
                new = _beside(checked(jnp.result_type(floats[i]), working_dtype(floats[i])), floats[i])
                same = found.setdefault(i, {}).setdefault(new.stage, [])
                same[-1:] = _sum(same[-1], new, floats[i].shape) if same else [new]
        return {i: Combined(tuple(x for k in sorted(stages) for x in stages[k])) for i, stages in sorted(found.items())}

    def inside(self, floats: Sequence[Array]) -> list[Array]:
        """The nearest arrays within the bounds."""
        boxes = self.only(Bounds).per_leaf(floats)
        return [boxes[i].inside(*promoted(x)).astype(x.dtype) if i in boxes else x for i, x in enumerate(floats)]


@jax.jit
def _value(penalty: Placed, taken: dict[int, Array]) -> Array:
    wide, values = dict(zip(taken, promoted(*taken.values()), strict=True)), []
    for kind, places in zip(penalty.kinds, penalty.places, strict=True):
        checked = functools.cache(functools.partial(_checked, kind))
        values += [_beside(checked(taken[i].dtype, wide[i].dtype), wide[i]).value(wide[i]) for i in places]
    return functools.reduce(jnp.add, values)
