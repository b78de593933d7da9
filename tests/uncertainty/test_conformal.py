import math
from fractions import Fraction

import jax
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxobj as jo
from tests.scale.meshes import assert_gathers_nothing_large, each_axis_type, mesh_of, sharded

LEVELS = [(0.9, "9/10"), (np.float32(0.8), "4/5"), (0.55, "11/20"), (1 - 0.7, "3/10"), (5 / 6, "5/6"), (1, "1")]


def ranks(counts, level):
    return [k if (k := math.ceil((n + 1) * Fraction(level))) <= n else np.inf for n in counts.tolist()]


def of_the_first(size):
    """The threshold of the scores 1 to n is its rank. Those beyond n are masked."""
    scores = np.arange(1, size + 1, dtype=np.float32)
    return lambda n, level: jo.conformal_threshold(scores, level=level, mask=scores <= n)


@pytest.mark.parametrize("level, exact", LEVELS)
def test_the_rank_is_free_of_rounding(level, exact):
    counts = np.arange(301)
    assert jax.vmap(lambda n: of_the_first(300)(n, level))(counts).tolist() == ranks(counts, exact)


def test_a_traced_level_and_a_million_rows():
    counts, levels = np.arange(301), np.arange(1, 101)
    found = jax.jit(jax.vmap(jax.vmap(of_the_first(300), (0, None)), (None, 0)))(counts, levels / 100)
    assert found.tolist() == [ranks(counts, Fraction(int(k), 100)) for k in levels]
    counts, many = np.array([999_998, 999_999]), of_the_first(1_000_000)
    found = jax.jit(jax.vmap(lambda n: [many(n, 0.999999)]))(counts)[0]
    assert found.tolist() == ranks(counts, "0.999999")


@pytest.mark.parametrize("n, level", [(1, 0.5), (4, 0.8), (9, 0.9), (12, 0.9), (19, 0.95), (200, 0.95)])
def test_coverage_is_the_rank_over_n_plus_one(n, level):
    """Of a wrong model's heavy-tailed errors. One rank more or less is at least 3 standard errors away."""
    trials, rng = 20000, np.random.default_rng(n)
    scores = np.square(1 + rng.standard_t(2, (trials, 201)))
    threshold = jax.vmap(lambda s: jo.conformal_threshold(s, level=level, mask=np.arange(200) < n))(scores[:, 1:])
    exact = ranks(np.array([n]), str(level))[0] / (n + 1)
    assert exact >= level
    assert abs(np.mean(scores[:, 0] <= threshold) - exact) < 2.5 * math.sqrt(exact * (1 - exact) / trials)


@pytest.mark.parametrize("dtype", [np.float64, jax.numpy.bfloat16, np.int32])
def test_it_is_one_of_the_scores(dtype, x64):
    scores = (np.random.default_rng(0).standard_cauchy(99) * 3).astype(dtype)
    if dtype is not np.int32:
        scores[:6] = -np.inf, np.inf, 0.0, -0.0, 2, 2
    with jax.numpy_dtype_promotion("strict"):
        found = jax.vmap(lambda level: jo.conformal_threshold(scores, level=level))(np.arange(1, 100) / 100)
    assert found.tolist() == sorted(scores.astype(float))


def test_too_few_nan_masks_and_the_gradient():
    assert jo.conformal_threshold(np.arange(18)) == jo.conformal_threshold([]) == np.inf
    scores, mask = np.float32([[3, 1], [np.nan, -9], [2, 5]]), np.array([1, 0, 1])
    assert np.isnan(jo.conformal_threshold(scores, level=0.2))
    value, gradient = jax.value_and_grad(jo.conformal_threshold)(scores, level=0.5, mask=mask)
    assert value == 3 and gradient.tolist() == [[1, 0], [0, 0], [0, 0]]
    traced = jax.jit(jo.conformal_threshold)
    assert np.isnan([traced(scores, level=0.5, mask=2 * mask), traced(scores, level=95.0, mask=mask)]).all()


@each_axis_type
def test_sharded_scores_stay_put(axis_type):
    scores = np.random.default_rng(0).permutation(np.arange(4000, dtype=np.float32))
    with jax.set_mesh(mesh_of(axis_type)):
        args = sharded((scores, scores < 999), P("d"))
        compiled = jax.jit(lambda s, mask: jo.conformal_threshold(s, mask=mask)).lower(*args).compile()
        assert compiled(*args) == 949
    assert_gathers_nothing_large(compiled, 4)


def test_misuse_raises():
    for scores, options, message in [
        (1.0, {}, "reduction"),
        ([1.0], {"level": 95}, "pass 0.95"),
        ([1.0], {"level": [0.5, 0.9]}, "vmap"),
        ([1.0, 2.0], {"mask": [True] * 3}, "line up"),
    ]:
        with pytest.raises(ValueError, match=message):
            jo.conformal_threshold(scores, **options)
