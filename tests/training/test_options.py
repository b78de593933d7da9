"""Factors, centres, groups and bounds, under each solver, against SciPy and scikit-learn."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from sklearn.linear_model import Lasso

import jaxobj as jo
from tests.compare import assert_close, linear
from tests.scale.meshes import each_axis_type, mesh_of, sharded

pytestmark = pytest.mark.usefixtures("quick_compiles")

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 6)) + 0.5 * rng.normal(size=(60, 1))
Y = X @ [3, 2, 0, -1, 0.2, 0.5] + rng.normal(size=60)
FACTORS, CENTER = np.array([0, 2, 1, np.inf, 3, 0.5]), np.array([0.1, 0.3, 0.1, -0.7, 0.3, -2])
LOWER, UPPER, IDS = np.array([0, 0, 0.1, -0.3, -9, -np.inf]), np.array([2.7, 9, 9, 9, 9, np.inf]), [2, 0, 1, 0, 1, 1]


def lasso(alpha, factors, center=0 * CENTER, **options):
    """By a change of variables, with the free column projected out."""
    y, free, used = Y - X @ center, X[:, factors == 0], (factors > 0) & (factors < np.inf)
    rest = np.eye(60) - free @ np.linalg.pinv(free)
    fit = Lasso(alpha / 2, fit_intercept=False, tol=1e-14, max_iter=10**6, **options)
    w = np.zeros(6)
    w[used] = fit.fit(rest @ X[:, used] / factors[used], rest @ y).coef_ / factors[used]
    w[factors == 0] = np.linalg.pinv(free) @ (y - X @ w)
    return w + center


def groups():
    """Group 1 is zero, as the assertion confirms, and the others are smooth."""

    def smooth(v):
        r = X[:, [0, 1, 3]] @ v - Y
        return 2 * X[:, [0, 1, 3]].T @ r / 60 + np.r_[0, v[1:] / np.linalg.norm(v[1:])]

    w = np.zeros(6)
    w[[0, 1, 3]] = scipy.optimize.root(smooth, np.ones(3), tol=1e-14).x
    assert np.linalg.norm(2 * X[:, [2, 4, 5]].T @ (X @ w - Y) / 60) < 3
    return w


def bounded_ridge():
    root = np.sqrt(60 * 0.3 * np.arange(6))
    return scipy.optimize.lsq_linear(np.r_[X, np.diag(root)], np.r_[Y, root * CENTER], (LOWER, UPPER), "bvls").x


CASES = {
    "factors and centre": (0.5 * jo.l1(1.0, factors=FACTORS, center=CENTER), lasso(0.5, FACTORS, CENTER), CENTER),
    "non-negative": (jo.l1(0.5) + jo.bounds(0), lasso(0.5, np.ones(6), positive=True), 0),
    "groups": (jo.group_lasso(1.0, groups=IDS, factors=[1, 3, 0]), groups(), 0),
    "bounded ridge": (
        jo.l2(0.3, factors=np.arange(6), center=CENTER) + jo.bounds(LOWER, UPPER),
        bounded_ridge(),
        LOWER,
    ),
}


@pytest.mark.parametrize("penalty, expected, kink", CASES.values(), ids=CASES)
def test_each_solver_finds_the_oracles_weights(penalty, expected, kink, x64):
    objective, start = jo.objective(lambda w, x: x @ w, jo.squared_error, penalty=penalty), jnp.full(6, -5.0)
    solution = jo.minimize(objective, start, (X, Y))
    assert solution.converged and jo.kkt_residual(objective, expected, (X, Y)) < 1e-9
    assert_close(solution.params, expected, 1e-6)
    found = [solution.params]
    for optimizer in optax.sgd(0.05), optax.adam(optax.cosine_decay_schedule(0.05, 4000)):
        found.append(
            jo.fit(objective, start, (X, Y), jo.proximal(optimizer, objective), epochs=4000, batch_size=60).params
        )
    assert_close(found, [expected] * 3, 1e-4)
    assert (expected == kink).any() and all(((w == kink) == (expected == kink)).all() for w in found)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_updates_never_round_past_a_bound(dtype):
    lower, w = rng.normal(size=500) / 100, jnp.asarray(rng.normal(size=500) * 10, dtype)
    objective = jo.penalized(lambda w, _: w.sum(), jo.bounds(lower))
    optimizer = jo.proximal(optax.sgd(100.0), objective)
    state = optimizer.init(w)
    for _ in range(6):
        updates, state = optimizer.update(jax.grad(objective)(w, None), state, w)
        w = optax.apply_updates(w, updates)
        assert objective.penalty(w) == 0
    assert (w == jnp.asarray(lower, dtype)).all()


def test_fit_keeps_to_bounds_without_proximal():
    objective = jo.objective(lambda w, x: x @ w, jo.squared_error, penalty=jo.bounds(LOWER, UPPER))
    fit = jo.fit(objective, jnp.full(6, -5.0), (X, Y), optax.sgd(0.05), epochs=500, batch_size=60)
    assert_close(fit.params, scipy.optimize.lsq_linear(X, Y, (LOWER, UPPER), "bvls").x)


def test_a_network_is_pulled_toward_pretrained_weights():
    old = eqx.nn.MLP(6, "scalar", 5, 1, jnp.tanh, key=jax.random.key(0))
    objective = jo.objective(lambda net, x: jax.vmap(net)(x), jo.squared_error, penalty=jo.l1(0.4, center=old))
    assert objective.penalty(old) == 0
    optimizer = jo.proximal(optax.adam(optax.cosine_decay_schedule(0.05, 2000)), objective)
    for new in jo.minimize(objective, old, (X, Y)), jo.fit(objective, old, (X, Y), optimizer, epochs=1000):
        assert 10 < (new.params.layers[0].weight == old.layers[0].weight).sum() < 30


@pytest.mark.parametrize(
    "penalty",
    [
        jo.l1(0.4, factors=FACTORS, center=CENTER) + jo.l2(0.3, factors=np.arange(6), center=1.0) + jo.bounds(-1, 1),
        jo.group_lasso(0.6, groups=IDS, center=CENTER)
        + jo.l2(0.5, factors=np.arange(6))
        + jo.l1(0.1, factors=FACTORS, center=CENTER),
    ],
)
def test_prox_meets_its_optimality_conditions(penalty, x64):
    nearest = jo.penalized(lambda x, v: ((x - v) ** 2).sum() / 2, 0.7 * penalty)
    for v in CENTER + rng.normal(size=(6, 6)):
        assert jo.kkt_residual(nearest, penalty.prox(v, 0.7), v) < 1e-12


TREE = {"w": np.array([[3.0, -4.0], [1.0, 0.0]]), "b": np.array([-1.0, 2.0])}


def test_values_trees_and_traced_options():
    assert jo.l1(2, factors=[[1], [10]], center=TREE | {"w": 1.0})(TREE) == 2 * (7 + 10)
    assert jo.l2(1, select="*", factors={"w": None, "b": [0, 2]})(TREE) == 26 + 8
    assert jo.group_lasso(1, axis=1, factors=[[2], [3]])(TREE) == 13
    assert [jo.bounds({"b": x, "w": None})(TREE) for x in (-1, 0)] == [0, np.inf]
    assert [jo.bounds({"b": -1}, x)(TREE) for x in (3, 2)] == [0, np.inf]
    assert jo.bounds([0.0, None]).prox([jnp.full(2, -1.0)] * 2, 1)[1].tolist() == [-1, -1]
    assert (0 * jo.l1(1, factors=np.inf))(TREE) == (0 * jo.bounds(0))(TREE) == np.inf
    both = np.float32(2) * (jo.l1(1) + (lambda p: p["b"].sum())) + jo.l2(1)
    assert both(TREE) == 16 + 2 + 26 and repr(both) == "l1(2) + l2(1) + 2 * <lambda>"

    def value(c, factors, center):
        return (c * (jo.l2(1, factors=factors, center=center) + (lambda p: p["b"].sum())))(TREE)

    assert_close(jax.jit(jax.grad(value, (0, 1, 2)))(2.0, 3.0, 0.0), (79, 52, 0))
    assert np.isnan([jax.jit(value)(*args) for args in [(-1, 1, 0), (0, -1, 0)]]).all()
    assert np.isnan(jax.jit(lambda x: jo.bounds(x, 9)(TREE))(10))


def test_zeroing_strength_honours_the_options(x64):
    def zeroing(penalty):
        return jo.zeroing_strength(
            jo.objective(lambda w, x: x @ w, jo.squared_error, penalty=penalty), jnp.ones(6), (X, Y)
        )

    pull = 2 * X.T @ (Y - X @ lasso(1e9, FACTORS, CENTER)) / 60
    assert_close(zeroing(jo.l1(5, factors=FACTORS, center=CENTER)), (abs(pull[1:]) / FACTORS[1:]).max(), 1e-9)
    assert_close(zeroing(jo.l1(5) + jo.bounds(upper=0)), max(-(2 * X.T @ Y / 60).min(), 0), 1e-9)
    assert_close(zeroing(jo.l1(5) + jo.bounds(0.1)), (2 * X.T @ (Y - X.sum(1) / 10) / 60).max(), 1e-9)


@each_axis_type
def test_on_sharded_rows_and_weights(axis_type):
    x, start, ones = (
        np.tile(X[:, :4], 2),
        {"w": np.full((8, 3), 0.1, np.float32), "b": np.zeros(3, np.float32)},
        np.ones((8, 3)),
    )
    batch, ridge = (x.astype(np.float32), np.arange(60) % 3), jo.l2(0.1, factors=ones)

    def results(start, batch):
        found = []
        for penalty in jo.group_lasso(0.05, groups=np.arange(8) // 3) + ridge, ridge + jo.bounds(0, ones):
            objective = jo.objective(linear, jo.cross_entropy, penalty=penalty)
            optimizer = jo.proximal(optax.sgd(1.0), objective)
            step = jax.jit(lambda p, o=optimizer, f=penalty: o.update(jax.grad(f)(p), o.init(p), p)[0])
            found += [penalty(start), penalty.prox(start, 0.5), step(start)]
        solution, path = jo.minimize(objective, start, batch), jo.path(objective, start, batch, strengths=[1.0])
        assert solution.converged and path.converged.all()
        return found, solution.value, path.value

    expected = results(start, batch)
    with jax.set_mesh(mesh_of(axis_type)):
        assert_close(results(start | sharded({"w": start["w"]}, jax.P("d")), sharded(batch, jax.P("d"))), expected)


@pytest.mark.parametrize(
    "make, message",
    [
        (lambda: jo.l1(1, factors=-1), "at least 0"),
        (lambda: jo.l1(1, center=np.nan), "finite"),
        (lambda: jo.l1(1, factors=np.ones(2)), r"shape \(2, 2\), or that with axes of length 1"),
        (lambda: jo.l1(1, factors={"b": 2.0}), "does not take"),
        (lambda: jo.l1(1, center={"v": 2.0}), "have nothing"),
        (lambda: jo.l1(1, center=1) + jo.l1(1), "different centres"),
        (lambda: jo.bounds(1, 0), "leave no value"),
        (lambda: jo.bounds(0) + jo.group_lasso(1, axis=0), "no exact proximal map"),
        (lambda: jo.group_lasso(1, axis=0, groups=[0, 1]), "either"),
        (lambda: jo.group_lasso(1, groups=[0, 1, 1]), "an id for each"),
        (lambda: jo.group_lasso(1, groups=[0, -1]), "whole numbers"),
        (lambda: jo.group_lasso(1, groups=[0, 1], factors=[1, 2, 3]), "factors of shape"),
        (lambda: -1 * jo.l1(1), "at least 0"),
    ],
)
def test_misuse_raises(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()(TREE)
