"""The posterior from the Fisher information, and what a covariance says of predictions."""

import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.stats
from jax.flatten_util import ravel_pytree
from sklearn.datasets import load_digits

import jaxobj as jo
from jaxobj.inference import result
from jaxobj.inference.likelihoods import with_fisher_information
from tests.compare import assert_close, needs_nnx
from tests.inference.closed_forms import LABELS, X, Y, assert_covariance, product, softmax_terms

pytestmark = pytest.mark.usefixtures("quick_compiles")
GAUSSIAN = jo.objective(lambda w, x: (x @ w, np.log(2.0)), jo.gaussian_nll)
POSTERIOR = np.linalg.inv(X.T @ X / 4 + 3 * np.eye(3))


@functools.cache
def posterior():
    return jo.covariance(GAUSSIAN, np.ones(3), (X, Y), kind="laplace", prior=3.0)


def test_the_exact_posterior_of_a_linear_gaussian_model(x64):
    mean, with_prior = POSTERIOR @ X.T @ Y / 4, jo.penalized(GAUSSIAN, jo.l2(3 / 2 / 60))
    assert_covariance(jo.covariance(GAUSSIAN, np.ones(3), (X, Y), kind="laplace", prior=3.0), POSTERIOR, 1e-12)
    assert_covariance(jo.covariance(with_prior, mean, (X, Y), kind="laplace"), POSTERIOR, 1e-12)
    assert_covariance(jo.covariance(with_prior, mean, (X, Y), kind="likelihood"), POSTERIOR, 1e-12)


def test_weights_are_repeated_rows():
    found = jo.covariance(GAUSSIAN, np.ones(3), jo.Batch(X, Y, weight=5.0), kind="laplace", prior=15.0)
    assert_covariance(found, POSTERIOR / 5)


def test_variances_and_draws_of_any_function(monkeypatch):
    monkeypatch.setattr(result, "BUDGET", 150)  # so that the directions come in uneven blocks
    found, expected = posterior(), np.einsum("ni,ij,nj->n", X, POSTERIOR, X)
    assert_close(found.variance(lambda w: (X @ w, jnp.exp(w[0]))), (expected, np.e**2 * POSTERIOR[0, 0]))
    slope = jax.jit(jax.grad(lambda x: found.variance(lambda w: x @ w)))(X[0])
    assert_close(slope, 2 * POSTERIOR @ X[0])
    draws = found.sample(lambda w: w**2, jax.random.key(0), 20_001)
    assert_close(draws.mean(0), np.ones(3), 0.02)
    assert_close(np.cov(draws.T), 4 * POSTERIOR, 0.03)
    with pytest.raises(TypeError, match="floating-point"):
        found.variance(jnp.argmax)


def test_it_pickles_and_prints_as_a_table():
    found = pickle.loads(pickle.dumps(posterior()))
    assert_covariance(found, POSTERIOR)
    title, header, *rows = repr(found).splitlines()
    assert title == "Covariance(laplace, parameters: 3)" and header.split() == ["estimate", "standard", "error"]
    assert rows[1].split() == ["params[1]", "1", f"{POSTERIOR[1, 1] ** 0.5:.4g}"]


@pytest.mark.parametrize(
    "loss, prediction, law",
    [
        (jo.gaussian_nll, (1.0, np.log(2)), scipy.stats.norm(1, 2)),
        (functools.partial(jo.student_t_nll, df=4), (1.0, np.log(2)), scipy.stats.t(4, 1, 2)),
        (jo.gamma_nll, (np.log(2), np.log(3)), scipy.stats.gamma(3, scale=2 / 3)),
        (jo.gamma_nll, (np.log(2), np.log(40)), scipy.stats.gamma(40, scale=2 / 40)),
        (jo.poisson_nll, np.log(3), scipy.stats.poisson(3)),
        (jo.binary_cross_entropy, np.log(3), scipy.stats.bernoulli(0.75)),
    ],
)
def test_the_information_is_the_variance_of_the_score(loss, prediction, law, x64):
    at, unravel = ravel_pytree(prediction)
    targets = 1.0 * law.ppf((np.arange(20_000) + 0.5) / 20_000)
    scores = jax.jit(jax.vmap(jax.grad(lambda x, y: loss(unravel(x), y)), (None, 0)))(at, targets)
    found = jax.jit(jax.hessian(lambda x: with_fisher_information(loss)(unravel(x), 1.0)))(at)
    assert_close(found, scores.T @ scores / len(scores), 3e-3)


