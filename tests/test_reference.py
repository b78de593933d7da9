"""Each public name is in the reference, with its arguments, its result and an example."""

import dataclasses
import doctest
import enum
import inspect
import re
from operator import attrgetter
from pathlib import Path

import pytest

import jaxobj as jo
from jaxobj import plot

PAGE = (Path(__file__).parents[1] / "docs/reference.md").read_text()
LISTED = re.findall(r"`([\w.]+)`", "".join(re.findall(r"^Names: .*", PAGE, re.M)))
PUBLIC = {*jo.__all__, *(f"plot.{name}" for name in plot.__all__)}


def _called(value):
    """The function that a user calls through this name, if any."""
    return vars(value).get("__call__") if inspect.isclass(value) else value if callable(value) else None


def _to_describe(value):
    if function := _called(value):
        return set(inspect.signature(function).parameters) - {"self"}
    if isinstance(value, enum.EnumType):
        return set(value.__members__)
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    fields += [*getattr(value, "_fields", ()), *getattr(value, "__annotations__", ())]
    return {name for name in fields if not name.startswith("_")}


def _described(text):
    sections = re.findall(r"^(?:Args|Attributes):\n((?:    .*\n|\n)+)", text, re.M)
    return set(re.findall(r"\w+", " ".join(re.findall(r"^    ([\w*][\w*, ]*): \S", "".join(sections), re.M))))


def test_each_public_name_is_listed_once():
    assert set(LISTED) >= PUBLIC and len(set(LISTED)) == len(LISTED)


@pytest.mark.parametrize("name", sorted({*PUBLIC, *LISTED}))
def test_arguments_result_and_example(name):
    value = attrgetter(name)(jo)
    text = inspect.cleandoc(value.__doc__ or type(value).__doc__ or "")
    wanted, described = _to_describe(value), _described(text)
    assert not wanted - described, "undescribed"
    assert not {x for x in described - wanted if not (inspect.isclass(value) and hasattr(value, x))}, "out of date"
    assert not _called(value) or re.search(r"^Returns: \S", text, re.M)
    assert doctest.DocTestParser().get_examples(text)
