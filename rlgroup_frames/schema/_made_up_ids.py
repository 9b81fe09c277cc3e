"""Made-up ids, for rollouts and groups that have none in the log.

An id is a file name and a line: `3.jsonl#L17`. If a line holds several rollouts, an index follows:
`3.jsonl#L17.2`. If two files of one step have the same name, the second is called `3.jsonl~2`. Only
this module knows this syntax.
"""

import polars as pl

_MARK = "#L"
# Matches the end of every made-up id, and captures the line number.
ENDING = rf"{_MARK}(\d+)(?:\.\d+)*$"


def make_id(name: str, line: int | None, place: int = 0) -> str:
    """The id of a rollout. The first rollout of a line gets no index.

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
    """Replace the file name `old` with `new` in made-up ids. Other ids do not change."""
    renamed = make_ids(new, ids.str.strip_prefix(old + _MARK))
    return pl.when(ids.str.starts_with(old + _MARK)).then(renamed).otherwise(ids)


def strip_file_name(ids: pl.Expr) -> pl.Expr:
    """Drop the file name from made-up ids, since a file can be renamed. Keep other ids whole."""
    return pl.coalesce(ids.str.extract(ENDING, 0), ids)


def are_all_made_up(rows: pl.DataFrame) -> bool:
    """Whether every `rollout_id` names its row's own file and line."""
    own, file, line = pl.col("rollout_id"), pl.col("source_file"), pl.col("source_line")
    # To save time, the patterns run only on each file's first row, and on ids that do not end in
    # their own line number.
    doubtful = rows.select(own, file, line.cast(pl.String)).filter(
        ~own.str.ends_with(_MARK + line).fill_null(False) | file.ne_missing(file.shift())
    )
    name, number = (own.str.extract(rf"^(.*?)(?:~\d+)?{ENDING}", n) for n in (1, 2))
    is_made_up = file.str.contains(name.str.replace(".*/", ""), literal=True) & (number == line)
    return bool(doubtful.select(is_made_up.fill_null(False).all()).item())
