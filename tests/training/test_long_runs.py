"""Model state, validation, stopping and resuming."""

import pickle
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest

import jaxobj as jo
from tests.compare import assert_close, linear, needs_nnx
from tests.training import convnets

rng = np.random.default_rng(0)
X = rng.normal(size=(50, 3)).astype(np.float32)
BATCH = jo.Batch(X, X[:, 0] + 1, rng.random(50) < 0.7)
NOISY = jo.objective(
    lambda p, x, state, key: (linear(p, x) + jax.random.normal(key, x.shape[:1]) - state, 0.9 * state + 0.1 * x.mean()),
    jo.huber,
    penalty=jo.l1(0.05),
    has_aux=True,
)
START = {"w": jnp.ones(3, jnp.bfloat16), "b": 0.0}


def assert_same_bits(a, b):
    def bits(x):
        if not eqx.is_array_like(x):
            return x
        x = jax.random.key_data(x) if jnp.issubdtype(jnp.result_type(x), jax.dtypes.prng_key) else x
        return np.asarray(x).tolist()

    assert list(map(bits, jax.tree.leaves(a))) == list(map(bits, jax.tree.leaves(b)))


@pytest.mark.parametrize("name", ["linen", pytest.param("nnx", marks=needs_nnx), "equinox"])
def test_a_convnet_stops_early_and_survives_being_killed(name, tmp_path):
    job, seen = getattr(convnets, name)(), []

    def validate(fit):
        seen.append((fit, job.accuracy(fit)))
        return jo.STOP if seen[-1][1] > 0.955 and fit.epochs >= 4 else True

    unbroken = job.fit(epochs=30, on_epoch=validate)
    assert 4 <= unbroken.epochs == len(seen) < 30 and len(unbroken.history) == 9 * len(seen)
    command = [sys.executable, convnets.__file__, name, tmp_path]
    assert subprocess.run(command, capture_output=True).returncode == -9
    with ocp.StandardCheckpointer() as checkpointer:
        stored = eqx.combine(checkpointer.restore(tmp_path / "2", eqx.filter(seen[0][0], eqx.is_array_like)), unbroken)
    assert_same_bits(job.fit(stored, epochs=unbroken.epochs - stored.epochs), unbroken)


@pytest.mark.parametrize("source", ["arrays", "stream"])
@pytest.mark.parametrize("wrapped", ["proximal", "sam"])
def test_two_epochs_and_then_three_are_five(source, wrapped):
    adam = optax.adam(optax.linear_schedule(1e-2, 0, 20))
    optimizer = (
        jo.accumulate(jo.proximal(adam, NOISY), NOISY, 2) if wrapped == "proximal" else optax.contrib.sam(adam, adam, 3)
    )
    data = (
        BATCH if source == "arrays" else [jax.tree.map(lambda x, i=i: x[i : i + 15], BATCH) for i in range(0, 50, 15)]
    )
    options = {"model_kwargs": {"key": jax.random.key(1)}} | ({"batch_size": 15} if source == "arrays" else {})
    five, two = (
        jo.fit(NOISY, START, data, optimizer, epochs=n, key=jax.random.key(7), model_state=0.0, **options)
        for n in (5, 2)
    )
    two = pickle.loads(pickle.dumps(two))
    assert_same_bits(jo.fit(NOISY, two.params, data, optimizer, epochs=3, resume=two, **options), five)


def test_parameters_that_were_changed_before_resuming_stay_changed():
    line, still = jo.objective(linear, jo.squared_error), optax.sgd(0.0)
    first = jo.fit(line, START, BATCH, optax.sgd(1e-4))
    changed = first.params | {"w": first.params["w"].at[0].set(5)}
    second = jo.fit(line, changed, BATCH, still, resume=first)
    assert_same_bits(second.params, changed)
    assert second.position.held["1"][1] == first.position.held["1"][1] != 1


@pytest.mark.parametrize("rows", [1, 64])
def test_resuming_on_batches_of_another_size_keeps_the_rate(rows):
    line, sgd = jo.objective(jnp.multiply, jo.squared_error), optax.sgd(0.1)
    first = jo.fit(line, 0.0, iter([(np.ones(4), np.ones(4))] * 5), sgd)
    second = jo.fit(line, first.params, iter([(np.ones(rows), np.ones(rows))] * 5), sgd, resume=first)
    assert_close(second.params, 1 - 0.8**10)


def test_an_interrupt_leaves_what_on_epoch_has_seen():
    def loader():
        for i in range(3):
            if len(seen) == 2 and i == 1:
                raise KeyboardInterrupt
            yield BATCH

    seen, line, adam = [], jo.objective(linear, jo.squared_error), optax.adam(0.1)
    with pytest.raises(KeyboardInterrupt):
        jo.fit(
            line, START, type("Loader", (), {"__iter__": lambda _: loader()})(), adam, epochs=9, on_epoch=seen.append
        )
    for epochs, fit in enumerate(seen, 1):
        assert_same_bits(fit[:3], jo.fit(line, START, [BATCH] * 3, adam, epochs=epochs)[:3])


@needs_nnx
def test_an_nnx_module_trains_as_under_nnx_jit():
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.first = self.again = nnx.Linear(3, 3, rngs=rngs)
            self.norm, self.dropout = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)
            self.gain, self.shift = nnx.Variable(jnp.full(3, 2.0)), jnp.ones(3)

        def __call__(self, x):
            x = self.again(self.dropout(self.norm(self.first(x))))
            if sows:
                self.added = nnx.Intermediate(x)
            return x @ self.gain[...] + self.shift.sum()

    @nnx.jit
    def step(net, optimizer):
        def by_hand(net):
            return ((net(X) - X[:, 0]) ** 2).mean() + 0.1 * (net.first.kernel[...] ** 2).sum()

        optimizer.update(net, nnx.grad(by_hand)(net))

    objective = jo.objective(lambda net, x: net(x), jo.squared_error, penalty=jo.l2(0.1, select="first/kernel"))
    net, sows, decaying = Net(nnx.Rngs(0)), True, optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.01))
    found = jo.fit(objective, net, [(X, X[:, 0])], decaying, epochs=5).params
    solved = jo.minimize(objective, net, (X, X[:, 0]), max_steps=5).params
    optimizer, sows = nnx.Optimizer(net, decaying, wrt=nnx.Param), False
    for _ in range(5):
        step(net, optimizer)
    assert_close(*(nnx.state(x, nnx.Not(nnx.RngKey)) for x in (found, net)), atol=1e-6)
    for x in found, solved:
        assert x.first.kernel is x.again.kernel and x.gain[0] == 2 and x.shift[0] == 1


@needs_nnx
def test_dropout_is_fresh_when_the_model_copies_its_module():
    from flax import nnx

    net = nnx.Sequential(nnx.Linear(3, 9, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(1)))
    objective = jo.objective(lambda net, x: nnx.clone(net)(x).sum(1), jo.squared_error)
    assert len(set(jo.fit(objective, net, [BATCH], optax.sgd(0.0), epochs=4).history)) == 4


@pytest.mark.parametrize("name", ["linen", "equinox"])
def test_statistics_among_the_parameters_are_refused(name):
    job = getattr(convnets, name)()
    for train in jo.minimize, lambda *args: jo.fit(*args, convnets.ADAM):
        with pytest.raises(ValueError, match="model_state="):
            train(job.objective, {"params": job.params, "rest": job.options["model_state"]}, convnets.TRAIN)
