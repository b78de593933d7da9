"""`minimize` against skglm, scikit-learn and jaxopt, each at its loosest setting that closes the gap to 1e-6."""

import importlib.util
import time
import warnings
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jaxobj as jo
from bench.timing import OURS, Contender, Row, race

GAP = 1e-6
TOLERANCES = [10 ** (-k / 2) for k in range(4, 17)]


def _data(rows: int, columns: int, correlation: float = 0.0, spread: float = 0.0):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, columns))
    for j in range(1, columns):
        x[:, j] = correlation * x[:, j - 1] + np.sqrt(1 - correlation**2) * x[:, j]
    truth = np.zeros(columns)
    truth[rng.choice(columns, 25, replace=False)] = rng.normal(size=25) / 2
    y = rng.random(rows) < 1 / (1 + np.exp(-x @ truth))
    return (x * np.logspace(0, spread, columns)).astype(np.float32), y.astype(np.float32)


def _values(x, y, strengths, w):
    """The objective of each row of w, in float64."""
    w = np.asarray(w, float)
    return np.logaddexp(0, -(2 * y[:, None] - 1) * (x.astype(float) @ w.T)).mean(0) + strengths * np.abs(w).sum(1)


def _over_strengths(solve: Callable, x, y, strengths) -> Callable:
    """`solve(strength, tolerance, x, y)` compiled, and mapped if there are several strengths."""
    x, y, strengths = jax.device_put((x, y, np.float32(strengths)))
    if len(strengths) == 1:
        compiled = jax.jit(lambda s, *rest: solve(s[0], *rest)[None])
    else:
        compiled = jax.jit(jax.vmap(solve, (0, None, None, None)))
    return lambda tolerance: np.asarray(compiled(strengths, tolerance, x, y))


def _ours(x, y, strengths):
    def solve(strength, tolerance, x, y):
        objective = jo.objective(lambda w, x: x @ w, jo.binary_cross_entropy, penalty=jo.l1(strength))
        return jo.minimize(objective, jnp.zeros(x.shape[1]), (x, y), tolerance=tolerance).params

    return _over_strengths(solve, x, y, strengths)


def _jaxopt(x, y, strengths):
    import jaxopt
    import optax

    def solve(strength, tolerance, x, y):
        solver = jaxopt.ProximalGradient(
            lambda w: optax.sigmoid_binary_cross_entropy(x @ w, y).mean(),
            jaxopt.prox.prox_lasso,
            tol=tolerance,
            maxiter=1000,
        )
        return solver.run(jnp.zeros(x.shape[1]), strength).params

    return _over_strengths(solve, x, y, strengths)


def _skglm(x, y, strengths):
    from skglm import SparseLogisticRegression

    x = np.asfortranarray(x, float)

    def run(tolerance):
        model = SparseLogisticRegression(tol=tolerance, fit_intercept=False, warm_start=True, max_iter=100)
        return np.stack([model.set_params(alpha=s).fit(x, y).coef_[0].copy() for s in strengths])

    return run


def _liblinear(x, y, strengths):
    from sklearn.linear_model import LogisticRegression

    def run(tolerance):
        options = dict(l1_ratio=1, solver="liblinear", tol=tolerance, fit_intercept=False, random_state=0)
        return np.stack([LogisticRegression(C=1 / (s * len(y)), **options).fit(x, y).coef_[0] for s in strengths])

    return run


def _case(name: str, x, y, fractions, peers: dict[str, Callable]) -> Row:
    strengths = np.abs(x.T @ (y - 0.5)).max() / len(y) * np.asarray(fractions)
    best = _values(x, y, strengths, _skglm(x, y, strengths)(1e-9))
    contenders, missed = {}, []
    for peer, build in ({OURS: _ours} | peers).items():
        run, start = build(x, y, strengths), time.perf_counter()
        run(1e9)
        compile_seconds = time.perf_counter() - start if peer in (OURS, "jaxopt") else None
        enough = next((t for t in TOLERANCES if (_values(x, y, strengths, run(t)) - best).max() <= GAP), None)
        if enough is None:
            missed.append(peer)
        else:
            contenders[peer] = Contender(lambda run=run, t=enough: run(t), compile_seconds)
    row = race("solvers", name, contenders, tolerance=None, rounds=3)
    row.note = f"never closed the gap: {', '.join(missed)}" if missed else ""
    return row


def solvers(full: bool) -> Iterator[Row]:
    if not all(map(importlib.util.find_spec, ["skglm", "jaxopt"])):
        print('Skipped the solvers, whose peers come with pip install ".[bench]".')
        return
    single = {"skglm": _skglm, "scikit-learn": _liblinear}
    with warnings.catch_warnings(action="ignore"):
        tall = _data(20000, 500)
        yield _case("one fit, 20000 x 500", *tall, [0.03], single)
        if full:
            yield _case("path of 32, 20000 x 500", *tall, np.logspace(0, -2, 32), {"skglm": _skglm, "jaxopt": _jaxopt})
            yield _case("ill-conditioned, 5000 x 200", *_data(5000, 200, 0.99, 2), [1e-3], single)
            yield _case("wide, 500 x 10000", *_data(500, 10000), [0.2], single)
