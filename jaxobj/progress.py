"""The progress bar of loops over a user's data."""

from collections.abc import Iterable
from typing import Any


def progress_bar(items: Iterable | None, total: int | None, unit: str, shown: bool) -> Any:
    """A text bar, the same in terminals and notebooks, that appears once a loop has run for two seconds."""
    from tqdm import tqdm  # Imported here to keep `import jaxobj` quick.

    return tqdm(items, total=total, unit=unit, delay=2, disable=not shown)
