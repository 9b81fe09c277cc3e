"""The tables about groups, and those that pool them into steps and prompts."""

from typing import Any

import polars as pl

from rlgroup_frames._engine.registry import (
    PartitionTables,
    Tables,
    partition_table,
    run_table,
)
from rlgroup_frames._tables.scales import fits_threshold
from rlgroup_frames._transforms import success
from rlgroup_frames._transforms.formulas import Stats
from rlgroup_frames._transforms.frames import (
    GROUP_KEY,
    STEP_KEY,
    TOLERANCE,
    count,
    finite,
    sign,
    total,
)
from rlgroup_frames._transforms.groups import classify, pool_steps
from rlgroup_frames.schema._made_up_ids import are_all_made_up

# Shorter responses, such as "42", repeat by chance.
LONG_TOKENS, LONG_CHARS = 32, 128


def has_errored() -> pl.Expr:
    return (pl.col("status") == "error").fill_null(False) | pl.col("failure").is_not_null()


def has_failed() -> pl.Expr:
    """A rollout that errored or produced nothing, and that the trainer did not mask."""
    tokens, chars = pl.col("response_tokens"), pl.col("response_chars")
    empty = (pl.coalesce(tokens, chars) == 0) & (chars.fill_null(0) == 0)
    broken = has_errored() | empty.fill_null(False)
    return broken & ~pl.col("masked").fill_null(False)


@partition_table(["replayed"])
def group_figures(t: PartitionTables) -> pl.DataFrame:
    rows = t.frame("replayed")
    reward, outcome, solved = pl.col("_reward"), pl.col("outcome"), pl.col("solved")
    tokens, chars = pl.col("response_tokens"), pl.col("response_chars")
    is_long = pl.coalesce(tokens >= LONG_TOKENS, chars >= LONG_CHARS)
    logged = finite(pl.col("logged_advantage"))
    named = not are_all_made_up(rows)
    copy = pl.struct("group_number", "rollout_id", "turn", "response_key", "reward")
    length = pl.coalesce(tokens, chars)
    rows = rows.with_columns(_reward=finite(pl.col("reward"))).with_columns(
        _long=pl.when(is_long).then("response_key"),
        _repeat=~copy.is_first_distinct() if named else pl.lit(None, pl.Boolean),
        _failed=has_failed() & reward.is_not_null(),
        _right=pl.when(solved).then(reward),
        _wrong=pl.when(~solved).then(reward),
        _right_length=pl.when(solved).then(length),
        _wrong_length=pl.when(~solved).then(length),
        _unmasked=pl.when(~pl.col("masked")).then(reward),
        _logged=logged.abs(),
        _computed=pl.col("advantage").abs(),
        _non_finite=~pl.col("reward").is_finite() | ~pl.col("logged_advantage").is_finite(),
    )

    def known(name: str, value: pl.Expr, dtype: Any = pl.Int64) -> pl.Expr:
        return (value if rows[name].count() else pl.lit(None)).cast(dtype)

    def distinct(name: str) -> pl.Expr:
        column = pl.col(name)
        has_null = (column.null_count() > 0).cast(pl.UInt32)
        return known(name, column.n_unique() - has_null).fill_null(0)

    kept = ["grouped_by", "prompt_key", "task_id", "reference_key", "data_source"]
    kept += ["explained", "cause", "shared_with", "max_error"]
    figures = (
        rows.lazy()
        .group_by("group_number")
        .agg(
            pl.col(*GROUP_KEY, *kept, "source_file", "source_line").first(),
            *Stats.of(reward).named(),
            n_prompts=distinct("prompt_key"),
            n_tasks=distinct("task_id"),
            n_references=distinct("reference_key"),
            n_sources=distinct("data_source"),
            n_long=pl.col("_long").count().cast(pl.Int64),
            n_distinct_long=distinct("_long"),
            n_repeats=known("_repeat", count(pl.col("_repeat"))),
            n_failed=count(pl.col("_failed")),
            n_masked=known("masked", count(pl.col("masked"))),
            unmasked_mean=known("masked", pl.col("_unmasked").mean(), pl.Float64),
            response_chars=known("response_chars", total(chars)),
            response_tokens=known("response_tokens", total(tokens)),
            n_outcomes=outcome.count().cast(pl.Int64),
            outcome_min=outcome.min(),
            outcome_max=outcome.max(),
            inverted=pl.col("_wrong").max() > pl.col("_right").min() + TOLERANCE,
            right_length=pl.col("_right_length").mean(),
            wrong_length=pl.col("_wrong_length").mean(),
            n_solved=count(solved),
            n_unsolved=count(~solved),
            n_non_finite=count(pl.col("_non_finite")),
            most_turns=pl.col("n_turns").max(),
            advantage_mass=pl.coalesce("_logged", "_computed").sum(),
            max_logged=pl.col("_logged").max(),
            max_computed=pl.col("_computed").max(),
        )
        .sort("group_number")
        .collect()
    )
    return figures.join(_list_unexplained(rows), "group_number", "left", maintain_order="left")


def _list_unexplained(rows: pl.DataFrame) -> pl.DataFrame:
    logged, expected = (sign(pl.col(name), 1e-4) for name in ("logged_advantage", "expected"))
    return (
        rows.filter(~pl.col("explained"))
        .group_by("group_number")
        .agg(
            "expected",
            wrong_signs=count(logged != expected),
            rewards="reward",
            logged="logged_advantage",
        )
    )


# Cached because dozens of queries read it, and each would sort all the groups again.
@run_table(["group_figures"], cached=True)
def group_facts(t: Tables) -> pl.LazyFrame:
    ordered = t["group_figures"].sort(GROUP_KEY, maintain_order=True)
    return classify(ordered, t.settings.reward_range)


@run_table(["group_facts"])
def groups(t: Tables) -> pl.LazyFrame:
    return t["group_facts"]


@run_table(["groups", "answer_steps"])
def steps(t: Tables) -> pl.LazyFrame:
    right = t["answer_steps"].group_by(STEP_KEY).agg(right_share=right_share())
    return pool_steps(t["groups"]).join(
        right, STEP_KEY, "left", nulls_equal=True, maintain_order="left"
    )


def right_share() -> pl.Expr:
    """The share of right answers, as an aggregate over rows of `answer_steps`."""
    return (pl.col("n_known_right").sum() / pl.col("n_known").sum()).fill_nan(None)


@partition_table(["grouped"])
def exposures(t: PartitionTables) -> pl.LazyFrame:
    seen = success.count_exposures(t["grouped"], "success", t.plan.success_threshold)
    fits = fits_threshold(t.plan.unfit_sources)
    return seen.with_columns(threshold_fits=fits).sort("_solo", maintain_order=True)


@run_table(["exposures"])
def prompts(t: Tables) -> pl.LazyFrame:
    seen, key = t["exposures"].with_row_index("_solo"), success.PROMPT_KEY
    fitting = seen.group_by(key).agg(pl.col("threshold_fits").all())
    rows = success.pool_exposures(seen).join(
        fitting, key, "left", nulls_equal=True, maintain_order="left"
    )
    fits, rates = pl.when("threshold_fits"), pl.col("pass_rates")
    unknown = rates.list.eval(pl.when(pl.element().is_null()).then(pl.element()))
    return rows.with_columns(
        pass_rate=fits.then("pass_rate"),
        pass_rates=fits.then(rates).otherwise(unknown),
        trend=fits.then("trend"),
    )
