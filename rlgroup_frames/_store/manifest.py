"""The manifest: which bytes of which log became which rows of which part."""

import os
import re
from collections.abc import Iterator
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
    # Null stands for the log's own run.
    run_id: str | None
    split: str | None
    step: int | None
    rows: int
    nonzero_advantages: int
    # What the policy wrote.
    chars: int = 0
    # 0 for a run's latest launch. Those that it superseded are numbered from 1, oldest first.
    launch: int = 0
    # Whether another log stands for these rows.
    copied: bool = False

    @property
    def key(self) -> StepKey:
        return self.run_id, self.split, self.step


class PartRows(msgspec.Struct, omit_defaults=True):
    """The rows that one chunk put into one part."""

    part: str
    # Per stored table: the offset, the number of rows, and the part's full length.
    tables: dict[str, tuple[int, int, int]] = {}
    # The steps that count. The rows of any other are left out.
    steps: list[StepCount] = []
    # How many tokens its rows have lists for. Those are stored beside the part.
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
    # The run's name at the time of parsing, as the parts hold it.
    run_id: str = ""
    # A digest of the rollouts, for formats that log one training batch under several steps.
    batch: str = ""
    parts: list[PartRows] = []


class Log(msgspec.Struct, omit_defaults=True, eq=False):
    """One log file, or what is left of it once the file is gone."""

    path: str
    # The run that its path suggests, and the one that it belongs to. They differ once it has been
    # archived outside its run's folder.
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
    # The log that holds all its rows too. A copy is not counted.
    copy_of: str | None = None
    # For a copy or piece of another log: that one's name, and the step in it.
    named_like: tuple[str, int | None] | None = None

    def part_rows(self) -> Iterator[PartRows]:
        return (rows for chunk in self.chunks for rows in chunk.parts)

    def step_counts(self) -> Iterator[StepCount]:
        return (count for rows in self.part_rows() for count in rows.steps)

    def steps(self) -> set[int | None]:
        return {count.step for count in self.step_counts()}

    def part_files(self) -> set[str]:
        own = {part_file(rows.part, table) for rows in self.part_rows() for table in rows.tables}
        return own | {part_file(rows.part, "tokens") for rows in self.part_rows() if rows.tokens}


class PassedOver(msgspec.Struct, array_like=True):
    reason: str
    damaged: bool = False
    stamp: str = ""
    parsed_with: str = ""


class Curves(msgspec.Struct, array_like=True):
    """A file that was searched for the trainer's curves."""

    stamp: str = ""
    # The part that holds them, if it had any, and a digest of that.
    file: str | None = None
    digest: str = ""
    # Whether the user named it.
    named: bool = False


class Seal(NamedTuple):
    """What a file of the store was when it was written."""

    size: int
    modified: int
    digest: str


class Derived(msgspec.Struct, array_like=True):
    """One table of one partition."""

    # Below `_store/`. A part that needs no change stands for itself.
    files: list[str]
    rows: int
    # For a check's evidence: how many cases were examined.
    examined: int = 0


class Kept(msgspec.Struct, array_like=True):
    """The values of a behavior that the store cannot compute itself."""

    # Below `_store/`.
    file: str
    digest: str
    # A digest of how the logs were parsed at the time.
    reading: str
    has_quotes: bool
    # A digest of the question that they answer. Empty if code gave them.
    question: str = ""


class Manifest(msgspec.Struct, kw_only=True):
    kind: str = KIND
    format_version: int = FORMAT_VERSION
    settings: Settings = msgspec.field(default_factory=Settings)
    logs: list[Log] = []
    passed_over: dict[str, PassedOver] = {}
    # By run folder.
    summaries: dict[str, Summary] = {}
    # By file. Superseded curves have the suffix of a launch after its path.
    curves: dict[str, Curves] = {}
    # Where runs lay before they moved, and where they are now.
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
        return [log for log in self.logs if log.copy_of is None]

    def part_files(self) -> set[str]:
        curves = {curves.file for curves in self.curves.values() if curves.file}
        return curves | {file for log in self.logs for file in log.part_files()}

    def files(self) -> set[str]:
        """Everything below `_store/` that it refers to."""
        derived = {file for table in self.derived.values() for file in table.files}
        kept = {kept.file for kept in self.marks.values()}
        return self.part_files() | derived | kept | set(self.results.values())


def launch_suffix(launch: int) -> str:
    """What follows a run's name in the name of one of its launches."""
    return f"~launch{launch}" if launch else ""


def split_launch(name: str) -> tuple[str, str]:
    """A name without the suffix of a launch, and that suffix."""
    bare = re.sub(LAUNCH_ENDING, "", name)
    return bare, name.removeprefix(bare)


def derived_file() -> str:
    return f"derived/{os.urandom(12).hex()}"


def part_file(part: str, table: str) -> str:
    # Parquet under another suffix, so that a search for *.parquet finds each row once.
    return f"parts/{part}.{table}"
