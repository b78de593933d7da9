"""Cut work into blocks of one shape, so that one program serves them all."""

import numpy as np


def even_size(count: int, most: int) -> int:
    """The least size that covers `count` in as few blocks as `most` does, and so wastes the least."""
    return -(-count // -(-count // most))


def in_blocks(x: np.ndarray, size: int) -> np.ndarray:
    """With the first axis cut into blocks, of which there is at least one. Zeros fill the last."""
    count = max(1, -(-len(x) // size))
    return np.pad(x, [(0, count * size - len(x))] + [(0, 0)] * (x.ndim - 1)).reshape(count, size, *x.shape[1:])


def first_block(x: np.ndarray, size: int) -> np.ndarray:
    """The first `size` rows. If there are too few, the last is repeated."""
    return x[np.minimum(np.arange(size), len(x) - 1)]
