"""Inputs that loss libraries are known to get wrong. The right values are from mpmath."""

from functools import partial

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from sklearn.metrics import mean_tweedie_deviance

import jaxobj as jo
from tests.compare import assert_close
from tests.table import TABLE, draw, kl, sigmoid, softmax

inf, nan = np.inf, np.nan
f32 = partial(np.array, dtype=np.float32)

KNOWN = [
    (partial(jo.cross_entropy, labels=[0.25, 0, 0.75]), [1, -inf, 2], 0.56326, [0.018941, 0, -0.018941]),
    (partial(jo.binary_cross_entropy, labels=[1, 0, 1]), [inf, -inf, 0.5], 0.47408, [0, 0, -0.37754]),
    (jo.entropy, [1, -inf, 2], 0.58220, [0.19661, 0, -0.19661]),
    (jo.multilabel_entropy, [inf, -inf, 0], np.log(2), [0, 0, 0]),
    (partial(jo.poisson_nll, counts=0), -inf, 0, 0),
    (partial(jo.tweedie_deviance, target=0, power=1.5), -inf, 0, 0),
    (partial(jo.tweedie_deviance, target=0, power=1), -inf, 0, 0),
    (lambda m: jo.negative_binomial_nll((m, 1.0), 0), -inf, 0, 0),
    (lambda m: jo.negative_binomial_nll((m, inf), 3), 1.0, np.e - 3 + np.log(6), np.e - 3),
    (lambda m: jo.student_t_nll((m, 0.0), 0, df=inf), 2.0, 2.918939, 2),
    (partial(jo.binary_focal, labels=1), inf, 0, 0),
    (partial(jo.binary_focal, labels=1, gamma=0.5), inf, 0, 0),
    (partial(jo.binary_focal, labels=0), inf, inf, 1),
    (partial(jo.focal, labels=0, gamma=0.5), [0, -inf], 0, [0, 0]),
    (partial(jo.focal, labels=1), [0, -inf], inf, [1, -1]),
    (partial(jo.cross_entropy, labels=0), [inf, 1], 0, [0, 0]),
    (partial(jo.cross_entropy, labels=1), [1, -inf], inf, [1, -1]),
    (partial(jo.brier, labels=0), [0, -inf, 0], 0.5, [-0.5, 0, 0.5]),
    (partial(jo.multiclass_hinge, labels=0), [0, -inf, 0], 1, [-1, 0, 1]),
    (partial(jo.multiclass_hinge, labels=[1, 0, 0]), [0, -inf, 0], 1, [-1, 0, 1]),
    (partial(jo.joint_nll, labels=[1, 0]), [-2, -inf], 2, [-1, 0]),
    (partial(jo.huber, target=0, delta=inf), 3, 4.5, 3),
    (partial(jo.pinball, target=0, quantile=1.0), inf, 0, 0),
    (partial(jo.kl_divergence_from_logits, [0, 0]), [0, -120], 0.69315, [0, 0]),
    (partial(jo.kl_divergence_from_logits, target_logits=[0, -inf, 0]), [0, -inf, 0], 0, [0, 0, 0]),
    (partial(jo.cross_entropy, labels=0, label_smoothing=0.1), [1, -inf, 2], 1.2633, [-0.68106, 0, 0.68106]),
    (partial(jo.hinge, labels=0), 3, 4, 1),
    (partial(jo.cross_entropy, labels=0), [20, 0], 2.0612e-9, [-2.0612e-9, 2.0612e-9]),
    (partial(jo.cross_entropy, labels=0), [3e7, 3e7], 0.69315, [-0.5, 0.5]),
    (partial(jo.log_cosh, target=0), 1e-4, 5e-9, 1e-4),
    (partial(jo.huber, target=0, delta=100), 1e-6, 5e-13, 1e-6),
    (lambda s: jo.gaussian_nll((1, s), 0), 47.5, 48.419, 1),
    (lambda s: jo.gaussian_nll((0, s), 0), -55, -54.081, 1),
    (lambda s: jo.gaussian_nll((0, s), 0), -500, -499.081, 1),
    (partial(jo.binary_cross_entropy, labels=1), 0, np.log(2), -0.5),
    (jo.gaussian_entropy, 2, 3.418939, 1),
]


