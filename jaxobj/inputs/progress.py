"""The progress bar of loops over a user's data."""

from typing import Any


def progress_bar(unit: str, shown: bool, **extent: Any) -> Any:
    """A text bar, the same in terminals and notebooks, that appears once a loop has run for two seconds.

    `extent` is tqdm's `iterable=` or `total=`.
    """
    from tqdm import tqdm  # Imported here to keep `import jaxobj` quick.

    return tqdm(unit=unit, delay=2, disable=not shown, **extent)
