import re

import jax
import numpy as np


def assert_close(actual, expected, rtol=1e-5, atol=0.0):
    """Leaf by leaf, with the error relative to the leaf's largest entry. NaN never passes."""
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert a.shape == b.shape
        np.testing.assert_allclose(a, b, rtol=0, atol=atol + rtol * np.abs(b).max(initial=0), equal_nan=False)


def assert_lowers_for_accelerators(fn, *args):
    exported = jax.export.export(jax.jit(fn), platforms=["cuda", "tpu"])(*args)
    assert exported.platforms == ("cuda", "tpu")
    assert not re.search(r"custom_call @\w*callback", exported.mlir_module())


def linear(params, x):
    product = x @ params["w"]
    return product + jax.numpy.array(params["b"], ndmin=product.ndim)


def zeros_for(x, *outputs):
    return {"w": jax.numpy.zeros((x.shape[1], *outputs)), "b": jax.numpy.zeros(outputs)}
