"""The manifest: which bytes of which log became which rows of which part.

These structs are written into `manifest.json`. Renaming a field, or reordering those of an
`array_like` struct, needs a new `FORMAT_VERSION` and a step in `migrations.py`.
"""

import os
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from rlgroup_frames._formats.base import Layout
from rlgroup_frames._formats.places import RunKey
from rlgroup_frames._settings import Settings
from rlgroup_frames.schema._launches import LAUNCH_ENDING
from rlgroup_frames.schema._summary import Summary

KIND = "rlgroup_frames store"
FORMAT_VERSION = 3

# A `run_id`, a split and a step.
StepKey = tuple[str | None, str | None, int | None]


class StepCount(msgspec.Struct, array_like=True):
    """How many rows of one step a `PartRows` holds."""

    # Null if the rows have no `run_id` of their own, and so belong to their log's run.
    run_id: str | None
    split: str | None
    step: int | None
    rows: int
    nonzero_advantages: int
    # The length of the responses, in characters.
    chars: int = 0
    # 0 for current rows. N for rows that a restart replaced, which form the run `NAME~launchN`.
    launch: int = 0
    # Whether another log has these rows too, and they are counted there.
    copied: bool = False

    @property
    def key(self) -> StepKey:
        return self.run_id, self.split, self.step


class PartRows(msgspec.Struct, omit_defaults=True):
    """The rows that one chunk put into one part."""

    part: str
    # Per stored table: the offset, the number of rows, and the part's full length.
    tables: dict[str, tuple[int, int, int]] = {}
    # Rows of a step that is not listed here are ignored.
    steps: list[StepCount] = []
    # The total length of its rows' per-token lists, which are stored in the part's `.tokens` file.
    tokens: int = 0


class Chunk(msgspec.Struct, omit_defaults=True):
    """A byte range of a log. Each of its lines is a record, a reject or skipped."""

    start: int
    end: int
    digest: str = ""
    # Whether it ends on a line break of a plain JSON Lines file, so that more may follow it.
    closed: bool = False
    last_line: int = 0
    records: int = 0
    skipped: dict[str, int] = {}
    components: list[str] = []
    # The run's name when the chunk was parsed, which is the `run_id` written into its parts.
    run_id: str = ""
    # A digest of the rollouts, for formats that log one training batch under several steps.
    batch: str = ""
    parts: list[PartRows] = []


class Log(msgspec.Struct, omit_defaults=True, eq=False):
    """One log file. Its entry and rows stay after the file is deleted."""

    path: str
    # `home` is the run that the path suggests, and `run` is the run that the log belongs to. They
    # differ after the file has been archived outside its run's folder.
    home: RunKey
    run: RunKey
    layout: Layout
    # The version and the settings that it was parsed with.
    parsed_with: str
    stamp: str = ""
    inode: str = ""
    chunks: list[Chunk] = []
    # Whether the last audit found it at `path`.
    present: bool = True
    # The path of another log that has all of this log's rows. A copy is not counted.
    copy_of: str | None = None
    # For a full or partial copy: the original's name, and the step in that name.
    named_like: tuple[str, int | None] | None = None

    def part_rows(self) -> Iterator[PartRows]:
        return (rows for chunk in self.chunks for rows in chunk.parts)

    def step_counts(self) -> Iterator[StepCount]:
        return (count for rows in self.part_rows() for count in rows.steps)

    def steps(self) -> set[int | None]:
        return {count.step for count in self.step_counts()}

    def known_steps(self) -> set[int]:
        return {count.step for count in self.step_counts() if count.step is not None}

    def step_keys(self) -> set[StepKey]:
        return {count.key for count in self.step_counts()}

    def count_rows(self) -> int:
        return sum(count.rows for count in self.step_counts())

    def mark_as_copy_of(self, original: "Log") -> None:
        self.copy_of = original.path
        for count in self.step_counts():
            count.copied = True

    def part_files(self) -> set[str]:
        own = {part_file(rows.part, table) for rows in self.part_rows() for table in rows.tables}
        return own | {part_file(rows.part, "tokens") for rows in self.part_rows() if rows.tokens}


class PassedOver(msgspec.Struct, array_like=True):
    """Why a file was skipped."""

    reason: str
    damaged: bool = False
    stamp: str = ""
    parsed_with: str = ""


class Curves(msgspec.Struct, array_like=True):
    """A file that was searched for the trainer's curves."""

    stamp: str = ""
    # The part with the file's curves, if it had any, and a digest of the curves.
    file: str | None = None
    digest: str = ""
    # Whether the user named it.
    named: bool = False


class Seal(NamedTuple):
    """The size, modification time and digest that a file of the store was written with."""

    size: int
    modified: int
    digest: str


class Derived(msgspec.Struct, array_like=True):
    """One table of one partition."""

    # Below `_store/`. This names a part itself if the table needs no change to it.
    files: list[str]
    rows: int
    # For a check's evidence: how many cases were examined.
    examined: int = 0


class Kept(msgspec.Struct, array_like=True):
    """A behavior's values that came from user code or a model, which the store cannot recompute."""

    # Below `_store/`.
    file: str
    digest: str
    # A digest of how the logs were parsed at the time.
    reading: str
    has_quotes: bool
    # A digest of the question that a model was asked. Empty if code gave the values.
    question: str = ""


class Manifest(msgspec.Struct, kw_only=True):
    kind: str = KIND
    format_version: int = FORMAT_VERSION
    settings: Settings = msgspec.field(default_factory=Settings)
    logs: list[Log] = []
    passed_over: dict[str, PassedOver] = {}
    # By run folder.
    summaries: dict[str, Summary] = {}
    # By file. Curves that a restart replaced are under `PATH~launchN`.
    curves: dict[str, Curves] = {}
    # Each moved run's old and new location.
    moves: list[tuple[RunKey, RunKey]] = []
    # By the behavior's name.
    marks: dict[str, Kept] = {}
    # By file, below `_store/`.
    seals: dict[str, Seal] = {}
    # Cached work, by a digest of its inputs.
    plans: dict[str, Any] = {}
    derived: dict[str, Derived] = {}
    # The last audit's findings and evidence, by the name of their SQL view.
    results: dict[str, str] = {}

    def counted(self) -> list[Log]:
        """The logs that are not copies."""
        return [log for log in self.logs if log.copy_of is None]

    def part_files(self) -> set[str]:
        curves = {curves.file for curves in self.curves.values() if curves.file}
        return curves | {file for log in self.logs for file in log.part_files()}

    def files(self) -> set[str]:
        """Every file below `_store/` that the manifest refers to."""
        derived = {file for table in self.derived.values() for file in table.files}
        kept = {kept.file for kept in self.marks.values()}
        return self.part_files() | derived | kept | set(self.results.values())


def find_last_launch(logs: Iterable[Log]) -> int:
    """The highest N of any `~launchN` in these logs, or 0."""
    return max((count.launch for log in logs for count in log.step_counts()), default=0)


def launch_suffix(launch: int) -> str:
    """`~launchN`, or nothing for current rows."""
    return f"~launch{launch}" if launch else ""


def split_launch(name: str) -> tuple[str, str]:
    """A run's name without its `~launchN` suffix, and that suffix."""
    bare = re.sub(LAUNCH_ENDING, "", name)
    return bare, name.removeprefix(bare)


def name_derived_file() -> str:
    return f"derived/{os.urandom(12).hex()}"


def part_file(part: str, table: str) -> str:
    # Parquet under another suffix, so that a search for *.parquet finds each row once.
    return f"parts/{part}.{table}"
