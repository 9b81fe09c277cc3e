"""Find data sources whose training reward rises while their validation reward does not."""

import math

import polars as pl

from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._measures.onset import find_onset
from rlgroup_frames._measures.time.series import add_up, with_means
from rlgroup_frames._transforms.frames import IS_TRAINING

# The rise in training reward that counts, as a share of its range.
LEAST_RISE = 0.1
GAP_FIGURES = ["train_before", "train_after", "validation_before", "validation_after"]


def find_validation_gaps(t: Tables, threshold: float) -> tuple[pl.DataFrame, int]:
    """The sources with a gap, and how many were compared. It needs `sums` and `steps`."""
    rewards = _load_rewards(t)
    training, held_out = rewards.filter(IS_TRAINING), rewards.filter(~IS_TRAINING)
    ranges = t["steps"].group_by("run_id").agg(pl.min("reward_min"), pl.max("reward_max")).collect()
    rows, total = [], 0
    for (run, source), own in held_out.group_by("run_id", "data_source", maintain_order=True):
        theirs = training.filter(pl.col("data_source").eq_missing(source), run_id=run)
        gains = _measure_gains(theirs, own) if len(own) > 1 and len(theirs) > 1 else None
        if gains is None:
            continue
        (before, after, error), (was, now, validation_error), total = *gains, total + 1
        _, low, high = ranges.filter(run_id=run).row(0)
        rise, lag = after - before, (after - before) - (now - was)
        has_room = high - was > rise
        is_clear = rise > max(threshold * (high - low), 3 * error)
        is_clear &= lag > 3 * math.hypot(error, validation_error)
        if is_clear and has_room and now - was < 0.25 * rise:
            rows.append(
                (run, "validation", _date_gap(theirs, own), source, before, after, was, now)
            )
    schema = {"run_id": pl.String, "split": pl.String, "step": pl.Int64, "data_source": pl.String}
    found = pl.DataFrame(rows, schema | dict.fromkeys(GAP_FIGURES, pl.Float64), orient="row")
    # Drop the row for the whole run if a single source has a gap.
    source = pl.col("data_source")
    return found.filter(source.is_not_null() | (source.count().over("run_id") == 0)), total


def _load_rewards(t: Tables) -> pl.DataFrame:
    """The mean reward by step, for each run and for every one of its data sources."""
    sums = t["sums"].filter(metric="reward").drop_nulls("step")
    by_source = add_up(sums.drop_nulls("data_source"), "data_source")
    rows = with_means(pl.concat([add_up(sums), by_source], how="diagonal"))
    return rows.sort("run_id", "split", "data_source", "step").collect()


def _measure_gains(
    training: pl.DataFrame, held_out: pl.DataFrame
) -> list[tuple[float, float, float]] | None:
    """For training and validation: the early mean, the late one, and the difference's error."""
    step, value, groups = pl.col("step"), pl.col("value"), pl.col("n_groups")
    steps, third = held_out["step"], max(1, len(held_out) // 3)
    margin = max(1, (steps[-1] - steps[0]) // (2 * len(steps)))
    windows = [(steps[0], steps[third - 1]), (steps[-third], steps[-1])]
    error = ((groups * pl.col("std").fill_null(0) ** 2).sum()).sqrt() / groups.sum()
    gains = []
    for rows, more in ((training, margin), (held_out, 0)):
        sides = [rows.filter(step.is_between(low - more, high + more)) for low, high in windows]
        if any(side["n_groups"].sum() < 8 for side in sides):
            return None
        early, late = (side.select(value.mean(), error).row(0) for side in sides)
        gains.append((early[0], late[0], math.hypot(early[1], late[1])))
    return gains


def _date_gap(training: pl.DataFrame, held_out: pl.DataFrame) -> int:
    """The first validation since the training reward began to rise."""
    figures = training.select("step", "n", total=pl.col("n") * pl.col("value"))
    onset = find_onset(*(column.to_list() for column in figures), is_share=False, direction=1)
    later = held_out["step"][1:]
    return int(next((step for step in later if step >= (onset or 0)), later[-1]))
