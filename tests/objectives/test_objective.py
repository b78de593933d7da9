import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.linear_model import Ridge

import jaxobj as jo
from tests.compare import assert_close, assert_lowers_for_accelerators, linear, zeros_for

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(20, 3)), rng.normal(size=20)
PARAMS = {"w": np.array([1.0, -2.0, 0.5]), "b": np.array(0.3)}
RIDGE = jo.objective(linear, jo.squared_error, penalty=jo.l2(0.1))


def closed_form(x, y):
    r, w = x @ PARAMS["w"] + PARAMS["b"] - y, PARAMS["w"]
    return (r**2).mean() + 0.1 * w @ w, {"w": 2 * r @ x / len(y) + 0.2 * w, "b": 2 * r.mean()}


@pytest.mark.parametrize("batch", [(X, Y), [X, Y], jo.Batch(X, Y)])
def test_value_gradient_and_terms(batch):
    assert_close(jax.jit(jax.value_and_grad(RIDGE))(PARAMS, batch), closed_form(X, Y))
    terms = RIDGE.terms(PARAMS, batch)
    assert_close((terms.loss + terms.penalty, terms.penalty, terms.weight), (closed_form(X, Y)[0], 0.525, 20))


@pytest.mark.parametrize("junk", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("call", [lambda f: f, jax.jit])
def test_non_finite_inputs_in_masked_rows(junk, call):
    mask = np.arange(20) % 3 > 0
    x = np.where(mask[:, None], X, junk)
    assert_close(call(jax.value_and_grad(RIDGE))(PARAMS, jo.Batch(x, Y, mask)), closed_form(X[mask], Y[mask]))
    sequences = jo.Batch(x.reshape(4, 5, 3), Y.reshape(4, 5), weight=mask.reshape(4, 5))
    assert_close(call(jax.value_and_grad(RIDGE))(PARAMS, sequences), closed_form(X[mask], Y[mask]))
    empty = call(jax.grad(RIDGE))(PARAMS, jo.Batch(x, Y, mask & False))
    assert_close(empty, {"w": 0.2 * PARAMS["w"], "b": 0})
    assert not np.isfinite(call(RIDGE)(PARAMS, jo.Batch(x, Y, mask | True)))


def test_stand_in_inputs_suit_a_model_that_fails_at_zero_and_one():
    objective = jo.objective(lambda w, x: w * jnp.log(x - 1), jo.absolute_error)
    batch = jo.Batch(np.array([np.nan, 1 + np.e]), np.zeros(2), np.array([False, True]))
    assert_close(jax.jit(jax.grad(objective))(1.0, batch), 1)


def test_finite_inputs_reach_the_model_unchanged():
    inputs = {"x": X[:2], "bias": np.triu(np.full((2, 3, 3), -1e9), 1), "ids": np.array([[7, 8, 9]] * 2), "tag": "a"}
    objective = jo.objective(lambda _, inputs: (inputs["x"], inputs), jo.squared_error, has_aux=True)
    _, seen = objective(None, jo.Batch(inputs, X[:2], np.array([[0, 0, 1]] * 2)))
    assert seen.pop("tag") == "a"
    for name, value in seen.items():
        np.testing.assert_allclose(value, inputs[name], rtol=1e-7)


def test_hessian():
    assert_close(jax.hessian(RIDGE)(PARAMS, (X, Y))["w"]["w"], X.T @ X / 10 + 0.2 * np.eye(3))


def test_penalized_keeps_the_batch_and_keywords():
    objective = jo.penalized(lambda p, batch, scale: scale * sum(batch), jo.l1(2))
    assert objective(PARAMS, (1, 2, 3), scale=2.0) == 19
    assert jo.penalized(RIDGE, jo.l1(2)).terms(PARAMS, (X, Y)).weight == 20


def test_lbfgs_and_a_vmap_over_strengths_reach_scikit_learns_ridge():
    def solve(strength):
        objective, optimizer = jo.objective(linear, jo.squared_error, penalty=jo.l2(strength)), optax.lbfgs()

        def step(_, carry):
            params, state = carry
            value, grads = optax.value_and_grad_from_state(objective)(params, (X, Y), state=state)
            updates, state = optimizer.update(
                grads, state, params, value=value, grad=grads, value_fn=objective, batch=(X, Y)
            )
            return optax.apply_updates(params, updates), state

        return jax.lax.fori_loop(0, 15, step, (zeros_for(X), optimizer.init(zeros_for(X))))[0]["w"]

    strengths = np.array([0.01, 0.3, 5])
    assert_close(
        jax.jit(jax.vmap(solve))(strengths), np.stack([Ridge(20 * s).fit(X, Y).coef_ for s in strengths]), 1e-3
    )


def test_one_trace_serves_objectives_of_any_strength_and_they_may_be_static():
    model = chex.assert_max_traces(lambda p, x: linear(p, x), n=1)
    call = jax.jit(lambda objective: objective(PARAMS, (jnp.asarray(X), Y)))
    for strength in 0.1, 0.3:
        objective = jo.objective(model, jo.squared_error, penalty=jo.l2(strength))
        assert_close(call(objective), closed_form(X, Y)[0] + (strength - 0.1) * 5.25)
    assert_close(jax.jit(lambda objective: objective(PARAMS, (X, Y)), static_argnums=0)(RIDGE), closed_form(X, Y)[0])


def test_lowers_for_accelerators():
    objective = jo.objective(linear, jo.huber, penalty=jo.l1(1) + jo.group_lasso(1, axis=0))
    for form in objective, jo.chunked(objective, 8):
        assert_lowers_for_accelerators(jax.value_and_grad(form), PARAMS, jo.Batch(X, Y, Y > 0, Y**2))


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: RIDGE(PARAMS, (X, Y, Y > 0)), ValueError, "jo.Batch"),
        (lambda: RIDGE(PARAMS, {"x": X, "y": Y}), TypeError, "pair"),
        (lambda: jo.objective(linear, jo.huber, reduction="none"), ValueError, "reduce_loss"),
        (lambda: jo.objective(linear, jo.huber, has_aux=True)(PARAMS, (X[:2], Y[:2])), TypeError, "aux"),
        (lambda: jo.penalized(linear, jo.l1(1))(PARAMS, X), ValueError, "scalar"),
        (lambda: jax.grad(jo.objective(linear, jo.hinge))(PARAMS, (X, Y)), ValueError, "labels"),
    ],
)
def test_misuse_raises(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_importing_changes_no_setting_and_loads_no_extra():
    script = """
import sys, jax, optax
before = dict(jax.config.values)
import jaxobj
assert jax.config.values == before
assert not {"matplotlib", "sklearn", "flax", "equinox", "torch", "chex", "pandas"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 2)  # Fails once a backend has started.
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
