"""Find the trainer's curves among the files that hold no rollouts, and keep them in the store."""

import itertools
import os
import re
from contextlib import suppress
from pathlib import PurePath

import polars as pl

from rlgroup_frames._formats.curves import CONSOLE_NAME, USUAL_NAME, NeedsExtra, read_points
from rlgroup_frames._formats.values import hash_text
from rlgroup_frames._ingest.find import LOG_NAME, log_order
from rlgroup_frames._io import files
from rlgroup_frames._io.files import File
from rlgroup_frames._io.records import Unreadable
from rlgroup_frames._store.folder import Store
from rlgroup_frames._store.manifest import (
    Curves,
    Manifest,
    PassedOver,
    find_last_launch,
    launch_suffix,
    part_file,
)
from rlgroup_frames.schema import STORED

_CHECKPOINT = re.compile(r"/checkpoint-\d+/(?=trainer_state\.json$)")


def keep_curves(store: Store, manifest: Manifest, found: dict[File, bool]) -> None:
    """Bring `manifest.curves` up to date. Points that a file no longer has are kept."""
    known = manifest.curves
    manifest.curves = {path: curves for path, curves in known.items() if curves.file}
    for file, named in _list_candidates(manifest, found).items():
        curves = known.get(file.path)
        if not (curves and file.stamp and curves.stamp == file.stamp):
            try:
                curves = _read_curves(store, manifest, file, curves)
            except NeedsExtra as error:
                manifest.passed_over[file.path] = PassedOver(str(error))
                continue
        manifest.curves[file.path] = Curves(file.stamp, curves.file, curves.digest, named)
        if curves.file:
            manifest.passed_over.pop(file.path, None)


def _list_candidates(manifest: Manifest, found: dict[File, bool]) -> dict[File, bool]:
    logs = {log.path for log in manifest.logs}
    given = {
        file: named
        for file, named in found.items()
        if file.path not in logs and (named or _may_hold_curves(file.path))
    }
    summaries = {summary.path for summary in manifest.summaries.values()}
    folders = {log.run.root for log in manifest.logs} | set(map(os.path.dirname, summaries))
    seen = logs | {file.path for file in found}
    for file in (file for folder in sorted(folders) for file in files.list_files(folder)):
        if file.path not in seen and USUAL_NAME.search(PurePath(file.path).name.lower()):
            given[file] = False
    # Each checkpoint repeats the history of all before it.
    ordered = sorted(given, key=lambda file: log_order(file.path))
    newest = {_CHECKPOINT.sub("/checkpoint/", file.path): file for file in ordered}
    return {file: given[file] for file in newest.values()}


def _may_hold_curves(path: str) -> bool:
    return bool(LOG_NAME.search(path) or CONSOLE_NAME.search(path)) or "tfevents" in path


def _read_curves(store: Store, manifest: Manifest, file: File, before: Curves | None) -> Curves:
    points = []
    with suppress(OSError), files.open_file(file.path) as stream:
        try:
            points = list(read_points(stream, PurePath(file.path)))
        except NeedsExtra:
            raise
        except Unreadable:
            pass  # `survey.py` has already recorded why the file was skipped
    if not points:
        # It may be empty for a moment while the trainer rewrites it.
        return before or Curves()
    digest = hash_text(repr(points))
    if before and before.digest == digest:
        return before
    frame = pl.DataFrame(points, STORED["curves"].schema, orient="row")
    if before and before.file:
        kept, replaced = _find_dropped_points(
            pl.read_parquet(store.inner / before.file, glob=False), frame
        )
        frame = pl.concat([kept, frame])
        if len(replaced):
            part = _write_curves(store, manifest, replaced)
            earlier = Curves(file=part, digest=before.digest, named=before.named)
            manifest.curves[_name_replaced_curves(file.path, manifest)] = earlier
    return Curves(file=_write_curves(store, manifest, frame), digest=digest)


def _find_dropped_points(old: pl.DataFrame, new: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The points that a file no longer has, split at the step that the trainer went back to."""
    lost, added = (
        one.join(other, old.columns, "anti", nulls_equal=True, maintain_order="left")
        for one, other in ((old, new), (new, old))
    )
    back_to = added.group_by("run_id").agg(back_to=pl.min("step"))
    lost = lost.join(back_to, "run_id", "left", nulls_equal=True, maintain_order="left")
    is_over = (pl.col("step") >= pl.col("back_to")).fill_null(False)
    return lost.filter(~is_over).drop("back_to"), lost.filter(is_over).drop("back_to")


def _name_replaced_curves(path: str, manifest: Manifest) -> str:
    """`PATH~launchN` for a file's replaced curves, where N matches the rollouts' last restart."""
    launch = find_last_launch(manifest.logs)
    names = (path + launch_suffix(number) for number in itertools.count(max(launch, 1)))
    return next(name for name in names if name not in manifest.curves)


def _write_curves(store: Store, manifest: Manifest, frame: pl.DataFrame) -> str:
    name = part_file(os.urandom(12).hex(), "curves")
    manifest.seals[name] = store.write(name, frame)
    return name
