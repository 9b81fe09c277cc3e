"""Recognize stored logs under new paths, and decide which run each new file belongs to.

`docs/store.md` describes the result for users.
"""

import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import PurePath

from rlgroup_frames._formats.places import RunKey
from rlgroup_frames._ingest.copy_names import is_named_a_copy
from rlgroup_frames._ingest.fingerprints import Fingerprints
from rlgroup_frames._ingest.overlaps import find_shared_rows, get_least_rows, is_bare_copy
from rlgroup_frames._ingest.survey import Survey, starts_with
from rlgroup_frames._io.containers import DAMAGE, decompress
from rlgroup_frames._io.files import ByteRange, exists, open_file
from rlgroup_frames._store.manifest import Log


@dataclass
class Moves:
    # Each stored log whose rows are now in new files, with the first of those files.
    successors: dict[Log, Log] = field(default_factory=dict)
    # The old and new location of each run that has moved.
    runs: dict[RunKey, RunKey] = field(default_factory=dict)
    # New folders that hold some rows of a stored run, and may or may not be that run.
    doubtful: dict[RunKey, RunKey] = field(default_factory=dict)


def find_moves(
    found: Survey, earlier: dict[RunKey, RunKey], prints: Fingerprints, damaged: list[Log]
) -> Moves:
    """Set the `run` of every log. `earlier` holds the moves of earlier audits."""
    moves, fresh = Moves(), defaultdict[RunKey, list[Log]](list)
    for log in found.fresh:
        fresh[log.home].append(log)
    stored = [*found.absent, *found.kept]
    # The run that each folder belongs to.
    runs = {log.run: log.run for log in stored} | {log.home: log.run for log in stored}
    held = _match_absent_logs(found, fresh, prints, damaged)
    for (home, run), logs in sorted(held.items(), key=lambda item: _likeliest_first(*item)):
        if home not in runs and moves.successors.keys().isdisjoint(logs):
            anywhere = {old for (_, same), others in held.items() if same == run for old in others}
            if _is_same_run(run, fresh[home], logs, anywhere, found):
                runs[home] = run
            else:
                moves.doubtful[home] = run
        if runs.get(home) == run:
            moves.successors = logs | moves.successors
    for run in {log.run for log in moves.successors}:
        if new := _find_new_location(run, moves.successors, found.kept):
            moves.runs[run] = new
            runs[new] = runs.pop(run)
    for home in sorted(fresh.keys() - runs.keys()):
        # A trainer may go on writing to a folder whose logs have all been archived.
        left = home if home in moves.runs else earlier.get(home)
        if left and _continues_run(fresh[home], [log for log in stored if log.run == left]):
            runs[home] = left
            moves.runs[left] = home
    for log in found.absent:
        log.home = moves.runs.get(log.home, log.home)
    for log in stored:
        log.run = moves.runs.get(log.run, log.run)
    for log in found.fresh:
        log.run = moves.runs.get(runs[log.home], runs[log.home]) if log.home in runs else log.home
    for home in sorted(fresh.keys() - runs.keys()):
        around = [log for log in [*stored, *found.fresh] if _is_inside(home, log.run)]
        if run_around := _find_enclosing_run(fresh[home], around, prints):
            runs[home] = run_around
            for log in fresh[home]:
                log.run = run_around
    for home in sorted(fresh.keys() - runs.keys()):
        beside = [log for log in [*stored, *found.fresh] if log.run[:2] == home[:2]]
        if len(fresh[home]) == 1 and (original := _find_copied_run(fresh[home][0], beside, prints)):
            runs[home] = fresh[home][0].run = original
    moves.runs = {old: new for old, new in moves.runs.items() if old != new}
    moves.doubtful = {home: run for home, run in moves.doubtful.items() if home not in runs}
    return moves


def _find_new_location(run: RunKey, successors: dict[Log, Log], kept: list[Log]) -> RunKey | None:
    """A run's new location, if all its logs have left its folder."""
    places = set()
    for old, new in successors.items():
        if old.run == run:
            below = old.home.root.removeprefix(run.root) if _is_inside(old.home, run) else ""
            places.add(new.home._replace(root=new.home.root.removesuffix(below)))
    staying = [*places, *(log.home for log in kept if log.run == run)]
    if any(home == run or _is_inside(home, run) for home in staying):
        return None
    return min(places, key=lambda home: (len(home.root), home))


def _find_enclosing_run(logs: list[Log], around: list[Log], prints: Fingerprints) -> RunKey | None:
    """The run in a parent folder that has all the rows of one of these logs."""
    for log in logs:
        for other in (other for other in around if log.steps() <= other.steps()):
            if (
                len(prints.rows(log)) > 1
                and prints.rows(log).is_in(prints.rows(other).implode()).all()
            ):
                return other.run
    return None


