"""The censored, ordinal and zero-inflated likelihoods, beyond what the table asks of every loss."""

import pickle
from functools import partial

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest

import jaxobj as jo
from tests import table
from tests.compare import QUICK, assert_close
from tests.table import DISTRIBUTIONS, INF, Case, oracle_along

each_distribution = pytest.mark.parametrize("distribution", DISTRIBUTIONS)
quickly = partial(jax.jit, compiler_options=QUICK)


def up_to_second_order(loss, rows):
    """For each row of two inputs and a target: the value, both slopes, and the Hessian's three entries."""

    def one(row):
        def both(x):
            value, gradient = jax.value_and_grad(lambda x: loss(x[0], x[1], *row[2:]))(x)
            return gradient, (value, gradient)

        hessian, (value, gradient) = jax.jacfwd(both, has_aux=True)(row[:2])
        return jnp.stack([value, *gradient, hessian[0, 0], hessian[0, 1], hessian[1, 1]])

    return np.asarray(quickly(jax.vmap(one))(rows))


def exactly_up_to_second_order(oracle, rows):
    def one(u, v, *target):
        h = mp.mpf(10) ** -25
        steps = (0, 0), (1, 0), (-1, 0), (0, 1), (0, -1), (1, 1), (-1, -1)
        here, east, west, north, south, out, back = (oracle(u + i * h, v + j * h, *target) for i, j in steps)
        across, along = east - 2 * here + west, north - 2 * here + south
        mixed = (out - 2 * here + back - across - along) / 2
        return here, (east - west) / (2 * h), (north - south) / (2 * h), across / h**2, mixed / h**2, along / h**2

    return np.array([one(*map(mp.mpf, row)) for row in rows.tolist()], float)


def assert_two_derivatives(loss, oracle, rows, rtol=1e-5):
    rows = np.float32(rows)
    exact = exactly_up_to_second_order(oracle, rows)
    np.testing.assert_allclose(up_to_second_order(loss, rows), exact, rtol, 1e-36)
    with jax.enable_x64():
        np.testing.assert_allclose(up_to_second_order(loss, np.float64(rows)), exact, 1e-11, 1e-60)


@each_distribution
def test_censored_in_the_far_tails_and_for_narrow_intervals(distribution):
    far = [-1e6, -70, 70] if distribution == "gumbel_min" else [-1e6, -70, 70, 1e6]
    widths = 0, 1e-30, 1e-5, 0.4, 0.99, 1.01, 7, INF
    rows = [(-z, 0, *ends) for z in [*far, -8, -0.3, 0.1, 2.25] for w in widths for ends in [(0, w), (-w, 0)]]
    assert_two_derivatives(
        lambda m, s, lower, upper: jo.censored_nll((m, s), (lower, upper), distribution=distribution),
        partial(table.censored, distribution=distribution),
        rows,
    )


def test_ordinal_in_the_far_tails_and_for_narrow_classes():
    rows = [(z, z + w, y) for z in (-80, -17, 0, 0.5, 30, 500) for w in (1e-4, 0.99, 1.01, 40) for y in range(3)]
    assert_two_derivatives(
        lambda a, b, y: jo.ordinal_nll(jnp.stack([a, b]), y), lambda a, b, y: table.ordinal([a, b], int(y)), rows
    )


def test_zero_inflated_in_the_far_tails():
    rows = [(z, rate, y) for z in (-60, -8, 0.5, 30) for rate in (-30, -1, 1.5, 4, 50) for y in (0, 3)]
    loss = jo.zero_inflated(jo.poisson_nll)
    assert_two_derivatives(lambda z, rate, y: loss((z, rate), y), table.inflated(table.poisson), rows, 1e-4)


@each_distribution
def test_censored_at_every_extreme_with_one_scale_and_garbage_under_the_mask(distribution):
    loss, oracle = (partial(f, distribution=distribution) for f in (jo.censored_nll, table.censored))
    (location, _), (lower, upper) = table.intervals(np.random.default_rng(0), 14)
    mask, weight = np.arange(14) < 12, np.arange(14.0) + 1
    lower[12:], upper[12:], location[12] = [np.nan, 3], [0, -INF], INF

    @quickly
    def slopes(location, log_scale, ends):
        def total(location, log_scale, ends):
            return jo.reduce_loss(loss, (location, log_scale), ends, mask=mask, weight=weight, reduction="sum")

        return jax.value_and_grad(total, (0, 1, 2))(location, log_scale, ends)

    value, (per_location, per_log_scale, per_end) = slopes(location, np.float32(0.25), (lower, upper))
    rows = np.float64([location, np.full(14, 0.25), lower, upper]).T[:12]
    exact = exactly_up_to_second_order(oracle, rows).T * weight[:12]
    assert_close((value, per_location, per_log_scale), (exact[0].sum(), np.append(exact[1], [0, 0]), exact[2].sum()))
    assert_close(per_end[0] + per_end[1], -per_location)
    apart = np.flatnonzero(rows[:, 2] < rows[:, 3])
    in_lower = oracle_along(
        Case(loss, oracle, None), list(rows[apart].T[:3]), rows[apart, 3], list(np.eye(4)[2, :, None] + 0 * apart), 1
    )
    assert_close(per_end[0][apart], in_lower * weight[apart])
    for log_scale in -1e4, -80, -40, 80, 1e4:
        for far in 1, 1e30:
            value, found = slopes(location * np.float32(far), np.float32(log_scale), (lower, upper))
            assert not np.isnan(value) and not np.isnan(found[0]).any()


