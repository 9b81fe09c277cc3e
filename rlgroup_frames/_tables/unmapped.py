"""Find fields of the user's own that may hold a column which seems to be missing.

Their names are not the usual ones, so they are only suggested to the user, and never used.
"""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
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
_NAMES_SCORES = re.compile(r"(scores|rewards|criteria|rubric|ratings|grades|breakdown)$", re.I)
_MOST_SOURCES = 30


def suggest_fields(rows: pl.DataFrame, extras: list[Record]) -> dict[str, str]:
    """For each missing column, the field that may hold it.

    `rows` are rollouts in log order, and `extras` their other fields.
    """
    texts, numbers = (dict(_list_fields(extras, kind)) for kind in (str, int))
    groups = rows["group_number"]
    is_grouped = rows["group_id"].count() > 0
    found = {
        "task_id": None if is_grouped else _guess_task(numbers | texts, rows["step_number"]),
        "components": None if rows["components"].count() else _guess_components(extras),
        "response": None if rows["response_key"].count() else _guess_response(texts, groups),
        "step": None if rows["step"].count() else _guess_step(numbers, groups),
        "data_source": None if rows["data_source"].count() else _guess_source(texts, groups),
    }
    return {column: field for column, field in found.items() if field}


def _list_fields(extras: list[Record], kind: type) -> Iterator[tuple[str, list[Any]]]:
    """The fields that hold this type in every row."""
    for name in extras[0] if extras else ():
        values = [extra.get(name) for extra in extras]
        if all(type(value) is kind for value in values):
            yield name, values


def _guess_task(fields: dict[str, list[Any]], steps: pl.Series) -> str | None:
    """The field that divides the steps into the most equal blocks of adjacent rollouts."""
    n_blocks = {}
    for name, values in fields.items():
        keys = list(zip(steps, values, strict=True))
        sizes = [len(list(block)) for _, block in groupby(keys)]
        size, n_usual = Counter(sizes).most_common(1)[0]
        is_even = size > 1 and n_usual >= 0.9 * len(sizes)
        if is_even and len(set(keys)) == len(sizes) > steps.n_unique():
            n_blocks[name] = len(sizes)
    named = (name for name in n_blocks if not NAMES_NO_STEP.search(name))
    return max(named, key=n_blocks.__getitem__, default=None)


def _guess_components(extras: list[Record]) -> str | None:
    """An object of several numbers that is named like a judge's scores."""
    first = extras[0] if extras else {}
    numbers = [name for name, value in first.items() if type(value) in (int, float)]
    holders = Counter(name.rpartition(".")[0] for name in numbers)
    return next((h for h, n in holders.most_common() if n > 1 and _NAMES_SCORES.search(h)), None)


def _guess_response(texts: dict[str, list[str]], groups: pl.Series) -> str | None:
    """The longest text in which siblings differ."""
    lengths = {
        name: sum(map(len, values))
        for name, values in texts.items()
        if _count_pairs(groups, values) > groups.n_unique() and not _NAMES_NO_RESPONSE.search(name)
        if any(" " in value or not value.isascii() for value in values)
    }
    return max(lengths, key=lengths.__getitem__, default=None)


def _guess_step(numbers: dict[str, list[int]], groups: pl.Series) -> str | None:
    """The counter with most values that never falls, and stays the same over several tasks."""
    sizes = {name: len(set(values)) for name, values in numbers.items() if values == sorted(values)}
    fitting = [
        name
        for name, size in sizes.items()
        if 1 < size <= _count_pairs(groups, numbers[name]) / 2 and not NAMES_NO_STEP.search(name)
        if not _DESCRIBES_A_TASK.search(name)
        # A counter of each task's rollouts would split the groups into single rollouts.
        if 2 * _count_pairs(groups, numbers[name]) <= len(groups)
        or groups.n_unique() == len(groups)
    ]
    return max(fitting, key=sizes.__getitem__, default=None)


def _guess_source(texts: dict[str, list[str]], groups: pl.Series) -> str | None:
    """A text field that is named like a source, has few values, and is equal among siblings."""
    for name in filter(_NAMES_A_SOURCE.search, texts):
        is_few = 1 < len(set(texts[name])) <= min(_MOST_SOURCES, groups.n_unique() / 2)
        if is_few and _count_pairs(groups, texts[name]) == groups.n_unique():
            return name
    return None


def _count_pairs(groups: pl.Series, values: list[Any]) -> int:
    """The number of distinct (group, value) pairs."""
    return len(set(zip(groups.to_list(), values, strict=True)))
