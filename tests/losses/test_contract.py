"""What every loss promises, run over the whole table."""

import inspect
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxobj as jo
from tests.compare import QUICK, SEVERAL_OPERANDS, assert_close, assert_lowers_for_accelerators
from tests.table import TABLE, draw, each_loss, hard_inputs, oracle_along, oracle_gradient, still


def summed(case):
    return jax.value_and_grad(lambda p, y: case.loss(p, y).sum())


def test_every_exported_loss_is_in_the_table():
    exported = {
        f for f in map(jo.__dict__.get, jo.__all__) if inspect.getmodule(f).__name__.startswith("jaxobj.losses")
    }
    assert exported - {jo.log_posterior} == {case.function for case in TABLE.values()}


@each_loss
def test_value_and_gradient_eagerly_and_through_jit_and_vmap(case):
    p, y = draw(case, 6)
    values, gradient = oracle_along(case, p, y), oracle_gradient(case, p, y)
    assert_close(case.loss(p, y), values)
    assert_close(jax.jit(jax.vmap(jax.value_and_grad(case.loss)))(p, y), (values, gradient))
    assert_close(jax.grad(lambda p: case.loss(p, y).sum())(p), gradient)


@each_loss
def test_float64_forward_mode_second_order_and_gradient_in_the_target(case, x64):
    p, y = jax.tree.map(lambda x: x.astype(float) if x.dtype.kind == "f" else x, draw(case, 6))
    v = jax.tree.map(lambda x: x.astype(float), draw(case, 6, seed=1)[0])
    along = (v, still(y))

    def inner(a, b):
        return sum(map(jnp.vdot, jax.tree.leaves(a), jax.tree.leaves(b)))

    @partial(jax.jit, compiler_options=QUICK)
    def derivatives(p, y):
        gradient = jax.grad(lambda p: case.loss(p, y).sum())

        def forward(p):
            return jax.jvp(lambda p: case.loss(p, y), (p,), (v,))

        (value, first), (_, second) = jax.jvp(forward, (p,), (v,))
        twice = inner(jax.grad(lambda p: inner(gradient(p), v))(p), v)
        is_real = jax.tree.leaves(y)[0].dtype.kind == "f"
        in_target = sum(jax.tree.leaves(jax.grad(lambda y: case.loss(p, y).sum())(y))) if is_real else None
        return value, first, second, twice, in_target

    value, first, second, twice, in_target = derivatives(p, y)
    assert value.dtype == np.float64
    for order, found in enumerate([value, first, second]):
        assert_close(found, oracle_along(case, p, y, along, order), 1e-10, 1e-20)
    assert_close(twice, second.sum(), 1e-10, 1e-20)
    if in_target is not None:
        assert_close(in_target, oracle_gradient(case, p, y, in_target=True), 1e-10)


@each_loss
def test_hard_inputs_keep_their_relative_precision(case):
    assert_hard_inputs_keep_their_digits(case)


def assert_hard_inputs_keep_their_digits(case):
    p, y = hard_inputs(case)
    both = jax.vmap(jax.value_and_grad(case.loss))
    # XLA rearranges arithmetic on constants, so the targets go in once as an argument and once closed over.
    (value, gradient), with_constants = jax.jit(lambda p, given: (both(p, given), both(p, y)))(p, y)
    np.testing.assert_allclose(with_constants[0], oracle_along(case, p, y), rtol=case.rtol, atol=1e-37)
    np.testing.assert_allclose(value, oracle_along(case, p, y), rtol=case.rtol, atol=1e-37)
    expected = oracle_gradient(case, p, y)
    # A large count's gradient, μ − y, is as uncertain as the last digit of the count.
    floor = 1e-37 + (6e-8 * y if case.function is jo.poisson_nll else 0)
    floor += 1e-7 * (case.function in (jo.negative_binomial_nll, jo.gaussian_mixture_nll))
    gradients = jax.tree.leaves((gradient, with_constants[1]))
    for found, wanted in zip(gradients, jax.tree.leaves(expected) * 2, strict=True):
        np.testing.assert_array_less(np.abs(found - wanted), case.rtol * np.abs(wanted) + floor)


@each_loss
def test_large_inputs_take_the_fused_path_to_the_same_numbers(case):
    assert assert_many_rows_agree(case)


def assert_many_rows_agree(case):
    """Returns whether the compiled program has a fused sum."""
    p, y = draw(case, 6)
    copies = 6000
    many = jax.tree.map(lambda x: np.repeat(x, copies, 0), (p, y))
    lowered = jax.jit(jax.value_and_grad(lambda p, y: jo.reduce_loss(case.loss, p, y))).lower(*many)
    compiled = lowered.compile()
    value, gradient = compiled(*many)
    assert_close(value, oracle_along(case, p, y).mean(), atol=1e-6)
    assert_close(jax.tree.map(lambda g: np.asarray(g)[::copies] * 6 * copies, gradient), oracle_gradient(case, p, y))
    return re.search(SEVERAL_OPERANDS, lowered.as_text()) and re.search(r"= \(.*\) reduce\(", compiled.as_text())


