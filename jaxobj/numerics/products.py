"""Matrix products that keep every digit of float32."""

from collections.abc import Callable
from typing import Any

import jax


def in_full_precision(fn: Callable, *args: Any) -> Any:
    """`fn(*args)`, with accelerators kept from rounding the operands of products, which no solver can see through."""

    def at(precision: str) -> Callable:
        return jax.default_matmul_precision(precision)(lambda: fn(*args))

    # A CPU never rounds them, and on JAX 0.12 "highest" makes its matrix-vector products up to 12 times slower.
    return jax.lax.platform_dependent(cpu=at("default"), default=at("highest"))
