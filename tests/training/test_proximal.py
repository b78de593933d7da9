import functools

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn import datasets
from sklearn.linear_model import Lasso, LogisticRegression, MultiTaskLasso
from sklearn.preprocessing import scale

import jaxobj as jo
from tests.compare import assert_close, linear, zeros_for


@functools.cache
def problem(name):
    """The objective's parts, data, scikit-learn's coefficients, and a stable step for gradient descent."""
    if name == "logistic":
        x, y = datasets.load_breast_cancer(return_X_y=True)
        x = scale(x)
        reference = LogisticRegression(C=1 / (len(y) * 0.04), l1_ratio=0.5, solver="saga", tol=1e-12, max_iter=10**5)
        return jo.binary_cross_entropy, jo.l1(0.02) + jo.l2(0.01), x, y, reference.fit(x, y).coef_[0], 0.3
    x, y = datasets.load_diabetes(return_X_y=True)
    x, y, alpha = (scale(x), scale(y), 0.03) if name == "lasso" else (x, y, 0.2)
    return (jo.squared_error, jo.l1(2 * alpha), x, y, Lasso(alpha, tol=1e-14, max_iter=10**5).fit(x, y).coef_, 0.1)


def descend(objective, optimizer, params, batch, steps):
    def step(_, carry):
        updates, state = optimizer.update(jax.grad(objective)(carry[0], batch), carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return jax.lax.fori_loop(0, steps, step, (params, optimizer.init(params)))


OPTIMIZERS = {
    "sgd": lambda rate, size, n: optax.sgd(rate),
    "momentum": lambda rate, size, n: optax.sgd(rate / 2, 0.9),
    "adam": lambda rate, size, n: optax.adam(size / 1000),
    "scheduled adam": lambda rate, size, n: optax.adam(optax.warmup_cosine_decay_schedule(0, size / 50, 100, n)),
    "rmsprop": lambda rate, size, n: optax.rmsprop(optax.cosine_decay_schedule(size / 100, n)),
    "clipped": lambda rate, size, n: optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(rate, 0.5)),
}


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("name", ["lasso", "unscaled lasso", "logistic"])
def test_full_batch_reaches_scikit_learn(name, optimizer, x64):
    loss, penalty, x, y, expected, rate = problem(name)
    objective, steps = (jo.objective(linear, loss, penalty=penalty), 100_000 if name == "unscaled lasso" else 10_000)
    inner = OPTIMIZERS[optimizer](rate, np.abs(expected).max(), steps)
    w = descend(objective, jo.proximal(inner, objective), zeros_for(x), (x, y), steps)[0]["w"]
    np.testing.assert_array_equal(w == 0, expected == 0)
    assert_close(w, expected, 1e-4)


@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "scheduled adam"])
def test_group_lasso_reaches_multi_task_lasso(optimizer):
    x = problem("lasso")[2]
    y = x[:, :3] @ np.random.default_rng(0).normal(size=(3, 4)) + np.random.default_rng(1).normal(size=(442, 4))
    expected = MultiTaskLasso(0.08, tol=1e-14).fit(x, y).coef_.T
    objective = jo.objective(linear, jo.squared_error, penalty=jo.group_lasso(0.04, axis=1))
    start = jax.tree.map(jnp.ones_like, zeros_for(x, 4))
    w = descend(objective, jo.proximal(OPTIMIZERS[optimizer](0.3, 2, 5000), objective), start, (x, y), 5000)[0]["w"]
    np.testing.assert_array_equal(w == 0, expected == 0)
    assert_close(w, expected, 1e-4)
    assert 0 < (expected == 0).mean() < 1


@pytest.mark.parametrize("optimizer", ["sgd", "momentum", "scheduled adam"])
def test_l1_and_group_lasso_together(optimizer):
    target = np.random.default_rng(0).normal(size=(30, 4))
    expected = np.sign(target) * np.maximum(np.abs(target) - 0.4, 0)
    expected *= np.maximum(1 - 0.8 / np.maximum(np.linalg.norm(expected, axis=1, keepdims=True), 0.1), 0)
    objective = jo.penalized(lambda w, _: ((w - target) ** 2).sum() / 2, jo.l1(0.4) + jo.group_lasso(0.8, axis=1))
    inner = OPTIMIZERS[optimizer](0.3, 2, 3000)
    for start in jnp.zeros((30, 4)), jnp.ones((30, 4)):
        trained, _ = descend(objective, jo.proximal(inner, objective), start, None, 3000)
        for w in trained, jo.minimize(objective, start, None).params:
            np.testing.assert_array_equal(w == 0, expected == 0)
            assert_close(w, expected, 1e-4)


