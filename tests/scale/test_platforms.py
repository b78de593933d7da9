"""A program depends on where it will run, and on nothing about the host that traced it."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxobj as jo
from tests.compare import SEVERAL_OPERANDS, assert_close, lowered_for


def head_value(hidden, kernel, labels):
    return jo.reduce_loss(jo.cross_entropy, jo.LinearHead(hidden, kernel), labels)


@pytest.mark.parametrize("platform, tile", [("cpu", 256), ("cuda", 2048), ("tpu", 2048)])
def test_export_gives_each_platform_its_own_tiles_and_code(platform, tile):
    args = [jax.ShapeDtypeStruct(*x) for x in [((8192, 16), "float32"), ((16, 32768), "float32"), ((8192,), "int32")]]
    text = jax.export.export(jax.jit(jax.grad(head_value, 1)), platforms=[platform])(*args).mlir_module()
    assert set(re.findall(r"stablehlo.exponential .*<(\d+)x32768x", text)) == {str(tile)}
    for trick in SEVERAL_OPERANDS, "optimization_barrier":
        assert bool(re.search(trick, text)) == (platform == "cpu")


def test_only_a_cpu_gets_the_polynomials():
    x = np.ones(3, np.float32)
    texts = [
        lowered_for(platform, jax.value_and_grad(lambda z: jo.binary_focal(z, x).sum()), x)
        for platform in ("cpu", "cuda")
    ]
    assert [("log_plus_one" in text, "bitcast" in text) for text in texts] == [(False, True), (True, False)]


def test_unsharded_rows_are_cut_in_order_on_a_host_with_several_devices():
    key, x = jax.random.key(0), np.arange(16.0)
    noisy = jo.objective(lambda _, x, key: x * jax.random.uniform(key, x.shape), jo.absolute_error)
    noise = jnp.concatenate([jax.random.uniform(jax.random.fold_in(key, i), (8,)) for i in (0, 1)])
    assert jax.device_count() > 1
    assert_close(jo.chunked(noisy, 8)(None, (x, 0 * x), key=key), (x * noise).mean())
