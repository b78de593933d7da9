"""`fit` and `evaluate`, from NumPy data, against a `lax.scan` or a loop over a jitted step that is already compiled."""

import functools
from collections.abc import Iterator

import jax
import numpy as np
import optax

import jaxobj as jo
from bench.timing import OURS, Contender, Row, race
from bench.training import ADAM, OBJECTIVE, by_hand, model, network, step_of

_STEP = jax.jit(step_of(by_hand, ADAM))


@jax.jit
def _scan(params, data, order):
    def step(carry, rows):
        *carry, value = _STEP(*carry, [x[rows] for x in data])
        return carry, value

    (params, _), history = jax.lax.scan(step, [params, ADAM.init(params)], order)
    return params, history


def _scanned(params, data, size, epochs):
    rng = np.random.default_rng(np.zeros(2, np.uint32))  # which shuffles as fit does
    order = np.stack([rng.permutation(len(data[0])) for _ in range(epochs)]).astype(np.int32)
    return _scan(params, data, order.reshape(-1, size))


def _looped(params, batches):
    state, history = ADAM.init(params), []
    for batch in batches:
        params, state, value = _STEP(params, state, batch)
        history.append(value)
    return params, np.array([np.asarray(value) for value in history])


@jax.jit
def _sums(params, x, y):
    logits = model(params, x)
    values = optax.softmax_cross_entropy_with_integer_labels(logits, y)
    return jax.numpy.stack([values.sum(), (values**2).sum(), (logits.argmax(1) == y).sum(), len(y)])


def _evaluated(params, batches):
    total, squares, right, n = np.sum([*map(np.asarray, [_sums(params, *b) for b in batches])], 0, dtype=float)
    return total / n, np.sqrt((squares - total**2 / n) / (n - 1) / n), right / n


def _evaluate(params, batches):
    found = jo.evaluate(OBJECTIVE, params, batches, metrics={"accuracy": jo.accuracy}, progress=False)
    return *found[:2], found.metrics["accuracy"].mean


def _fit(params, data, **options):
    return jo.fit(OBJECTIVE, params, data, ADAM, progress=False, **options)[:2]


def _race(case, ours, peer, compared=True):
    pair = {OURS: Contender(ours), "jax": Contender(peer)}
    ours(), peer()
    return race("loops", case, pair, tolerance=5e-2 if compared else None, rounds=7)


def loops(full: bool) -> Iterator[Row]:
    # Widths, rows in a batch, and how many batches take each peer about 0.2 s: on arrays, on a stream, evaluating.
    cases = [([50, 7], 32, 40000, 10000, 12000), ([300, 400, 400, 30], 256, 160, 120, 300)]
    cases += [([20, 64, 64, 5], 100, 6000, 3000, 7000), ([784, 128, 10], 2048, 80, 80, 140)] * full
    call = functools.partial
    for widths, size, scanned, streamed, evaluated in cases:
        params, batch = network(widths, size * 20)
        batch = tuple(jax.device_get(batch[:3]))
        name, epochs = f"{size} x {widths[0]}, {len(params)} layers", scanned // 20
        yield _race(
            f"fit on arrays, {scanned} of {name}",
            call(_fit, params, batch[:2], batch_size=size, epochs=epochs),
            call(_scanned, params, batch[:2], size, epochs),
        )
        yield _race(
            f"fit on masked arrays, {scanned} of {name}",
            call(_fit, params, jo.Batch(*batch), batch_size=size, epochs=epochs),
            call(_scanned, params, batch, size, epochs),
            compared=False,  # The peer divides each batch by its own count.
        )
        pieces = list(zip(*(np.split(x, 20) for x in batch[:2]), strict=True))
        for kind, some in ("NumPy", pieces), ("device", jax.device_put(pieces)):
            few, many = some * (streamed // 20), some * (evaluated // 20)
            yield _race(
                f"fit on {kind} batches, {streamed} of {name}", call(_fit, params, few), call(_looped, params, few)
            )
            yield _race(
                f"evaluate on {kind} batches, {evaluated} of {name}",
                call(_evaluate, params, many),
                call(_evaluated, params, many),
            )
