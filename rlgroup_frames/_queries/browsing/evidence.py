"""Find the rollouts behind a lead: by rollout, by group, or by data source and steps."""

from typing import Any

import polars as pl

from rlgroup_frames._checks.findings import name_evidence_view
from rlgroup_frames._leads.lead import Lead
from rlgroup_frames._queries.browsing.snapshot import Snapshot, quote_name
from rlgroup_frames._secrets import mask_secrets

_TEXTS = ["run_id", "split", "group_id", "rollout_id", "data_source", "measure"]
_KEYS = {"step": int, **dict.fromkeys(_TEXTS, str)}


def find_keys(snapshot: Snapshot, view: str, run: str | None, measure: str | None) -> list[str]:
    """The columns in which every row of a lead's evidence has a value."""
    rows = _load(snapshot, view, run, measure)
    return [column.name for column in rows if len(rows) and not column.null_count()]


def locate_lead(snapshot: Snapshot, lead: Lead) -> dict[str, Any]:
    """The filter that gives the rollouts behind a lead."""
    rows = _load(snapshot, name_evidence_view(lead.check), lead.run_id, lead.measure)
    known = {column.name for column in rows if len(rows) and not column.null_count()}
    wanted: dict[str, Any] = {"run": lead.run_id, "source": lead.data_source}
    if known & {"rollout_id", "group_id"}:
        return wanted | {"lead": lead.check, "measure": lead.measure}
    if "step" in known and lead.onset_step in rows["step"]:
        # Keep the first event, since later ones may be in another source or split.
        rows = rows.filter(step=lead.onset_step)
    wanted |= {"split": lead.split, "first": lead.onset_step}
    for name, column in {"source": "data_source", "split": "split"}.items():
        if column in rows and len(values := rows[column].drop_nulls().unique()) == 1:
            wanted[name] = wanted[name] or values[0]
    if "step" in known and lead.onset_step is None:
        wanted |= {"first": rows["step"].min(), "last": rows["step"].max()}
    return wanted


def _load(snapshot: Snapshot, view: str, run: str | None, measure: str | None) -> pl.DataFrame:
    """One lead's evidence. A user's check may lack our key columns, or give them other types."""
    if not snapshot.has_evidence(view):
        return pl.DataFrame()
    schema = snapshot.fetch(f"from {quote_name(view)} limit 0").schema
    names = [name for name, kind in _KEYS.items() if schema.to_python().get(name) is kind]
    if not names:
        return pl.DataFrame()
    rows = snapshot.fetch(f"select {', '.join(names)} from {quote_name(view)}")
    for name, shown in {"run_id": run, "measure": measure}.items():
        if shown is not None and name in rows and rows[name].count():
            values = rows[name].drop_nulls().unique()
            fitting = [value for value in values if shown in (value, mask_secrets(value))]
            rows = rows.filter(pl.col(name).is_in(fitting))
    return rows
