"""Opens penalties that were pickled in format 1, which name this module and its class."""

from typing import Any

from jaxobj.penalties.kinds import L1, L2, GroupLasso
from jaxobj.penalties.summand import Summand


class Term:
    def __setstate__(self, state: dict[str, Any]) -> None:
        kind = next(kind for kind in (L1, L2, GroupLasso) if kind.name == state["kind"])
        self.summand = Summand(kind(state["strength"], state["axis"]), state["select"])
