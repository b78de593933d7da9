"""Errors beside those of statsmodels, on the unscaled data that it ships, at its estimates."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import statsmodels.api as sm
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import jaxobj as jo
from tests.inference.closed_forms import assert_covariance

pytestmark = pytest.mark.usefixtures("quick_compiles")


class Fitted(NamedTuple):
    """`to_ours` is the Jacobian of our parameters in those of statsmodels."""

    objective: jo.Objective
    params: object
    x: np.ndarray
    y: np.ndarray
    refit: Callable
    to_ours: np.ndarray


def table(name, target, columns=None, step=1):
    data = getattr(sm.datasets, name).load_pandas().data[::step]
    x = data[columns] if columns else data.drop(columns=target)
    return sm.add_constant(x).to_numpy(float), data[target].to_numpy()


def product(w, x):
    return x @ w


def fitted(model, loss, x, y, kind, ours=lambda w: w, **options):
    refit = functools.partial(kind(y, x).fit, **options)
    w = np.asarray(refit().params).ravel("F")
    with jax.enable_x64():
        to_ours = np.asarray(jax.jacobian(lambda w: ours(w).ravel())(w))
        return Fitted(jo.objective(model, loss), np.asarray(ours(w)), x, y, refit, to_ours)


NEWTON = dict(method="newton", tol=1e-13, maxiter=200, disp=0)


@functools.cache
def case(name):
    if name == "gaussian":
        x, y = table("macrodata", "realcons", ["year", "realgdp", "pop", "unemp", "m1"])
        return fitted(product, jo.squared_error, x, y, sm.OLS)
    if name == "logistic":
        x, y = table("fair", "affairs")
        return fitted(product, jo.binary_cross_entropy, x, 1.0 * (y > 0), sm.Logit, **NEWTON)
    if name == "multinomial":  # statsmodels pins the first class, and our classes sum to 0.
        x, y = table("anes96", "PID", ["popul", "TVnews", "selfLR", "age", "educ", "income"])
        centring = (np.eye(7) - 1 / 7)[1:]
        ours = lambda w: w.reshape(6, -1).T @ centring  # noqa: E731
        return fitted(product, jo.cross_entropy, x, y.astype(int), sm.MNLogit, ours, **NEWTON)
    x, y = table("randhie", "mdvis", step=10)
    if name == "poisson":
        return fitted(product, jo.poisson_nll, x, y, sm.Poisson, **NEWTON)
    start = sm.NegativeBinomial(y, x).fit(disp=0, maxiter=500).params
    ours = lambda w: jnp.append(w[:-1], -jnp.log(w[-1]))  # noqa: E731
    model = lambda w, x: (x @ w[:-1], w[-1])  # noqa: E731
    return fitted(model, jo.negative_binomial_nll, x, y, sm.NegativeBinomial, ours, start_params=start, **NEWTON)


def errors(found, cov):
    return np.sqrt(np.diag(found.to_ours @ np.asarray(cov) @ found.to_ours.T))


def assert_errors(result, expected, is_x64):
    np.testing.assert_allclose(np.ravel(result.standard_errors), expected, rtol=1e-6 if is_x64 else 1e-3)


def precision(is_x64):
    return jax.enable_x64() if is_x64 else contextlib.nullcontext()


each_precision = pytest.mark.parametrize("is_x64", [True, False], ids=["float64", "float32"])


@each_precision
@pytest.mark.parametrize("name", ["gaussian", "logistic", "multinomial", "poisson", "negative binomial"])
def test_plain_robust_and_clustered_errors(name, is_x64):
    found = case(name)
    n, groups = len(found.y), np.random.default_rng(0).integers(60, size=len(found.y))
    count = len(set(groups))
    robust = errors(found, found.refit(cov_type="HC0").cov_params() * n / (n - 1))
    if name == "multinomial":  # Its clustered errors are assembled here from its own scores.
        result = found.refit()
        sums = np.eye(60)[groups].T @ result.model.score_obs(result.params.ravel("F")) @ result.cov_params()
        clustered = sums.T @ sums
    else:
        clustered = found.refit(cov_type="cluster", cov_kwds=dict(groups=groups, use_correction=False)).cov_params()
    with precision(is_x64):
        of = functools.partial(jo.covariance, params=found.params, batch=(found.x, found.y))
        assert_errors(of(found.objective), robust, is_x64)
        assert_errors(of(found.objective, clusters=groups), errors(found, clustered * count / (count - 1)), is_x64)
        likelihood = found.objective
        if name == "gaussian":
            log_scale = float(np.log(found.refit().scale) / 2)
            likelihood = jo.objective(lambda w, x: (x @ w, log_scale), jo.gaussian_nll)
        assert_errors(of(likelihood, kind="likelihood"), errors(found, found.refit().cov_params()), is_x64)


@each_precision
def test_longleys_nearly_collinear_table(is_x64):
    x, y = table("longley", "TOTEMP")
    result = sm.OLS(y, x).fit()
    objective = jo.objective(lambda w, x: (x @ w, float(np.log(result.scale) / 2)), jo.gaussian_nll)
    with precision(is_x64):
        assert_errors(jo.covariance(objective, result.params, (x, y), kind="likelihood"), result.bse, is_x64)


@each_precision
@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
def test_masks_and_weights(is_x64):
    x, y = table("randhie", "mdvis", step=10)
    rng = np.random.default_rng(0)
    mask, weight, groups = rng.random(len(y)) < 0.7, rng.integers(1, 6, len(y)), rng.integers(40, size=len(y))
    glm = functools.partial(sm.GLM, y[mask], x[mask], sm.families.Poisson())
    repeated, important = glm(freq_weights=weight[mask]).fit(tol=1e-13), glm(var_weights=weight[mask])
    robust = important.fit(tol=1e-13, cov_type="HC0").bse * np.sqrt(mask.sum() / (mask.sum() - 1))
    options = dict(groups=groups[mask], use_correction=False)
    clustered = important.fit(tol=1e-13, cov_type="cluster", cov_kwds=options).bse * np.sqrt(40 / 39)
    batch = jo.Batch(np.where(mask[:, None], x, np.nan), np.where(mask, y, -1), mask, weight)
    with precision(is_x64):
        of = functools.partial(jo.covariance, jo.objective(product, jo.poisson_nll), repeated.params, batch)
        assert_errors(of(kind="likelihood"), repeated.bse, is_x64)
        assert_errors(of(), robust, is_x64)
        assert_errors(of(clusters=np.where(mask, groups, np.nan)), clustered, is_x64)


def test_ordered_classes(x64):
    x, y = table("anes96", "PID", ["selfLR", "age", "income"], step=4)
    result = OrderedModel(y, x[:, 1:], distr="logit").fit(method="newton", disp=0)

    def logits(w, x):  # statsmodels holds the first intercept and the logs of the steps.
        return jnp.cumsum(jnp.append(w[3], jnp.exp(w[4:])))[None] - (x @ w[:3])[:, None]

    objective = jo.objective(logits, jo.ordinal_nll)
    found = jo.covariance(objective, result.params, (x[:, 1:], y.astype(int)), kind="likelihood")
    np.testing.assert_allclose(found.standard_errors, result.bse, 1e-4)  # Its Hessian is by differences.


def test_extra_zeros(x64):
    x, y = table("randhie", "mdvis", ["idp", "disea"], step=40)
    model = sm.ZeroInflatedPoisson(y, x, x[:, :1])
    w = scipy.optimize.root(model.score, model.fit(disp=0, maxiter=200).params).x
    objective = jo.objective(lambda w, x: (w[0], x @ w[1:]), jo.zero_inflated(jo.poisson_nll))
    expected = np.linalg.inv(-approx_fprime(w, model.score, centered=True))
    assert_covariance(jo.covariance(objective, w, (x, y), kind="likelihood"), expected, 1e-6)


def test_censored_times(x64):
    data = sm.datasets.heart.load_pandas().data
    x, y, died = sm.add_constant(data.age).to_numpy(), np.log(data.survival.to_numpy()), data.censors.to_numpy() == 1

    def nll(w):
        law = scipy.stats.gumbel_l(x @ w[:2], np.exp(w[2]))
        return -np.where(died, law.logpdf(y), law.logsf(y)).sum()

    w = scipy.optimize.minimize(nll, [6.0, 0, 0]).x
    loss = functools.partial(jo.censored_nll, distribution="gumbel_min")
    objective = jo.objective(lambda w, x: (x @ w[:2], w[2]), loss)
    found = jo.covariance(objective, w, (x, (y, np.where(died, y, np.inf))), kind="likelihood")
    assert_covariance(found, np.linalg.inv(approx_hess(w, nll)))
