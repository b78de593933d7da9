"""`covariance` from NumPy data, against the robust errors of a statsmodels fit that is already at its minimum.

The memory is the most that the process held beyond the data, read from Linux's /proc.
"""

import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import jaxobj as jo
from bench.timing import OURS, Row


def _resident(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024


def _measured(run: Callable[[], np.ndarray]) -> tuple[np.ndarray, float, int | None]:
    try:
        Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
        before = _resident("VmRSS")
    except OSError:
        before = None
    start = time.perf_counter()
    errors = run()
    return errors, time.perf_counter() - start, before and _resident("VmHWM") - before


def _race(rows: int, columns: int, is_logistic: bool, clusters: int | None = None) -> Row:
    import statsmodels.api as sm
    from statsmodels.stats import sandwich_covariance

    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, columns), np.float32)
    x[:, 0] = 1
    z, wide = x @ rng.normal(size=columns).astype(np.float32) / columns**0.5, x.astype(np.float64)
    y = 1.0 * (rng.random(rows) < 1 / (1 + np.exp(-z))) if is_logistic else z + rng.normal(size=rows)
    groups = clusters and rng.integers(clusters, size=rows)
    fit = sm.Logit(y, wide, check_rank=False).fit(disp=0) if is_logistic else sm.OLS(y, wide).fit("qr")
    objective = jo.objective(lambda w, x: x @ w, jo.binary_cross_entropy if is_logistic else jo.squared_error)

    def theirs() -> np.ndarray:
        """For least squares the fit already holds the inverse, so only the scores' part is timed."""
        if clusters:
            return np.sqrt(np.diag(sandwich_covariance.cov_cluster(fit, groups)))
        return np.sqrt(np.diag(sandwich_covariance.cov_white_simple(fit)))

    runs = {
        OURS: lambda: np.asarray(jo.covariance(objective, fit.params, (x, y), clusters=groups).standard_errors),
        "statsmodels": theirs,
    }
    rounds = [{name: _measured(run) for name, run in runs.items()} for _ in range(4)]
    np.testing.assert_allclose(rounds[0][OURS][0], rounds[0]["statsmodels"][0], rtol=2e-3)
    seconds = {name: statistics.median(found[name][1] for found in rounds[1:]) for name in runs}
    peaks = {name: max(found[name][2] for found in rounds) for name in runs if rounds[0][name][2] is not None}
    case = f"{'clustered' if clusters else 'robust'}, {rows} x {columns}, {'logistic' if is_logistic else 'Gaussian'}"
    ratios = {"statsmodels": seconds["statsmodels"] / seconds[OURS]}
    return Row("inference", case, "statsmodels", seconds, ratios, {OURS: rounds[0][OURS][1] - seconds[OURS]}, peaks)


def inference(full: bool) -> Iterator[Row]:
    if not importlib.util.find_spec("statsmodels"):
        print('Skipped the inference, whose peer comes with pip install ".[bench]".')
        return
    yield _race(1_000_000, 200, True)
    if full:
        yield _race(1_000_000, 200, False)
        yield _race(1_000_000, 200, True, clusters=10_000)
        yield _race(10_000, 20, True)
