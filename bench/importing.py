"""What `import jaxobj` adds to importing JAX and optax."""

import statistics
import subprocess
import sys
from collections.abc import Iterator

from bench.timing import OURS, Row

_SCRIPT = """
from time import perf_counter as now
start = now()
import jax, optax
middle = now()
import jaxobj
print(now() - middle, middle - start)
"""


def importing(full: bool) -> Iterator[Row]:
    runs = [subprocess.check_output([sys.executable, "-c", _SCRIPT]).split() for _ in range(5)]
    ours, base = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    yield Row(
        "importing", "import", "jax and optax", {OURS: ours, "jax and optax": base}, {"jax and optax": base / ours}
    )
