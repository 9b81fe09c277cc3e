"""Reward components: their values, their weighted sum, and their figures by step."""

from collections.abc import Sequence

import polars as pl

from rlgroup_frames._engine.registry import PartitionTables, partition_table
from rlgroup_frames._transforms.frames import STEP_KEY, count, finite

# Each takes a pass over the rollouts, and a log may name its components anew for each task.
MOST_COMPONENTS = 256


def decoded(rows: pl.DataFrame, names: Sequence[str]) -> dict[str, pl.Series]:
    """Each named component, per rollout. One that is NaN or infinite stays so."""
    if not names:
        return {}
    # Most runs have few distinct values, and decoding is slow.
    distinct = rows["components"].drop_nulls().unique()
    fields = distinct.str.json_decode(pl.Struct(dict.fromkeys(names, pl.String)))
    # By position, since Polars takes a name such as `*` for a pattern.
    fields = fields.struct.rename_fields([str(n) for n in range(len(names))])
    places = rows["components"].replace_strict(distinct, range(len(distinct)), default=None)
    places = places.cast(pl.UInt32)
    return {name: fields.struct[n].cast(pl.Float64).gather(places) for n, name in enumerate(names)}


def weighted(rows: pl.DataFrame, weights: dict[str, float], *, skip_missing: bool) -> pl.DataFrame:
    """Set `reward` from the components. A missing one voids it, unless the trainer skips those."""
    if not weights:
        return rows
    values = decoded(rows, list(weights))
    terms = [pl.lit(values[name]).alias(str(n)) * weights[name] for n, name in enumerate(weights)]
    if skip_missing:
        terms = [term.fill_nan(None) for term in terms]
    known = [term.is_not_null() for term in terms]
    scored = pl.any_horizontal(known) if skip_missing else pl.all_horizontal(known)
    return rows.with_columns(reward=pl.when(scored).then(pl.sum_horizontal(terms)), as_stored=False)


@partition_table(["grouped"], version=2)
def component_steps(t: PartitionTables) -> pl.DataFrame:
    """The sums of products cover groups whose outcome varies, and are centred on their means."""
    rows, plan = t.frame("grouped"), t.plan
    names = plan.leading_components(MOST_COMPONENTS)
    value, outcome, reward = pl.col("value"), pl.col("outcome"), finite(pl.col("reward"))
    own, shared = pl.col("centred_value"), pl.col("centred_reward")

    def centred(values: pl.Expr) -> pl.Expr:
        if not plan.outcome:
            return pl.lit(None, pl.Float64)
        contested = outcome.min().over("group_number") < outcome.max().over("group_number")
        return pl.when(contested & reward.is_not_null()).then(
            values - values.mean().over("group_number")
        )

    base = rows.select(
        *STEP_KEY, "data_source", "group_number", "outcome", "reward", "source_file", "source_line",
        centred_reward=centred(reward),
        opens=pl.col("group_number").is_first_distinct(),
    )  # fmt: skip
    queries = [
        base.lazy()
        .with_columns(value=finite(pl.lit(values)))
        .with_columns(centred_value=centred(value.fill_null(0.0)) if name else 0.0)
        .group_by(*STEP_KEY, "data_source")
        .agg(
            pl.col("source_file", "source_line").first(),
            name=pl.lit(name, pl.String),
            n_groups=count(pl.col("opens")),
            n_rollouts=pl.len().cast(pl.Int64),
            n=value.count().cast(pl.Int64),
            low=value.min(),
            high=value.max(),
            mean=value.mean(),
            own_squares=(own**2).sum(),
            reward_squares=(shared**2).sum(),
            products=(own * shared).sum(),
        )
        for name, values in [(None, rows["reward"]), *decoded(rows, names).items()]
    ]
    return pl.concat(pl.collect_all(queries)).sort(*STEP_KEY, "data_source", "name")
