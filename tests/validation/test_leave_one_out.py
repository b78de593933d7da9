import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from scipy.special import expit, log_softmax
from sklearn.linear_model import Lasso, LogisticRegression, RidgeCV

import jaxobj as jo
from jaxobj.validation import leave_one_out as module
from tests.compare import assert_close, linear, zeros_for

pytestmark = pytest.mark.usefixtures("quick_compiles")

rng = np.random.default_rng(0)
X = rng.normal(size=(80, 200))
Y = X[:, :3] @ [2, -1, 1] + rng.normal(size=80) + 3
RIDGE = jo.objective(linear, jo.squared_error, penalty=jo.l2(1.0), reduction="sum")


def leave_one_out(objective, start, batch, strengths):
    return jo.cross_validate(objective, start, batch, strengths=strengths, folds="leave-one-out")


@pytest.mark.parametrize("columns", [10, 200])
@pytest.mark.parametrize("is_wide, within", [(True, 1e-8), (False, 1e-4)])
def test_it_is_ridge_cv(columns, is_wide, within):
    x, alphas = X[:, :columns], np.array([0.1, 300, 10])
    oracle = RidgeCV(alphas, store_cv_results=True).fit(x, Y)
    with jax.enable_x64(is_wide):
        found = leave_one_out(RIDGE, zeros_for(x), (x, Y), alphas)
    errors = oracle.cv_results_
    assert_close((found.mean, found.standard_error), (errors.mean(0), errors.std(0, ddof=1) / 80**0.5), within)
    assert_close((found.best, found.params["w"]), (oracle.alpha_, oracle.coef_), 100 * within)


def test_masks_weights_chunks_and_sparse_rows_over_several_calls():
    x = scipy.sparse.random_array((4500, 6), density=0.5, rng=rng, format="csr")
    y, weight = x @ np.arange(6.0) + rng.normal(size=4500), rng.exponential(size=4500) * (rng.random(4500) < 0.9)
    design = np.c_[x.toarray(), np.ones(4500)]
    hat = design @ np.linalg.inv(design.T * weight @ design + np.diag([0.01 * weight.sum()] * 6 + [0]))
    residuals = (y - hat @ (design.T @ (weight * y))) / (1 - weight * (hat * design).sum(1))
    ridge, y = jo.objective(linear, jo.squared_error, penalty=jo.l2(1.0)), np.where(weight > 0, y, np.nan)
    for objective, inputs in (ridge, x), (jo.chunked(ridge, 1000), np.where(weight[:, None] > 0, x.toarray(), np.nan)):
        found = leave_one_out(objective, zeros_for(x), jo.Batch(inputs, y, weight=weight), [0.01])
        assert_close(found.mean[0], np.average(residuals**2, weights=weight), 1e-5)


def refitted(loss_without):
    return np.mean([loss_without(np.arange(80) != i, i) for i in range(80)])


def test_the_lasso_is_near_refitting():
    def loss(alpha):
        return refitted(lambda rest, i: (Lasso(alpha).fit(X[rest], Y[rest]).predict(X[[i]])[0] - Y[i]) ** 2)

    found = leave_one_out(jo.objective(linear, jo.squared_error, penalty=jo.l1(1.0)), zeros_for(X), (X, Y), [9, 0.8])
    assert_close(found.mean / np.array([loss(s / 2 * 80 / 79) for s in (9, 0.8)]), np.ones(2), 0.02)


def test_a_softmax_with_its_free_shift_is_near_refitting():
    x, y = X[:, :4], (X[:, :3] + rng.normal(size=(80, 3))).argmax(1)

    def loss(rest, i):
        fit = LogisticRegression(C=0.25, tol=1e-9).fit(x[rest], y[rest])
        return -log_softmax(fit.decision_function(x[[i]])[0])[y[i]]

    objective = jo.objective(linear, jo.cross_entropy, penalty=jo.l2(1.0), reduction="sum")
    found = leave_one_out(objective, zeros_for(x, 3), (x, y), [2.0])
    in_sample = objective.terms(found.params, (x, y)).loss / 80
    assert_close(found.mean[0] - in_sample, refitted(loss) - in_sample, 0.05)


def test_a_curved_model_with_a_shared_scale_and_groups_is_near_refitting(x64):
    x, y = X[:, :3], 4 * expit(X[:, :3] @ [1, -1, 0.5]) + 0.3 * rng.normal(size=80)

    def losses(v):
        return ((4 * expit(x @ v[:3]) - y) / np.exp(v[3])) ** 2 / 2 + v[3] + np.log(2 * np.pi) / 2

    def loss(rest, i, s):
        fit = scipy.optimize.minimize(lambda v: losses(v)[rest].sum() + s * np.linalg.norm(v[:3]), [1, -1, 0.5, -1])
        return losses(fit.x)[i]

    objective = jo.objective(
        lambda p, x: (4 * jax.nn.sigmoid(x @ p["w"]), p["b"]),
        jo.gaussian_nll,
        penalty=jo.group_lasso(1.0, groups=[0, 0, 0]),
        reduction="sum",
    )
    found = leave_one_out(objective, zeros_for(x), (x, y), [30.0, 1.0])
    in_sample = np.array([losses(np.r_[w, b]).mean() for w, b in zip(*map(found.path.params.get, "wb"), strict=True)])
    expected = np.array([refitted(lambda rest, i, s=s: loss(rest, i, s)) for s in (30, 1)])
    assert_close((found.mean - in_sample) / (expected - in_sample), np.ones(2), 0.1)


def test_a_row_that_decides_its_own_fit_gives_nan():
    x = np.c_[X[:, :3], 20 * (np.arange(80) == 0)]
    lasso = jo.objective(linear, jo.squared_error, penalty=jo.l1(1.0))
    found = leave_one_out(lasso, zeros_for(x), (x, Y), [2.0, 0.001])
    assert found.path.params["w"][1, 3] and np.isnan(found.mean[1]) and found.best == 2


@pytest.mark.parametrize(
    "model, loss, message",
    [
        (linear, jo.absolute_error, "has a kink"),
        (linear, lambda z, y: jnp.maximum(100 - z * y, 0), "no curvature"),
        (lambda p, x: linear(p, x - x.mean(0, keepdims=True)), jo.squared_error, "depends on the other rows"),
    ],
)
def test_what_has_no_newton_step_raises(model, loss, message):
    objective, x = jo.objective(model, loss, penalty=jo.l2(1.0, select="*")), X[:, :3]
    with pytest.raises(ValueError, match=message):
        leave_one_out(objective, zeros_for(x), (x, Y), [1.0])


def test_the_limit_on_free_weights(monkeypatch):
    monkeypatch.setattr(module, "MOST_FREE", 5)
    with pytest.raises(ValueError, match="up to 5 free weights.*folds=10"):
        leave_one_out(RIDGE, zeros_for(X[:, :10]), (X[:, :10], Y), [1.0, 2.0, 3.0])
