"""One summand of a penalty: a kind with its strength, and a choice of leaves."""

import dataclasses

import jax

from jaxobj.inputs.names import shown
from jaxobj.penalties.kinds import Kind
from jaxobj.penalties.selection import Select, name_of
from jaxobj.penalties.weights import weights


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Summand:
    kind: Kind
    select: Select = jax.tree.static(default=weights)

    def __str__(self) -> str:
        axes = self.kind.axes
        axis = f", axis={axes[0] if len(axes) == 1 else axes}" if axes else ""
        select = "" if self.select is weights else f", select={name_of(self.select)}"
        return f"{self.kind.name}({shown(self.kind.strength)}{axis}{select})"
