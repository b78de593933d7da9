"""Loops over a user's data: their progress bar, and how often they come up for air."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

_WINDOW_SECONDS = 0.1


def progress_bar(items: Iterable | None, total: int | None, unit: str, shown: bool) -> Any:
    """A text bar, the same in terminals and notebooks, that appears once a loop has run for two seconds."""
    from tqdm import tqdm  # Imported here to keep `import jaxobj` quick.

    return tqdm(items, total=total, unit=unit, delay=2, disable=not shown)


def window_lengths(longest: int) -> Iterator[int]:
    """How many steps to send to the device next, so that the bar moves and Ctrl-C is heard."""
    length = 1
    while True:
        start = time.perf_counter()
        yield length
        length = min(2 * length, longest) if time.perf_counter() - start < _WINDOW_SECONDS else max(length // 2, 1)
