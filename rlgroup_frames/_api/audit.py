"""`audit`: run the checks, and keep the results in a store."""

import errno
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl
from rich.console import Console

from rlgroup_frames._api import publishing
from rlgroup_frames._api.choosing import choose_code, choose_settings
from rlgroup_frames._api.opening import Opened, Source, open_into_store, open_source
from rlgroup_frames._api.preparing import prepare_run
from rlgroup_frames._checks import CHECKS
from rlgroup_frames._checks.base import Check
from rlgroup_frames._checks.custom import load_sql_check
from rlgroup_frames._checks.findings import choose_checks, list_recipes, name_evidence_view
from rlgroup_frames._checks.novelty import mark_new
from rlgroup_frames._engine.affinity import choose_engine
from rlgroup_frames._errors import RlgroupError, make_unknown_error
from rlgroup_frames._io.outputs import refuse_foreign, replacing
from rlgroup_frames._io.urls import to_local_path
from rlgroup_frames._leads.verdict import Verdict, judge, tabulate_leads
from rlgroup_frames._report import page, screen, terminal
from rlgroup_frames._report.junit import render_junit
from rlgroup_frames._report.result import build_result, render_json
from rlgroup_frames._settings import Origin, load_settings
from rlgroup_frames._store.folder import Store
from rlgroup_frames._watch.memory import forget_quotes
from rlgroup_frames._words import make_printable
from rlgroup_frames._workers import Workers

PathLike = str | os.PathLike[str]
# Identifies a JUnit file that rlgroup wrote, and so may overwrite.
_JUNIT_MARK = b'<testsuite name="rlgroup"'


class Audit(terminal.Shown):
    """The result of `audit`: ranked leads for each run, and every check's finding.

    Printing it gives the summary that `rlgroup audit` shows. In a notebook it displays as a report.

    >>> import rlgroup_frames as rf
    >>> result = rf.audit(pl.DataFrame({"group_id": "g", "reward": [1.0, 0.0, float("nan")]}))
    >>> result.leads["check"][0]
    'non-finite-reward'
    """

    def __init__(self, run: Opened, verdict: Verdict, origin: Origin) -> None:
        self._catalog, self._verdict = run.catalog, verdict
        self._evidence = verdict.checked.evidence
        self._result = build_result(run.catalog, run.update, verdict, origin)

    @property
    def failed(self) -> bool:
        """Whether any finding is at least as severe as the `fail_on` setting."""
        return self._result.failed

    @property
    def leads(self) -> pl.DataFrame:
        """One row per lead (a problem, with advice), sorted by run and rank."""
        return tabulate_leads(self._result.leads)

    @property
    def findings(self) -> pl.DataFrame:
        """One row per check, the most severe first."""
        return self._result.findings()

    def evidence(self, check: str) -> pl.DataFrame:
        """Get the rows that a check found.

        Args:
            check: The check's name, as in `findings`.

        Returns:
            The evidence, whose columns depend on the check. It is empty if the check passed.

        Raises:
            RlgroupError: If there is no such check, or it could not run.

        >>> import rlgroup_frames as rf
        >>> result = rf.audit(pl.DataFrame({"group_id": "g", "reward": [1.0, 0.0, float("nan")]}))
        >>> len(result.evidence("non-finite-reward"))
        1
        """
        messages = {finding.name: finding.message for finding in self._result.checks}
        if check not in messages:
            raise make_unknown_error("check", check, messages)
        if check not in self._evidence:
            raise RlgroupError(f"{check} could not run. {messages[check]}")
        return self._evidence[check]

    def to_json(self) -> str:
        """Write the whole result as JSON.

        Returns:
            The same text as a store's `audit.json`.

        >>> import json
        >>> import rlgroup_frames as rf
        >>> result = rf.audit(pl.DataFrame({"group_id": "g", "reward": [1.0, 0.0, float("nan")]}))
        >>> json.loads(result.to_json())["checks"][0]["name"]
        'non-finite-reward'
        """
        return render_json(self._result)

    def to_junit(self) -> str:
        """Write the findings as JUnit XML, for a CI system.

        Returns:
            XML text with one test case per check.

        >>> import rlgroup_frames as rf
        >>> result = rf.audit(pl.DataFrame({"group_id": "g", "reward": [1.0, 0.0, float("nan")]}))
        >>> "<failure" in result.to_junit()
        True
        """
        return render_junit(self._result)

    @staticmethod
    def explain(check: str | None = None, *, config: PathLike | bool | None = None) -> str:
        """Describe what a check finds, why that matters and what to do.

        Args:
            check: The check's name. Leave it out to list all checks.
            config: A settings file, or True for the nearest one. The SQL checks that it lists can
                then be explained too. They are not run.

        Returns:
            The check's manual, or the list of checks, as plain text.

        Raises:
            RlgroupError: If there is no such check.

        >>> import rlgroup_frames as rf
        >>> "NaN" in rf.Audit.explain("non-finite-reward")
        True
        """
        paths = load_settings(config)[1].get("sql_checks", [])
        known = CHECKS | {own.name: own for own in map(load_sql_check, map(Path, paths))}
        if check is None:
            lines = (f"{name:<25} {one.severity}" for name, one in sorted(known.items()))
            return make_printable("\n".join(lines))
        if check not in known:
            raise make_unknown_error("check", check, sorted(known))
        return repr(terminal.Explanation(known[check]))

    def _draw(self, out: Console) -> None:
        screen.print_brief(out, self._result)

    def _draw_at_length(self, out: Console) -> None:
        screen.print_verbose(out, self._result)

    def _repr_html_(self) -> str:
        return page.render_for_notebook(self._catalog, self._result)


