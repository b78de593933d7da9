"""Time contenders against each other, after checking that they agree."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

OURS = "jaxobj"


@dataclass
class Contender:
    run: Callable[[], Any]
    compile_seconds: float | None = None
    temporary_bytes: int | None = None
    checked: bool = True  # False for a floor, which computes something else
    to_host: Callable[[Any], Any] = np.asarray


@dataclass
class Row:
    """`seconds` is per call. `ratios` is each contender's time over ours, so above 1 is a win."""

    suite: str
    case: str
    peer: str
    seconds: dict[str, float]
    ratios: dict[str, float]
    compile_seconds: dict[str, float] = field(default_factory=dict)
    temporary_bytes: dict[str, int] = field(default_factory=dict)
    note: str = ""


def jitted(fn: Callable, *args: Any, checked: bool = True) -> Contender:
    """`fn` compiled ahead of time. The compile time includes tracing."""
    start = time.perf_counter()
    compiled = jax.jit(fn).lower(*args).compile()
    seconds = time.perf_counter() - start
    return Contender(lambda: compiled(*args), seconds, compiled.memory_analysis().temp_size_in_bytes, checked)


def require_agreement(case: str, contenders: dict[str, Contender], tolerance: float) -> None:
    ours = jax.tree.leaves(contenders[OURS].run())
    for name, contender in contenders.items():
        if name == OURS or not contender.checked:
            continue
        for a, b in zip(ours, jax.tree.leaves(contender.run()), strict=True):
            a, b = np.asarray(a, np.float32), np.asarray(contender.to_host(b), np.float32)
            error = np.linalg.norm((a - b).ravel()) / max(np.linalg.norm(a.ravel()), 1e-30)
            if not error <= tolerance:
                raise AssertionError(f"{case}: {name} differs from {OURS} by {error:.1e}, relative.")


def _burst(run: Callable[[], Any], seconds: float) -> float:
    """The median of calls in a row, which lets thread pools and the allocator settle after a rival."""
    times = []
    while sum(times) < seconds:
        start = time.perf_counter()
        jax.block_until_ready(run())
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def race(
    suite: str, case: str, contenders: dict[str, Contender], *, tolerance: float | None = 1e-3, rounds: int = 9
) -> Row:
    """Interleave the contenders, in alternating order. The row's peer is the fastest that is no floor."""
    if tolerance is not None:
        require_agreement(case, contenders, tolerance)
    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    for i in range(rounds):
        for name in names[::-1] if i % 2 else names:
            times[name].append(_burst(contenders[name].run, 0.025))
    ratios = {name: float(np.median(np.divide(times[name], times[OURS]))) for name in names[1:]}
    return Row(
        suite,
        case,
        min((name for name in ratios if contenders[name].checked), key=ratios.get),
        {name: statistics.median(times[name]) for name in names},
        ratios,
        {name: c.compile_seconds for name, c in contenders.items() if c.compile_seconds is not None},
        {name: c.temporary_bytes for name, c in contenders.items() if c.temporary_bytes is not None},
    )
