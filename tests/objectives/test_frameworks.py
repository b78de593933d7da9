"""Training steps with real models, and which of their arrays the default penalty takes."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.datasets import load_digits

import jaxobj as jo
from tests.compare import assert_close, needs_nnx

X, Y = load_digits(return_X_y=True)
BATCH = (X[:256] / 16).astype(np.float32), Y[:256]
KEY = jax.random.key(0)


def taken(params):
    flags = jax.tree.leaves_with_path(jo.weights(params))
    return {jax.tree_util.keystr(path, simple=True, separator="/") for path, flag in flags if flag}


def train(model, params, stats):
    """Forty steps that must cut the loss, make exact zeros, and move the batch statistics."""
    objective = jo.objective(model, jo.cross_entropy, penalty=jo.l1(1e-3), has_aux=True)
    optimizer = jo.proximal(optax.adam(2e-2), objective)

    @jax.jit
    def step(params, state, stats, key):
        (value, stats), grads = jax.value_and_grad(objective, has_aux=True)(params, BATCH, stats=stats, key=key)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, stats, value

    state, first, values = optimizer.init(params), stats, []
    for key in jax.random.split(KEY, 40):
        params, state, stats, value = step(params, state, stats, key)
        values.append(value)
    assert values[-1] < values[0] / 4
    assert sum((w == 0).sum() for w in jax.tree.leaves(params)) > 100
    assert not np.array_equal(jax.tree.leaves(first)[-1], jax.tree.leaves(stats)[-1])


def test_linen():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = nn.BatchNorm(use_running_average=False, name="first")(nn.Dense(32)(x))
            return nn.Dense(10)(nn.Dropout(0.1, deterministic=False)(nn.relu(x)))

    def model(params, x, stats, key):
        return Net().apply({"params": params, **stats}, x, rngs={"dropout": key}, mutable=["batch_stats"])

    variables = Net().init(KEY, BATCH[0])
    assert taken(variables) == {"params/Dense_0/kernel", "params/Dense_1/kernel"}
    train(model, variables["params"], {"batch_stats": variables["batch_stats"]})


def test_linen_attention_stacks_and_partitioning():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            x = nn.MultiHeadDotProductAttention(2, name="attention")(nn.RMSNorm()(x))
            boxed = nn.with_partitioning(nn.initializers.ones, (None,))
            return nn.LayerNorm(scale_init=boxed, bias_init=boxed)(x), None

    stack = nn.scan(
        Block,
        variable_axes={"params": 0},
        split_rngs={"params": True},
        length=3,
        metadata_params={nn.PARTITION_NAME: None},
    )
    params = stack().init(KEY, jnp.ones((1, 5, 4)), None)["params"]
    assert taken(params) == {f"attention/{name}/kernel" for name in ("query", "key", "value", "out")}


@needs_nnx
def test_nnx_dropout_is_fresh_at_each_step_and_in_each_chunk():
    from flax import nnx

    def summed(net, x, **keywords):
        return net(x, **keywords).sum(1)

    objective, rngs, still = jo.objective(summed, jo.absolute_error), nnx.Rngs(0), optax.sgd(0.0)
    batch = np.tile(BATCH[0][:1], (4, 1)), np.zeros(4)
    for own, keywords in (rngs, {}), (None, {"rngs": rngs}):
        net = nnx.Sequential(nnx.Linear(64, 32, rngs=rngs), nnx.Dropout(0.5, rngs=own))
        assert len(set(jo.fit(objective, net, batch, still, epochs=3, model_kwargs=keywords).history)) == 3
        assert jo.evaluate(jo.chunked(objective, 1), net, batch, **keywords).standard_error > 0
    first = jo.fit(objective, nnx.Sequential(net.layers[0], nnx.Dropout(0.5, rngs=rngs)), batch, still)
    assert jo.fit(objective, first.params, batch, still).history[0] != first.history[0]


@needs_nnx
def test_nnx_state_under_chunked_moves_or_raises():
    from flax import nnx

    objective = jo.chunked(jo.objective(lambda net, x: net(x), jo.cross_entropy), 64)
    rngs = nnx.Rngs(0)
    net = nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), nnx.Linear(64, 10, rngs=rngs))
    for step in nnx.value_and_grad(objective), nnx.jit(nnx.value_and_grad(objective)):
        assert len({float(step(net, BATCH)[0]) for _ in range(3)}) == 3
    with pytest.raises(Exception, match="repeat the same noise"):
        jax.jit(lambda batch: objective(net, batch))(BATCH)
    net.eval()
    assert_close(objective(net, BATCH), optax.softmax_cross_entropy_with_integer_labels(net(BATCH[0]), BATCH[1]).mean())
    net = nnx.Sequential(net, nnx.BatchNorm(10, rngs=rngs))
    with pytest.raises(ValueError, match="BatchNorm"):
        nnx.value_and_grad(objective)(net, BATCH)
    net.eval()
    assert objective(net, BATCH) == objective(net, BATCH)


@needs_nnx
def test_nnx():
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, rngs):
            self.hidden, self.out = nnx.Linear(64, 32, rngs=rngs), nnx.Linear(32, 10, rngs=rngs)
            self.middle, self.dropout = nnx.BatchNorm(32, rngs=rngs), nnx.Dropout(0.1)

        def __call__(self, x, key):
            return self.out(self.dropout(nnx.relu(self.middle(self.hidden(x))), rngs=nnx.Rngs(key)))

    def model(params, x, stats, key):
        net = nnx.merge(graph, params, stats, copy=True)
        return net(x, key), nnx.state(net, nnx.BatchStat)

    net = Net(nnx.Rngs(0))
    graph, params, stats = nnx.split(net, nnx.Param, nnx.BatchStat)
    for tree in params, nnx.state(net), net:
        assert taken(tree) == {"hidden/kernel/value", "out/kernel/value"}
    assert jo.l2(1, select="*/kernel")(params) == jo.l2(1, select="*/kernel/value")(params) == jo.l2(1)(params)
    assert taken(nnx.state(nnx.LoRA(4, 2, 4, rngs=nnx.Rngs(0)))) == {"lora_a/value", "lora_b/value"}
    train(model, params, stats)


class EquinoxNet(eqx.Module):
    hidden: eqx.nn.Linear
    middle: eqx.nn.BatchNorm
    dropout: eqx.nn.Dropout
    out: eqx.nn.Linear

    def __init__(self):
        self.hidden, self.out = eqx.nn.Linear(64, 32, key=KEY), eqx.nn.Linear(32, 10, key=KEY)
        self.middle, self.dropout = eqx.nn.BatchNorm(32, "rows", mode="batch"), eqx.nn.Dropout(0.1)

    def __call__(self, x, stats, key):
        x, stats = self.middle(self.hidden(x), stats)
        return self.out(self.dropout(jax.nn.relu(x), key=key)), stats


def test_equinox():
    net, stats = eqx.nn.make_with_state(EquinoxNet)()
    params, static = eqx.partition(net, eqx.is_inexact_array)

    def model(params, x, stats, key):
        rows = jax.vmap(eqx.combine(params, static), (0, None, 0), (0, None), axis_name="rows")
        return rows(x, stats, jax.random.split(key, len(x)))

    assert taken(net) == taken(EquinoxNet()) == {"hidden/weight", "out/weight"}
    assert taken(stats) == set()
    train(model, params, stats)


def test_equinox_stacks_and_whole_modules():
    def block(key):
        return [eqx.nn.Conv2d(2, 3, 3, key=key), eqx.nn.LayerNorm((3, 3)), eqx.nn.GRUCell(2, 2, key=key)]

    class Own(eqx.nn.LayerNorm):
        pass

    assert taken([Own((3, 3)), eqx.nn.Linear(3, 1, key=KEY)]) == {"1/weight"}
    assert taken(eqx.filter_vmap(block)(jax.random.split(KEY, 2))) == {"0/weight", "2/weight_ih", "2/weight_hh"}
    mlp = eqx.nn.MLP(64, 10, 8, 1, key=KEY)
    assert jo.l1(1, select=jo.weights(mlp))(mlp) == jo.l1(1)(mlp)
    objective = jo.objective(lambda net, x: jax.vmap(net)(x), jo.cross_entropy, penalty=jo.l1(1e-3))
    fitted = jo.fit(objective, mlp, BATCH, jo.proximal(optax.adam(3e-2), objective), epochs=10).params
    solved = jo.minimize(objective, fitted, BATCH, max_steps=50).params
    assert objective(solved, BATCH) < objective(fitted, BATCH) < objective(mlp, BATCH) / 2
    np.testing.assert_allclose(jo.chunked(objective, 100)(mlp, BATCH), objective(mlp, BATCH), rtol=1e-5)
