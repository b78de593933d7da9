"""The path of a linear model, judged by its optimality conditions, which are written out here in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from scipy.special import expit

import jaxobj as jo
from jaxobj.training.paths.walk import Walker
from tests.compare import assert_close, linear, zeros_for

pytestmark = pytest.mark.usefixtures("quick_compiles")

rng = np.random.default_rng(0)
X = rng.normal(size=(400, 300)) + rng.normal(size=(400, 1))
Z = X[:, :8] @ rng.normal(size=8) / 3
LOSSES = {  # with targets, and the slope in the score
    "squared": (jo.squared_error, Z + rng.normal(size=400) + 100, lambda z, y: 2 * (z - y)),
    "huber": (jo.huber, Z + rng.standard_t(2, 400), lambda z, y: np.clip(z - y, -1, 1)),
    "logistic": (jo.binary_cross_entropy, rng.random(400) < expit(Z - 2), lambda z, y: expit(z) - y),
    "poisson": (jo.poisson_nll, rng.poisson(np.exp(Z + 3)), lambda z, y: np.exp(z) - y),
}


@pytest.fixture
def shortcut(monkeypatch):
    """Fails a test that needs the general solver."""
    monkeypatch.delattr(Walker, "along")


def pulls(path, name, x, weight=None, y=None):
    """The loss's gradient in the weights and the intercept, at each strength."""
    _, targets, slope = LOSSES[name]
    w, b = (np.asarray(path.params[k], float) for k in "wb")
    weight = np.ones(x.shape[0]) if weight is None else weight
    slopes = slope((x @ w.T).T + b[:, None], targets if y is None else y) * weight / weight.sum()
    return w, (x.T @ slopes.T).T, slopes.sum(1)


def assert_lasso(path, name, x, weight=None, y=None, factors=1.0, within=5e-3):
    w, pull, pull_b = pulls(path, name, x, weight, y)
    strengths = np.asarray(path.strengths, float)[:, None]
    excess = np.where(w == 0, np.abs(pull) - strengths * factors, np.abs(pull + strengths * factors * np.sign(w)))
    assert path.converged.all() and w[-1].any()
    assert (excess / strengths).max() < within and (np.abs(pull_b) / strengths[:, 0]).max() < within


def lasso(name, **options):
    return jo.objective(linear, LOSSES[name][0], penalty=jo.l1(1.0, **options))


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_with_masks_and_weights(name, shortcut):
    mask, weight = rng.random(400) < 0.8, rng.exponential(size=400)
    batch = jo.Batch(np.where(mask[:, None], X, np.nan), np.where(mask, LOSSES[name][1], np.nan), mask, weight)
    path = jo.path(lasso(name), zeros_for(X), batch, strengths=30)
    assert not path.params["w"][0].any() and path.params["w"][1].any()
    assert_lasso(path, name, X, mask * weight)


@pytest.mark.parametrize("name", LOSSES)
def test_a_cold_start_at_one_weak_strength(name, x64):
    path = jo.path(lasso(name), zeros_for(X), (X, LOSSES[name][1]), strengths=[0.01])
    assert_lasso(path, name, X, within=1e-6)


def test_chunks_integers_and_free_columns(shortcut):
    x, factors = (X * 10).astype(np.int16), np.r_[0, 0, rng.uniform(1, 3, 298)]
    path = jo.path(jo.chunked(lasso("logistic", factors=factors), 64), zeros_for(X), (x, LOSSES["logistic"][1]))
    assert np.flatnonzero(path.params["w"][0]).tolist() == [0, 1]
    assert_lasso(path, "logistic", x, factors=factors)


def test_columns_of_very_different_scales_and_copies():
    x = np.c_[X[:, :40] * np.logspace(-2, 2, 40), X[:, :2], X[:, :2], np.zeros(400), np.ones(400)]
    assert_lasso(jo.path(lasso("huber"), zeros_for(x), (x, LOSSES["huber"][1]), strengths=12), "huber", x)


