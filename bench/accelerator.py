"""Check accuracy and speed on whatever device JAX has, in under 8 minutes, and write a table that names it.

It needs JAX, optax, tqdm, pytest, mpmath and scikit-learn. Run `python -m bench.accelerator` from a checkout.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.linear_model import lasso_path

import jaxobj as jo
from bench import head, losses, peers, training
from bench.timing import OURS, Contender, Row, jitted, race

_TEST_SECONDS, _ALL_SECONDS = 270, 420  # after which no case is begun
_TESTS = {  # None needs float64, which a TPU lacks.
    "losses/test_contract.py": [
        "hard_inputs_keep_their_relative_precision",
        "masked_nan_reaches_no_derivative_under_strict_promotion",
    ],
    "scale/test_linear_head.py": ["equals_the_materialised_result", "bfloat16_operands_accumulate_in_float32"],
    "training/test_linear_path.py": ["each_loss_with_masks_and_weights"],
    "training/test_path.py": ["given_strengths_keep_their_order_and_scale_every_term"],
    "training/test_fit.py": ["narrow_parameters_train"],
}


def _accuracy() -> tuple[bool, str]:
    """In a process of its own, which has the device's memory to itself, since this one has not yet asked for any."""
    tests = [f"tests/{file}::test_{name}" for file, names in _TESTS.items() for name in names]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-p", "no:cacheprovider", *tests]
    env = os.environ | {"JAX_DEFAULT_MATMUL_PRECISION": "highest"}  # for the tests' own products
    try:
        done = subprocess.run(
            command, cwd=Path(__file__).parents[1], env=env, capture_output=True, text=True, timeout=_TEST_SECONDS
        )
    except subprocess.TimeoutExpired as error:
        return False, f"{(error.stdout or b'').decode()}\nStopped after {_TEST_SECONDS} s."
    return not done.returncode, done.stdout + done.stderr * bool(done.returncode)


def _step() -> Row:
    params, batch = training.network([1024, 2048, 2048, 1000], 4096 if jax.default_backend() != "cpu" else 256)
    args = params, training.ADAM.init(params), batch
    objectives = {OURS: training.OBJECTIVE, "jax": training.by_hand}
    steps = {name: jitted(training.step_of(x, training.ADAM), *args) for name, x in objectives.items()}
    return race("steps", f"masked step, {len(batch.targets)} rows", steps, tolerance=1e-2, rounds=5)


def _path() -> Row:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2000, 5000), np.float32)
    y = x[:, :40].sum(1) + rng.standard_normal(2000, np.float32)
    lasso = jo.objective(lambda w, x: x @ w, jo.squared_error, penalty=jo.l1(1.0))

    def ours() -> jo.Path:
        return jo.path(lasso, jnp.zeros(5000), (x, y), progress=False)

    alphas = np.asarray(ours().strengths) / 2
    contenders = {
        OURS: Contender(lambda: ours().params),
        "scikit-learn": Contender(lambda: lasso_path(x, y, alphas=alphas)[1].T),
    }
    return race("paths", "Lasso path, 2000 x 5000", contenders, tolerance=1e-2, rounds=2)


def _rows() -> Iterator[Row]:
    is_cpu = jax.default_backend() == "cpu"
    shape, tiles = ((2048, 128, 8192), (256, 512, 1024)) if is_cpu else (head.LARGE, (2048, 4096, 8192))
    yield from head.cases(*shape, 0, jnp.bfloat16, tiles)
    yield _step()
    yield _path()
    for name, entry in peers.CORE.items():
        rows = 2048 if is_cpu else 16384
        yield losses.case("core", name, (rows, 1000) if entry.has_classes else (rows * 1000,), with_torch=False)


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.accelerator", description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, default=Path("accelerator.md"), help="where the table goes")
    file, start = parser.parse_args().file, time.monotonic()
    passed, report = _accuracy()
    with file.open("w") as table:

        def write(text: str) -> None:
            print(text, flush=True)
            print(text, file=table, flush=True)

        write(f"# {jax.devices()[0].device_kind}, JAX {jax.__version__}, optax {optax.__version__}\n")
        write(f"The accuracy tests {'passed' if passed else '**failed**'}.\n\n```\n{report.strip()}\n```\n")
        write("| case | ours, ms | fastest peer | its time over ours | note |\n|---|---|---|---|---|")
        for row in _rows():
            write(
                f"| {row.case} | {row.seconds[OURS] * 1e3:.3f} | {row.peer} | {row.ratios[row.peer]:.2f} | {row.note} |"
            )
            if time.monotonic() - start > _ALL_SECONDS:
                write("\nTime ran out before the remaining cases.")
                break
    sys.exit(not passed)


if __name__ == "__main__":
    main()
