"""Runs the checks and finds the ranked leads, for each run separately."""

from collections import defaultdict
from dataclasses import dataclass

import polars as pl
from msgspec.structs import replace

from rlgroup_frames._checks import CHECKS
from rlgroup_frames._checks.base import Check, Evidence, Skipped
from rlgroup_frames._checks.findings import (
    gather_evidence,
    list_recipes,
    run_query,
    select_example_columns,
    word_findings,
)
from rlgroup_frames._checks.results import STATUSES, Checked, Finding
from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._leads.find import find_leads
from rlgroup_frames._leads.lead import Lead
from rlgroup_frames._leads.one_run import OneRun
from rlgroup_frames._leads.search import prepare_search
from rlgroup_frames._measures.search.sample import FEWEST_ROLLOUTS, count_rollouts, load_rows
from rlgroup_frames._measures.threads import run_in_background
from rlgroup_frames._secrets import mask_secrets
from rlgroup_frames._settings import SEVERITIES
from rlgroup_frames._words import list_some, shorten
from rlgroup_frames.schema import TABLES

# Each check's evidence, or why it was skipped.
_Found = dict[str, Evidence | Skipped]


@dataclass
class Verdict:
    # One finding for each check, over all runs.
    checked: Checked
    # Each run's findings. With several runs, evidence that names no run is under None.
    by_run: dict[str | None, Checked]
    # By run, and then by rank.
    leads: list[Lead]


def judge(catalog: Catalog, checks: list[Check]) -> Verdict:
    """Run the checks, and rank each run's leads.

    Each query runs once over all runs. It runs again for each run in which it found something.
    """
    catalog.prepare(list_recipes(checks))
    runs = catalog.frame("runs")["run_id"].to_list()
    sizes = count_rollouts(catalog) if any(check.is_general for check in checks) else {}

    def load(run: str | None) -> pl.DataFrame:
        return load_rows(catalog, run) if sizes.get(run, 0) >= FEWEST_ROLLOUTS else pl.DataFrame()

    # The catalog is not thread-safe, so only this thread uses it.
    with run_in_background(prepare_search, load(runs[0])) as wait_for_first:
        found = {check.name: gather_evidence(catalog, check) for check in checks}
        if len(runs) == 1:
            by_run = {runs[0]: word_findings(catalog, checks, found)}
        else:
            by_run = _check_each_run(catalog, checks, found, runs)
    leads = []
    for run, checked in by_run.items():
        search = wait_for_first() if run == runs[0] else prepare_search(load(run))
        own = list(map(_mask_lead, find_leads(catalog, run, checked, search, sizes.get(run, 0))))
        _sort_findings(checked.findings, own)
        leads += own
    if len(runs) == 1:
        return Verdict(by_run[runs[0]], by_run, leads)
    return Verdict(_merge_runs(by_run, checks, found, leads), by_run, leads)


def tabulate_leads(leads: list[Lead]) -> pl.DataFrame:
    schema = TABLES["leads"].schema
    rows = [[getattr(lead, name) for name in schema] for lead in leads]
    return pl.DataFrame(rows, schema, orient="row")


def _check_each_run(
    catalog: Catalog, checks: list[Check], found: _Found, runs: list[str]
) -> dict[str | None, Checked]:
    rows_by_run = defaultdict[str | None, dict[str, pl.DataFrame]](dict)
    nothing_found = dict(found)
    for name, evidence in found.items():
        if isinstance(evidence, Evidence) and evidence.rows is not None:
            rows = evidence.rows.lazy().collect()
            nothing_found[name] = _replace_rows(evidence, rows.clear())
            named = select_example_columns(rows)["run_id"]
            owners = named.zip_with(named.is_in(runs).fill_null(False), named.clear(len(named)))
            for run in owners.unique():
                rows_by_run[run][name] = rows.filter(owners.eq_missing(run))
    by_run: dict[str | None, Checked] = {}
    if unowned := rows_by_run.get(None):
        own = {name: _replace_rows(found[name], rows) for name, rows in unowned.items()}
        by_run[None] = word_findings(catalog, [c for c in checks if c.name in own], dict(own))
    for run in runs:
        tables = OneRun(catalog, run)
        again = {
            check.name: _find_again(tables, check, rows_by_run[run][check.name])
            for check in checks
            if check.name in rows_by_run[run]
        }
        by_run[run] = word_findings(tables, checks, nothing_found | again)
    return by_run


