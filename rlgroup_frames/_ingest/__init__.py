"""Bring a store up to date with its logs: find them, parse what is new, and count each row once."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._formats import FORMATS
from rlgroup_frames._formats.guessing.guesses import Ambiguous
from rlgroup_frames._formats.places import RunKey, name_runs
from rlgroup_frames._formats.summaries import read_summary
from rlgroup_frames._ingest import chunks, launches, moves, overlaps, restarts
from rlgroup_frames._ingest.copy_names import name_copies
from rlgroup_frames._ingest.curves import keep_curves
from rlgroup_frames._ingest.evaluations import refuse_unmarked_evaluations
from rlgroup_frames._ingest.file_names import assign_runs
from rlgroup_frames._ingest.find import LOG_NAME, find, log_order, refuse_replaced
from rlgroup_frames._ingest.fingerprints import Fingerprints
from rlgroup_frames._ingest.parse import Order, parse_chunks
from rlgroup_frames._ingest.pooling import refuse_pooled
from rlgroup_frames._ingest.questions import offer_command
from rlgroup_frames._ingest.subsets import mark_subsets
from rlgroup_frames._ingest.survey import Survey, compare_with_store
from rlgroup_frames._io.files import File
from rlgroup_frames._io.remote import report_unreachable
from rlgroup_frames._io.urls import SECRETS, Secrets
from rlgroup_frames._settings import Settings
from rlgroup_frames._store.folder import Store
from rlgroup_frames._store.manifest import (
    Chunk,
    Log,
    Manifest,
    PassedOver,
    Seal,
    find_last_launch,
    launch_suffix,
)
from rlgroup_frames._words import list_some, pluralize
from rlgroup_frames._workers import Workers
from rlgroup_frames.schema._quirks import Quirk

Paths = Sequence[str | os.PathLike[str]]
# A progress bar: given the total bytes, a context whose callback takes each chunk's bytes.
Progress = Callable[[int], AbstractContextManager[Callable[[int], Any]]]
# Start one more worker per this many files, however small they are.
_FILES_PER_WORKER = 500
_MARKDOWN = (
    "Markdown is not read. Parse it into a frame with a prompt, a response and a reward in each "
    "row, and pass that to rlgroup_frames.audit(frame)."
)
_MOST_REASONS = 8


class Update(msgspec.Struct):
    """What one audit did to its store."""

    parsed_files: int = 0
    parsed_bytes: int = 0
    unchanged_files: int = 0
    # Those of the parsed files of which only the new end had to be read.
    grown_files: int = 0
    # Files that were overwritten. Their old rows are kept as the run `NAME~launchN`.
    rewritten: list[str] = []
    # The old folders of runs that have moved.
    moved: list[str] = []
    # Files that the store holds and this audit did not find.
    absent: list[str] = []
    # Old to new names of renamed files, relative to their run's folder.
    renamed: dict[str, str] = {}
    # Sentences for the user, such as which rows were kept, lost or rebuilt.
    notes: list[str] = []


@report_unreachable()
def ingest(
    store: Store,
    stored: Manifest,
    damaged: list[Log],
    paths: Paths,
    settings: Settings,
    workers: Workers,
    progress: Progress = lambda _: nullcontext(lambda _: None),
) -> tuple[Manifest, Update]:
    """Parse what is new, and return the new manifest. `damaged` logs whose files are gone stay."""
    if any(Quirk.RESCORED in FORMATS[log.layout.format].quirks for log in stored.logs):
        raise RlgroupError(
            f"{store.path} holds rescored rollouts, so logs cannot be added to it. Give --out "
            "another folder."
        )
    files = find(paths)
    try:
        found = compare_with_store(files, stored, settings, damaged)
    except Ambiguous as error:
        raise offer_command(str(error), paths, settings, error.flags) from None
    mistaken = settings.columns or settings.format
    if not found.kept and not found.fresh and (mistaken or not found.absent):
        raise offer_command(
            _explain_nothing_read(paths, found.passed_over), paths, settings, found.flags
        )
    update = Update(parsed_files=len(found.unparsed))
    update.unchanged_files = len(found.kept) + len(found.fresh) - len(found.unparsed)
    seals = _parse_new_bytes(store, found, update, workers, progress)
    parsed = {log.path for log in found.unparsed}
    refuse_replaced(paths, [file for file in files if file.path in parsed])
    manifest = replace(
        stored, settings=settings, passed_over=found.passed_over, seals=stored.seals | seals
    )
    prints = Fingerprints(store)
    _count_once(manifest, found, update, prints, damaged, list(files))
    if settings.no_text and (held := [log for log in manifest.logs if not log.layout.no_text]):
        raise RlgroupError(
            f"{store.path} already holds text from other logs, such as {held[0].path}. "
            "With --no-text, give --out a new folder."
        )
    refuse_pooled(store, manifest, set(found.unparsed))
    _find_summaries(manifest)
    refuse_unmarked_evaluations(manifest, set(found.unparsed), prints)
    keep_curves(store, manifest, files)
    return manifest, update


def _parse_new_bytes(
    store: Store, found: Survey, update: Update, workers: Workers, progress: Progress
) -> dict[str, Seal]:
    # Parts are written with the run's likely name. If that changes, it is replaced on reading.
    names = name_runs(log.run for log in found.logs)
    orders = []
    for log, size in found.unparsed.items():
        last = log.chunks[-1] if log.chunks else Chunk(0, 0)
        rest = Chunk(last.end, size, last_line=last.last_line, run_id=names[log.run])
        orders.append(Order(log.path, log.layout, rest))
        update.parsed_bytes += size - last.end
        update.grown_files += last.end > 0
    logs, seals = {log.path: log for log in found.unparsed}, dict[str, Seal]()
    useful = max(update.parsed_bytes // (2 * chunks.LEAST_BYTES), len(orders) // _FILES_PER_WORKER)
    shares = ((store, share) for share in chunks.share_out(orders, workers.width))
    with progress(update.parsed_bytes) as advance:
        for done, sealed in workers.map(partial(_parse_with_secrets, SECRETS), shares, useful):
            seals |= sealed
            for order in done:
                logs[order.path].chunks.append(order.chunk)
                advance(order.chunk.end - order.chunk.start)
    for log in logs.values():
        log.chunks.sort(key=lambda chunk: chunk.start)
        if not all(chunk.digest for chunk in log.chunks):
            log.stamp = ""  # it could not be opened, so the next audit tries again
    return seals


def _parse_with_secrets(
    secrets: Secrets, work: tuple[Store, list[Order]]
) -> tuple[list[Order], dict[str, Seal]]:
    """A worker process needs the credentials that were taken out of the URLs."""
    SECRETS.adopt(secrets)
    return parse_chunks(work)


def _count_once(
    manifest: Manifest,
    found: Survey,
    update: Update,
    prints: Fingerprints,
    damaged: list[Log],
    files: list[File],
) -> None:
    """Fill in the manifest's logs, so that no rollout is lost and none is counted twice."""
    moved = moves.find_moves(found, dict(manifest.moves), prints, damaged)
    history = {old: moved.runs.get(new, new) for old, new in manifest.moves} | moved.runs
    manifest.moves = [(old, new) for old, new in history.items() if old != new]
    update.moved = sorted({old.root for old, new in moved.runs.items() if old.root != new.root})
    update.renamed = {
        old.layout.name: new.layout.name
        for old, new in moved.successors.items()
        if old.layout.name != new.layout.name
    }
    for home, run in moved.doubtful.items():
        update.notes.append(
            f"{home.root} holds some of the same rows as {run.root}. It may be another run with "
            "the same seed, so it is kept as a separate run."
        )
    changed = set(found.unparsed) | {log for log in found.absent if log.present}
    for log in found.absent:
        log.present = False
    changed |= _separate_launches(found, moved, update, prints, damaged, files)
    absent = [log for log in found.absent if log not in moved.successors]
    by_run = defaultdict[RunKey, list[Log]](list)
    intact = [log for log in [*absent, *found.kept, *found.fresh] if log not in damaged]
    saved_twice = overlaps.find_multi_format_folders(intact)
    for log in intact:
        by_run[log.run._replace(family="") if log.run.root in saved_twice else log.run].append(log)
    # If a log has dropped out, other logs' copies of its rows must now be counted.
    if len(intact) < len(found.logs):
        changed |= {log for log in intact if any(count.copied for count in log.step_counts())}
    rewritten = {log.path for log in changed}
    changed |= {log for log in intact if log.copy_of in rewritten and overlaps.is_table(log)}
    for logs in by_run.values():
        overlaps.mark_copies(logs, changed, prints)
        overlaps.mark_bare_copies(logs, changed)
    mark_subsets(intact, changed, prints)
    overwritten = {log.path for log in found.fresh}
    for log in (log for log in absent if log.path in overwritten and log not in damaged):
        if not any(count.launch or count.copied for count in log.step_counts()):
            if log.steps() and log in changed:
                update.notes.append(f"{log.path} was overwritten. Its earlier rows are kept.")
        else:
            _forget_rejects(log)
    absent = [
        log
        for log in absent
        if log.copy_of is None and (log.steps() or log.path not in overwritten)
    ]
    update.absent = [log.path for log in absent]
    logs = [*absent, *found.kept, *found.fresh]
    manifest.logs = sorted(logs, key=lambda log: log_order(log.path))