@each_distribution
def test_an_end_at_the_largest_float_is_open(distribution):
    big = np.finfo(np.float32).max
    both = quickly(jax.vmap(jax.value_and_grad(partial(jo.censored_nll, distribution=distribution))))
    ends = np.float32([[1, INF], [-INF, 1], [-INF, INF], [1, big], [-big, 1], [-big, big]])
    found = np.array(jax.tree.leaves(both((np.zeros(6), np.full(6, -1.0)), tuple(ends.T))))
    assert found[:, :3].tolist() == found[:, 3:].tolist() and found[:, 2].tolist() == [0, 0, 0]


def test_two_ordered_classes_are_binary_cross_entropy():
    z, y = np.float32([-3, 0, 20]), np.array([True, False, False])
    assert_close(jo.reduce_loss(jo.ordinal_nll, -z[:, None], y), jo.reduce_loss(jo.binary_cross_entropy, z, y))


def test_logits_out_of_order_give_nan_when_traced_even_far_from_the_label():
    logits = np.float32([[0, 1, 2, 2], [0, 1, 3, 2], [0, 1, 2, np.nan], [0, 1, 2, 3], [-INF, -INF, 0, 1]])
    value, gradient = quickly(jax.vmap(jax.value_and_grad(jo.ordinal_nll)))(logits, np.zeros(5, int))
    assert np.isnan(value[:3]).all() and np.isnan(gradient[:3]).all() and value[4] == INF
    mask = np.arange(5) == 3
    assert_close(jo.reduce_loss(jo.ordinal_nll, logits, np.zeros(5, int), mask=mask), np.log(2))


def test_zero_inflated_negative_binomial_and_the_ends_of_the_logit():
    loss = jo.zero_inflated(jo.negative_binomial_nll)
    case = Case(loss, table.inflated(table.negative_binomial), None)
    z, log_mean, y = np.float32([[0.5, -3, -INF, -INF, INF, 2], [1, 9, 1, 1, 1, 100], [0, 4, 0, 4, 0, 0]])
    value, gradient = quickly(jax.value_and_grad(lambda p: loss(p, y).sum()))((z, (log_mean, 0.25)))
    spread = (z, (log_mean, np.full(6, 0.25)))
    per_logit, (per_log_mean, per_log_c) = table.oracle_gradient(case, spread, y)
    assert_close((value, gradient), (oracle_along(case, spread, y).sum(), per_logit, per_log_mean, per_log_c.sum()))


def test_zero_inflated_takes_anyones_loss_with_its_options_and_is_a_value():
    def geometric(log_odds, y, *, shift):
        return jax.nn.softplus(log_odds + shift) * (y + 1) - y * (log_odds + shift)

    assert_close(jo.zero_inflated(geometric)((0.0, np.ones(2)), [0, 2], shift=-1), -np.log([3 / 4, 1 / 16]))
    loss = jo.zero_inflated(jo.poisson_nll)
    assert {loss} == {pickle.loads(pickle.dumps(loss)), jo.zero_inflated(jo.poisson_nll)}
    assert "zero_inflated(poisson_nll)" in repr(jo.objective(lambda params, _: params, loss))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: jo.censored_nll((0, 0), (0, 1), distribution="weibull"), "gumbel_min.*Weibull"),
        (lambda: jo.censored_nll((0, 0), np.zeros((2, 2))), r"np.where\(observed"),
        (lambda: jo.censored_nll((0, 0), ([0, 5], [1, 1])), r"\(5, 1\) at index \(1,\).*time, event"),
        (lambda: jax.jit(partial(jo.reduce_loss, jo.censored_nll))((0.0, 0.0), (-1.0, np.True_)), "boolean.*observed"),
        (lambda: jo.censored_nll((0, 0), (-INF, -INF)), "finite where they are equal"),
        (lambda: jo.ordinal_nll(np.zeros((2, 3)), [0, 1]), r"0.0 at index \(0, 0\).*np.arange"),
        (lambda: jo.ordinal_nll([0.0, 1.0], [0, 1]), r"score\[..., None\]"),
        (lambda: jo.ordinal_nll([0.0, 1.0], 0.5), "whole numbers from 0 to 2"),
        (lambda: jo.zero_inflated(jo.gaussian_nll), "not a plain likelihood of counts"),
        (lambda: jo.zero_inflated((0.0, 0.0)), "takes a loss"),
        (lambda: jo.zero_inflated(jo.negative_binomial_nll)((0, 0, 0), 0), "extra zero, prediction of negative"),
    ],
)
def test_misuse_raises(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
