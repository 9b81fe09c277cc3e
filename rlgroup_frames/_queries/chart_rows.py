"""The rows behind `Run.chart`, aggregated over all runs to a bounded size."""

import polars as pl

from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._queries.curves import pool_steps
from rlgroup_frames._secrets import mask_column
from rlgroup_frames._tables.runs import choose_length_column, count_with_value
from rlgroup_frames._tables.runs import describe_success as describe_success
from rlgroup_frames._transforms.frames import select_training
from rlgroup_frames._transforms.groups import SIGNALS
from rlgroup_frames.schema._factors import TOTAL

_MOST_PROMPTS, _MOST_POINTS, _MOST_FACTORS = 40, 600, 40


def has_sources(data: Catalog) -> bool:
    return count_with_value(data, "data_source") > 0


def has_several_runs(data: Catalog) -> bool:
    return len(data.frame("runs")) > 1


def count_signals(data: Catalog) -> pl.DataFrame:
    """The `groups` of each `signal` by step. `order` is the signal's place in `SIGNALS`."""
    counts = (
        pool_steps(select_training(data.frame("steps")), 40)
        .group_by("step")
        .agg(pl.col(f"n_{s}").sum().alias(s) for s in SIGNALS)
    )
    rows = counts.unpivot(index="step", variable_name="signal", value_name="groups").filter(
        pl.col("groups") > 0
    )
    return rows.with_columns(
        order=pl.col("signal").replace_strict(SIGNALS, range(len(SIGNALS)))
    ).sort("step", "order")


def count_pass_rates(data: Catalog) -> tuple[pl.DataFrame, int]:
    """The number of `groups` at each `pass_rate`, and the number of bins."""
    solved, n = pl.col("n_solved"), pl.col("n_solved") + pl.col("n_unsolved")
    counts = data["group_facts"].select("split", "n_solved", "n_unsolved").collect()
    groups = select_training(counts).filter(n > 0)
    parts = groups.select(n.mode().min().clip(1, 16)).item() or 1
    # Only groups in which none or all succeed go into the first and last bin.
    place = (solved / n * parts).round().clip(1, max(1, parts - 1)) / parts
    rate = (
        pl.when(solved == 0)
        .then(0.0)
        .when(solved == n)
        .then(1.0)
        .otherwise(place if parts > 1 else 0.5)
    )
    return groups.group_by(pass_rate=rate).len("groups").sort("pass_rate"), parts


def average_lengths(data: Catalog, by_source: bool) -> tuple[pl.DataFrame, str]:
    """The mean `length` by step and `outcome`, and its unit."""
    names = ["split", "step", "n_solved", "n_unsolved", "right_length", "wrong_length"]
    keys = ["data_source"] if by_source else []
    names += keys
    groups = pool_steps(select_training(data["group_facts"].select(names).collect()), 120)
    sides = {"right": pl.col("n_solved"), "wrong": pl.col("n_unsolved")}
    means = {
        side: (n * pl.col(f"{side}_length")).sum()
        / n.filter(pl.col(f"{side}_length").is_not_null()).sum()
        for side, n in sides.items()
    }
    rows = (
        groups.group_by(*keys, "step")
        .agg(**means)
        .unpivot(index=[*keys, "step"], variable_name="outcome", value_name="length")
    )
    return rows, "tokens" if choose_length_column(data) == "response_tokens" else "characters"


def track_prompts(data: Catalog) -> tuple[pl.DataFrame, int, int]:
    """The `pass_rate` by step of the most used prompts, their count, and the count of all."""
    prompts = select_training(data.frame("prompts")).filter(pl.col("n_exposures") > 1)
    picked = prompts.top_k(_MOST_PROMPTS, by=["n_exposures", "task_id", "prompt_key"]).sort(
        "pass_rate", "task_id", "prompt_key", descending=True
    )
    cells = picked.with_row_index("prompt", 1).select(
        "prompt",
        name=mask_column(pl.coalesce("task_id", "prompt_key")).str.slice(0, 40),
        step="steps",
        pass_rate="pass_rates",
    )
    cells = pool_steps(
        cells.explode("step", "pass_rate", empty_as_null=False).drop_nulls("pass_rate"), 40
    )
    rows = (
        cells.group_by("prompt", "name", "step")
        .agg(pl.col("pass_rate").mean())
        .sort("prompt", "step")
    )
    return rows, len(picked), len(data.frame("prompts"))


def pair_advantages(data: Catalog) -> tuple[pl.DataFrame, list[str]]:
    """The count of `rollouts` by `logged` and `recomputed` advantage, and the estimators used."""
    if not count_with_value(data, "logged_advantage"):
        return pl.DataFrame(), []
    facts = data["group_facts"].drop_nulls("max_logged")
    groups = facts.select("run_id", "step", "explained").collect()
    # Steps with a mismatch come first.
    steps = groups.sort(pl.col("explained").fill_null(True), maintain_order=True)["step"]
    logged, ours = pl.col("logged_advantage"), pl.col("advantage")
    pairs = data.scan("advantages", steps.unique(maintain_order=True).head(3))
    pairs = pairs.filter(logged.is_finite(), ours.is_finite())
    grain = pl.max_horizontal(logged.abs().max(), ours.abs().max(), 1e-9) / 60
    rows = (
        pairs.select(
            logged=(logged / grain).round() * grain,
            recomputed=(ours / grain).round() * grain,
            off=(logged - ours).abs() > grain / 2,
        )
        .group_by(
            "logged",
            "recomputed",
            agreement=pl.when("off").then(pl.lit("differs")).otherwise(pl.lit("agrees")),
        )
        .len("rollouts")
        .sort("rollouts", "logged", "recomputed", descending=True)
        .head(_MOST_POINTS)
        .collect()
    )
    runs = data.frame("runs").join(groups, "run_id", "semi")
    return rows, runs["estimator"].unique().sort().to_list()


def label_factors(data: Catalog) -> tuple[pl.DataFrame, str]:
    """The clearest effects on each run's total reward, and the reason if there are none."""
    rows = data.frame("reward_factors").filter(
        pl.col("data_source").is_null(), pl.col("kind") != "component", target=TOTAL
    )
    reason = rows["note"].first() or ""
    rows = rows.drop_nulls("effect")
    certainty = pl.max_horizontal("low", -pl.col("high")) / pl.col("spread")
    rows = rows.sort(-certainty, "run_id", "name").head(_MOST_FACTORS)
    per = pl.when(pl.col("per") != "having it").then(pl.format("(per {})", "per"))
    return rows.sort("run_id", -pl.col("effect"), "name").select(
        "run_id",
        "effect",
        "low",
        "high",
        factor=pl.concat_str("factor", per, separator=" ", ignore_nulls=True),
        verdict=pl.when(pl.col("low") > 0)
        .then(pl.lit("rewarded"))
        .when(pl.col("high") < 0)
        .then(pl.lit("penalized"))
        .otherwise(pl.lit("unclear")),
    ), str(reason).removesuffix(".")