def _replace_rows(found: Evidence | Skipped, rows: pl.DataFrame) -> Evidence:
    assert isinstance(found, Evidence)
    return Evidence(found.total, rows, found.note)


def _find_again(tables: OneRun, check: Check, rows: pl.DataFrame) -> Evidence | Skipped:
    """Run a check on one run alone. `rows` are that run's part of the evidence for all runs."""
    if check.name not in CHECKS:
        return Evidence(None, rows)
    alone = run_query(tables, check)
    # Evidence per partition is the same either way, so only the total is new.
    if check.per_partition and isinstance(alone, Evidence):
        return Evidence(alone.total, rows, alone.note)
    return alone


def _merge_runs(
    by_run: dict[str | None, Checked], checks: list[Check], found: _Found, leads: list[Lead]
) -> Checked:
    """Give each check the finding of its worst run, with the counts and evidence of all runs."""
    each = defaultdict[str, list[tuple[str | None, Finding]]](list)
    for run, checked in by_run.items():
        for finding in checked.findings:
            each[finding.name].append((run, finding))
    merged = Checked([], {})
    for check in checks:
        own = each[check.name]
        run, worst = min(own, key=lambda pair: (*_get_sort_key(pair[1]), -pair[1].count))
        finding, overall = replace(worst), found[check.name]
        flagged = {run: other for run, other in own if other.status == "flagged"}
        if check.is_general:
            finding.total = sum(other.total or 0 for _, other in own)
        elif isinstance(overall, Evidence):
            finding.total = overall.total
        if flagged:
            finding.count = sum(other.count for other in flagged.values())
            finding.new = sum(other.new for other in flagged.values())
            steps = [other.first_step for other in flagged.values()]
            finding.first_step = min((step for step in steps if step is not None), default=None)
            if run is not None:
                _name_runs(finding, run, flagged)
        if finding.status != "skipped":
            frames = [by_run[name].evidence[check.name] for name in flagged or [run]]
            merged.evidence[check.name] = pl.concat(frames, how="diagonal_relaxed")
        merged.findings.append(finding)
    _sort_findings(merged.findings, leads)
    return merged


def _name_runs(finding: Finding, run: str, flagged: dict[str | None, Finding]) -> None:
    """Say which run the message is about, since other runs may have other numbers and causes."""
    name = shorten(run, 80)
    finding.message = f"{name}: {finding.message}"
    if others := [shorten(other, 80) for other in flagged if other is not None and other != run]:
        finding.message += f" Also flagged, each with a lead of its own: {list_some(others)}."
    if any(other.action != finding.action for other in flagged.values()):
        finding.action = f"For {name}: {finding.action}"


def _get_sort_key(finding: Finding) -> tuple[int, int, bool]:
    """A sort key: flagged first, then most severe, then causes before symptoms."""
    severity = SEVERITIES.index(finding.severity)
    return STATUSES.index(finding.status), severity, finding.explained_by is not None


def _sort_findings(findings: list[Finding], leads: list[Lead]) -> None:
    """Sort findings by severity, and then in the order of their leads."""
    ranks = {lead.check: lead.rank for lead in sorted(leads, key=lambda lead: -lead.rank)}
    findings.sort(
        key=lambda finding: (*_get_sort_key(finding), ranks.get(finding.name, len(leads) + 1))
    )


def _mask_lead(lead: Lead) -> Lead:
    texts = {name: getattr(lead, name) for name in ("sentence", "context", "quote", "advice")}
    masked = {name: mask_secrets(text) for name, text in texts.items()}
    return replace(lead, measure=lead.measure and mask_secrets(lead.measure), **masked)
