import tracemalloc

import chex
import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import optax
import pytest
import scipy.special
import scipy.stats
from sklearn.calibration import calibration_curve

import jaxobj as jo
from tests.compare import assert_close, linear
from tests.table import softmax

rng = np.random.default_rng(0)
LOGITS = 2 * rng.normal(size=(5, 7, 3))


def by_definition(p):
    total, aleatoric = scipy.stats.entropy(p.mean(0), axis=-1), scipy.stats.entropy(p, axis=-1).mean(0)
    return np.stack([total, aleatoric, total - aleatoric])


def test_classification_and_multilabel():
    assert_close(np.stack(jo.classification_uncertainty(LOGITS)), by_definition(scipy.special.softmax(LOGITS, -1)))
    p = scipy.special.expit(LOGITS)
    assert_close(np.stack(jo.multilabel_uncertainty(LOGITS)), by_definition(np.stack([p, 1 - p], -1)).sum(-1))


def test_gradients_with_an_excluded_class():
    logits, v = LOGITS[:, 0].copy(), rng.normal(size=(5, 3))
    logits[:, 1] = -np.inf
    slopes = [by_definition(scipy.special.softmax(logits + h * v, -1)) / 2e-6 for h in (1e-6, -1e-6)]
    jacobian = np.stack(jax.jacrev(jo.classification_uncertainty)(logits))
    assert_close((jacobian * v).sum((1, 2)), slopes[0] - slopes[1], 1e-4)


def test_a_tiny_epistemic_part_keeps_its_sign_and_digits():
    logits = (LOGITS[0, 0] + 1e-3 * LOGITS[:, 1]).astype(np.float32)
    members = [softmax(row) for row in logits.tolist()]
    mean = [sum(column) / 5 for column in zip(*members, strict=True)]
    expected = sum(p * mp.log(p / m) for member in members for p, m in zip(member, mean, strict=True)) / 5
    assert_close(jo.classification_uncertainty(logits).epistemic, float(expected), 1e-3)
    same = np.repeat(30 * rng.normal(size=(1, 1000, 3)), 3, 0)
    assert (jo.classification_uncertainty(same).epistemic >= 0).all() and (
        jo.multilabel_uncertainty(same).epistemic >= 0
    ).all()


def test_regression_with_large_means():
    means, log_scales = (1e7 + 3 * LOGITS).astype(np.float32), LOGITS / 4
    aleatoric, epistemic = np.exp(2 * log_scales).mean(0), means.astype(float).var(0)
    assert_close(jax.jit(jo.regression_uncertainty)(means, log_scales), (aleatoric + epistemic, aleatoric, epistemic))
    with pytest.raises(ValueError, match="shape"):
        jo.regression_uncertainty(means, log_scales[0])


def test_an_ensemble_recovers_the_noise_and_doubts_itself_outside_the_data():
    def noise(x):
        return 0.1 + 0.1 * (x + 2) / 2

    def model(p, x):
        out = linear(p[1], jnp.tanh(linear(p[0], x[:, None])))
        return out[:, 0], out[:, 1]

    x = np.random.default_rng(0).uniform(-2, 2, 2000)
    y = np.sin(2 * x) + noise(x) * np.random.default_rng(1).normal(size=2000)
    objective, optimizer = (jo.objective(model, jo.gaussian_nll), optax.adam(optax.cosine_decay_schedule(3e-2, 1200)))

    def train(key):
        w, b, v = jax.random.normal(key, (3, 2, 16))
        params = [{"w": w[:1], "b": 2 * b[0]}, {"w": v.T / 4, "b": jnp.zeros(2)}]

        def step(_, carry):
            updates, state = optimizer.update(jax.grad(objective)(carry[0], (x, y)), carry[1])
            return optax.apply_updates(carry[0], updates), state

        return jax.lax.fori_loop(0, 1200, step, (params, optimizer.init(params)))[0]

    members, grid = (
        jax.jit(jax.vmap(train))(jax.random.split(jax.random.key(0), 5)),
        np.array([-1.5, -0.5, 0.5, 1.5, -5, 5]),
    )
    split = jo.regression_uncertainty(*jax.vmap(model, (0, None))(members, grid))
    np.testing.assert_allclose(split.aleatoric[:4], noise(grid[:4]) ** 2, rtol=0.25)
    assert split.epistemic[4:].min() > 100 * split.epistemic[:4].max()


