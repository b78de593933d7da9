"""Batches as loaders give them, through `unpack`."""

import collections
import dataclasses

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxobj as jo
from tests.compare import assert_close

pytestmark = pytest.mark.usefixtures("quick_compiles")

X, Y = np.arange(1.0, 7.0), np.array([2.0, 5.0, 5.0, 9.0, 10.0, 11.0])
COLUMNS = {"x": X, "y": Y, "text": list("abcdef")}
HALVES = [{key: x[i : i + 3] for key, x in COLUMNS.items()} for i in (0, 3)]
Record = dataclasses.make_dataclass("Record", list(COLUMNS))


def by_name(b):
    return b["x"], b["y"]


def by_place(b):
    return b[0], b[1]


def assert_every_function_reads(unpack, data, is_one):
    objective = jo.objective(jnp.multiply, jo.squared_error, unpack=unpack)
    assert_close(jo.evaluate(objective, 1.0, data).mean, ((X - Y) ** 2).mean())
    one_step = jo.accumulate(optax.sgd(0.01), objective, 2)
    assert_close(jo.fit(objective, 1.0, data, one_step).params, 1 - 0.02 * (X * (X - Y)).mean())
    if is_one:
        assert_close(
            (objective(1.0, data), jo.kkt_residual(objective, 0.0, data)), (((X - Y) ** 2).mean(), 2 * (X * Y).mean())
        )


FORMS = {
    "dict": (by_name, dict),
    "mapping": (by_name, collections.UserDict),
    "table": (by_name, pd.DataFrame),
    "tuple": (by_place, lambda b: tuple(b.values())),
    "list of columns": (by_place, lambda b: list(b.values())),
    "array": (lambda b: (b[:, 0], b[:, 1]), lambda b: np.column_stack(by_name(b))),
    "object": (lambda b: (b.x, b.y), lambda b: Record(**b)),
    "Batch, which is never unpacked": (by_name, lambda b: jo.Batch(b["x"], b["y"])),
}


@pytest.mark.parametrize("unpack, form", FORMS.values(), ids=FORMS)
def test_one_is_a_batch_and_a_list_is_several(unpack, form):
    assert_every_function_reads(unpack, form(COLUMNS), True)
    assert_every_function_reads(unpack, list(map(form, HALVES)), False)


def test_what_is_unclear_raises():
    with pytest.raises(ValueError, match="pass them as a tuple"):
        jo.evaluate(jo.objective(jnp.multiply, jo.huber, unpack=by_place), 1.0, [X, Y])
    with pytest.raises(TypeError, match="unpack="):
        jo.evaluate(jo.objective(jnp.multiply, jo.huber), 1.0, HALVES)
    with pytest.raises(TypeError, match="called unpack on a dict"):
        jo.evaluate(jo.objective(jnp.multiply, jo.huber, unpack=dict), 1.0, HALVES)
    with pytest.raises(TypeError, match="UserDict"):
        jo.evaluate(jo.objective(lambda w, b: w * b["x"], jo.huber), 1.0, (collections.UserDict(x=X), Y))


def test_pytorch_loaders():
    data = pytest.importorskip("torch").utils.data
    rows = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
    unsized = type("Unsized", (data.IterableDataset,), {"__iter__": lambda _: iter(rows)})()
    for unpack, dataset in (by_name, rows), (by_name, unsized), (by_place, [tuple(row.values()) for row in rows]):
        assert_every_function_reads(unpack, data.DataLoader(dataset, batch_size=4), False)
        assert_every_function_reads(unpack, next(iter(data.DataLoader(dataset, batch_size=6))), True)


@pytest.mark.parametrize("tensors", [None, "np", "pt"])
def test_a_hugging_face_tokenizer(tensors):
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"_": 0, "a": 1, "b": 2}, "_"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_")
    batches = [tokenizer(texts, padding=True, return_tensors=tensors) for texts in (["a b b", "a"], ["b", "b a"])]
    objective = jo.objective(
        lambda table, b: table[b["input_ids"]],
        jo.squared_error,
        unpack=lambda b: jo.Batch(b, b["input_ids"], b["attention_mask"]),
    )
    assert_close(jo.evaluate(objective, jnp.zeros(3), batches).mean, 19 / 7)
    assert_close(jo.evaluate(objective, jnp.zeros(3), batches[0]).mean, 10 / 4)
    assert_close(jo.fit(objective, jnp.zeros(3), batches, optax.sgd(0.5), epochs=30).params, np.arange(3))
