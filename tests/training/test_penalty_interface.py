"""The solver and `proximal` know a penalty only by its interface, and a user's own is honoured or refused."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize

import jaxobj as jo
from jaxobj.penalties.kinds import L1, L2, Kind
from jaxobj.penalties.summand import Summand
from tests.compare import assert_close
from tests.training.test_proximal import descend


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class AtLeastOne(Kind):
    """A kind that neither has heard of, with its kink away from zero."""

    name, stage = "at_least_one", 3

    def value(self, w):
        return 0 * w.sum()

    def prox(self, w, step):
        return jnp.maximum(w, 1)

    def residual(self, w, gradient):
        return jnp.where(w > 1, gradient, jnp.minimum(gradient, 0))

    def free(self, w):
        return w > 1

    def allowed(self, w, step, pull, nudge=None):
        return jnp.where((w > 1) | (pull * step > 0), step, 0)

    def stopped(self, w, moved):
        return jnp.maximum(moved, 1)


def test_a_bound_needs_no_change_to_either():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 6))
    y = x @ [3, 2, 0, -1, 1.5, 0.5] + rng.normal(size=40)
    expected = scipy.optimize.lsq_linear(x, y, (1, np.inf), "bvls").x
    objective = jo.objective(lambda w, x: x @ w, jo.squared_error, penalty=jo.Penalty((Summand(AtLeastOne(1.0)),)))
    solution = jo.minimize(objective, jnp.full(6, 1.2), (x, y))
    trained, _ = descend(objective, jo.proximal(optax.sgd(0.1), objective), jnp.full(6, 1.2), (x, y), 500)
    assert solution.converged and 0 < (expected == 1).sum() < 6
    for w in solution.params, trained:
        assert_close(w, expected)
        np.testing.assert_array_equal(w == 1, expected == 1)


def test_jit_cannot_take_one_kind_for_another():
    assert jax.tree.structure(L1(1.0)) != jax.tree.structure(L2(1.0))


class Doubled(jo.Penalty):
    def __call__(self, params):
        return 2 * super().__call__(params)


class Own:
    def __call__(self, w):
        return jnp.abs(w).sum()

    def prox(self, w, step):
        return w


def test_a_subclass_is_honoured():
    doubled, w = Doubled(jo.l2(0.5).summands), jnp.ones(1)
    assert [(doubled + jo.l1(1))(w), (jo.l1(1) + doubled)(w)] == [2, 2]
    objective = jo.objective(jnp.multiply, jo.squared_error, penalty=doubled)
    assert_close((objective(w, (w, 3 * w)), jo.minimize(objective, w, (w, 3 * w)).params[0]), (5, 1.5))
    with pytest.raises(ValueError, match="no proximal map"):
        doubled.prox(w, 1.0)


@pytest.mark.parametrize("penalty", [Own(), Doubled(jo.l1(1).summands), jo.l2(1) + Own()])
def test_proximal_refuses_a_prox_that_it_would_ignore(penalty):
    with pytest.raises(TypeError, match="prox of its own"):
        jo.proximal(optax.sgd(0.1), jo.objective(jnp.multiply, jo.squared_error, penalty=penalty))
