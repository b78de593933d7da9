"""However a batch is cut or spread, the value and gradient are the whole batch's."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import PartitionSpec as P

import jaxobj as jo
from tests.compare import assert_close, linear
from tests.scale.meshes import assert_gathers_nothing_large, each_axis_type, mesh_of, sharded

rng = np.random.default_rng(0)
N = 92
MASK = (rng.random((N, 5)) < np.linspace(0.1, 1, N)[:, None]) & (np.arange(N) // 23 != 1)[
    :, None
]  # One piece is empty.
X = np.where(MASK[..., None], rng.normal(size=(N, 5, 3)), np.nan).astype(np.float32)
BATCH = jo.Batch(X, np.where(MASK, rng.normal(size=(N, 5)), np.nan).astype(np.float32), MASK, rng.random(N, np.float32))
PARAMS = {"w": np.float32([1, -2, 0.5]), "b": np.float32(0.3)}
each_reduction = pytest.mark.parametrize("reduction", ["mean", "sum"])


def objective(reduction, **options):
    return jo.objective(linear, jo.squared_error, penalty=jo.l1(0.3) + jo.l2(0.1), reduction=reduction, **options)


def expected(reduction):
    x, y, weight = (X[MASK].astype(float), BATCH.targets[MASK], (BATCH.weight[:, None] * MASK)[MASK].astype(float))
    weight, w = weight / (weight.sum() if reduction == "mean" else 1), PARAMS["w"]
    r = x @ w + PARAMS["b"] - y
    gradient = {"w": 2 * (weight * r) @ x + 0.3 * np.sign(w) + 0.2 * w, "b": 2 * weight @ r}
    return weight @ r**2 + 0.3 * np.abs(w).sum() + 0.1 * w @ w, gradient


@each_reduction
@pytest.mark.parametrize("size", [1, 7, 16, 1000])
def test_chunked(reduction, size):
    chunks = jax.value_and_grad(jo.chunked(objective(reduction), size))
    assert_close(jax.jit(chunks)(PARAMS, BATCH), expected(reduction))
    if size == 7:
        assert_close(chunks(PARAMS, BATCH), expected(reduction))


def test_chunked_keeps_every_other_derivative():
    whole, chunks = objective("mean"), jo.chunked(objective("mean"), 10)

    def derivatives(f):
        def of_data(x, weight):
            return f(PARAMS, BATCH._replace(inputs=x, weight=weight))

        twice = jax.grad(lambda p: jax.grad(f)(p, BATCH)["w"].sum())(PARAMS)
        batched = jax.vmap(jax.grad(f), (None, 0))(
            PARAMS, jax.tree.map(lambda x: x.reshape(2, 46, *x.shape[1:]), BATCH)
        )
        through_jit = jax.grad(jax.jit(of_data), (0, 1))(X, BATCH.weight)
        return (
            jax.jvp(of_data, (X, BATCH.weight), (X, BATCH.weight**2)),
            jax.hessian(f)(PARAMS, BATCH),
            twice,
            batched,
            through_jit,
        )

    assert_close(*(jax.jit(derivatives, static_argnums=0)(f) for f in (chunks, whole)))


def test_the_gradient_of_many_chunks_keeps_its_digits():
    x, line = np.full(10**7, 0.7, np.float32), jo.chunked(jo.objective(jnp.multiply, jo.squared_error), 32)
    found = jax.jit(jax.value_and_grad(line))(1.0, (x, 0 * x))
    assert_close(found, (0.49, 0.98), 1e-6)
    x[5] = np.inf
    assert jax.jit(jax.grad(line))(1.0, (x[:999], np.zeros(999))) == np.inf


def test_minimize_on_chunks_large_enough_to_fuse():
    x = np.linspace(1, 2, 131072, dtype=np.float32)
    solution = jo.minimize(jo.chunked(jo.objective(jnp.multiply, jo.squared_error), 65536), 0.0, (x, 3 * x))
    assert solution.converged
    assert_close(solution.params, 3)


def test_chunked_memory_is_flat():
    network = jo.chunked(jo.objective(lambda p, x: jnp.tanh(x @ p[0]) @ p[1], jo.cross_entropy), 256)

    def temporary(rows):
        batch = jo.Batch(np.zeros((rows, 32), np.float32), np.zeros(rows, np.int32), np.ones(rows, bool))
        compiled = jax.jit(jax.grad(network)).lower([jnp.ones((32, 512)), jnp.ones((512, 10))], batch).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary(51_199) < 1.02 * temporary(5_119) < 5_119 * 512 * 4 / 3


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_each_chunk_gets_its_own_key(make_key):
    noise = jo.objective(
        lambda _, x, rngs: x + jax.random.normal(rngs["noise"], x.shape), lambda p, y: p, reduction="sum"
    )
    folds = [jax.random.normal(jax.random.fold_in(make_key(0), i), (4,)).sum() for i in range(3)]
    assert_close(jo.chunked(noise, 4)(None, (np.zeros(12), np.zeros(12)), rngs={"noise": make_key(0)}), sum(folds))


@each_reduction
@pytest.mark.parametrize("sparse", [False, True])
def test_accumulate(reduction, sparse):
    whole = objective(reduction)
    inner = jo.proximal(optax.sgd(0.5), whole) if sparse else optax.sgd(0.5)
    optimizer = jo.accumulate(inner, whole, 4)

    @jax.jit
    def step(state, piece):
        return optimizer.update(jax.grad(whole)(PARAMS, piece), state, PARAMS, weight=whole.terms(PARAMS, piece).weight)

    state, inner_state = optimizer.init(PARAMS), inner.init(PARAMS)
    for pieces in [(0, 23), (23, 46), (46, 50), (50, 92)], [(46, 50), (50, 92), (0, 23), (23, 46)]:
        for start, stop in pieces:
            updates, state = step(state, jax.tree.map(lambda x, rows=slice(start, stop): x[rows], BATCH))
            assert (start, stop) == pieces[-1] or not any(u.any() for u in jax.tree.leaves(updates))
        wanted, inner_state = inner.update(jax.tree.map(jnp.float32, expected(reduction)[1]), inner_state, PARAMS)
        assert_close(updates, wanted)


def test_accumulate_is_not_a_mean_of_means_and_sums_in_float32():
    mean = jo.objective(jnp.multiply, jo.squared_error, penalty=jo.l2(1.0, select="*"))
    optimizer, w = jo.accumulate(optax.identity(), mean, 2), jnp.zeros(())
    state = optimizer.init(w)
    for y in np.array([4.0]), np.zeros(3):
        updates, state = optimizer.update(jax.grad(mean)(w, (1.0, y)), state, w, weight=len(y))
    assert updates == -2
    for _ in range(2):  # Nothing live: only the penalty pulls.
        updates, state = optimizer.update(jnp.float32(6), state, w + 3, weight=0)
    assert updates == 6

    optimizer, w = jo.accumulate(optax.identity(), mean, 1000), jnp.ones(2, jnp.bfloat16)
    _, updates = jax.lax.scan(lambda s, _: optimizer.update(w, s, w, weight=1)[::-1], optimizer.init(w), length=1000)
    assert updates.dtype == jnp.bfloat16 and updates[-1].tolist() == [1, 1]


@each_reduction
@each_axis_type
@pytest.mark.parametrize("size", [None, 20])
def test_sharded_arrays_under_jit(reduction, axis_type, size):
    whole = objective(reduction)
    with jax.set_mesh(mesh_of(axis_type)):
        args = sharded(PARAMS, P()), sharded(BATCH, P("d"))
        compiled = jax.jit(jax.value_and_grad(jo.chunked(whole, size) if size else whole)).lower(*args).compile()
        assert_close(compiled(*args), expected(reduction))
    assert_gathers_nothing_large(compiled, 16)


@each_reduction
@pytest.mark.parametrize("size", [None, 10])
@pytest.mark.parametrize("how", ["shard_map", "shard_map unchecked", "shard_map varying", "pmap", "vmap"])
def test_named_axes(reduction, size, how):
    named = objective(reduction, axis_name="d")
    named = jo.chunked(named, size) if size else named

    def step(params, batch):
        params = jax.lax.pcast(params, "d", to="varying") if "varying" in how else params
        return jax.lax.pmean(jax.value_and_grad(named)(params, batch), "d")

    if how.startswith("shard_map"):
        with jax.set_mesh(mesh_of(jax.sharding.AxisType.Auto)):
            mapped = jax.shard_map(step, in_specs=(P(), P("d")), out_specs=P(), check_vma="unchecked" not in how)
            found = jax.jit(mapped)(PARAMS, BATCH)
    else:
        pieces = jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]), BATCH)
        found = getattr(jax, how)(step, in_axes=(None, 0), axis_name="d")(PARAMS, pieces)
        found = jax.tree.map(lambda x: np.asarray(x)[1], found)
    assert_close(found, expected(reduction))


@pytest.mark.parametrize("closed_over", [False, True])
def test_a_shared_scale_under_shard_map_with_an_empty_device(closed_over):
    def value(s, batch):
        if closed_over:
            return jo.objective(lambda _, x: x, lambda m, y: jo.gaussian_nll((m, s), y), axis_name="d")(None, batch)
        return jo.objective(lambda s, x: (x, s), jo.gaussian_nll, axis_name="d")(s, batch)

    with jax.set_mesh(mesh_of(jax.sharding.AxisType.Auto)):
        mapped = jax.jit(jax.shard_map(jax.grad(value), in_specs=(P(), P("d")), out_specs=P()))
        found = mapped(0.0, jo.Batch(np.zeros((N, 5)), BATCH.targets, MASK))
    assert_close(found, 1 - (BATCH.targets[MASK] ** 2).mean(), atol=1e-6)


def test_a_closed_over_batch_under_shard_map():
    with jax.set_mesh(mesh_of(jax.sharding.AxisType.Auto)):
        mapped = jax.shard_map(lambda p: jax.value_and_grad(objective("mean"))(p, BATCH), in_specs=P(), out_specs=P())
        assert_close(jax.jit(mapped)(PARAMS), expected("mean"))


@each_axis_type
@pytest.mark.parametrize("manual", [False, True])
def test_a_whole_sparse_accumulated_step_on_a_mesh(axis_type, manual):
    """Under jit the kernel is sharded too."""
    x, y = rng.normal(size=(2, 16, 4)).astype(np.float32), rng.integers(8, size=(2, 16))
    kernel = np.linspace(-1, 1, 32, dtype=np.float32).reshape(4, 8)

    def train(kernel, x, y, axis_name=None):
        penalty = jo.l1(0.3) + jo.group_lasso(0.1, axis=0)
        head = jo.objective(lambda w, x: jo.LinearHead(x, w), jo.cross_entropy, penalty=penalty, axis_name=axis_name)
        optimizer = jo.accumulate(jo.proximal(optax.adam(0.3), head), head, 2)
        state = optimizer.init(kernel)
        for i in 0, 1:
            updates, state = optimizer.update(jax.grad(head)(kernel, (x[i], y[i])), state, kernel, weight=16)
        return kernel + updates

    expected = jax.jit(train)(kernel, x, y)
    with jax.set_mesh(jax.make_mesh((2, 2), ("d", "m"), axis_types=(axis_type,) * 2)):
        specs = P() if manual else P(None, "m"), P(None, "d"), P(None, "d")
        mapped = jax.shard_map(lambda *args: train(*args, "d"), in_specs=specs, out_specs=P()) if manual else train
        assert_close(jax.jit(mapped)(*map(sharded, (kernel, x, y), specs)), expected)
    assert (expected == 0).any()


def test_two_processes():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.scale.worker", address]
    root = Path(__file__).parents[2]
    workers = [subprocess.Popen([*command, str(i)], stdout=subprocess.PIPE, text=True, cwd=root) for i in range(2)]
    try:
        outputs = [worker.communicate(timeout=180)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    value, gradient = expected("mean")
    for output in outputs:
        results = json.loads(output.splitlines()[-1])
        assert_close(np.array(results), np.array([[value, gradient["b"], *gradient["w"]]] * 3))


def test_misuse_raises():
    plain, whole = jo.penalized(lambda p, b: 0.0, jo.l1(1)), objective("mean")
    optimizer = jo.accumulate(optax.sgd(1), whole, 2)
    for call, message in [
        (lambda: jo.chunked(plain, 2), "total weight"),
        (lambda: jo.accumulate(optax.sgd(1), plain, 2), "total weight"),
        (lambda: jo.chunked(objective("mean", has_aux=True), 2), "aux"),
        (lambda: jo.chunked(whole, 0), "size"),
        (lambda: jo.chunked(whole, 2)(PARAMS, (X, X[:3])), "first axis"),
        (lambda: jo.chunked(jo.objective(linear, jo.hinge), 8)(PARAMS, BATCH), "labels must be"),
        (lambda: optimizer.update(PARAMS, optimizer.init(PARAMS), PARAMS), "weight="),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@each_axis_type
@pytest.mark.parametrize("size", [8, 6])
def test_fit_on_sharded_rows(axis_type, size):
    objective, data = jo.objective(jnp.multiply, jo.squared_error), (np.linspace(0, 1, 16), np.arange(16.0))
    alone = jo.fit(objective, 0.0, data, optax.sgd(0.1), batch_size=size)
    with jax.set_mesh(mesh_of(axis_type)):
        spread = jo.fit(objective, 0.0, sharded(data, jax.P("d")), optax.sgd(0.1), batch_size=size)
    assert_close(spread[:2], alone[:2])
