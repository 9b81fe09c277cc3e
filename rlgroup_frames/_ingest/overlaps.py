"""Count a row once when several logs of a run hold it: copies, split files and trimmed files.

Two logs overlap if, in every step that both have, the rows of one are contained in the other's, or
start inside them and continue. Equal rows alone prove nothing, since siblings can be equal.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from pathlib import PurePath

import numpy as np
import polars as pl
from msgspec.structs import replace

from rlgroup_frames._formats import FORMATS
from rlgroup_frames._formats.places import strip_compression
from rlgroup_frames._formats.trackers import strip_counter
from rlgroup_frames._ingest.fingerprints import Fingerprints
from rlgroup_frames._store.manifest import Log, PartRows, StepCount, StepKey
from rlgroup_frames.schema._quirks import Quirk

# Files named for different workers are never copies, even if they sampled the same responses.
_SHARD = re.compile(r"(rank|shard|worker|gpu|proc|part|sample|seed|trial)[_\-=]?\d+", re.IGNORECASE)
# Fewer rows than this can be equal by chance: with responses, and without.
_LEAST_ROWS, _LEAST_BARE_ROWS = 2, 8

# A step of one launch.
_Slot = tuple[StepKey, int]


def find_shared_rows(log: Log, other: Log, key: StepKey, prints: Fingerprints) -> range:
    """The indexes, among a log's rows of one step, of the rows that the other log has too."""
    own, theirs = (prints.step(one, key)["row"].to_numpy() for one in (log, other))
    if not len(own) or not len(theirs):
        return range(0)
    stretches = [range(0)]
    if (start := _find_overlap_start(theirs, own)) is not None:
        stretches.append(range(min(len(own), len(theirs) - start)))
    if (start := _find_overlap_start(own, theirs)) is not None:
        stretches.append(range(start, min(len(own), start + len(theirs))))
    found = max(stretches, key=len)
    is_whole = len(found) == min(len(own), len(theirs))
    is_varied = len(set(own[found.start : found.stop])) >= get_least_rows(log, prints)
    if not found or is_whole or is_varied or prints.has_no_repeats(log, other):
        return found
    return range(0)


def _find_overlap_start(rows: np.ndarray, later: np.ndarray) -> int | None:
    """The first index from which `rows` equal `later`, until one of the two ends."""
    for start in map(int, np.flatnonzero(rows == later[0])):
        length = min(len(rows) - start, len(later))
        ends_alike = rows[start + length - 1] == later[length - 1]
        if ends_alike and np.array_equal(rows[start : start + length], later[:length]):
            return start
    return None


def mark_copies(logs: list[Log], changed: set[Log], prints: Fingerprints) -> None:
    """Mark rows as `copied` if another log has them too. Only `changed` logs' steps are checked."""
    slots = {log: _count_slots(log) for log in logs}
    holders = defaultdict[_Slot, list[Log]](list)
    for log in sorted(logs, key=lambda log: _original_first(log, slots[log].total())):
        for slot in slots[log]:
            holders[slot].append(log)

    @cache
    def overlap(log: Log, other: Log) -> bool:
        keys = {key for key, _ in slots[log].keys() & slots[other].keys()}
        return overlaps_in(log, other, keys, prints)

    touched = {key for log in logs if log in changed for key, _ in slots[log]}
    places_of = cache(_index_slots)
    copied = defaultdict[Log, dict[StepKey, set[int]]](dict)
    originals: dict[Log, str] = {}
    for slot, sharing in holders.items():
        if slot[0] not in touched:
            continue
        key, by_row = slot[0], defaultdict[int, list[Log]](list)
        # The log with most of a step counts as the original, so that groups stay in one file.
        for log in sorted(sharing, key=lambda log: -slots[log][slot]):
            places = set[int]()
            # A log may hold the step once for each launch.
            own = places_of(log)[slot] if len(sharing) > 1 else []
            rows = prints.step(log, key)["row"].gather(own).to_list() if own else []
            for other in dict.fromkeys(o for row in rows[:1] + rows[-1:] for o in by_row[row]):
                if len(places) < len(rows) and overlap(log, other):
                    places.update(set(own).intersection(find_shared_rows(log, other, key, prints)))
                    originals.setdefault(log, other.path)
            for row in set(rows) if len(places) < len(rows) else ():
                by_row[row].append(log)
            copied[log].setdefault(key, set()).update(places)
    for log, by_step in copied.items():
        _mark_copied(log, by_step, prints)
        is_copy = all(count.copied for count in log.step_counts())
        log.copy_of = originals.get(log, log.copy_of or log.path) if is_copy else None


def mark_bare_copies(logs: list[Log], changed: set[Log]) -> None:
    """Mark copies such as `latest.jsonl` of `step_5.jsonl`, whose step was only in the name."""
    named = {_list_digests(log): log for log in logs if log.layout.step is not None}
    for log in (log for log in logs if log in changed):
        if (original := named.get(_list_digests(log))) and is_bare_copy(log, original):
            log.mark_as_copy_of(original)


def is_bare_copy(log: Log, original: Log) -> bool:
    """Whether a log without steps has the bytes of one whose name gives its step."""
    is_bare = original.layout.step is not None and log.steps() == {None}
    return is_bare and _list_digests(log) == _list_digests(original)


def _list_digests(log: Log) -> tuple[str, ...]:
    return tuple(chunk.digest for chunk in log.chunks)


