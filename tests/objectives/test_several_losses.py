"""A classifier head and a variance-predicting head, each with its own missing labels, and a term of the model's own."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jaxobj as jo
from tests.compare import assert_close
from tests.scale.meshes import each_axis_type, mesh_of, sharded

pytestmark = pytest.mark.usefixtures("quick_compiles")

rng = np.random.default_rng(0)
N = 92
X = rng.normal(size=(N, 3)).astype(np.float32)
KIND = np.where(rng.random(N) < np.linspace(-0.4, 1, N), rng.integers(4, size=N), -1).astype(np.int32)
PRICE = np.where(rng.random(N) < 0.3, X[:, 0] + rng.normal(size=N), np.nan).astype(np.float32)
ROWS = {"x": X, "kind": KIND, "price": PRICE, "weight": rng.random(N, np.float32)}
PARAMS = {"w": rng.normal(size=(3, 5)).astype(np.float32), "kernel": rng.normal(size=(5, 6)).astype(np.float32) / 3}
LOSSES = {"price": jo.gaussian_nll, "kind": jo.cross_entropy, "activity": lambda p, _: p}
each_reduction = pytest.mark.parametrize("reduction", ["mean", "sum"])


def model(p, x, head=False):
    hidden = jnp.tanh(x @ p["w"])
    out = hidden @ p["kernel"]
    kind = jo.LinearHead(hidden, p["kernel"][:, :4]) if head else out[:, :4]
    return {"kind": kind, "price": (out[:, 4], out[:, 5]), "activity": (hidden**2).sum(1)}


def unpack(b):
    masks = {"kind": b["kind"] >= 0, "price": b["price"] == b["price"]}
    return jo.Batch(b["x"], {"kind": b["kind"], "price": b["price"]}, masks, {"price": b["weight"]})


def ours(reduction="mean", scale=0.5, **options):
    scales = {"price": scale, "activity": -0.1}
    return jo.objective(model, LOSSES, scale=scales, unpack=unpack, penalty=jo.l2(0.1), reduction=reduction, **options)


def per_row(p):
    out, has_kind, has_price = model(p, X), KIND >= 0, PRICE == PRICE
    kind = optax.softmax_cross_entropy_with_integer_labels(out["kind"], KIND * has_kind)
    price = -jax.scipy.stats.norm.logpdf(np.nan_to_num(PRICE), out["price"][0], jnp.exp(out["price"][1]))
    return {
        "kind": (kind, has_kind),
        "price": (price, has_price * ROWS["weight"]),
        "activity": (out["activity"], np.ones(N)),
    }


def by_hand(p, scale, reduction):
    losses = {k: (x * w).sum() / (w.sum() if reduction == "mean" else 1) for k, (x, w) in per_row(p).items()}
    penalty = 0.1 * sum((w**2).sum() for w in p.values())
    return losses["kind"] + scale * losses["price"] - 0.1 * losses["activity"] + penalty, losses


def everything(fn):
    """The value and each term, with their derivatives in the parameters and the scale."""
    return lambda p, *args: (fn(p, 0.5, *args), jax.jacrev(fn, (0, 1))(p, 0.5, *args))


def through(wrap, reduction, keywords=(), **options):
    def fn(p, scale, rows):
        objective = wrap(ours(reduction, scale, **options))
        terms = objective.terms(p, rows, **dict(keywords))
        return objective.total(terms), terms.losses

    return fn


WRAPS = {"whole": lambda x: x, "chunked": lambda x: jo.chunked(x, 5)}
each_wrap = pytest.mark.parametrize("wrap", WRAPS.values(), ids=WRAPS)


def expected(reduction):
    return jax.jit(everything(by_hand), static_argnums=1)(PARAMS, reduction)


@each_wrap
@pytest.mark.parametrize("reduction, head", [("mean", False), ("sum", False), ("mean", True)])
def test_value_terms_and_gradients(wrap, reduction, head):
    assert_close(jax.jit(everything(through(wrap, reduction, {"head": head})))(PARAMS, ROWS), expected(reduction))


@each_wrap
def test_weights_and_second_derivatives(wrap):
    weights = {name: w.sum() for name, (_, w) in per_row(PARAMS).items()}
    assert_close(wrap(ours()).terms(PARAMS, ROWS).weight, weights)
    assert_close(
        *(
            jax.jit(jax.hessian(f))(PARAMS)
            for f in (lambda p: wrap(ours())(p, ROWS), lambda p: by_hand(p, 0.5, "mean")[0])
        ),
        1e-4,
    )


@each_wrap
@each_axis_type
def test_sharded(wrap, axis_type):
    right = expected("mean")
    with jax.set_mesh(mesh_of(axis_type)):
        found = jax.jit(jax.value_and_grad(through(wrap, "mean"), (0, 1), has_aux=True))(
            PARAMS, 0.5, sharded(ROWS, P("d"))
        )
    assert_close(found, (right[0], right[1][0]))


@each_wrap
@each_reduction
def test_shard_map(wrap, reduction):
    def on_device(p, rows):
        both = jax.value_and_grad(through(wrap, reduction, axis_name="d"), (0, 1), has_aux=True)
        return jax.lax.pmean(both(p, 0.5, rows), "d")

    right = expected(reduction)
    with jax.set_mesh(mesh_of(jax.sharding.AxisType.Explicit)):
        found = jax.jit(jax.shard_map(on_device, in_specs=(P(), P("d")), out_specs=P()))(PARAMS, sharded(ROWS, P("d")))
    assert_close(found, (right[0], right[1][0]))


def test_chunks_form_one_gradient():
    def products(objective):
        return jax.jit(jax.value_and_grad(objective)).lower(PARAMS, ROWS).as_text().count("dot_general")

    assert products(jo.chunked(ours(), 23)) == products(ours())


@each_wrap
def test_padding_that_every_loss_masks_may_hold_anything(wrap):
    losses, live = {"a": jo.squared_error, "b": jo.squared_error}, np.arange(6) < 5
    objective = wrap(jo.objective(lambda w, x: {"a": w * x, "b": w * x[:, 0]}, losses))
    x = np.where(live[:, None], np.ones((6, 2)), np.nan)
    for mask in live, {"a": live[:, None] & [True, False], "b": np.arange(6) < 2}:
        assert_close(jax.value_and_grad(objective)(1.0, jo.Batch(x, {"a": 0 * x, "b": 3 * x[:, 0]}, mask)), (5, -2))


def test_fit_minimize_and_evaluate_agree():
    objective, rows = ours(), ROWS | {"name": [f"row {i}" for i in range(N)]}
    solved = jo.minimize(objective, PARAMS, rows)
    assert_close(solved.value, by_hand(solved.params, 0.5, "mean")[0])
    pieces = [{key: x[i : i + 23] for key, x in rows.items()} for i in range(0, N, 23)]
    nearby = jax.tree.map(lambda x: 1.1 * x, solved.params)
    for wrap, data, size in (WRAPS["whole"], rows, 25), (WRAPS["chunked"], pieces, None):
        sgd = optax.sgd(optax.cosine_decay_schedule(0.03, 4000))
        assert_close(
            jo.fit(wrap(objective), nearby, data, sgd, epochs=1000, batch_size=size).params, solved.params, 5e-3
        )


@each_wrap
def test_evaluate(wrap):
    pieces = [jax.tree.map(lambda x, i=i: x[i : i + 10], ROWS) for i in range(0, N, 10)]
    found = jo.evaluate(wrap(ours()), PARAMS, pieces, metrics={"kind": {"accuracy": jo.accuracy}}, head=True)
    rows = {name: (np.asarray(x, float), w) for name, (x, w) in per_row(PARAMS).items()}
    rows["accuracy"] = model(PARAMS, X)["kind"].argmax(1) == KIND, KIND >= 0
    means = {name: np.average(x, weights=w) for name, (x, w) in rows.items()}
    influence = {name: w * (x - means[name]) / w.sum() for name, (x, w) in rows.items()}
    for name, own in (found.losses | found.metrics["kind"]).items():
        n = np.count_nonzero(rows[name][1])
        assert_close(
            own[:4], (means[name], np.sqrt((influence[name] ** 2).sum() * n / (n - 1)), n, rows[name][1].sum())
        )
    mean, joint = (x["kind"] + 0.5 * x["price"] - 0.1 * x["activity"] for x in (means, influence))
    assert_close(found[:3], (mean, joint.std(ddof=1) * N**0.5, N))
    assert repr(pickle.loads(pickle.dumps(found))) == repr(found) and "accuracy" in repr(found)


def test_losses_with_different_rows_have_no_joint_standard_error():
    objective = jo.objective(lambda _, x: {"a": x, "b": x[:2]}, dict.fromkeys("ab", LOSSES["activity"]))
    found = jo.evaluate(objective, None, (np.arange(4.0), None))
    assert_close((found.mean, found.losses["b"][:3]), (2, (0.5, 0.5, 2)))
    assert np.isnan(found.standard_error)


def test_repr():
    assert repr(ours()) == (
        "objective(model, {'price': gaussian_nll, 'kind': cross_entropy, 'activity': <lambda>}, "
        "scale={'price': 0.5, 'kind': 1, 'activity': -0.1}, penalty=l2(0.1), unpack=unpack)"
    )


BATCH = unpack(ROWS)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: jo.objective(model, LOSSES, scale={"prise": 1}), "'prise' in scale"),
        (lambda: jo.objective(model, jo.huber, scale={"price": 1}), "several losses"),
        (lambda: jo.objective(model, {}), "dict by name"),
        (lambda: ours(scale=np.nan), "finite"),
        (lambda: ours(scale=[1, 2]), "scalar"),
        (lambda: ours()(PARAMS, BATCH._replace(targets=KIND)), "must be a dict"),
        (lambda: ours()(PARAMS, BATCH._replace(targets={"kind": KIND})), "(?s)target is None.*loss 'price'"),
        (lambda: ours()(PARAMS, BATCH._replace(targets=BATCH.targets | {"x": X})), "'x' in the targets"),
        (lambda: ours()(PARAMS, BATCH._replace(mask={"kinds": KIND >= 0})), "'kinds' in mask"),
        (lambda: jo.chunked(ours(), 9)(PARAMS, BATCH._replace(mask=None)), "(?s)labels must be.*loss 'kind'"),
        (lambda: jo.objective(model, LOSSES | {"more": jo.huber})(PARAMS, BATCH), "nothing for the loss 'more'"),
        (lambda: jo.objective(model, {"kind": jo.huber})(PARAMS, (X, {})), "in the model's output"),
        (lambda: jo.objective(jnp.dot, jo.huber)(X[0], jo.Batch(X, PRICE, BATCH.mask)), "has one loss"),
        (lambda: jo.accumulate(optax.sgd(1), ours(), 2), "chunked"),
        (lambda: jo.evaluate(ours(), PARAMS, ROWS, metrics={"accuracy": jo.accuracy}), "'accuracy' in metrics"),
        (lambda: jo.evaluate(ours(), PARAMS, ROWS, metrics={"kind": jo.accuracy}), "metrics must hold"),
    ],
)
def test_misuse_raises(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
