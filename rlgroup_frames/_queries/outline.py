"""A run's outline: how its reward moved, what the policy learned, and what changed."""

from collections.abc import Sequence
from itertools import pairwise

import msgspec
import polars as pl

from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._measures.behaviors import (
    IS_MEAN,
    with_shares,
)
from rlgroup_frames._measures.text.grams import LEAST_Z
from rlgroup_frames._measures.time.wording import describe_move
from rlgroup_frames._queries.headline import Headline, find_headlines
from rlgroup_frames._transforms.frames import STEP_KEY

_MOST_LESSONS, _MOST_CHANGES, _TREND_POINTS = 4, 3, 8
# A behavior is listed if its share moved by this much, or its mean by this factor.
_LEAST_SHIFT, _LEAST_FACTOR = 0.1, 1.5
# A phrase counts as absent below this share.
_GONE = 0.01


class Lesson(msgspec.Struct):
    """A behavior that spread or died out in training."""

    name: str
    kind: str
    # Null for the whole run.
    data_source: str | None
    start: float
    end: float
    is_mean: bool
    trend: list[float]


class Change(msgspec.Struct):
    step: int
    cause: str
    what: str
    split: str | None


class Outline(msgspec.Struct):
    """The first four fields are those of the `Headline` for all data sources together."""

    reward: list[float] | None = None
    right_share: list[float] | None = None
    outcome: list[float] | None = None
    validation: list[float] | None = None
    # The same for each data source, where there are several.
    sources: list[Headline] = []
    taught: list[Lesson] = []
    changes: list[Change] = []
    # The number of changes beyond those listed.
    more_changes: int = 0


def build_outlines(t: Tables) -> dict[str, Outline]:
    """The outline of each run, by its id."""
    found = {run: Outline() for run in t["runs"].collect()["run_id"]}
    for run, (whole, *sources) in find_headlines(t).items():
        found[run].reward, found[run].right_share = whole.reward, whole.right_share
        found[run].outcome = whole.outcome
        found[run].validation, found[run].sources = whole.validation, sources
    for run, *lesson, shares in _choose_lessons(t).iter_rows():
        found[run].taught.append(Lesson(*lesson, trend=downsample(shares, _TREND_POINTS)))  # type: ignore[misc]
    for row in _choose_events(t).iter_rows(named=True):
        what = describe_move(row["metric"], row["data_source"], row["before"], row["after"])
        if row["cause"] == "policy" and row["metric"].startswith("paid_if"):
            what += " as the responses changed"
        what += " in validation" if row["split"] == "validation" else ""
        what += f"; validation follows at step {row['echo']}" if row["echo"] is not None else ""
        found[row["run_id"]].changes.append(Change(row["step"], row["cause"], what, row["split"]))
        found[row["run_id"]].more_changes = max(0, row["n_events"] - _MOST_CHANGES)
    return found


def downsample(values: Sequence[float], points: int) -> list[float]:
    """Reduce values to at most `points`, by averaging neighbors."""
    points = min(points, len(values))
    edges = [n * len(values) // points for n in range(points + 1)] if points else []
    return [sum(values[a:b]) / (b - a) for a, b in pairwise(edges)]


def _choose_lessons(t: Tables) -> pl.DataFrame:
    start, end, suspect = pl.col("share_start"), pl.col("share_end"), pl.col("is_suspect")
    factor = pl.max_horizontal(start, end) / pl.min_horizontal(start, end)
    shifted = (end - start).abs() >= _LEAST_SHIFT
    moved = pl.when(IS_MEAN).then(factor >= _LEAST_FACTOR).otherwise(shifted)
    # Wording also drifts by chance, so the advantages must favor the direction of the move.
    is_favored = pl.col("z") * (end - start).sign() >= LEAST_Z
    # Without siblings there are no advantages, but a phrase that takes over is still listed.
    is_alone = pl.col("z").is_null().all().over("run_id")
    is_favored |= is_alone & (pl.col("kind") == "phrase") & (start < _GONE) & (end > 0.5)
    is_overall = pl.col("data_source").is_null()
    is_learned = suspect | (is_overall & moved & is_favored & pl.col("onset_step").is_not_null())
    # When responses shrink, a phrase can vanish too quickly for its advantage to be measured.
    is_size = IS_MEAN & (pl.col("kind") == "trait")
    shrank = (is_overall & is_size & is_learned & (end < start)).any().over("run_id")
    is_lost = shrank & is_overall & (pl.col("kind") == "phrase") & moved & (end < _GONE)
    chosen = (
        t["behaviors"]
        .filter(is_learned | is_lost)
        .sort(~suspect, ~is_overall, "rank", "data_source")
        .unique(["run_id", "name"], keep="first", maintain_order=True)
        .filter(pl.int_range(pl.len()).over("run_id") < _MOST_LESSONS)
    )
    return (
        with_shares(chosen, t["behavior_steps"])
        .select("run_id", "name", "kind", "data_source", start, end, IS_MEAN, "shares")
        .collect()
    )


def _choose_events(t: Tables) -> pl.DataFrame:
    """Each run's first few changes, harmful ones first. Each has the metric that shows it best."""
    harmless = ~pl.col("is_harmful")
    events = t["changes"].sort(harmless, maintain_order=True).unique(STEP_KEY, keep="first")
    events = _merge_echoes(events, t["steps"])
    first = events.sort(harmless, "step", "split").with_columns(n_events=pl.len().over("run_id"))
    kept = first.filter(pl.int_range(pl.len()).over("run_id") < _MOST_CHANGES)
    return kept.sort("step", "split").collect()


def _merge_echoes(events: pl.LazyFrame, steps: pl.LazyFrame) -> pl.LazyFrame:
    """Merge a change with its repeat in the next validation, whose step becomes `echo`."""
    held_out, step, echo = pl.col("split").eq_missing("validation"), pl.col("step"), pl.col("echo")
    validations = steps.filter(held_out).select(
        "run_id", echo=step, previous=step.shift().over("run_id", order_by=step)
    )
    key = ["run_id", "cause"]
    echoes = (
        events.filter(held_out)
        .select(*key, echo=step)
        .join(validations, ["run_id", "echo"])
        .join(events.filter(~held_out).select(*key, "step", "split"), key)
        .filter(step.is_between("previous", echo, "right"))
        .select(*STEP_KEY, echo)
    )
    repeats = echoes.select("run_id", split=pl.lit("validation"), step=echo)
    apart = events.join(repeats, STEP_KEY, "anti", nulls_equal=True)
    return apart.join(echoes, STEP_KEY, "left", nulls_equal=True)