def _separate_launches(
    found: Survey,
    moved: moves.Moves,
    update: Update,
    prints: Fingerprints,
    damaged: list[Log],
    files: list[File],
) -> set[Log]:
    """Move rows that a restart replaced to `NAME~launchN`. Returns the restarted runs' logs."""
    parsed, gone = set(found.unparsed), set(found.absent)
    intact = [log for log in found.logs if log not in damaged]
    for log in parsed:
        restarts.cut_at_falls(log, prints)
    for logs in _group_by_run({log: log.run for log in intact}).values():
        name_copies(logs, parsed, prints)
    run_of = assign_runs(intact)
    by_run = _group_by_run(run_of)
    modified, names = {file.path: file.modified for file in files}, name_runs(by_run)
    successors = defaultdict[RunKey, dict[Log, Log]](dict)
    for old, new in moved.successors.items():
        successors[run_of[new]][old] = new
    affected = set[Log]()
    for run, logs in by_run.items():
        if not (changed := {log: found.before.get(log) for log in logs if log in parsed}):
            continue
        history = launches.History(logs, gone, successors[run], changed, modified, prints)
        rewritten = launches.mark_replaced_rows(history)
        if restarts.mark_restarts(logs, parsed, modified, prints) or rewritten:
            affected.update(logs)
            update.rewritten += [log.path for log in rewritten]
            counts = [count for log in logs for count in log.step_counts()]
            launch = find_last_launch(logs)
            apart = {count.run_id or names[run] for count in counts if count.launch == launch}
            kept_as = list_some(sorted(name + launch_suffix(launch) for name in apart))
            if (falls := restarts.count_falls(logs)) > 1:
                update.notes.append(
                    f"The step counter of {names[run]} restarts at least {falls} times."
                )
            update.notes.append(f"The rows that were replaced are kept as the run {kept_as}.")
    return affected


