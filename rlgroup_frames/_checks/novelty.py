"""Finds the evidence that is new since a store's last audit."""

from collections import defaultdict
from collections.abc import Mapping

import polars as pl

from rlgroup_frames._checks.base import CHECKS
from rlgroup_frames._checks.findings import select_example_columns
from rlgroup_frames._checks.queries import ROLLOUT_KEY
from rlgroup_frames._checks.results import Checked
from rlgroup_frames._io.records import TORN
from rlgroup_frames._settings import SEVERITIES, Severity
from rlgroup_frames.schema._made_up_ids import make_prefix

SEEN_SCHEMA = dict.fromkeys(["name", "run_id", "key"], pl.String)
_SEPARATOR = "\x1f"


def mark_new(
    checked: Checked,
    by_run: Mapping[str | None, Checked],
    seen: pl.DataFrame,
    renamed: dict[str, str],
) -> pl.DataFrame:
    """Count the evidence that is not in `seen`, and return `seen` for the next audit.

    `checked` covers all runs, and `by_run` has the severity of each finding in each run. `renamed`
    maps old file names to new ones, because generated ids contain the file name.
    """
    if renamed:
        forms = [_SEPARATOR + make_prefix("{}"), '"source_file":"{}"']
        names = {
            form.format(old): form.format(new) for old, new in renamed.items() for form in forms
        }
        seen = seen.with_columns(pl.col("key").str.replace_many(names))
    kept = [seen.filter(~pl.col("name").is_in([finding.name for finding in checked.findings]))]
    # Runs never leave a store. If one is gone, it was renamed, such as by moving its folder.
    of_former_runs = seen.filter(
        ~pl.col("run_id").is_in([run for run in by_run if run is not None])
    )
    evidence = defaultdict[tuple[str, Severity], list[pl.DataFrame]](list)
    for own in by_run.values():
        for finding in (finding for finding in own.findings if finding.status == "flagged"):
            evidence[finding.name, finding.severity].append(own.evidence[finding.name])
    for finding in (finding for finding in checked.findings if finding.status == "flagged"):
        finding.new = 0
        for severity in SEVERITIES:
            if frames := evidence[finding.name, severity]:
                rows = pl.concat(frames, how="diagonal_relaxed")
                if finding.name == "unreadable-lines":
                    # A line that the trainer is still writing is not a new problem.
                    rows = rows.filter(pl.col("reason") != TORN)
                kept.append(_make_keys(finding.name, severity, rows))
                unseen = kept[-1].join(seen, list(SEEN_SCHEMA), "anti", nulls_equal=True)
                if new := len(unseen.join(of_former_runs, ["name", "key"], "anti")):
                    finding.new += new
                    finding.new_severity = finding.new_severity or severity
    return pl.concat(kept)


def _make_keys(check: str, severity: Severity, rows: pl.DataFrame) -> pl.DataFrame:
    """Identify each row of evidence, without the numbers that change as the run grows."""
    if check in CHECKS and "run_id" in rows.columns:
        names = [*ROLLOUT_KEY[1:], "attempt_id", "seq", "data_source", "name"]
        parts = [pl.col(name).cast(pl.String) for name in names if name in rows.columns]
    else:
        # Which columns identify a row of a user's query is unknown, so all of them do.
        if rows.schema.get("source_file") == pl.String:
            rows = rows.with_columns(pl.col("source_file").str.replace(".*/", ""))
        parts = [pl.struct(pl.lit(0).alias("_row"), pl.exclude("run_id")).struct.json_encode()]
    # A finding whose severity has changed is new.
    key = pl.concat_str(pl.lit(severity), *(p.fill_null("") for p in parts), separator=_SEPARATOR)
    keys = rows.with_columns(key.alias(_SEPARATOR))[_SEPARATOR]
    runs = select_example_columns(rows)["run_id"]
    return pl.DataFrame({"name": [check] * len(keys), "run_id": runs, "key": keys}, SEEN_SCHEMA)
