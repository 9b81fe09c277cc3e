"""Where Weights & Biases and MLflow keep the tables of a run."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from pathlib import PurePath

from rlgroup_frames._io import files

_RUN_FOLDER = re.compile(r"(.*?)/(?:files/media/table|(?<=/[0-9a-f]{32}/)artifacts)/(.+)")
# The number is W&B's own counter, not the training step.
_WANDB_TABLE = re.compile(r"(?P<key>.+)_(?P<counter>\d+)_[0-9a-f]{20}\.table(?=\.json)")


def is_wandb_table(path: PurePath) -> bool:
    return bool(_WANDB_TABLE.match(path.name))


def strip_counter(name: str) -> str:
    """A file's name without the counter and hash that W&B adds to a table's key.

    >>> strip_counter("completions_7_6c9b6b4e54dd73f12af6.table.json")
    'completions.json'
    """
    return _WANDB_TABLE.sub(r"\g<key>", name)


def strip_tracker_folders(path: PurePath) -> PurePath:
    """The path that a tracker's file would have if it were directly in the run's folder."""
    path = path.with_name(strip_counter(path.name))
    found = _RUN_FOLDER.fullmatch(path.as_posix())
    return PurePath(found[1], found[2]) if found else path


def list_earlier_tables(path: PurePath) -> Iterator[PurePath]:
    """The tables that W&B saved under the same key before this one, newest first."""
    if not (own := _WANDB_TABLE.match(path.name)):
        return
    folder, table = files.to_location(path.parent), (int(own["counter"]), path.name)
    tables = _list_tables(folder, own["key"])
    place = bisect_left(tables, table)
    if tables[place : place + 1] != [table]:
        _list_tables.cache_clear()
        tables = _list_tables(folder, own["key"])
        place = bisect_left(tables, table)
    yield from (path.with_name(tables[n][1]) for n in reversed(range(place)))


@lru_cache(maxsize=8)
def _list_tables(folder: str, key: str) -> list[tuple[int, str]]:
    """List one key's tables. A cached listing that has a table also has all earlier ones."""
    found = ((_WANDB_TABLE.match(name), name) for name in files.list_names(folder))
    return sorted((int(m["counter"]), name) for m, name in found if m and m["key"] == key)
