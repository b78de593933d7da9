"""An objective's losses as a list, whether it was given one or a dict of them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxobj.inputs.types import AnyArray, Loss
from jaxobj.objectives.batch import Batch
from jaxobj.reduction.weighting import entry_weights


class Parts(NamedTuple):
    losses: tuple[Loss, ...]
    names: tuple[str, ...] | None = None  # None for a lone loss, whose data is not in dicts

    def split(self, what: str, given: Any, default: object = None) -> list[Any]:
        """Each loss's item of a dict by name."""
        if self.names is None:
            return [given]
        if given is not None and not isinstance(given, Mapping):
            raise TypeError(
                f"With several losses, {what} must be a dict under their names {list(self.names)}, and not one "
                "array, table or tuple. For a table, pass dict(table)."
            )
        if unknown := [name for name in given or () if name not in self.names]:
            raise ValueError(
                f"{unknown[0]!r} in {what} is not the name of a loss. The losses are {list(self.names)}, so correct "
                "the name or leave it out."
            )
        return [(given or {}).get(name, default) for name in self.names]

    def predictions(self, output: object) -> list[Any]:
        found = self.split("the model's output", output)
        for name, prediction in zip(self.names or (), found, strict=False):
            if prediction is None:
                raise ValueError(f"The model's output has nothing for the loss {name!r}. Return it under that name.")
        return found

    def weights(self, batch: Batch) -> list[AnyArray | None]:
        """Each loss's mask and weights as one array."""

        def each(what: str, given: object) -> list[Any]:
            if not isinstance(given, Mapping):
                return [given] * len(self.losses)
            if self.names is None:
                raise TypeError(f"{what} is a dict, but the objective has one loss. Pass one array.")
            return self.split(what, given)

        return list(map(entry_weights, each("mask", batch.mask), each("weight", batch.weight)))

    def named(self, values: Sequence[object]) -> Any:
        """The reverse of `split`."""
        return values[0] if self.names is None else dict(zip(self.names, values, strict=True))
