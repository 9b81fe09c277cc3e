"""Pass rates: pass@k per step, and each prompt's history."""

import polars as pl

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._transforms.frames import (
    GROUP_KEY,
    STEP_KEY,
    STEP_TYPES,
    Frame,
    count,
    finite,
    is_flat,
    optional,
    score,
    solo,
    succeeds,
    total,
)
from rlgroup_frames._transforms.inputs import check_frame, check_score
from rlgroup_frames._transforms.values import as_key

PROMPT_KEY = ["split", "data_source", "task_id", "prompt_key"]
_PROMPT_STATS_COLUMNS = [*STEP_KEY, *PROMPT_KEY, "prompt", "response_chars", "response_tokens"]
Z_95 = 1.959963984540054


def pass_at_k(
    rollouts: Frame,
    *,
    metric: str = "reward",
    success_threshold: float = 1.0,
    by_source: bool = False,
) -> pl.LazyFrame:
    """Estimate the chance that any of k samples succeeds (pass@k), and that all do (pass^k).

    With c successes among n scored rollouts, a group's pass@k is 1 − C(n−c, k)/C(n, k) and its
    pass^k is C(c, k)/C(n, k). Both are unbiased.

    Args:
        rollouts: A row per rollout, with `group_id` and the metric. `run_id`, `split` and `step`
            are read if present.
        metric: The column or reward component to read. Only its finite values count.
        success_threshold: A rollout succeeds when its metric is at least this.
        by_source: Whether to report each `data_source` separately.

    Returns:
        One row per run, split, step, data source and `k`, sorted with nulls first. `pass_at_k` and
        `pass_hat_k` are means over `n_groups` groups. Groups with fewer than k scored rollouts are
        left out, and counted in `n_too_small`. The `_low` and `_high` columns are 95% Wilson
        intervals over groups, which tend to be too wide.

    Raises:
        RlgroupError: A column is missing, misspelled (`Step`, `global_step`) or of the wrong type,
            or no column or component is named `metric`.

    >>> rollouts = pl.DataFrame({"group_id": "g", "reward": [1.0, 0.0, 0.0, 0.0]})
    >>> pass_at_k(rollouts).collect()["pass_at_k"].round(9).to_list()
    [0.25, 0.5, 0.75, 1.0]
    """
    keys = [*STEP_KEY, "data_source"]
    frame = check_frame(rollouts, ["group_id"], keys if by_source else STEP_KEY)
    (source,) = optional(frame if by_source else pl.LazyFrame(), {"data_source": pl.String})
    n, c, k, groups = pl.col("n"), pl.col("c"), pl.col("k"), pl.col("groups")
    draws = [*keys, "n", "c"]
    return (
        frame.select(
            *optional(frame, STEP_TYPES),
            source,
            as_key(frame, "group_id"),
            reward=check_score(frame, metric),
        )
        .with_columns(_solo=solo(), success=succeeds(finite(pl.col("reward")), success_threshold))
        .group_by(*keys, "group_id", "_solo")
        .agg(n=pl.col("success").count().cast(pl.Int64), c=count(pl.col("success")))
        .group_by(draws)
        .agg(groups=pl.len().cast(pl.Int64))
        .with_columns(all_groups=groups.sum().over(keys), k=pl.int_ranges(1, n + 1))
        .explode("k", empty_as_null=False)
        .with_columns(
            none=((n - c - k + 1).clip(0) / (n - k + 1)).cum_prod().over(draws, order_by="k"),
            every=((c - k + 1).clip(0) / (n - k + 1)).cum_prod().over(draws, order_by="k"),
        )
        .group_by(*keys, "k")
        .agg(
            pass_at_k=1 - (groups * pl.col("none")).sum() / groups.sum(),
            pass_hat_k=(groups * pl.col("every")).sum() / groups.sum(),
            n_groups=groups.sum(),
            n_too_small=pl.col("all_groups").first() - groups.sum(),
        )
        .with_columns(
            *_wilson("pass_at_k"),
            *_wilson("pass_hat_k"),
            success_threshold=pl.lit(float(success_threshold)),
        )
        .sort(*keys, "k")
    )


def prompt_stats(
    rollouts: Frame, *, metric: str = "reward", success_threshold: float = 1.0
) -> pl.LazyFrame:
    """Track each prompt across steps and runs, and say whether it is being learned.

    Args:
        rollouts: A row per rollout, with `group_id`, the metric, and a `task_id`, `prompt_key` or
            `prompt`. The first of these that is not null names the prompt; rollouts with none are
            left out. `run_id`, `split`, `step`, `data_source`, `response_chars` and
            `response_tokens` are read if present.
        metric: The column or reward component to read. Only its finite values count.
        success_threshold: A rollout succeeds when its metric is at least this.

    Returns:
        One row per prompt, sorted by split, data source and name. `n_exposures` counts its groups,
        and `steps` and `pass_rates` list them. `trend` is `never_solved`, `always_solved` or
        `unscored`, or else compares the later half of the groups with the earlier half: `learning`
        or `regressing` if a two-proportion z-score is beyond 1.96, and otherwise `steady`.

    Raises:
        RlgroupError: A column is missing, misspelled (`Step`, `global_step`) or of the wrong type,
            or no column or component is named `metric`.

    >>> rollouts = pl.DataFrame({"task_id": "t", "step": [1, 1, 2, 2], "group_id": "g",
    ...                          "reward": [0, 1, 1, 1]})
    >>> prompt_stats(rollouts).select("task_id", "pass_rates", "trend").collect().rows()
    [('t', [0.5, 1.0], 'steady')]
    """
    frame = check_frame(rollouts, ["group_id"], _PROMPT_STATS_COLUMNS)
    scored = frame.with_columns(reward=check_score(frame, metric))
    return pool_exposures(count_exposures(scored, "reward", success_threshold))


