import time

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxobj as jo
from tests.compare import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")

MEAN = jo.objective(lambda w, x: w * x, jo.squared_error)
LOOKS_UP = jo.objective(lambda w, x, keys: w * x * keys.sum(), jo.squared_error)
COUNTS = jo.objective(lambda w, x, state: (w * x, len(x)), jo.squared_error, has_aux=True)
ONES, Y = np.ones(10), np.arange(10.0)


def test_each_row_counts_once_an_epoch_and_no_step_is_traced_again():
    model = chex.assert_max_traces(lambda w, i: w[i], n=2)  # for a full batch, and for the short one
    counter = jo.objective(model, lambda p, y: -p * y, reduction="sum")
    fit = jo.fit(counter, jnp.zeros(10), (np.arange(10), ONES), optax.sgd(1.0), epochs=700, batch_size=4)
    assert fit.params.tolist() == [700] * 10 and len(fit.history) == 2100


def test_the_key_shuffles():
    a, b, c = (
        jo.fit(MEAN, 0.0, (ONES, Y), optax.sgd(0.1), batch_size=3, key=jax.random.key(s)).history for s in (0, 0, 1)
    )
    assert a.tolist() == b.tolist() != c.tolist()


def test_an_iterable_matches_a_loop_in_numpy():
    batches, w, history = [(ONES[:5], Y[:5]), jo.Batch(ONES[5:], Y[5:])], 0.0, []
    for _, y, *_ in batches * 100:
        history.append(((w - y) ** 2).mean())
        w -= 0.02 * (w - y).mean()
    for data, epochs in (batches, 100), (iter(batches * 100), 1):
        fit = jo.fit(MEAN, 0.0, data, optax.sgd(0.01), epochs=epochs)
        assert_close((fit.params, fit.history), (w, np.array(history)))


def test_masks_weights_and_accumulation():
    data = jo.Batch(ONES, np.where(Y == 3, np.nan, Y), Y != 3, Y)
    every3 = jo.accumulate(optax.sgd(0.5), MEAN, 3)
    for optimizer in every3, optax.apply_if_finite(every3, 1):
        assert_close(jo.fit(MEAN, 0.0, data, optimizer, batch_size=4).params, np.average(Y, weights=Y * (Y != 3)))


@pytest.mark.parametrize("reduction, whole", [("mean", 12), ("sum", 48)])
def test_an_accumulated_optimizer_sees_the_value_of_all_its_batches(reduction, whole):
    objective = jo.objective(jnp.multiply, jo.squared_error, penalty=lambda w: 1 + 0 * w, reduction=reduction)
    records = optax.GradientTransformationExtraArgs(lambda _: jnp.zeros(()), lambda g, *_, value: (0 * g, value))
    batches = [(np.ones(3), np.full(3, 4.0)), (np.ones(1), np.zeros(1))]
    assert jo.fit(objective, 0.0, batches, jo.accumulate(records, objective, 2), epochs=2).state.inner == whole + 1


def test_multi_steps_serves_as_an_optimizer():
    batches = [(ONES[:5], Y[:5]), (ONES[5:], Y[5:])]
    assert_close(jo.fit(MEAN, 0.0, batches, optax.MultiSteps(optax.sgd(0.5), 2)).params, Y.mean())


@pytest.mark.parametrize("make_key, kind", [(jax.random.key, "threefry2x32"), (jax.random.PRNGKey, "rbg")])
def test_each_step_gets_a_fresh_key(make_key, kind):
    noisy = jo.objective(lambda w, x, key: w + jax.random.normal(key, x.shape), jo.squared_error)
    with jax.default_prng_impl(kind):
        fit = jo.fit(noisy, 0.0, (ONES, 0 * Y), optax.sgd(0.0), epochs=5, model_kwargs={"key": make_key(0)})
    assert len(set(fit.history)) == 5


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_stacked_keys_are_fresh_under_any_name(make_key):
    noisy = jo.objective(lambda w, x, layers: w + jax.random.normal(layers[2], x.shape), jo.squared_error)
    keywords = {"layers": jax.random.split(make_key(0), 3)}
    assert len(set(jo.fit(noisy, 0.0, (ONES, 0 * Y), optax.sgd(0.0), epochs=5, model_kwargs=keywords).history)) == 5
    assert jo.evaluate(jo.chunked(noisy, 1), 0.0, (ONES, 0 * Y), **keywords).standard_error > 0


@pytest.mark.parametrize("bad", [0, 1, 3, 50])
def test_a_bad_batch_stops_it_with_the_last_good_parameters(bad):
    batches = [(ONES, ONES * (np.nan if i == bad else 1)) for i in range(60)]
    with pytest.raises(jo.NonFiniteLoss, match=f"step {bad}\\. That batch holds NaN") as caught:
        jo.fit(MEAN, 0.0, batches, optax.sgd(0.01))
    assert caught.value.step == len(caught.value.history) == bad
    assert_close(caught.value.params, 1 - 0.98**bad)


def test_a_bad_row_is_found_in_a_short_batch():
    for bad in range(3):
        with pytest.raises(ValueError, match="labels must be"):
            data = ONES[:3], np.where(np.arange(3) == bad, 7, 1)
            jo.fit(jo.objective(jnp.multiply, jo.hinge), 0.0, data, optax.sgd(0.1), batch_size=2)


