"""What `--column NAME=...` can say besides a field: `none`, `text:VALUE` and `path:REGEX`."""

import re
from pathlib import PurePath

from rlgroup_frames._errors import RlgroupError, unknown
from rlgroup_frames._formats import format_named
from rlgroup_frames._formats.guessing.fields import COLUMNS
from rlgroup_frames._formats.values import BadRecord
from rlgroup_frames._settings import Settings

_SHORT = {"advantage": "logged_advantage", "task": "task_id", "group": "group_id", "run": "run_id"}


def check_columns(settings: Settings) -> None:
    if settings.format:
        format_named(settings.format)
    for column, source in settings.columns.items():
        if _SHORT.get(column, column) not in COLUMNS:
            raise unknown("column", column, COLUMNS)
        try:
            re.compile(source.removeprefix("path:") if source.startswith("path:") else "")
        except re.error as error:
            raise RlgroupError(f"{column}={source} is no regular expression: {error}.") from None


def chosen_columns(settings: Settings, path: PurePath) -> tuple[dict[str, str], dict[str, str]]:
    """The field of each column that the user set, empty where it has none, and the fixed values."""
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
                raise BadRecord(f"it is no {column}")
        except BadRecord as error:
            raise RlgroupError(f"{name}={source} gives {fixed[column]!r}: {error}.") from None
    return fields, fixed
