"""The forms of each loss that a CPU does not otherwise run: that of other platforms, and that without its rules."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxobj as jo
from tests.compare import QUICK, assert_close
from tests.losses.test_cases import KNOWN, f32
from tests.losses.test_contract import assert_hard_inputs_keep_their_digits, assert_many_rows_agree
from tests.measures import MEASURES
from tests.table import TABLE, draw, each_loss, hard_inputs, oracle_along, oracle_gradient, still

each_case = pytest.mark.parametrize("case", (TABLE | MEASURES).values(), ids=(TABLE | MEASURES).keys())


def patched(owner, name, replacement):
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, name, replacement)
        yield
    jax.clear_caches()


@pytest.fixture(scope="class")
def as_on_an_accelerator():
    yield from patched(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))


@pytest.fixture(scope="class")
def without_rules():
    yield from patched(jax.custom_jvp, "__call__", lambda self, *args: self.fun(*args))


@pytest.mark.usefixtures("as_on_an_accelerator")
class TestOtherPlatforms:
    @each_loss
    def test_hard_inputs(self, case):
        assert_hard_inputs_keep_their_digits(case)

    @each_case
    def test_large_inputs(self, case):
        assert not assert_many_rows_agree(case)

    def test_the_heads_tiles(self):
        rng, seen = np.random.default_rng(0), []
        hidden, kernel, labels = rng.normal(size=(4, 2)), rng.normal(size=(2, 32768)), np.array([5, 9, 32767, -100])

        def loss(logits, labels):
            jax.debug.callback(lambda: seen.append(len(logits)))
            return jo.cross_entropy(logits, labels)

        def value(kernel, labels):
            return jo.reduce_loss(loss, jo.LinearHead(np.tile(hidden, (1000, 1)), kernel), labels, mask=labels >= 0)

        found = jax.block_until_ready(jax.jit(jax.value_and_grad(value))(kernel, np.tile(labels, 1000)))
        jax.effects_barrier()
        p = np.exp(hidden[:3] @ kernel)
        p /= p.sum(1, keepdims=True)
        mean = -np.log(p[range(3), labels[:3]]).mean()
        p[range(3), labels[:3]] -= 1
        assert_close(found, (mean, hidden[:3].T @ p / 3), 3e-5)
        assert seen == [2000, 2000]


@pytest.mark.usefixtures("without_rules")
class TestWithoutRules:
    def test_they_are_gone(self):
        assert "custom_jvp" not in str(jax.make_jaxpr(jo.cross_entropy)(np.zeros((2, 3)), np.zeros(2, int)))

    @each_case
    def test_two_derivatives(self, case):
        (p, y), v = draw(case, 6), draw(case, 6, seed=1)[0]
        hard = hard_inputs(case) if case.edges else (p, y)

        def derivatives(p, y, hard):
            gradient = jax.grad(lambda p, y: case.loss(p, y).sum())
            first, turn = jax.jvp(lambda p: gradient(p, y), (p,), (v,))
            return first, sum(map(jnp.vdot, *map(jax.tree.leaves, (turn, v)))), gradient(*hard)

        first, second, at_hard = jax.jit(derivatives, compiler_options=QUICK)(p, y, hard)
        assert_close(first, oracle_gradient(case, p, y), case.rtol)
        assert_close(second, oracle_along(case, p, y, (v, still(y)), 2).sum(), 1e-4, 1e-5)
        # Autodiff subtracts terms of size 1, and of the size of a count, where the slopes avoid that.
        floor = 3e-7 + (6e-8 * hard[1] if case.function is jo.poisson_nll else 0)
        for found, exact in zip(*map(jax.tree.leaves, (at_hard, oracle_gradient(case, *hard))), strict=True):
            np.testing.assert_array_less(np.abs(found - exact), 1e-4 * np.abs(exact) + floor)

    def test_infinite_inputs_and_kinks(self):
        def gradients(xs):
            return [jax.grad(lambda x, fn=fn: fn(x).sum())(x) for (fn, *_), x in zip(KNOWN, xs, strict=True)]

        found = jax.jit(gradients, compiler_options=QUICK)([f32(x) for _, x, *_ in KNOWN])
        for gradient, (*_, exact) in zip(found, KNOWN, strict=True):
            assert_close(gradient, f32(exact), 5e-5, 1e-7)

    def test_minimize_still_has_no_derivative(self):
        assert np.isnan(jax.jacfwd(lambda t: jo.minimize(lambda w, _: (w - t) ** 2, 3.0, None).params)(1.0))
