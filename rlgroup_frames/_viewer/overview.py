"""The first page: a list of all runs, or one run's leads and curves."""

from typing import Any

from rlgroup_frames._leads.lead import Lead
from rlgroup_frames._queries.browsing.evidence import locate_lead
from rlgroup_frames._queries.examples import find_cases
from rlgroup_frames._report.line_chart import SHARES, Curve
from rlgroup_frames._report.result import Result
from rlgroup_frames._report.timeline import draw_runs
from rlgroup_frames._viewer import addresses
from rlgroup_frames._viewer.site import Site

# A text and an address.
Link = tuple[str, str]


def show_runs(site: Site, parameters: dict[str, str]) -> tuple[str, dict[str, Any]]:
    runs = site.result.runs
    name = parameters.get("run") or (runs[0].run_id if len(runs) == 1 else None)
    with site.catalog_lock:
        if name not in site.verdicts:
            site.verdicts[name] = _summarize_run(site, name) if name else _summarize_runs(site)
    return "run" if name else "runs", site.verdicts[name]


def _summarize_runs(site: Site) -> dict[str, Any]:
    of_no_run = [lead for lead in site.result.leads if lead.run_id is None]
    return {"leads": [(lead, _link_lead(site, lead)) for lead in of_no_run]}


def _summarize_run(site: Site, name: str) -> dict[str, Any]:
    alone = site.select_run(name)
    (curves,) = draw_runs(site.snapshot.catalog, alone.runs)
    for chart in [*curves.main, *curves.by_source, *curves.lesser]:
        for curve in chart.curves:
            curve.links = _link_points(site, alone, curve, chart.values is SHARES)
    leads = [(lead, _link_lead(site, lead)) for lead in alone.leads]
    return {"run": name, "alone": alone, "leads": leads, "curves": curves}


def _link_lead(site: Site, lead: Lead) -> list[Link]:
    links = [("See the rollouts", addresses.rollouts(**locate_lead(site.snapshot, lead)))]
    if site.can_filter(lead.measure):
        everywhere = addresses.rollouts(run=lead.run_id, behavior=lead.measure)
        links.append(("Track this behavior", everywhere))
    for case in find_cases(site.snapshot.catalog, lead):
        if (group := case.facts) and group["group_id"] is not None:
            step = "" if group["step"] is None else f" at step {group['step']}"
            return [*links, (f"Compare siblings{step}", addresses.group(group, *case.cited[:1]))]
    return links


def _link_points(site: Site, alone: Result, curve: Curve, is_share: bool) -> dict[float, str]:
    """Link each point to its rollouts. A point covers the steps up to the next point's."""
    (run,) = alone.runs
    is_split = run.validation_rollouts and "train" in site.snapshot.splits
    about = {"run": run.run_id, "split": "train" if is_split else None, **curve.about}
    if not site.can_filter(about.get("behavior")):
        about.pop("behavior", None)
    if is_share and not about.keys() & {"behavior", "answer"}:
        about["whole"] = "yes"
    steps = [int(step) for step, _ in curve.points]
    ends = [*(step - 1 for step in steps[1:]), None]
    return {
        first: addresses.rollouts(**about, first=first, last=last)
        for first, last in zip(steps, ends, strict=False)
    }
