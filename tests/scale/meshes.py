import math
import re

import jax
import pytest
from jax.sharding import AxisType

each_axis_type = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])


def mesh_of(axis_type):
    return jax.make_mesh((4,), ("d",), axis_types=(axis_type,))


def sharded(tree, spec):
    return jax.tree.map(lambda x: jax.device_put(x, spec), tree)


def assert_gathers_nothing_large(compiled, limit):
    """No collective in the compiled program gives a device an array of more than `limit` entries."""
    pattern = r"= (.*?) (?:all-gather|all-to-all|all-reduce|collective-permute)(?:-start)?\("
    for result in re.findall(pattern, compiled.as_text()):
        for shape in re.findall(r"\[([\d,]+)\]", result):
            assert math.prod(map(int, shape.split(","))) <= limit, result
