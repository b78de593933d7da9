"""Walk any model down its strengths in blocks, each starting where the last ended."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxobj.numerics.blocks import first_block
from jaxobj.tracing.compiling import compiled
from jaxobj.training.paths.blocks import FEW, Block, Tier, tiers
from jaxobj.training.paths.layers import penalised_leaves
from jaxobj.training.solver.posed import Posed
from jaxobj.training.solver.restarts import Status

_LANES = 10  # strengths at a time, which share each pass over the data
_RETRIES = 4  # with other columns, before taking more


class Walker:
    """Solves blocks in the smallest tier that is enough, and returns only results that hold on the whole problem."""

    def __init__(self, posed: Posed, limits: tuple, count: int) -> None:
        self._limits, self._lanes, self._tiers = limits, min(_LANES, count), tiers(posed)
        self._tier, self._dtype = next(self._tiers), posed.dtype
        self._start = posed.start()
        self._starts: Any = self._start[None]
        self._scores: Any = np.zeros(0)
        self._curvature: Any = np.zeros_like(self._start)
        # A network that a strong penalty has zeroed has no gradient, and would stay so at every weaker one.
        self._is_warm = len(penalised_leaves(posed)) == 1

    def _run(self, strengths: np.ndarray, holds: bool) -> Block:
        tier, columns = self._tier, None
        if tier.inputs is not None:
            scores = self._scores if self._scores.size else np.zeros(tier.inputs.shape[-1])
            columns = np.sort(np.argpartition(-scores, tier.capacity)[: tier.capacity]).astype(np.int32)
        args = (
            first_block(self._starts, self._lanes),
            first_block(strengths, self._lanes).astype(self._dtype),
            np.bool_(holds),
            columns,
            self._curvature,
        )
        return jax.device_get(compiled(Tier.run, tier)(*args, self._limits))

    def _solved(self, strengths: np.ndarray, *, holds: bool = False) -> tuple[Block, int]:
        """A block, and how many of these strengths it has solved, from the first on."""
        for retries in itertools.count(1):
            block, tier = self._run(strengths, holds), self._tier
            if block.is_kinked.any() and not tier.meets_kinks:
                self._tier = dataclasses.replace(tier, meets_kinks=True)
                continue
            is_good = block.is_whole & block.is_faithful
            count = min(int(np.append(is_good, False).argmin()), len(strengths))
            if not block.is_faithful.all():
                *_, self._tier = self._tiers
            elif self._is_warm and np.isfinite(block.w).all() and (block.status != Status.DIVERGED).all():
                self._starts, self._curvature = block.w[min(count, self._lanes - 1) :], block.curvature
            if self._tier.inputs is not None:
                self._scores = block.scores[min(count, self._lanes - 1) :].max(0)
                is_crowded = np.isinf(self._scores).sum() > 0.7 * tier.capacity
                if (is_crowded and (count < self._lanes or tier.capacity == FEW)) or (
                    retries % _RETRIES == 0 and not count
                ):
                    self._tier = next(self._tiers)
            if count:
                return block, count
        raise AssertionError

    def zeroing(self, guess: float) -> float:
        return float(self._solved(np.array([guess]), holds=True)[0].zeroing)

    def along(self, strengths: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """Each strength's weights, value and status. They must descend."""
        if self._tier.inputs is not None and not self._scores.size:
            self.zeroing(1.0)
        while len(strengths):
            block, count = self._solved(strengths[:_LANES])
            yield from zip(*(x[:count] for x in block[:3]), strict=True)
            strengths = strengths[count:]
