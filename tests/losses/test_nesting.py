"""Second derivatives inside loops, where JAX may drop a derivative rule and differentiate what it wraps."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

import jaxobj as jo
from jaxobj.reduction import linear_head
from tests.compare import QUICK, assert_close
from tests.measures import LONG_ROWS, MEASURES
from tests.table import TABLE, draw, oracle_along, sigmoid, still

CASES = TABLE | MEASURES | LONG_ROWS
FIRST_OF_EACH = {case.function: case for case in reversed(CASES.values())}
SLOW_TO_COMPILE = jo.censored_nll, jo.ordinal_nll, jo.zero_inflated


def two_ways(f):
    """f′ from differentiating the value that comes with a gradient, and f″: forward over reverse, and reverse twice."""
    both = jax.value_and_grad(f)
    return jnp.stack(jax.jvp(both, (0.0,), (1.0,))[1]), jax.grad(lambda s: both(s)[0] + 3 * both(s)[1])(0.0)


def expected(first, second):
    return np.array([first, second]), first + 3 * second


@pytest.mark.parametrize("case", CASES.values(), ids=CASES.keys())
def test_second_order_in_each_kind_of_loop(case, monkeypatch):
    (p, y), v = draw(case, 6), draw(case, 6, seed=1)[0]
    leaves, structure = jax.tree.flatten(p)
    first, second = (oracle_along(case, p, y, (v, still(y)), order).mean() for order in (1, 2))
    copies = 50 if leaves[0].shape[-1] > 100 else 5500  # One piece is then large enough for fused sums.
    size, widths = 6 * copies, [x[0].size for x in leaves]
    monkeypatch.setattr(linear_head, "_tile_sizes", lambda *_: (size, size))

    def model(s, inputs):
        return jax.tree.map(lambda p, v: p + s * v, *inputs)

    def from_logits(z, y):
        columns = jnp.split(z, np.cumsum(widths), -1)[:-1]
        return case.loss(
            structure.unflatten(c if x.ndim > 1 else c[:, 0] for c, x in zip(columns, leaves, strict=True)), y
        )

    def head(s, inputs):
        hidden = jnp.column_stack(jax.tree.leaves(model(s, inputs)))
        return jo.LinearHead(hidden, jnp.eye(sum(widths), sum(widths) + 1))

    objective = jo.objective(model, case.loss)

    def derivatives(batch):
        halves = jax.tree.map(lambda x: x.reshape(2, size, *x.shape[1:]), batch)
        loops = [
            lambda s: jax.lax.scan(lambda total, half: (total + objective(s, half) / 2, None), 0.0, halves)[0],
            lambda s: jax.checkpoint(objective)(s, jax.tree.map(lambda x: x[0], halves)),
            lambda s: jo.chunked(objective, size)(s, batch),
            lambda s: jo.objective(head, from_logits)(s, batch),
        ]
        # The rest go through chunked alone, which is itself a checkpoint inside a scan.
        in_all = FIRST_OF_EACH[case.function] is case and case.function not in SLOW_TO_COMPILE
        return list(map(two_ways, loops if in_all else loops[2:3]))

    batch = jax.tree.map(lambda x: np.concatenate([x] * (2 * copies)), ((p, v), y))
    found = jax.jit(derivatives, compiler_options=QUICK)(batch)
    assert_close(found, [expected(first, second)] * len(found), 1e-4, 1e-5)


def in_scan(f):
    return lambda s: jax.lax.scan(lambda total, x: (total + f(s * x), None), 0.0, jnp.ones(1))[0]


def test_calibration_in_a_loop():
    """In one bin, with every row right, the error is the mean of 1 − σ(z)."""
    z, zeros = np.float32([0.5, 1, 2]), np.zeros(3, np.float32)

    def measures(s):
        logits = jnp.stack([zeros, z + s], -1)
        return jo.calibration_error(logits, np.ones(3, int), 1) + jo.gaussian_coverage((z + s, 0.0), zeros)

    first, second = (float(mp.diff(lambda s: sum(sigmoid(-x - s) for x in z.tolist()) / 3, 0, n)) for n in (1, 2))
    assert_close(two_ways(in_scan(measures)), expected(first, second))


def test_kinks_and_bad_labels_in_a_loop():
    def slope(f):
        return jax.grad(lambda s: jax.value_and_grad(in_scan(f))(s)[0])(0.0)

    for kinked in jo.absolute_error, jo.pinball, lambda s, _: jo.hinge(s + 1, 1), lambda s, _: jo.l1(1.0)(s[None]):
        assert slope(lambda s, kinked=kinked: kinked(s, 0.0)) == 0
    assert np.isnan(jax.jit(lambda y: slope(lambda s: jo.cross_entropy(jnp.stack([s, 0]), y)))(2))


def test_a_hessian_product_through_a_head_in_its_own_tiles():
    rng = np.random.default_rng(0)
    hidden, (kernel, v), labels = rng.normal(size=(2, 8)), rng.normal(size=(2, 8, 3000)) / 3, np.array([7, 2999])

    def value(s):
        head = jo.LinearHead(np.tile(hidden, (2500, 1)), kernel + s * v)
        return jo.reduce_loss(jo.cross_entropy, head, np.tile(labels, 2500))

    def oracle(s):
        rows = zip((hidden @ kernel).tolist(), (hidden @ v).tolist(), labels, strict=True)
        return (
            sum(mp.log(sum(mp.exp(a + s * b) for a, b in zip(z, d, strict=True))) - z[y] - s * d[y] for z, d, y in rows)
            / 2
        )

    with mp.workdps(20):
        first, second = (float(mp.diff(oracle, 0, n)) for n in (1, 2))
    assert_close(jax.jit(lambda: two_ways(value))(), expected(first, second), 1e-4)


@pytest.mark.parametrize("twice", [lambda f: jax.grad(jax.grad(f)), jax.hessian])
def test_focal_losses_far_on_the_right_side(twice):
    for loss in (
        lambda z: jo.binary_focal(z, 1.0, gamma=0.5),
        lambda z: jo.focal(jnp.stack([0, -z]), 0, gamma=0.5),
        lambda z: jo.focal(jnp.stack([0, -z]), jnp.array([1.0, 0]), gamma=0.5),
    ):
        assert_close(jax.jit(twice(loss))(50.0), 6.0269e-33, 1e-4)


@pytest.mark.parametrize("name", ["poisson_nll", "negative_binomial_nll"])
def test_the_hessian_at_a_count_of_zero_in_every_input(name, x64):
    case = TABLE[name]
    point = [0.3, 0.0] if name == "poisson_nll" else [0.3, 0.7, 0.0]
    units = np.eye(len(point), dtype=int)
    exact = [[float(mp.diff(case.oracle, point, (a + b).tolist())) for a in units] for b in units]

    def loss(x):
        return case.loss(x[0] if len(x) == 2 else (x[0], x[1]), x[-1])

    looped = lambda x: jax.lax.map(loss, x[None])[0]  # noqa: E731
    for f in loss, lambda x: jax.value_and_grad(looped)(x)[0]:
        assert_close(jax.jit(jax.hessian(f), compiler_options=QUICK)(np.array(point)), np.array(exact), 1e-9)
