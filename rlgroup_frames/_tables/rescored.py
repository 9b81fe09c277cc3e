"""Each rollout's reward and advantage under a new grader, beside the old ones."""

from collections.abc import Iterator

import polars as pl

from rlgroup_frames._engine.registry import PartitionTables, Tables, partition_table, run_table
from rlgroup_frames._tables.texts import load_texts, split_by_part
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


def scan_kept_calls(t: PartitionTables) -> list[pl.LazyFrame]:
    """The model calls of a rescored partition, with their text. There is one frame per part."""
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
        for _, rows in split_by_part(t.frame("replayed"), t.parts):
            kept = load_texts(rows, t.parts, ["extra"])["extra"].str.json_decode(_KEPT).struct[0]
            rows = rows.hstack(kept.struct.unnest())
            yield rows.with_columns(pl.col("old_reward", "old_advantage").cast(pl.Float64))


def count_sign_changes(old: pl.Expr, new: pl.Expr) -> dict[str, pl.Expr]:
    """Count the advantages that changed sign, became 0, and stopped being 0."""
    old, new = sign(finite(old)), sign(finite(new))
    return {
        "sign_changes": count(old * new < 0),
        "to_zero": count((old != 0) & (new == 0)),
        "from_zero": count((old == 0) & (new != 0)),
    }


@run_table(["rescored"])
def rescored_sources(t: Tables) -> pl.LazyFrame:
    """A rollout on which the grader failed never counts as changed."""
    failed, group = pl.col("error").is_not_null(), [*GROUP_KEY, "data_source", "solo"]
    is_paired = ~failed & pl.col("old_reward").is_finite()
    rows = t["rescored"].with_columns(
        solo=solo(),
        new=pl.when(is_paired).then("reward"),
        old=pl.when(is_paired).then("old_reward"),
    )
    new, old, is_whole = pl.col("new"), pl.col("old"), pl.col("is_whole")

    def varies(name: str) -> pl.Expr:
        reward = finite(pl.col(name))
        return (~is_flat(reward.min(), reward.max())).fill_null(False).over(group)

    rows = rows.with_columns(
        is_whole=~failed.any().over(group),
        opens_group=pl.struct(group).is_first_distinct(),
        has_signal=varies("reward"),
        had_signal=varies("old_reward"),
        new_centered=new - new.mean().over(group),
        old_centered=old - old.mean().over(group),
    )
    counted, has, had = is_whole & pl.col("opens_group"), pl.col("has_signal"), pl.col("had_signal")
    signs = count_sign_changes(pl.col("old_advantage"), pl.when(is_whole).then("advantage"))
    sources = rows.group_by("run_id", "data_source").agg(
        n_rollouts=pl.len().cast(pl.Int64),
        n_failed=count(failed),
        n_changed=count(~failed & ((new - old).abs() > TOLERANCE).fill_null(True)),
        **{f"n_{name}": number for name, number in signs.items()},
        groups_gained=count(counted & has & ~had),
        groups_lost=count(counted & ~has & had),
        old_mean=old.mean(),
        new_mean=new.mean(),
        correlation=pl.when(has.any() & had.any()).then(
            finite(pl.corr("old_centered", "new_centered"))
        ),
        error=pl.col("error").drop_nulls().mode().min(),
    )
    return sources.sort("run_id", "data_source")
