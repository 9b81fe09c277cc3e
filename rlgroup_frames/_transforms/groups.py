"""Reward statistics per group and per step."""

import polars as pl

from rlgroup_frames._transforms import formulas
from rlgroup_frames._transforms.formulas import Stats
from rlgroup_frames._transforms.frames import (
    STEP_KEY,
    STEP_TYPES,
    Frame,
    count,
    finite,
    is_flat,
    optional,
    solo,
    total,
)
from rlgroup_frames._transforms.inputs import check_frame, check_score
from rlgroup_frames._transforms.values import as_key

FLAT = ["all_min", "all_max", "constant"]
SIGNALS = ["mixed", *FLAT, "singleton", "unscored"]


def group_stats(
    rollouts: Frame, *, metric: str = "reward", reward_range: tuple[float, float] | None = None
) -> pl.LazyFrame:
    """Summarize the rewards of each group, and say whether they differ.

    Args:
        rollouts: A row per rollout, with `group_id` and the metric. `run_id`, `split` and `step`
            are read if present. A step that is not an integer is rounded, with halves going to the
            even number. (`advantages` instead keeps distinct steps apart.)
        metric: The column or reward component to read. Only its finite values count.
        reward_range: The lowest and highest possible reward, which decide whether a flat group is
            `all_min`, `all_max` or `constant`. By default, the lowest and highest in each run.

    Returns:
        One row per group, sorted by run, split, step and group with nulls first: its counts, reward
        statistics and `signal`. A rollout with a null or NaN `group_id` is a group of its own.

        `signal` is `mixed` if the rewards differ. A flat group is `all_min` or `all_max` at an end
        of the reward range, and `constant` inside it. `singleton` has one scored rollout, and
        `unscored` none.

    Raises:
        RlgroupError: A column is missing, misspelled (`Step`, `global_step`) or of the wrong type,
            no column or component is named `metric`, or the range does not go from low to high.

    >>> rollouts = pl.DataFrame({"group_id": list("aabbcc"), "reward": [0, 1, 0.5, 0.5, 1, 1]},
    ...                         strict=False)
    >>> group_stats(rollouts).collect()["signal"].to_list()
    ['mixed', 'constant', 'all_max']
    """
    return _aggregate_groups(rollouts, metric, reward_range, STEP_KEY)


def _aggregate_groups(
    rollouts: Frame, metric: str, reward_range: tuple[float, float] | None, key: list[str]
) -> pl.LazyFrame:
    frame = check_frame(rollouts, ["group_id"], key)
    types = STEP_TYPES | dict.fromkeys(key[len(STEP_KEY) :], pl.String)
    groups = (
        frame.select(
            *optional(frame, types), as_key(frame, "group_id"), reward=check_score(frame, metric)
        )
        .with_columns(_solo=solo(), reward=finite(pl.col("reward")))
        .group_by(*key, "group_id", "_solo")
        .agg(Stats.of(pl.col("reward")).named())
        .sort(*key, "group_id", "_solo")
        .drop("_solo")
    )
    return classify(groups, reward_range)


def step_stats(
    rollouts: Frame,
    *,
    metric: str = "reward",
    reward_range: tuple[float, float] | None = None,
    by_source: bool = False,
) -> pl.LazyFrame:
    """Summarize the rewards of each step, and count its groups by `signal`.

    Args:
        rollouts: A row per rollout, with `group_id` and the metric. `run_id`, `split` and `step`
            are read if present. A step that is not an integer is rounded, with halves going to the
            even number. (`advantages` instead keeps distinct steps apart.)
        metric: The column or reward component to read. Only its finite values count.
        reward_range: The lowest and highest possible reward, which decide whether a flat group is
            `all_min`, `all_max` or `constant`. By default, the lowest and highest in each run.
        by_source: Whether to report each `data_source` separately, in a column of that name.

    Returns:
        One row per run, split and step, sorted with nulls first: its counts, reward statistics and
        the number of groups with each `signal`, such as `n_mixed`. `flat_share` is the share of
        groups that have two or more scored rollouts, all with the same reward.

    Raises:
        RlgroupError: A column is missing, misspelled (`Step`, `global_step`) or of the wrong type,
            no column or component is named `metric`, or the range does not go from low to high.

    >>> rollouts = pl.DataFrame({"step": 1, "group_id": list("aabb"), "reward": [0, 1, 1, 1]})
    >>> step_stats(rollouts).select("step", "reward_mean", "flat_share").collect().rows()
    [(1, 0.75, 0.5)]
    """
    key = [*STEP_KEY, "data_source"] if by_source else STEP_KEY
    return pool_steps(_aggregate_groups(rollouts, metric, reward_range, key), key)


def inferred_range() -> tuple[pl.Expr, pl.Expr]:
    """The lowest and highest reward of some groups. If they are equal, widen to cover 0 to 1."""
    low, high = pl.col("reward_min").min(), pl.col("reward_max").max()
    single = is_flat(low, high)
    return (
        pl.when(single).then(low.clip(upper_bound=0.0)).otherwise(low),
        pl.when(single).then(high.clip(lower_bound=1.0)).otherwise(high),
    )


def classify(groups: pl.LazyFrame, reward_range: tuple[float, float] | None) -> pl.LazyFrame:
    """Add `signal` to groups that have the columns of `Stats`."""
    if reward_range is None:
        bottom, top = (bound.over("run_id") for bound in inferred_range())
    else:
        bottom, top = formulas.check_range(reward_range)
    stats = Stats.in_columns()
    return groups.with_columns(
        *stats.fix_rounding().named(), signal=formulas.signal(stats, bottom, top)
    )


def pool_steps(groups: pl.LazyFrame, key: list[str] = STEP_KEY) -> pl.LazyFrame:
    """Pool classified groups into steps."""
    n, mean, signal = pl.col("n_scored"), pl.col("reward_mean"), pl.col("signal")
    within = (n - 1) * pl.col("reward_std").fill_null(0.0) ** 2
    between = n * (mean - pl.col("_mean")) ** 2
    return (
        groups.with_columns(_mean=(total(n * mean) / n.sum()).over(key))
        .group_by(key)
        .agg(
            pl.len().cast(pl.Int64).alias("n_groups"),
            pl.col("n_rollouts", "n_scored").sum(),
            pl.col("_mean").first().alias("reward_mean"),
            pl.when(n.sum() > 1)
            .then(((within + between).sum() / (n.sum() - 1)).sqrt())
            .alias("reward_std"),
            pl.col("reward_min").min(),
            pl.col("reward_max").max(),
            *(count(signal == name).alias(f"n_{name}") for name in SIGNALS),
            signal.is_in(FLAT).mean().alias("flat_share"),
        )
        .sort(key)
    )
