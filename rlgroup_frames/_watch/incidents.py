"""Decide which alerts are due.

An *incident* is one lead or symptom in one run. It alerts once, and again only if it gets clearly
worse, or ends and returns.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl
from msgspec.structs import replace

from rlgroup_frames._checks.base import Check, Evidence
from rlgroup_frames._checks.findings import (
    estimate_course_of,
    select_example_columns,
    word_findings,
)
from rlgroup_frames._checks.folding import SAME_TIME
from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._formats.values import hash_text
from rlgroup_frames._io.records import TORN
from rlgroup_frames._leads.lead import Lead
from rlgroup_frames._leads.one_run import OneRun
from rlgroup_frames._leads.verdict import Verdict
from rlgroup_frames._measures.time.shifts import FEWEST_STEPS
from rlgroup_frames._settings import SEVERITIES
from rlgroup_frames._watch.memory import Alert, Incident
from rlgroup_frames.schema._launches import LAUNCH_ENDING

# Clearly worse is this many times the rate of the last alert, and at least this much more.
_WORSE, _LEAST_RISE = 2.0, 0.1
# A rate that rises within this many steps of an alert is still the same problem, and not worse.
_SETTLING_STEPS = 5


_Key = tuple[str, str | None, str, tuple[str, ...]]


@dataclass
class Sighting:
    """An incident as the latest audit sees it."""

    incident: Incident
    # Its lead. For a symptom, the lead that it belongs to.
    lead: Lead
    # The run's steps so far.
    steps: list[int]

    def count_steps_since(self, step: int | None) -> int:
        return sum(own > step for own in self.steps) if step is not None else len(self.steps)


def find_sightings(
    catalog: Catalog, checks: list[Check], verdict: Verdict, unfinished: dict[str, int]
) -> Iterator[Sighting]:
    """Every lead that is a warning or an error, and after those their symptoms."""
    by_name = {check.name: check for check in checks}
    steps = (
        catalog.frame("steps")
        .drop_nulls("step")
        .group_by("run_id")
        .agg(pl.col("step").unique().sort())
    )
    steps_of = dict(steps.iter_rows())
    leads = [lead for lead in verdict.leads if lead.severity != "info"]
    leads.sort(key=lambda lead: lead.check != "sudden-change")
    symptoms = [(name, lead) for lead in leads for name in lead.explains if name != lead.check]
    for name, lead in [*((lead.check, lead) for lead in leads), *symptoms]:
        run, check, is_lead = lead.run_id, by_name[name], name == lead.check
        finding = next(f for f in verdict.by_run[run].findings if f.name == name)
        if not is_lead and finding.severity == "info":
            continue
        tables = catalog if run is None else OneRun(catalog, run)
        rows, last = verdict.by_run[run].evidence[name], unfinished.get(run or "")
        if is_lead and lead.measure is not None and "measure" in rows.columns:
            rows = rows.filter(measure=lead.measure)
        known = [step for step in steps_of.get(run, []) if last is None or step < last]
        for kind, own in _split_by_kind(name, rows, last).items():
            history = estimate_course_of(tables, check, own) if len(own) else None
            worded = lead
            if is_lead and kind and len(own) < len(rows):
                worded = _reword_change(tables, check, lead, own)
            incident = Incident(
                name,
                run,
                kind,
                lead.severity if is_lead else finding.severity,
                onset_step=worded.onset_step if is_lead else finding.onset_step,
                rate=history.recent_rate if history else 0.0,
                alerted_at=max(known, default=None),
                last_case=select_example_columns(own).select(pl.col("step").max()).item(),
                is_over=bool(history and history.trend == "over"),
                measure=tuple(map(hash_text, (lead.measure or "").lower().split()))
                if is_lead
                else (),
            )
            yield Sighting(incident, worded, known)


def _split_by_kind(
    check: str, rows: pl.DataFrame, unfinished: int | None
) -> dict[str, pl.DataFrame]:
    """The evidence outside a half-written step or line. Each cause of a change is an incident."""
    if rows.is_empty():
        return {"": rows}
    half_written = pl.col("step") >= pl.lit(unfinished, pl.Int64)
    half_written |= pl.col("detail").str.contains(TORN, literal=True)
    rows = rows.filter(
        select_example_columns(rows).select(~half_written.fill_null(False)).to_series()
    )
    if check == "sudden-change":
        causes = rows.filter("is_harmful").group_by("cause", maintain_order=True)
        return {str(cause): own for (cause,), own in causes}
    return {"": rows} if len(rows) else {}


def _reword_change(t: Tables, check: Check, lead: Lead, rows: pl.DataFrame) -> Lead:
    """A lead describes a run's first change. Reword it to describe the change in these rows."""
    (own,) = word_findings(t, [check], {check.name: Evidence(None, rows)}).findings
    if own.onset_step == lead.onset_step:
        return lead
    return replace(lead, sentence=own.message, context="", quote="", onset_step=own.onset_step)


