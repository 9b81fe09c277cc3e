"""Open any source (logs, a store, a `Run` or a table) as a catalog of tables."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rlgroup_frames import _measures, _tables  # noqa: F401 (importing them registers the tables)
from rlgroup_frames._duckdb import Table
from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._ingest import Paths, Update, ingest
from rlgroup_frames._ingest.frames import ingest_frame
from rlgroup_frames._io.files import exists
from rlgroup_frames._io.remote import report_unreachable
from rlgroup_frames._io.urls import strip_all_credentials
from rlgroup_frames._report.progress import show_progress
from rlgroup_frames._settings import PARSING, Settings
from rlgroup_frames._store import damage
from rlgroup_frames._store.folder import Store, is_store, link
from rlgroup_frames._store.leases import Lease
from rlgroup_frames._store.manifest import Log, Manifest
from rlgroup_frames._words import list_some, pluralize
from rlgroup_frames._workers import Workers


@dataclass
class Opened:
    """A source's tables, and what changed when its logs were parsed."""

    catalog: Catalog
    update: Update = field(default_factory=Update)
    # The last audit's findings and evidence, by the name of their SQL view.
    results: dict[str, Table] = field(default_factory=dict)


@dataclass(frozen=True)
class Source:
    """The source that the user gave. Exactly one field is set."""

    paths: Paths | None = None
    store: Store | None = None
    run: Opened | None = None
    table: Any = None

    @classmethod
    def of(cls, given: Any) -> "Source":
        if isinstance(run := getattr(given, "_opened", None), Opened):
            return cls(run=run)
        if isinstance(given, str | os.PathLike):
            given = [given]
        if not (isinstance(given, list | tuple) or hasattr(given, "__next__")):
            return cls(table=given)
        paths = list(given)
        if not all(isinstance(path, str | os.PathLike) for path in paths):
            raise RlgroupError(
                "Expected paths or a table. For records, pass polars.DataFrame(records)."
            )
        paths = strip_all_credentials(paths)
        stores = [path for path in (Path(p).expanduser() for p in paths) if is_store(path)]
        if stores and len(paths) > 1:
            raise RlgroupError(
                f"{stores[0]} is a store, which is read alone. To add logs, give it as --out."
            )
        return cls(store=Store(stores[0].absolute())) if stores else cls(paths=paths)


def open_source(
    source: Source, settings: Settings, workers: Workers, *, accept_loss: bool = False
) -> Opened:
    """Open a source without writing to anything that the user owns."""
    if source.run:
        old = source.run.catalog
        if settings == old.settings:
            return source.run
        catalog = Catalog(old.source, old.target, old.manifest, settings, workers, old.lease)
        catalog.reuse(old)
        return Opened(catalog, source.run.update)
    lease, update = Lease(), Update()
    temporary = Store.temporary(lease, compress=settings.compress)
    if store := source.store:
        manifest, damaged = damage.find_damage(store, store.manifest(lease))
        manifest = _drop_lost_logs(store, manifest, damaged, update, accept_loss=accept_loss)
        catalog = Catalog(store, temporary, manifest, settings, workers, lease)
        files = manifest.results.items() if catalog.interprets_like(manifest.settings) else ()
        return Opened(catalog, update, {view: [store.inner / file] for view, file in files})
    if source.paths is None:
        manifest = ingest_frame(temporary, source.table, settings)
    else:
        manifest, update = ingest(
            temporary, Manifest(), [], source.paths, settings, workers, show_progress
        )
    return Opened(Catalog(temporary, temporary, manifest, settings, workers, lease), update)


