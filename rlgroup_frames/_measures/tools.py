"""The `tools` table: each tool's calls and errors, and whether using it is rewarded."""

import polars as pl

from rlgroup_frames._engine.registry import Tables, run_table
from rlgroup_frames._measures.behaviors import EFFECT, keep_training, z_score


@run_table(["tool_calls", "sums"])
def tools(t: Tables) -> pl.LazyFrame:
    key, n, error = ["run_id", "tool"], pl.col("n"), pl.col("error")
    kinds = t["tool_calls"].group_by(*key, "split", "error").agg(n=pl.len().cast(pl.Int64))
    # Errors that differ only in their numbers are one kind.
    kinds = keep_training(kinds).with_columns(error.str.replace_all(r"\d+(?:\.\d+)?", "N"))
    counts = (
        kinds.group_by(*key, "error")
        .agg(n.sum())
        .sort("n", "error", descending=True)
        .group_by(key)
        .agg(
            n_calls=n.sum(),
            n_errors=n.filter(error.is_not_null()).sum(),
            commonest_error=error.drop_nulls().first(),
        )
    )
    pushes = (
        keep_training(t["sums"].filter(pl.col("total") > 0, kind="tool"))
        .group_by("run_id", tool="name")
        .agg(pl.col("push", "push_squares", "gain", "spread").sum())
        .with_columns(z=z_score("push"), effect=EFFECT)
    )
    return counts.join(pushes, key, "left").sort("run_id", -pl.col("n_calls"), "tool")
