"""Where the curvature would give a wrong interval, the error says why."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxobj as jo
from jaxobj.inference.likelihoods import require_likelihood
from jaxobj.losses.identity import _KINKED
from tests.inference.closed_forms import LABELS, X, Y, product, ridge, softmax_fit
from tests.table import TABLE

pytestmark = pytest.mark.usefixtures("quick_compiles")
SQUARES = jo.objective(product, jo.squared_error)
W = ridge()[0]


def of(loss, **options):
    return dict(objective=jo.objective(product, loss), **options)


def modelled(model, **options):
    return dict(objective=jo.objective(model, jo.squared_error), **options)


def with_nan(x):
    x = x.copy()
    x[7] = np.nan
    return x


CASES = {
    "kind must be": dict(kind="sandwich"),
    "For clusters, use": dict(kind="likelihood", clusters=LABELS),
    "prior= is for": dict(prior=1.0),
    "prior must be finite and at least 0": dict(kind="laplace", prior=-1.0),
    "jo.objective": dict(objective=lambda w, batch: w.sum()),
    "squared_error is not one": dict(kind="likelihood"),
    "squared_error is not one, so": of(jax.jit(jo.squared_error), kind="laplace"),
    r"label_smoothing=0.1\) is not": of(functools.partial(jo.cross_entropy, label_smoothing=0.1), kind="likelihood"),
    "information of negative_binomial_nll": of(jo.negative_binomial_nll, kind="laplace"),
    "information of <lambda>": of(lambda a, b: (a - b) ** 2, kind="laplace"),
    "A scaled loss": dict(objective=jo.objective(product, dict(a=jo.poisson_nll), scale=dict(a=0.5)), kind="laplace"),
    "several losses": of(dict(a=jo.poisson_nll, b=jo.poisson_nll), kind="likelihood"),
    r"pinball\(quantile=0.9\) has a kink": of(functools.partial(jo.pinball, quantile=0.9)),
    "no curvature in any row": dict(objective=jo.objective(product, lambda a, b: abs(a - b), penalty=jo.l2(1.0))),
    r"L1 or a group lasso acts on params\[0\]": dict(objective=jo.penalized(SQUARES, jo.l1(0.1))),
    r"lasso acts on params\[0\]": dict(objective=jo.penalized(SQUARES, jo.group_lasso(0.1, groups=[0, 0, 1]))),
    r"bound holds params\[1\]": dict(objective=jo.penalized(SQUARES, jo.bounds(0.0)), params=np.array([1.0, 0, 1])),
    "has 6001. Choose some with select=": dict(params=np.zeros(6001)),
    "takes none of the parameters. The": dict(select="head/*"),
    r"params\[1\] is nan": dict(params=np.array([0, np.nan, 0])),
    "one label for each of the 60": dict(clusters=LABELS[1:]),
    "no label in row 7": dict(clusters=with_nan(Y)),
    "no label in row 2": dict(clusters=["a", "b", np.nan] * 20),
    "no label in row 1": dict(clusters=np.ma.masked_equal([0, -1, 1] * 20, -1)),
    "none missing": dict(clusters=pd.Series(["a", "b", pd.NA] * 20, dtype="string")),
    "at least two": dict(clusters=np.zeros(60)),
    "no live row": dict(batch=jo.Batch(X, Y, np.zeros(60, bool))),
    "nan in row 7, column 0": dict(batch=(with_nan(X), Y)),
    "NaN in the targets": dict(batch=(X, with_nan(Y))),
    "counts must be finite and at least 0": of(jo.poisson_nll, params=W / 10),
    r"not at a minimum: a Newton step would move params\[1\] by -0.2": dict(params=W + [0, 0.2, 0]),
    "depends on the other rows": modelled(lambda w, x: x @ w - 0.1 * (x @ w).mean()),
    "depends on the other rows or": modelled(lambda w, x: (x - x.mean(0, keepdims=True)) @ w, params=0 * W),
    "not in a keyword": modelled(lambda w, x, offset: x @ w + offset, offset=Y),
    "through bfloat16": modelled(lambda w, x: x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16)),
    r"curves downward along params\[0\]": modelled(
        lambda w, x: x @ w**2, params=0 * W, batch=(X[:, :1] * [1, 0, 0], 5 + Y)
    ),
}


@pytest.mark.parametrize("message", CASES)
def test_refusals(message):
    with pytest.raises((ValueError, TypeError), match=message):
        jo.covariance(**dict(objective=SQUARES, params=W, batch=(X, Y)) | CASES[message])


@pytest.mark.parametrize("labels", [["a", 1, "1"], [2**63, 2**63 + 1, -1]])
def test_labels_that_one_dtype_would_merge_stay_apart(labels):
    found, expected = (jo.covariance(SQUARES, W, (X, Y), clusters=x * 20).matrix for x in (labels, [0, 1, 2]))
    np.testing.assert_array_equal(found, expected)


def test_it_does_not_go_through_jit():
    with pytest.raises(TypeError, match="cannot go through jit"):
        jax.jit(lambda w: jo.covariance(SQUARES, w, (X, Y)).standard_errors)(W)


def test_every_likelihood_is_declared():
    require_likelihood(jo.zero_inflated(jo.poisson_nll), "likelihood")
    for loss in {case.function for case in TABLE.values()} - {*_KINKED, jo.zero_inflated}:
        if loss.__name__.endswith(("_nll", "cross_entropy")):
            require_likelihood(loss, "likelihood")
        else:
            with pytest.raises(ValueError, match="is not one"):
                require_likelihood(loss, "likelihood")


def test_redundant_columns_are_named():
    dummies = np.eye(2)[LABELS % 2]
    x, w = np.column_stack([X[:, 1], dummies]), ridge(np.column_stack([X[:, 1], dummies]))[0]
    objective = jo.objective(lambda p, x: x @ p["w"] + p["b"], jo.squared_error)
    with pytest.raises(ValueError, match=r"apart: b, w\[1\], w\[2\]\. Drop"):
        jo.covariance(objective, {"b": 0.0, "w": w}, (x, Y))


def test_a_redundant_column_does_not_pass_for_a_softmaxs_shift():
    w = np.vstack([softmax_fit()[0], np.zeros(3)])
    with pytest.raises(ValueError, match=r"apart: params\[1, 0\], params\[3, 0\]; params\[1, 1\], params\[3, 1\]; "):
        jo.covariance(jo.objective(product, jo.cross_entropy), w, (X[:, [0, 1, 2, 1]] * [1, 1, 1, 0.3], LABELS))


@pytest.mark.parametrize("miss", [0, 1e-7, -1e-7, 1e-3, -1e-3])
def test_a_product_of_two_parameters(miss):
    """Off the minimum by a hair, the valley has a slight curvature and no score, which would give small errors."""
    slope = ridge(X[:, 1:2])[0][0]
    objective = jo.objective(lambda w, x: w[0] * w[1] * x, jo.squared_error)
    with pytest.raises(ValueError, match=r"params\[0\], params\[1\]"):
        jo.covariance(objective, np.array([3.0, slope / 3 + miss]), (X[:, 1], Y))


@pytest.mark.parametrize("kind", ["robust", "likelihood"])
def test_a_group_with_no_successes_runs_off(kind):
    group = np.arange(60) < 10
    y = (LABELS == 0) & ~group
    w = np.array([np.log(y.sum() / (50 - y.sum())), -18])
    with pytest.raises(ValueError, match=r"along params\[1\] changes within one Newton step"):
        jo.covariance(
            jo.objective(product, jo.binary_cross_entropy), w, (np.column_stack([X[:, 0], group]), y), kind=kind
        )


def test_a_prior_that_rounding_would_lose():
    objective = jo.objective(product, jo.poisson_nll)
    with pytest.raises(ValueError, match=r"Only the prior determines params\[0\], params\[1\]"):
        jo.covariance(objective, np.zeros(2), (X[:, [1, 1]], LABELS), kind="laplace", prior=1e-12)
