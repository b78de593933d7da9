"""Labels that put rows in groups, such as clusters or folds."""

import numpy as np


def label_numbers(name: str, given: object, count: int, live: np.ndarray) -> np.ndarray:
    """A number from 0 for each live row, from labels of any type."""
    labels = np.asarray(given)
    if labels.shape != (count,):
        raise ValueError(f"{name} has shape {labels.shape}, but needs one label for each of the {count} rows.")
    if isinstance(given, list | tuple) and labels.tolist() != list(given):
        labels = np.array(given, object)  # One dtype would make a NaN "nan", or round large ids together.
    if isinstance(given, np.ma.MaskedArray) and np.ma.is_masked(given):
        labels = np.where(given.mask, np.array(None), labels)
    labels = labels[live]
    try:
        is_missing = labels != labels
        if labels.dtype == object:
            seen: dict[object, int] = {}
            is_missing |= np.array([x is None for x in labels])
            labels = np.array([seen.setdefault(x, len(seen)) for x in labels])
    except TypeError:  # pandas's NA has no truth value, and a list has no hash.
        raise ValueError(f"{name} must hold a number or a string for each live row, and none missing.") from None
    if is_missing.any():
        raise ValueError(f"{name} has no label in row {live[is_missing.argmax()]}. Give it one, or mask the row.")
    return np.unique(labels, return_inverse=True)[1]
