"""The laws that the library promises, on seeded random shapes, dtypes, masks, weights and scales."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxobj as jo
from tests.compare import QUICK, assert_close, linear
from tests.table import TABLE, indices

INDEXED = {name: case for name, case in TABLE.items() if case.draw is indices}


def rows_of(tree, index):
    return jax.tree.map(lambda x: x[index], tree)


@pytest.mark.parametrize("seed, name", list(enumerate(TABLE)))
def test_padding_splitting_and_repeating_rows(seed, name):
    rng, case = np.random.default_rng(seed), TABLE[name]
    shape = (int(rng.integers(5, 12)), *rng.integers(1, 4, rng.integers(3)).tolist())
    p, y = case.draw(rng, *shape)
    dtype, gain = [np.float32, jnp.bfloat16, np.float16][seed % 3], rng.choice([1e-3, 1, 4])
    p = jax.tree.map(lambda x: (x * gain).astype(dtype), p)
    copies = np.append(rng.integers(0, 4, shape[0] - 1), 1).astype(rng.choice([np.uint8, np.int64, np.float16]))
    mask = rng.random(shape) < 0.7
    mask[-1] = True

    def model(scale, p):
        return jax.tree.map(lambda x: scale * x.astype(jnp.float32), p)

    def junk(x):
        live = mask.reshape(shape + (1,) * (x.ndim - mask.ndim))
        return np.where(live, x, np.array(rng.choice([np.nan, np.inf]) if x.dtype.kind != "i" else -100, x.dtype))

    objective = jo.objective(model, case.loss)
    repeated = rows_of(jo.Batch(p, y, mask), np.repeat(np.arange(shape[0]), copies.astype(int)))
    padded = jo.Batch(*jax.tree.map(junk, (p, y)), mask, copies)
    chunks = jo.chunked(objective, int(rng.integers(1, shape[0])))

    @partial(jax.jit, compiler_options=QUICK)
    def three_ways(repeated, padded):
        pairs = (objective, repeated), (objective, padded), (chunks, padded)
        return [jnp.stack(jax.value_and_grad(f)(1.0, batch)) for f, batch in pairs]

    with jax.numpy_dtype_promotion("strict"):
        expected, *others = three_ways(repeated, padded)
    assert_close(others, [expected] * 2)


@pytest.mark.parametrize("seed, name", list(enumerate(INDEXED)))
def test_one_hot_equals_indices_and_a_shift_changes_nothing(seed, name):
    rng, loss = np.random.default_rng(seed), INDEXED[name].loss
    both = jax.jit(jax.vmap(jax.value_and_grad(loss)))
    for classes in 2, int(rng.integers(130, 3000)):
        scales = 2.0 ** rng.integers(-3, 7, (40, 1))
        logits, labels = np.round(8 * scales * rng.normal(size=(40, classes))) / 8, rng.integers(classes, size=40)
        labels[::2] = logits[::2].argmax(-1)
        expected, found = both(logits, labels), [both(logits, np.eye(classes, dtype=bool)[labels])]
        if name not in ("joint_nll", "cross_entropy-options"):  # These read the logits' level.
            found.append(both(logits + 2.0**17, labels))
        for values, gradients in found:
            np.testing.assert_allclose(values, expected[0], rtol=1e-5, atol=1e-30)
            assert_close(list(np.asarray(gradients)), list(np.asarray(expected[1])), 2e-5, 1e-30)


@pytest.mark.parametrize("seed, name", list(enumerate(TABLE)))
def test_extreme_predictions_give_no_nan(seed, name):
    rng, case = np.random.default_rng(seed), TABLE[name]
    p, y = case.draw(rng, 2000)
    p = jax.tree.map(lambda x: x * np.float32(10) ** rng.integers(-30, 5, x.shape).astype(np.float32), p)
    with jax.debug_nans():
        results = jax.jit(jax.vmap(jax.value_and_grad(case.loss)))(case.legal(p), y)
    assert not any(np.isnan(x).any() for x in jax.tree.leaves(results))


@pytest.mark.parametrize("wide", [False, True])
def test_the_rest_runs_under_strict_promotion_and_the_nan_check(wide):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(10, 3)).astype(np.float32), np.arange(10) % 2
    batch, params = (
        jo.Batch(x, y, np.arange(10) > 1, np.arange(10)),
        {"w": np.zeros((3, 2), np.float32), "b": np.zeros(2, np.float32)},
    )
    objective = jo.objective(
        linear, jo.cross_entropy, penalty=jo.elastic_net(l1=0.01, l2=0.1) + jo.group_lasso(0.01, axis=1)
    )
    head = jo.objective(lambda p, x: jo.LinearHead(x, p["w"], p["b"]), jo.cross_entropy, penalty=objective.penalty)
    with jax.enable_x64(wide), jax.numpy_dtype_promotion("strict"), jax.debug_nans():
        solution = jo.minimize(objective, params, batch)
        optimizer = jo.accumulate(jo.proximal(optax.sgd(0.5), head), head, 3)
        trained = jo.fit(head, params, batch, optimizer, epochs=300, batch_size=4).params
        several = jo.objective(lambda p, x: {"a": linear(p, x)}, {"a": jo.brier}, scale={"a": 0.5}, penalty=jo.l1(0.1))
        named = batch._replace(targets={"a": y})
        logits = linear(trained, x)
        measures = [
            jo.kkt_residual(objective, trained, batch),
            jo.zeroing_strength(jo.objective(linear, jo.cross_entropy), params, batch),
            jo.evaluate(objective, trained, batch),
            jo.fit(several, params, [named] * 2, jo.accumulate(optax.sgd(0.1), several, 2)).history,
            jo.evaluate(several, params, named, metrics={"a": {"accuracy": jo.accuracy}}),
            jo.calibration_error(logits, y),
            jo.gaussian_coverage((logits, 0.0), logits),
            jo.classification_uncertainty(logits),
            jo.multilabel_uncertainty(logits),
            jo.regression_uncertainty(logits, logits),
            objective.penalty.prox(trained, 0.1),
        ]
    assert solution.converged and solution.params["w"].dtype == np.float32
    assert_close(trained, solution.params, 1e-4)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(measures))