def _count_slots(log: Log) -> Counter[_Slot]:
    slots = Counter[_Slot]()
    for count in log.step_counts():
        slots[count.key, count.launch] += count.rows
    return slots


def _index_slots(log: Log) -> dict[_Slot, list[int]]:
    """The indexes of each launch's rows among the log's rows of their step."""
    places, done = defaultdict[_Slot, list[int]](list), Counter[StepKey]()
    for count in log.step_counts():
        places[count.key, count.launch] += range(done[count.key], done[count.key] + count.rows)
        done[count.key] += count.rows
    return places


def _original_first(log: Log, rows: int) -> tuple[object, ...]:
    return not log.present, -rows, len(PurePath(log.path).name), len(log.path), log.path


def overlaps_in(log: Log, other: Log, keys: set[StepKey], prints: Fingerprints) -> bool:
    """Whether two logs hold the same rollouts in each of these steps."""
    if log.run != other.run and _get_container(log) == _get_container(other):
        return False  # two runs can have equal rows if they share a seed
    if are_shards(log, other):
        return False
    rows = 0
    for key in keys:
        if not (found := find_shared_rows(log, other, key, prints)):
            return False
        rows += len(found)
    same_name = _get_plain_name(log) == _get_plain_name(other)
    return same_name or rows >= get_least_rows(log, prints) or prints.has_no_repeats(log, other)


def _mark_copied(log: Log, copied: dict[StepKey, set[int]], prints: Fingerprints) -> None:
    """Set `copied` in these steps. A `PartRows` is split where a step is partly copied."""
    done = Counter[StepKey]()
    for chunk in log.chunks:
        parts = []
        for rows in chunk.parts:
            first, is_mixed = {count.key: done[count.key] for count in rows.steps}, False
            for count in (count for count in rows.steps if count.key in copied):
                places = range(done[count.key], done[count.key] + count.rows)
                count.copied = copied[count.key].issuperset(places)
                is_mixed |= not count.copied and not copied[count.key].isdisjoint(places)
                done[count.key] += count.rows
            if is_mixed:
                parts += _split_at_copies(rows, prints.read_rows(rows, chunk.run_id), copied, first)
            else:
                parts.append(rows)
        chunk.parts = parts


def _split_at_copies(
    rows: PartRows, frame: pl.DataFrame, copied: dict[StepKey, set[int]], first: dict[StepKey, int]
) -> list[PartRows]:
    """Split rows into copied and other pieces. `first` is each step's first index in its log."""
    counts = {count.key: count for count in rows.steps}
    flags = []
    for key in frame.select("run_id", "split", "step").iter_rows():
        flags.append(first[key] in copied[key] if key in copied else counts[key].copied)
        first[key] += 1
    pieces = split_rows(rows, frame, flags)
    for piece, (is_copied, _) in zip(pieces, groupby(flags), strict=True):
        for count in piece.steps:
            count.copied = is_copied
    return pieces


def split_rows(rows: PartRows, frame: pl.DataFrame, labels: Sequence[int]) -> list[PartRows]:
    """Split rows wherever the label changes. `frame` holds the rows' fingerprints."""
    counts = {count.key: count for count in rows.steps}
    (table,) = rows.tables.keys() - {"rejects"}
    pieces, start = [], 0
    rejects = {name: place for name, place in rows.tables.items() if name != table}
    for _, same in groupby(labels):
        piece = frame.slice(start, len(list(same)))
        sums = piece.group_by("run_id", "split", "step", maintain_order=True).agg(
            pl.len(), pl.col("has_advantage", "response_chars").sum()
        )
        steps = [StepCount(*row) for row in sums.iter_rows()]
        steps = [
            replace(c, launch=counts[c.key].launch, copied=counts[c.key].copied) for c in steps
        ]
        offset, end = piece["place"][0], piece["place"][-1] + 1
        tables = {table: (offset, end - offset, rows.tables[table][2])}
        pieces.append(PartRows(rows.part, tables | (rejects if not start else {}), steps))
        pieces[-1].tokens = 0 if start else rows.tokens
        start += len(piece)
    return pieces


def is_table(log: Log) -> bool:
    return Quirk.HOME_MADE in FORMATS[log.layout.format].quirks


def parse_shard(log: Log) -> tuple[str, ...]:
    return tuple(sorted(match[0].lower() for match in _SHARD.finditer(log.layout.name)))


def are_shards(log: Log, other: Log) -> bool:
    """Whether two logs are named for different workers."""
    own, theirs = parse_shard(log), parse_shard(other)
    return bool(own and theirs and own != theirs)


def find_multi_format_folders(logs: list[Log]) -> set[str]:
    """The folders that may hold one table twice, as `results.csv` and `results.json`."""
    kinds = {(log.run.root, _get_container(log)) for log in logs if is_table(log)}
    return {root for root, n in Counter(root for root, _ in kinds).items() if n > 1}


def get_least_rows(log: Log, prints: Fingerprints) -> int:
    """How many equal rows it takes to rule out chance."""
    return _LEAST_ROWS if prints.has_responses(log) else _LEAST_BARE_ROWS


def _get_plain_name(log: Log) -> str:
    return strip_counter(strip_compression(PurePath(log.path).name))


def _get_container(log: Log) -> str:
    return log.run.family.rpartition(".")[2]
