"""Whole training steps, penalties and optimizer wrappers, against the same written by hand."""

import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxobj as jo
from bench.timing import OURS, Row, jitted, race

ADAM = optax.adam(1e-3)


def network(widths: list[int], rows: int):
    rng = np.random.default_rng(0)
    shapes = itertools.pairwise(widths)
    params = [{"w": rng.standard_normal(s, np.float32) / s[0] ** 0.5, "b": np.zeros(s[1], np.float32)} for s in shapes]
    x, y = (rng.standard_normal((rows, widths[0]), np.float32), rng.integers(widths[-1], size=rows, dtype=np.int32))
    return jax.device_put((params, jo.Batch(x, y, rng.random(rows) < 0.8)))


def model(params, x):
    for layer in params[:-1]:
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    return x @ params[-1]["w"] + params[-1]["b"]


def _summed(fn):
    return lambda params: sum(fn(layer["w"]).sum() for layer in params) * 1e-4


def by_hand(params, batch):
    values = optax.softmax_cross_entropy_with_integer_labels(model(params, batch[0]), batch[1])
    return values.mean(where=batch[2] if len(batch) > 2 else None) + _summed(jnp.abs)(params)


OBJECTIVE = jo.objective(model, jo.cross_entropy, penalty=jo.l1(1e-4))


def step_of(objective, optimizer, **extra):
    def step(params, state, batch):
        value, grads = jax.value_and_grad(objective)(params, batch)
        updates, state = optimizer.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state, value

    return step


def _thresholded(params, state, batch):
    """The usual recipe for zeros, which is cheaper than `proximal` and converges to the wrong point."""
    params, state, value = step_of(by_hand, ADAM)(params, state, batch)
    return ([p | {"w": jnp.sign(p["w"]) * jnp.maximum(jnp.abs(p["w"]) - 1e-7, 0)} for p in params], state, value)


def _chunks_by_hand(params, batch):
    @jax.checkpoint
    def piece(batch):
        return optax.softmax_cross_entropy_with_integer_labels(model(params, batch[0]), batch[1]).sum(where=batch[2])

    sums = jax.lax.map(piece, jax.tree.map(lambda x: x.reshape(8, -1, *x.shape[1:]), batch))
    return sums.sum() / batch.mask.sum() + _summed(jnp.abs)(params)


def steps(full: bool) -> Iterator[Row]:
    networks = [([50, 7], 32), ([300, 400, 400, 30], 512)]
    networks += [([500, 10], 20000), ([16] * 51, 32), ([16] * 501, 32)] * full
    for widths, rows in networks:
        params, batch = network(widths, rows)
        size, state = f"{2 * len(params)} leaves, {rows} rows", ADAM.init(params)
        sparse, every4, multi = (
            jo.proximal(ADAM, OBJECTIVE),
            jo.accumulate(ADAM, OBJECTIVE, 4),
            optax.MultiSteps(ADAM, 4),
        )
        ours, theirs = step_of(OBJECTIVE, ADAM), step_of(by_hand, ADAM)
        grad = jax.value_and_grad
        pairs = {
            "step": [(ours, params, state, batch[:2]), (theirs, params, state, batch[:2])],
            "masked step": [(ours, params, state, batch), (theirs, params, state, batch)],
            "proximal step": [
                (step_of(OBJECTIVE, sparse), params, sparse.init(params), batch[:2]),
                (_thresholded, params, state, batch[:2]),
            ],
            "accumulate step": [
                (step_of(OBJECTIVE, every4, weight=1.0), params, every4.init(params), batch[:2]),
                (step_of(by_hand, multi), params, multi.init(params), batch[:2]),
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
