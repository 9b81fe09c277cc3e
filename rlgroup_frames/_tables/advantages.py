"""Each rollout's computed advantage, and whether the logged one agrees with it."""

from collections.abc import Iterator

import polars as pl

from rlgroup_frames._engine.registry import PartitionTables, add_null_columns, partition_table
from rlgroup_frames._tables.replay.agreement import add_advantages, mark_clipped
from rlgroup_frames._tables.replay.causes import replay


@partition_table(["grouped"])
def replayed(t: PartitionTables) -> pl.DataFrame:
    rows, plan = t.frame("grouped"), t.plan
    if plan.fit:
        expected, verdicts = replay(mark_clipped(rows), plan.fit)
        # A group's number is the index of its first row, so this looks up the groups' ids.
        names = pl.lit(rows["group_id"]).gather(pl.col("shared_with"))
        shared = (
            verdicts.select("group_number", "shared_with")
            .drop_nulls()
            .explode("shared_with", empty_as_null=False)
            .with_columns(shared_with=names)
            .group_by("group_number")
            .agg("shared_with")
        )
        verdicts = verdicts.drop("shared_with").join(shared, "group_number", "left")
        rows = rows.with_columns(advantage=expected, expected=expected)
        rows = rows.join(verdicts, "group_number", "left", maintain_order="left")
    if not plan.fit or plan.fit.estimator != plan.estimator:
        needed = rows["group_number", "step_number", "reward", "response_tokens", "components"]
        computed = add_advantages(needed.lazy(), plan.estimator, plan.weights)
        rows = rows.with_columns(computed.select("advantage").collect().to_series())
    return add_null_columns(rows, "replayed")


@partition_table(["replayed"], large=True)
def advantages(t: PartitionTables) -> Iterator[pl.DataFrame]:
    logged = pl.col("logged_advantage").is_not_null()
    yield t.frame("replayed").with_columns(
        estimator=pl.lit(t.plan.estimator),
        origin=pl.when(logged).then(pl.lit("replayed")).otherwise(pl.lit("recomputed")),
    )
