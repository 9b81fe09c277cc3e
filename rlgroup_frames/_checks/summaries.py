"""The check on whether the rows agree with the trainer's own summary."""

import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped, Wording, check
from rlgroup_frames._checks.queries import aggregate, describe, list_evidence, short, sum_rewards
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._transforms.frames import IS_TRAINING
from rlgroup_frames._words import list_some


@check(
    "warning",
    "figures",
    needs={"reported": [], "sums": []},
    threshold=(1e-3, "the difference allowed, relative to the larger of 1 and the mean"),
)
def summary_mismatch(t: Tables, threshold: float) -> Evidence:
    """A mean in the trainer's summary file differs from the mean of the logged rollouts. The
    summary is `metadata.json` for verifiers, and `trainer_state.json` for TRL with
    `logging_steps=1`.

    Either the reported curve or the rollout log is wrong.

    This is expected if only some rollouts are logged. The check skips steps that an evaluation
    overwrote, and runs with several batches per step, because TRL saves only the last batch.

    Trust the rollouts over the summary, and find out which of the two files was written last.
    """
    pairs = _pair_means(t)
    partial = _find_partly_saved(pairs, threshold)
    if len(partial) and pairs["run_id"].is_in(partial.implode()).all():
        raise Skipped("only the last batch of each step", "The summary covers all batches.")
    pairs = pairs.filter(~pl.col("run_id").is_in(partial.implode()))
    weights_are = dict(t["runs"].select("run_id", "weights_are").collect().iter_rows())
    reported, computed = pl.col("reported"), pl.col("computed")
    is_total = pl.col("name") == "reward"
    # Inferred weights are right only up to a common factor, so fit that factor first.
    scales = {
        run: _fit_scale(totals, threshold)
        for (run,), totals in pairs.filter(is_total).group_by("run_id")
        if weights_are[run] in ("inferred", "assumed")
    }
    scale = pl.col("run_id").replace_strict(scales, default=1.0, return_dtype=pl.Float64)
    factor = pl.when(is_total).then(scale).otherwise(1.0)
    figures = pairs.filter(factor != 0).with_columns(
        name=pl.col("name").str.strip_prefix("components."),
        computed=computed * factor,
        source_line=pl.lit(None, pl.Int64),
    )
    if figures.is_empty():
        remedy = "Keep metadata.json or trainer_state.json (logging_steps=1) beside the log."
        raise Skipped("no summary file to compare", remedy)
    wrong = figures.filter(~_is_close(reported, computed, threshold))
    detail = describe(
        "mean {} is {} in the summary, and {} in the rollouts",
        "name",
        short(reported),
        short(computed),
    )
    return Evidence(len(figures), list_evidence(wrong, detail, "name", reported, computed))


@summary_mismatch.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    names = list_some(found["name"].unique(maintain_order=True))
    return Wording(f"The trainer's summary and its rollouts disagree on the mean of {names}.")


def _pair_means(t: Tables) -> pl.DataFrame:
    """Pair each reported mean with the mean of the rollouts, for its step or for the whole run."""
    n, name = pl.col("n"), ("components." + pl.col("name")).fill_null("reward")
    rows = sum_rewards(t).filter(n > 0).with_columns(name=name)
    pooled = [pl.col("split").first(), ((pl.col("mean") * n).sum() / n.sum()).alias("computed")]
    whole = rows.filter(IS_TRAINING.all().over("run_id", "step")).drop_nulls("step")
    by_step = whole.group_by("run_id", "step", "name").agg(pooled)
    means = pl.concat([by_step, rows.group_by("run_id", "name").agg(pooled)], how="diagonal")
    reported = t["reported"].filter("per_step").rename({"value": "reported"})
    key = ["run_id", "step", "name"]
    return reported.join(means, key, nulls_equal=True, maintain_order="left").collect()


def _find_partly_saved(pairs: pl.DataFrame, tolerance: float) -> pl.Series:
    """The runs whose components disagree at most steps, which means that batches are missing."""
    differs = ~_is_close(pl.col("reported"), pl.col("computed"), tolerance)
    steps = pairs.filter(pl.col("name") != "reward").drop_nulls("step").group_by("run_id", "step")
    runs = steps.agg(differs=differs.any()).group_by("run_id").agg(pl.mean("differs"), pl.len())
    return runs.filter(pl.col("differs") > 0.5, pl.col("len") > 1)["run_id"]


def _is_close(first: pl.Expr, second: pl.Expr, tolerance: float) -> pl.Expr:
    return (first - second).abs() <= tolerance * pl.max_horizontal(1.0, first.abs(), second.abs())


def _fit_scale(totals: pl.DataFrame, tolerance: float) -> float:
    """The factor that turns most computed totals into the reported ones, or 0 if there is none."""
    reported, computed = pl.col("reported"), pl.col("computed")
    ratio = aggregate(totals.filter(computed != 0), (reported / computed).median()) or 1.0
    fits = (
        s
        for s in (1.0, ratio)
        if aggregate(totals, _is_close(reported, s * computed, tolerance).mean()) > 0.5
    )
    return next(fits, 0.0)
