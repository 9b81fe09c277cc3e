"""Find the smallest redacted log that triggers a check again.

Candidate logs grow from the smallest flagged group to its whole run. Each is written and audited,
until one triggers the check.
"""

import json
import shlex
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import polars as pl
from msgspec.structs import replace

from rlgroup_frames._api.opening import Source, open_source
from rlgroup_frames._checks.base import Check
from rlgroup_frames._checks.results import Finding
from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._io.outputs import refuse_foreign, replacing
from rlgroup_frames._leads.verdict import judge
from rlgroup_frames._queries.redacted import redact_calls, redact_rollouts, redact_summary
from rlgroup_frames._settings import SEVERITIES, Settings
from rlgroup_frames._transforms.frames import GROUP_KEY, STEP_KEY
from rlgroup_frames._words import pluralize
from rlgroup_frames._workers import Workers
from rlgroup_frames.schema import TEXT_COLUMNS

_MOST_ROLLOUTS = 100_000
Files = dict[str, str]


@dataclass
class Repro:
    files: Files
    # Whether it needs the run's own thresholds, metric or reward range.
    needs_settings: bool


def write_repro(data: Catalog, check: Check, out: Path | None) -> str:
    """Write the log, and return a message that describes it."""
    result = _find_smallest(data, check)
    several = len(result.files) > 1
    out = out or Path(f"repro-{check.name}" + ("" if several else ".jsonl"))
    targets = {out / name if several else out: text for name, text in result.files.items()}
    for path, text in targets.items():
        if not path.is_file() or path.read_bytes() != text.encode():
            refuse_foreign(path)
    for path, text in targets.items():
        with replacing(path) as scratch:
            scratch.write_bytes(text.encode())
    lines = pluralize(len(next(iter(result.files.values())).splitlines()), "line")
    settings = " under this run's settings" if result.needs_settings else ""
    return (
        f"Wrote {out}: {lines}, with no text or ids from the log.\n"
        f"This triggers {check.name}{settings}: rlgroup audit {shlex.quote(str(out))}"
    )


def _find_smallest(data: Catalog, check: Check) -> Repro:
    finding, found = _run_check(data, check)
    if finding.status != "flagged":
        raise RlgroupError(
            f"{check.name} found nothing here ({finding.status}), so there is nothing to reproduce."
        )
    if check.is_general:
        raise RlgroupError(
            f"{check.name} needs the fields and text of the whole run, which a redacted log "
            f"lacks. Attach its evidence instead: {finding.query}"
        )
    own = replace(data.settings, format=None, columns={}, group_by="auto", reward_weights={})
    milder = None
    needs = check.needs
    reads_text = "answers" in needs or needs.get("tool_calls") or "push" in needs.get("sums", ())
    for files in () if reads_text else _make_candidates(data, finding, found):
        for settings in [Settings()] if own == Settings() else [Settings(), own]:
            again, evidence = _audit_files(files, check, settings)
            if again and again.status == "flagged":
                result = Repro(files, settings != Settings())
                as_severe = SEVERITIES.index(again.severity) <= SEVERITIES.index(finding.severity)
                if as_severe and _list_causes(evidence) <= _list_causes(found):
                    return result
                milder = milder or result
    if milder is None:
        raise RlgroupError(
            f"{check.name} cannot be reproduced from redacted rollouts. Attach its evidence "
            f"instead: {finding.query}"
        )
    return milder


def _run_check(data: Catalog, check: Check) -> tuple[Finding, pl.DataFrame]:
    checked = judge(data, [check]).checked
    return checked.findings[0], checked.evidence.get(check.name, pl.DataFrame())


def _list_causes(evidence: pl.DataFrame) -> set[str | None]:
    return set(evidence.get_column("cause", default=pl.Series([])))


def _audit_files(
    files: Files, check: Check, settings: Settings
) -> tuple[Finding | None, pl.DataFrame]:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        try:
            return _run_check(open_source(Source.of(folder), settings, Workers(1)).catalog, check)
        except RlgroupError:
            return None, pl.DataFrame()