@each_loss
def test_masked_nan_reaches_no_derivative_under_strict_promotion(case):
    p, y = draw(case, 6)
    mask, weight = np.array([0, 1, 1, 0, 1, 1], bool), np.float32([np.nan, 2, 0, 1, 0.5, 1])
    live = np.array([1, 4, 5])
    clean = jax.tree.map(lambda x: x[live], (p, y))
    values, gradient = oracle_along(case, *clean), oracle_gradient(case, *clean)
    for x in jax.tree.leaves((p, y)):
        x[[0, 2, 3]] = np.nan if x.dtype.kind == "f" else -100

    @partial(jax.jit, compiler_options=QUICK)
    def derivatives(p, y, mask, weight):
        both = jax.value_and_grad(lambda p: jo.reduce_loss(case.loss, p, y, mask=mask, weight=weight))
        return jax.jvp(both, (p,), (p,))

    with jax.numpy_dtype_promotion("strict"):
        (value, found), second = derivatives(p, y, mask, weight)
        empty = derivatives(p, y, ~mask & mask, weight)
    share = weight[live] / 3.5
    assert_close(value, values @ share, atol=1e-6)
    assert_close(jax.tree.map(lambda g: np.asarray(g)[live], found), jax.tree.map(lambda g: (g.T * share).T, gradient))
    assert all((np.asarray(g)[[0, 2, 3]] == 0).all() for g in jax.tree.leaves((found, second[1])))
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(second))
    assert all((np.asarray(x) == 0).all() for x in jax.tree.leaves(empty))


@each_loss
def test_half_precision_is_computed_in_float32(case):
    p, y = draw(case, 6)
    halves = [jax.tree.map(lambda x, d=dtype: x.astype(d), p) for dtype in (jnp.bfloat16, np.float16)]
    for half, (value, gradient) in zip(
        halves, jax.jit(lambda hs: [summed(case)(h, y) for h in hs], compiler_options=QUICK)(halves), strict=True
    ):
        assert value.dtype == np.float32
        assert {g.dtype for g in jax.tree.leaves(gradient)} == {jax.tree.leaves(half)[0].dtype}
        assert_close(value, oracle_along(case, half, y).sum(), atol=1e-5)
        assert_close(gradient, oracle_gradient(case, half, y), 5e-3)


@each_loss
def test_new_values_and_options_are_not_traced_again(case):
    given = getattr(case.loss, "keywords", {})
    options = {
        name: x * 1.01 for name, x in given.items() if type(x) is float and x % 1 and (name, x) != ("power", 1.5)
    }
    case.loss(*draw(case, 6))
    with jax.no_tracing():
        values = case.loss(*draw(case, 6, seed=1), **options)
    assert np.isfinite(values).all()


@each_loss
def test_bad_values_give_nan_or_raise(case):
    both = jax.jit(summed(case))
    with jax.debug_nans():
        assert np.isfinite(both(*draw(case, 6))[0])
    p, y = draw(case, 6, seed=1)
    jax.tree.leaves(p)[0][2] = np.nan
    value, gradient = both(p, y)
    assert np.isnan(jax.tree.leaves(gradient)[0][2]).any() or case.function is jo.joint_nll  # which is linear
    assert np.isnan(value)
    if case.bad_target is not None:
        p, y = draw(case, 6)
        jax.tree.leaves(y)[0][2] = case.bad_target
        value, gradient = both(p, y)
        poisoned = np.any if case is TABLE["joint_nll"] else np.all  # Its gradient has one entry that is not 0.
        assert np.isnan(value) and all(poisoned(np.isnan(g[2])) for g in map(np.asarray, jax.tree.leaves(gradient)))
        with pytest.raises(ValueError, match="mask="):
            case.loss(p, y)
        with pytest.raises(ValueError, match="mask="):
            jax.jit(lambda p: jo.reduce_loss(case.loss, p, y, mask=np.arange(6) > 0))(p)


@each_loss
def test_wrong_shapes_and_containers_raise(case):
    p, y = draw(case, 6)
    with pytest.raises(ValueError, match=r"\(6, .*1\)"):
        case.loss(p, jax.tree.map(lambda x: x[..., None], y))
    with pytest.raises(TypeError, match="tuple"):
        case.loss(np.stack(p) if isinstance(p, tuple) else (p, p), y)


@each_loss
def test_lowers_for_accelerators_without_a_host_callback(case):
    def value(p, y, mask):
        return jo.reduce_loss(case.loss, p, y, mask=mask)

    assert_lowers_for_accelerators(jax.value_and_grad(value), *draw(case, 40000), np.ones(40000, bool))
