"""Fits by `minimize` against lifelines and statsmodels, on data that they ship, with unscaled columns."""

import sys
import warnings
from functools import partial

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from statsmodels.miscmodels.ordinal_model import OrderedModel

import jaxobj as jo

pytestmark = pytest.mark.usefixtures("x64", "quick_compiles")
quiet_lifelines = pytest.mark.filterwarnings("ignore:::lifelines", "ignore:::autograd", "ignore:::formulaic")


def fitted(model, loss, start, batch):
    """The parameters, and the log-likelihood of all the rows."""
    solution = jo.minimize(jo.objective(model, loss), start, batch)
    assert solution.converged
    return np.asarray(solution.params), -float(solution.value) * len(batch[0])


def accelerated(w, x):
    """An accelerated failure time model: the coefficients, the intercept and log σ."""
    return x @ w[:-2] + w[-2], w[-1]


def survival(x, time, observed, distribution):
    ends = np.log(time), np.where(observed, np.log(time), np.inf)
    loss = partial(jo.censored_nll, distribution=distribution)
    params, log_likelihood = fitted(accelerated, loss, np.zeros(x.shape[1] + 2), (x, ends))
    return params, log_likelihood - ends[0][observed].sum()


@pytest.fixture
def lifelines():
    """It needs pandas 2, so the test extra leaves it out on the newest Pythons, which then test pandas 3."""
    with warnings.catch_warnings(action="ignore"):
        pytest.importorskip("lifelines.datasets")
    return sys.modules["lifelines"]


def assert_as_lifelines(reference, columns, sign, params, log_likelihood):
    expected = reference.params_[reference.params_.index[0][0]][[*columns, "Intercept"]]
    np.testing.assert_allclose(params, [*expected, sign * reference.params_.iloc[-1]], 1e-4, 1e-5)
    np.testing.assert_allclose(log_likelihood, reference.log_likelihood_, 1e-9)


@quiet_lifelines
@pytest.mark.parametrize(
    "distribution, name, sign",
    [("gaussian", "LogNormal", 1), ("logistic", "LogLogistic", -1), ("gumbel_min", "Weibull", -1)],
)
def test_survival_against_lifelines(lifelines, distribution, name, sign):
    rossi, fitter = lifelines.datasets.load_rossi(), getattr(lifelines, f"{name}AFTFitter")()
    fitter._scipy_fit_method = "SLSQP"  # as its own messages advise. With BFGS the log-normal fit stops 1e-4 short.
    reference = fitter.fit(rossi, "week", "arrest", fit_options={"ftol": 1e-15})
    x = rossi.drop(columns=["week", "arrest"])
    found = survival(x.to_numpy(float), rossi.week.to_numpy(float), rossi.arrest.to_numpy(bool), distribution)
    assert_as_lifelines(reference, x.columns, sign, *found)


@quiet_lifelines
def test_intervals_against_lifelines_with_repeats_as_weights_padded_and_chunked(lifelines):
    diabetes = lifelines.datasets.load_diabetes().assign(gender=lambda d: 1.0 * (d.gender == "male"))
    fitter = lifelines.WeibullAFTFitter()
    reference = fitter.fit_interval_censoring(diabetes, "left", "right", fit_options={"ftol": 1e-15})
    rows, repeats = np.unique(diabetes[["gender", "left", "right"]].to_numpy(float), axis=0, return_counts=True)
    rows, repeats = np.vstack([rows, [0, np.nan, 1], [1, 5, 2]]), np.append(repeats, [1, 1])
    live = np.arange(len(rows)) < len(rows) - 2
    with np.errstate(divide="ignore"):
        lower, upper = np.log(rows[:, 1:].T)
    objective = jo.objective(accelerated, partial(jo.censored_nll, distribution="gumbel_min"))
    batch = jo.Batch(rows[:, :1], (lower, upper), mask=live, weight=repeats)
    solution = jo.minimize(jo.chunked(objective, 50), np.zeros(3), batch)
    log_likelihood = -solution.value * len(diabetes) - np.sum(repeats * lower, where=lower == upper)
    assert_as_lifelines(reference, ["gender"], -1, solution.params, log_likelihood)


def test_ordinal_against_statsmodels():
    voters = sm.datasets.anes96.load_pandas().data
    x, y = voters[["selfLR", "age", "educ", "income"]].to_numpy(), voters.PID.to_numpy(int)
    model = OrderedModel(y, x, distr="logit")
    reference = model.fit(method="newton", disp=False)
    start = np.append(np.zeros(4), np.arange(6.0))
    params, log_likelihood = fitted(lambda w, x: w[None, 4:] - (x @ w[:4])[:, None], jo.ordinal_nll, start, (x, y))
    np.testing.assert_allclose(log_likelihood, reference.llf, 1e-10)
    expected = np.append(reference.params[:4], model.transform_threshold_params(reference.params)[1:-1])
    np.testing.assert_allclose(params, expected, 1e-5)


@pytest.mark.parametrize("dispersed", [False, True], ids=["poisson", "negative_binomial"])
def test_zero_inflated_against_statsmodels(dispersed):
    people = sm.datasets.fair.load_pandas().data[::3]
    x, y = sm.add_constant(people[["rate_marriage", "religious"]].to_numpy()), np.ceil(people.affairs.to_numpy())
    kind = sm.ZeroInflatedNegativeBinomialP if dispersed else sm.ZeroInflatedPoisson
    start = np.append(np.zeros(5), np.ones(int(dispersed)))
    reference = kind(y, x, exog_infl=x[:, :2]).fit(start, method="bfgs", maxiter=1000, gtol=1e-8, disp=False)

    def model(w, x):  # statsmodels' last parameter is 1/c.
        return x[:, :2] @ w[:2], (x @ w[2:5], -jnp.log(w[5])) if dispersed else x @ w[2:]

    loss = jo.zero_inflated(jo.negative_binomial_nll if dispersed else jo.poisson_nll)
    params, log_likelihood = fitted(model, loss, start, (x, y))
    np.testing.assert_allclose(log_likelihood, reference.llf, 1e-10)
    np.testing.assert_allclose(params, reference.params, 1e-4)
