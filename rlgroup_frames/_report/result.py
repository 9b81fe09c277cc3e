"""An audit's result. It is saved as `audit.json`, and all other output is rendered from it."""

from typing import Any

import msgspec
import polars as pl
from msgspec.structs import asdict, replace

from rlgroup_frames._checks.results import Finding
from rlgroup_frames._ingest import Update
from rlgroup_frames._leads.lead import Lead
from rlgroup_frames._leads.verdict import Verdict
from rlgroup_frames._queries import Catalog
from rlgroup_frames._queries.outline import build_outlines
from rlgroup_frames._queries.summary import (
    Lines,
    RunSummary,
    count_lines,
    list_skipped_files,
    summarize_runs,
)
from rlgroup_frames._secrets import mask_nested
from rlgroup_frames._settings import Origin, Settings
from rlgroup_frames._version import __version__
from rlgroup_frames.schema import TABLES


class Result(msgspec.Struct, kw_only=True):
    failed: bool
    leads: list[Lead]
    checks: list[Finding]
    version: str = __version__
    runs: list[RunSummary]
    lines: Lines
    passed_over: dict[str, str]
    update: Update
    settings: Settings
    settings_origin: Origin

    def findings(self) -> pl.DataFrame:
        schema = TABLES["findings"].schema
        rows = [[getattr(check, name) for name in schema] for check in self.checks]
        return pl.DataFrame(rows, schema, orient="row")

    def select_run(self, run: RunSummary) -> "Result":
        """The result as if this run were the only one."""
        leads = [lead for lead in self.leads if lead.run_id == run.run_id]
        return replace(self, runs=[run], leads=leads)


def render_json(result: Result) -> str:
    leads = [asdict(lead) | {"message": lead.message} for lead in result.leads]
    return as_json(asdict(result) | {"leads": leads})


def build_result(
    t: Catalog, update: Update, verdict: Verdict | None = None, origin: Origin | None = None
) -> Result:
    findings = verdict.checked.findings if verdict else []
    runs = list(summarize_runs(t))
    if findings and not t.settings.select:
        outlines = build_outlines(t)
        for run in runs:
            run.outline = outlines[run.run_id]
    return Result(
        failed=any(finding.fails(t.settings) for finding in findings),
        leads=verdict.leads if verdict else [],
        checks=findings,
        runs=runs,
        lines=count_lines(t),
        passed_over=list_skipped_files(t),
        update=update,
        settings=t.settings,
        settings_origin=origin or Origin(),
    )


def as_json(value: Any, *, as_stored: bool = False) -> str:
    """Strict JSON: NaN and infinity become null. Secrets are masked, unless `as_stored`."""
    encoder = msgspec.json.Encoder(enc_hook=str, decimal_format="number")
    if not as_stored:
        value = mask_nested(msgspec.json.decode(encoder.encode(value)))
    return msgspec.json.format(encoder.encode(value), indent=2).decode() + "\n"
