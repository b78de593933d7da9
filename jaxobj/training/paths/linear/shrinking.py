"""A penalty's proximal map in NumPy, where a change of size costs no compiling."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxobj.penalties.kinds import L1, L2, Bounds, GroupLasso

Prox = Callable[[np.ndarray], np.ndarray]


class Shrinker:
    """Some entries of a flat penalty without centres. An entry at −1 has no penalty."""

    def __init__(self, kinds: tuple[Any, ...], index: np.ndarray) -> None:
        self._kinds, self._ids = list[Any](), None
        for kind in kinds:
            neutral = {"strength": 0} | ({"lower": -np.inf, "upper": np.inf} if isinstance(kind, Bounds) else {})
            fields = {name: np.where(index < 0, x, getattr(kind, name)[index]) for name, x in neutral.items()}
            self._kinds.append(dataclasses.replace(kind, **fields))
            if isinstance(kind, GroupLasso):
                self._ids = np.unique(np.where(index < 0, -1, np.asarray(kind.ids)[index]), return_inverse=True)[1]
        zeros = np.zeros(len(index), kinds[0].strength.dtype)
        self.l1: np.ndarray = sum((np.asarray(x.strength) for x in self._kinds if isinstance(x, L1)), zeros)
        self.l2: np.ndarray = sum((np.asarray(x.strength) for x in self._kinds if isinstance(x, L2)), zeros)

    def _sums(self, x: np.ndarray) -> np.ndarray:
        assert self._ids is not None
        return np.stack([np.bincount(self._ids, row) for row in x]).astype(x.dtype)

    def norm(self, x: np.ndarray) -> np.ndarray:
        """Of each entry's group, in each row."""
        return np.abs(x) if self._ids is None else np.sqrt(self._sums(x * x)).take(self._ids, 1)

    def levelled(self, x: np.ndarray) -> np.ndarray:
        """Equal within each group, as the steps of `prox` must be."""
        return x if self._ids is None else np.divide(*self._sums(np.stack([x, np.ones_like(x)])))[self._ids]

    def held(self) -> "Shrinker":
        """With L1 and group terms that no gradient can overcome."""
        held = copy.copy(self)
        held._kinds = [x.at(x.strength * 2.0**60) if isinstance(x, L1) else x for x in self._kinds]
        return held

    def prox(self, steps: np.ndarray, *, smooth: bool = True) -> Prox:
        """The map for these steps, which include the strength. The L2 terms are the `smooth` ones."""
        maps = []
        for kind in (x for x in self._kinds if smooth or not isinstance(x, L2)):
            maps.append(self._map(kind, steps * kind.strength))
            steps = kind.step_after(steps)

        def prox(x: np.ndarray) -> np.ndarray:
            for each in maps:
                x = each(x)
            return x

        return prox

    def _map(self, kind: Any, amount: np.ndarray) -> Prox:
        if isinstance(kind, L2):
            factor = 1 / (1 + 2 * amount)
            return lambda x: x * factor
        if isinstance(kind, Bounds):
            return lambda x: np.minimum(np.maximum(x, kind.lower), kind.upper)
        if isinstance(kind, GroupLasso):
            return lambda x: x * np.fmax(1 - amount / self.norm(x), amount == 0)
        least = -amount
        return lambda x: x - np.minimum(np.maximum(x, least), amount)
