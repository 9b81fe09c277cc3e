"""What `rlgroup changes` shows: the trend of each main metric, and the moves at a step."""

import math
from typing import NamedTuple

import polars as pl

from rlgroup_frames._measures.behaviors import EDGE_SHARE
from rlgroup_frames._measures.time.causes import PROVES
from rlgroup_frames._measures.time.events import SUPPORTS
from rlgroup_frames._measures.time.wording import format_amount, name_metric
from rlgroup_frames._queries.groups import Row
from rlgroup_frames._words import shorten

_MAIN_METRICS = ["reward", "right_answers", "length"]
_MOST_SOURCES = 8
IS_MAIN = pl.col("data_source").is_null() & pl.col("metric").is_in(_MAIN_METRICS)


class Trend(NamedTuple):
    name: str
    values: list[float]
    # The formatted means of the first and the last steps.
    start: str
    end: str


def list_trends(series: pl.DataFrame, metrics: pl.DataFrame) -> list[Trend]:
    """The trends of one run and split, from its `series` and the trainer's own `metrics`."""
    lines = [(name, series.filter(IS_MAIN, metric=name)["value"]) for name in _MAIN_METRICS]
    lines[1:1] = _list_source_rewards(series)
    for (name,), rows in metrics.drop_nulls("role").group_by("name", maintain_order=True):
        if rows["value"].n_unique() > 1:
            lines.append((name, rows["value"]))
    finite = [(name, values.filter(values.is_finite()).to_list()) for name, values in lines]
    return [_summarize_trend(name, values) for name, values in finite if len(values) > 1]


def _list_source_rewards(series: pl.DataFrame) -> list[tuple[str, pl.Series]]:
    """The reward of each large source, since a rise in one can hide a fall in another."""
    sources = series.drop_nulls("data_source").filter(metric="reward").partition_by("data_source")
    sources.sort(key=lambda rows: -rows["n"].sum())
    named = [(f"  in {rows['data_source'][0]}", rows["value"]) for rows in sources[:_MOST_SOURCES]]
    return named if len(named) > 1 else []


def _summarize_trend(metric: str, values: list[float]) -> Trend:
    edge = math.ceil(len(values) * EDGE_SHARE)
    start, end = (
        format_amount(metric, sum(side) / edge) for side in (values[:edge], values[-edge:])
    )
    return Trend(name_metric(metric), values, start, end)


def choose_moves(rows: pl.DataFrame) -> pl.DataFrame:
    """The rows of `Run.around` worth showing. A data source is listed only if it shifted."""
    has_shifted = pl.col("cause").is_not_null() & (pl.col("z").abs() >= SUPPORTS)
    is_zero = (pl.col("before") == 0) & (pl.col("after") == 0)
    return rows.filter(
        pl.col("data_source").is_null() | has_shifted, ~is_zero | (pl.col("metric") == "reward")
    )


def describe_move(row: Row) -> dict[str, str]:
    """A row of `changes` as table cells. `abrupt` says whether it exceeds the run's own trend."""
    metric, source, z = row["metric"], row["data_source"], abs(row["z"])
    bounds = [row["low"], row["high"]]
    if format_amount(metric, 1).endswith("%"):  # a share stays between 0 and 1
        bounds = [min(max(bound, -row["before"]), 1 - row["before"]) for bound in bounds]
    low, high = (("+" if bound >= 0 else "") + format_amount(metric, bound) for bound in bounds)
    return {
        "metric": name_metric(metric) + (f" in {shorten(source, 20)}" if source else ""),
        "before": format_amount(metric, row["before"]),
        "after": format_amount(metric, row["after"]),
        "change (95% interval)": f"{low} to {high}",
        "abrupt": "yes" if z >= PROVES else "probably" if z >= SUPPORTS else "",
    }
