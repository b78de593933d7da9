"""A `LinearHead` as a target."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jaxobj as jo
from tests.compare import assert_close
from tests.scale.meshes import each_axis_type, mesh_of, sharded

rng = np.random.default_rng(0)
MASK = rng.random((8, 150)) < 0.6
X, KERNEL = (rng.normal(size=shape).astype(np.float32) for shape in [(8, 150, 4), (4, 5000)])
TEACHER = jo.LinearHead(*(rng.normal(size=shape).astype(np.float32) for shape in [(8, 150, 8), (8, 5000), (5000,)]))
PADDED = TEACHER._replace(hidden=np.where(MASK[..., None], TEACHER.hidden, np.nan))
STUDENT = jo.objective(lambda kernel, x: jo.LinearHead(x, kernel), jo.kl_divergence_from_logits)


@jax.jit
def expected(kernel, teacher):
    def value(kernel, teacher):
        logits = X @ kernel, teacher.hidden @ teacher.kernel + teacher.bias[None, None]
        return optax.losses.kl_divergence_with_log_targets(*map(jax.nn.log_softmax, logits)).mean(where=MASK)

    return jax.value_and_grad(value, (0, 1))(kernel, teacher)


def both(objective):
    return jax.jit(jax.value_and_grad(lambda k, head, x, mask: objective(k, jo.Batch(x, head, mask)), (0, 1)))


@pytest.mark.parametrize(
    "objective",
    [STUDENT, jo.chunked(STUDENT, 3), jo.objective(lambda kernel, x: x @ kernel, jo.kl_divergence_from_logits)],
    ids=["heads", "chunked", "whole logits"],
)
def test_value_and_gradients(objective):
    assert_close(both(objective)(KERNEL, PADDED, X, MASK), expected(KERNEL, TEACHER), 1e-4)


@each_axis_type
def test_sharded(axis_type):
    right = expected(KERNEL, TEACHER)
    with jax.set_mesh(mesh_of(axis_type)):
        hidden, x, mask = sharded((PADDED.hidden, X, MASK), P("d"))
        assert_close(both(STUDENT)(KERNEL, TEACHER._replace(hidden=hidden), x, mask), right, 1e-4)


def test_fit_cuts_only_the_teachers_rows():
    value, (gradient, _) = expected(KERNEL, TEACHER)
    batch, one_step = jo.Batch(X, PADDED, MASK), jo.accumulate(optax.sgd(1.0), STUDENT, 2)
    assert_close(KERNEL - jo.fit(STUDENT, KERNEL, batch, one_step, batch_size=4).params, gradient, 1e-4)
    assert_close(jo.evaluate(STUDENT, KERNEL, batch).mean, value)


def test_beside_hard_labels_and_with_second_derivatives():
    def mixed(logits, target):
        return jo.kl_divergence_from_logits(logits, target[0]) + jo.cross_entropy(logits, target[1])

    def curvature(whole):
        def value(t):
            student, teacher = (h.logits() if whole else h for h in (jo.LinearHead(X, t * KERNEL), TEACHER))
            return jo.reduce_loss(mixed, student, (teacher, MASK * 7), mask=MASK)

        return jax.jit(jax.value_and_grad(jax.grad(value)))(1.0)

    assert_close(curvature(False), curvature(True), 1e-4)


def test_neither_set_of_logits_is_held():
    def temporary(tokens):
        x, kernel = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(tokens, 64), (64, 32768)])
        step = jax.jit(jax.value_and_grad(STUDENT)).lower(kernel, (x, jo.LinearHead(x, kernel)))
        return step.compile().memory_analysis().temp_size_in_bytes

    assert temporary(40960) < 1.02 * temporary(8192) < 8192 * 32768 * 4 / 3


def test_heads_need_the_same_tokens():
    with pytest.raises(ValueError, match="must be equal"):
        STUDENT(KERNEL, (X[:, 1:], TEACHER))
