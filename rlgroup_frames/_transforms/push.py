"""How strongly a step's advantages favor a behavior."""

import polars as pl

from rlgroup_frames._transforms.frames import (
    GROUP_KEY,
    STEP_KEY,
    STEP_TYPES,
    Frame,
    finite,
    optional,
    solo,
)
from rlgroup_frames._transforms.inputs import check_frame, check_score
from rlgroup_frames._transforms.values import as_key, as_number


def push(rollouts: Frame, behavior: str) -> pl.LazyFrame:
    """Measure how strongly each step's advantages favor a behavior.

    `push` is the sum over rollouts of advantage × (value − the group's mean value). If it is
    positive, the update makes the behavior more likely, to first order. This shows that a behavior
    is rewarded while it is still rare.

    Args:
        rollouts: A row per rollout, with `group_id`, `advantage` and the behavior. The function
            `advantages` adds the `advantage` column.
        behavior: The name of a boolean or numeric column, or of a reward component.

    Returns:
        A row per run, split and step, sorted. `share` is the behavior's mean. `z` is `push` as a
        z-score: divided by the square root of the sum of each group's squared `push`, and null if
        that is 0. `n_rollouts` counts the finite values, and `n_groups` the groups that add to
        `push`.

    Raises:
        RlgroupError: A column is missing, or is not numeric.

    >>> pair = pl.DataFrame({"group_id": "g", "advantage": [1.0, -1.0], "hedges": [True, False]})
    >>> push(pair, "hedges").select("share", "push").collect().row(0)
    (0.5, 1.0)
    """
    frame = check_frame(rollouts, ["group_id", "advantage"], STEP_KEY)
    value, advantage, pushed = pl.col("value"), pl.col("advantage"), pl.col("pushed")
    both = value.filter(advantage.is_not_null())
    groups = (
        frame.select(
            *optional(frame, STEP_TYPES),
            as_key(frame, "group_id"),
            advantage=finite(as_number(frame, "advantage")),
            value=finite(check_score(frame, behavior)),
        )
        .with_columns(solo=solo())
        .group_by(*GROUP_KEY, "solo")
        .agg(
            n=value.count(),
            total=value.sum(),
            pushed=pl.when(both.min() < both.max())
            .then((advantage * (value - both.mean())).sum())
            .otherwise(0.0),
        )
    )
    squares = (pushed**2).sum()
    return (
        groups.group_by(STEP_KEY)
        .agg(
            n_rollouts=pl.col("n").sum().cast(pl.Int64),
            n_groups=(pushed.abs() > 1e-12).sum().cast(pl.Int64),
            share=(pl.col("total").sum() / pl.col("n").sum()).fill_nan(None),
            push=pushed.sum(),
            z=pl.when(squares > 1e-24).then(pushed.sum() / squares.sqrt()),
        )
        .sort(STEP_KEY)
    )
