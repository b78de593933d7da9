"""However the data is cut, `fit` goes to the whole objective's minimiser."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.linear_model import ElasticNet

import jaxobj as jo
from tests.compare import assert_close, linear, zeros_for
from tests.scale.meshes import each_axis_type, mesh_of, sharded

pytestmark = pytest.mark.usefixtures("quick_compiles")

rng = np.random.default_rng(0)
N = 203
X = rng.normal(size=(N, 4)).astype(np.float32)
WEIGHT = np.where(np.arange(N) % 17 == 0, 12, 1).astype(np.float32)
Y = (X @ [1, -0.7, 0, 0] + (WEIGHT > 1) + 0.3 * rng.normal(size=N)).astype(np.float32)
MASK = (rng.random(N) < np.linspace(0, 1, N)) & (np.arange(N) >= 40)
BATCH = jo.Batch(np.where(MASK[:, None], X, np.nan), Y, MASK, WEIGHT)
TOTAL, START = WEIGHT[MASK].sum(), zeros_for(X)
ORACLE = ElasticNet(0.25, l1_ratio=0.6, tol=1e-10).fit(X[MASK].astype(float), Y[MASK], WEIGHT[MASK])
BEST = {"w": ORACLE.coef_, "b": ORACLE.intercept_}


def net(reduction):
    scale = TOTAL if reduction == "sum" else 1
    penalty = jo.elastic_net(l1=0.3 * scale, l2=0.1 * scale)
    return jo.objective(linear, jo.squared_error, penalty=penalty, reduction=reduction)


def cut(batch, ends):
    return [jax.tree.map(lambda x, rows=rows: x[rows], batch) for rows in np.split(np.arange(N), ends)]


class Shuffled:
    def __init__(self, batches):
        self.batches, self.rng = batches, np.random.default_rng(0)

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return (self.batches[i] for i in self.rng.permutation(len(self)))


WRAPPERS = {
    "alone": lambda sgd, objective: sgd,
    "proximal": jo.proximal,
    "accumulate": lambda sgd, objective: jo.accumulate(sgd, objective, 3),
    "both": lambda sgd, objective: jo.accumulate(jo.proximal(sgd, objective), objective, 3),
    "both, inside out": lambda sgd, objective: jo.proximal(jo.accumulate(sgd, objective, 3), objective),
    "MultiSteps": lambda sgd, objective: optax.MultiSteps(jo.proximal(sgd, objective), 3),
    "a wrapper that drops keywords": lambda sgd, objective: optax.conditionally_mask(
        jo.proximal(sgd, objective), lambda step: step >= 0
    ),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("reduction, size", [("mean", 1), ("mean", 67), ("sum", 29), ("mean", None), ("sum", None)])
def test_weights_and_masks(wrapper, reduction, size):
    objective, data = net(reduction), BATCH if size else Shuffled(cut(BATCH, [29, 58, 87, 116, 145, 174]))
    steps = -(-N // size) if size else len(data)
    updates = 1000 * (
        -(-steps // 3) if "accumulate" in wrapper or "both" in wrapper else steps / (1 + 2 * (wrapper == "MultiSteps"))
    )
    rate = 0.02 / (steps if reduction == "mean" else TOTAL)
    optimizer = WRAPPERS[wrapper](optax.sgd(optax.cosine_decay_schedule(3 * rate, updates)), objective)
    found = jo.fit(objective, START, data, optimizer, epochs=1000, batch_size=size).params
    assert_close(found, BEST, 0, 2e-3)
    if wrapper not in ("alone", "accumulate"):
        assert (found["w"] == 0).tolist() == (BEST["w"] == 0).tolist() == [False, False, True, True]


def test_batches_of_very_different_sizes_and_an_endless_iterator():
    objective, data = net("mean"), cut(BATCH, [199])
    optimizer = jo.proximal(optax.sgd(optax.cosine_decay_schedule(0.05, 2000)), objective)
    assert_close(jo.fit(objective, START, data, optimizer, epochs=1000).params, BEST, 0, 1e-3)
    assert_close(jo.fit(objective, START, iter(data * 1000), optimizer).params, BEST, 0, 1e-3)


ONES, FEW = np.ones(1024), np.arange(1024) % 103 == 0


@pytest.mark.parametrize(
    "loss, options, batch, right",
    [
        (jo.squared_error, {"reduction": "sum", "penalty": jo.l2(100, select="*")}, (ONES, 2 * ONES), 2048 / 1124),
        (jo.binary_cross_entropy, {}, jo.Batch(ONES, FEW, weight=np.where(FEW, 1014 / 10, 1)), 0),
        (jo.squared_error, {"penalty": jo.l2(1, select="*")}, jo.Batch(ONES, 2 * ONES, np.arange(1024) < 20), 1),
        (jo.squared_error, {"penalty": jo.l2(1, select="*")}, jo.Batch(ONES, ONES, ONES < 0), 0),
    ],
)
def test_closed_forms_under_adam(loss, options, batch, right):
    adam = optax.adam(optax.cosine_decay_schedule(0.02, 32 * 300))
    assert_close(
        jo.fit(jo.objective(jnp.multiply, loss, **options), 0.5, batch, adam, epochs=300).params, right, 0, 0.02
    )


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_accumulated_batches_are_one_larger_batch(reduction):
    objective, adam = net(reduction), optax.adam(0.1)
    start, sparse = {"w": jnp.full(4, 0.15), "b": 0.0}, jo.proximal(adam, objective)

    def trained(data, size, steps=None):
        optimizer = sparse if steps is None else jo.accumulate(sparse, objective, steps)
        return jo.fit(objective, start, data, optimizer, epochs=4, batch_size=size).params

    # In each, batches are left at the end of an epoch.
    assert_close(trained(BATCH, 29, 3), trained(BATCH, 87), 1e-4)
    assert_close([trained(BATCH, 120, 4), trained(cut(BATCH, [30, 60]), None, 4)], [trained(BATCH, N)] * 2, 1e-4)


def test_only_some_parameters_accumulate():
    objective, sgd = net("mean"), optax.sgd(optax.cosine_decay_schedule(0.02, 1500))
    parts = {
        "w": jo.accumulate(jo.proximal(sgd, objective), objective, 3),
        "b": optax.sgd(optax.cosine_decay_schedule(0.02, 3500)),
    }
    found = jo.fit(objective, START, BATCH, optax.partition(parts, {"w": "w", "b": "b"}), epochs=500)
    assert_close(found.params, BEST, 0, 2e-3)


def test_a_wrong_length_is_caught():
    class Loader(list):
        def __len__(self):
            return 5

    with pytest.raises(ValueError, match="an epoch had 2"):
        jo.fit(net("sum"), START, Loader(cut(BATCH, [100])), optax.sgd(0.0))


@each_axis_type
def test_sharded_and_chunked(axis_type):
    objective, sgd, batch = net("mean"), optax.sgd(0.05), jax.tree.map(lambda x: x[3:], BATCH)
    pieces = [jax.tree.map(lambda x, i=i: x[i : i + 100], batch) for i in (0, 100)]
    expected = [jo.fit(objective, START, data, sgd, epochs=3).params for data in (batch, pieces)]
    with jax.set_mesh(mesh_of(axis_type)):
        start = sharded(START, jax.P())
        for data, right in (sharded(batch, jax.P("d")), 0), (sharded(pieces, jax.P("d")), 1), (pieces, 1):
            assert_close(jo.fit(jo.chunked(objective, 24), start, data, sgd, epochs=3).params, expected[right])
