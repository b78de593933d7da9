import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from sklearn import datasets, linear_model, svm
from sklearn.preprocessing import scale

import jaxobj as jo
from tests.compare import assert_close, assert_lowers_for_accelerators, linear, zeros_for

pytestmark = pytest.mark.usefixtures("quick_compiles")

rng = np.random.default_rng(0)
RAW, Y = datasets.load_diabetes(return_X_y=True, scaled=False)
CORRELATED, WIDE = rng.normal(size=(200, 1)) + 0.03 * rng.normal(size=(200, 30)), rng.normal(size=(40, 300))
REGRESSIONS = {
    "unscaled": (RAW, Y, 5.0),
    "correlated": (CORRELATED, CORRELATED[:, :5].sum(1) + 0.1 * rng.normal(size=200), 1e-3),
    "wide": (WIDE, WIDE[:, :5].sum(1) + 0.3 * rng.normal(size=40), 0.05),
}
CANCER, MALIGNANT = datasets.load_breast_cancer(return_X_y=True)
TIGHT = dict(tol=1e-14, max_iter=10**6)


def assert_matches(loss, penalty, reference, x, y, weight=None, rtol=1e-6):
    expected = reference.fit(x, y, sample_weight=weight).coef_.T.squeeze()
    objective, batch = jo.objective(linear, loss, penalty=penalty), jo.Batch(x, y, weight=weight)
    solution = jo.minimize(objective, zeros_for(x, *expected.shape[1:]), batch)
    assert solution.converged
    assert_close(solution.params["w"], expected, rtol)
    np.testing.assert_array_equal(solution.params["w"] == 0, expected == 0)
    assert_close(solution.value, objective(solution.params, batch))


@pytest.mark.parametrize("name", REGRESSIONS)
def test_regressions_match_scikit_learn(name, x64):
    x, y, alpha = REGRESSIONS[name]
    for weight in np.ones(len(y)), np.random.default_rng(1).integers(0, 4, len(y)).astype(float):
        for l1, l2, reference in [
            (2 * alpha, 0, linear_model.Lasso(alpha, **TIGHT)),
            (alpha, alpha / 2, linear_model.ElasticNet(alpha, l1_ratio=0.5, **TIGHT)),
            (0, alpha, linear_model.Ridge(alpha * weight.sum())),
            *[(0, 0, linear_model.LinearRegression())] * (name != "wide"),
        ]:
            assert_matches(jo.squared_error, jo.elastic_net(l1=l1, l2=l2), reference, x, y, weight)


@pytest.mark.parametrize("name", REGRESSIONS)
def test_float32_has_its_own_tolerance(name):
    x, y, alpha = REGRESSIONS[name]
    assert_matches(jo.squared_error, jo.l1(2 * alpha), linear_model.Lasso(alpha, **TIGHT), x, y, rtol=1e-3)


def test_features_eight_orders_apart_each_get_their_digits():
    units = np.logspace(-4, 4, 10)
    solution = jo.minimize(jo.objective(linear, jo.squared_error), zeros_for(RAW), (RAW * units, Y))
    assert solution.converged
    assert_close(solution.params["w"] * units, linear_model.LinearRegression().fit(RAW, Y).coef_, 1e-3)


def test_group_lasso_matches_multi_task_lasso(x64):
    y = np.stack([Y, Y * np.random.default_rng(0).random(442), RAW[:, 2]], 1)
    assert_matches(jo.squared_error, jo.group_lasso(20 / 3, axis=1), linear_model.MultiTaskLasso(10, **TIGHT), RAW, y)