def _group_by_run(run_of: dict[Log, RunKey]) -> dict[RunKey, list[Log]]:
    by_run = defaultdict[RunKey, list[Log]](list)
    for log, run in run_of.items():
        by_run[run].append(log)
    return by_run


def _forget_rejects(log: Log) -> None:
    """Drop a replaced log's unreadable lines. The file now at its path reports its own."""
    for rows in log.part_rows():
        rows.tables.pop("rejects", None)


def _find_summaries(manifest: Manifest) -> None:
    runs = {(log.run.root, FORMATS[log.layout.format].summary_file) for log in manifest.logs}
    known = manifest.summaries | {
        new.root: manifest.summaries[old.root]
        for old, new in manifest.moves
        if old.root in manifest.summaries and new.root not in manifest.summaries
    }
    manifest.summaries = {}
    for root, name in sorted((root, name) for root, name in runs if name):
        if summary := read_summary(root, name, known.get(root)) or known.get(root):
            manifest.summaries[root] = summary
            manifest.passed_over.pop(summary.path, None)


def _explain_nothing_read(paths: Paths, passed_over: dict[str, PassedOver]) -> str:
    if not passed_over:
        return f"{list_some(paths)} is an empty folder." if paths else "No log was named."
    worst = sorted(passed_over.items(), key=lambda i: (not i[1].damaged, not LOG_NAME.search(i[0])))
    by_reason = defaultdict(list)
    for path, why in worst:
        by_reason[why.reason].append(path)
    lines = []
    for reason, same in by_reason.items():
        names = [list_some(same, 2)] if len(same) > 3 else same
        lines += [f"{name}: {reason}." for name in names]
    if any(path.lower().endswith(".md") and "readme" not in path.lower() for path in passed_over):
        lines.insert(min(len(lines), _MOST_REASONS - 1), _MARKDOWN)
    if len(worst) == 1:
        return " ".join(lines)
    heading = f"No rollouts in {list_some(paths)}. Skipped {pluralize(len(worst), 'file')}:"
    return "\n  ".join([heading, *lines[:_MOST_REASONS]])
