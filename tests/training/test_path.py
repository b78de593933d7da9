import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from sklearn.linear_model import QuantileRegressor, enet_path

import jaxobj as jo
from jaxobj.tracing import compiling
from tests.compare import assert_close, linear, zeros_for

pytestmark = pytest.mark.usefixtures("quick_compiles")

rng = np.random.default_rng(0)
X = rng.normal(size=(300, 700))
Y = X[:, :30] @ rng.normal(size=30) + rng.normal(size=300) + 5
MASK = np.arange(300) < 280


def oracle(x, y, alphas, **options):
    x, y = x - x.mean(0), y - y.mean()
    return enet_path(x, y, alphas=np.asarray(alphas), tol=1e-13, max_iter=10**5, **{"l1_ratio": 1} | options)[1].T


@pytest.mark.parametrize("model", [linear, lambda p, x: linear(p, x) + 0 * p["c"]], ids=["linear", "any"])
def test_the_lasso_in_three_programs(model, x64, monkeypatch):
    programs, jitted = set(), compiling._jitted
    monkeypatch.setattr(compiling, "_jitted", lambda *key: programs.add(key) or jitted(*key))
    start = zeros_for(X) | ({} if model is linear else {"c": 0.0})
    lasso = jo.objective(model, jo.squared_error, penalty=jo.l1(1.0))
    path = jo.path(lasso, start, jo.Batch(np.where(MASK[:, None], X, np.nan), Y, MASK), strengths=25)
    assert len(programs) <= 3
    top = 2 * abs(X[MASK].T @ (Y[MASK] - Y[MASK].mean())).max() / 280
    assert_close(path.strengths, top * np.geomspace(1, 0.01, 25), 1e-10)
    expected = oracle(X[MASK], Y[MASK], path.strengths / 2)
    assert_close(path.params["w"], expected, 1e-6)
    assert path.converged.all() and ((path.params["w"] == 0) == (expected == 0)).all() and "25 CONVERGED" in repr(path)
    assert_close(
        path.value[-1],
        jo.objective(linear, jo.squared_error, penalty=jo.l1(path.strengths[-1]))(
            jax.tree.map(lambda x: x[-1], path.params), (X[MASK], Y[MASK])
        ),
    )


def test_given_strengths_keep_their_order_and_scale_every_term():
    penalty = jo.l1(1.0) + (lambda p: (p["w"] ** 2).sum() / 2) + jo.bounds(0)
    x, strengths = X[:, :40], np.array([0.1, 3, 0.5])
    path = jo.path(
        jo.chunked(jo.objective(linear, jo.squared_error, penalty=penalty), 64),
        zeros_for(x),
        (x, Y),
        strengths=strengths,
    )
    assert_close(
        (path.strengths, path.params["w"]),
        (strengths, oracle(x, Y, strengths, l1_ratio=0.5, positive=True)[[2, 0, 1]]),
        1e-4,
    )


def test_a_wrong_guess_at_a_linear_layer_is_caught():
    reversing = jo.objective(lambda p, x: x[:, ::-1] @ p["w"] + p["b"], jo.squared_error, penalty=jo.l1(1.0))
    path = jo.path(reversing, zeros_for(X), (X, Y), strengths=[2.0, 1.0])
    assert_close(path.params["w"], oracle(X[:, ::-1], Y, [1.0, 0.5]), 1e-4)


def test_groups_and_free_weights_of_a_softmax_meet_the_optimality_conditions():
    y, x = (X[:, :3] + rng.normal(size=(300, 3))).argmax(1), X[:, :400]
    penalty = jo.group_lasso(1.0, groups=np.arange(400) // 3, factors=np.arange(134) != 133)

    def objective(strength):
        return jo.objective(linear, jo.cross_entropy, penalty=strength * penalty + strength * jo.l2(0.1))

    path = jo.path(objective(1), zeros_for(x, 3), (x, y), strengths=3, tolerance=1e-5)
    assert path.converged.all() and np.flatnonzero(path.params["w"][0].any(1)).tolist() == [399]
    for k, strength in enumerate(path.strengths):
        assert jo.kkt_residual(objective(strength), jax.tree.map(lambda x, k=k: x[k], path.params), (x, y)) < 2e-5


def test_a_kinked_loss():
    objective, x = jo.objective(linear, jo.pinball, penalty=jo.l1(1.0)), X[:, :5]
    path = jo.path(objective, zeros_for(x), (x, Y), strengths=[0.05, 0.01])
    assert path.converged.all()
    assert_close(path.params["w"], np.stack([QuantileRegressor(alpha=a).fit(x, Y).coef_ for a in (0.05, 0.01)]), 1e-3)


def test_a_network_is_not_left_dead_by_a_strong_penalty():
    network = jo.objective(lambda p, x: jnp.tanh(x @ p["w1"]) @ p["w2"], jo.squared_error, penalty=jo.l1(1.0))
    start, batch = {"w1": X[:3, :4], "w2": X[4, :4]}, (X[:, :3], np.tanh(X[:, 0]))
    path = jo.path(network, start, batch, strengths=[10.0] * 10 + [1e-3], tolerance=1e-3)
    assert not path.params["w1"][0].any() and path.value[-1] < 0.02


def test_a_sparse_matrix_stays_sparse():
    x = scipy.sparse.random_array((20_000, 500_000), density=2e-6, rng=rng, format="csr")  # 40 GB if dense
    y, w = rng.normal(size=20_000), jnp.zeros(500_000)
    path = jo.path(jo.objective(lambda w, x: x @ w, jo.squared_error, penalty=jo.l1(1.0)), w, (x, y), strengths=[2e-4])
    pull = 2 * x.T @ (y - x @ np.asarray(path.params[0], float)) / 20_000
    assert path.converged and path.params.any() and abs(pull).max() < 2.001e-4
    assert_close(pull[path.params[0] != 0], 2e-4 * np.sign(path.params[path.params != 0]), 1e-3)


@pytest.mark.parametrize(
    "penalty, strengths, message",
    [
        (jo.l2(1), 5, "makes no zeros"),
        (jo.bounds(0), [1.0], "none to scale"),
        (jo.l1(1), [-1.0], "at least 0"),
        (jo.l1(1), 0.1, "a count or a vector"),
        (jo.l1(1), 0, "whole number"),
    ],
)
def test_misuse_raises(penalty, strengths, message):
    with pytest.raises(ValueError, match=message):
        jo.path(jo.objective(linear, jo.huber, penalty=penalty), zeros_for(X), (X, Y), strengths=strengths)
