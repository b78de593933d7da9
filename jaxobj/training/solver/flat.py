"""A tree's penalty on the one vector of its trained arrays, so that compiling does not grow with them."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxobj.inputs.arrays import leading
from jaxobj.penalties.interface import Combined
from jaxobj.penalties.kinds import GroupLasso, Kind
from jaxobj.penalties.placed import Placed

_WITHOUT_EFFECT = {"strength": 0.0, "center": 0.0, "lower": -np.inf, "upper": np.inf}


def flattened(penalty: Placed, floats: Sequence[Array], dtype: Any) -> Combined:
    """Kinds whose fields have an entry for each of the vector's."""
    slots: dict[tuple[int, int], dict[int, Kind]] = {}
    for i, combined in penalty.per_leaf(floats).items():
        kinds: Sequence[Any] = combined.parts
        for k, kind in enumerate(kinds):
            slots.setdefault((kind.stage, sum(x.stage == kind.stage for x in kinds[:k])), {})[i] = kind
    return Combined(tuple(_joined_kinds(slots[slot], [x.shape for x in floats], dtype) for slot in sorted(slots)))


def _joined_kinds(kinds: dict[int, Kind], shapes: list[tuple[int, ...]], dtype: Any) -> Kind:
    def vector(name: str, default: float) -> Array:
        values = [getattr(kinds.get(i), name, None) for i in range(len(shapes))]
        return jnp.concatenate(
            [
                np.full(math.prod(shape), default, dtype)
                if x is None
                else jnp.broadcast_to(x.astype(dtype), shape).ravel()
                for x, shape in zip(values, shapes, strict=True)
            ]
        )

    given = {name for name in _WITHOUT_EFFECT if any(getattr(x, name, None) is not None for x in kinds.values())}
    first = next(iter(kinds.values()))
    fields: dict[str, Any] = {name: vector(name, _WITHOUT_EFFECT[name]) for name in sorted(given)}
    if isinstance(first, GroupLasso):
        ids, count = [], 0
        for i, shape in enumerate(shapes):
            own, number = _group_ids(kinds.get(i), shape)
            ids.append(jnp.broadcast_to(own + count, shape).ravel())
            count += number
        fields |= {"axes": (), "ids": jnp.concatenate(ids), "count": count}
    return dataclasses.replace(first, **fields)


def _group_ids(kind: Kind | None, shape: tuple[int, ...]) -> tuple[Any, int]:
    if not isinstance(kind, GroupLasso):
        return np.int32(0), 1
    if kind.ids is not None:
        return leading(kind.ids, len(shape)), kind.count
    kept = kind.norms_shape(shape)
    return jnp.arange(math.prod(kept), dtype=jnp.int32).reshape(kept), math.prod(kept)


def restricted(penalty: Combined, index: Array) -> Combined:
    """On these entries, with the others at their centres."""

    def taken(kind: Any) -> Kind:
        kind = jax.tree.map(lambda x: x[index], kind)
        if isinstance(kind, GroupLasso) and kind.ids is not None:
            ids = jnp.searchsorted(jnp.sort(kind.ids), kind.ids).astype(jnp.int32)
            return dataclasses.replace(kind, ids=ids, count=len(index))
        return kind

    return Combined(tuple(map(taken, penalty.parts)))


def scaled(penalty: Combined, factor: Array) -> Combined:
    kinds: Sequence[Any] = penalty.parts
    return Combined(tuple(kind.at(kind.strength * factor) for kind in kinds))
