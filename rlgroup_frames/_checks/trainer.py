"""Checks on the trainer itself: the order of its batches, and its own curves."""

import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped, Wording, check
from rlgroup_frames._checks.queries import aggregate, count_rows, describe, list_evidence, short
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._transforms.frames import GROUP_KEY, IS_TRAINING, PLACE
from rlgroup_frames._words import pluralize

# A step repeats an earlier one if this share of its prompts were last used at the same lag.
_SAME_BATCH = 0.8
# The lag may also vary by `_NEAR_STEPS`, if that holds for `_FEWEST_NEAR` steps in a row and is
# `_BEYOND_CHANCE` times as frequent as in a shuffled epoch.
_NEAR_STEPS, _FEWEST_NEAR, _BEYOND_CHANCE = 1, 3, 2
_FEWEST_REPLAYED = 10


@check("warning", "groups", needs={"coverage": ["prompt_key|task_id"], "group_facts": []})
def replayed_prompts(t: Tables, _: float) -> Evidence:
    """Training repeats the batches of earlier steps, in the same or nearly the same order. A
    reshuffled epoch does not count. If the same batches repeat in a cycle, it is only info.

    A run that resumes without its data loader's state trains twice on the start of its data, and
    may never reach the rest.

    This is expected if a second epoch is not shuffled. In the log, that looks the same as a resume.

    Save and restore the data loader's state with each checkpoint.
    """
    task, place = pl.coalesce("task_id", "prompt_key"), pl.col("place")
    groups = (
        t["group_facts"]
        .filter(IS_TRAINING, pl.col("step").is_not_null(), task.is_not_null())
        .select(*GROUP_KEY, *PLACE, task=pl.struct("data_source", task).hash())
        .with_columns(place=pl.col("step").rank("dense").over("run_id").cast(pl.Int64))
        .collect()
    )
    if groups["step"].n_unique() < 4:
        raise Skipped("too few steps to find repeated batches", "The check needs 4.")
    batch, lag = ["run_id", "place"], pl.col("lag")
    draws = groups.unique([*batch, "task"]).sort("place")
    draws = draws.with_columns(lag=place.diff().over("run_id", "task"), size=pl.len().over(batch))
    repeats = (
        _match_lags(draws)
        .sort(batch)
        .with_columns(stretch=(place - pl.int_range(pl.len())).over("run_id", "lag"))
    )
    stretch = ["run_id", "lag", "stretch"]
    is_long = (pl.len() > 1) & (pl.col("size").sum() >= _FEWEST_REPLAYED)
    repeats = repeats.with_columns(is_cycle=(pl.len() > lag).over(stretch)).filter(
        is_long.over(stretch)
    )
    steps = groups.unique(batch).select("run_id", earlier="place", earlier_step="step")
    repeats = repeats.with_columns(earlier=place - lag).join(steps, ["run_id", "earlier"])
    rows = groups.join(repeats, batch, maintain_order="left")
    detail = describe("the same batch as in step {}", "earlier_step")
    return Evidence(len(groups), list_evidence(rows, detail, "earlier_step", "is_cycle"))


def _match_lags(draws: pl.DataFrame) -> pl.DataFrame:
    """Find the steps whose prompts were all last used at the same lag, or nearly so."""
    batch, lag, share = ["run_id", "place"], pl.col("lag"), pl.col("share")
    # Trainers that update several times on one batch log it under neighboring steps.
    lags = draws.filter(lag > 1).group_by(*batch, "lag", "size").len("n")
    exact = lags.with_columns(share=pl.col("n") / pl.col("size")).filter(share >= _SAME_BATCH)
    shifts = pl.DataFrame({"shift": range(-_NEAR_STEPS, _NEAR_STEPS + 1)})
    # In a shuffled epoch, lags spread over about twice their median.
    is_rare = lag * _SAME_BATCH > _BEYOND_CHANCE * len(shifts)
    near = (
        lags.join(shifts, how="cross")
        .group_by(*batch, "size", lag=lag + pl.col("shift"))
        .agg(share=pl.col("n").sum() / pl.col("size").first())
        .filter(is_rare)
        .sort("place")
    )
    # If several lags fit a step, take the one that fits the most steps.
    fitting = near.filter(share >= _SAME_BATCH).with_columns(fit=share.sum().over("run_id", "lag"))
    best = fitting.sort("fit", "lag").unique(batch, keep="last").join(exact, batch, "anti")
    stretch = (pl.col("place") - pl.int_range(pl.len())).over("run_id", "lag")
    best = best.sort(batch).with_columns(stretch=stretch)
    best = best.filter(pl.len().over("run_id", "lag", "stretch") >= _FEWEST_NEAR)
    return pl.concat(rows.select(*batch, "lag", "size") for rows in (exact, best))


