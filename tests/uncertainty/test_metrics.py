import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.metrics import accuracy_score, top_k_accuracy_score

import jaxobj as jo
from tests.compare import assert_close
from tests.scale.meshes import each_axis_type, mesh_of, sharded

rng = np.random.default_rng(0)


def test_accuracy():
    scores = np.array([[1, 3, 3], [1, 3, 3], [-np.inf] * 3, [0, np.inf, 1], [9, 0, np.nan], [1, 2, 3]])
    np.testing.assert_array_equal(jo.accuracy(scores, [1, 2, 0, 1, 0, np.nan]), [1, 0, 1, 1, np.nan, np.nan])
    assert jo.accuracy(scores[0], [0.25, 0.75, 0]) == 0.75 and jo.accuracy([[0, 1]], [True]) == 1
    assert np.isnan(jax.jit(jo.accuracy)(scores[0], 3)) and not jax.grad(jo.accuracy)(scores[0], 1).any()
    for labels, message in ([3] * 6, "0 to 2"), (np.zeros((6, 1)), "squeeze"):
        with pytest.raises(ValueError, match=message):
            jo.accuracy(scores, labels)


@each_axis_type
def test_accuracy_over_sharded_classes(axis_type):
    scores, labels = rng.normal(size=(40, 8)), rng.integers(8, size=40)
    with jax.set_mesh(mesh_of(axis_type)):
        assert_close(jax.jit(jo.accuracy)(sharded(scores, jax.P(None, "d")), labels), scores.argmax(1) == labels)


@pytest.mark.parametrize("size", [None, 500])
def test_loss_and_metrics_share_a_head(size):
    def top_two(logits, labels):
        return (logits > jnp.take_along_axis(logits, labels[..., None], -1)).sum(-1) < 2

    hidden, kernel = rng.normal(size=(900, 3, 4)), rng.normal(size=(4, 3000))
    logits = hidden @ kernel
    labels = np.argsort(-logits)[np.arange(900)[:, None], np.arange(3), rng.integers(3, size=(900, 3))]
    mask, weight = rng.random((900, 3)) < 0.6, rng.random(900)
    objective = jo.objective(lambda kernel, x: jo.LinearHead(x, kernel), jo.cross_entropy)
    objective = jo.chunked(objective, size) if size else objective
    batch = jo.Batch(hidden, np.where(mask, labels, -100), mask, weight)
    found = jo.evaluate(objective, kernel, batch, metrics={"top": jo.accuracy, "two": top_two})
    y, scores, w = labels[mask], logits[mask], (weight[:, None] * mask)[mask]
    two = top_k_accuracy_score(y, scores, sample_weight=w, labels=np.arange(3000))
    assert_close([x.mean for x in found.metrics.values()], [accuracy_score(y, scores.argmax(1), sample_weight=w), two])
    assert_close(found.mean, objective(kernel, batch))


def test_a_head_keeps_its_memory_and_forms_its_logits_once(monkeypatch):
    programs, original = [], jax.jit

    def noting(fn, **options):
        jitted = original(fn, **options)
        return lambda *args: programs.append(jitted.lower(*args)) or jitted(*args)

    objective = jo.objective(lambda kernel, x: jo.LinearHead(x, kernel), jo.cross_entropy)
    batch = np.ones((8192, 2), np.float32), np.zeros(8192, np.int32)
    monkeypatch.setattr(
        "jaxobj.tracing.compiling._jitted",
        lambda driver, tree: noting(lambda xs, *args: driver(tree.unflatten(xs), *args)),
    )
    assert jo.evaluate(objective, jnp.ones((2, 16384)), batch, metrics={"a": jo.accuracy}).metrics["a"].mean == 1
    (program,) = programs
    assert program.as_text().count("dot_general") == 1
    assert program.compile().memory_analysis().temp_size_in_bytes < 8192 * 16384 * 4 / 8


def test_a_metric_that_is_not_finite_leaves_the_others_alone():
    objective, x = jo.objective(lambda _, x: x, jo.absolute_error), np.arange(20.0)
    batches = [(x[i : i + 2], 0 * x[:2]) for i in range(0, 20, 2)]
    found = jo.evaluate(objective, None, batches, metrics={"log": lambda p, _: jnp.log(p)})
    assert_close(found[:2], (9.5, x.std(ddof=1) / 20**0.5))
    assert found.metrics["log"].mean == -np.inf and np.isnan(found.metrics["log"].standard_error)
