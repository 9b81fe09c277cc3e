"""`Run.view`: serve a run's pages, and follow its store."""

from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING

import msgspec

from rlgroup_frames._api.choosing import choose_settings
from rlgroup_frames._api.opening import Opened, Source, opened
from rlgroup_frames._api.preparing import prepare_run
from rlgroup_frames._checks import CHECKS
from rlgroup_frames._checks.findings import evidence_view
from rlgroup_frames._engine.affinity import engine_for
from rlgroup_frames._leads.verdict import judge
from rlgroup_frames._report.result import Result, summarised
from rlgroup_frames._store.staging import RESULT
from rlgroup_frames._viewer.server import Viewer

if TYPE_CHECKING:
    from rlgroup_frames._viewer.site import Site


class Viewing:
    _opened: Opened

    def view(self, *, port: int = 0) -> Viewer:
        """Serve pages on which to search and read every rollout, in a thread of this process.

        A store is followed: after another audit of it, the pages show the new rows and leads.

        Args:
            port: The port on 127.0.0.1. With 0, a free one is picked.

        Raises:
            RlgroupError: If the port is in use.

        >>> read("audit").view()  # doctest: +SKIP
        """
        return Viewer(_Follower(self._opened).find_site, port)


class _Follower:
    def __init__(self, run: Opened) -> None:
        self._run, self._lock = run, Lock()
        self._site: Site | None = None
        self._stamp: tuple[int, int] | None = None
        # A run has its store's results only if it is read with the store's settings.
        is_audited = isinstance(run.results.get("findings"), list)
        self._result_file = run.catalog.source.path / RESULT if is_audited else None

    def find_site(self) -> "Site":
        """The pages of the latest whole audit. While one is being published, the last ones stay."""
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
    return prepare_run(opened(source, settings, run.catalog.workers), {}, [])


def _make_site(run: Opened, result_file: Path | None) -> "Site":
    from rlgroup_frames._queries.browsing.snapshot import Snapshot
    from rlgroup_frames._viewer.overview import show_runs
    from rlgroup_frames._viewer.site import Site

    catalog, result, evidence = run.catalog, None, run.results
    # Where another release wrote the results, the checks run again.
    if result_file and isinstance(run.results.get("leads"), list):
        with suppress(FileNotFoundError, msgspec.DecodeError):
            result = msgspec.json.decode(result_file.read_bytes(), type=Result)
    with engine_for(catalog.manifest):
        if result is None:
            settings = catalog.settings
            names = [name for name in settings.select or CHECKS if name not in settings.ignore]
            verdict = judge(catalog, [CHECKS[n] for n in dict.fromkeys(names) if n in CHECKS])
            result = summarised(catalog, run.update, verdict)
            evidence = {evidence_view(n): rows for n, rows in verdict.checked.evidence.items()}
        site = Site(Snapshot(catalog, evidence), result)
        show_runs(site, {})  # the page that is opened first is kept ready
        return site