def _make_candidates(data: Catalog, finding: Finding, found: pl.DataFrame) -> Iterator[Files]:
    if finding.name == "unreadable-lines":
        first = _load_rows(data, data.frame("group_facts").head(1)).head(1)
        ending = "" if finding.severity == "warning" else "\n"
        yield {"log.jsonl": _format_lines(redact_rollouts(first)) + '{"redacted": ' + ending}
    elif finding.name == "summary-mismatch":
        figure = found.row(0, named=True)
        groups = data.frame("group_facts").filter(pl.col("run_id") == figure["run_id"])
        groups = (
            groups if figure["step"] is None else groups.filter(pl.col("step") == figure["step"])
        )
        rows, summary = redact_summary(_load_rows(data, groups), figure)
        yield {"results.jsonl": _format_lines(rows), "metadata.json": json.dumps(summary)}
    elif "rollout_id" in found.columns and "group_id" not in found.columns:
        who = ["run_id", "rollout_id"]
        calls = data.frame("calls").join(found, who, "semi", maintain_order="left")
        if len(calls):
            sizes = found.join(calls.group_by(who).len(), who, "left", maintain_order="left")
            smallest = sizes.sort("len", maintain_order=True).head(1)
            yield {
                "log.jsonl": _format_lines(
                    redact_calls(calls.join(smallest, who, "semi", maintain_order="left"))
                )
            }
    else:
        tried = 0
        for groups in _grow_groups(data, found):
            size = int(groups["n_rollouts"].sum())
            if size != tried and size <= _MOST_ROLLOUTS:
                tried = size
                yield {"log.jsonl": _format_lines(redact_rollouts(_load_rows(data, groups)))}


def _grow_groups(data: Catalog, found: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Yield ever larger sets of groups around the smallest flagged one."""

    def within(groups: pl.DataFrame, others: pl.DataFrame, key: list[str]) -> pl.DataFrame:
        shared = [name for name in key if name in others.columns]
        return (
            groups.join(others, shared, "semi", nulls_equal=True, maintain_order="left")
            if shared
            else groups
        )

    groups = data.frame("group_facts").with_row_index("_n")
    ranked = within(groups, found, GROUP_KEY).sort(pl.col("cause").is_null(), "n_rollouts", "_n")
    seed = ranked.head(1) if len(ranked) else within(groups, found, ["run_id"]).head(1)
    run, step = within(groups, seed, ["run_id"]), within(groups, seed, STEP_KEY)
    partners = step.filter(pl.col("group_id").is_in(seed["shared_with"].fill_null([]).head(1)))
    healthy = step.filter(~pl.col("_n").is_in(ranked["_n"].implode()))
    healthy = healthy.sort(pl.col("signal") != "mixed", maintain_order=True)
    same_prompt = within(run, seed, ["prompt_key"]).unique("split", keep="first")
    near = run.sort((pl.col("step") - pl.lit(seed["step"][0], pl.Int64)).abs(), maintain_order=True)
    one_per_step = near.unique(STEP_KEY, keep="first", maintain_order=True).head(8)
    extras = [seed, partners, same_prompt, healthy.head(2), healthy.head(8), one_per_step, step]
    extras += [near.head(n) for n in (32, 128, 1024, len(run))]
    for extra in extras:
        yield pl.concat([seed, partners, extra]).unique("_n").sort("_n")


def _load_rows(data: Catalog, groups: pl.DataFrame) -> pl.DataFrame:
    rows = data.scan("rollouts", groups["step"]).drop(TEXT_COLUMNS)
    wanted = groups.lazy().select(*GROUP_KEY, "grouped_by").unique(GROUP_KEY)
    return rows.join(wanted, GROUP_KEY, nulls_equal=True, maintain_order="left").collect()


def _format_lines(records: list[dict[str, object]]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)
