"""The Hessian of a generalised linear model has a path of its own, which nothing else may take."""

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import jaxobj as jo
from jaxobj.inference import sums
from jaxobj.inference.covariance import _estimates
from jaxobj.numerics import products
from jaxobj.objectives.batch import as_batch
from tests.inference.closed_forms import X, Y, assert_covariance, product, ridge, sandwich

pytestmark = pytest.mark.usefixtures("quick_compiles")


@pytest.fixture(autouse=True)
def _at_any_size(monkeypatch):
    monkeypatch.setattr(sums, "_LEAST_FOR_RANK_ONE", 0)
    monkeypatch.setattr(products, "_LEAST_TO_SPLIT", 2)
    monkeypatch.setattr(sums, "_MOST_ROWS", 16)


def hessian(model, loss, w, batch):
    found = sums.RowSums(jo.objective(model, loss), _estimates(w, "*"), batch, {})
    return found.hessian((loss,)) * found.unit


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_rows_of_either_sign_with_masks_and_weights(form, monkeypatch):
    monkeypatch.delattr(sums.RowSums, "bent")
    w, weight = np.ones(3), np.arange(60) % 7
    batch = jo.Batch(np.where(weight[:, None], X, np.nan), Y, weight=weight)
    batch = as_batch(batch._replace(inputs=form(batch.inputs)))
    found = hessian(product, lambda a, b: jnp.cos(a - b), w, batch)
    np.testing.assert_allclose(found, -(X.T * (weight * np.cos(X @ w - Y))[None]) @ X, 1e-4)


def test_a_curved_model_keeps_its_second_derivatives():
    w = np.array([0.1, 0.2, 0.3])
    mean = np.exp(X @ w)
    found = hessian(lambda w, x: jnp.exp(x @ w), jo.squared_error, w, jo.Batch(X, Y))
    np.testing.assert_allclose(found, 2 * (X.T * (mean * (2 * mean - Y))[None]) @ X, 1e-4)


def test_a_last_layer_with_aux():
    w, hessian, scores = ridge(np.tanh(X))
    objective = jo.objective(lambda p, x: (jnp.tanh(x @ p["body"]) @ p["head"], x), jo.squared_error, has_aux=True)
    found = jo.covariance(objective, {"body": np.eye(3), "head": w[:, None]}, (X, Y[:, None]), select="head")
    assert_covariance(found, sandwich(hessian, scores))
