"""Treat a table that is a subset of another, such as `correct_samples.jsonl`, as a copy."""

import re
from collections import Counter
from functools import cache
from pathlib import PurePath

from rlgroup_frames._ingest.fingerprints import Fingerprints
from rlgroup_frames._ingest.overlaps import are_shards, is_table
from rlgroup_frames._store.manifest import Log, StepKey

_PICKED = re.compile(r"correct|wrong|filter|best|worst|top|select|fail|success|accept|reject", re.I)
# Fewer different responses than this can be equal by chance.
_LEAST_ROWS = 8


def mark_subsets(logs: list[Log], changed: set[Log], prints: Fingerprints) -> None:
    """Mark each table whose rows are all in one other table, in the same folder or one above."""
    tables = [log for log in logs if is_table(log) and log.layout.answered and not log.copy_of]
    if len({log.run for log in tables}) < 2 or changed.isdisjoint(tables):
        return

    @cache
    def count_by_row(log: Log) -> Counter[tuple[StepKey, int]]:
        return Counter(
            (key, row) for key in log.step_keys() for row in prints.step(log, key)["row"]
        )

    tables.sort(key=lambda log: (-log.count_rows(), log.path.count("/")))
    for n, log in enumerate(tables):
        # Two runs with one seed begin alike. So a log with steps must also be named like a subset.
        if log.steps() != {None} and not _PICKED.search(PurePath(log.path).name):
            continue
        for other in tables[:n]:
            is_near = PurePath(log.run.root).is_relative_to(other.run.root)
            if other.copy_of or other.run == log.run or not is_near or are_shards(log, other):
                continue
            own, theirs = count_by_row(log), count_by_row(other)
            if len(own) >= _LEAST_ROWS and all(theirs[row] >= k for row, k in own.items()):
                log.mark_as_copy_of(other)
                break
