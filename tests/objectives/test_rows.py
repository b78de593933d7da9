"""A batch means the same to every function, however it is held."""

import array
import collections
import datetime
import tracemalloc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars
import pyarrow
import pytest
import scipy.sparse
from jax.experimental import sparse

import jaxobj as jo
from tests.compare import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")

LINEAR = jo.objective(lambda w, x: x @ w, jo.squared_error)
SLOPE = jo.objective(jnp.multiply, jo.squared_error)
TRUE, W, STILL = np.array([1.0, 2, 3]), jnp.ones(3), optax.sgd(0.0)
X = np.eye(3)[np.arange(30) % 3]
Y, MASK = X @ TRUE, np.arange(30) > 2
SPOILT = np.where(MASK[:, None], X, np.nan)


class Tensor:
    """What any library's array has."""

    def __init__(self, x):
        self.x = x

    def __array__(self, dtype=None, copy=None):
        return self.x


DENSE = {
    "list": lambda x: x.tolist(),
    "list of tuples": lambda x: [tuple(row) if x.ndim > 1 else row for row in x.tolist()],
    "list with None": lambda x: np.where(np.isnan(x), None, x).tolist(),
    "table": lambda x: pd.DataFrame(x) if x.ndim > 1 else pd.Series(x),
    "nullable table": lambda x: (pd.DataFrame(x) if x.ndim > 1 else pd.Series(x)).convert_dtypes(),
    "objects": lambda x: np.where(np.isnan(x), np.array(pd.NA), x.astype(object)),
    "tensor": Tensor,
    "big-endian": lambda x: x.astype(">f4"),
    "long double": lambda x: x.astype(np.longdouble),
}
SPARSE = {
    "csr": scipy.sparse.csr_array,
    "csc matrix": scipy.sparse.csc_matrix,
    "BCOO": lambda x: sparse.BCOO.from_scipy_sparse(scipy.sparse.coo_array(x)),
    "batched BCOO": lambda x: sparse.BCOO.fromdense(x, n_batch=1),
    "BCSR": sparse.BCSR.fromdense,
}


@pytest.mark.parametrize("name", DENSE | SPARSE)
def test_every_function_finds_the_same(name):
    batch = jo.Batch((DENSE | SPARSE)[name](SPOILT), DENSE.get(name, np.asarray)(np.where(MASK, Y, np.nan)), MASK)
    value, gradient = 5 / 3, (1 - TRUE) * 2 / 3
    LINEAR(W, jo.Batch(*jax.tree.map(np.float32, (SPOILT, Y)), MASK))  # JAX could take other bytes for these.
    for objective in [LINEAR] + [jo.chunked(LINEAR, 7)] * (name in DENSE):
        assert_close(jax.value_and_grad(objective)(W, batch), (value, gradient))
    assert_close([jo.evaluate(LINEAR, W, batch).mean, jo.fit(LINEAR, W, [batch], STILL).history[0]], [value] * 2)
    assert_close(jo.minimize(LINEAR, W, batch).params, TRUE)
    for size in 7, 32:
        assert_close(jo.fit(LINEAR, W, batch, optax.sgd(0.5), epochs=60, batch_size=size).params, TRUE)


@pytest.mark.parametrize("make", [polars.DataFrame, pyarrow.table])
def test_other_libraries_tables(make):
    table = make({"a": [None, 1.0, 2], "b": [True, False, True], "c": [0, 1, 2]})
    assert_close(jax.grad(LINEAR)(W, jo.Batch(table, np.zeros(3), [0, 1, 1])), np.array([12, 5, 12]))
    with pytest.raises(TypeError, match="'day'"):
        LINEAR(W[:2], (make({"a": [1.0], "day": [datetime.date(2020, 1, 1)]}), np.zeros(1)))


def test_pytorch_tensors():
    torch = pytest.importorskip("torch")
    x = torch.tensor(SPOILT, dtype=torch.bfloat16, requires_grad=True)
    assert_close(jax.grad(LINEAR)(W, jo.Batch(x, torch.tensor(Y), torch.tensor(MASK))), (1 - TRUE) * 2 / 3)
    with pytest.raises(TypeError, match="sparse Tensor"):
        LINEAR(W, (torch.tensor(X).to_sparse(), Y))


@pytest.mark.parametrize("column", [range(8), array.array("d", range(8)), collections.deque(range(8))])
def test_other_sequences_and_a_plain_function(column):
    plain = jo.penalized(lambda w, batch: ((w * batch[0] - batch[1]) ** 2).mean(), None)
    for objective in SLOPE, plain:
        fit = jo.fit(objective, 0.0, (column, list(range(0, 16, 2))), optax.sgd(0.01), epochs=40, batch_size=3)
        assert_close(fit.params, 2)


