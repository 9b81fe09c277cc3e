"""Ids for rollouts and groups that the log gives none: a file's name and a line, `3.jsonl#L17`.

Where a line holds several, a place follows, as in `3.jsonl#L17.2`. Where two files of one step have
the same name, the second is called `3.jsonl~2`. Only this module knows that form.
"""

import polars as pl

_MARK = "#L"
# How every made-up id ends. The group is its line.
ENDING = rf"{_MARK}(\d+)(?:\.\d+)*$"


def make_id(name: str, line: int | None, place: int = 0) -> str:
    """The first of a line has no place.

    >>> make_id("3.jsonl", 17), make_id("3.jsonl", 17, 2)
    ('3.jsonl#L17', '3.jsonl#L17.2')
    """
    return f"{make_prefix(name)}{line}" + (f".{place}" if place else "")


def make_prefix(name: str) -> str:
    """How all ids of one file begin."""
    return name + _MARK


def number_namesake(name: str, number: int) -> str:
    return f"{name}~{number}"


def make_ids(name: pl.Expr, line: pl.Expr) -> pl.Expr:
    return pl.concat_str(name, line, separator=_MARK)


def rename_ids(ids: pl.Expr, old: pl.Expr, new: pl.Expr) -> pl.Expr:
    """Give the ids that were made from the name `old` the name `new`. Others stay as they are."""
    renamed = make_ids(new, ids.str.strip_prefix(old + _MARK))
    return pl.when(ids.str.starts_with(old + _MARK)).then(renamed).otherwise(ids)


def without_file_name(ids: pl.Expr) -> pl.Expr:
    """Of a made-up id, the part that stays when its file is renamed. Others stay whole."""
    return pl.coalesce(ids.str.extract(ENDING, 0), ids)


def are_all_made_up(rows: pl.DataFrame) -> bool:
    """Whether every `rollout_id` names its row's own file and line."""
    own, file, line = pl.col("rollout_id"), pl.col("source_file"), pl.col("source_line")
    # Ids that end in their own line are all alike, so each file's first stands for them.
    doubtful = rows.select(own, file, line.cast(pl.String)).filter(
        ~own.str.ends_with(_MARK + line).fill_null(False) | file.ne_missing(file.shift())
    )
    name, number = (own.str.extract(rf"^(.*?)(?:~\d+)?{ENDING}", n) for n in (1, 2))
    is_made_up = file.str.contains(name.str.replace(".*/", ""), literal=True) & (number == line)
    return bool(doubtful.select(is_made_up.fill_null(False).all()).item())
