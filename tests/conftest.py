import functools
import os

import jax
import pytest

from jaxobj.inputs.arrays import is_concrete
from jaxobj.tracing import compiling
from tests.compare import QUICK

# Splitting each program among threads only slows compiling when the tests already use every core.
os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_parallel_codegen_split_count=1"
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture(autouse=True, scope="module")
def _drop_compiled_programs():
    yield
    jax.clear_caches()


_jitted = compiling._jitted


@functools.lru_cache(32)
def _quickly_jitted(driver, structure):
    usual = _jitted(driver, structure)
    quick = jax.jit(usual, compiler_options=QUICK)  # which JAX takes only at the outermost call
    return lambda *args: (quick if is_concrete((args, jax.numpy.zeros(()))) else usual)(*args)


@pytest.fixture
def quick_compiles(monkeypatch):
    """For tests on small data, where the loops take far longer to optimise than to run."""
    monkeypatch.setattr(compiling, "_jitted", _quickly_jitted)
