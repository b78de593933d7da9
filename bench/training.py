"""Whole training steps, penalties, optimizer wrappers and loops, against the same written by hand."""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxobj as jo
from bench.timing import OURS, Contender, Row, jitted, race

ADAM = optax.adam(1e-3)


def _network(widths: list[int], rows: int):
    rng = np.random.default_rng(0)
    shapes = itertools.pairwise(widths)
    params = [{"w": rng.standard_normal(s, np.float32) / s[0] ** 0.5, "b": np.zeros(s[1], np.float32)} for s in shapes]
    x, y = (rng.standard_normal((rows, widths[0]), np.float32), rng.integers(widths[-1], size=rows, dtype=np.int32))
    return jax.device_put((params, jo.Batch(x, y, rng.random(rows) < 0.8)))


def _model(params, x):
    for layer in params[:-1]:
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


def _summed(fn):
    return lambda params: sum(fn(layer["w"]).sum() for layer in params) * 1e-4


def _by_hand(params, batch):
    values = optax.softmax_cross_entropy_with_integer_labels(_model(params, batch[0]), batch[1])
    return values.mean(where=batch[2] if len(batch) > 2 else None) + _summed(jnp.abs)(params)


OBJECTIVE = jo.objective(_model, jo.cross_entropy, penalty=jo.l1(1e-4))


def _step(objective, optimizer, **extra):
    def step(params, state, batch):
        value, grads = jax.value_and_grad(objective)(params, batch)
        updates, state = optimizer.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state, value

    return step


def _thresholded(params, state, batch):
    """The usual recipe for zeros, which is cheaper than `proximal` and converges to the wrong point."""
    params, state, value = _step(_by_hand, ADAM)(params, state, batch)
    return ([p | {"w": jnp.sign(p["w"]) * jnp.maximum(jnp.abs(p["w"]) - 1e-7, 0)} for p in params], state, value)


def _chunks_by_hand(params, batch):
    @jax.checkpoint
    def piece(batch):
        return optax.softmax_cross_entropy_with_integer_labels(_model(params, batch[0]), batch[1]).sum(where=batch[2])

    sums = jax.lax.map(piece, jax.tree.map(lambda x: x.reshape(8, -1, *x.shape[1:]), batch))
    return sums.sum() / batch.mask.sum() + _summed(jnp.abs)(params)


def steps(full: bool) -> Iterator[Row]:
    networks = [([50, 7], 32), ([300, 400, 400, 30], 512)]
    networks += [([500, 10], 20000), ([16] * 51, 32), ([16] * 501, 32)] * full
    for widths, rows in networks:
        params, batch = _network(widths, rows)
        size, state = f"{2 * len(params)} leaves, {rows} rows", ADAM.init(params)
        sparse, every4, multi = (
            jo.proximal(ADAM, OBJECTIVE),
            jo.accumulate(ADAM, OBJECTIVE, 4),
            optax.MultiSteps(ADAM, 4),
        )
        ours, theirs = _step(OBJECTIVE, ADAM), _step(_by_hand, ADAM)
        grad = jax.value_and_grad
        pairs = {
            "step": [(ours, params, state, batch[:2]), (theirs, params, state, batch[:2])],
            "masked step": [(ours, params, state, batch), (theirs, params, state, batch)],
            "proximal step": [
                (_step(OBJECTIVE, sparse), params, sparse.init(params), batch[:2]),
                (_thresholded, params, state, batch[:2]),
            ],
            "accumulate step": [
                (_step(OBJECTIVE, every4, weight=1.0), params, every4.init(params), batch[:2]),
                (_step(_by_hand, multi), params, multi.init(params), batch[:2]),
            ],
            "chunked": [
                (grad(jo.chunked(OBJECTIVE, rows // 8)), params, batch),
                (grad(_chunks_by_hand), params, batch),
            ],
            "l1": [(grad(jo.l1(1e-4)), params), (grad(_summed(jnp.abs)), params)],
            "l2": [(grad(jo.l2(1e-4)), params), (grad(_summed(jnp.square)), params)],
            "group_lasso": [
                (grad(jo.group_lasso(1e-4, axis=1)), params),
                (grad(_summed(lambda w: jnp.linalg.norm(w, axis=1))), params),
            ],
        }
        for name, pair in pairs.items():
            if len(params) > 100 and name not in ("step", "l1"):
                continue
            contenders = dict(zip((OURS, "jax"), (jitted(*call) for call in pair), strict=True))
            same_state = name not in ("proximal step", "accumulate step")
            yield race("steps", f"{name}, {size}", contenders, tolerance=1e-3 if same_state else None, rounds=7)


def loops(full: bool) -> Iterator[Row]:
    step = jax.jit(_step(_by_hand, ADAM))

    def by_hand(params, batches):
        state, history = ADAM.init(params), []
        for batch in batches:
            params, state, value = step(params, state, batch)
            history.append(value)
        return params, np.array(jax.device_get(history))

    def shuffled(x, y, size):
        order = np.random.default_rng(0).permutation(len(y)).reshape(-1, size)
        return ((x[rows], y[rows]) for rows in order)

    for widths, size, count in [([50, 7], 32, 2000), ([300, 400, 400, 30], 256, 100)]:
        params, (x, y, *_) = _network(widths, size * count)
        x, y = np.asarray(x), np.asarray(y)
        batches, name = list(shuffled(x, y, size)), f"{count} steps of {size} rows"
        pair = {
            OURS: Contender(lambda p=params, b=batches: jo.fit(OBJECTIVE, p, b, ADAM, progress=False)[:2]),
            "jax": Contender(lambda p=params, b=batches: by_hand(p, b)),
        }
        yield race("loops", f"fit on batches, {name}", pair, tolerance=5e-2)
        pair = {
            OURS: Contender(
                lambda p=params, d=(x, y), n=size: jo.fit(OBJECTIVE, p, d, ADAM, batch_size=n, progress=False)
            ),
            "jax": Contender(lambda p=params, d=(x, y), n=size: by_hand(p, shuffled(*d, n))),
        }
        by_hand(params, batches[:1]), pair[OURS].run()
        yield race("loops", f"fit on arrays, {name}", pair, tolerance=None)
