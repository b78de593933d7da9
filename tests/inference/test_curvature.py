"""The factorisation, against NumPy's inverses."""

import numpy as np

from jaxobj.inference.curvature import Curvature
from tests.compare import assert_close

X = np.random.default_rng(0).normal(size=(30, 5))
UNITS = np.array([1e-8, 1.0, 1e9, 3.0, 1e-3])


def inverse(curvature):
    return curvature.root @ curvature.root.T


def test_units_do_not_matter():
    found = Curvature((X * UNITS).T @ (X * UNITS))
    assert_close(inverse(found) * np.outer(UNITS, UNITS), np.linalg.inv(X.T @ X), 1e-12)
    assert not found.flat.size and not found.falling.size and found.condition < 10


def test_flat_directions_are_named_and_left_out():
    x = np.column_stack([X, 2 * X[:, 0], X[:, 1] - X[:, 2], np.zeros(30)])
    found = Curvature(x.T @ x)
    assert_close(inverse(found), np.linalg.pinv(x.T @ x), 1e-10)
    assert sorted(found.named(found.flat, "abcdefgh").split("; ")) == ["a, f", "b, c, g", "h"]


def test_the_pseudo_inverse_survives_rounding_and_units():
    centring = np.eye(3) - 1 / 3
    matrix = np.kron((X * UNITS).T @ (X * UNITS), centring).astype(np.float32)
    units = np.repeat(UNITS, 3)
    found = inverse(Curvature(matrix, np.finfo(np.float32).eps)) * np.outer(units, units)
    assert_close(found, np.kron(np.linalg.inv(X.T @ X), centring), 1e-5)


def test_a_saddle_falls():
    found = Curvature(np.diag([2.0, -3.0]))
    assert found.named(found.falling, "ab") == "b"


def test_a_second_measurement_resolves_what_the_first_could_not():
    x = (X + [0, 0, 0, 1e4, 1e4]).astype(np.float32)
    first = Curvature(x.T @ x, np.finfo(np.float32).eps)
    basis = first.whitening().astype(np.float32)
    second = first.refined(basis, basis.T.astype(float) @ (x.T @ (x @ basis)))
    assert first.flat.size and not second.flat.size
    assert_close(inverse(second), np.linalg.inv(x.T.astype(float) @ x), 2e-3)
