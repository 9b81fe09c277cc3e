"""Checks on how a run goes over the steps: abrupt shifts, and validation that stays behind."""

import re

import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped, Wording, check
from rlgroup_frames._checks.course import Course, trend_of
from rlgroup_frames._checks.queries import height, in_part, listing, one, short, worded
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._measures.time.changes import map_harm
from rlgroup_frames._measures.time.series import MOST_SOURCES, SERIES
from rlgroup_frames._measures.time.shifts import FEWEST_STEPS
from rlgroup_frames._measures.time.validation import GAP_FIGURES, LEAST_RISE, validation_gaps
from rlgroup_frames._measures.time.wording import movement
from rlgroup_frames._transforms.frames import STEP_KEY

_ACTIONS = {
    "policy": "Go back to a checkpoint before step {step}. Look at the learning rate, the gradient "
    "norm and the weight sync there.",
    "grader": "Find what changed in the grader at step {step}. `rlgroup rescore` shows the cost.",
    "environment": "Mend the environment, and leave rollouts that it failed out of the loss.",
    "unknown": "Compare both sides with `rlgroup changes DIR --around {step}`.",
}
# Changes that are worth a word even if they do no harm.
_DELIBERATE = {
    "mix": "If the data was meant to change, judge progress within each source.",
    "grader": "If the reward was meant to change, do not compare it across step {step}.",
}


@check("warning", "steps", needs={"changes": [], "steps": [], "series": [], "sums": []})
def sudden_change(t: Tables, _: float) -> Evidence:
    """An abrupt shift for the worse: in reward, right answers, cut-off, loops, failures or the
    grading. It must beat the run's own trend and noise. A change in the mix of prompts, or a
    harmless one in the grader, is info.

    Learning is gradual. A jump means that something broke, and all steps since were trained on it.

    When you changed the reward, the length limit or the data at that step.

    Read the story with `rlgroup changes`.
    """
    lengths = t["steps"].group_by("run_id", "split").agg(pl.col("step").count())
    if (one(lengths, pl.col("step").max()) or 0) < 2 * FEWEST_STEPS:
        raise Skipped("too few steps", f"It takes {2 * FEWEST_STEPS}.")
    rows = (
        t["changes"]
        .filter(pl.col("is_harmful") | pl.col("cause").is_in(list(_DELIBERATE)))
        .collect()
    )
    # Each event is told by its reward, or else by its clearest figure.
    events = rows.sort(~pl.col("is_harmful"), maintain_order=True).unique(STEP_KEY, keep="first")
    events = events.sort(~pl.col("is_harmful"), *STEP_KEY)
    moves = events.select("metric", "data_source", "before", "after").iter_rows()
    detail = pl.lit(pl.Series([movement(*move) for move in moves], dtype=pl.String))
    columns = ["data_source", "metric", "before", "after", "cause", "evidence", "is_harmful"]
    found = Evidence(height(t["steps"].drop_nulls("step")), listing(events, detail, *columns))
    sources = pl.col("data_source").drop_nulls().n_unique().over("run_id", "split")
    if one(t["sums"], sources.max()) > MOST_SOURCES:
        seen = f"the whole run or in its {MOST_SOURCES} largest sources"
        return in_part(found, f"more than {MOST_SOURCES} data sources", seen)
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
    """Its rate is how much of the harm remains, as a share of the reward's range or of rollouts."""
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
    trend = trend_of(is_over=is_over and rate is not None, is_rising=is_rising)
    return Course(found["step"][0], rate or 0.0, rate or 0.0, trend)


@check(
    "warning",
    "sources",
    needs={"sums": [], "steps": []},
    threshold=(LEAST_RISE, "the rise in training reward, as a share of its range"),
)
def validation_gap(t: Tables, threshold: float) -> Evidence:
    """A data source whose training reward rises while its validation reward does not. The first
    and the last third of the validations are compared with the training steps around them.

    The policy is learning the training prompts, or the grader, and not the task.

    When the validation set is far harder or easier than the training data, or is graded otherwise.

    Look for a hack with `rlgroup behaviors`, and check how often each prompt is drawn.
    """
    found, total = validation_gaps(t, threshold)
    if not total:
        raise Skipped("no training and validation over several steps", "Log both, with their step.")
    source, figures = pl.col("data_source"), GAP_FIGURES
    text = "{}training {} to {}, validation {} to {}"
    detail = worded(
        text, (source + ": ").fill_null(""), *(short(pl.col(n).round(2)) for n in figures)
    )
    return Evidence(total, listing(found, detail, "data_source", *figures))


@validation_gap.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    row = found.row(0, named=True)
    where = f" in {row['data_source']}" if row["data_source"] else ""
    return Wording(
        f"Training reward{where} rose from {row['train_before']:.2f} to {row['train_after']:.2f}. "
        f"Validation went from {row['validation_before']:.2f} to {row['validation_after']:.2f}."
    )


@validation_gap.course
def _(t: Tables, found: pl.DataFrame) -> Course:
    return Course(one(found, pl.col("step").min()), 1.0, 1.0, "steady")
