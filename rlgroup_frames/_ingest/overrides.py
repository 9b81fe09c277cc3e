"""Interpret `--column NAME=SOURCE`. A source is a field, `none`, `text:VALUE` or `path:REGEX`."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from rlgroup_frames._errors import RlgroupError, make_unknown_error
from rlgroup_frames._formats import get_format
from rlgroup_frames._formats.guessing.fields import COLUMNS
from rlgroup_frames._formats.nested import lookup
from rlgroup_frames._formats.values import BadRecord, to_number
from rlgroup_frames._io.records import Record, Unreadable
from rlgroup_frames._settings import Settings

_SHORT = {"advantage": "logged_advantage", "task": "task_id", "group": "group_id", "run": "run_id"}


def check_columns(settings: Settings) -> None:
    if settings.format:
        get_format(settings.format)
    for column, source in settings.columns.items():
        if _SHORT.get(column, column) not in COLUMNS:
            raise make_unknown_error("column", column, COLUMNS)
        try:
            re.compile(source.removeprefix("path:") if source.startswith("path:") else "")
        except re.error as error:
            raise RlgroupError(
                f"{column}={source} is not a valid regular expression: {error}."
            ) from None


def resolve_columns(settings: Settings, path: PurePath) -> tuple[dict[str, str], dict[str, str]]:
    """Each set column's field (empty if it has none), and the values from `text:` and `path:`."""
    fields, fixed = {}, {}
    for name, source in settings.columns.items():
        column = _SHORT.get(name, name)
        kind, _, rest = source.partition(":")
        fields[column] = "" if source == "none" or (rest and kind in ("text", "path")) else source
        if rest and kind == "text":
            fixed[column] = rest
        elif rest and kind == "path" and (matches := list(re.finditer(rest, path.as_posix()))):
            fixed[column] = matches[-1][1 if matches[-1].re.groups else 0]
        try:
            if column in fixed and COLUMNS[column][0](fixed[column], column) is None:
                raise BadRecord(f"that is not a valid {column}")
        except BadRecord as error:
            raise RlgroupError(f"{name}={source} gives {fixed[column]!r}: {error}.") from None
    return fields, fixed


def strip_list_path(record: Record, field: str) -> str:
    """A path without the lists that it crosses: `samples.reward` is `reward` in each sample."""
    names = field.split(".")
    for n in range(1, len(names)):
        items = lookup(record, ".".join(names[:n]))
        if type(items) is list and items and not re.fullmatch(r"-?\d+", names[n]):
            return strip_list_path(items[0], ".".join(names[n:]))
    return field


def refuse_wrong_types(fields: dict[str, str], sample: Sequence[Record]) -> None:
    """Refuse a field that was named for a numeric column, and never holds a number."""
    is_group = type(lookup(sample[0], fields.get("reward", "rewards"))) is list
    for column, field in fields.items():
        if COLUMNS[column][0] is not to_number and column != "step":
            continue
        values = [lookup(record, field) for record in sample]
        if column == "reward" or is_group:
            values = _flatten(values)
        faults = [_find_fault(column, field, v) for v in values if v not in (None, "")]
        if faults and all(faults):
            raise Unreadable(f"{faults[0]}, so it cannot be the {column}")


def _flatten(value: Any) -> list[Any]:
    return [item for inner in value for item in _flatten(inner)] if type(value) is list else [value]


def _find_fault(column: str, field: str, value: Any) -> str | None:
    if isinstance(value, str) and re.fullmatch(r"[\d\s.,]+", value):
        return None  # whether "," is a decimal or thousands separator is decided later
    try:
        COLUMNS[column][0](value, field)
    except BadRecord as error:
        return str(error)
    return None
