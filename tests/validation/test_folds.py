import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from sklearn.linear_model import LassoCV, Ridge
from sklearn.model_selection import PredefinedSplit

import jaxobj as jo
from tests.compare import assert_close, linear, zeros_for

pytestmark = pytest.mark.usefixtures("quick_compiles")

rng = np.random.default_rng(0)
X = rng.normal(size=(120, 40))
Y = X[:, :4] @ [2, -1, 1, 0.5] + 2 * rng.normal(size=120) + 3
FOLDS = rng.permutation(120) % 5
LASSO = jo.objective(linear, jo.squared_error, penalty=jo.l1(1.0))


@pytest.fixture(scope="module")
def plain():
    return jo.cross_validate(LASSO, zeros_for(X), (X, Y), strengths=12, folds=5)


def test_it_is_lasso_cv(x64):
    found = jo.cross_validate(LASSO, zeros_for(X), (X, Y), strengths=30, folds=FOLDS)
    oracle = LassoCV(alphas=30, eps=0.01, cv=PredefinedSplit(FOLDS), tol=1e-13, max_iter=10**5).fit(X, Y)
    mean, error = oracle.mse_path_.mean(1), oracle.mse_path_.std(1, ddof=1) / 5**0.5
    assert_close((found.strengths, found.mean, found.standard_error), (2 * oracle.alphas_, mean, error), 1e-7)
    assert_close((found.best, found.params["w"]), (2 * oracle.alpha_, oracle.coef_), 1e-6)
    assert_close(found.one_se, 2 * oracle.alphas_[mean <= mean.min() + error[mean.argmin()]].max())
    assert found.one_se > found.best and found.path.converged.all()


def test_padding_chunks_and_sparse_inputs_change_nothing(plain):
    mask = np.arange(160) % 4 > 0
    x, y = np.full((160, 40), np.nan), np.full(160, np.nan)
    x[mask], y[mask] = X, Y
    for objective, batch in [
        (LASSO, jo.Batch(x, y, mask)),
        (jo.chunked(LASSO, 32), jo.Batch(x, y, weight=3.0 * mask)),
        (LASSO, (scipy.sparse.csr_array(X), pd.Series(Y))),
    ]:
        found = jo.cross_validate(objective, zeros_for(X), batch, strengths=12, folds=5)
        assert_close(found[:6], plain[:6], 1e-3)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_rows(kind, plain):
    one = jo.cross_validate(LASSO, zeros_for(X), (X, Y), strengths=12, folds="leave-one-out")
    with jax.set_mesh(jax.make_mesh((4,), ("rows",), (kind,))):
        batch = jax.device_put((X, Y), P("rows"))
        for folds, expected in (5, plain), ("leave-one-out", one):
            assert_close(
                jo.cross_validate(LASSO, zeros_for(X), batch, strengths=12, folds=folds)[:6], expected[:6], 1e-3
            )


def test_the_key_shuffles_and_the_result_is_stored(plain):
    other = jo.cross_validate(LASSO, zeros_for(X), (X, Y), strengths=12, folds=5, key=jax.random.PRNGKey(1))
    assert abs(other.mean - plain.mean).max() > 0.01
    assert_close(pickle.loads(pickle.dumps(plain)), plain, 0)
    assert repr(plain).startswith(f"CrossValidation(best={plain.best:.4g}")


def test_several_losses_with_their_own_weights_and_named_folds(x64):
    x, targets, strengths = X[:, :5], {"a": Y, "b": X[:, 1] + X[:, 9]}, [0.1, 3.0]
    weights, scale = {"a": rng.exponential(size=120), "b": 1.0 * (FOLDS > 0)}, {"a": 1.0, "b": 0.5}
    objective = jo.objective(
        lambda p, x: {k: x @ w for k, w in p.items()},
        dict.fromkeys("ab", jo.squared_error),
        scale=scale,
        penalty=jo.l2(1.0, select="*"),
    )
    start, batch = dict.fromkeys("ab", np.zeros(5)), jo.Batch(x, targets, weight=weights)
    found = jo.cross_validate(objective, start, batch, strengths=strengths, folds=[f"site {k}" for k in FOLDS])

    def held_out(name, strength, fold):
        y, w = targets[name], weights[name] * (fold != FOLDS)
        fit = Ridge(strength / scale[name] * w.sum(), fit_intercept=False).fit(x, y, w)
        return scale[name] * ((fit.predict(x) - y) ** 2 @ (weights[name] - w)) / weights[name].sum()

    assert_close(
        found.mean, np.array([sum(held_out(k, s, f) for k in "ab" for f in range(5)) for s in strengths]), 1e-7
    )


def test_a_strength_whose_fit_fails_is_never_chosen():
    logistic, x = jo.objective(linear, jo.binary_cross_entropy, penalty=jo.l2(1.0)), X[:, :2]
    batch = x, x[:, 0] > 0
    found = jo.cross_validate(logistic, zeros_for(x), batch, strengths=[0.0, 1.0], folds=2)
    assert np.isnan(found.mean[0]) and found.best == 1
    with pytest.raises(ValueError, match="No strength.*DIVERGED"):
        jo.cross_validate(logistic, zeros_for(x), batch, strengths=[0.0, 0.0], folds=2)


@pytest.mark.parametrize(
    "folds, message",
    [
        (1, "at least two folds"),
        (121, "more than the 120 live rows"),
        (2.5, "whole number"),
        ("loo", "leave-one-out"),
        (FOLDS[1:], "one label for each of the 120 rows"),
        (np.where(FOLDS, FOLDS, np.nan), "folds has no label"),
    ],
)
def test_bad_folds_raise(folds, message):
    with pytest.raises(ValueError, match=message):
        jo.cross_validate(LASSO, zeros_for(X), (X, Y), folds=folds)


def test_a_plain_function_has_no_rows():
    with pytest.raises(ValueError, match="jo.objective"):
        jo.cross_validate(jo.penalized(lambda w, _: w.sum(), jo.l1(1.0)), jnp.zeros(2), None)
