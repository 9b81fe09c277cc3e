"""Correct stored rows with what the run's other files say about them.

An *update* is a later record that sets a rollout's step, advantage or mask.
"""

import polars as pl

from rlgroup_frames._transforms.frames import IS_TRAINING, STEP_KEY

_UPDATED = ["step", "logged_advantage", "masked"]


def update_by_id(rows: pl.DataFrame, updates: pl.DataFrame) -> pl.DataFrame:
    """Apply updates that name a rollout. A training rollout stays masked until one unmasks it."""
    rows = rows.with_columns(masked=pl.col("masked") | IS_TRAINING)
    return _apply_updates(rows, updates, ["rollout_id"])


def update_by_line(rows: pl.DataFrame, updates: pl.DataFrame) -> pl.DataFrame:
    """Apply updates whose `rollout_id` is the line of a rollout in its step's file."""
    updates = updates.with_columns(source_line=pl.col("rollout_id").cast(pl.Int64))
    return _apply_updates(rows, updates, ["split", "step", "source_line"])


def _apply_updates(rows: pl.DataFrame, updates: pl.DataFrame, key: list[str]) -> pl.DataFrame:
    """In each column, the last update that has a value wins."""
    names = [name for name in _UPDATED if name not in key]
    newest = updates.group_by(key).agg(pl.col(names).drop_nulls().last())
    rows = rows.join(newest, key, "left", suffix="_new", maintain_order="left")
    return rows.with_columns(
        *(pl.coalesce(f"{name}_new", name).alias(name) for name in names), as_stored=False
    ).drop(f"{name}_new" for name in names)


def keep_latest_copies(rows: pl.DataFrame) -> pl.DataFrame:
    """Keep one copy of each rollout: the one that was trained on, or else the last.

    A group's untrained rollouts move to the step in which the group was trained.
    """
    group, masked, step = ["split", "logged_group_id"], pl.col("masked"), pl.col("step")
    identity = ["split", "rollout_id"]
    trained_in = pl.coalesce(step.filter(~masked).max(), step.max()).over(group)
    moved = (
        pl.when(masked & pl.col("logged_group_id").is_not_null()).then(trained_in).otherwise(step)
    )
    rows = rows.filter(
        ~masked | (masked.all().over(identity) & pl.struct(identity).is_last_distinct())
    )
    return rows.with_columns(step=moved, as_stored=pl.col("as_stored") & step.eq_missing(moved))


def prefix_ids_with_file(rows: pl.DataFrame) -> pl.DataFrame:
    """Prefix the file's name to group and task numbers, if several files use the same numbers."""
    if rows["id_name"].n_unique() == 1:
        return rows
    name, group, task = pl.col("id_name"), pl.col("logged_group_id"), pl.col("task_id")
    shared = group.is_not_null() & (name.n_unique().over(*STEP_KEY, group) > 1)
    # If the files agree on each number's prompt, they share a dataset and the numbers can stay.
    differs = (name.n_unique().over(task) > 1) & (pl.col("prompt_key").n_unique().over(task) > 1)
    return rows.with_columns(
        logged_group_id=pl.when(shared.any()).then(name + "#" + group).otherwise(group),
        task_id=pl.when((task.is_not_null() & differs).any())
        .then(name + "#" + task)
        .otherwise(task),
        as_stored=False,
    )
