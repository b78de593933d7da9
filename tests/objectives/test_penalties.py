import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import jaxobj as jo
from tests.compare import assert_close

W = np.array([[3.0, -4.0], [0.0, 0.0], [0.5, 0.0]])


@pytest.mark.parametrize(
    "penalty, value, gradient",
    [
        (jo.l1(2), 15, 2 * np.sign(W)),
        (jo.l2(2), 50.5, 4 * W),
        (jo.elastic_net(l1=2, l2=1), 40.25, 2 * np.sign(W) + 2 * W),
        (jo.group_lasso(2, axis=-1), 11, [[1.2, -1.6], [0, 0], [2, 0]]),
        (sum([jo.l1(1), lambda p: p["w"].sum()]), 7, np.sign(W) + 1),
    ],
)
def test_values_and_gradients_with_zero_at_the_kinks(penalty, value, gradient):
    params = {"w": W, "b": np.ones(2)}
    assert_close(jax.jit(jax.value_and_grad(penalty))(params), (value, {"w": np.array(gradient), "b": np.zeros(2)}))
    assert np.isfinite(jax.hessian(penalty)(params)["w"]["w"]).all()


def test_other_leaves_are_never_touched():
    params = {"w": np.array([3.0, 4.0]), "step": np.int32(50000), "key": jax.random.key(0), "name": "x", "rate": 0.1}
    for penalty in jo.l2(1.0), jo.l2(1.0, select="*"):
        assert penalty(params) == 25
        after = penalty.prox(params, 0.5)
        assert all(after[key] is params[key] for key in params if key != "w")


def test_half_precision():
    w = jnp.full(4096, 300, jnp.float16)
    assert_close(jo.l2(1)(w), 4096 * 9e4)
    assert jo.l1(1).prox(w, 1.0).dtype == jnp.float16


def test_traced_strengths():
    values, gradients = jax.vmap(lambda s: jax.value_and_grad(jo.l1(s))(W))(jnp.array([2.0, -1.0]))
    assert values[0] == 15 and np.isnan(values[1]) and np.isnan(gradients[1]).all()
    assert jax.grad(lambda s: jo.l2(s)(W))(0.0) == 25.25
    assert np.isnan(jax.jit(lambda s: jo.l1(s).prox(W, 1.0))(-1.0)).all()


@pytest.mark.parametrize("seed", range(3))
def test_prox_minimises_its_problem_in_any_order(seed, x64):
    rng = np.random.default_rng(seed)
    w, (a, b, c, d, step) = rng.normal(size=(4, 2)), rng.uniform(0.2, 0.7, 5)
    terms = [jo.l1(a), jo.l2(b), jo.group_lasso(c, axis=1), jo.l1(d)]

    def cost(x):
        x = np.reshape(x, w.shape)
        penalty = (a + d) * np.abs(x).sum() + b * (x**2).sum() + c * np.linalg.norm(x, axis=1).sum()
        return step * penalty + ((x - w) ** 2).sum() / 2

    best = scipy.optimize.minimize(cost, w.ravel(), method="Powell", tol=1e-12).fun
    for order in itertools.permutations(terms):
        found = np.asarray(sum(order).prox(w, step))
        assert cost(found) <= best + 1e-12 and (found == 0).any()
    assert all(cost(found) <= cost(found + 1e-4 * rng.normal(size=w.shape)) for _ in range(200))


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: jo.l1(-1), ValueError, "at least 0"),
        (lambda: jo.l1([1, 2]), ValueError, "vmap"),
        (lambda: jo.l1(1, select="kernel")({"layer": {"w": W}}), ValueError, "layer/w"),
        (lambda: jo.l1(1, select={"v": True})({"w": W}), ValueError, "structure"),
        (lambda: jo.l1(1, select={"w": W > 0})({"w": W}), TypeError, "whole arrays"),
        (lambda: jo.group_lasso(1, axis=2)(W), ValueError, "axis"),
        (lambda: (jo.group_lasso(1, axis=0) + jo.group_lasso(1, axis=1)).prox(W, 1), ValueError, "different axes"),
        (lambda: (jo.l1(1) + jnp.sum).prox(W, 1), ValueError, "no proximal map"),
        (lambda: (jo.l1(1) + jnp.abs)(W), ValueError, "scalar"),
        (lambda: jo.l1(1).prox(W, -1), ValueError, "step"),
        (lambda: jo.objective(jnp.dot, jo.huber, penalty=0.1), TypeError, "jo.l2"),
        (lambda: jo.objective(jnp.dot, jo.huber, penalty=jo.l2), TypeError, "jo.l2"),
    ],
)
def test_misuse_raises(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_reprs_are_short():
    penalty = jo.l1(0.1) + jo.group_lasso(2, axis=0, select="w")
    assert repr(penalty) == "l1(0.1) + group_lasso(2, axis=0, select='w')"
    objective = jo.objective(jnp.dot, partial(jo.huber, delta=2.0), penalty=jo.l2(1), reduction="sum")
    assert (
        repr(jo.chunked(objective, 8)) == "chunked(objective(dot, huber(delta=2), penalty=l2(1), reduction='sum'), 8)"
    )