def count_exposures(frame: pl.LazyFrame, metric: str, success_threshold: float) -> pl.LazyFrame:
    """One row per prompt and group."""
    names = ["task_id", "prompt_key", "prompt", "data_source"]
    if not set(names[:3]) & set(frame.collect_schema()):
        raise RlgroupError("The frame needs a task_id, prompt_key or prompt column.")
    task, key, text, source = optional(frame, dict.fromkeys(names, pl.String))
    reward = pl.col("reward")
    return (
        frame.select(
            *optional(frame, STEP_TYPES),
            *optional(frame, {"response_chars": pl.Int64, "response_tokens": pl.Int64}),
            as_key(frame, "group_id"),
            source,
            task,
            prompt_key=pl.when(task.is_null()).then(pl.coalesce(key, text)),
            reward=score(frame, metric),
        )
        .with_columns(_solo=solo())
        .filter(pl.col("task_id").is_not_null() | pl.col("prompt_key").is_not_null())
        .group_by(*GROUP_KEY, "_solo", *PROMPT_KEY[1:])
        .agg(
            total(pl.col("response_chars")).alias("response_chars"),
            total(pl.col("response_tokens")).alias("response_tokens"),
            n_rollouts=pl.len().cast(pl.Int64),
            n_scored=reward.count().cast(pl.Int64),
            n_solved=count(succeeds(reward, success_threshold)),
            reward_sum=reward.sum(),
            mixed=(~is_flat(reward.min(), reward.max())).fill_null(False),
        )
    )


def pool_exposures(seen: pl.LazyFrame) -> pl.LazyFrame:
    """Pool the rows of `count_exposures` into one row per prompt."""
    n, solved, place = pl.col("n_scored"), pl.col("n_solved"), pl.col("_place")
    early_n, late_n, rate = pl.col("_early_n"), pl.col("_late_n"), pl.col("pass_rate")
    change = pl.col("_late") / late_n - pl.col("_early") / early_n
    pooled = (pl.col("_early") + pl.col("_late")) / (early_n + late_n)
    margin = Z_95 * (pooled * (1 - pooled) * (1 / early_n + 1 / late_n)).sqrt()
    comparable = (early_n > 0) & (late_n > 0)
    return (
        seen.sort("step", "run_id", "group_id", "_solo")
        # Negative in the earlier half, positive in the later, 0 for a middle exposure.
        .with_columns(
            _place=(2 * pl.int_range(pl.len()) + 1 - pl.len()).over(PROMPT_KEY),
            _rate=pl.when(n > 0).then(solved / n),
        )
        .group_by(PROMPT_KEY)
        .agg(
            n_runs=pl.col("run_id").n_unique().cast(pl.Int64),
            n_exposures=pl.len().cast(pl.Int64),
            n_mixed=count(pl.col("mixed")),
            n_rollouts=pl.col("n_rollouts").sum(),
            n_scored=n.sum(),
            first_step=pl.col("step").min(),
            last_step=pl.col("step").max(),
            reward_mean=pl.when(n.sum() > 0).then(pl.col("reward_sum").sum() / n.sum()),
            pass_rate=pl.when(n.sum() > 0).then(solved.sum() / n.sum()),
            steps=pl.col("step"),
            pass_rates=pl.col("_rate"),
            response_chars=total(pl.col("response_chars")),
            response_tokens=total(pl.col("response_tokens")),
            _early_n=(n * (place < 0)).sum(),
            _late_n=(n * (place > 0)).sum(),
            _early=(solved * (place < 0)).sum(),
            _late=(solved * (place > 0)).sum(),
        )
        .with_columns(
            trend=pl.when(n == 0)
            .then(pl.lit("unscored"))
            .when(rate == 0)
            .then(pl.lit("never_solved"))
            .when(rate == 1)
            .then(pl.lit("always_solved"))
            .when(comparable & (change > margin))
            .then(pl.lit("learning"))
            .when(comparable & (change < -margin))
            .then(pl.lit("regressing"))
            .otherwise(pl.lit("steady"))
        )
        .drop("_early_n", "_late_n", "_early", "_late")
        .sort(PROMPT_KEY)
    )


def _wilson(name: str) -> list[pl.Expr]:
    low, high = wilson_bounds(pl.col(name).clip(0.0, 1.0), pl.col("n_groups"))
    return [low.alias(f"{name}_low"), high.alias(f"{name}_high")]


def wilson_bounds(share: pl.Expr, n: pl.Expr) -> list[pl.Expr]:
    """The 95% interval of a share among `n` cases."""
    center = share + Z_95**2 / (2 * n)
    margin = Z_95 * (share * (1 - share) / n + (Z_95 / (2 * n)) ** 2).sqrt()
    shrink = 1 + Z_95**2 / n
    return [
        ((center - margin) / shrink).clip(0.0, share),
        ((center + margin) / shrink).clip(share, 1.0),
    ]