def test_divergence_and_a_last_bad_update():
    with pytest.raises(jo.NonFiniteLoss) as caught:
        jo.fit(MEAN, 1.0, (ONES, Y), optax.sgd(10.0), epochs=100)
    assert np.isfinite(MEAN(caught.value.params, (ONES, Y))) and abs(caught.value.params) > 1e15
    with pytest.raises(jo.NonFiniteLoss) as caught:
        jo.fit(jo.objective(lambda w, x: jnp.sqrt(w) * x, jo.squared_error), 0.0, (ONES, Y), optax.sgd(0.1))
    assert caught.value.params == 0


@pytest.mark.parametrize("opaque", [False, True])
def test_sam_matches_its_formula_and_ends_outside_an_adversarial_step(opaque):
    sam = optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.05), opaque_mode=opaque)
    w, data = 0.0, (ONES, 3 * ONES)
    for _ in range(3):
        w -= 0.2 * (w + 0.1 * (w - 3) - 3)
    assert_close(jo.fit(MEAN, 0.0, data, sam, epochs=3 if opaque else 7).params, w)
    if opaque:
        with pytest.raises(ValueError, match="second gradient"):
            jo.fit(MEAN, 0.0, data, jo.accumulate(sam, MEAN, 2))


def test_apply_if_finite_skips_a_bad_batch_until_it_gives_up():
    sums = jo.objective(lambda w, x, state: (w * x, (state[0] + x.sum(), state[1] + 1)), jo.squared_error, has_aux=True)
    good, bad, skips = (ONES, ONES), (ONES * np.nan, ONES), optax.apply_if_finite(optax.sgd(0.1), 2)
    fit = jo.fit(sums, 0.0, [good, bad, good, jo.Batch(*good, weight=1.0), bad], skips, model_state=(0.0, 0))
    assert_close((fit.params, fit.model_state), (1 - 0.8**3, 30, 3))
    assert np.isnan(fit.history).tolist() == [False, True, False, False, True]
    assert jo.fit(jo.objective(jnp.multiply, jo.huber), 1.0, [good, (ONES, ONES * np.inf)], skips).params == 1
    around = optax.apply_if_finite(jo.accumulate(optax.sgd(0.3), MEAN, 3), 2)
    assert_close(jo.fit(MEAN, 0.0, [good, good, bad], around).params, 0.4)
    for data, step in ([good, bad, bad, bad, good], 3), ([bad], 0):
        with pytest.raises(jo.NonFiniteLoss, match=f"step {step}. That batch holds NaN") as caught:
            jo.fit(MEAN, 0.0, data, skips)
        assert_close(caught.value.params, 0.2 if step else 0)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_parameters_train(dtype):
    def model(w, x):
        assert w.dtype == dtype
        return w * x

    fit = jo.fit(
        jo.objective(model, jo.squared_error), jnp.zeros((), dtype), (ONES, 3 * ONES), optax.adam(1e-3), epochs=9000
    )
    assert fit.params.dtype == dtype and fit.params == 3


def test_a_long_run_shows_a_bar_and_a_short_one_does_not(capsys):
    def slowly():
        for _ in range(8):
            time.sleep(0.3)
            yield ONES, Y

    jo.fit(MEAN, 0.0, [(ONES, Y)], optax.sgd(0.1), progress=False)
    assert capsys.readouterr().err == ""
    jo.fit(MEAN, 0.0, slowly(), optax.sgd(0.1))
    assert "8step" in capsys.readouterr().err


@pytest.mark.parametrize(
    "objective, data, options, error, message",
    [
        (MEAN, iter([(ONES, Y)]), {"epochs": 2}, ValueError, "spent"),
        (LOOKS_UP, (ONES, Y), {"model_kwargs": {"keys": np.ones((3, 2), np.uint32)}}, Exception, "another dtype"),
        (
            jo.objective(jnp.multiply, jo.huber, reduction="sum", penalty=jnp.abs),
            iter([(ONES, Y)]),
            {},
            ValueError,
            "no length",
        ),
        (MEAN, (ONES, Y), {"model_state": 0.0}, ValueError, "has_aux=True"),
        (COUNTS, (ONES, Y), {"model_state": {"n": 0}}, ValueError, "next state"),
        (COUNTS, (ONES, Y), {"model_state": 0, "model_kwargs": {"state": 0}}, ValueError, "leave that out"),
        (MEAN, (ONES, Y), {"resume": {"params": 0.0}}, TypeError, "template"),
        (MEAN, (ONES, Y), {"resume": jo.Fit(0.0, Y, optax.adam(1).init(0.0))}, ValueError, "another optimizer"),
        (MEAN, (ONES, Y), {"on_epoch": []}, TypeError, "function"),
        (MEAN, [], {}, ValueError, "no batches"),
        (MEAN, [(ONES, Y)], {"batch_size": 2}, ValueError, "iterable"),
        (MEAN, (ONES, Y, Y), {}, ValueError, "jo.Batch"),
        (MEAN, ((ONES, Y), (ONES, Y)), {}, ValueError, "one batch or two"),
        (jo.objective(jnp.multiply, jo.hinge), (ONES, Y), {}, ValueError, "labels"),
        (jo.objective(jnp.multiply, jo.hinge), [(ONES, Y)], {}, jo.NonFiniteLoss, "labels must be"),
    ],
)
def test_misuse_raises(objective, data, options, error, message):
    with pytest.raises(error, match=message):
        jo.fit(objective, 0.0, data, optax.sgd(0.1), **options)