@replayed_prompts.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    step, earlier = found.sort("is_cycle", "step").select("step", "earlier_step").row(0)
    steps = pluralize(found.select("run_id", "step").n_unique(), "step")
    if found["is_cycle"].all():
        message = f"From step {step}, the same batches repeat in the same order."
        return Wording(message, "info", "Shuffle the data for each epoch.")
    return Wording(
        f"From step {step}, {steps} repeat the prompts from step {earlier} on.", onset_step=step
    )


@check(
    "warning",
    "steps",
    needs={"metrics": ["role"], "steps": []},
    threshold=(
        10,
        "the factor by which a metric must exceed its usual level, or fall below its start",
    ),
)
def unstable_update(t: Tables, threshold: float) -> Evidence:
    """The trainer's own metrics show instability. The entropy falls to a tenth of its starting
    value, or the KL exceeds both 0.5 and ten times its usual level, or the gradient norm spikes,
    drops to zero or is not finite.

    These signs often come just before a collapse, while the reward still looks fine.

    Entropy and gradients also fade once a task is solved. Such a run is not flagged.

    Lower the learning rate or clip gradients harder, and resume from before the first such step.
    """
    value, curve = pl.col("value"), ["run_id", "name"]
    solved = (
        t["steps"]
        .filter(IS_TRAINING)
        .select("run_id", "step", solved=pl.col("n_all_max") / pl.col("n_groups"))
    )
    rows = (
        t["metrics"]
        .filter(pl.col("role").is_in(["entropy", "kl", "grad_norm"]))
        .join(solved, ["run_id", "step"], "left", maintain_order="left")
        .with_columns(size=pl.when(value.is_finite()).then(value.abs()))
        .collect()
    )
    size, role = pl.col("size"), pl.col("role")
    # Flat batches have no gradient, so leave zeros out of the usual level.
    nonzero = pl.when(size > 0).then(size)
    usual = nonzero.shift().rolling_median(50, min_samples=5).over(curve)
    start, recent = size.head(5).median().over(curve), size.rolling_median(3).over(curve)
    is_learning = pl.col("solved").fill_null(0).rolling_mean(5, min_samples=1).over(curve) < 0.5
    zeros = (size == 0).cast(pl.Float64)
    is_dead = zeros.rolling_mean(9, min_samples=5, center=True).over(curve) > 0.7
    kind = (
        pl.when(size.is_null()).then(pl.lit("not finite"))
        .when(role == "entropy", pl.max_horizontal(size, recent) * threshold < start, is_learning)
        .then(pl.lit("collapsed"))
        .when(role == "kl", size > 0.5, size > threshold * usual).then(pl.lit("blown up"))
        .when(role == "grad_norm", size > threshold * usual).then(pl.lit("spiking"))
        .when(role == "grad_norm", size == 0, is_dead, is_learning).then(pl.lit("zero"))
    )  # fmt: skip
    level = pl.when(role == "entropy").then(start).otherwise(usual)
    found = (
        rows.with_columns(kind=kind, usual=level).drop_nulls("kind").sort("run_id", "step", "name")
    )
    earlier = (", from about " + short("usual")).fill_null("")
    detail = describe("{} is {}{}", "name", short("value"), earlier)
    total = count_rows(rows.lazy().unique(["run_id", "step"]))
    return Evidence(total, list_evidence(found, detail, "name", "kind", "value", "usual"))


@unstable_update.wording
def _(t: Tables, found: pl.DataFrame, threshold: float) -> Wording:
    kinds = found.group_by("name", "kind", maintain_order=True).agg(pl.min("step"), pl.len())
    parts = [
        f"{name} is {kind} from step {step}" if n > 1 else f"{name} is {kind} at step {step}"
        for name, kind, step, n in kinds.head(3).iter_rows()
    ]
    # Gradient clipping absorbs the odd spike.
    is_mild = (pl.col("kind") == "spiking") & (pl.col("value") < 3 * threshold * pl.col("usual"))
    is_minor = len(found) < 3 and aggregate(found, is_mild.all())
    count = found.select("run_id", "step").n_unique()
    return Wording(
        f"In the trainer's metrics, {'; '.join(parts)}.", "info" if is_minor else None, count=count
    )
