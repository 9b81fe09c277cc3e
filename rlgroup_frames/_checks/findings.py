"""Choose and run checks, and turn their evidence into findings."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

from rlgroup_frames._checks.base import CHECKS, Check, Evidence, Skipped
from rlgroup_frames._checks.course import Course, estimate_course
from rlgroup_frames._checks.custom import load_sql_check
from rlgroup_frames._checks.folding import link_symptoms, rank_urgency
from rlgroup_frames._checks.needs import require
from rlgroup_frames._checks.queries import aggregate
from rlgroup_frames._checks.results import STATUSES, Checked, Example, Finding
from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._engine.registry import Needed, Recipe, Tables
from rlgroup_frames._errors import RlgroupError, make_unknown_error
from rlgroup_frames._secrets import mask_column, mask_secrets
from rlgroup_frames._settings import Settings
from rlgroup_frames._transforms.frames import IS_TRAINING

_EXAMPLE = {"run_id": pl.String, "split": pl.String, "step": pl.Int64, "group_id": pl.String}
_EXAMPLE |= {"rollout_id": pl.String, "source_file": pl.String}
_EXAMPLE |= {"source_line": pl.Int64, "detail": pl.String, "data_source": pl.String}
_NO_EVIDENCE = pl.DataFrame(schema=_EXAMPLE)
_IDS = {*_EXAMPLE, "attempt_id", "task_id"} - {"detail"}
# Every check may ask what the runs are, and which columns their logs have.
_ALWAYS = ("runs", "coverage")


def name_evidence_view(check: str) -> str:
    return "evidence_" + check.replace("-", "_")


def choose_checks(settings: Settings) -> list[Check]:
    """The checks that the settings select. Names that do not exist are errors."""
    checks = dict(CHECKS)
    for own in (load_sql_check(Path(path)) for path in settings.sql_checks):
        if checks.setdefault(own.name, own) is not own:
            raise RlgroupError(f"There is already a check named {own.name!r}. Rename its file.")
    for name in [*settings.select, *settings.ignore, *settings.severity, *settings.thresholds]:
        if name not in checks:
            raise make_unknown_error("check", name, checks)
    for name, value in settings.thresholds.items():
        if checks[name].threshold is None:
            raise RlgroupError(f"{name} has no threshold. You can set its severity, or ignore it.")
        if not 0 <= value < float("inf"):
            raise RlgroupError(f"The threshold of {name} must be finite and not negative.")
    selected = dict.fromkeys(settings.select or checks)
    return [checks[name] for name in selected if name not in settings.ignore]


def list_recipes(checks: list[Check]) -> list[Recipe]:
    """The engine's recipes for the built-in checks among these."""
    return [_make_recipe(check) for check in checks if check.name in CHECKS]


def gather_evidence(catalog: Catalog, check: Check) -> Evidence | Skipped:
    """Return what a check finds in all runs, or why it is skipped."""
    try:
        require(_restrict_tables(catalog, check), check.needs)
    except Skipped as why:
        return why.with_traceback(None)  # a traceback would keep the store's files open
    if check.per_partition:
        files = catalog.files(name := name_evidence_view(check.name))
        return Evidence(catalog.examined(name), catalog.lease.scan(files) if files else None)
    return run_query(catalog, check)


def run_query(t: Tables, check: Check) -> Evidence | Skipped:
    try:
        return check.query(_restrict_tables(t, check), _get_threshold(check, t.settings))
    except Skipped as why:
        return why.with_traceback(None)  # a traceback would keep the store's files open


def word_findings(
    t: Tables, checks: list[Check], found: Mapping[str, Evidence | Skipped]
) -> Checked:
    """Turn each check's evidence into a finding, and link the symptoms to their causes."""
    checked = Checked([], {})
    for check in checks:
        severity = t.settings.severity.get(check.name, check.severity)
        finding = Finding(name=check.name, status="passed", severity=severity, unit=check.unit)
        own = found[check.name]
        if isinstance(own, Evidence):
            try:
                checked.evidence[check.name] = _fill_in(t, check, own, finding)
            except Skipped as why:
                own, finding.total = why, 0
        if isinstance(own, Skipped):
            finding.status, finding.message, finding.lack = "skipped", str(own), own.lack
        finding.message = mask_secrets(finding.message)
        finding.action = finding.action and mask_secrets(finding.action)
        checked.findings.append(finding)
    flagged = [finding for finding in checked.findings if finding.status == "flagged"]
    if len(flagged) > 1:
        link_symptoms(checked, aggregate(t["steps"].filter(IS_TRAINING), pl.col("step").min()))
    checked.findings.sort(key=lambda f: (STATUSES.index(f.status), *rank_urgency(f, flagged)))
    return checked


