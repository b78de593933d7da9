"""A user's own penalty is honoured or refused."""

import jax
import jax.numpy as jnp
import optax
import pytest

import jaxobj as jo
from jaxobj.penalties.kinds import L1, L2
from tests.compare import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")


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
