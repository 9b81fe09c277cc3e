"""How each run's reward, right answers and validation moved."""

from collections import defaultdict

import msgspec
import polars as pl

from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._measures.behaviors import EDGE_SHARE
from rlgroup_frames._measures.sums import COMPONENT
from rlgroup_frames._transforms.frames import IS_TRAINING
from rlgroup_frames._transforms.groups import inferred_range

# Right answers are shown beside the reward only if this share of rollouts could be judged.
_LEAST_JUDGED = 0.8
# They are left out if they differ from the reward by less than this, on average over steps.
_SAME = 0.01
_FEWEST_ROLLOUTS_PER_END = 32


class Headline(msgspec.Struct):
    """Each list has the means over the first and the last twelfth of the steps, or just one mean.

    `reward` is that of training, unless the run is only an evaluation.
    """

    # Null for all sources together.
    data_source: str | None
    reward: list[float] | None = None
    right_share: list[float] | None = None
    validation: list[float] | None = None
    # The logged outcome component, if `right_share` is not shown.
    outcome: list[float] | None = None


def find_headlines(t: Tables) -> dict[str, list[Headline]]:
    """For each run: all sources together, then each source if there are several, largest first."""
    found = defaultdict[str, dict[str | None, Headline]](dict)
    for row in _find_ends(t).iter_rows(named=True):
        source = row["data_source"]
        line = found[row["run_id"]].setdefault(source, Headline(source))
        sides = slice(0, 2 if row["n_steps"] > 1 else 1)
        if row["is_held_out"]:
            line.validation = row["reward"][sides]
        else:
            line.reward = row["reward"][sides]
            if min(row["judged"]) >= _LEAST_JUDGED and not row["repeats_reward"]:
                line.right_share = row["right"][sides]
            elif min(row["with_outcome"]) >= _LEAST_JUDGED and not row["outcome_is_reward"]:
                line.outcome = row["outcome"][sides]
    return {
        run: list(lines.values())[: 1 if len(lines) < 3 else None] for run, lines in found.items()
    }


def _find_ends(t: Tables) -> pl.DataFrame:
    key = ["run_id", "split", "data_source", "step"]
    series = t["series"].filter(pl.col("value").is_finite(), pl.col("n") > 0)
    rewards = series.filter(metric="reward").select(*key, "n", reward="value")
    rights = series.filter(metric="right_answers").select(*key, n_judged="n", right="value")
    named = t["runs"].select("run_id", metric=COMPONENT + pl.col("outcome"))
    outcomes = series.join(named, ["run_id", "metric"]).select(*key, n_logged="n", outcome="value")
    low, high = inferred_range()
    ranges = t["group_facts"].group_by("run_id").agg(low=low, high=high)
    # If steps have few rollouts, each end covers more steps, up to a third of the run.
    enough = pl.min_horizontal(
        (_FEWEST_ROLLOUTS_PER_END / pl.col("n").mean()).ceil(), pl.len() // 3
    )
    place, edge = pl.int_range(pl.len()), pl.max_horizontal((pl.len() * EDGE_SHARE).ceil(), enough)
    sides = (place < edge, place >= pl.len() - edge)

    def average_ends(total: pl.Expr, size: str) -> pl.Expr:
        return pl.concat_list(total.filter(s).sum() / pl.col(size).filter(s).sum() for s in sides)

    reward, right, outcome = pl.col("reward"), pl.col("right"), pl.col("outcome")
    scaled = (reward - pl.col("low")) / (pl.col("high") - pl.col("low"))

    def repeats_reward(value: pl.Expr) -> pl.Expr:
        return ((value - reward).abs().mean() < _SAME) | ((value - scaled).abs().mean() < _SAME)

    return (
        rewards.join(rights, key, "left", nulls_equal=True)
        .join(outcomes, key, "left", nulls_equal=True)
        .join(ranges, "run_id")
        .with_columns(is_held_out=~IS_TRAINING & IS_TRAINING.any().over("run_id"))
        .filter(
            pl.col("step").is_not_null()
            | pl.col("step").is_null().all().over("run_id", "is_held_out")
        )
        .sort("step", "split")
        .group_by("run_id", "is_held_out", "data_source")
        .agg(
            reward=average_ends(reward * pl.col("n"), "n"),
            right=average_ends(right * pl.col("n_judged"), "n_judged"),
            judged=average_ends(pl.col("n_judged"), "n"),
            repeats_reward=repeats_reward(right),
            outcome=average_ends(outcome * pl.col("n_logged"), "n_logged"),
            with_outcome=average_ends(pl.col("n_logged"), "n"),
            outcome_is_reward=repeats_reward(outcome),
            n_steps=pl.len(),
            size=pl.col("n").sum(),
        )
        .sort(pl.col("data_source").is_not_null(), "is_held_out", -pl.col("size"), "data_source")
        .collect()
    )
