"""Grade one file of a store's rollouts, and write the result as a part of a new store."""

import os
import queue
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import polars as pl

from rlgroup_frames._formats import components
from rlgroup_frames._formats.nested import parse_object
from rlgroup_frames._formats.values import as_json
from rlgroup_frames._rescoring.graders import Grade
from rlgroup_frames._rescoring.inputs import Rollout
from rlgroup_frames._rescoring.signatures import Function
from rlgroup_frames._rescoring.supervisor import Supervisor
from rlgroup_frames._store.folder import Store
from rlgroup_frames._store.manifest import PartRows, Seal, StepCount, part_file
from rlgroup_frames._tables.grading import PREDICTIONS
from rlgroup_frames._transforms.frames import GROUP_KEY, solo

# Groups are handed to a grader's process this many at a time.
_GROUPS_AT_ONCE = 16

Grader = Callable[[list[list[Rollout]]], Iterator[list[Grade]]]


class Written(NamedTuple):
    # For each log: its path, its components' names and its rows in the new part.
    logs: list[tuple[str, list[str], PartRows]]
    seals: dict[str, Seal]
    # How often each error occurred. None counts the rollouts that were graded.
    errors: Counter[str | None]


@contextmanager
def start_graders(grader: str | Function, processes: int, timeout: float) -> Iterator[Grader]:
    """Give a function that grades groups in several processes, and yields grades in order."""
    supervisors = [Supervisor(grader, timeout) for _ in range(processes)]
    idle = queue.SimpleQueue[Supervisor]()

    def grade_batch(groups: list[list[Rollout]]) -> list[Grade]:
        supervisor = idle.get()
        try:
            return supervisor.grade(groups)
        finally:
            idle.put(supervisor)

    def grade_all(groups: list[list[Rollout]]) -> Iterator[list[Grade]]:
        size = max(1, min(_GROUPS_AT_ONCE, len(groups) // processes))
        return threads.map(grade_batch, (groups[n : n + size] for n in range(0, len(groups), size)))

    threads = ThreadPoolExecutor(processes)
    try:
        for supervisor in supervisors:
            idle.put(supervisor)
        supervisors[0].start()  # a grader that cannot be loaded is refused before any work
        yield grade_all
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for supervisor in supervisors:
            supervisor.close()


def rescore_part(
    rows: pl.DataFrame,
    given: list[Rollout],
    before: pl.DataFrame,
    calls: pl.DataFrame,
    grader: Grader,
    store: Store,
    advance: Callable[[int], Any],
) -> Written:
    """Grade `rows`, and write them to `store` with their model `calls`.

    `given` has the grader's inputs for each row. `before` has each row's old `advantage` and
    `grouped_by`.
    """
    numbered = rows.with_row_index().group_by(*GROUP_KEY, solo(), maintain_order=True).agg("index")
    members = numbered["index"].to_list()
    graded: list[Grade] = []
    for batch in grader([[given[n] for n in group] for group in members]):
        graded += batch
        advance(len(batch))
    by_row = dict(zip((n for group in members for n in group), graded, strict=True))
    grades = [by_row[n] for n in range(len(rows))]
    old = zip(
        *rows["extra", "components", "reward"],
        *before["advantage", "grouped_by"],
        grades,
        strict=True,
    )
    rows = rows.with_columns(
        reward=pl.Series([grade.reward for grade in grades], dtype=pl.Float64),
        components=pl.Series(
            [g.components and components.encode_components({**g.components}) for g in grades],
            dtype=pl.Binary,
        ).cast(pl.String),
        extra=pl.Series([_build_extra(*values) for values in old], dtype=pl.String),
        # Keep the groups as they were. The turns are already merged into rollouts.
        logged_group_id="group_id",
        turn=pl.lit(None, pl.Int64),
        logged_advantage=pl.lit(None, pl.Float64),
        prediction_found=pl.lit(None, pl.Boolean),
    )
    return _write_part(rows, calls, grades, store)


def _build_extra(
    extra: str | None,
    parts: str | None,
    reward: float | None,
    advantage: float | None,
    grouped_by: str,
    grade: Grade,
) -> str:
    fields = parse_object(extra or "{}") or {}
    # Move the old grader's extracted answers aside, so they are not taken for the new grader's.
    before = {name: fields.pop(name) for name in PREDICTIONS if name in fields}
    before |= {
        "old_reward": reward and repr(reward),  # as text, since JSON has no NaN
        "old_advantage": advantage,
        "error": grade.error,
        "grouped_by": grouped_by,
    }
    return as_json(fields | {"rescored": before | {"old_components": parse_object(parts or "{}")}})


def _write_part(
    rows: pl.DataFrame, calls: pl.DataFrame, grades: list[Grade], store: Store
) -> Written:
    names = sorted({name for grade in grades for name in grade.components or ()})
    part, logs, offset = os.urandom(12).hex(), [], 0
    tables, beside = {"rows": rows}, {}
    if len(calls):
        # The old store's row numbers mean nothing in the new one.
        tables["calls"] = calls.with_columns(pl.when(False).then(pl.col("row", "last_row")))
        beside["calls"] = (0, len(calls), len(calls))
    for (_,), same in rows.group_by(pl.col("source_file").rle_id(), maintain_order=True):
        counts = same.group_by("run_id", "split", "step", maintain_order=True).agg(
            pl.len(), pl.col("response_chars").sum()
        )
        steps = [
            StepCount(run, split, step, n, 0, chars)
            for run, split, step, n, chars in counts.iter_rows()
        ]
        logs.append(
            (
                same["source_file"][0],
                names,
                PartRows(part, {"rows": (offset, len(same), len(rows)), **beside}, steps),
            )
        )
        offset += len(same)
    files = {part_file(part, name): table for name, table in tables.items()}
    seals = {file: store.write(file, table) for file, table in files.items()}
    return Written(logs, seals, Counter(grade.error for grade in grades))
