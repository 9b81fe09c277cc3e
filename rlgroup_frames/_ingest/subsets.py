"""Count once the rows of a table that was picked from another, such as `correct_samples.jsonl`."""

import re
from collections import Counter
from functools import cache
from pathlib import PurePath

from rlgroup_frames._formats import FORMATS
from rlgroup_frames._ingest.fingerprints import Fingerprints
from rlgroup_frames._ingest.overlaps import are_shards
from rlgroup_frames._store.manifest import Log, StepKey
from rlgroup_frames.schema._quirks import Quirk

_PICKED = re.compile(r"correct|wrong|filter|best|worst|top|select|fail|success|accept|reject", re.I)
# Fewer different responses than this can be equal by chance.
_LEAST_ROWS = 8


def is_table(log: Log) -> bool:
    return Quirk.HOME_MADE in FORMATS[log.layout.format].quirks


def mark_subsets(logs: list[Log], changed: set[Log], prints: Fingerprints) -> None:
    """Mark each table whose rows all lie in one other, in its own folder or in one above."""
    tables = [log for log in logs if is_table(log) and log.layout.answered and not log.copy_of]
    if len({log.run for log in tables}) < 2 or changed.isdisjoint(tables):
        return

    @cache
    def rows_of(log: Log) -> Counter[tuple[StepKey, int]]:
        keys = {count.key for count in log.step_counts()}
        return Counter((key, row) for key in keys for row in prints.step(log, key)["row"])

    tables.sort(key=lambda log: (-sum(c.rows for c in log.step_counts()), log.path.count("/")))
    for n, log in enumerate(tables):
        # Two runs that share a seed begin alike, so with steps the name must speak of a choice.
        if log.steps() != {None} and not _PICKED.search(PurePath(log.path).name):
            continue
        for other in tables[:n]:
            is_near = PurePath(log.run.root).is_relative_to(other.run.root)
            if other.copy_of or other.run == log.run or not is_near or are_shards(log, other):
                continue
            own, theirs = rows_of(log), rows_of(other)
            if len(own) >= _LEAST_ROWS and all(theirs[row] >= k for row, k in own.items()):
                log.copy_of = other.path
                for count in log.step_counts():
                    count.copied = True
                break
