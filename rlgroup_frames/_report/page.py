"""The HTML report: each run's leads and curves, in one file of a bounded size."""

import re
from base64 import b64encode
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256

from markupsafe import Markup

from rlgroup_frames._leads.lead import Lead
from rlgroup_frames._queries import Catalog, examples
from rlgroup_frames._report import html, lead_lines, timeline
from rlgroup_frames._report.result import Result
from rlgroup_frames._secrets import mask_secrets

_MOST_BYTES, _NOTEBOOK_BYTES = 5_000_000, 1_000_000
_MOST_RUNS, _MOST_LEADS, _MOST_GROUPS = 100, 300, 90


@dataclass
class Exhibit:
    case: examples.Case
    # Its siblings, unless there was no room for them.
    body: Markup | None = None


@dataclass
class Entry:
    lead: Lead
    anchor: str
    exhibits: list[Exhibit]


@dataclass
class Section:
    # The result, as if this run were the only one.
    alone: Result
    anchor: str
    # The run's first error or warning.
    worst: Lead | None
    entries: list[Entry]
    # None if there was no room for them.
    curves: Markup | None = None


def render_report(data: Catalog, result: Result) -> str:
    entries = _list_entries(data, result)
    sections = list(_list_sections(result, entries))
    style = html.load_environment().get_template("style.css").render()
    values = {
        "result": result,
        "sections": sections,
        "entries": entries,
        "style": Markup(style),
        "style_hash": b64encode(sha256(style.encode()).digest()).decode(),
        "megabytes": _MOST_BYTES // 1_000_000,
    }
    room = _MOST_BYTES - len(html.render("report", **values).encode())
    room -= _add_curves(data, sections, room // 2)
    _add_siblings(data, result, entries, room)
    return html.render("report", **values)


def render_for_notebook(data: Catalog, result: Result) -> str:
    entries = _list_entries(data, result)
    _add_siblings(data, result, entries, _NOTEBOOK_BYTES)
    return html.render("notebook", view="audit", result=result, entries=entries)


def _list_entries(data: Catalog, result: Result) -> list[Entry]:
    """The most severe leads: those of the runs that get a section, and those about no run."""
    runs = {None, *(run.run_id for run, _ in lead_lines.sort_runs(result)[:_MOST_RUNS])}
    leads = [lead for lead in lead_lines.sort_leads(result) if lead.run_id in runs]
    return [
        Entry(
            lead,
            _make_anchor(lead.check, lead.run_id, lead.measure, lead.data_source, lead.split),
            [Exhibit(case) for case in examples.find_cases(data, lead)],
        )
        for lead in leads[:_MOST_LEADS]
    ]


def _list_sections(result: Result, entries: list[Entry]) -> Iterator[Section]:
    for run, worst in lead_lines.sort_runs(result)[:_MOST_RUNS]:
        own = [entry for entry in entries if entry.lead.run_id == run.run_id]
        own.sort(key=lambda entry: entry.lead.rank)
        yield Section(result.select_run(run), _make_anchor(f"run-{run.run_id}"), worst, own)


def _make_anchor(name: str, *details: str | None) -> str:
    """An id made from names rather than positions, so that links survive a later audit."""
    words = re.sub("[^a-z0-9]+", "-", mask_secrets(name).lower())[:40].strip("-")
    return f"{words}-{sha256(ascii((name, details)).encode()).hexdigest()[:6]}"


def _add_curves(data: Catalog, sections: list[Section], room: int) -> int:
    """Add as many charts as fit into `room` bytes, and return the bytes used."""
    used, runs = 0, [section.alone.runs[0] for section in sections]
    for section, line in zip(sections, timeline.draw_runs(data, runs), strict=True):
        body = html.call_macro("parts", "curves", line)
        if used + len(body.encode()) <= room:
            section.curves = body
            used += len(body.encode())
    return used


def _add_siblings(data: Catalog, result: Result, entries: list[Entry], room: int) -> None:
    """Every lead gets its first example before any gets its second."""
    placed = [(n, exhibit) for entry in entries for n, exhibit in enumerate(entry.exhibits)]
    placed.sort(key=lambda pair: pair[0])
    wanted = [(exhibit, facts) for _, exhibit in placed if (facts := exhibit.case.facts)]
    learned = {run.run_id: [lesson.name for lesson in run.outline.taught] for run in result.runs}
    loaded = examples.load_marked(data, [facts for _, facts in wanted[:_MOST_GROUPS]], learned)
    for (exhibit, _), group in zip(wanted, loaded, strict=False):
        body = html.call_macro("parts", "example", exhibit.case, group)
        if len(body.encode()) <= room:
            exhibit.body = body
            room -= len(body.encode())