@pytest.mark.parametrize("fn, x, value, gradient", KNOWN)
def test_known_values_in_both_modes(fn, x, value, gradient):
    def total(x):
        return fn(x).sum()

    with jax.debug_nans():
        found = jax.jit(lambda x: (total(x), jax.grad(total)(x), jax.jacfwd(total)(x)))(f32(x))
    for a, b in zip(found, (value, gradient, gradient), strict=True):
        np.testing.assert_allclose(a, b, rtol=5e-5, atol=1e-30)


@pytest.mark.parametrize("loss", [jo.cross_entropy, jo.focal])
def test_long_rows(loss):
    logits, labels = (np.random.default_rng(0).normal(size=(2, 3, 20000)).astype(np.float32), np.full((2, 3), 7))
    logits[0, 0, 7], logits[0, 1, 7], logits[0, 2, 9], logits[1, 0, 500] = 30, inf, -inf, nan
    values, gradients = jax.vmap(jax.vmap(jax.value_and_grad(loss)))(logits, labels)
    assert values[0, 1] == 0 and not gradients[0, 1].any() and np.isnan(values[1, 0])
    assert np.isnan(loss(logits, labels)[1, 0]) and np.isnan(jo.entropy(logits)[1, 0])
    for i in (0, 0), (0, 2), (1, 1):
        odds = np.exp(logits[i].astype(float) - logits[i][7]) * (np.arange(20000) != 7)
        log_loss, miss = np.log1p(odds.sum()), odds.sum() / (1 + odds.sum())
        slope = np.where(np.arange(20000) == 7, -miss, odds * (1 - miss))
        factors = (miss**2, miss**2 + 2 * log_loss * miss * (1 - miss)) if loss is jo.focal else (1, 1)
        assert_close((values[i], gradients[i]), (factors[0] * log_loss, factors[1] * slope))


def test_large_count():
    assert jo.poisson_nll(f32(np.log(1e6)), 1e6) == pytest.approx(7.8267, abs=1e-4)


def test_second_derivatives_at_zero():
    assert jax.hessian(jo.binary_cross_entropy)(0.0, 1) == pytest.approx(0.25)
    assert jax.hessian(jo.log_cosh)(0.0, 0) == pytest.approx(1)
    assert jax.hessian(jo.huber)(0.0, 0) == 1
    assert_close(jax.hessian(jo.cross_entropy)(jnp.zeros(2), 0), f32([[0.25, -0.25], [-0.25, 0.25]]))
    assert_close(
        jax.hessian(jo.kl_divergence_from_logits)(jnp.zeros(2), jnp.zeros(2)), f32([[0.25, -0.25], [-0.25, 0.25]])
    )


