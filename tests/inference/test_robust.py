"""The sandwich, for every form of objective and batch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse

import jaxobj as jo
from jaxobj.inference import sums
from tests.inference.closed_forms import LABELS, X, Y, assert_covariance, product, ridge, sandwich, softmax_fit
from tests.scale.meshes import each_axis_type, mesh_of, sharded

pytestmark = pytest.mark.usefixtures("quick_compiles")
SQUARES = jo.objective(product, jo.squared_error)
W, HESSIAN, SCORES = ridge()
WEIGHT = np.random.default_rng(1).exponential(size=60)


@pytest.mark.parametrize("unit", [1.0, 1e-25, 1e25])
def test_the_unit_of_the_weights_does_not_matter(unit):
    w, hessian, scores = ridge(weight=WEIGHT)
    assert_covariance(jo.covariance(SQUARES, w, jo.Batch(X, Y, weight=WEIGHT * unit)), sandwich(hessian, scores))


def test_penalties_under_a_mean_and_a_sum():
    factors, center = np.array([0, 1, 3.0]), np.array([0, 1, -1.0])
    w, hessian, scores = ridge(weight=WEIGHT, penalty=20 * factors, center=center)
    l2 = jo.l2(20.0, factors=factors, center=center)
    for objective in (
        jo.objective(product, jo.squared_error, penalty=l2, reduction="sum"),
        jo.chunked(jo.objective(product, jo.squared_error, penalty=l2 * (1 / WEIGHT.sum())), 7),
        jo.penalized(jo.objective(product, jo.squared_error, penalty=l2 * 0.5, reduction="sum"), lambda w: l2(w) / 2),
        jo.objective(product, jo.squared_error, penalty=l2 + jo.bounds(-99, 99) + jo.l1(0.0), reduction="sum"),
    ):
        assert_covariance(jo.covariance(objective, w, jo.Batch(X, Y, weight=WEIGHT)), sandwich(hessian, scores))


@pytest.mark.parametrize("clusters", [None, np.arange(60) % 7, np.minimum(np.arange(60), 9), np.arange(60)[::-1]])
@pytest.mark.parametrize("offset", [0, 300])
def test_many_chunks_and_blocks(monkeypatch, clusters, offset):
    """Clusters straddle chunks, fill them, and are single rows. The offset needs the second measurement."""
    monkeypatch.setattr(sums, "_MOST_ROWS", 8)
    monkeypatch.setattr(sums, "BUDGET", 64 if clusters is None else 2**20)
    x = X + [0, offset, 0]
    w, hessian, scores = ridge(x, penalty=np.array([0, 0, 6.0]))
    objective = jo.objective(product, jo.squared_error, penalty=jo.l2(0.1, factors=np.array([0, 0, 1.0])))
    assert_covariance(jo.covariance(objective, w, (x, Y), clusters=clusters), sandwich(hessian, scores, clusters))


def test_a_row_of_tokens_is_one_cluster_whatever_the_masked_ones_hold():
    mask = np.random.default_rng(0).random(60) < 0.7
    mask[:4] = False
    w, hessian, scores = ridge(X[mask], Y[mask], WEIGHT[mask], 0.1 * WEIGHT[mask].sum())
    tokens = np.where(mask[:, None], X, np.nan), np.where(mask, Y, np.inf), mask, WEIGHT
    batch = jo.Batch(*(x.reshape(15, 4, *x.shape[1:]) for x in tokens))
    found = jo.covariance(jo.penalized(SQUARES, jo.l2(0.1)), w, batch)
    assert_covariance(found, sandwich(hessian, scores, (np.arange(60) // 4)[mask]))


def test_several_losses_with_their_own_masks():
    first, second, other = np.arange(60) < 40, (np.arange(60) > 20) & (np.arange(60) < 55), Y[::-1]
    weight = np.concatenate([first / first.sum(), 3 * second / second.sum()])
    w, hessian, scores = ridge(np.vstack([X, X]), np.concatenate([Y, other]), weight, 0.2)
    objective = jo.objective(
        lambda w, x: dict(a=x @ w, b=x @ w),
        dict(a=jo.squared_error, b=jo.squared_error),
        scale=dict(b=3.0),
        penalty=jo.l2(0.2),
    )
    batch = jo.Batch(X, dict(a=np.where(first, Y, np.nan), b=np.where(second, other, np.nan)), dict(a=first, b=second))
    assert_covariance(jo.covariance(objective, w, batch), sandwich(hessian, (scores[:60] + scores[60:])[:55]))


def test_a_table_with_unpack_keywords_aux_and_text_for_clusters():
    table = pd.DataFrame(X / 2, columns=list("abc")).assign(y=Y, town=[f"town {i % 9}" for i in range(60)])
    objective = jo.objective(
        lambda w, x, *, gain, mode: (gain * x @ w, x.sum()),
        jo.squared_error,
        unpack=lambda t: (t[list("abc")], t.y),
        has_aux=True,
    )
    found = jo.covariance(objective, W, table, clusters=table.town, gain=2.0, mode="eval")
    assert_covariance(found, sandwich(HESSIAN, SCORES, np.arange(60) % 9))
    with pytest.raises(ValueError, match="different orders"):
        jo.covariance(objective, W, table, clusters=table.town[::-1], gain=2.0, mode="eval")


def test_sparse_inputs_reach_the_model_sparse():
    x = X * (np.random.default_rng(0).random(X.shape) < 0.5)
    mask = np.arange(60) > 2
    w, hessian, scores = ridge(x[mask], Y[mask])
    x[0] = np.nan
    objective = jo.objective(lambda w, x: x.sum_duplicates(nse=x.nse) @ w, jo.squared_error)
    found = jo.covariance(objective, w, jo.Batch(scipy.sparse.csc_array(x), Y, mask))
    assert_covariance(found, sandwich(hessian, scores))


@each_axis_type
def test_sharded_rows(axis_type):
    with jax.set_mesh(mesh_of(axis_type)):
        batch = sharded(jo.Batch(X, Y, np.ones(60, bool)), jax.P("d"))
        assert_covariance(jo.covariance(SQUARES, jnp.asarray(W), batch), sandwich(HESSIAN, SCORES))


def test_a_nonlinear_model_has_its_own_second_derivatives():
    objective = jo.objective(
        lambda p, x: jnp.exp(p["a"] * x) + p["b"], jo.squared_error, penalty=jo.l2(0.1, select="a")
    )
    x, y = X[:, 1] / 3, np.exp(X[:, 1] / 6) + np.sin(Y)
    a, b = 0.5, 0.0
    for _ in range(30):
        r, slope = np.exp(a * x) + b - y, np.column_stack([x * np.exp(a * x), np.ones(60)])
        scores, hessian = 2 * r[:, None] * slope, 2 * slope.T @ slope + np.diag([2 * r @ (x * slope[:, 0]) + 12, 0])
        a, b = [a, b] - np.linalg.solve(hessian, scores.sum(0) + [12 * a, 0])
    assert_covariance(jo.covariance(objective, dict(a=float(a), b=float(b)), (x, y)), sandwich(hessian, scores))


@pytest.mark.parametrize(
    "model, loss",
    [(product, optax.softmax_cross_entropy_with_integer_labels), (lambda w, x: jo.LinearHead(x, w), jo.cross_entropy)],
    ids=["anyone's loss", "LinearHead"],
)
def test_a_softmax_has_the_errors_of_its_centred_classes(model, loss):
    units = np.array([1, 1e4, 1e-3])
    w, hessian, scores = softmax_fit()
    found = jo.covariance(jo.objective(model, loss), w / units[:, None] + 1 / units[:, None], (X * units, LABELS))
    assert_covariance(found, sandwich(hessian, scores) / np.outer(units.repeat(3), units.repeat(3)))
    assert np.isinf(found.variance(lambda w: model(w, X * units))).all()
    assert np.isfinite(found.variance(lambda w: jax.nn.log_softmax((100 * X * units) @ w))).all()


def test_a_perfect_fit_has_no_error():
    assert np.all(jo.covariance(SQUARES, W, (X, X @ W)).standard_errors < 1e-5)


def test_narrow_parameters_are_widened():
    w = jnp.asarray(W, jnp.bfloat16)
    found = jo.covariance(SQUARES, w, (X, Y))
    assert_covariance(found, sandwich(HESSIAN, 2 * (X @ np.asarray(w, float) - Y)[:, None] * X))
    assert found.params.dtype == jnp.bfloat16 and found.standard_errors.dtype == jnp.float32


@pytest.mark.parametrize("case", ["right", "wrong noise", "clusters", "l2"])
def test_intervals_cover(case):
    """Each column of the targets is a sample of its own, and the rows are fresh for each batch of them."""
    rng, n, k, covered = np.random.default_rng(0), 600, 100, []
    strength, clusters = 0.5 * (case == "l2"), np.arange(n) // 4 if case == "clusters" else None
    objective = jo.objective(lambda w, x: x * w[None], jo.squared_error, penalty=jo.l2(strength / k))
    for _ in range(10):
        x, noise = rng.normal(size=(2, n, k))
        if case == "clusters":
            x, noise = 0.6 * np.array([x, noise]) + 0.8 * rng.normal(size=(2, n, k))[:, clusters]
        y = 2 * x + noise * (np.abs(x) if case == "wrong noise" else 1)
        w = (x * y).mean(0) / ((x * x).mean(0) + strength)
        errors = jo.covariance(objective, w, (x, y), clusters=clusters).standard_errors
        covered.append(np.abs(w - 2 / (1 + strength)) < 1.96 * errors)
    assert 0.93 < np.mean(covered) < 0.97
