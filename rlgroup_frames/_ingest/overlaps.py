"""Logs of one run that tell of the same rollouts: copies, and files that were written again."""

import re
from collections import Counter, defaultdict
from pathlib import PurePath

import polars as pl
from msgspec.structs import replace

from rlgroup_frames._formats import FORMATS
from rlgroup_frames._formats.base import Trait
from rlgroup_frames._formats.places import unpacked
from rlgroup_frames._formats.trackers import without_counter
from rlgroup_frames._ingest.fingerprints import Fingerprints
from rlgroup_frames._store.manifest import Log, StepCount

# Workers of one run may well sample the same answers.
_SHARD = re.compile(r"(rank|shard|worker|gpu|proc|part|sample|seed|trial)[_\-=]?\d+", re.IGNORECASE)
# Fewer rows than this can be equal by chance: with responses, and without.
_LEAST_ROWS, _LEAST_BARE_ROWS = 2, 8


def left_after_rewrite(old: Log, new: Log, prints: Fingerprints | None) -> Log | None:
    """What still counts of a stored log whose file now holds other content, if anything.

    A file that goes back to an earlier step replaces that step and the later ones, as a resumed
    trainer does. One that goes on from there was rotated. Without steps, the rows are replaced if
    it asks the same prompts again. `prints` is None where the stored rows are damaged.
    """
    run_ids, steps = {count.run_id for count in new.step_counts()}, new.steps()
    first = None if None in steps else min((s for s in steps if s is not None), default=None)
    asked_again = None not in old.steps() or prints is None or _asked_again(old, new, prints)
    rotated = first is not None and _completes_step(old, new, first, prints)

    def replaced(count: StepCount) -> bool:
        if count.run_id not in run_ids:
            return False
        if count.step is None or first is None:
            return asked_again
        return count.step > first or (count.step == first and not rotated)

    lost = sum(count.rows for count in old.step_counts() if replaced(count))
    if lost == sum(count.rows for count in old.step_counts()):
        return None
    if not lost:
        return old
    chunks = []
    for chunk in old.chunks:
        parts = [
            replace(
                rows,
                steps=[count for count in rows.steps if not replaced(count)],
                tables={name: place for name, place in rows.tables.items() if name != "rejects"},
            )
            for rows in chunk.parts
        ]
        records = sum(count.rows for rows in parts for count in rows.steps)
        parts = [rows for rows in parts if rows.steps]
        # Without a digest, no file is taken for this log again.
        chunks.append(replace(chunk, parts=parts, records=min(records, chunk.records), digest=""))
    return replace(old, chunks=chunks)


def mark_copies(logs: list[Log], changed: set[Log], prints: Fingerprints) -> None:
    """Set `copy_of` on each log of one run whose rows all stand, in order, in another."""
    by_step = defaultdict[tuple[str | None, str | None, int | None], list[Log]](list)
    for log in logs:
        for key in {(count.run_id, count.split, count.step) for count in log.step_counts()}:
            by_step[key].append(log)
    paths = {log.path for log in logs if log not in changed}
    suspects = {log for log in logs if log.copy_of and log.copy_of not in paths}
    for sharing in by_step.values():
        if not changed.isdisjoint(sharing):
            suspects.update(log for log in sharing if len(sharing) > 1 or log.copy_of)
    for sharing in by_step.values():
        if any(log.copy_of and log in suspects for log in sharing):
            suspects.update(sharing)

    def original_first(log: Log) -> tuple[object, ...]:
        name = PurePath(log.path).name
        return -len(prints.rows(log)), not log.present, len(name), len(log.path), log.path

    originals = defaultdict[int, list[Log]](list)
    for log in sorted(suspects, key=original_first):
        rows = prints.rows(log)
        rarest = min(rows, key=lambda row: len(originals[row]), default=0)
        log.copy_of = next((o.path for o in originals[rarest] if _is_copy(log, o, prints)), None)
        if log.copy_of is None:
            for row in set(rows):
                originals[row].append(log)


def _is_copy(log: Log, original: Log, prints: Fingerprints) -> bool:
    def places(one: Log) -> set[tuple[str | None, str | None]]:
        return {(count.run_id, count.split) for count in one.step_counts()}

    def name(one: Log) -> str:
        return without_counter(unpacked(PurePath(one.path).name))

    rows = prints.rows(log)
    least = _LEAST_ROWS if prints.has_responses(log) else _LEAST_BARE_ROWS
    same_name = name(log) == name(original)
    if log.run != original.run and _container(log) == _container(original):
        return False  # two runs may well agree, if they share a seed
    shards = _shard(log) and _shard(original) and _shard(log) != _shard(original)
    if shards or (len(rows) < least and not same_name) or not places(log) <= places(original):
        return False
    return rows.to_numpy().tobytes() in prints.rows(original).to_numpy().tobytes()


def in_several_containers(logs: list[Log]) -> set[str]:
    """The folders that may hold one table twice, as `results.csv` and `results.json`."""
    tables = (log for log in logs if Trait.HOME_MADE in FORMATS[log.run.format].traits)
    kinds = {(log.run.root, _container(log)) for log in tables}
    return {root for root, n in Counter(root for root, _ in kinds).items() if n > 1}


def _container(log: Log) -> str:
    return log.run.family.rpartition(".")[2]


def _shard(log: Log) -> Counter[str]:
    return Counter(match[0].lower() for match in _SHARD.finditer(log.layout.name))


def _asked_again(old: Log, new: Log, prints: Fingerprints) -> bool:
    """Whether most prompts of the shorter of two logs are in the other."""
    before, after = prints.prompts(old), prints.prompts(new)
    return 2 * len(before & after) > min(len(before), len(after))


def _completes_step(old: Log, new: Log, step: int, prints: Fingerprints | None) -> bool:
    """Whether the new content begins with the rest of the step in which the old one ended."""
    before, after = Counter[int](), Counter[int]()
    for rows, log in ((before, old), (after, new)):
        for count in log.step_counts():
            rows[count.step or 0] += count.rows
    usual = max((n for other, n in (before | after).items() if other != step), default=0)
    repeats = prints is not None and prints.rows(new).is_in(prints.rows(old).implode()).all()
    return step == max(before, default=None) and before[step] + after[step] <= usual and not repeats


def is_in_pieces(log: Log, logs: list[Log], prints: Fingerprints) -> bool:
    """Whether the copies of a log hold all its rows between them, as after it was split."""
    pieces = [prints.rows(other) for other in logs if other.copy_of == log.path and other.present]
    return bool(pieces) and Counter(prints.rows(log)) <= Counter(pl.concat(pieces))
