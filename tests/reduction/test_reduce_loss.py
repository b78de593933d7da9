from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxobj as jo
from tests.compare import assert_close

nan = np.nan
eager_and_jitted = pytest.mark.parametrize("call", [lambda f: f, jax.jit], ids=["eager", "jit"])


def both(loss, **fixed):
    return jax.value_and_grad(lambda p, y, **options: jo.reduce_loss(loss, p, y, **fixed, **options))


@eager_and_jitted
@pytest.mark.parametrize("loss", [jo.squared_error, optax.squared_error])
def test_nan_under_a_mask_and_an_empty_batch(call, loss):
    p, y = jnp.array([3.0, 1.0]), np.array([1, nan])
    assert_close(call(both(loss))(p, y, mask=np.array([True, False])), (4, np.array([4, 0])), 0)
    assert_close(call(both(loss))(p, y, mask=np.zeros(2, int)), (0, np.zeros(2)), 0)
    assert_close(call(both(loss))(p[:0], y[:0], mask=np.zeros(0, bool)), (0, np.zeros(0)), 0)
    assert np.isnan(call(both(loss))(p, y, mask=np.ones(2, bool))[0])


@eager_and_jitted
def test_class_weights_for_both_forms_of_label(call):
    logits, labels = np.array([[1, 2], [0.5, -1]]), np.array([0, 1])
    for y in labels, np.eye(2)[labels]:
        value, _ = call(both(jo.cross_entropy))(logits, y, weight=jnp.array([1, 5])[labels])
        assert value == pytest.approx(1.6367, abs=1e-4)


@eager_and_jitted
def test_masks_and_weights_line_up_with_leading_axes(call):
    p, y = np.arange(9.0).reshape(3, 3), np.zeros((3, 3))
    weight, mask = np.array([1, 0, 2.0]), np.arange(9).reshape(3, 3) % 2 == 0
    for options, w in [
        (dict(weight=weight), weight[:, None] * np.ones(3)),
        (dict(weight=weight[:, None]), weight[:, None] * np.ones(3)),
        (dict(weight=weight[None]), weight * np.ones((3, 1))),
        (dict(weight=2.0), np.full((3, 3), 2)),
        (dict(weight=weight, mask=mask), weight[:, None] * mask),
    ]:
        for reduction, expected in dict(none=w * p**2, sum=(w * p**2).sum(), mean=np.average(p**2, weights=w)).items():
            assert_close(
                call(partial(jo.reduce_loss, jo.squared_error, reduction=reduction))(p, y, **options), expected
            )


@pytest.mark.parametrize("nest", [jax.grad, lambda f: jax.jit(jax.grad(f)), lambda f: jax.grad(jax.jit(f)), jax.jacfwd])
@pytest.mark.parametrize("mask, expected", [([False, True, True], np.log(2 * 3 * 5 * 7) / 2), ([False] * 3, 0)])
def test_closed_over_parameters_see_only_valid_stand_ins(nest, mask, expected):
    def value(a, p, y, mask):
        return jo.reduce_loss(lambda p, y: a * (jnp.log(p) + jnp.log(y)), p, y, mask=mask)

    assert_close(nest(value)(1.0, np.array([nan, 2, 3]), np.array([0.0, 5, 7]), np.array(mask)), expected)


@pytest.mark.parametrize("mask, expected", [([False, True], -3), ([False, False], 0)])
def test_a_shared_scale_is_safe_from_masked_entries(mask, expected):
    def value(s, mask):
        return jo.reduce_loss(jo.gaussian_nll, (jnp.array([np.inf, 2]), s), np.array([nan, 0]), mask=mask)

    assert jax.jit(jax.grad(value))(0.0, np.array(mask)) == expected


def test_gradient_in_the_weights():
    def value(w):
        return jo.reduce_loss(jo.squared_error, np.array([1, 3, nan]), np.zeros(3), weight=w)

    assert_close(jax.grad(value)(np.array([1.0, 1, 0])), np.array([-2, 2, 0]))


@pytest.mark.parametrize(
    "options", [{"weight": [1, -1]}, {"weight": [1, np.inf]}, {"weight": [1, nan]}, {"mask": [1, 0.5]}]
)
def test_bad_weights_raise_or_poison(options):
    options, p = {name: np.array(x) for name, x in options.items()}, np.ones(2)
    with pytest.raises(ValueError, match=next(iter(options))):
        jo.reduce_loss(jo.squared_error, p, p, **options)
    for reduction in "mean", "sum":
        value, gradient = jax.jit(both(jo.squared_error, reduction=reduction))(p, p, **options)
        assert np.isnan(value) and np.isnan(gradient[1])


def test_foreign_losses_get_precision_and_integers_as_integers():
    logits = jnp.array([[8, 4]], jnp.bfloat16)
    value, gradient = both(optax.softmax_cross_entropy_with_integer_labels)(logits, np.uint8([0]))
    assert value == pytest.approx(0.018150, rel=1e-4) and gradient.dtype == jnp.bfloat16
    assert jo.reduce_loss(lambda p, y: jnp.abs(p - y), np.uint8([10]), np.uint8([200])) == 190
    assert jo.reduce_loss(lambda p, y: p * (2 * y - 1), [1.0], np.uint8([0])) == -1


def test_a_single_row_under_vmap():
    found = jax.vmap(partial(jo.reduce_loss, jo.cross_entropy))(np.zeros((3, 2)), np.eye(2)[[0, 1, 0]])
    assert_close(found, np.full(3, np.log(2)))


@pytest.mark.parametrize(
    "loss, p, y, options, message",
    [
        (lambda p, y: (p - y) ** 2, (3, 1), (3,), {}, r"\(3, 1\).*\(3,\)"),
        (lambda p, y: ((p - y) ** 2).sum(-1), (3,), (3, 1), {}, r"\(3,\).*\(3, 1\)"),
        (lambda p, y: ((p - y) ** 2).mean(), (3,), (3,), {}, "jo.penalized"),
        (lambda p, y: ((p - y) ** 2).sum(), (3, 2), (3, 2), {"mask": np.ones(3, bool)}, "jo.penalized"),
        (jo.cross_entropy, (3, 1), (3,), {}, "binary_cross_entropy"),
        (jo.squared_error, (3,), (3,), {"weight": np.ones((3, 1))}, "leading axes"),
        (jo.squared_error, (3, 2), (3, 2), {"weight": np.ones(2)}, "class_weights"),
        (jo.cross_entropy, (3, 2), (3,), {"mask": np.ones((3, 2), bool)}, "leading axes"),
        (jo.squared_error, (3,), (3,), {"reduction": "avg"}, "reduction"),
    ],
)
def test_misuse_raises(loss, p, y, options, message):
    with pytest.raises(ValueError, match=message):
        jo.reduce_loss(loss, np.zeros(p), np.zeros(y), **options)


@pytest.mark.parametrize("shape", [(5_000_000,), (1_000_003,), (300_000, 3), (40, 50_000)])
def test_long_sums_keep_their_digits(shape):
    p, mask = np.full(shape, 0.1, np.float32), np.random.default_rng(0).random(shape) < 0.5
    for options in {}, {"mask": mask}:
        assert_close(jo.reduce_loss(jo.absolute_error, p, 0, **options), 0.1)


@eager_and_jitted
def test_padded_labels_trip_no_nan_check(call):
    labels = np.array([1, -100])
    with jax.debug_nans():
        value = call(partial(jo.reduce_loss, jo.cross_entropy))
        gradient = jax.grad(value)(jnp.zeros((2, 2)), labels, mask=labels >= 0)
    assert gradient.tolist() == [[0.5, -0.5], [0, 0]]
