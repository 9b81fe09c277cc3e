"""The rule for alerts: once per incident, and again only if it gets clearly worse or returns."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl
from msgspec.structs import replace

from rlgroup_frames._checks.base import Check
from rlgroup_frames._checks.findings import course_of, described
from rlgroup_frames._checks.folding import SAME_TIME
from rlgroup_frames._checks.results import Checked, Finding
from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._io.records import TORN
from rlgroup_frames._measures.time.shifts import FEWEST_STEPS
from rlgroup_frames._settings import SEVERITIES
from rlgroup_frames._watch.memory import Alert, Incident

# Clearly worse is this many times the rate of the last alert, and at least this much more.
_WORSE, _LEAST_RISE = 2.0, 0.1
# An incident takes a while to reach its level. That is not getting worse.
_SETTLING_STEPS = 5


@dataclass
class Sighting:
    """An incident as it stands now."""

    incident: Incident
    finding: Finding
    count: int
    # The run's steps so far.
    steps: list[int]

    def steps_since(self, step: int | None) -> int:
        return sum(own > step for own in self.steps) if step is not None else len(self.steps)


def sightings(
    catalog: Catalog, checks: list[Check], checked: Checked, unfinished: dict[str, int]
) -> Iterator[Sighting]:
    """Every warning and error by run, with causes before their symptoms."""
    by_name = {check.name: check for check in checks}
    steps = (
        catalog.frame("steps")
        .drop_nulls("step")
        .group_by("run_id")
        .agg(pl.col("step").unique().sort())
    )
    steps_of = dict(steps.iter_rows())
    serious = [f for f in checked.findings if f.status == "flagged" and f.severity != "info"]
    for finding in sorted(
        serious, key=lambda f: (f.explained_by is not None, f.name != "sudden-change")
    ):
        rows = checked.evidence[finding.name]
        about = described(rows)
        is_change = finding.name == "sudden-change"
        kind = rows["cause"] if is_change else pl.lit("")
        half_written = pl.col("step") >= pl.col("run_id").replace_strict(
            unfinished, default=None, return_dtype=pl.Int64
        )
        half_written |= pl.col("detail").str.contains(TORN, literal=True)
        about = about.with_row_index().with_columns(kind=kind)
        about = about.filter(
            ~half_written.fill_null(False), rows["is_harmful"] if is_change else True
        )
        for (run, own_kind), own in about.group_by("run_id", "kind", maintain_order=True):
            history = course_of(catalog, by_name[finding.name], rows[own["index"]])
            known = [s for s in steps_of.get(run, []) if s < unfinished.get(run, s + 1)]
            is_whole = len(own) == len(rows)
            incident = Incident(
                finding.name,
                run,
                own_kind,
                finding.severity,
                onset_step=history.onset_step if history and not is_whole else finding.onset_step,
                rate=history.recent_rate if history else 0.0,
                alerted_at=max(known, default=None),
                last_case=own.select(pl.col("step").max()).item(),
                is_over=bool(history and history.trend == "over"),
            )
            yield Sighting(incident, finding, finding.count if is_whole else len(own), known)


def due(
    known: list[Incident], seen: list[Sighting], *, is_idle: bool
) -> tuple[list[Incident], list[tuple[Alert, Sighting]]]:
    """What to remember from now on, and the alerts to send."""
    memory = {_key(incident): replace(incident) for incident in known}
    present = {_key(sighting.incident) for sighting in seen}
    for key in memory.keys() - present:
        memory[key].is_over = True
    alerts: list[tuple[Alert, Sighting]] = []
    for sighting in seen:
        now, before = sighting.incident, memory.get(_key(sighting.incident))
        reason = _reason(before, sighting)
        if reason is None or (before is None and not is_idle and _is_young(sighting)):
            continue
        leader = _leader(sighting, memory)
        memory[_key(now)] = now
        if leader is None:
            onset = now.onset_step if reason == "new" else now.last_case
            alert = Alert(
                now.check, now.severity, now.run_id, onset, sighting.finding.message, reason, []
            )
            alerts.append((alert, sighting))
        for alert, other in alerts:
            if other.incident is leader and now.check != alert.check:
                alert.also.append(now.check)
    return list(memory.values()), alerts


def _key(incident: Incident) -> tuple[str, str | None, str]:
    return incident.check, incident.run_id, incident.kind


def _reason(before: Incident | None, sighting: Sighting) -> str | None:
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
    if sighting.steps_since(before.alerted_at) <= _SETTLING_STEPS:
        before.rate, before.last_case = max(before.rate, now.rate), now.last_case
    elif is_fresh and is_higher:
        return "worse"
    if now.is_over:
        before.is_over, before.last_case = True, now.last_case
    return None


def _is_young(sighting: Sighting) -> bool:
    """A warning that has just begun waits until it can be told from a symptom of a change."""
    incident = sighting.incident
    if incident.severity == "error" or incident.onset_step is None or not sighting.steps:
        return False
    is_midway = len(sighting.steps) - sighting.steps_since(incident.onset_step - 1) >= FEWEST_STEPS
    is_change = incident.check == "sudden-change"
    return is_midway and not is_change and sighting.steps_since(incident.onset_step) <= FEWEST_STEPS


def _leader(
    sighting: Sighting, memory: dict[tuple[str, str | None, str], Incident]
) -> Incident | None:
    """The open incident that this one is a part of."""
    now = sighting.incident
    for other in memory.values():
        is_open = other.run_id == now.run_id and other.check != now.check and not other.is_over
        if not is_open or SEVERITIES.index(now.severity) < SEVERITIES.index(other.severity):
            continue
        if other.check == sighting.finding.explained_by:
            return other
        # A change and whatever began with it are one incident, whichever was proved first.
        if "sudden-change" in (now.check, other.check) and _key(now) not in memory:
            ours, theirs = now.onset_step, other.onset_step
            if ours is not None and theirs is not None and abs(ours - theirs) <= SAME_TIME:
                return other
    return None
