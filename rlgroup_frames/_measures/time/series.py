"""Every figure that is followed over the steps, by split and data source."""

import polars as pl

from rlgroup_frames._engine.registry import PartitionTables, Tables, partition_table, run_table
from rlgroup_frames._measures.text.pushes import RIGHT, WRONG
from rlgroup_frames._tables.answers import IS_JUDGED
from rlgroup_frames._tables.components import decoded
from rlgroup_frames._tables.groups import errored, failed
from rlgroup_frames._transforms.frames import HUGE, STEP_KEY, finite, is_flat_group

CELL = [*STEP_KEY, "data_source"]
SERIES = ["run_id", "split", "data_source", "metric"]
COMPONENT, BEHAVIOR = "components.", "behavior: "
_MOST_COMPONENTS, MOST_SOURCES, _MOST_BEHAVIORS = 8, 12, 5
_PAY = pl.when(~failed()).then("success")
_PER_ROLLOUT = {
    "reward": finite(pl.col("reward")),
    "right_answers": pl.when(IS_JUDGED).then(pl.col("matches_reference").fill_null(False)),
    "paid_if_right": pl.when(pl.col("rightness") == RIGHT).then(_PAY),
    "paid_if_wrong": pl.when(pl.col("rightness") == WRONG).then(_PAY),
    "length": pl.coalesce("response_tokens", "response_chars"),
    "cut_off": pl.col("cut_off"),
    "loops": pl.col("is_loop") | pl.col("is_gibberish"),
    "failures": errored(),
    "turns": pl.col("n_turns"),
    "tool_use": pl.when(pl.col("is_loop").is_not_null()).then(pl.col("n_calls").is_not_null()),
    "tool_errors": pl.when(pl.col("n_calls").is_not_null()).then(pl.col("n_errors") > 0),
}


@partition_table(["readings", "group_texts"])
def series_sums(t: PartitionTables) -> pl.DataFrame:
    rows, plan = t.frame("readings"), t.plan
    names = plan.leading_components(_MOST_COMPONENTS)
    parts = decoded(rows, names)
    values = rows.select(
        *(value.cast(pl.Float64).alias(name) for name, value in _PER_ROLLOUT.items()),
        *(finite(pl.lit(part)).alias(COMPONENT + name) for name, part in parts.items()),
    )
    known = [series for series in values if series.count()]
    # Names from a log may look like patterns to Polars, so columns go by number.
    numbered = [series.clip(-HUGE, HUGE).alias(str(n)) for n, series in enumerate(known)]
    reward = _PER_ROLLOUT["reward"]
    groups = (
        rows.select(*CELL, "group_number", *numbered, _reward=reward)
        .group_by("group_number")
        .agg(
            pl.col(CELL).first(),
            *(pl.col(s.name).mean() for s in numbered),
            *(pl.col(s.name).count().alias(f"n{s.name}") for s in numbered),
            flat=is_flat_group(pl.col("_reward")),
        )
        .sort("group_number")
        .lazy()
    )
    sums = [_sums(groups, s.name, pl.col(str(n)), pl.col(f"n{n}")) for n, s in enumerate(known)]
    sums.append(_sums(groups, "flat_share", pl.col("flat"), pl.lit(1)))
    sums.append(_sums(groups, "batch_share", pl.lit(1), pl.lit(1)))
    sums.append(_sums(t["group_texts"], "similarity", pl.col("similarity"), pl.lit(1)))
    return pl.concat(pl.collect_all(sums))


def _sums(groups: pl.LazyFrame, metric: str, mean: pl.Expr, size: pl.Expr) -> pl.LazyFrame:
    value, n = pl.col("value"), pl.col("n")
    return (
        groups.select(*CELL, value=mean.cast(pl.Float64), n=size.cast(pl.Int64))
        .drop_nulls("value")
        .group_by(CELL, maintain_order=True)
        .agg(
            metric=pl.lit(metric),
            n_groups=pl.len().cast(pl.Int64),
            n=n.sum(),
            total=(n * value).sum(),
            group_total=value.sum(),
            group_squares=(value**2).sum(),
        )
    )


@run_table(["series_sums", "behaviors", "behavior_sums"])
def series(t: Tables) -> pl.LazyFrame:
    metric, groups = pl.col("metric"), pl.col("n_groups")
    # A run without tools, failures or turns has no such series.
    floor = metric.replace_strict({"tool_use": 0, "failures": 0, "turns": 1}, default=None)
    has_some = (pl.col("total") > floor * pl.col("n")).any().over("run_id", "metric")
    sums = t["series_sums"].filter(floor.is_null() | has_some)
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
        .join(sizes.select(*CELL, "total"), CELL, "left", nulls_equal=True)
        .with_columns(pl.col("total").fill_null(0))
        .with_columns(group_total="total", group_squares="total")
    )
    measured = pl.concat([whole, by_source], how="diagonal").filter(
        pl.col("metric") != "batch_share"
    )
    rows = with_means(pl.concat([measured, shares], how="diagonal"))
    return pl.concat([rows, _top_behaviors(t)], how="diagonal").sort(*SERIES, "step")


def add_up(sums: pl.LazyFrame, *apart: str) -> pl.LazyFrame:
    """Rows of `series_sums`, added up by step, metric and any further columns."""
    figures = pl.col("n_groups", "n", "total", "group_total", "group_squares")
    return sums.group_by(*STEP_KEY, "metric", *apart, maintain_order=True).agg(figures.sum())


def with_means(sums: pl.LazyFrame) -> pl.LazyFrame:
    """Add the mean, `value`, and the deviation among the groups' means, `std`."""
    groups = pl.col("n_groups")
    squares = (pl.col("group_squares") - pl.col("group_total") ** 2 / groups).clip(0)
    return sums.with_columns(
        value=pl.col("total") / pl.col("n"),
        std=pl.when(groups > 1).then((squares / (groups - 1)).sqrt()),
    )


def _top_behaviors(t: Tables) -> pl.LazyFrame:
    key = ["run_id", "kind", "name"]
    top = t["behaviors"].filter(pl.col("data_source").is_null(), pl.col("kind") != "trait")
    top = top.filter(pl.col("rank").rank().over("run_id") <= _MOST_BEHAVIORS)
    return (
        t["behavior_sums"]
        .join(top, key, "semi")
        .select(*CELL, "n", metric=BEHAVIOR + pl.col("name"), value=pl.col("total") / pl.col("n"))
    )
