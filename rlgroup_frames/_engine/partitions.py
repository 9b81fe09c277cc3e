"""Divide a run into partitions that hold whole steps."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from rlgroup_frames._store.manifest import Log, PartRows, part_file
from rlgroup_frames.schema._quirks import Quirk
from rlgroup_frames.schema._summary import Summary
from rlgroup_frames.schema._tokens import FEW_BYTES, FEW_TOKENS

# A partition is full at this many rows, or at this many bytes of parts.
PARTITION_ROWS, PARTITION_BYTES = 100_000, 256 << 20
# A run's newest steps are kept in partitions this many times smaller, since the last partition is
# derived again for every new step.
_TAIL_DIVISOR = 8

Step = tuple[str | None, int | None]


class Range(NamedTuple):
    """Consecutive rows of one part, from one log."""

    order: int
    file: str
    offset: int
    length: int
    part_length: int
    path: str
    # The name of the log's run: as it is written in the part, and as it is now.
    stored_run: str = ""
    run: str = ""
    # The log's name, and the name to use in generated ids, which is unique within a step.
    name: str = ""
    id_name: str = ""
    # `~launchN` if a restart replaced these rows.
    launch: str = ""
    # If only some of the rows are wanted: their indexes in the part, as little-endian uint32.
    picked: bytes = b""


@dataclass(frozen=True)
class Partition:
    """Whole steps of one run: the unit in which tables are computed and cached."""

    run: str
    quirks: tuple[Quirk, ...]
    # The ranges with each step's rows. A range may hold rows of other steps too.
    steps: dict[Step, list[Range]]
    rejects: list[Range]
    rows: int
    size: int
    # Rows from other files that add to these rollouts, such as late rewards, in log order.
    updates: list[Range]

    def by_run(self) -> "list[Partition]":
        """One partition for each run. Only a `Pool` has more than one."""
        return [self]

    def ranges(self) -> list[Range]:
        return sorted({rows for ranges in self.steps.values() for rows in ranges})


@dataclass
class StoredRun:
    """What the store holds of one run."""

    name: str
    format: str
    quirks: tuple[Quirk, ...] = ()
    # The trainer's default estimator.
    estimator: str | None = None
    logs: dict[Log, None] = field(default_factory=dict)
    summary: Summary | None = None
    components: set[str] = field(default_factory=set)
    ranges: dict[Step, list[Range]] = field(default_factory=lambda: defaultdict(list))
    updates: dict[Step, list[Range]] = field(default_factory=lambda: defaultdict(list))
    rejects: dict[str, list[Range]] = field(default_factory=dict)
    rows: Counter[Step] = field(default_factory=Counter)
    sizes: Counter[Step] = field(default_factory=Counter)
    chars: int = 0
    # Steps with an advantage other than 0.
    informative: set[Step] = field(default_factory=set)
    # Steps that only log the previous batch again, with their row counts.
    repeated: Counter[Step] = field(default_factory=Counter)
    # Whether `_tables/routing.py` has listed each row under the step that it finally belongs to.
    is_routed: bool = False

    @property
    def crosses_steps(self) -> bool:
        """Whether a step's rows may be listed under other steps, so that none can be read alone."""
        return Quirk.CROSSES_STEPS in self.quirks and not self.is_routed

    def has_few_tokens(self) -> bool:
        tokens = sum(rows.tokens for log in self.logs for rows in log.part_rows())
        ends = (chunk.end for log in self.logs for chunk in log.chunks)
        return 0 < tokens <= FEW_TOKENS and max(ends) <= FEW_BYTES

    def steps(self) -> list[Step]:
        return sorted(self.rows, key=lambda s: (s[1] is not None, s[1] or 0, s[0] or ""))

    def select(self, steps: list[Step]) -> Partition:
        ranges = {step: self.ranges[step] for step in steps}
        paths = dict.fromkeys(rows.path for own in ranges.values() for rows in own)
        rejects = [rows for path in paths for rows in self.rejects.get(path, [])]
        rows, size = self._measure(steps)
        updated = list(self.updates) if self.crosses_steps else steps
        updates = sorted({rows for step in updated for rows in self.updates.get(step, [])})
        return Partition(self.name, self.quirks, ranges, rejects, rows, size, updates)

    def partitions(self) -> Iterator[Partition]:
        """The run's partitions. They fill in step order, so a new step changes only the last."""
        if self.crosses_steps:
            yield self.select(self.steps())
            return
        *full, tail = self._fill(self.steps(), 1)
        yield from map(self.select, [*full, *(self._fill(tail, _TAIL_DIVISOR) if full else [tail])])

    def _fill(self, steps: list[Step], divisor: int) -> list[list[Step]]:
        filled: list[list[Step]] = [[]]
        rows = size = 0
        for block in self._group_by_shared_parts(steps):
            more_rows, more_size = self._measure(block)
            rows, size = rows + more_rows, size + more_size
            if filled[-1] and (rows * divisor > PARTITION_ROWS or size * divisor > PARTITION_BYTES):
                filled.append([])
                rows, size = more_rows, more_size
            filled[-1] += block
        return filled

    def _group_by_shared_parts(self, steps: list[Step]) -> Iterator[list[Step]]:
        """Keep adjacent steps that share a part together, unless they are too large.

        A part that two partitions share cannot be published as it is, so its text is stored twice.
        """
        files = [{rows.file for rows in self.ranges[step]} for step in steps]
        edges = [n for n in range(1, len(steps)) if files[n].isdisjoint(files[n - 1])]
        for start, end in pairwise([0, *edges, len(steps)]):
            rows, size = self._measure(block := steps[start:end])
            if rows <= PARTITION_ROWS and 2 * size <= PARTITION_BYTES:
                yield block
            else:
                yield from ([step] for step in block)

    def _measure(self, steps: list[Step]) -> tuple[int, int]:
        """The rows and bytes of these steps."""
        return sum(self.rows[step] for step in steps), sum(self.sizes[step] for step in steps)


def list_reject_ranges(log: Log) -> list[Range]:
    return [
        make_range(0, rows, "rejects", log) for rows in log.part_rows() if "rejects" in rows.tables
    ]


def make_range(order: int, rows: PartRows, table: str, log: Log) -> Range:
    file = part_file(rows.part, table)
    return Range(order, file, *rows.tables[table], log.path, name=log.layout.name)
