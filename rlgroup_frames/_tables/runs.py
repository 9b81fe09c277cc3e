"""Tables from the store's manifest: runs, files, rejects and the trainers' summaries."""

from collections import Counter
from typing import Any

import msgspec
import polars as pl

from rlgroup_frames._engine.registry import StoreTables, Tables, run_table
from rlgroup_frames._formats import FORMATS
from rlgroup_frames._ingest.frames import FRAME
from rlgroup_frames.schema import DECLARED
from rlgroup_frames.schema._quirks import Quirk


@run_table()
def runs(t: StoreTables) -> pl.DataFrame:
    rows = [
        {
            "run_id": run.name,
            "format": run.format,
            "quirks": [str(quirk) for quirk in run.quirks if quirk != Quirk.SAMPLED]
            + ([str(Quirk.SAMPLED)] if decisions.sampled else []),
            "files": len({log.path for log in run.logs}),
            "fields": _encode_json(
                {c: f for log in run.logs for c, f in log.layout.guessed.items()}
            ),
            "from_path": sorted({column for log in run.logs for column in log.layout.from_path}),
            "has_examples": any(log.layout.examples for log in run.logs),
            "suggested": _encode_json(decisions.suggested),
            "components": sorted(run.components),
            "weights": _encode_json(decisions.plan.weights),
            "weights_are": decisions.weights_are if decisions.plan.weights else None,
            "outcome": decisions.plan.outcome,
            "estimator": decisions.plan.estimator,
            "estimator_is_known": bool(t.settings.estimator or run.estimator),
            "fitted": decisions.found.fit.estimator if decisions.found else None,
            "ties": decisions.found.ties if decisions.found else [],
            "length_cap": (cap := decisions.plan.length_cap) and cap.in_words(),
            "sample_rate": decisions.plan.sample_rate,
            "caveats": _encode_json(FORMATS[run.format].caveats),
        }
        for run, decisions in t.stored_runs
    ]
    return pl.DataFrame(rows, DECLARED["runs"].schema)


@run_table()
def log_files(t: StoreTables) -> pl.DataFrame:
    rows: list[tuple[Any, ...]] = []
    for log in t.manifest.logs:
        skipped = Counter[str]()
        for chunk in log.chunks:
            skipped.update(chunk.skipped)
        records = sum(chunk.records for chunk in log.chunks)
        if log.copy_of:
            lines = _encode_json({"line of a copy": records + sum(skipped.values())})
            rows.append((log.path, 0, lines, f"a copy of another log's rows: {log.copy_of}", False))
        else:
            if copied := sum(count.rows for count in log.step_counts() if count.copied):
                # A record may hold several rows.
                share = records * copied // sum(count.rows for count in log.step_counts())
                records, skipped["line of a copy"] = records - share, share
            rows.append((log.path, records, _encode_json(skipped), None, log.path == FRAME))
    rows += [(path, 0, "{}", why.reason, False) for path, why in t.manifest.passed_over.items()]
    return _build_table("log_files", rows)


@run_table()
def rejects(t: StoreTables) -> pl.DataFrame:
    return t.stored_rejects()


@run_table()
def repeated_steps(t: StoreTables) -> pl.DataFrame:
    rows = [(run.name, *step, n) for run, _ in t.stored_runs for step, n in run.repeated.items()]
    return _build_table("repeated_steps", rows)


@run_table()
def reported(t: StoreTables) -> pl.DataFrame:
    rows = [
        (run.name, figure.step, figure.name, figure.value, summary.per_step, summary.path)
        for run, _ in t.stored_runs
        if (summary := run.summary)
        for figure in summary.figures
    ]
    return _build_table("reported", rows)


def has_quirk(t: Tables, quirk: Quirk) -> pl.Expr:
    """Whether the format of a row's run has this property. The caller must declare `runs`."""
    return is_in_runs(t, pl.col("quirks").list.contains(str(quirk)))


def is_in_runs(t: Tables, condition: pl.Expr) -> pl.Expr:
    """Whether a row's run meets a condition on the `runs` table."""
    return pl.col("run_id").is_in(t["runs"].filter(condition).collect()["run_id"].implode())


def count_with_value(t: Tables, column: str, where: pl.Expr | bool = True) -> int:
    """How many rollouts have a value in a column. The caller must declare `coverage`."""
    counts = t["coverage"].filter(pl.col("name") == column, where)
    return int(counts.select(pl.col("n").sum()).collect().item())


def choose_length_column(t: Tables, where: pl.Expr | bool = True) -> str:
    """The column to measure length by: tokens, unless more rollouts have text than have counts."""
    in_tokens = count_with_value(t, "response_tokens", where) >= max(
        1, count_with_value(t, "response_chars", where)
    )
    return "response_tokens" if in_tokens else "response_chars"


def describe_success(t: Tables) -> str:
    metrics = t["runs"].collect()["outcome"].fill_null("reward").unique()
    metric = metrics[0] if len(metrics) == 1 else "each run's outcome"
    return f"Success means {metric} ≥ {t.settings.success_threshold:g}"


def _build_table(name: str, rows: list[Any]) -> pl.DataFrame:
    return pl.DataFrame(rows, DECLARED[name].schema, orient="row")


def _encode_json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