@pytest.mark.parametrize("classes", [2, 3])
def test_logistic_regressions_match_scikit_learn(classes, x64):
    x, y = (CANCER, MALIGNANT) if classes == 2 else datasets.load_wine(return_X_y=True)
    loss = jo.binary_cross_entropy if classes == 2 else jo.cross_entropy
    for weight in np.ones(len(y)), np.random.default_rng(0).uniform(0.5, 2, len(y)):
        strength = 10 / weight.sum()
        for ratio in 0, 0.5, 1:
            solver = "saga" if ratio else "newton-cholesky"
            reference = linear_model.LogisticRegression(C=0.1, l1_ratio=ratio, solver=solver, tol=1e-12, max_iter=10**5)
            penalty = jo.elastic_net(l1=strength * ratio, l2=strength * (1 - ratio) / 2)
            assert_matches(loss, penalty, reference, scale(x) if ratio else x, y, weight)


def test_multiclass_hinge_matches_an_svm():
    """With two classes it is the binary hinge of the difference of scores, at half the L2 strength."""
    x, reference = scale(CANCER), svm.SVC(kernel="linear", tol=1e-8).fit(scale(CANCER), MALIGNANT)
    margins = (2 * MALIGNANT - 1) * reference.decision_function(x)
    expected = (np.maximum(0, 1 - margins).sum() + (reference.coef_**2).sum() / 2) / len(x)
    objective = jo.objective(linear, jo.multiclass_hinge, penalty=jo.l2(1 / len(x)))
    assert_close(jo.minimize(objective, zeros_for(x, 2), (x, MALIGNANT)).value, expected)


def test_count_and_gamma_regressions_match_statsmodels(x64):
    def with_concentration(p, x):
        return linear(p, x), p["log_c"]

    visits, scotland = sm.datasets.randhie.load(), sm.datasets.scotland.load()
    x, y = np.asarray(visits.exog)[:3000], np.asarray(visits.endog)[:3000]
    poisson = jo.minimize(jo.objective(linear, jo.poisson_nll), zeros_for(x), (x, y))
    assert_close(poisson.params["w"], sm.Poisson(y, sm.add_constant(x)).fit(disp=0).params[1:], 1e-6)

    reference = sm.NegativeBinomial(y, sm.add_constant(x))
    reference = reference.fit(reference.fit(disp=0, maxiter=500).params, method="newton", disp=0)
    spread = jo.minimize(
        jo.objective(with_concentration, jo.negative_binomial_nll), zeros_for(x) | {"log_c": 0.0}, (x, y)
    )
    found = spread.params["w"], np.exp(-spread.params["log_c"]), -3000 * spread.value
    assert_close(found, (reference.params[1:-1], reference.params[-1], reference.llf), 1e-6)

    x, y = np.asarray(scotland.exog), np.asarray(scotland.endog)
    gamma = jo.minimize(jo.objective(with_concentration, jo.gamma_nll), zeros_for(x) | {"log_c": 0.0}, (x, y))
    reference = sm.GLM(y, sm.add_constant(x), sm.families.Gamma(sm.families.links.Log())).fit(tol=1e-13)
    np.testing.assert_allclose(gamma.params["w"], reference.params[1:], rtol=1e-6)
    assert poisson.converged and spread.converged and gamma.converged


LASSO = jo.objective(linear, jo.squared_error, penalty=jo.l1(10.0))


def test_converged_never_lies():
    start = zeros_for(RAW)
    short = jo.minimize(LASSO, start, (RAW, Y), max_steps=3)
    assert short.status == jo.Status.MAX_STEPS and short.steps == 3 and short.value < LASSO(start, (RAW, Y))
    assert not jo.minimize(LASSO, start, (RAW, Y), tolerance=1e-12).converged
    loose = jo.minimize(LASSO, start, (RAW, Y), tolerance=0.5)
    assert loose.converged and jo.kkt_residual(LASSO, loose.params, (RAW, Y)) <= 0.5
    broken = jo.minimize(LASSO, start, (RAW, np.where(Y > 300, np.nan, Y)))
    assert broken.status == jo.Status.NON_FINITE and np.isnan(broken.value)
    cliff = jo.minimize(lambda w, _: jnp.where(w < 1, -w, jnp.nan).sum(), jnp.zeros(1), None)
    assert cliff.status == jo.Status.STALLED and -1 <= cliff.value < -0.9


