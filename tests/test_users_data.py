"""Data and arguments as users hold them give the clean result, or an error that says what to do."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxobj as jo
from tests.compare import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")

SLOPE, SGD = jo.objective(lambda w, x: w * x, jo.squared_error), optax.sgd(0.1)
DATA = np.ones(4), np.ones(4)
W, LASSO = jnp.ones(4), jo.penalized(SLOPE, jo.l1(0.1))
SPARSE = jo.proximal(SGD, LASSO)


def on(*flags):
    return jo.penalized(SLOPE, jo.l1(0.1, select=list(flags)))


def first_values(objective, params, batch):
    """The objective at `params`, as each loop over a user's data finds it."""
    return [
        jo.evaluate(objective, params, batch).mean,
        jo.fit(objective, params, batch, SGD).history[0],
        jo.fit(objective, params, [batch], SGD).history[0],
        jo.chunked(objective, 2)(params, batch),
    ]


def test_int64_inputs_do_not_wrap():
    objective = jo.objective(lambda w, x: w * (x / 1e9), jo.squared_error)
    batch = np.array([3 * 10**9]), np.array([6.0])
    assert_close(first_values(objective, 1.0, batch), [9] * 4)
    assert_close(jo.minimize(objective, 1.0, batch).params, 2)


def test_a_table_of_mixed_columns_with_missing_labels():
    table, labels = pd.DataFrame({"a": [1.0, 2, 3], "b": [True, False, True]}), pd.Series([0, None, 1], dtype="Int64")
    objective = jo.objective(lambda w, x: x @ w, jo.squared_error)
    assert_close(first_values(objective, jnp.ones(2), jo.Batch(table, labels, labels.notna())), [6.5] * 4)


def test_a_loader_that_refills_one_buffer():
    objective = jo.objective(lambda w, x: w * (x @ jnp.eye(512)).mean(1), jo.absolute_error)

    def loader():
        buffer = np.zeros((512, 512), np.float32)
        for i in range(12):
            buffer[:] = i
            yield buffer, np.zeros(512)

    assert jo.evaluate(objective, 1.0, loader()).mean == 5.5
    assert jo.fit(objective, 1.0, loader(), optax.sgd(0.0)).history.tolist() == list(range(12))


def test_a_weight_per_column():
    batch = jo.Batch(np.ones((3, 2)), np.array([[0, 3]] * 3), weight=np.array([[1, 3]]))
    assert_close(first_values(SLOPE, 1.0, batch), [3.25] * 4)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: jo.squared_error(np.zeros(2), np.ma.array([1, 99], mask=[0, 1])), "mask="),
        (lambda: jo.minimize(SLOPE, {"w": jnp.zeros(3), "b": 0}, DATA), r"\['b'\] is an integer"),
        (lambda: jo.fit(SLOPE, np.array([0]), DATA, SGD), "is an integer"),
        (lambda: jo.fit(SLOPE, None, DATA, SGD), "no floating-point"),
        (lambda: jo.fit(SLOPE, 0.0, SGD, DATA), "order of the arguments"),
        (lambda: jo.fit(SLOPE, 0.0, DATA, optax.adam), "was called"),
        (lambda: jo.fit(SLOPE, W, DATA, SPARSE), "Build it again"),
        (lambda: jo.fit(SLOPE, 0.0, DATA, optax.lbfgs()), "jo.minimize"),
        (lambda: optax.chain(optax.clip(1.0), SPARSE).init(W), "chain inside"),
        (lambda: jo.accumulate(optax.named_chain(("a", SPARSE), ("b", SGD)), LASSO, 2).init(W), "chain inside"),
        (lambda: jo.fit(SLOPE, W, DATA, optax.apply_if_finite(SPARSE, 1)), "Build it again"),
        (lambda: jo.proximal(optax.contrib.schedule_free_adamw(0.1), LASSO).init(W), "schedule-free"),
        (lambda: jo.fit(SLOPE, {"w": W, "z": W * 1j}, DATA, SGD), "is complex"),
        (lambda: jo.reduce_loss(jo.huber, W, W, weight=np.full(4, 1e-50)), "Divide them by the largest"),
        (lambda: jax.vmap(lambda w: jo.evaluate(SLOPE, w, DATA))(W), "cannot go through"),
        (lambda: jax.jit(lambda: jo.fit(SLOPE, W, DATA, SGD))(), "cannot go through"),
        (lambda: jo.fit(SLOPE, W, lambda: [DATA], SGD), "Call it"),
        (lambda: jo.proximal(SPARSE, LASSO).init(W), "twice"),
        (lambda: jo.fit(jo.penalized(SLOPE, jo.l1(0.1000004)), W, DATA, SPARSE), "Build it again"),
        (lambda: jo.accumulate(jo.proximal(SGD, on(True, False)), on(False, True), 2).init([W, W]), "selection"),
        (lambda: jo.minimize(SLOPE, 0.0, DATA, sample_weight=np.ones(4)), "weights go in jo.Batch"),
        (lambda: SLOPE(jo.fit(SLOPE, 0.0, DATA, SGD), (jnp.ones(4), 1.0)), "Fit: pass its .params"),
        (lambda: jo.objective(jo.huber, lambda w, x: w * x)({"w": W}, DATA), r"objective\(model, loss\)"),
        (lambda: jo.minimize(SLOPE, 0.0, [jo.Batch(*DATA)] * 2), "one batch"),
        (lambda: jo.l1({"w": np.ones(2)}), "is a dict"),
        (lambda: jo.group_lasso(0.5, axis=2)({"dense": np.ones((2, 2))}), r"0\.5.*'dense'"),
        (lambda: jo.calibration_error(np.zeros(3), np.ones(3)), "jnp.stack"),
    ],
)
def test_usual_mistakes(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
