"""The first call of `minimize`, with its tracing and compiling, against compiling a loop over `optax.lbfgs`."""

import functools
import time
from collections.abc import Callable, Iterator

import jax
import optax

import jaxobj as jo
from bench.timing import OURS, Row
from bench.training import model, network


def _lbfgs(objective, params, batch):
    value_of, optimizer = functools.partial(objective, batch=batch), optax.lbfgs()

    def step(carry):
        params, state = carry
        value, grad = optax.value_and_grad_from_state(value_of)(params, state=state)
        updates, state = optimizer.update(grad, state, params, value=value, grad=grad, value_fn=value_of)
        return optax.apply_updates(params, updates), state

    return jax.lax.while_loop(lambda c: optax.tree.get(c[1], "count") < 50, step, (params, optimizer.init(params)))[0]


def _cold(run: Callable) -> float:
    jax.clear_caches()
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def first_calls(full: bool) -> Iterator[Row]:
    objective = jo.objective(lambda p, x: model(p, x)[:, 0], jo.binary_cross_entropy, penalty=jo.l2(1e-2))
    for widths in [[20, 2], [20, *[8] * 31, 2]][: 1 + full]:
        params, (x, y, *_) = network(widths, 300)
        seconds = {
            OURS: _cold(functools.partial(jo.minimize, objective, params, (x, y), max_steps=50)),
            "optax": _cold(functools.partial(jax.jit(functools.partial(_lbfgs, objective)), params, (x, y))),
        }
        ratios = {"optax": seconds["optax"] / seconds[OURS]}
        yield Row("first_calls", f"minimize, {2 * len(params)} leaves", "optax", seconds, ratios)