def test_big_endian_arrays_anywhere():
    scaled = jo.objective(lambda w, x, k: w * x * k, jo.squared_error, penalty=jo.l2(1.0))
    for dtype in "<f4", ">f4", ">f8":
        one, three = np.ones(1, dtype), np.full(1, 3, dtype)
        assert jo.squared_error(one, three)[0] == 4 and jo.l1(1.0)(three) == 3
        assert jo.reduce_loss(optax.squared_error, one, three, weight=three, reduction="sum") == 12
        assert jo.fit(scaled, one, (one, one), STILL, model_kwargs={"k": three}).history[0] == 5
        assert jo.evaluate(scaled, one, (one, one), k=three).mean == 4
        assert scaled(one, (jnp.ones(1), one), k=three) == 5


def test_sparse_rows_of_any_length_are_shuffled_as_dense_ones_in_little_memory():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, 3)) * (rng.random((50, 3)) < 0.4)
    wide = scipy.sparse.hstack([x, scipy.sparse.csr_array((50, 10**6))], "csr")
    dense = jo.fit(LINEAR, jnp.zeros(3), (x, x @ TRUE), optax.sgd(0.1), epochs=2, batch_size=8)
    tracemalloc.start()
    found = jo.fit(LINEAR, jnp.zeros(10**6 + 3), (wide, x @ TRUE), optax.sgd(0.1), epochs=2, batch_size=8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_close((found.params[:3], found.history), dense[:2])
    assert peak < 50 * 10**6


def test_a_stream_of_sparse_batches_needs_few_programs():
    model = chex.assert_max_traces(lambda w, x: x @ w, n=2)
    batches = [(scipy.sparse.csr_array(X * (np.arange(30) < n)[:, None]), 0 * Y) for n in range(1, 31)]
    assert_close(jo.evaluate(jo.objective(model, jo.squared_error), W, batches).mean, 15.5 / 30)
    assert jo.fit(LINEAR, W, (scipy.sparse.csr_array((30, 3)), 0 * Y + 2), STILL, batch_size=16).history.tolist() == [
        4,
        4,
    ]


def test_a_keyword_for_each_row_stays_in_step_or_raises():
    rng = np.random.default_rng(0)
    x, exposure = rng.normal(size=40), rng.uniform(1, 30, 40)
    data = x, exposure * np.exp(0.5 * x)
    objective = jo.objective(lambda w, x, exposure: w * x + jnp.log(exposure), jo.poisson_nll)
    for keywords in {"exposure": exposure}, {"exposure": pd.Series(exposure)}:
        assert_close(
            jo.fit(objective, 0.0, data, optax.sgd(0.03), epochs=99, batch_size=40, model_kwargs=keywords)[0], 0.5
        )
    with pytest.raises((TypeError, ValueError), match="for each row goes in the inputs"):
        jo.fit(objective, 0.0, data, STILL, model_kwargs=keywords)
    foreign = jo.objective(lambda w, x, exposure: w * x * exposure, lambda p, y: (p - y) ** 2)
    for call in (
        lambda: jo.fit(foreign, 0.0, data, STILL, batch_size=1, model_kwargs=keywords),
        lambda: jo.chunked(foreign, 1)(0.0, data, exposure=exposure),
    ):
        with pytest.raises(ValueError, match="broadcast by accident"):
            call()


def test_a_short_batch_is_not_padded():
    centred = jo.objective(lambda w, x: w * (x - x.mean()), jo.squared_error)
    x = np.arange(7.0) ** 2
    batches = [(x[:4], np.zeros(4)), (x[4:], np.zeros(3))]
    assert_close(jo.evaluate(centred, 1.0, batches).mean, (4 * x[:4].var() + 3 * x[4:].var()) / 7)
    counting = jo.objective(lambda w, x: w + 0 * x + len(x), jo.absolute_error)
    assert jo.fit(counting, 0.0, (x, 0 * x), STILL, epochs=500, batch_size=3).history.tolist() == [3, 3, 1] * 500


@pytest.mark.parametrize("features", [4, 5])
@pytest.mark.parametrize("spoilt", [slice(None), slice(1)])
def test_infinite_padding_whatever_the_shape(features, spoilt):
    mask, x = np.arange(5) < np.array([[5], [2], [0]]), np.ones((3, 5, features))
    x[~mask, spoilt] = -np.inf
    assert_close(
        jax.grad(LINEAR)(jnp.ones(features), jo.Batch(x, np.zeros((3, 5)), mask)), np.full(features, 2 * features)
    )


def test_with_jit_disabled():
    with jax.disable_jit():
        assert_close(jax.grad(LINEAR)(W, jo.Batch(SPOILT, Y, MASK)), (1 - TRUE) * 2 / 3)


EVERY_WAY = [
    lambda batch: jax.grad(SLOPE)(1.0, batch),
    lambda batch: jo.chunked(SLOPE, 2)(1.0, batch),
    lambda batch: jo.fit(SLOPE, 1.0, batch, STILL),
    lambda batch: jo.fit(SLOPE, 1.0, [batch], STILL),
    lambda batch: jo.evaluate(SLOPE, 1.0, batch),
    lambda batch: jo.minimize(SLOPE, 1.0, batch),
]
COLUMN, TIMES = pd.Series([1.0, 2, 3, 4]), np.linspace(1e9, 1e9 + 10, 4)


@pytest.mark.parametrize(
    "batch, message",
    [
        ((COLUMN, COLUMN[::-1]), "different orders"),
        (jo.Batch({"a": COLUMN}, COLUMN, weight=COLUMN[::-1]), "different orders"),
        ((TIMES, COLUMN), "Centre it.*x64"),
        ((TIMES.reshape(2, 2), np.ones((2, 2))), "Centre it"),
        ((scipy.sparse.csr_array(TIMES[:, None]), COLUMN), "Centre it"),
        ((np.arange(4).astype("m8[s]"), COLUMN), "timedelta"),
        (jo.Batch(tuple(COLUMN.where(COLUMN > 1)), COLUMN, COLUMN > 1), "np.stack"),
        ((COLUMN, TIMES), "targets runs only"),
        ((TIMES.astype(int), COLUMN), "Centre it"),
        (jo.Batch(np.c_[COLUMN, [0, *TIMES[1:]]], COLUMN, COLUMN > 1), "Column 1 of inputs"),
        ((pd.DataFrame({"a": COLUMN, "town": list("abcd")}), COLUMN), "'town' of inputs holds text"),
        ((pd.DataFrame({"day": pd.date_range("2020", periods=4)}), COLUMN), "'day'.*datetime"),
        ((COLUMN, ["1", "0", "1", "1"]), "targets holds text"),
        ((COLUMN, pd.Series(list("abab"), dtype="category")), "targets holds text"),
        (([[1.0], [1.0, 2.0]], [1, 2]), "different lengths"),
        ((COLUMN, scipy.sparse.eye_array(4)), "targets is a sparse"),
    ],
)
def test_every_function_refuses_the_same(batch, message):
    for call in EVERY_WAY:
        with pytest.raises((TypeError, ValueError), match=message):
            call(batch)


def test_what_only_looks_like_those_is_taken():
    assert SLOPE(1.0, (COLUMN, pd.Series([1.0, 2, 3, 4], [9, 7, 8, 6]))) == 0
    labels = pd.Series([0, 1, 1, 1])
    assert_close(SLOPE(0.0, jo.Batch(COLUMN, labels, weight=(1 / labels.value_counts())[labels])), 0.5)
    for x in np.full(4, 1e9 + 0.1), np.arange(2000, 2004), 1 - np.logspace(-12, -9, 4), 3 + np.arange(4) * 4e-16:
        assert SLOPE(0.0, (x, np.ones(4))) == 1
    with jax.enable_x64():
        assert_close(jo.objective(lambda w, x: w * (x - 1e9), jo.absolute_error)(1.0, (TIMES, np.zeros(4))), 5)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: jo.squared_error(COLUMN, COLUMN[::-1]), "index"),
        (lambda: jo.reduce_loss(jo.huber, COLUMN, COLUMN, mask=COLUMN[::-1] > 1), "index"),
        (lambda: jo.huber(pd.DataFrame(X), pd.DataFrame(X)[[2, 1, 0]]), "columns"),
        (lambda: jo.minimize(SLOPE, 1.0, (COLUMN, COLUMN), offset=COLUMN[::-1]), "index"),
        (lambda: jo.evaluate(LINEAR, W, [(pd.DataFrame(X)[order], Y) for order in ([0, 1, 2], [2, 1, 0])]), "columns"),
        (lambda: jo.fit(SLOPE, 1.0, (COLUMN, COLUMN), STILL, model_kwargs={"offset": COLUMN[::-1]}), "index"),
        (lambda: jo.minimize(SLOPE, 1.0, (COLUMN, COLUMN), time=TIMES), "Centre it"),
        (lambda: jo.minimize(lambda w, batch: w * batch.sum(), 1.0, TIMES), "Centre it"),
        (lambda: LINEAR(W, jo.Batch(list(SPOILT), Y, MASK)), "np.stack"),
        (lambda: jo.chunked(LINEAR, 2)(W, (scipy.sparse.csr_array(X), Y)), "cannot cut a sparse"),
        (lambda: jo.fit(LINEAR, W, (list(X), Y), STILL), "np.stack"),
        (lambda: jo.fit(LINEAR, W, (list(np.eye(3)), TRUE), STILL, batch_size=2), "a list that could have"),
        (lambda: jo.fit(LINEAR, W, (tuple(map(tuple, X)), Y), STILL, batch_size=2), "a tuple that could have"),
        (lambda: jo.chunked(LINEAR, 2)(W, ([{"a": 1.0}] * 30, Y)), "a list that could have"),
        (lambda: jo.chunked(LINEAR, 2)(W, (collections.UserDict(x=X), Y)), "UserDict"),
        (
            lambda: jo.chunked(jo.objective(lambda w, x: x.ravel(), lambda p, y: p - y.ravel()), 5)(W, (X, X)),
            "keep the rows",
        ),
        (
            lambda: jo.objective(lambda w, x: w * x["a"], jo.huber)(1.0, (COLUMN.to_frame("a"), COLUMN)),
            "dict of its columns",
        ),
    ],
)
def test_rows_that_could_go_astray_raise(call, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        call()