@pytest.mark.parametrize("kind", ["sgd", "momentum", "adam"])
@pytest.mark.parametrize("name", ["unscaled lasso", "logistic"])
def test_minibatches_find_the_true_zeros_and_no_false_ones(name, kind):
    loss, penalty, x, y, expected, _ = problem(name)
    objective, epochs = jo.objective(linear, loss, penalty=penalty), 300 if name == "logistic" else 1500
    rate = {"sgd": 0.1, "momentum": 0.01, "adam": 0.01}[kind] * (
        1 if name == "logistic" else 100 if kind == "adam" else 5
    )
    schedule = optax.cosine_decay_schedule(rate, epochs * -(-len(y) // 32))
    inner = optax.adam(schedule) if kind == "adam" else optax.sgd(schedule, 0.9 if kind == "momentum" else None)
    optimizer = jo.proximal(inner, objective)
    fits = [jo.fit(objective, zeros_for(x), (x, y), optimizer, epochs=epochs, key=jax.random.key(s)) for s in range(5)]
    zero = np.stack([fit.params["w"] == 0 for fit in fits])
    assert zero[:, expected == 0].mean() >= 0.9 and not zero[:, expected != 0].any()


def test_a_digits_network_gets_sparse_at_no_cost():
    x, y = datasets.load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    params = [{"w": rng.normal(size=s) / s[0] ** 0.5, "b": np.zeros(s[1])} for s in [(64, 64), (64, 10)]]
    objective = jo.objective(
        lambda p, x: linear(p[1], jax.nn.relu(linear(p[0], x))), jo.cross_entropy, penalty=jo.l1(1e-3)
    )
    plain, sparse = (
        jo.fit(objective, params, (x / 16, y), optimizer, epochs=60).params
        for optimizer in (optax.adam(3e-3), jo.proximal(optax.adam(3e-3), objective))
    )
    assert np.concatenate([layer["w"].ravel() == 0 for layer in sparse]).mean() >= 0.5
    assert objective(sparse, (x / 16, y)) <= objective(plain, (x / 16, y))


def test_large_groups_reach_zero_through_minibatch_noise():
    x = np.random.default_rng(0).normal(size=(2048, 6, 100))
    y = x[:, 0].mean(1) * 10 + np.random.default_rng(1).normal(size=2048)
    objective = jo.objective(lambda w, x: jnp.tensordot(x, w), jo.squared_error, penalty=jo.group_lasso(0.8, axis=1))
    optimizer = jo.proximal(optax.adam(optax.cosine_decay_schedule(0.01, 64 * 30)), objective)
    w = jo.fit(objective, jnp.full((6, 100), 0.1), (x, y), optimizer, epochs=30).params
    assert w.any(1).tolist() == [True] + [False] * 5
    assert_close(w, jo.minimize(objective, w, (x, y)).params, 0.05)


SHIFTED = jo.penalized(lambda p, _: sum(((w - 0.3) ** 2).sum() / 2 for w in jax.tree.leaves(p)), jo.l1(1.0))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_an_exact_zero_in_any_precision(dtype):
    w, _ = descend(SHIFTED, jo.proximal(optax.sgd(0.12), SHIFTED), jnp.array([1.0, -2.0], dtype), None, 100)
    assert w.dtype == dtype and w.tolist() == [0, 0]


@pytest.mark.parametrize("penalty", [jo.l1(0.1, select="*"), jo.group_lasso(0.1, axis=0, select="*")])
def test_frozen_weights_stay_put(penalty):
    objective = jo.penalized(SHIFTED.data, penalty)
    params = {"frozen": jnp.array([1e-9, 0, -2]), "free": jnp.array([1e-9, 0, -2])}
    inner = optax.selective_transform(optax.adam(0.1), freeze_mask={"frozen": True, "free": False})
    after, _ = descend(objective, jo.proximal(inner, objective), params, None, 300)
    np.testing.assert_array_equal(after["frozen"], params["frozen"])
    assert (after["free"] > 0.1).all()


def test_extra_arguments_are_forwarded_and_nan_stays_nan():
    inner = optax.GradientTransformationExtraArgs(lambda _: (), lambda g, s, p, *, rate: (-rate * g, s))
    optimizer, w = jo.proximal(inner, SHIFTED), jnp.array([5.0, 5.0, 0.0])
    updates, _ = optimizer.update(jnp.array([1, np.nan, np.nan]), optimizer.init(w), w, rate=2.0)
    np.testing.assert_array_equal(updates, [-2, np.nan, np.nan])


def test_the_stored_state_format():
    """Checkpoints hold these fields under these names, so a change needs a migration."""
    objective = jo.objective(linear, jo.squared_error, penalty=jo.l1(1.0))
    optimizer, params = (
        jo.accumulate(jo.proximal(optax.identity(), objective), objective, 2),
        zeros_for(np.ones((1, 2))),
    )
    stored = {
        "pieces": np.int32(1),
        "gradient": {"0": np.float32(-1), "1": np.float32([-0.5, 0])},
        "weight": np.float32(1),
        "inner": {"step": np.int32(8), "subgradient": {"b": None, "w": np.float32([0.25, 0])}, "inner": {}},
    }
    state = flax.serialization.from_bytes(optimizer.init(params), flax.serialization.msgpack_serialize(stored))
    updates, state = optimizer.update(params, state, params, weight=1.0)
    assert_close((updates["b"], state.inner.step), (-0.5, 9))


def test_training_resumes_exactly_from_a_checkpoint():
    loss, penalty, x, y, _, _ = problem("logistic")
    objective = jo.objective(linear, loss, penalty=penalty)
    optimizer = jo.proximal(optax.adam(0.01), objective)
    params, state = descend(objective, optimizer, zeros_for(x), (x, y), 150)
    restored = flax.serialization.from_bytes(optimizer.init(zeros_for(x)), flax.serialization.to_bytes(state))
    resumed = optax.GradientTransformation(lambda _: restored, optimizer.update)
    assert_close(
        descend(objective, resumed, params, (x, y), 50), descend(objective, optimizer, zeros_for(x), (x, y), 200), 0
    )


def test_misuse_raises():
    optimizer, w = jo.proximal(optax.sgd(0.1), SHIFTED), jnp.ones(2)
    with pytest.raises(ValueError, match="params"):
        optimizer.update(w, optimizer.init(w))
    with pytest.raises(ValueError, match="jo.minimize"):
        jo.proximal(optax.lbfgs(), SHIFTED).init(w)
    with pytest.raises(TypeError, match="jo.objective"):
        jo.proximal(optax.sgd(0.1), jo.l1(1))