def test_calibration_error_against_scikit_learn():
    logits, labels = 2 * rng.normal(size=(500, 3)), rng.integers(3, size=500)
    confidence = scipy.special.softmax(logits, -1).max(-1)
    accuracy, stated = calibration_curve(logits.argmax(-1) == labels, confidence, n_bins=15, strategy="uniform")
    counts = np.histogram(confidence, 15, (0, 1))[0]
    expected = np.average(np.abs(accuracy - stated), weights=counts[counts > 0])
    assert_close(jo.calibration_error(logits, labels), expected)
    assert_close(jax.jit(jo.calibration_error)(logits, np.eye(3)[labels]), expected)
    padded = np.vstack([logits, np.full((3, 3), np.nan)]), np.append(labels, [-100] * 3)
    assert_close(jax.jit(jo.calibration_error)(*padded, mask=padded[1] >= 0), expected)
    assert np.isnan(jax.jit(jo.calibration_error)(*padded))
    with pytest.raises(ValueError, match="mask="):
        jo.calibration_error(*padded)


def test_the_recipe_for_one_logit_holds_at_infinity():
    z = jnp.array([np.inf, -np.inf, np.inf, 0.0])
    assert_close(jo.calibration_error(jnp.stack([jnp.zeros_like(z), z], -1), np.array([1, 0, 0, 0])), (1 + 0.5) / 4)


def test_gaussian_coverage():
    y = 3 + 2 * rng.normal(size=1000)
    low, high = scipy.stats.norm.interval(0.8, 3, 2)
    assert_close(jo.gaussian_coverage((3, np.log(2)), y, level=0.8), ((y > low) & (y < high)).mean())
    assert np.isnan(jo.gaussian_coverage((np.nan, 0.0), y))
    with pytest.raises(ValueError, match="level"):
        jo.gaussian_coverage((3, 0.0), y, level=95)


IDENTITY = jo.objective(lambda _, x: x, jo.absolute_error, penalty=jo.l2(9.0), reduction="sum")


@pytest.mark.parametrize("objective", [IDENTITY, jo.chunked(IDENTITY, 5)], ids=["whole", "chunked"])
def test_evaluate_uneven_batches_with_a_large_mean(objective):
    x = (1e6 + rng.normal(size=200)).astype(np.float32)
    found = jo.evaluate(objective, np.ones(2), ((piece, 0 * piece) for piece in np.split(x, [16, 19, 19, 32, 150])))
    assert_close(found, (x.mean(dtype=float), scipy.stats.sem(x.astype(float)), 200, 200), 1e-9)


def test_the_standard_error_is_over_rows_and_matches_simulation():
    def estimate(rng):
        tokens = 10 + rng.normal(size=(64, 1)) + 0.3 * rng.normal(size=(64, 8))
        mask = np.arange(8) < rng.integers(9, size=(64, 1))
        batch = jo.Batch(np.where(mask, tokens, np.nan), 0 * tokens, mask, rng.uniform(0.5, 2, 64))
        return jo.evaluate(IDENTITY, None, batch)[:2]

    means, errors = np.transpose([estimate(np.random.default_rng(seed)) for seed in range(600)])
    assert errors.mean() == pytest.approx(means.std(), rel=0.08) and means.mean() == pytest.approx(10, abs=0.03)


def test_a_long_stream_keeps_its_digits_its_memory_and_few_compilations():
    model = chex.assert_max_traces(lambda _, x: x, n=2 * 6)  # once for each size in each call
    objective = jo.objective(model, jo.absolute_error)

    def run(count):
        stream = ((np.full(n, 0.1, np.float32), np.zeros(n, np.float32)) for n in 10 + 10 * (np.arange(count) % 6))
        return jo.evaluate(objective, None, stream, progress=False)

    run(60)
    tracemalloc.start()
    found = run(3000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.mean == pytest.approx(float(np.float32(0.1)), rel=1e-12) and peak < 500_000


def test_evaluate_on_bad_data():
    good = np.ones(2), np.ones(2)
    assert jo.evaluate(IDENTITY, None, [good, (np.array([np.inf, 1]), np.ones(2)), good]).mean == np.inf
    assert np.isnan(jo.evaluate(IDENTITY, None, [(np.array([np.nan, 1]), np.ones(2)), good]).mean)
    with pytest.raises(ValueError, match="labels must be"):
        jo.evaluate(jo.objective(lambda _, x: x, jo.hinge), None, [good, (np.ones(2), np.full(2, 7))])
    with pytest.raises(ValueError, match="no live row"):
        jo.evaluate(IDENTITY, None, iter([]))
