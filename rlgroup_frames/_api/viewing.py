"""`Run.view`: serve a run's pages, and refresh them when its store is audited again."""

from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING

import msgspec

from rlgroup_frames._api.choosing import choose_settings
from rlgroup_frames._api.opening import Opened, Source, open_source
from rlgroup_frames._api.preparing import list_builtin_checks, prepare_run
from rlgroup_frames._checks.findings import name_evidence_view
from rlgroup_frames._engine.affinity import choose_engine
from rlgroup_frames._leads.verdict import judge
from rlgroup_frames._report.result import Result, build_result
from rlgroup_frames._store.staging import RESULT
from rlgroup_frames._viewer.server import Viewer

if TYPE_CHECKING:
    from rlgroup_frames._viewer.site import Site


class Viewing:
    _opened: Opened

    def view(self, *, port: int = 0) -> Viewer:
        """Start a local web viewer, in which you can search and read every rollout.

        It runs in a background thread. If the run came from a store, the pages show new rows and
        leads after each later audit of that store.

        Args:
            port: The port on 127.0.0.1. With 0, a free one is picked.

        Returns:
            A `Viewer`. Open its `url`, and call `close` to stop it.

        Raises:
            RlgroupError: If the port is in use.

        >>> import rlgroup_frames as rf
        >>> rf.read("my-audit").view().url  # doctest: +SKIP
        """
        return Viewer(_Follower(self._opened).find_site, port)


class _Follower:
    """Builds the viewer's site again whenever the store's `audit.json` is replaced."""

    def __init__(self, run: Opened) -> None:
        self._run, self._lock = run, Lock()
        self._site: Site | None = None
        self._stamp: tuple[int, int] | None = None
        # Findings are a list of files only if the run was read with its store's own settings.
        is_audited = isinstance(run.results.get("findings"), list)
        self._result_file = run.catalog.source.path / RESULT if is_audited else None

    def find_site(self) -> "Site":
        """The site for the latest finished audit. An audit in progress does not affect it."""
        with self._lock:
            stamp = None
            if self._result_file:
                with suppress(FileNotFoundError):
                    status = self._result_file.stat()
                    stamp = status.st_ino, status.st_mtime_ns
            if self._site is None or stamp not in (None, self._stamp):
                self._site = None  # so that two are never in memory
                self._run = _reopen(self._run) if stamp else self._run
                self._site, self._stamp = _make_site(self._run, self._result_file), stamp
            return self._site


def _reopen(run: Opened) -> Opened:
    store = run.catalog.source
    if store.manifest().results == run.catalog.manifest.results:
        return run
    source = Source(store=store)
    settings, _ = choose_settings(source, None, {}, runs_checks=False)
    return prepare_run(open_source(source, settings, run.catalog.workers), {}, [])


def _make_site(run: Opened, result_file: Path | None) -> "Site":
    from rlgroup_frames._queries.browsing.snapshot import Snapshot
    from rlgroup_frames._viewer.overview import show_runs
    from rlgroup_frames._viewer.site import Site

    catalog, result, evidence = run.catalog, None, run.results
    # If another version wrote `audit.json` and it cannot be decoded, the checks run again.
    if result_file and isinstance(run.results.get("leads"), list):
        with suppress(FileNotFoundError, msgspec.DecodeError):
            result = msgspec.json.decode(result_file.read_bytes(), type=Result)
    with choose_engine(catalog.manifest):
        if result is None:
            verdict = judge(catalog, list_builtin_checks(catalog.settings))
            result = build_result(catalog, run.update, verdict)
            evidence = {name_evidence_view(n): rows for n, rows in verdict.checked.evidence.items()}
        site = Site(Snapshot(catalog, evidence), result)
        show_runs(site, {})  # computes the front page ahead of the first request
        return site