def network(p, x):
    out = jnp.tanh(x @ p["hidden"]) @ p["out"]
    return out[:, 0], out[:, 1]


@pytest.mark.parametrize("rows, prior", [(60, 0.5), (5, 0.0)])
def test_a_small_network_against_a_dense_reference(rows, prior, x64):
    """Five rows leave most directions flat, so only the predictions for those rows are known."""
    rng = np.random.default_rng(0)
    params, x = {"hidden": rng.normal(size=(3, 4)), "out": rng.normal(size=(4, 2))}, X[:rows]
    found = jo.covariance(jo.objective(network, jo.gaussian_nll), params, (x, Y[:rows]), kind="laplace", prior=prior)
    w, unravel = ravel_pytree(params)
    mean, log_scale = map(np.asarray, jax.jit(jax.jacobian(lambda w: network(unravel(w), x)))(w))
    precision = (mean.T * np.exp(-2 * network(params, x)[1])[None]) @ mean + 2 * log_scale.T @ log_scale
    expected = np.linalg.pinv(precision + prior * np.eye(20), 1e-13)
    assert_covariance(found, expected, 1e-6)
    variance = found.variance(lambda p: network(p, X)[0])
    assert_close(variance[:rows], np.einsum("ni,ij,nj->n", mean, expected, mean), 1e-6)
    assert np.isinf(variance[rows:]).all()


def test_the_last_layer_for_digits():
    x, labels = load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    params = {"body": rng.normal(size=(64, 32)) / 100, "head": {"b": np.zeros(10), "w": rng.normal(size=(32, 10))}}

    def logits(p, x):
        return jo.LinearHead(jnp.tanh(x @ p["body"]), p["head"]["w"], p["head"]["b"])

    objective = jo.objective(logits, jo.cross_entropy, penalty=jo.l2(1e-3))
    found = jo.covariance(objective, params, (x, labels), kind="laplace", select="head/*")
    features = np.column_stack([np.ones(len(x)), np.tanh(x @ params["body"])])
    hessian = softmax_terms(np.vstack([params["head"]["b"], params["head"]["w"]]), features, labels)[0]
    assert_covariance(found, np.linalg.pinv(hessian + np.diag([0] * 10 + [2e-3 * len(x)] * 320), 1e-11))
    assert not found.standard_errors["body"].any() and len(repr(found).splitlines()) < 50
    assert np.isfinite(found.variance(lambda p: jax.nn.softmax(logits(p, 5 * x[:200]).logits()))).all()
    assert found.sample(lambda p: logits(p, x[:7]), jax.random.key(0), 5).shape == (5, 7, 10)


def test_a_column_that_is_always_zero_leaves_other_predictions_known():
    x = X * [1, 1, 0]
    found = jo.covariance(GAUSSIAN, np.ones(3), (x, Y), kind="laplace")
    variance = found.variance(lambda w: np.array([[1, 0, 0], [1, 0, 0.01]]) @ w)
    assert_close(variance[0], 4 * np.linalg.inv(x[:, :2].T @ x[:, :2])[0, 0])
    assert variance[1] == np.inf and "flat directions left out: 1" in repr(found)


def _linen(w):
    from flax import linen

    return lambda p, x: linen.Dense(3, use_bias=False).apply(p, x), {"params": {"kernel": w}}, "params/kernel[0, 0]"


