"""Time jaxobj beside its peers on whatever backend JAX has. A ratio above 1 means that jaxobj is faster."""

import argparse
import dataclasses
import json
import platform
import statistics
from pathlib import Path

import jax
import optax

from bench import (
    first_calls,
    head,
    importing,
    inference,
    interfaces,
    loops,
    losses,
    paths,
    solvers,
    training,
    uncertainty,
)
from bench.timing import OURS, Row

SUITES = {
    suite.__name__: suite
    for suite in (
        losses.core,
        losses.likelihoods,
        losses.others,
        interfaces.interfaces,
        training.steps,
        loops.loops,
        uncertainty.uncertainty,
        head.head,
        solvers.solvers,
        paths.paths,
        paths.cross_validation,
        inference.inference,
        first_calls.first_calls,
        importing.importing,
    )
}


def _line(row: Row) -> str:
    def pair(values: dict, scale: float, digits: int) -> str:
        return " / ".join(f"{values[k] * scale:.{digits}f}" if k in values else "-" for k in (OURS, row.peer))

    others = [f"{name} {ratio:.2f}x" for name, ratio in row.ratios.items() if name != row.peer]
    return (
        f"{row.case:58} {pair(row.seconds, 1e3, 3):>21} {row.ratios[row.peer]:6.2f}x "
        f"{pair(row.compile_seconds, 1, 2):>13} {pair(row.temporary_bytes, 2**-20, 1):>15}  "
        + ", ".join(filter(None, [*others, row.note]))
    )


def _summary(rows: list[Row]) -> str:
    ratios = {"fastest peer": [row.ratios[row.peer] for row in rows]}
    for row in rows:
        for name, ratio in row.ratios.items():
            ratios.setdefault(name, []).append(ratio)
    parts = [f"{name} {statistics.geometric_mean(x):.2f}x (least {min(x):.2f}x)" for name, x in ratios.items()]
    return f"geometric mean: {', '.join(parts)}"


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument("--full", action="store_true", help="the whole grid of losses and shapes")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every measurement to this file")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"no suite is named {', '.join(sorted(unknown))}. Choose from {', '.join(SUITES)}.")

    versions = {"jax": jax.__version__, "optax": optax.__version__, "python": platform.python_version()}
    setting = {"device": jax.devices()[0].device_kind, **versions}
    print(", ".join(f"{name} {value}" for name, value in setting.items()))
    results = []
    for name in args.suites or SUITES:
        print(f"\n{name:58} {'ms, ours / peer':>21} {'ratio':>7} {'compile, s':>13} {'temporary, MiB':>15}")
        rows = []
        for row in SUITES[name](args.full):
            print(_line(row), flush=True)
            rows.append(row)
        if rows:
            print(_summary(rows))
        results += map(dataclasses.asdict, rows)
    if args.json:
        args.json.write_text(json.dumps({**setting, "results": results}, indent=1))


if __name__ == "__main__":
    main()
