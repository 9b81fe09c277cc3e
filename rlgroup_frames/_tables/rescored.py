"""Each rollout's reward and advantage under a new grader, beside the old ones."""

from collections.abc import Iterator

import polars as pl

from rlgroup_frames._engine.registry import PartitionTables, Tables, partition_table, run_table
from rlgroup_frames._tables.texts import by_part, with_texts
from rlgroup_frames._transforms.frames import (
    GROUP_KEY,
    TOLERANCE,
    count,
    finite,
    is_flat,
    sign,
    solo,
)
from rlgroup_frames.schema._quirks import Quirk

_KEPT = pl.Struct(
    {"rescored": pl.Struct(dict.fromkeys(["old_reward", "old_advantage", "error"], pl.String))}
)


def kept_calls(t: PartitionTables) -> list[pl.LazyFrame]:
    """The model calls of a rescored partition, with their text, a part's worth at a time."""
    steps = pl.LazyFrame(
        list(t.parts.partition.steps), {"split": pl.String, "step": pl.Int64}, orient="row"
    )
    return [
        calls.filter(run_id=t.parts.partition.run).join(
            steps, ["split", "step"], "semi", nulls_equal=True, maintain_order="left"
        )
        for calls in t.parts.beside("calls")
    ]


@partition_table(["replayed"], large=True)
def rescored(t: PartitionTables) -> Iterator[pl.DataFrame]:
    if Quirk.RESCORED in t.parts.partition.quirks:
        for _, rows in by_part(t.frame("replayed"), t.parts):
            kept = with_texts(rows, t.parts, ["extra"])["extra"].str.json_decode(_KEPT).struct[0]
            rows = rows.hstack(kept.struct.unnest())
            yield rows.with_columns(pl.col("old_reward", "old_advantage").cast(pl.Float64))


@run_table(["rescored"])
def rescored_sources(t: Tables) -> pl.LazyFrame:
    new, old = pl.col("reward"), finite(pl.col("old_reward"))

    def varies(reward: pl.Expr) -> pl.Expr:
        return (~is_flat(reward.min(), reward.max())).fill_null(False)

    groups = (
        t["rescored"]
        .group_by(*GROUP_KEY, "data_source", solo().alias("solo"))
        .agg(
            n_rollouts=pl.len().cast(pl.Int64),
            n_failed=count(new.is_null()),
            n_changed=count(new.is_not_null() & ((new - old).abs() > TOLERANCE).fill_null(True)),
            n_sign_changes=count(sign(pl.col("advantage")) != sign(pl.col("old_advantage"))),
            groups_gained=varies(new) & ~varies(old),
            groups_lost=~varies(new) & varies(old),
            error=pl.col("error").min(),
        )
    )
    sums = pl.col("^(n|groups)_.*$").sum().cast(pl.Int64)
    sources = groups.group_by("run_id", "data_source").agg(
        sums, pl.col("error").drop_nulls().mode().min()
    )
    return sources.sort("run_id", "data_source")