def test_a_far_start_and_a_warm_start():
    objective = jo.objective(lambda w, x: w * x, jo.poisson_nll)
    far = jo.minimize(objective, 30.0, (np.ones(2), np.array([1, 5])))
    warm = jo.minimize(objective, far.params, (np.ones(2), np.array([1, 5])))
    assert far.converged and warm.converged and warm.steps < 15
    assert_close((far.params, warm.params), (np.log(3), np.log(3)))


def test_a_path_by_vmap_starts_at_the_zeroing_strength(x64):
    top = jo.zeroing_strength(LASSO, zeros_for(RAW), (RAW, Y))
    assert_close(top, 2 * np.abs(RAW.T @ (Y - Y.mean())).max() / len(Y), 1e-10)

    def solve(strength):
        return jo.minimize(jo.objective(linear, jo.squared_error, penalty=jo.l1(strength)), zeros_for(RAW), (RAW, Y))

    strengths = top * np.array([1, 0.99, 0.1, 1e-3])
    path = jax.jit(jax.vmap(solve))(strengths)
    assert path.converged.all() and (path.params["w"] != 0).sum(1)[:2].tolist() == [0, 1]
    assert_close(
        path.params["w"],
        np.stack([linear_model.Lasso(float(s) / 2, **TIGHT).fit(RAW, Y).coef_ for s in strengths]),
        1e-6,
    )


def test_zeroing_strength_of_a_group_lasso():
    x, y = datasets.load_wine(return_X_y=True)
    objective = jo.objective(linear, jo.cross_entropy, penalty=jo.group_lasso(1, axis=1))
    pull = scale(x).T @ (np.eye(3)[y] - np.eye(3)[y].mean(0)) / len(y)
    assert_close(jo.zeroing_strength(objective, zeros_for(x, 3), (scale(x), y)), np.linalg.norm(pull, axis=1).max())


def test_zeroing_strength_keeps_the_ratio_of_several_terms():
    def zeroing(penalty):
        pulled = jo.penalized(lambda p, _: -3 * p["u"].sum() - 8 * p["v"].sum(), penalty)
        return jo.zeroing_strength(pulled, {"u": jnp.ones(4), "v": jnp.ones(1)}, None)

    assert_close([zeroing(jo.l1(5, select="u") + jo.l1(s, select="v")) for s in (20, 10)], [3, 4])
    # ‖3 − λ‖ over four entries equals λ at λ = 2.
    assert_close(zeroing(jo.l1(1, select="u") + jo.group_lasso(1, axis=0, select="u") + jo.l1(8, select="v")), 2)


def test_kkt_residual_and_plain_function_penalties():
    objective = jo.penalized(lambda w, t: ((w - t) ** 2).sum() / 2, jo.l1(1.0) + (lambda w: w @ w / 2))
    target = np.array([3, 0.5, -1.5])
    assert jo.kkt_residual(objective, jnp.array([1.0, 0, 0]), target) == 0.5
    assert_close(jo.minimize(objective, jnp.ones(3), target).params, np.array([1, 0, -0.25]))


def test_bad_labels_raise():
    with pytest.raises(ValueError, match="between 0 and 1"):
        jo.minimize(jo.objective(linear, jo.binary_cross_entropy), zeros_for(RAW), (RAW, Y))


@pytest.mark.parametrize("solve", [jo.minimize, jo.kkt_residual, jo.zeroing_strength])
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_every_product_on_an_accelerator_is_in_full_precision(solve, platform):
    run = jax.jit(lambda params, batch: solve(LASSO, params, batch))
    text = run.trace(zeros_for(RAW), (RAW, Y)).lower(lowering_platforms=(platform,)).as_text()
    assert set(re.findall(r"dot_general.*precision = \[(.*?)\]", text)) == {"HIGHEST, HIGHEST"}


def test_lowers_for_accelerators():
    assert_lowers_for_accelerators(lambda p, batch: jo.minimize(LASSO, p, batch).params, zeros_for(RAW), (RAW, Y))