def _nnx(w):
    from flax import nnx

    rngs = nnx.Rngs(0)
    layers = nnx.BatchNorm(3, epsilon=0, use_bias=False, use_scale=False, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    model = nnx.Sequential(*layers, nnx.Linear(3, 3, use_bias=False, kernel_init=lambda *_: w, rngs=rngs))
    with pytest.raises(ValueError, match="evaluation mode|not finite"):
        jo.covariance(jo.objective(lambda m, x: m(x), jo.cross_entropy), model, (X, LABELS), kind="laplace")
    model.eval()
    return lambda m, x: m(x), model, "layers/2/kernel[0, 0]"


def _equinox(w):
    layer = eqx.tree_at(lambda m: m.weight, eqx.nn.Linear(3, 3, use_bias=False, key=jax.random.key(0)), w)
    model = eqx.nn.Sequential([layer, eqx.nn.Lambda(jnp.positive)])
    return lambda m, x: jax.vmap(lambda x: m.layers[1](x @ m.layers[0].weight))(x), model, "layers/0/weight[0, 0]"


@pytest.mark.parametrize("framework", [_linen, pytest.param(_nnx, marks=needs_nnx), _equinox])
def test_frameworks(framework):
    w = np.random.default_rng(0).normal(size=(3, 3))
    model, params, name = framework(jnp.asarray(w))
    found = jo.covariance(jo.objective(model, jo.cross_entropy), params, (X, LABELS), kind="laplace", prior=1.0)
    expected = np.linalg.inv(softmax_terms(w, X, LABELS)[0] + np.eye(9))
    assert_covariance(found, expected)
    assert found.names[0] == name and jax.tree.structure(found.standard_errors) == jax.tree.structure(params)
    assert_close(found.variance(lambda p: model(p, X)[0, 0]), X[0] @ expected[::3, ::3] @ X[0], 1e-4)


def test_a_class_that_is_ruled_out_and_soft_labels():
    w, labels = np.random.default_rng(0).normal(size=(3, 3)), np.full((60, 4), [0.5, 0.25, 0.25, 0])
    objective = jo.objective(
        lambda w, x: jnp.pad(product(w, x), [(0, 0), (0, 1)], constant_values=-np.inf), jo.cross_entropy
    )
    found = jo.covariance(objective, w, (X, labels), kind="laplace")
    assert_covariance(found, np.linalg.pinv(softmax_terms(w, X, LABELS)[0], 1e-11))


def test_a_networks_band_covers_the_true_mean_and_widens_outside_the_data():
    def model(p, x):
        out = jnp.tanh(x[:, None] * p[:1] + p[1:2]) @ p[2:].T
        return out[:, 0], out[:, 1]

    rng, objective = np.random.default_rng(0), jo.objective(model, jo.gaussian_nll, penalty=jo.l2(1 / (2 * 4 * 200)))
    xs, grid = rng.uniform(-2, 2, (4, 200)), np.append(np.linspace(-2, 2, 50), [-3.5, 3.5])
    ys, adam = np.sin(2 * xs) + (0.2 + 0.075 * xs) * rng.normal(size=xs.shape), optax.adam(2e-2)

    @jax.jit
    def train(params, batch):
        def step(_, carry):
            updates, state = adam.update(jax.grad(objective)(carry[0], batch), carry[1])
            return carry[0] + updates, state

        return jax.lax.fori_loop(0, 1000, step, (params, adam.init(params)))[0]

    covered = []
    for batch in zip(xs, ys, strict=True):
        params = train(rng.normal(size=(4, 10)) * [[1], [1], [0.3], [0.3]], batch)
        width = (
            1.96 * jo.covariance(objective, params, batch, kind="laplace").variance(lambda p: model(p, grid)[0]) ** 0.5
        )
        covered.append((np.abs(model(params, grid)[0] - np.sin(2 * grid)) < width)[:50])
        assert width[50:].min() > 5 * np.median(width[:50])
    assert np.mean(covered) > 0.85
