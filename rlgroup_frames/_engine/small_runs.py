"""Let small runs share a partition, since a table costs about as much for 30 rows as for 3,000."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from rlgroup_frames._engine.partitions import Partition, Range, Step
from rlgroup_frames.schema._quirks import Quirk

# The most rows of a small run, and the most rows of a pool.
_SMALL_ROWS, _POOL_ROWS = 1_000, 20_000
_SMALL_BYTES = 200_000
# With fewer small runs than this, each keeps its own cached tables.
LEAST_RUNS = 8
_CANNOT_SHARE = {Quirk.CROSSES_STEPS, Quirk.NUMBERS_BY_FILE, Quirk.RESCORED}


@dataclass(frozen=True)
class Pool(Partition):
    """The partitions of several runs that have one plan."""

    members: list[Partition] = field(default_factory=list)

    def by_run(self) -> list[Partition]:
        return self.members


def may_share(partition: Partition) -> bool:
    is_plain = not partition.updates and _CANNOT_SHARE.isdisjoint(partition.quirks)
    return is_plain and partition.rows <= _SMALL_ROWS and partition.size <= _SMALL_BYTES


def pool_partitions(partitions: Sequence[Partition]) -> Iterator[Pool]:
    """Pools of these partitions, which must have the same quirks and plan."""
    members: list[Partition] = []
    rows = 0
    for partition in partitions:
        if rows + partition.rows > _POOL_ROWS:
            yield _make_pool(members)
            members, rows = [], 0
        members.append(partition)
        rows += partition.rows
    yield _make_pool(members)


def _make_pool(members: list[Partition]) -> Pool:
    steps = defaultdict[Step, list[Range]](list)
    for member in members:
        for step, ranges in member.steps.items():
            steps[step] += ranges
    return Pool(
        run="\n".join(member.run for member in members),
        quirks=members[0].quirks,
        steps=dict(steps),
        rejects=list(dict.fromkeys(rows for member in members for rows in member.rejects)),
        rows=sum(member.rows for member in members),
        size=sum(member.size for member in members),
        updates=[],
        members=members,
    )