def test_low_precision_and_integers():
    assert jo.reduce_loss(jo.squared_error, np.float16([300, 0, 0, 0]), np.zeros(4, np.float16)) == 22500
    assert jo.cross_entropy(jnp.array([20, 16], jnp.bfloat16), 0) == pytest.approx(0.018150, rel=1e-4)
    assert float(jax.grad(jo.binary_cross_entropy)(jnp.bfloat16(8), f32(0.999))) == pytest.approx(6.6e-4, rel=1e-2)
    assert jo.absolute_error(np.uint8(10), np.uint8(200)) == 190
    assert jo.absolute_error(np.zeros(1), np.array([2**40])) == 2.0**40


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int64, np.uint64, np.float16, np.float64, bool])
def test_labels_of_any_dtype(dtype):
    logits, labels = np.random.default_rng(0).normal(size=(3, 300)), np.array([1, 0, 1])
    expected = -scipy.special.log_softmax(logits, -1)[np.arange(3), labels]
    for call in (lambda f: f), jax.jit:
        assert_close(call(jo.cross_entropy)(logits, labels.astype(dtype)), expected)
        assert_close(call(jo.cross_entropy)(logits, np.eye(300, dtype=dtype)[labels]), expected)
        assert call(jo.hinge)(np.zeros(3) + 2, labels.astype(dtype)).tolist() == [0, 3, 0]


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: jo.cross_entropy(np.zeros((2, 3)), [0, -1]), "from 0 to 2"),
        (lambda: jo.cross_entropy(np.zeros((2, 3)), [0, 3]), "from 0 to 2"),
        (lambda: jo.cross_entropy(np.zeros((2, 3)), [0, 1.5]), "whole numbers"),
        (lambda: jo.cross_entropy(np.zeros((2, 3)), np.array([0, 2**32])), "from 0 to 2"),
        (lambda: jo.cross_entropy(np.zeros((1, 128)), [-100]), "mask="),
        (lambda: jo.cross_entropy(np.zeros((1, 999)), jnp.ones(1, jnp.bfloat16)), "integer labels"),
        (lambda: jo.cross_entropy(np.zeros((2, 3)), [[0], [1]]), "squeeze"),
        (lambda: jo.cross_entropy(np.zeros((2, 1)), [0, 0]), "binary_cross_entropy"),
        (lambda: jo.cross_entropy(np.zeros((1, 3)), [[1, 1, 0]]), "multilabel_cross_entropy"),
        (lambda: jo.cross_entropy(np.zeros((1, 3)), [[2, -1, 0]]), "at least 0"),
        (lambda: jo.binary_cross_entropy(4, 255), "between 0 and 1"),
        (lambda: jo.squared_error(np.zeros((3, 1)), np.zeros(3)), r"\(3, 1\).*\(3,\)"),
        (lambda: jo.gaussian_nll((np.zeros((3, 3)), np.zeros(3)), np.zeros((3, 3))), "broadcast_to"),
        (lambda: jo.huber(np.zeros((3, 1)), np.zeros((3, 1)), delta=np.ones(3)), "delta has shape"),
        (lambda: jo.multilabel_cross_entropy(0.0, 1), "last axis"),
        (lambda: jo.log_posterior(np.zeros((2, 3)), np.zeros(2)), "each class"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


OPTIONS = [
    ("huber", "delta", 0.7, -1),
    ("pinball", "quantile", 0.3, 1.5),
    ("binary_cross_entropy", "label_smoothing", 0.2, 2),
    ("binary_cross_entropy", "positive_weight", 2.5, -1),
    ("binary_focal", "gamma", 1.5, -1),
    ("binary_focal", "alpha", 0.3, 2),
    ("hinge", "margin", 0.5, -1),
    ("cross_entropy", "label_smoothing", 0.2, -0.1),
    ("cross_entropy", "z_loss", 0.1, nan),
    ("focal", "gamma", 1.5, -1),
    ("multiclass_hinge", "margin", 0.5, -1),
    ("student_t_nll", "df", 3.5, 0),
    ("tweedie_deviance-1.5", "power", 1.3, 0.5),
]


@pytest.mark.parametrize("name, option, good, bad", OPTIONS)
def test_options_may_be_traced_and_learned_and_are_checked(name, option, good, bad, x64):
    loss, (p, y) = TABLE[name].function, draw(TABLE[name], 5)
    p = jax.tree.map(np.float64, p)

    def total(p, x):
        return loss(p, y, **{option: x}).sum()

    both = jax.jit(jax.value_and_grad(total, (0, 1)))
    value, (_, slope) = both(p, good)
    assert_close(value, total(p, good), 1e-12)
    assert_close(slope, (total(p, good + 1e-6) - total(p, good - 1e-6)) / 2e-6, 1e-6)
    assert all(np.isnan(x).all() for x in jax.tree.leaves(both(p, float(bad))))
    with pytest.raises(ValueError, match=option):
        total(p, bad)


def test_options_apply_along_the_last_axis():
    found = jo.pinball(np.zeros((1, 3)), np.ones((1, 3)), quantile=np.array([0.1, 0.5, 0.9]))
    assert_close(found, f32([[0.1, 0.5, 0.9]]))


def test_a_scalar_log_scale_serves_all_entries():
    mean, y = f32([1, 2, 4]), f32([0, 0, 1])
    value, slope = jax.value_and_grad(lambda s: jo.gaussian_nll((mean, s), y).sum())(0.5)
    assert_close((value, slope), (-scipy.stats.norm.logpdf(y, mean, np.exp(0.5)).sum(), 3 - 14 / np.e))


def test_likelihoods_match_scipy_and_scikit_learn():
    rng = np.random.default_rng(0)
    m, s, y, n = rng.normal(size=50), rng.normal(size=50), rng.gamma(2, size=50), rng.poisson(4, 50)
    mu, c = np.exp(m), np.exp(s)
    assert_close(jo.laplace_nll((m, s), y), -scipy.stats.laplace.logpdf(y, m, c))
    assert_close(jo.student_t_nll((m, s), y, df=0.5), -scipy.stats.t.logpdf(y, 0.5, m, c))
    assert_close(jo.poisson_nll(m, n), -scipy.stats.poisson.logpmf(n, mu))
    assert_close(jo.gamma_nll((m, s), y), -scipy.stats.gamma.logpdf(y, c, scale=mu / c))
    assert_close(jo.negative_binomial_nll((m, s), n), -scipy.stats.nbinom.logpmf(n, c, c / (c + mu)))
    for power in -1, 0, 1, 1.5, 2, 3:
        assert_close(jo.tweedie_deviance(m, y, power=power).mean(), mean_tweedie_deviance(y, mu, power=power))


def test_kl_of_nearly_equal_distributions():
    t = np.random.default_rng(0).normal(size=50).astype(np.float32)
    z = t + np.random.default_rng(1).normal(size=50).astype(np.float32) / 1000
    assert_close(jo.kl_divergence_from_logits(z, t), float(kl(z.tolist(), t.tolist())))


@pytest.mark.parametrize("z", [[0.3, -1, 2], [30, 0, 1], [3e7, 3e7, 0]])
def test_entropies_and_posterior_against_mpmath(z):
    def entropy(*z):
        return -sum(p * mp.log(p) for p in softmax(z))

    def binary(z):
        return -sum(sigmoid(x) * mp.log(sigmoid(x)) for x in (z, -z))

    exact = f32(z).tolist()
    value, gradient = jax.value_and_grad(jo.entropy)(f32(z))
    assert_close(value, float(entropy(*exact)))
    assert_close(
        gradient, np.array([float(mp.diff(entropy, exact, n)) for n in np.eye(3, dtype=int).tolist()]), atol=1e-30
    )
    value, gradient = jax.value_and_grad(jo.multilabel_entropy)(f32(z[:1]))
    assert_close((value, gradient[0]), (float(binary(mp.mpf(exact[0]))), float(mp.diff(binary, exact[0]))), atol=1e-30)
    prior = f32([-1, -2, -0.5])
    expected = [float(mp.log(p)) for p in softmax([mp.mpf(a) + b for a, b in zip(exact, prior.tolist(), strict=True)])]
    np.testing.assert_allclose(jo.log_posterior(f32(z), prior), expected, rtol=1e-5)


def test_a_tiny_scale_that_is_a_constant_under_jit():
    for loss, constant in (jo.gaussian_nll, np.log(2 * np.pi) / 2), (jo.laplace_nll, np.log(2)):
        found = jax.jit(jax.value_and_grad(lambda mean, loss=loss: loss((mean, -100.0), 0.0)))(0.0)
        assert_close(found, (constant - 100, 0))


def test_tweedie_at_power_one_and_a_half_agrees_with_its_neighbours_to_the_ends_of_the_range():
    log_mean, y = (x.ravel() for x in np.meshgrid(np.float32([-inf, -170, -90, 0.1, 90, 170, inf]), [0, 1e-20, 3]))
    usual, general = (
        jax.vmap(jax.value_and_grad(partial(jo.tweedie_deviance, power=p)))(log_mean, y) for p in (1.5, np.float32(1.5))
    )
    np.testing.assert_allclose(usual, general, rtol=1e-4)


@pytest.mark.parametrize("fn", [partial(jo.multilabel_cross_entropy, labels=1), jo.multilabel_entropy])
def test_a_large_eager_call_compiles_once(fn, caplog):
    logits = jnp.zeros((1000, 100))
    assert_close(fn(logits), np.full(1000, 100 * np.log(2)))
    with jax.log_compiles():
        fn(logits)
    assert not caplog.records
