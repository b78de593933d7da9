"""The derivative of `minimize` is the minimiser's, or else NaN."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from sklearn import datasets

import jaxobj as jo
from tests.compare import QUICK, assert_close, linear, zeros_for
from tests.scale.meshes import mesh_of, sharded

pytestmark = pytest.mark.usefixtures("quick_compiles")

rng = np.random.default_rng(0)
RAW, Y = datasets.load_diabetes(return_X_y=True, scaled=False)


def vector(solution):
    return jnp.concatenate([x.ravel() for x in jax.tree.leaves((solution.params, solution.value))])


def both_modes(f):
    """One program for the result, its change along a tangent, and a cotangent pulled back."""

    def run(args, tangents, cotangent):
        result, forward = jax.linearize(f, args)
        return result, forward(tangents), jax.linear_transpose(forward, args)(cotangent)[0]

    return jax.jit(run, compiler_options=QUICK)


def assert_matches_differences(f, args):
    """In each argument by itself. It returns the result."""
    run, rng = both_modes(f), np.random.default_rng(1)
    args = {name: np.array(x, float) for name, x in args.items()}
    zeros, cotangent = jax.tree.map(np.zeros_like, args), rng.normal(size=jax.eval_shape(f, args).shape)
    for name, x in args.items():
        tangent = np.where(np.isfinite(x), rng.normal(size=x.shape), 0)
        result, forward, backward = run(args, zeros | {name: tangent}, cotangent)
        above, below = (run(args | {name: np.array(x + h * tangent)}, zeros, cotangent)[0] for h in (1e-6, -1e-6))
        assert forward.any() == (name != "start")
        assert_close(forward, (above - below) / 2e-6, 1e-5, 1e-6)
        assert_close(np.vdot(backward[name], tangent), np.vdot(forward, cotangent), 1e-9)
    return result


def test_a_wide_lasso_with_every_option(x64):
    x = rng.normal(size=(20, 50))
    y, mask = x[:, :6] @ [2, -2, 1, -1, 0.5, 0.5] + rng.normal(size=20), np.arange(20) != 3
    x[3], y[3] = np.nan, np.nan

    def solve(a):
        penalty = jo.l1(a["strength"], factors=a["factors"], center=a["center"]) + jo.bounds(a["lower"], a["upper"])
        objective = jo.objective(lambda p, x: a["gain"] * linear(p, x), jo.squared_error, penalty=penalty)
        return vector(jo.minimize(objective, {"w": a["start"], "b": 0.0}, jo.Batch(a["x"], a["y"], mask, a["weight"])))

    center = 0.01 * rng.normal(size=50)
    args = dict(strength=0.3, factors=np.r_[rng.uniform(0.5, 2, 49), np.inf], center=center, lower=-0.9, upper=1.0)
    args |= dict(gain=1.2, x=x, y=y, weight=rng.uniform(0.5, 2, 20), start=np.zeros(50))
    w = assert_matches_differences(solve, args)[1:-1]
    assert (w == -0.9).any() and (w == 1).any() and 25 < (w == center).sum() < 45


def test_a_chunked_softmax_beside_another_loss_under_a_group_lasso(x64):
    x, labels = rng.normal(size=(60, 5)), np.arange(60) % 3
    x[:, :2] += labels[:, None] * [1, -1]

    def solve(a):
        def model(p, x):
            return {"class": linear(p, x), "size": x @ (p["w"][:, 0] - p["w"][:, 1])}

        losses = {"class": jo.cross_entropy, "size": lambda z, y: jo.huber(z, y, delta=a["delta"])}
        penalty = (
            jo.group_lasso(a["group"], axis=1) + jo.l1(a["l1"]) + a["plain"] * (jo.l2(1) + (lambda p: p["w"][0, 0]))
        )
        objective = jo.chunked(jo.objective(model, losses, scale={"size": a["scale"]}, penalty=penalty), 32)
        batch = a["x"], {"class": labels, "size": x[:, 0]}
        return vector(jo.minimize(objective, zeros_for(x, 3), batch, tolerance=1e-13))

    def centred(a):  # The solver's own drift along the shift is no part of a derivative.
        found = solve(a)
        return found.at[:3].add(-jax.lax.stop_gradient(found[:3].mean()))

    found = assert_matches_differences(centred, dict(group=0.1, l1=0.01, plain=0.01, scale=0.3, delta=0.5, x=x))
    assert 0 < found[3:-1].reshape(5, 3).any(1).sum() < 5


def with_columns(x, **new):
    x = x.copy()
    for name, column in new.items():
        x[:, "abcdefghij".index(name)] = column
    return x


def test_unscaled_columns_and_flat_directions_in_float32():
    def solve(a):
        objective = jo.objective(linear, jo.squared_error, penalty=jo.l2(a["l2"]))
        return vector(jo.minimize(objective, zeros_for(RAW), (a["x"], a["y"]), max_steps=a["steps"].astype(int)))

    run, units, plain = both_modes(solve), RAW * np.logspace(-4, 4, 10), rng.normal(size=RAW.shape)
    tangent, mix = rng.normal(size=len(Y)), rng.normal(size=11)

    def derivatives(x, l2=0.0, steps=20000.0):
        design = np.c_[np.ones(len(x)), x]
        sizes, args = np.linalg.norm(design, axis=0), dict(x=x, y=Y, l2=np.array(l2), steps=np.array(steps))
        _, forward, backward = run(args, jax.tree.map(np.zeros_like, args) | {"y": tangent}, np.r_[mix * sizes, 0])
        return design, sizes, forward, backward

    # Each with its flat directions, which are orthogonal. The bias comes first.
    e = np.eye(11)
    for x, flats in [
        (RAW, []),
        (units, []),
        (with_columns(units, a=units[:, 1], i=2 * units[:, 9]), [e[1] - e[2], e[9] - 2 * e[10]]),
        (with_columns(RAW, b=RAW[:, 0] + RAW[:, 4], c=0), [e[1] + e[5] - e[2], e[3]]),
        (with_columns(RAW, b=3), [3 * e[0] - e[2]]),
    ]:
        design, sizes, forward, backward = derivatives(x)
        exact = np.linalg.pinv(design / np.maximum(sizes, 1e-9), 1e-10) / np.maximum(sizes, 1e-9)[:, None]
        for flat in flats:
            exact -= np.outer(flat, flat @ exact) / (flat @ flat)
        assert_close((sizes * forward[:-1], backward["y"]), (sizes * (exact @ tangent), mix * sizes @ exact), 1e-3)
        assert (forward[:-1][sizes == 0] == 0).all()

    # Valleys too narrow for float32 are not taken for flat, and the value needs no solve.
    twins = with_columns(plain, b=plain[:, 2])
    for x, l2 in (plain + 1900 * e[0, :10], 0.0), (twins + 1900 * e[0, :10], 0.0), (twins, 1e-9):
        *_, forward, backward = derivatives(x, l2)
        assert np.isnan(forward[:-1]).all() and np.isnan(backward["y"]).all() and np.isfinite(forward[-1])
    *_, forward, backward = derivatives(RAW, steps=3.0)
    assert np.isnan(forward).all() and all(np.isnan(backward[name]).all() for name in ("x", "y", "l2"))


def test_kinks_of_the_loss_give_nan_and_other_lanes_stay_right():
    def solve(target, strength):
        objective = jo.objective(lambda w, x: w * x, jo.absolute_error, penalty=jo.l2(strength))
        found = jo.minimize(objective, jnp.zeros(1), (np.ones(3), target + np.array([-1.0, 0, 1])))
        return vector(found), found.converged

    # On kinks with a gradient of 0, with another and with no curvature, and between kinks, where w = 1/(2λ).
    args = jnp.array([0.0, 0.1, 0.3, 5]), jnp.array([1.0, 1, 0, 1])
    run = jax.jit(jax.vmap(jax.jacrev(solve, (0, 1), has_aux=True)), compiler_options=QUICK)
    found, converged = run(*args)
    found = np.array(found)
    assert converged[np.array([0, 1, 3])].all() and np.isnan(found[:, :3]).all()
    assert_close(found[:, 3], np.array([[0, 1], [-0.5, 0.25]]))


def test_equal_columns_share_a_change_unless_the_lasso_prefers_one():
    def solve(y, factor):
        lasso = jo.objective(lambda w, x: w.sum() * x, jo.squared_error, penalty=jo.l1(1.0, factors=jnp.r_[1, factor]))
        return jo.minimize(lasso, jnp.ones(2), (np.ones(1), y[None]), tolerance=0.01).params

    # The start passes, but with the larger factor the minimiser is (2, 0).
    run = jax.jit(jax.vmap(jax.jacfwd(solve), (None, 0)), compiler_options=QUICK)
    equal, unequal = run(2.5, jnp.array([1, 1.005]))
    assert_close(equal, np.array([0.5, 0.5]))
    assert np.isnan(unequal).all()


def test_second_derivatives_are_right_or_nan(x64):
    def solve(t, tie):
        """w₀ + tie · w₁ = log t, and w₁ = 0 unless they are tied."""

        def value(w, _):
            z = w[0] + tie * w[1]
            return jnp.exp(z) - t * z + (1 - tie) * w[1] ** 2

        return vector(jo.minimize(value, jnp.zeros(2), None, tolerance=1e-12))

    def looped(t, tie):
        return jax.lax.scan(lambda total, x: (total + solve(t * x, tie)[0], None), 0.0, jnp.ones(2))[0] / 2

    twice = jax.jit(jax.hessian(solve), compiler_options=QUICK)
    assert_close(twice(2.0, 0.0), np.array([-1 / 4, 0, -1 / 2]), 1e-9)
    assert np.isnan(twice(2.0, 1.0)[:2]).all()
    second, first = jax.jit(jax.grad(lambda t: (jax.grad(looped)(t, 0.0),) * 2, has_aux=True), compiler_options=QUICK)(
        2.0
    )
    assert_close(first, 0.5, 1e-9)
    assert np.isnan(second) or abs(second + 0.25) < 1e-9


def test_a_direct_call_with_a_module_and_sparse_inputs():
    x, net = scipy.sparse.random_array((30, 4), density=0.5, rng=0), eqx.nn.Linear(4, 1, False, key=jax.random.key(0))

    def total(strength):
        objective = jo.objective(lambda net, x: x @ net.weight[0], jo.squared_error, penalty=jo.l2(strength))
        return jo.minimize(objective, net, (x, Y[:30])).params.weight.sum()

    inverse = np.linalg.inv((x.T @ x).toarray() / 30 + 0.1 * np.eye(4))
    assert_close(jax.grad(total)(0.1), -(inverse @ inverse @ (x.T @ Y[:30]) / 30).sum())


def test_sharded_rows_and_weights():
    x, y = np.float32(RAW[:40, :4] / 50), np.float32(Y[:40])

    def total(y, w, x):
        objective = jo.objective(lambda w, x: jnp.dot(x, w, out_sharding=jax.P("d")), jo.squared_error)
        return jo.minimize(objective, w, (x, y), tolerance=1e-2).params.sum()

    with jax.set_mesh(mesh_of(jax.sharding.AxisType.Explicit)):
        found = jax.jit(jax.grad(total), compiler_options=QUICK)(*sharded((y, np.zeros(4, "f"), x), jax.P("d")))
    assert_close(found, np.linalg.pinv(np.float64(x)).sum(0), 1e-3)


def test_no_array_has_the_size_of_the_weights_squared():
    def total(strength, x):
        objective = jo.objective(linear, jo.squared_error, penalty=jo.l1(strength))
        return jo.minimize(objective, zeros_for(x), (x, Y[:10]), tolerance=1e-3).params["w"].sum()

    text = str(jax.make_jaxpr(jax.grad(total))(0.1, np.ones((10, 4999))))
    assert max(np.prod(eval(shape)) for shape in set(re.findall(r"f32(\[[\d,]+\])", text))) < 100 * 5000


def test_zeroing_strength_refuses_and_kkt_residual_has_its_own():
    lasso = jo.objective(lambda w, x: w * x, jo.squared_error, penalty=jo.l1(1.0))
    with pytest.raises(TypeError, match="cannot be differentiated"):
        jax.eval_shape(jax.grad(lambda y: jo.zeroing_strength(lasso, jnp.zeros(1), (1.0, y))), 2.0)
    # 2xy − 1 at zero, and 2x(y − wx) − 1 beyond it
    residual = jax.grad(lambda w, x: jo.kkt_residual(lasso, w[None], (x, 4.0)), (0, 1))
    assert residual(jnp.zeros(()), 1.0)[1] == 8 and residual(jnp.ones(()), 1.0) == (-2, 4)
