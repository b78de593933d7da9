"""Which arrays a penalty takes."""

import ast
import re

import numpy as np
import pytest

import jaxobj as jo

v, m, stack = np.ones(3), np.ones((3, 3)), np.ones((2, 3, 3))


def taken(params, select=jo.weights):
    rows = [line.split() for line in jo.l1(1, select=select).describe(params).splitlines()]
    return {row[0] for row in rows if row[-1] != "-"}


def test_select_takes_globs_trees_and_functions():
    params = {"enc": {"w": m, "b": v}, "dec": {"w": m, "b": v}}
    assert taken(params, "enc/*") == {"enc/w", "enc/b"}
    assert taken(params, ["*/w", "dec/b"]) == {"enc/w", "dec/w", "dec/b"}
    assert taken(params, {"enc": False, "dec": {"w": False, "b": True}}) == {"dec/b"}
    assert taken(params, lambda p: {k: {"w": True, "b": False} for k in p}) == {"enc/w", "dec/w"}
    assert isinstance(hash(jo.l1(np.ones(()), select={"enc": True, "dec": False})), int)
    with pytest.raises(ValueError, match="'dec/bias' takes none"):
        taken(params, ["*/w", "dec/bias"])


@pytest.mark.parametrize(
    "params, expected",
    [
        ({"w": v, "b": v[:1], "intercept": v, "temperature": np.ones(())}, {"w"}),
        ({"beta": v, "b0": v}, {"beta"}),
        ({"weight": v, "bias": v}, {"weight"}),
        ({"a": m, "b": v}, {"a"}),
        ({"W1": m, "b1": m[:1], "w_2": v, "b_2": v, "basis": m, "out": m[:, :1]}, {"W1", "w_2", "basis", "out"}),
        ({"A": np.ones((10, 3)), "B": np.ones((20, 3))}, {"A", "B"}),
        ({"tower_a": m, "tower_b": m, "w_scale": m, "lora_B": m}, {"tower_a", "tower_b", "w_scale", "lora_B"}),
        ((v, v[:1]), {"0"}),
        ([(m, v), (stack, m)], {"0/0", "1/0"}),
        ([m, m], {"0", "1"}),
        ({"weights": [m, m], "biases": [v, v]}, {"weights/0", "weights/1"}),
        ({"scale": {"kernel": m, "bias": v}, "norm": {"kernel": m}}, {"scale/kernel", "norm/kernel"}),
        ({"w": m, "ln_f": {"g": v, "b": v}, "layer_norm": {"weight": m}, "y": {"scale": m}}, {"w"}),
        ({"fc.weight": m, "bn1.weight": v, "downsample.1.running_var": v}, {"fc.weight"}),
    ],
)
def test_the_default_knows(params, expected):
    assert jo.weights(v) is True and taken(params) == expected


@pytest.mark.parametrize(
    "name, array",
    [(name, v) for name in ("b_age", "price_offset", "running_cost", "const", "beta0", "cutpoints", "log_sigma")]
    + [("downsample.1.weight", v), ("bq", v)]
    + [
        ("gamma", m),
        ("bh", m[:, :1]),
        ("b_out", m),
        ("w.1", v),
        ("pos_bias", m),
        ("input_layernorm.weight", m),
        ("lora.b", m),
        ("row", m[:1]),
        ("scale.0", m),
        ("[odd]", v),
    ],
)
def test_the_default_asks_and_shows_what_to_write(name, array):
    params = {"dense": {"kernel": m, "bias": v}, name: array}
    with pytest.raises(ValueError, match=re.escape(repr(name))) as caught:
        jo.l2(1.0)(params)
    with_it, without = map(ast.literal_eval, re.findall(r"select=(\[.*?'\])", str(caught.value)))
    assert taken(params, with_it) == {"dense/kernel", name} and taken(params, without) == {"dense/kernel"}


@pytest.mark.parametrize("params", [[m, v, v, v, m, v], {"beta": v, "gamma": v}, {"weights": [m, v, m, v]}])
def test_several_unnamed_vectors_raise(params):
    with pytest.raises(ValueError, match="cannot tell"):
        jo.weights(params)
