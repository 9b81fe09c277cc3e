"""Fields of a home-made log that look like a column which it seems to lack.

Their names are not the usual ones, so they are only suggested to the user, and never taken.
"""

import re
from collections.abc import Iterator
from typing import Any

import polars as pl

from rlgroup_frames._formats.guessing.guesses import NAMES_A_TIME, NAMES_NO_STEP
from rlgroup_frames._io.records import Record

_NAMES_A_SOURCE = re.compile(
    r"source|data_?set|domain|category|subject|topic|bench|suite|env|task", re.I
)
_NAMES_NO_RESPONSE = re.compile(f"judge|grader|critic|verdict|feedback|error|{NAMES_A_TIME}", re.I)
# Tasks are often sorted by such a number.
_DESCRIBES_A_TASK = re.compile(
    r"difficult|level|tier|grade|depth|hops|size|len|tokens|count(?!er)|^n(um)?_|year|label", re.I
)
_MOST_SOURCES = 30


def suggestions(rows: pl.DataFrame, extras: list[Record]) -> dict[str, str]:
    """By column, the field that may hold it.

    `rows` are rollouts in log order, and `extras` their other fields.
    """
    texts, numbers = (dict(_fields_of(extras, kind)) for kind in (str, int))
    groups = rows["group_number"]
    found = {
        "response": None if rows["response_key"].count() else _response(texts, groups),
        "step": None if rows["step"].count() else _step(numbers, groups),
        "data_source": None if rows["data_source"].count() else _source(texts, groups),
    }
    return {column: field for column, field in found.items() if field}


def _fields_of(extras: list[Record], kind: type) -> Iterator[tuple[str, list[Any]]]:
    """The fields that hold this type in every row."""
    for name in extras[0] if extras else ():
        values = [extra.get(name) for extra in extras]
        if all(type(value) is kind for value in values):
            yield name, values


def _response(texts: dict[str, list[str]], groups: pl.Series) -> str | None:
    """The longest text in which siblings differ."""
    lengths = {
        name: sum(map(len, values))
        for name, values in texts.items()
        if _pairs(groups, values) > groups.n_unique() and not _NAMES_NO_RESPONSE.search(name)
        if any(" " in value or not value.isascii() for value in values)
    }
    return max(lengths, key=lengths.__getitem__, default=None)


def _step(numbers: dict[str, list[int]], groups: pl.Series) -> str | None:
    """The finest counter that never falls, and that stays the same over several tasks."""
    sizes = {name: len(set(values)) for name, values in numbers.items() if values == sorted(values)}
    fitting = [
        name
        for name, size in sizes.items()
        if 1 < size <= _pairs(groups, numbers[name]) / 2 and not NAMES_NO_STEP.search(name)
        if not _DESCRIBES_A_TASK.search(name)
        # One that numbers each task's rollouts would leave groups of one.
        if 2 * _pairs(groups, numbers[name]) <= len(groups) or groups.n_unique() == len(groups)
    ]
    return max(fitting, key=sizes.__getitem__, default=None)


def _source(texts: dict[str, list[str]], groups: pl.Series) -> str | None:
    """A text with a source's name and a few values, which siblings share."""
    for name in filter(_NAMES_A_SOURCE.search, texts):
        is_few = 1 < len(set(texts[name])) <= min(_MOST_SOURCES, groups.n_unique() / 2)
        if is_few and _pairs(groups, texts[name]) == groups.n_unique():
            return name
    return None


def _pairs(groups: pl.Series, values: list[Any]) -> int:
    """The distinct values in each group, summed."""
    return len(set(zip(groups.to_list(), values, strict=True)))
