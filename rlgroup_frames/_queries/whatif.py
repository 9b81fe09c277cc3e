"""Try other estimators and filters on a run's logged rollouts."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._formats.nested import parse_object
from rlgroup_frames._tables.replay.agreement import add_advantages
from rlgroup_frames._tables.rescored import count_sign_changes
from rlgroup_frames._tables.runs import choose_length_column
from rlgroup_frames._transforms.filters import filter_groups
from rlgroup_frames._transforms.frames import (
    GROUP_KEY,
    add_group_numbers,
    score,
    select_training,
)
from rlgroup_frames._transforms.groups import group_stats, inferred_range
from rlgroup_frames._transforms.presets import ESTIMATORS, RULES

_SCHEMA: dict[str, Any] = {
    **dict.fromkeys(["run_id", "kind", "name"], pl.String),
    "current": pl.Boolean,
    **dict.fromkeys(["groups_kept", "n_groups", "rollouts_kept", "sign_changes"], pl.Int64),
    **dict.fromkeys(["dropped_generation", "max_advantage", "critic_gap"], pl.Float64),
    **dict.fromkeys(["to_zero", "from_zero"], pl.Int64),
}


def whatif(data: Catalog) -> pl.DataFrame:
    """One row per run and estimator or filter, over the training rollouts."""
    rows = [
        row | {"run_id": run["run_id"]}
        for run in data.frame("runs").to_dicts()
        for row in _try_options(data, run)
    ]
    return pl.DataFrame(rows, _SCHEMA)


def _has_metric(rollouts: pl.LazyFrame, metric: str) -> bool:
    scores = rollouts.select("reward", "components")
    return bool(scores.select(score(scores, metric).count()).collect().item())


def _try_options(data: Catalog, run: dict[str, Any]) -> Iterator[dict[str, Any]]:
    estimator, weights = run["estimator"], parse_object(run["weights"]) or {}
    length = choose_length_column(data, pl.col("run_id") == run["run_id"])
    names = [*GROUP_KEY, "reward", "response_tokens", "response_chars", "components"]
    own = data.scan("rollouts").filter(pl.col("run_id") == run["run_id"]).select(names).collect()
    rows = add_group_numbers(select_training(own))

    def estimate(name: str) -> pl.Series:
        frame = add_advantages(rows.lazy(), name, weights)
        return frame.select("advantage").collect().to_series()

    current, computed = estimate(estimator), {}
    for name, rule in ESTIMATORS.items():
        if rule.per_component and len(weights) < 2 and name != estimator:
            continue
        if rule not in computed:
            values = current if rule == ESTIMATORS[estimator] else estimate(name)
            pair = pl.DataFrame({"old": current, "new": values})
            changes = pair.select(**count_sign_changes(pl.col("old"), pl.col("new")))
            computed[rule] = changes.row(0, named=True) | {"max_advantage": values.abs().max()}
        yield {"kind": "estimator", "name": name, "current": name == estimator} | computed[rule]

    scores = rows.select("reward", "components", group_id="group_number")
    metric = data.settings.metric or "reward"
    if (
        metric != "reward"
        and not _has_metric(scores.lazy(), metric)
        and _has_metric(data["rollouts"], metric)
    ):
        n_groups = scores["group_id"].n_unique()
        yield from ({"kind": "filter", "name": name, "n_groups": n_groups} for name in RULES)
        return
    groups = group_stats(scores, metric=metric).collect()
    low, high = inferred_range()
    bounds = groups.select(low=low.fill_null(0), high=high.fill_null(1)).row(0)
    if data.settings.reward_range and not data.settings.metric:
        bounds = data.settings.reward_range
    sums = (
        rows.with_columns(advantage=current)
        .group_by(group_id="group_number")
        .agg(
            spent=pl.col(length).sum(),
            largest=pl.col("advantage").abs().max(),
            level=pl.col("reward").fill_nan(None).mean(),
        )
    )
    groups, kept, spent = groups.join(sums, "group_id"), pl.col("kept"), pl.col("spent")
    for name in RULES:
        figures = filter_groups(groups, name, reward_range=bounds).select(
            groups_kept=kept.sum(),
            n_groups=pl.len(),
            rollouts_kept=pl.col("n_kept").sum(),
            dropped_generation=(spent.filter(~kept).sum() / spent.sum()).fill_nan(None),
            max_advantage=pl.col("largest").filter(kept).max(),
            critic_gap=pl.col("level").filter(kept).mean(),
        )
        yield {"kind": "filter", "name": name} | figures.collect().row(0, named=True)
