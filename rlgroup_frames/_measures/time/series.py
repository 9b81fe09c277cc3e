"""The `series` table: every tracked metric by step, split and data source."""

import polars as pl

from rlgroup_frames._engine.registry import Tables, run_table
from rlgroup_frames._measures.behaviors import IS_MEAN, IS_OWN
from rlgroup_frames._transforms.frames import IS_TRAINING, STEP_KEY

_CELL = [*STEP_KEY, "data_source"]
SERIES = ["run_id", "split", "data_source", "metric"]
BEHAVIOR = "behavior: "
MOST_SOURCES, _MOST_BEHAVIORS = 12, 5


@run_table(["sums", "own_sums", "answer_steps", "behaviors", "behavior_sums"])
def series(t: Tables) -> pl.LazyFrame:
    metric, groups = pl.col("metric"), pl.col("n_groups")
    # A run without tools, failures or turns has no such series.
    floor = metric.replace_strict({"tool_use": 0, "failures": 0, "turns": 1}, default=None)
    has_some = (pl.col("total") > floor * pl.col("n")).any().over("run_id", "metric")
    unknown = t["answer_steps"].filter(n_known=0).select(*_CELL, metric=pl.lit("right_answers"))
    sums = (
        t["sums"]
        .filter(metric.is_not_null(), groups > 0)
        .filter(floor.is_null() | has_some)
        .select(*_CELL, "metric", "n_groups", "n", "total", "group_total", "group_squares")
        .join(unknown, [*_CELL, "metric"], "anti", nulls_equal=True, maintain_order="left")
    )
    whole = add_up(sums)
    sizes = sums.filter(metric="batch_share")
    sources = (
        sizes.group_by("run_id", "split", "data_source")
        .agg(groups.sum())
        .sort("n_groups", "data_source", descending=[True, False])
        .drop_nulls("data_source")
        .filter(pl.int_range(pl.len()).over("run_id", "split") < MOST_SOURCES)
        .drop("n_groups")
    )
    by_source = sums.join(sources, SERIES[:3], "semi", nulls_equal=True)
    # A source that a step lacks has a share of 0 there.
    shares = (
        whole.filter(metric="batch_share")
        .select(*STEP_KEY, "metric", "n_groups", "n")
        .join(sources, ["run_id", "split"], nulls_equal=True)
        .join(sizes.select(*_CELL, "total"), _CELL, "left", nulls_equal=True)
        .with_columns(pl.col("total").fill_null(0))
        .with_columns(group_total="total", group_squares="total")
    )
    measured = pl.concat([whole, by_source], how="diagonal").filter(
        pl.col("metric") != "batch_share"
    )
    rows = with_means(pl.concat([measured, shares], how="diagonal"))
    return pl.concat([rows, _track_top_behaviors(t)], how="diagonal").sort(*SERIES, "step")


def add_up(sums: pl.LazyFrame, *apart: str) -> pl.LazyFrame:
    """Rows of `sums`, added up by step, metric and any further columns."""
    figures = pl.col("n_groups", "n", "total", "group_total", "group_squares")
    return sums.group_by(*STEP_KEY, "metric", *apart, maintain_order=True).agg(figures.sum())


def with_means(sums: pl.LazyFrame) -> pl.LazyFrame:
    """Add the mean, `value`, and the standard deviation of the groups' means, `std`."""
    groups = pl.col("n_groups")
    squares = (pl.col("group_squares") - pl.col("group_total") ** 2 / groups).clip(0)
    return sums.with_columns(
        value=pl.col("total") / pl.col("n"),
        std=pl.when(groups > 1).then((squares / (groups - 1)).sqrt()),
    )


def _track_top_behaviors(t: Tables) -> pl.LazyFrame:
    key = ["run_id", "kind", "name"]
    top = t["behaviors"].filter(pl.col("data_source").is_null(), pl.col("kind") != "trait")
    top = top.filter(~IS_MEAN, IS_OWN | (pl.col("rank").rank().over("run_id") <= _MOST_BEHAVIORS))
    # `behavior_sums` leaves out validation if the run has training, so add that here.
    validation = (
        t["own_sums"]
        .join(t["behavior_sums"], ["run_id", "split"], "anti", nulls_equal=True)
        .filter(~IS_TRAINING)
        .group_by(*STEP_KEY, "kind", "name")
        .agg(pl.col("n", "total").sum())
    )
    return (
        pl.concat([t["behavior_sums"], validation], how="diagonal")
        .join(top, key, "semi")
        .select(*_CELL, "n", metric=BEHAVIOR + pl.col("name"), value=pl.col("total") / pl.col("n"))
    )
