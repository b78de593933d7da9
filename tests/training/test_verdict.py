"""`CONVERGED` is never wrong, and the other statuses name what happened."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from sklearn import datasets, linear_model, svm
from sklearn.preprocessing import scale

import jaxobj as jo
from tests.compare import assert_close, linear, zeros_for

pytestmark = pytest.mark.usefixtures("quick_compiles")

rng = np.random.default_rng(0)
X = rng.normal(size=(200, 3))
Y, FEW = rng.random(200) < 1 / (1 + np.exp(-X[:, 0])), np.arange(200) < 8
LOGISTIC = jo.objective(linear, jo.binary_cross_entropy)
in_each_precision = pytest.mark.parametrize("wide", [False, True])
T = np.linspace(0, 210, 22)
MODELS = {
    "growth": (lambda p, t, xp=jnp: p[0] * xp.exp(p[1] * t) + p[2], [10, 0.016, 3]),
    "saturation": (lambda p, t, xp=jnp: p[0] * (1 - xp.exp(-p[1] * t)) + p[2] * t, [2e4, 0.03, 1e-1]),
    "narrow valley": (lambda p, t, xp=jnp: p[0] * xp.exp(p[1] / (t + p[2])), [5e-3, 6e3, 350]),
}


@pytest.mark.parametrize("name", MODELS)
def test_from_bad_starts_a_float64_solve_finds_nothing_more(name):
    (model, truth), rng = MODELS[name], np.random.default_rng(1)
    clean = model(truth, T, np)
    y = clean + 1e-3 * clean.std() * rng.normal(size=22)

    def judge(start):
        with np.errstate(all="ignore"):
            found = scipy.optimize.least_squares(lambda p: model(p, T, np) - y, start, x_scale="jac", method="lm")
            return ((model(start, T, np) - y) ** 2).mean(), (found.fun**2).mean()

    objective, least, reached = jo.objective(model, jo.squared_error), judge(truth)[1], 0
    for start in truth * np.exp(0.7 * rng.normal(size=(30, 3))):
        solution = jo.minimize(objective, jnp.asarray(start), (T, y))
        if solution.converged:
            value, better = judge(np.asarray(solution.params, float))
            assert value <= better * 1.001
            reached += value <= least * 1.001
    assert reached >= 20


@in_each_precision
def test_separation_diverges_and_symmetry_does_not(wide):
    cases = {
        jo.Status.DIVERGED: [(X, X[:, 0] > 0.2), *[(np.c_[X[:, :2], x], Y | FEW) for x in (FEW, ~FEW, FEW + X[:, 1])]],
        jo.Status.CONVERGED: [(X, Y), (X[:, [0, 1, 1]], Y), (X * [1, 1, 0], Y), (X + [1900, 0, 0], Y)],
    }
    with jax.enable_x64(wide):
        for status, batches in cases.items():
            found = [jo.minimize(LOGISTIC, {"w": jnp.array([0, 0, 0.5]), "b": 0.0}, b).status for b in batches]
            assert found == [status] * len(batches)


def test_a_softmax_may_shift_but_not_separate():
    x, y = datasets.load_iris(return_X_y=True)
    softmax, start = jo.objective(linear, jo.cross_entropy), {"w": jnp.ones((4, 3)), "b": jnp.arange(3.0)}
    found = jax.vmap(lambda y: jo.minimize(softmax, start, (x, y)))(np.stack([y, np.arange(150) % 3]))
    assert found.status.tolist() == [jo.Status.DIVERGED, jo.Status.CONVERGED] and found.converged.tolist() == [0, 1]
    assert repr(found).startswith("Solution(1 CONVERGED, 1 DIVERGED")


def test_separation_among_more_weights_than_the_hessian_is_formed_for(x64):
    x, y = np.c_[np.arange(900) >= 9, rng.normal(size=(900, 99))], rng.random(900) < 0.5
    assert jo.minimize(LOGISTIC, zeros_for(x), (x, y)).converged
    assert jo.minimize(LOGISTIC, zeros_for(x), (x, y | (x[:, 0] == 0))).status == jo.Status.DIVERGED


def test_a_scale_that_collapses_diverges():
    objective, start = jo.objective(lambda p, x: (linear(p, x), p["s"]), jo.gaussian_nll), zeros_for(X) | {"s": 0.0}
    exact = X @ [1, 2, 3] + 0.3
    found = [jo.minimize(objective, start, (X, y)).status for y in (exact, 0 * exact, exact + 0.01 * Y)]
    assert found == [jo.Status.DIVERGED, jo.Status.DIVERGED, jo.Status.CONVERGED]


def test_a_product_of_two_weights_is_a_symmetry():
    product = jo.objective(lambda p, x: p[0] * p[1] * x, jo.squared_error)
    solution = jo.minimize(product, jnp.array([1.0, 3.0]), (X[:, 0], X[:, 1]))
    assert solution.converged and "CONVERGED" in repr(solution)
    assert_close(solution.params.prod(), X[:, 0] @ X[:, 1] / (X[:, 0] @ X[:, 0]), 1e-4)


def test_a_flat_minimum_is_no_plateau():
    assert jo.minimize(lambda w, _: ((w - 3) ** 4).sum() + 1, jnp.zeros(2), None).converged
    bump = jo.objective(lambda p, t: p[0] + p[1] * jnp.exp(-(((t - p[2]) / p[3]) ** 2)), jo.squared_error)
    y = 5 * np.exp(-(((T - 60) / 30) ** 2))
    far = jo.minimize(bump, jnp.array([y.mean(), -3, -550, 130]), (T, y))
    assert not far.converged or far.value < 0.99 * y.var()


def test_hinge_is_certified():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    for c in 0.01, 1, 100:
        reference = svm.SVC(C=c, kernel="linear", tol=1e-8).fit(x := scale(x), y)
        objective = jo.objective(linear, jo.hinge, penalty=jo.l2(0.5 / (c * len(x))))
        solution = jo.minimize(objective, zeros_for(x), (x, y))
        best = objective({"w": reference.coef_[0], "b": reference.intercept_[0]}, (x, y))
        assert solution.converged and solution.value <= best * (1 + 1e-5)
        assert_close(solution.params["w"], reference.coef_[0], 3e-3)


@in_each_precision
def test_pinball_is_certified_with_its_zeros(wide):
    x, y = datasets.load_diabetes(return_X_y=True, scaled=False)
    with jax.enable_x64(wide):
        for alpha in 0, 0.3:
            reference = linear_model.QuantileRegressor(quantile=0.25, alpha=alpha).fit(x, y)
            objective = jo.objective(linear, lambda z, y: jo.pinball(z, y, quantile=0.25), penalty=jo.l1(alpha))
            best = {"w": jnp.asarray(reference.coef_), "b": jnp.asarray(reference.intercept_)}
            for start in zeros_for(x), best:
                solution = jo.minimize(objective, start, (x, y))
                assert solution.converged and ((solution.params["w"] == 0) == (best["w"] == 0)).all()
                assert_close(solution.value, objective(best, (x, y)))


@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_nan_in_a_live_row_is_named(form):
    x = X.copy()
    x[[3, 17], [0, 2]] = np.nan
    for solve in jo.minimize, jo.kkt_residual:
        with pytest.raises(ValueError, match="nan in row 17, column 2"):
            solve(LOGISTIC, zeros_for(X), jo.Batch(form(x), Y, ~FEW))
