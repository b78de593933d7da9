"""The loops compile for the user, so they must notice when a function's surroundings have changed."""

import gc
import os
import subprocess
import sys
import weakref
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxobj as jo
from jaxobj.tracing.compiling import _jitted
from tests.compare import assert_close

X, Y, W = np.ones(4), np.full(4, 6.0), jnp.ones(1)


@pytest.mark.parametrize("first, second", [(1.0, 2.0), (np.ones(4), np.full(4, 2.0))], ids=["number", "array"])
def test_a_changed_global_is_seen_and_an_unchanged_one_is_not_compiled_again(first, second):
    cell, optimizer = SimpleNamespace(scale=first, traces=0), optax.sgd(0.0)

    def model(w, x):
        cell.traces += 1
        return w * x * cell.scale

    def results():
        objective = jo.objective(model, jo.squared_error)
        return [
            jo.evaluate(objective, W, (X, Y)).mean,
            *(jo.fit(objective, W, data, optimizer).history[0] for data in ((X, Y), [(X, Y)])),
            jo.minimize(objective, W, (X, Y)).params[0],
            jo.kkt_residual(objective, W, (X, Y)),
            jo.zeroing_strength(objective, W, (X, Y)),
        ]

    assert_close(results(), [25, 25, 25, 6, 10, 12])
    cell.scale = second
    assert_close(results(), [16, 16, 16, 3, 16, 24])
    cell.traces = 0
    assert len(results()) == cell.traces  # One look each.


@pytest.mark.parametrize("size", [None, 2], ids=["whole", "chunked"])
def test_a_float64_array_that_is_changed_in_place(size):
    scale, still, batch = np.ones(1), optax.sgd(0.0), jo.Batch(X, Y, Y > 0)
    objective = jo.objective(lambda w, x: w * (x * scale), jo.squared_error)
    objective = jo.chunked(objective, size) if size else objective
    for scale[0] in 1, 2:
        found = jo.evaluate(objective, W, batch).mean, jo.fit(objective, W, batch, still).history[0]
        assert_close(found, [(6 - scale[0]) ** 2] * 2)
        assert_close(jo.minimize(objective, W, batch).params, 6 / scale)


@pytest.mark.parametrize(
    "scaled_by",
    [
        lambda s: jax.jit(partial(jnp.multiply, jnp.full(4, s))),
        lambda s: partial(jax.pure_callback, lambda x: np.asarray(x) * s, W.repeat(4)),
    ],
    ids=["jit", "callback"],
)
def test_a_backbone_that_is_swapped(scaled_by):
    objective = jo.objective(lambda w, x: w * backbone(x), jo.squared_error)
    for scale in 1.0, 2.0:
        backbone = scaled_by(scale)
        assert jo.evaluate(objective, W, (X, Y)).mean == (6 - scale) ** 2


def test_a_changed_schedule_or_derivative_rule_is_seen():
    cell = SimpleNamespace(rate=0.1, gain=1.0)
    passed = jax.custom_vjp(lambda w: w)
    passed.defvjp(lambda w: (w, None), lambda _, g: (cell.gain * g,))
    objective, optimizer = jo.objective(lambda w, x: passed(w) * x, jo.squared_error), optax.sgd(lambda _: cell.rate)
    for cell.rate, cell.gain in (0.1, 1.0), (0.2, 1.0), (0.2, -1.0):
        assert_close(jo.fit(objective, W, (X, Y), optimizer).params[0], 1 + 10 * cell.rate * cell.gain)


def test_keywords_that_are_equal_but_of_other_types():
    objective = jo.objective(lambda _, x, k: x * k, jo.absolute_error)
    batch = np.full(2, 200, np.uint8), np.zeros(2)
    assert [jo.evaluate(objective, None, batch, k=k).mean for k in (2, 2.0)] == [400 - 256, 400]


def test_a_global_that_only_a_later_shape_reads():
    cell, still = SimpleNamespace(scale=1.0), optax.sgd(0.0)
    objective = jo.objective(lambda w, x: w * x * (cell.scale if len(x) == 1 else 1), jo.absolute_error)
    batches = [(X, 0 * X), (X[:1], 0 * X[:1])]
    for cell.scale in 1.0, 6.0:
        assert_close(jo.evaluate(objective, W, batches).mean, (4 + cell.scale) / 5)
        for data, size in (batches, None), ((X, 0 * X), 3):
            assert jo.fit(objective, W, data, still, batch_size=size).history.tolist() == [1, cell.scale]


@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray])
def test_a_changed_table_is_an_argument_of_one_program(convert):
    cell, still, batch = SimpleNamespace(), optax.sgd(0.0), (np.arange(4), Y)
    whole = jo.objective(lambda w, i: w * jnp.take(cell.table, i), jo.squared_error)
    tables = []
    for scale in 1, 2, 3:
        cell.table = convert(np.full(1000, scale, np.float32))
        tables.append(weakref.ref(cell.table))
        before = _jitted.cache_info().misses
        for objective in whole, jo.chunked(whole, 2):
            found = jo.evaluate(objective, W, batch).mean, jo.fit(objective, W, batch, still).history[0]
            assert_close(found, [(6 - scale) ** 2] * 2)
        assert_close(jo.minimize(whole, W, batch).params[0], 6 / scale)
        assert (_jitted.cache_info().misses == before) or scale == 1
    gc.collect()
    assert tables[1]() is None


def test_one_program_serves_every_strength():
    for strength in 1.0, 2.0:
        objective, before = jo.objective(jnp.multiply, jo.squared_error, penalty=jo.l2(strength)), _jitted.cache_info()
        assert jo.fit(objective, W, (X, Y), optax.sgd(0.0)).history[0] == 25 + strength
        assert_close(jo.minimize(objective, W, (X, Y)).params[0], 6 / (1 + strength))
    assert _jitted.cache_info().misses == before.misses


@pytest.mark.parametrize("convert", [lambda x: x, jnp.asarray])
def test_an_array_inside_the_models_own_loop(convert):
    def model(w, x):
        return w * jax.lax.scan(lambda x, _: (x * convert(scale), None), x, length=1)[0]

    scale = np.ones(4)
    for scale[:] in 1, 2:
        assert jo.evaluate(jo.objective(model, jo.squared_error), W, (X, Y)).mean == (6 - scale[0]) ** 2


def test_constants_that_print_alike():
    for constant in 0.0, -0.0:
        objective = jo.objective(lambda w, x, c=constant: jnp.copysign(x, c), jo.squared_error)
        assert jo.evaluate(objective, W, (X, Y)).mean == (6 - np.copysign(1, constant)) ** 2


def test_a_closed_over_ref():
    scale = jax.new_ref(jnp.ones(()))
    objective = jo.objective(lambda w, x: w * x * scale[...], jo.squared_error)
    for value in 1.0, 2.0:
        scale[...] = value
        found = [jo.evaluate(o, W, (X, Y)).mean for o in (objective, jo.chunked(objective, 2))]
        assert_close([*found, jo.fit(objective, W, (X, Y), optax.sgd(0.0)).history[0]], [(6 - value) ** 2] * 3)
        assert_close(jo.minimize(objective, W, (X, Y)).params[0], 6 / value)


def test_all_this_with_closed_over_arrays_as_literals():
    """JAX is moving to this setting, which it reads on import."""
    tests = "table or own_loop or backbone or (in_place and whole) or later_shape"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", tests]
    done = subprocess.run(command, env=os.environ | {"JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS": "1"}, capture_output=True)
    assert not done.returncode, done.stdout.decode()
