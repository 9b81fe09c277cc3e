"""Checks on how a run changes over the steps: sudden changes, and validation that lags behind."""

import re

import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped, Wording, check
from rlgroup_frames._checks.course import Course, name_trend
from rlgroup_frames._checks.queries import (
    aggregate,
    count_rows,
    describe,
    list_evidence,
    name_source,
    short,
    skip_if_empty,
)
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._measures.time.changes import map_harm
from rlgroup_frames._measures.time.series import MOST_SOURCES, SERIES
from rlgroup_frames._measures.time.shifts import FEWEST_STEPS
from rlgroup_frames._measures.time.validation import GAP_FIGURES, LEAST_RISE, find_validation_gaps
from rlgroup_frames._measures.time.wording import describe_move
from rlgroup_frames._transforms.frames import STEP_KEY

_ACTIONS = {
    "policy": "Go back to a checkpoint before step {step}. Check the learning rate, the gradient "
    "norm and the weight sync at that step.",
    "grader": "Find what changed in the grader at step {step}. Test a fix with `rlgroup rescore`.",
    "environment": "Fix the environment, and leave the rollouts in which it failed out of the "
    "loss.",
    "unknown": "Compare the steps before and after with `rlgroup changes DIR --around {step}`.",
}
# The advice for changes that are reported even if they do no harm.
_DELIBERATE = {
    "mix": "If the data was meant to change, judge progress within each data source.",
    "grader": "If the reward was meant to change, do not compare it across step {step}.",
}


@check("warning", "steps", needs={"changes": [], "steps": [], "series": [], "sums": []})
def sudden_change(t: Tables, _: float) -> Evidence:
    """Something got abruptly worse: the reward, the share of right answers, the grading, or the
    share of responses that are cut off, loop or fail. The jump must be larger than the run's trend
    and noise can explain.

    Learning is gradual. A jump means that something broke, and every later step was trained in that
    state.

    This is expected if you changed the reward, the length limit or the data at that step. A change
    in the mix of prompts is only info, and so is a harmless change in the grader.

    Run `rlgroup changes` to see what changed at that step.
    """
    lengths = t["steps"].group_by("run_id", "split").agg(pl.col("step").count())
    if (aggregate(lengths, pl.col("step").max()) or 0) < 2 * FEWEST_STEPS:
        raise Skipped("too few steps to find a jump", f"The check needs {2 * FEWEST_STEPS}.")
    rows = (
        t["changes"]
        .filter(pl.col("is_harmful") | pl.col("cause").is_in(list(_DELIBERATE)))
        .collect()
    )
    # Keep one row per step: the reward's if it changed, or else that of the clearest metric.
    events = rows.sort(~pl.col("is_harmful"), maintain_order=True).unique(STEP_KEY, keep="first")
    events = events.sort(~pl.col("is_harmful"), *STEP_KEY)
    moves = events.select("metric", "data_source", "before", "after").iter_rows()
    detail = pl.lit(pl.Series([describe_move(*move) for move in moves], dtype=pl.String))
    columns = ["data_source", "metric", "before", "after", "cause", "evidence", "is_harmful"]
    found = Evidence(
        count_rows(t["steps"].drop_nulls("step")), list_evidence(events, detail, *columns)
    )
    sources = pl.col("data_source").drop_nulls().n_unique().over("run_id", "split")
    if aggregate(t["sums"], sources.max()) > MOST_SOURCES:
        seen = f"the whole run or in its {MOST_SOURCES} largest sources"
        return skip_if_empty(found, f"more than {MOST_SOURCES} data sources", seen)
    return found


@sudden_change.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    first = found.row(0, named=True)
    step, cause = first["step"], first["cause"]
    said = f"{first['detail'][:1].upper()}{first['detail'][1:]}"
    evidence = re.sub(f"^{re.escape(said)}[.;] ?", "", first["evidence"])
    evidence = evidence[:1].upper() + evidence[1:]
    blame = "The cause is unknown." if cause == "unknown" else f"The cause is the {cause}."
    return Wording(
        f"At step {step}, {first['detail']}. {blame} {evidence}".strip(),
        None if first["is_harmful"] else "info",
        (_ACTIONS if first["is_harmful"] else _DELIBERATE)[cause].format(step=step),
        onset_step=step,
    )


@sudden_change.course
def _(t: Tables, found: pl.DataFrame) -> Course:
    """The rate is the harm that remains, as a share of the reward's range or of the rollouts."""
    value, reward = pl.col("value"), pl.col("reward_max").max() - pl.col("reward_min").min()
    harmed = (
        t["changes"].filter("is_harmful").join(found.lazy(), STEP_KEY, "semi", nulls_equal=True)
    )
    latest = t["series"].group_by(SERIES).agg(now=value.sort_by("step").tail(FEWEST_STEPS).mean())
    sign = pl.col("metric").replace_strict(map_harm(), default=0)
    scale = pl.when(pl.col("metric").str.contains("^reward$|^paid")).then("span").otherwise(1.0)
    remains, was = (sign * (pl.col(name) - pl.col("before")) / scale for name in ("now", "after"))
    rate, is_over, is_rising = (
        harmed.sort("step")
        .unique(SERIES, keep="first")
        .join(latest, SERIES, nulls_equal=True)
        .join(t["steps"].group_by("run_id").agg(span=reward), "run_id")
        .select(
            rate=remains.max().clip(0, 1),
            over=(remains < 0.25 * was).all(),
            rising=remains.max() > 1.5 * was.max(),
        )
        .collect()
        .row(0)
    )
    trend = name_trend(is_over=is_over and rate is not None, is_rising=is_rising)
    return Course(found["step"][0], rate or 0.0, rate or 0.0, trend)


@check(
    "warning",
    "sources",
    needs={"sums": [], "steps": []},
    threshold=(LEAST_RISE, "how far the training reward must rise, as a share of its range"),
)
def validation_gap(t: Tables, threshold: float) -> Evidence:
    """A data source's training reward rises, but its validation reward does not. The check compares
    the first third of the validations with the last third, and likewise the training steps around
    them.

    The policy is memorizing the training prompts or exploiting the grader, instead of learning the
    task.

    This is expected if the validation set is far harder or easier than the training data, or is
    graded differently.

    Look for a hack with `rlgroup behaviors`, and check how often each prompt is repeated.
    """
    found, total = find_validation_gaps(t, threshold)
    if not total:
        raise Skipped("no training and validation over several steps", "Log both, with `step`.")
    source, figures = pl.col("data_source"), GAP_FIGURES
    text = "{}training {} to {}, validation {} to {}"
    detail = describe(
        text, (source + ": ").fill_null(""), *(short(pl.col(n).round(2)) for n in figures)
    )
    return Evidence(total, list_evidence(found, detail, "data_source", *figures))


@validation_gap.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    row = found.row(0, named=True)
    where = name_source(row["data_source"])
    return Wording(
        f"Training reward{where} rose from {row['train_before']:.2f} to {row['train_after']:.2f}. "
        f"Validation went from {row['validation_before']:.2f} to {row['validation_after']:.2f}."
    )


@validation_gap.course
def _(t: Tables, found: pl.DataFrame) -> Course:
    return Course(aggregate(found, pl.col("step").min()), 1.0, 1.0, "steady")
