import re

import chex
import jax
import numpy as np
import pytest

# For tests of a program's structure, most of whose time would go to LLVM's optimiser.
QUICK = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
QUICK |= {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}
needs_nnx = pytest.mark.xfail(jax.__version_info__ >= (0, 12), raises=ImportError, reason="NNX 0.12 imports internals")
SEVERAL_OPERANDS = r"stablehlo\.reduce\([^)]*\), \("


def assert_close(actual, expected, rtol=1e-5, atol=0.0):
    """Leaf by leaf, with the error relative to the leaf's largest entry. What is not finite never passes."""
    actual, expected = ([np.asarray(x, np.float64) for x in jax.tree.leaves(tree)] for tree in (actual, expected))
    assert all(np.isfinite(x).all() for x in actual + expected), (actual, expected)
    chex.assert_trees_all_equal_shapes(actual, expected)
    for a, b in zip(actual, expected, strict=True):
        chex.assert_trees_all_close(a, b, rtol=0, atol=atol + rtol * np.abs(b).max(initial=0))


def lowered_for(platform, fn, *args):
    return jax.jit(fn).trace(*args).lower(lowering_platforms=(platform,)).as_text()


def assert_lowers_for_accelerators(fn, *args):
    """With none of the CPU's tricks. Lowering for another platform itself refuses a call to the host."""
    traced = jax.jit(fn).trace(*args)
    for platform in "cuda", "tpu":
        text = traced.lower(lowering_platforms=(platform,)).as_text()
        text = re.sub(r"(?s)func.func private @argm.*?\n  }\n", "", text)  # JAX's own reduce of several operands
        assert not re.findall(rf"optimization_barrier|{SEVERAL_OPERANDS}|{0x7EF311C7}", text)


def linear(params, x):
    product = x @ params["w"]
    return product + jax.numpy.array(params["b"], ndmin=product.ndim)


def zeros_for(x, *outputs):
    return {"w": jax.numpy.zeros((x.shape[1], *outputs)), "b": jax.numpy.zeros(outputs)}
