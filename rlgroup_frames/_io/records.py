"""What every reader yields, and the limits that they share."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

MAX_RECORD_BYTES = 128 << 20
MAX_DEPTH = 256
# A reject keeps this much of its line.
QUOTED_BYTES = 1000
TOO_LONG = f"longer than the limit of {MAX_RECORD_BYTES >> 20} MiB for one record"
TOO_DEEP = f"nested deeper than the limit of {MAX_DEPTH} levels"
TORN = "cut off at the end of the file, which may still be being written"


@dataclass(slots=True)
class Bad:
    """An unreadable line. A `damaged` one was a record, and keeps its place in the row order."""

    reason: str
    text: bytes = b""
    damaged: bool = True

    def __post_init__(self) -> None:
        self.text = self.text[:QUOTED_BYTES]


@dataclass(slots=True)
class Skip:
    """A line that is left out on purpose."""

    reason: str


class Unreadable(Exception):
    """A whole file cannot be read. The message is the cause."""


class Damaged(Unreadable):
    """The file looks like a log, so failing to read it is a finding and not just a note."""


Record = dict[str, Any]
# The one-based line, and a record, a Bad or a Skip.
Records = Iterator[tuple[int, Any]]
