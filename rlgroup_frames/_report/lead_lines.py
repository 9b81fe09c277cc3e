"""Sort and count leads, for the terminal and the pages."""

from collections import Counter

from rlgroup_frames._checks.results import Finding
from rlgroup_frames._leads.lead import Lead
from rlgroup_frames._queries.summary import RunSummary
from rlgroup_frames._report.result import Result
from rlgroup_frames._settings import SEVERITIES
from rlgroup_frames._words import pluralize


def sort_leads(result: Result) -> list[Lead]:
    """Sort by rank for a single run. For several, sort by severity and then by rank."""
    if len(result.runs) == 1:
        return result.leads
    return sorted(result.leads, key=lambda lead: (SEVERITIES.index(lead.severity), lead.rank))


def sort_runs(result: Result) -> list[tuple[RunSummary, Lead | None]]:
    """Each run with its first error or warning. Those that have one come first."""
    serious = (lead for lead in reversed(sort_leads(result)) if lead.severity != "info")
    first = {lead.run_id: lead for lead in serious}
    runs = [(run, first.get(run.run_id)) for run in result.runs]
    return sorted(runs, key=lambda pair: SEVERITIES.index(pair[1].severity if pair[1] else "info"))


def find_symptoms(result: Result, lead: Lead) -> list[Finding]:
    """A lead's symptoms. Empty with several runs, since a finding covers all of them."""
    is_alone = len(result.runs) == 1
    return [check for check in result.checks if is_alone and check.name in lead.explains]


def count_leads(result: Result) -> str:
    """The counts of leads and checks, in one line."""
    levels = Counter(lead.severity for lead in result.leads)
    found = [pluralize(levels[level], level) for level in SEVERITIES[:2] if levels[level]]
    if levels["info"]:
        found.append(f"{levels['info']:,} info")
    text = ", ".join(found) or "No findings"
    if n_symptoms := sum(len(lead.explains) for lead in result.leads):
        text += f", with {pluralize(n_symptoms, 'symptom')}"
    statuses = Counter(check.status for check in result.checks)
    text += f". {pluralize(statuses['passed'], 'check')} passed"
    text += f"; {statuses['skipped']} could not run." if statuses["skipped"] else "."
    if result.settings.only_new and found:
        new = sum(check.new > 0 for check in result.checks)
        text += f" {pluralize(new, 'finding')} with new evidence."
    return text
