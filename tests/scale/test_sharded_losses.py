import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxobj as jo
from tests.compare import QUICK, assert_close
from tests.scale.meshes import assert_gathers_nothing_large, each_axis_type, mesh_of, sharded
from tests.table import TABLE, draw, each_loss, oracle_along, oracle_gradient

CLASS_LOSSES = {name: case for name, case in TABLE.items() if jax.tree.leaves(draw(case, 1))[0].ndim == 2}


def compiled_for(case, args):
    both = jax.value_and_grad(lambda p, y, mask: jo.reduce_loss(case.loss, p, y, mask=mask, reduction="sum"))
    return jax.jit(both).lower(*args).compile(QUICK)


@each_loss
def test_batch_axis(case):
    (p, y), copies = draw(case, 4), 9000
    mask = np.array([True, False, True, True])
    gradient = jax.tree.map(lambda g: (g.T * mask).T, oracle_gradient(case, p, y))
    for axis_type in AxisType.Auto, AxisType.Explicit:
        with jax.set_mesh(mesh_of(axis_type)):
            args = sharded(jax.tree.map(lambda x: np.repeat(x, copies, 0), (p, y, mask)), P("d"))
            compiled = compiled_for(case, args)
            value, found = compiled(*args)
        assert_close(value / copies, oracle_along(case, p, y) @ mask, 3e-5)
        assert_close(jax.tree.map(lambda g: np.asarray(g)[::copies], found), gradient)
        assert_gathers_nothing_large(compiled, 16)


@pytest.mark.parametrize("name", ["huber", "binary_cross_entropy", "gaussian_nll", "cross_entropy", "focal-soft"])
def test_only_the_prediction_is_sharded(name):
    case, (p, y), mask = TABLE[name], draw(TABLE[name], 8), np.arange(8) > 2
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        args = sharded(p, P("d")), y, mask
        values = (compiled_for(case, args)(*args)[0], jo.reduce_loss(case.loss, *args[:2], mask=mask, reduction="sum"))
    assert_close(values, [oracle_along(case, p, y) @ mask] * 2)


@each_axis_type
@pytest.mark.parametrize("name", CLASS_LOSSES)
def test_class_axis(name, axis_type):
    case, rows, classes = CLASS_LOSSES[name], 8, 8192
    p, y = draw(case, rows)
    noise = np.random.default_rng(0).normal(size=(rows, classes)).astype(np.float32)
    p = case.legal(jax.tree.map(lambda x: np.tile(x, classes // 4) + noise, p))
    y = y * 2001 if y.dtype.kind == "i" else np.pad(y, [(0, 0), (classes - 4, 0)]) if y.ndim == 2 else y
    args = p, y, np.arange(rows) > 0
    expected = compiled_for(case, args)(*args)
    with jax.set_mesh(mesh_of(axis_type)):
        args = jax.tree.map(lambda x: sharded(x, P(None, "d") if x.ndim == 2 else P()), args)
        compiled = compiled_for(case, args)
        assert_close(compiled(*args), expected)
    assert_gathers_nothing_large(compiled, 8 * rows)