def test_more_columns_in_use_than_a_gram_matrix_is_worth(shortcut):
    x = rng.normal(size=(600, 3000))
    y = x[:, :1500].sum(1) / 10
    objective = jo.objective(linear, jo.squared_error, penalty=jo.group_lasso(1.0, groups=np.arange(3000) // 10))
    path = jo.path(objective, zeros_for(x), (x, y), strengths=11)
    w, pull, _ = (a.reshape(11, -1, 10) if a.ndim > 1 else a for a in pulls(path, "squared", x, y=y))
    norms, pull = np.linalg.norm(w, axis=2, keepdims=True), pull / np.asarray(path.strengths)[:, None, None]
    excess = np.linalg.norm(pull + w / np.where(norms > 0, norms, 1), axis=2) - (norms[..., 0] == 0)
    assert path.converged.all() and (w[-1] != 0).sum() > 1200 and excess.max() < 5e-3


def test_a_sparse_matrix(shortcut):
    x = scipy.sparse.random_array((3000, 4000), density=3e-3, rng=rng, data_sampler=rng.normal, format="csr")
    y = rng.random(3000) < expit(x[:, :200].sum(1))
    assert_lasso(jo.path(lasso("logistic"), zeros_for(x), (x, y), strengths=20), "logistic", x, y=y)


def test_bounds_beside_an_elastic_net_to_a_tolerance(shortcut, x64):
    objective = jo.objective(linear, jo.huber, penalty=jo.l1(1.0) + jo.l2(0.5) + jo.bounds(0, 0.1))
    path = jo.path(objective, zeros_for(X), (X, LOSSES["huber"][1]), strengths=12, tolerance=1e-9)
    (w, pull, _), strengths = pulls(path, "huber", X), np.asarray(path.strengths)[:, None]
    assert (w == 0.1).any() and np.abs(np.clip(w - pull - strengths * (1 + w), 0, 0.1) - w).max() <= 1e-9


def test_ridge_on_a_column_of_weights_without_an_intercept(shortcut, x64):
    x, y = X[:, :50], LOSSES["squared"][1][:, None]
    objective = jo.objective(lambda w, x: x @ w, jo.squared_error, penalty=jo.l2(1.0), reduction="sum")
    path = jo.path(objective, jnp.zeros((50, 1)), (x, y), strengths=[1e3, 1.0, 0.0])
    expected = np.stack([np.linalg.solve(x.T @ x + s * np.eye(50), x.T @ y) for s in (1e3, 1, 0)])
    assert_close(path.params, expected, 1e-7)


def test_a_free_column_that_separates_the_classes_diverges():
    x = X[:, :20]
    path = jo.path(lasso("logistic", factors=np.arange(20) > 0), zeros_for(x), (x, x[:, 0] > 0), strengths=[0.1, 0.01])
    assert not path.converged.any()


@pytest.mark.parametrize(
    "model",
    [
        lambda p, x: (x - x.mean(0, keepdims=True)) @ p["w"] * 2 + p["b"],
        lambda p, x: jnp.tanh(x) @ p["w"] + p["b"],
        lambda p, x: x @ (p["w"] + p["w"] ** 3) + p["b"],
        lambda p, x: x @ p["w"] * (1 + p["b"] ** 2) + p["b"],
    ],
)
def test_a_model_that_only_looks_linear_gets_its_own_answer(model):
    batch = X[:, :10], LOSSES["huber"][1] + 1
    path = jo.path(jo.objective(model, jo.huber, penalty=jo.l1(1.0)), zeros_for(batch[0]), batch, strengths=3)
    for k in range(3):
        objective = jo.objective(model, jo.huber, penalty=jo.l1(path.strengths[k]))
        assert jo.kkt_residual(objective, jax.tree.map(lambda x, k=k: x[k], path.params), batch) < 1e-4
    assert not path.params["w"][0].any() and path.params["w"][1].any()


def with_offsets(offsets):
    return jo.objective(lambda p, x: linear(p, x) + offsets, jo.poisson_nll, penalty=jo.l1(1.0))


@pytest.mark.parametrize("offset", [10.0, 20.0])
def test_the_first_strength_when_the_intercept_has_far_to_go(offset):
    x, y = X[:, :3], LOSSES["poisson"][1]
    path = jo.path(with_offsets(np.full(400, offset)), zeros_for(x), (x, y), strengths=3)
    assert_close(path.strengths[0], np.abs(x.T @ (y - y.mean())).max() / 400, 1e-3)
    assert path.converged.all()


def test_a_weak_l1_acts_where_the_loss_is_flat():
    """Each row has one level of each factor, so the least L1 norm puts the median level at 0."""
    levels, rng = np.indices((5, 5, 5)).reshape(3, -1).T, np.random.default_rng(1)
    x, offsets = np.eye(5)[levels].reshape(125, 15), rng.normal(5, 1, 125)
    y = rng.poisson(np.exp(offsets - 2 + x @ rng.normal(size=15) / 4))
    path = jo.path(with_offsets(offsets), zeros_for(x), (x, y), strengths=[1e-3, 1e-4])
    assert path.converged.all() and np.abs(np.median(path.params["w"].reshape(6, 5), 1)).max() < 0.03