def audit(
    source: Any,
    *,
    out: PathLike | None = None,
    report: bool = True,
    config: PathLike | bool | None = None,
    junit: PathLike | None = None,
    workers: int | None = None,
    ray: str | None = None,
    unset: Iterable[str] = (),
    accept_loss: bool = False,
    **settings: Any,
) -> Audit:
    """Check a run's rollouts for faults, and rank what is found.

    Args:
        source: A `Run`, or anything that `read` takes.
        out: A folder (the store) in which to keep the tables and results. A later audit into it
            parses only new lines, and reuses its settings for reading. Without it, nothing is kept.
        report: Whether to write `report.html` into the store.
        config: A settings file, or True for the nearest `rlgroup.toml` or `pyproject.toml`. SQL
            checks and Python behaviors in the file run only if you give its path.
        junit: Also write JUnit XML to this file, before the store marks any finding as seen. An
            existing file is replaced only if an audit wrote it.
        workers: The most processes to use. The default is one per core.
        ray: The address of a running Ray cluster to do the work on. It needs `out`.
        unset: Settings to reset to their defaults, such as an `"estimator"` that the store
            remembers. `"behaviors.NAME"` drops one behavior.
        accept_loss: If the store is damaged and its logs are gone, continue without the lost rows.
        **settings: Any setting of `rlgroup.toml`, such as `fail_on="warning"`. These override the
            file. `behaviors` works as in `read`, and adds to the store's behaviors.

    Returns:
        An `Audit`, with the leads, the findings and their evidence.

    Raises:
        RlgroupError: If nothing can be read, a setting is wrong, or `out` cannot be written. The
            store is then left unchanged.

    >>> import rlgroup_frames as rf
    >>> result = rf.audit(pl.DataFrame({"group_id": "g", "reward": [1.0, 0.0, float("nan")]}))
    >>> result.failed, result.findings["name"][0]
    (True, 'non-finite-reward')
    """
    given, pool = Source.of(source), Workers(workers, ray)
    unset = [unset] if isinstance(unset, str) else list(unset)
    store = None if out is None else Store.at(out)
    choose = partial(choose_settings, given, config, settings, unset=unset, out=store)
    final, origin = choose()
    checks, code = choose_checks(final), choose_code(final, config, settings)
    junit = None if junit is None else to_local_path(junit)
    if junit:
        refuse_foreign(junit, mark=_JUNIT_MARK)
    if store is None:
        if ray:
            raise RlgroupError("--ray needs a store. Add --out DIR.")
        run = open_source(given, final, pool, accept_loss=accept_loss)
        with choose_engine(run.catalog.manifest):
            run = prepare_run(run, code, list_recipes(checks))
            result = Audit(run, judge(run.catalog, checks), origin)
        _write_junit(result, junit)
    else:
        try:
            with store.writing():
                final, origin = choose()  # another audit may have changed the store meanwhile
                run = open_into_store(given, store, final, pool, accept_loss=accept_loss)
                with choose_engine(run.catalog.manifest):
                    checks = choose_checks(final)
                    run = prepare_run(run, code, [*publishing.PUBLISHED, *list_recipes(checks)])
                    result = _audit_into_store(run, checks, origin, junit, report=report)
        except OSError as error:
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)
            advice = " Free some space and run it again." if full else ""
            raise RlgroupError(
                f"Could not write to {out}: {error.strerror or error}.{advice}"
            ) from None
    if given.run and not code and given.run.catalog.interprets_like(final):
        evidence = {name_evidence_view(name): rows for name, rows in result._evidence.items()}
        given.run.results = {"findings": result.findings, "leads": result.leads, **evidence}
    return result


def _audit_into_store(
    run: Opened, checks: list[Check], origin: Origin, junit: Path | None, *, report: bool
) -> Audit:
    catalog = run.catalog
    verdict = judge(catalog, checks)
    seen = publishing.read_seen(catalog.target, run.update)
    seen = mark_new(verdict.checked, verdict.by_run, seen, run.update.renamed)
    result = Audit(run, verdict, origin)
    staging, manifest = publishing.stage_results(
        catalog, verdict.checked, result._result, seen, report=report
    )
    _write_junit(result, junit)
    if catalog.settings.no_text and not catalog.target.manifest().settings.no_text:
        # Imported here, since an HTTP client is slow to load.
        from rlgroup_frames._asking.replies import CACHE_FOLDER, forget_reasons

        forget_quotes(catalog.target)
        forget_reasons(catalog.target.path / CACHE_FOLDER)
    staging.publish(manifest)
    catalog.target.manifest(catalog.lease)  # keeps the files alive while `result` may read them
    return result


def _write_junit(result: Audit, path: Path | None) -> None:
    if path is not None:
        with replacing(path, mark=_JUNIT_MARK) as scratch:
            scratch.write_text(result.to_junit(), encoding="utf-8")
