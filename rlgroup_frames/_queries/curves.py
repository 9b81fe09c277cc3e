"""Metrics by step, pooled to a bounded size, for the report and for `Run.chart`."""

import polars as pl

from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._measures.behaviors import BEHAVIOR, IS_MEAN, IS_OWN
from rlgroup_frames._tables.runs import count_with_value
from rlgroup_frames._transforms.frames import SOURCE_KEY

_LINE = [*SOURCE_KEY, "split"]


def pool_steps(rows: pl.DataFrame, most: int, within: str | None = None) -> pl.DataFrame:
    """Pool neighboring steps under the first of them, so that at most `most` steps remain."""
    step, part = pl.col("step"), pl.col(within) if within else pl.repeat(0, pl.len())
    rows = rows.with_columns(step.fill_null(0), _part=part)
    width = (step.n_unique() + most - 1) // most
    rows = rows.with_columns(_bucket=((step.rank("dense") - 1) // width).over("_part"))
    return rows.with_columns(step.min().over("_part", "_bucket")).drop("_part", "_bucket")


def load_rewards(data: Catalog, most: int, by_source: bool) -> pl.DataFrame:
    """The mean `reward` and the share of `right` answers.

    Without `by_source`, `low` and `high` are one standard deviation from the mean.
    """
    if by_source:
        rows = load_metrics(data, ["reward", "right_answers"], most).drop_nulls("data_source")
        value, metric = pl.col("value"), pl.col("metric")
        columns = {
            "reward": value.filter(metric == "reward").first(),
            "right": value.filter(metric == "right_answers").first(),
        }
        return rows.group_by(*_LINE, "step").agg(**columns).sort(*_LINE, "step")
    n, mean, std = pl.col("n_scored"), pl.col("reward_mean"), pl.col("reward_std").fill_null(0)
    center = (n * mean).sum() / n.sum()
    squares = ((n - 1) * std**2).sum() + (n * (mean - center) ** 2).sum()
    spread = (squares / (n.sum() - 1).clip(1)).sqrt()
    right = pl.col("right_share").mean()
    steps = data.frame("steps").filter(n > 0).with_columns(data_source=pl.lit(None, pl.String))
    return (
        pool_steps(steps, most, "run_id")
        .group_by(*_LINE, "step")
        .agg(reward=center, low=center - spread, high=center + spread, right=right)
        .sort(*_LINE, "step")
    )


def load_metrics(data: Catalog, metrics: list[str], most: int) -> pl.DataFrame:
    """The `value` of some metrics of `series`."""
    rows = data["series"].filter(pl.col("metric").is_in(metrics), pl.col("value").is_finite())
    return (
        pool_steps(rows.collect(), most, "run_id")
        .group_by(*_LINE, "metric", "step")
        .agg(value=(pl.col("n") * pl.col("value")).sum() / pl.col("n").sum())
        .sort(*_LINE, "metric", "step")
    )


def choose_top_behaviors(data: Catalog, most: int) -> pl.DataFrame:
    """The top-ranked yes-or-no behaviors of each run and source. The user's own come first."""
    rows = data["behaviors"].filter(~IS_MEAN).sort(~IS_OWN, "rank", *SOURCE_KEY)
    return rows.filter(pl.int_range(pl.len()).over(SOURCE_KEY) < most).collect()


def load_shares(data: Catalog, behaviors: pl.DataFrame, most: int) -> pl.DataFrame:
    """The `share` of responses with each of these behaviors, in their order."""
    wanted = behaviors.select(BEHAVIOR).with_row_index("place").lazy()
    steps = data["behavior_steps"].join(wanted, BEHAVIOR, nulls_equal=True).collect()
    n = pl.col("n_rollouts")
    return (
        pool_steps(steps, most, "run_id")
        .group_by("place", *BEHAVIOR, "step")
        .agg(share=(n * pl.col("share")).sum() / n.sum())
        .sort("place", "step")
    )


def load_trainer_curves(data: Catalog, most: int) -> pl.DataFrame:
    """The trainer's own metrics: for each run, one per role, such as entropy."""
    name = pl.col("name")
    rows = data["metrics"].drop_nulls(["run_id", "role"]).filter(pl.col("value").is_finite())
    rows = rows.filter(name == name.min().over("run_id", "role"))
    return (
        pool_steps(rows.collect(), most, "run_id")
        .group_by("run_id", "name", "step")
        .agg(pl.col("value").mean())
        .sort("run_id", "name", "step")
    )


def find_step_spans(data: Catalog) -> dict[str, tuple[int, int]]:
    """The first and last step of each run that has several."""
    step = pl.col("step")
    ends = data.frame("steps").group_by("run_id").agg(first=step.min(), last=step.max())
    return {run: (first, last) for run, first, last in ends.iter_rows() if first != last}


def find_length_unit(data: Catalog, run: str) -> str:
    """The unit of a run's `length` metric."""
    has_tokens = count_with_value(data, "response_tokens", pl.col("run_id") == run)
    return "tokens" if has_tokens else "characters"


def list_change_steps(data: Catalog) -> list[int]:
    """The steps at which any run changed abruptly, earliest first."""
    return data.frame("changes")["step"].unique().sort().to_list()