def _find_copied_run(log: Log, beside: list[Log], prints: Fingerprints) -> RunKey | None:
    """The run in the same folder that a single file, such as `latest.jsonl`, was copied from.

    Another run with the same seed also matches at the first step. So the match must be at a later
    step, or the file must be named like a copy.
    """
    for other in beside:
        if other.run == log.run or not (log.steps() & other.steps() or is_bare_copy(log, other)):
            continue
        own = [one for one in beside if one.run == other.run]
        first = min((step for one in own for step in one.known_steps()), default=None)
        is_later = first not in (other.steps() if is_bare_copy(log, other) else log.steps())
        if is_later or is_named_a_copy(log):
            keys = log.step_keys() & other.step_keys()
            rows = [len(find_shared_rows(log, other, key, prints)) for key in keys]
            if is_bare_copy(log, other) or (all(rows) and sum(rows) >= get_least_rows(log, prints)):
                return other.run
    return None


def _match_absent_logs(
    found: Survey, fresh: dict[RunKey, list[Log]], prints: Fingerprints, damaged: list[Log]
) -> dict[tuple[RunKey, RunKey], dict[Log, Log]]:
    """By new folder and stored run: each absent log whose rows are all there, and its new file."""
    held = defaultdict[tuple[RunKey, RunKey], dict[Log, Log]](dict)
    absent = defaultdict[RunKey, list[Log]](list)
    for old in found.absent:
        absent[old.run].append(old)
    for home, logs in fresh.items():
        steps = set[int | None]().union(*(log.steps() for log in logs))
        by_name = {log.layout.name: log for log in logs}
        holders: dict[int, Log] = {}
        rows = Counter[int]()
        for run, candidates in absent.items():
            taken = Counter[int]()
            for old in (old for old in candidates if old.layout.format == home.format):
                # Equal bytes prove a match, even if another version or setting parsed other rows.
                comparable = old.parsed_with == logs[0].parsed_with and old not in damaged
                possible_matches = [by_name[old.layout.name]] if old.layout.name in by_name else []
                possible_matches += (
                    [] if comparable else [log for log in logs if old.steps() <= log.steps()]
                )
                if match := next(
                    (log for log in possible_matches if _has_bytes_of(log, old)), None
                ):
                    held[home, run][old] = match
                elif old.steps() and old.steps() <= steps and old not in damaged:
                    if not rows:
                        rows.update(row for log in logs for row in prints.rows(log))
                        holders = {row: log for log in logs for row in prints.rows(log)}
                    own = Counter(prints.rows(old))
                    if all(rows[row] - taken[row] >= n for row, n in own.items()):
                        taken.update(own if old.copy_of is None else {})
                        held[home, run][old] = holders[next(iter(own))]
    return held


def _has_bytes_of(log: Log, old: Log) -> bool:
    """Whether a file starts with the bytes of a stored log, perhaps under compression."""
    compression = log.layout.container.compression
    if not compression or old.layout.container.compression:
        return starts_with(log.path, log.chunks[-1].end, old)
    try:
        with open_file(log.path) as file:
            plain = decompress(file, compression)
            return all(ByteRange(plain, c.start, c.end).digest() == c.digest for c in old.chunks)
    except DAMAGE:
        return False


def _likeliest_first(key: tuple[RunKey, RunKey], logs: dict[Log, Log]) -> tuple[object, ...]:
    home, run = key
    renamed = PurePath(home.root).name != PurePath(run.root).name
    return not any(map(_is_same_file, logs, logs.values())), home != run, renamed, -len(logs), key


def _is_same_run(
    run: RunKey, there: list[Log], logs: dict[Log, Log], anywhere: set[Log], found: Survey
) -> bool:
    """Whether a new folder with `logs` of a stored run is that run, not a rerun with its seed."""
    if _is_inside(there[0].home, run) or any(map(_is_same_file, logs, logs.values())):
        return True
    overwritten = {log.path for log in found.fresh}
    if any(old.path not in overwritten and exists(old.path) for old in logs):
        return False  # the original is still there
    own = [log for log in [*found.absent, *found.kept] if log.run == run]
    other_steps = {step for log in own if log not in anywhere for step in log.steps()} - {None}
    if any(log.steps() & other_steps for log in there if log not in logs.values()):
        return False  # it has different rows for the same steps
    if any(log.run == run for log in found.kept):
        return all(old.present for old in logs)  # archived since the last audit
    recent = [log for log in own if log.present and log.steps()] or own
    return max(reversed(recent), key=_find_last_step) in anywhere


def _continues_run(logs: list[Log], run: list[Log]) -> bool:
    steps = [step for log in logs for step in log.steps()]
    last = max(map(_find_last_step, run), default=-1)
    return last >= 0 and all(step is not None and step > last for step in steps)


def _find_last_step(log: Log) -> int:
    return max(log.known_steps(), default=-1)


def _is_inside(home: RunKey, run: RunKey) -> bool:
    return home.root.startswith(run.root.rstrip("/") + "/") and home[1:] == run[1:]


def _is_same_file(old: Log, new: Log) -> bool:
    linked = old.path != new.path and os.path.realpath(old.path) == os.path.realpath(new.path)
    return linked or (bool(old.inode) and old.inode == new.inode)