def estimate_course_of(t: Tables, check: Check, rows: pl.DataFrame) -> Course | None:
    """Estimate when this evidence began, and its trend. None if the rows have no steps."""
    if check.history and (own := check.history(t, rows)):
        return own
    cases = select_example_columns(rows).select("run_id", "split", "step").drop_nulls("step")
    if cases.is_empty():
        return None
    size = {"rollouts": pl.col("n_rollouts"), "groups": pl.col("n_groups")}.get(check.unit)
    steps = t["steps"].collect()
    for name in ("run_id", "split"):
        if cases[name].count():
            steps = steps.filter(pl.col(name).is_in(cases[name].unique().implode()))
    if size is None or ("rollout_id" not in rows and "group_id" not in rows):
        # The evidence names no rollouts or groups, so count whole steps.
        cases, size = cases.unique(), pl.lit(1)
    # Siblings tend to fail together, so several of them count as one independent case.
    siblings = int(steps["n_rollouts"].sum()) / int(steps["n_groups"].sum() or 1)
    alike = 1 + (siblings - 1) / 4 if check.unit == "rollouts" and "rollout_id" in rows else 1
    return estimate_course(cases.select("step", n=1), steps.select("step", n=size), alike)


def select_example_columns(rows: pl.DataFrame) -> pl.DataFrame:
    """Select the columns of an `Example`. Those that are missing or mistyped become null."""
    columns = []
    for name, dtype in _EXAMPLE.items():
        usable = name in rows and (rows[name].dtype == dtype or rows[name].dtype.is_integer())
        column = rows[name] if usable else pl.repeat(None, len(rows), eager=True)
        columns.append(column.cast(dtype, strict=False).alias(name))
    return pl.DataFrame(columns)


def _restrict_tables(t: Tables, check: Check) -> Needed:
    return Needed(t, check.name, [*check.needs, *_ALWAYS])


def _fill_in(t: Tables, check: Check, found: Evidence, finding: Finding) -> pl.DataFrame:
    """Fill in the finding, and return its evidence."""
    finding.total, finding.message = found.total, found.note
    rows = _NO_EVIDENCE if found.rows is None else found.rows
    rows = rows.collect() if isinstance(rows, pl.LazyFrame) else rows
    if len(rows):
        words = check.words(_restrict_tables(t, check), rows, _get_threshold(check, t.settings))
        rows = _mask_quotes(rows)
        examples = select_example_columns(rows)
        finding.status, finding.message = "flagged", words.message
        if words.severity and check.name not in t.settings.severity:
            finding.severity = words.severity
        finding.count, finding.new = len(rows) if words.count is None else words.count, len(rows)
        finding.first_step = aggregate(examples, pl.col("step").min())
        if history := estimate_course_of(t, check, rows):
            finding.onset_step = history.onset_step
            finding.recent_rate, finding.trend = round(history.recent_rate, 4), history.trend
        if words.onset_step is not None:
            finding.onset_step = words.onset_step
        if finding.onset_step is not None:
            examples = examples.sort(pl.col("step") < finding.onset_step, maintain_order=True)
        finding.action = words.action or check.action
        finding.query = f"from {name_evidence_view(check.name)}"
        finding.examples = [Example(*row) for row in examples.head(3).iter_rows()]
    return rows


def _mask_quotes(rows: pl.DataFrame) -> pl.DataFrame:
    """Mask secrets in the evidence. Ids are kept, so that it still joins the stored tables."""
    texts = [name for name, dtype in rows.schema.items() if dtype == pl.String and name not in _IDS]
    return rows.with_columns(_mask_texts(rows[name]) for name in texts)


def _mask_texts(texts: pl.Series) -> pl.Series:
    """Evidence repeats a few sentences many times, so each is searched once."""
    distinct = texts.drop_nulls().unique()
    masked = pl.select(mask_column(pl.lit(distinct))).to_series()
    return texts if masked.equals(distinct) else texts.replace(distinct, masked)


def _get_threshold(check: Check, settings: Settings) -> float:
    return settings.thresholds.get(check.name, check.threshold[0] if check.threshold else 0)


def _make_recipe(check: Check) -> Recipe:
    query, needs = partial(_query_partition, check.name), (*check.needs, "coverage")
    return Recipe(
        name_evidence_view(check.name),
        query,
        needs,
        check.per_partition,
        check.version,
        cached=check.per_partition,
        uses=("thresholds",),
    )


def _query_partition(name: str, t: Tables) -> Any:
    return CHECKS[name].query(t, _get_threshold(CHECKS[name], t.settings))