def open_into_store(
    source: Source, store: Store, settings: Settings, workers: Workers, *, accept_loss: bool
) -> Opened:
    """Bring a source into a store whose lock is held. Nothing is committed yet."""
    store = Store(store.path, settings.compress)
    manifest, damaged = damage.find_damage(store, store.manifest())
    update = Update()
    if source.store and source.store.path.resolve() == store.path.resolve():
        # Rebuild a store's damaged rows from its logs, if those still exist.
        with report_unreachable():
            found = [
                log.path for log in manifest.logs if damaged and log.present and exists(log.path)
            ]
        if any(log.path in found for log in damaged):
            passed_over = manifest.passed_over
            manifest, update = ingest(
                store, manifest, damaged, found, settings, workers, show_progress
            )
            manifest.passed_over = passed_over
    elif source.paths is not None:
        before = manifest.settings
        try:
            manifest, update = ingest(
                store, manifest, damaged, source.paths, settings, workers, show_progress
            )
        except RlgroupError as error:
            if recalled := _recall_parsing(before, settings):
                raise RlgroupError(f"{error}{recalled}") from None
            raise
        _refuse_mixed_parsing(store, manifest, before, damaged)
    else:
        other = open_source(source, settings, workers, accept_loss=accept_loss)
        manifest, update = _copy_store(other.catalog, manifest, store), other.update
    if rebuilt := [log.path for log in damaged if log not in manifest.logs]:
        update.notes.append(
            f"The stored rows of {list_some(rebuilt)} were damaged, and are rebuilt."
        )
    lost = [log for log in damaged if log in manifest.logs]
    manifest = _drop_lost_logs(store, manifest, lost, update, accept_loss=accept_loss)
    return Opened(Catalog(store, store, manifest, settings, workers, Lease()), update)


def _recall_parsing(before: Settings, settings: Settings) -> str:
    """A hint for a parsing error, which a setting that the store remembers may have caused."""
    return "".join(
        f"\nThe store remembers {name} = {value}. Add --unset {name} to drop it."
        for name in ("format", "columns")
        if (value := getattr(before, name)) and getattr(settings, name)
    )


def _refuse_mixed_parsing(
    store: Store, manifest: Manifest, before: Settings, damaged: list[Log]
) -> None:
    """Refuse to change a parsing setting unless every stored row can be parsed again."""
    now = manifest.settings
    changed = [name for name in PARSING if getattr(before, name) != getattr(now, name)]
    current = {log.parsed_with for log in manifest.logs if log.present}
    stale = [log for log in manifest.logs if log.parsed_with not in current and log not in damaged]
    if changed and stale:
        raise RlgroupError(
            f"Changing `{changed[0]}` means parsing all the logs of {store.path} again. But the "
            "store also holds rows that are not in the logs you gave, such as rows from "
            f"{stale[0].path}. Give those logs too, or give --out a new folder."
        )


def _drop_lost_logs(
    store: Store, manifest: Manifest, lost: list[Log], update: Update, *, accept_loss: bool
) -> Manifest:
    if not lost:
        return manifest
    if not accept_loss:
        raise damage.make_loss_error(store, lost)
    update.notes.append(
        f"The rows of {pluralize(len(lost), 'log')} are lost: "
        f"{list_some(log.path for log in lost)}."
    )
    return replace(manifest, logs=[log for log in manifest.logs if log not in lost])


def _copy_store(other: Catalog, own: Manifest, store: Store) -> Manifest:
    """Link another store's files into this one. Refuses if this one holds different logs."""
    theirs = other.manifest
    if others := sorted({log.path for log in own.logs} - {log.path for log in theirs.logs}):
        raise RlgroupError(
            f"{store.path} holds other logs, such as {others[0]}. Choose a new folder."
        )
    for file in theirs.part_files() if other.source != store else ():
        link(other.source.inner / file, scratch := store.scratch())
        scratch.replace(store.inner / file)
    for name, kept in theirs.marks.items():
        if not (store.inner / kept.file).exists():
            link(Path(other.kept[name].path), scratch := store.scratch())
            scratch.replace(store.inner / kept.file)
    return replace(theirs, derived={}, plans={}, marks=own.marks | theirs.marks)