def find_due_alerts(
    known: list[Incident], seen: list[Sighting], *, is_idle: bool
) -> tuple[list[Incident], list[tuple[Alert, Sighting]]]:
    """What to remember from now on, and the alerts to send."""
    memory = {_identify(incident): replace(incident) for incident in known}
    present = {_identify(sighting.incident) for sighting in seen}
    for now in (sighting.incident for sighting in seen):
        if _identify(now) not in memory and (former := _find_former(now, memory, present)):
            if former.run_id == now.run_id:
                del memory[_identify(former)]
            memory[_identify(now)] = replace(former, run_id=now.run_id, measure=now.measure)
    for gone in memory.keys() - present:
        memory[gone].is_over = True
    alerts: list[tuple[Alert, Sighting]] = []
    for sighting in seen:
        now, before = sighting.incident, memory.get(_identify(sighting.incident))
        reason = _decide_reason(before, sighting)
        if reason is None or (before is None and not is_idle and _is_too_recent(sighting)):
            continue
        parent = _find_parent(sighting, memory)
        memory[_identify(now)] = now
        # A symptom gets no alert of its own. It is listed in its lead's alert.
        if parent is None and now.check == sighting.lead.check:
            onset = now.onset_step if reason == "new" else now.last_case
            alert = Alert(
                now.check, now.severity, now.run_id, onset, sighting.lead.message, reason, []
            )
            alerts.append((alert, sighting))
        for alert, other in alerts:
            if other.incident is parent and now.check not in (alert.check, *alert.also):
                alert.also.append(now.check)
    return list(memory.values()), alerts


def _identify(incident: Incident) -> _Key:
    return incident.check, incident.run_id, incident.kind, incident.measure


def _find_former(
    now: Incident, memory: dict[_Key, Incident], present: set[_Key]
) -> Incident | None:
    """The remembered incident that this is, if its phrase changed or a restart renamed its run."""
    before_launch = now.run_id and re.sub(LAUNCH_ENDING, "", now.run_id)
    for other in memory.values():
        is_relaunched = other.run_id == before_launch != now.run_id
        is_replaced = other.run_id == now.run_id and _identify(other) not in present
        if (other.check, other.kind) != (now.check, now.kind) or not (is_relaunched or is_replaced):
            continue
        ours, theirs = set(now.measure), set(other.measure)
        shares_words = 2 * len(ours & theirs) > min(len(ours), len(theirs))
        if shares_words or not (ours and theirs) or _began_together(now, other):
            return other
    return None


def _began_together(one: Incident, other: Incident) -> bool:
    first, second = one.onset_step, other.onset_step
    return first is not None and second is not None and abs(first - second) <= SAME_TIME


def _decide_reason(before: Incident | None, sighting: Sighting) -> str | None:
    """Why an alert is due, if one is. Otherwise `before` is brought up to date."""
    now = sighting.incident
    if before is None:
        return "new"
    is_fresh = (now.last_case or 0) > (before.last_case or 0)
    if SEVERITIES.index(now.severity) < SEVERITIES.index(before.severity):
        return "worse"
    if before.is_over and is_fresh:
        return "returned"
    is_higher = now.rate >= max(_WORSE * before.rate, before.rate + _LEAST_RISE)
    if sighting.count_steps_since(before.alerted_at) <= _SETTLING_STEPS:
        before.rate, before.last_case = max(before.rate, now.rate), now.last_case
    elif is_fresh and is_higher:
        return "worse"
    if now.is_over:
        before.is_over, before.last_case = True, now.last_case
    return None


def _is_too_recent(sighting: Sighting) -> bool:
    """Whether to hold back a new warning, which may turn out to be a sudden change's symptom."""
    incident = sighting.incident
    if incident.severity == "error" or incident.onset_step is None or not sighting.steps:
        return False
    is_midway = (
        len(sighting.steps) - sighting.count_steps_since(incident.onset_step - 1) >= FEWEST_STEPS
    )
    is_change = incident.check == "sudden-change"
    return (
        is_midway
        and not is_change
        and sighting.count_steps_since(incident.onset_step) <= FEWEST_STEPS
    )


def _find_parent(sighting: Sighting, memory: dict[_Key, Incident]) -> Incident | None:
    """The open incident that this one is a part of."""
    now = sighting.incident
    for other in memory.values():
        is_open = other.run_id == now.run_id and other.check != now.check and not other.is_over
        if not is_open or SEVERITIES.index(now.severity) < SEVERITIES.index(other.severity):
            continue
        if other.check == sighting.lead.check:
            return other
        # A sudden change and whatever began with it are one incident, whichever was found first.
        # So are two checks that flag the same measure.
        is_same = "sudden-change" in (now.check, other.check) and _began_together(now, other)
        is_same |= bool(now.measure) and now.measure == other.measure
        if is_same and _identify(now) not in memory:
            return other
    return None
