"""One summand of a penalty: a kind with its strength, a choice of leaves, and what differs between those."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxobj.inputs.arrays import is_concrete, leading, on_host_if_concrete, working_dtype
from jaxobj.inputs.names import shown
from jaxobj.inputs.trees import partition_trained
from jaxobj.inputs.types import Numeric, PyTree
from jaxobj.penalties.kinds import Bounds, GroupLasso, Kind, Pin
from jaxobj.penalties.leaves import leaves_of
from jaxobj.penalties.options import Option
from jaxobj.penalties.selection import Select, name_of, path_of, selected
from jaxobj.penalties.weights import weights


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Summand:
    kind: Kind
    select: Select = jax.tree.static(default=weights)
    options: dict[str, Option] | None = None  # factors, center, lower and upper

    def __str__(self) -> str:
        kind, axes = self.kind, self.kind.axes
        items = [] if isinstance(kind, Bounds) else [shown(kind.strength)]
        items += [f"axis={axes[0] if len(axes) == 1 else axes}"] if axes else []
        items += [f"groups=<{kind.count}>"] if isinstance(kind, GroupLasso) and kind.count else []
        items += [f"{name}={option}" for name, option in (self.options or {}).items()]
        items += [] if self.select is weights else [f"select={name_of(self.select)}"]
        return f"{kind.name}({', '.join(items)})"

    def on(self, params: PyTree, known: dict[int, list[bool]]) -> Iterator[tuple[Kind, tuple[int, ...]]]:
        """Kinds, each with the places that it takes among the trained arrays. `known` holds selections by id."""
        floats, others = partition_trained(params)
        options = {name: option.on(name, params) for name, option in (self.options or {}).items()}
        own = {i for name, (_, values) in options.items() if name != "center" for i in values}
        is_bounds = isinstance(self.kind, Bounds)
        taken = own if is_bounds else set()
        if not (is_bounds and self.select is weights and options and all(x is None for x, _ in options.values())):
            if id(self.select) not in known:
                known[id(self.select)] = selected(self.select, params)
            taken = taken | {i for i, flag in enumerate(known[id(self.select)]) if flag}

        def name(i: int) -> str:
            return repr(path_of(list(leaves_of(params))[i]) or "the array")

        for i in sorted(own.intersection(others.places) - taken):
            raise ValueError(
                f"{self} has factors for {name(i)}, which it does not take. Put None there, or widen select=."
            )
        places = [k for k, i in enumerate(others.places) if i in taken]
        for k in places:
            i, shape = others.places[k], floats[k].shape
            found = {key: by_leaf.get(i, for_all) for key, (for_all, by_leaf) in options.items()}
            values = {key: x for key, x in found.items() if x is not None}
            if fault := _misfit(self.kind, shape, values):
                raise ValueError(
                    f"{self} takes {name(i)}, whose shape {shape} {fault}, or leave the array out with select=."
                )
            if options:
                yield from ((kind, (k,)) for kind in _with_options(self.kind, len(shape), **values))
        if not options:
            yield self.kind, tuple(places)


def _misfit(kind: Kind, shape: tuple[int, ...], values: dict[str, Numeric]) -> str:
    if not all(-len(shape) <= axis < len(shape) for axis in kind.axes):
        return "has no such axis. Change axis="
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(values, shape)
    if isinstance(kind, GroupLasso) and kind.ids is not None:
        if kind.ids.shape != shape[:1]:
            return f"does not begin with the {len(kind.ids)} of groups=. Give an id for each index of its first axis"
        shapes["factors"] = (kind.count,)
    elif kind.axes:
        shapes["factors"] = kind.norms_shape(shape)
    for name, x in values.items():
        found, wanted = np.shape(x), shapes[name]
        if found and (len(found) != len(wanted) or any(n not in (1, m) for n, m in zip(found, wanted, strict=True))):
            return f"needs {name} of shape {wanted}, or that with axes of length 1, and not {found}. Reshape it"
    return ""


def _with_options(kind: Kind, ndim: int, factors: Any = None, **fields: Any) -> Iterator[Kind]:
    kind = dataclasses.replace(kind, **fields)
    if factors is None:
        yield kind
        return
    may_pin = not is_concrete(factors) or np.isinf(factors).any()
    if isinstance(kind, GroupLasso) and kind.ids is not None and np.ndim(factors):
        xp, factors, ids = on_host_if_concrete(factors, kind.ids)
        factors = leading(xp.broadcast_to(factors, kind.count)[ids], ndim)
    xp, factors, strength, center = on_host_if_concrete(
        factors, kind.strength, 0.0 if kind.center is None else kind.center
    )
    factors, strength, center = (x.astype(working_dtype()) for x in (factors, strength, center))
    is_pinned = factors == np.inf
    # A negative factor could hide behind a strength of 0.
    yield kind.at(strength * xp.where(is_pinned, 0, xp.where(factors < 0, np.nan, factors)))
    if may_pin:
        ends = (xp.where(is_pinned, center, end) for end in (-np.inf, np.inf))
        yield Pin(0.0, (), kind.center, None, *ends)
