"""The tests' own assertions can fail."""

import jax
import numpy as np
import pytest

from tests.compare import assert_close, assert_lowers_for_accelerators


@pytest.mark.parametrize(
    "actual, expected", [(1.0, 1.001), (np.nan, np.nan), (0.0, np.inf), (np.ones(2), 1.0), ((1, 1), 1)]
)
def test_assert_close(actual, expected):
    with pytest.raises(AssertionError):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jax.pure_callback(np.sin, x, x),
        jax.lax.optimization_barrier,
        lambda x: jax.lax.reduce((x, x), (0.0, 0.0), lambda a, b: (a[0] + b[0], a[1] + b[1]), (0,)),
    ],
)
def test_assert_lowers_for_accelerators(fn):
    with pytest.raises((AssertionError, ValueError)):
        assert_lowers_for_accelerators(fn, np.ones(2, np.float32))
