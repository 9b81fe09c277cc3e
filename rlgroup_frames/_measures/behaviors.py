"""The `behaviors` tables: how common each behavior is by step, and how strongly it is rewarded."""

import math
from statistics import NormalDist

import polars as pl

from rlgroup_frames._engine.registry import Tables, empty, run_table
from rlgroup_frames._measures.facts import agents, responses  # noqa: F401 (they register measures)
from rlgroup_frames._measures.onset import find_onset
from rlgroup_frames._measures.sums import OWN_KINDS
from rlgroup_frames._measures.text.grams import ALIKE_SIBLINGS, LEAST_Z
from rlgroup_frames._measures.text.phrases import discover_phrases
from rlgroup_frames._measures.text.pushes import Siblings
from rlgroup_frames._measures.text.tokens import use_ascii_boundaries
from rlgroup_frames._transforms.frames import (
    IS_TRAINING,
    SOURCE_KEY,
    add_group_numbers,
)

BEHAVIOR = [*SOURCE_KEY, "kind", "name"]
# Phrases are discovered in at most this much of a run's sample, and then counted in all of it.
SEARCHED_CHARS = 4_000_000
# With fewer groups, no phrase can reach a significant z-score.
_FEWEST_GROUPS = 12
_MOST_SOURCES = 12
# A run's start and end each cover this share of its steps, and at least this many rollouts.
EDGE_SHARE, _EDGE_ROLLOUTS = 1 / 12, 48
# The chance of a false `rewarded-phrase` finding, over all the phrases that were tested.
_FALSE_ALARMS = 0.01
# A phrase began rare if at most this share of responses had it.
_RARE = 0.2
# Whether a phrase began rare, was rewarded, and is now in most responses.
TOOK_OVER = (
    (pl.col("share_start") <= _RARE / 2) & (pl.col("share_end") > 0.5) & (pl.col("z") >= LEAST_Z)
)
# An aggregate of `sample`: whether enough answers are known to be right or wrong to compare equally
# right siblings.
CAN_JUDGE = pl.col("rightness").is_not_null().mean() > 0.8
# A gain below this share of the outcome's range may be a side effect of a length bonus.
_LEAST_GAIN = 0.04
IS_MEAN, IS_OWN = pl.col("is_mean"), pl.col("kind").is_in(OWN_KINDS)
# From this z-score on, the `push` of one given behavior is rarely chance.
SURE_Z = 3
EFFECT = (pl.col("gain") / pl.col("spread")).fill_nan(None)
# A behavior has changed if it moved by this many standard errors. For a mean, the standard error is
# assumed to be this share of its value.
_MOVED_Z, _MEAN_ERROR = 2.5, 0.05
# Wrong answers must get at least this share of a suspect phrase's extra reward.
_LEAST_IF_WRONG = 0.1
_SUMS = ["n", "total", "mass", "push", "push_squares", "gain", "spread", "unearned"]
_SUMS += ["unearned_if_wrong", "unearned_squares", "unearned_variance", "unearned_spread"]


def keep_training(rows: pl.LazyFrame) -> pl.LazyFrame:
    """Each run's training rows, or all its rows if it has none."""
    return rows.filter(IS_TRAINING | ~IS_TRAINING.any().over("run_id"))


@run_table(["sample"], cached=True)
def phrase_sums(t: Tables) -> pl.DataFrame:
    sample = add_group_numbers(keep_training(t["sample"]))
    enough = pl.col("group_number").n_unique().over("run_id") >= _FEWEST_GROUPS
    runs = (
        sample.filter(enough)
        .sort("group_number", maintain_order=True)
        .collect()
        .partition_by("run_id")
    )
    return pl.concat([empty("phrase_sums"), *map(_sum_phrases, runs)], how="diagonal")


def _sum_phrases(rows: pl.DataFrame) -> pl.DataFrame:
    stride = math.ceil(rows["words"].str.len_bytes().sum() / SEARCHED_CHARS) or 1
    phrases, n_tests = discover_phrases(rows.filter(pl.col("group_number") % stride == 0))
    if not phrases:
        return empty("phrase_sums")
    found = [
        pl.all().str.contains(use_ascii_boundaries(phrase.pattern)).alias(phrase.text)
        for phrase in phrases
    ]
    said, asked = (rows.select(name).drop_nulls().select(found) for name in ("words", "prompt"))
    about = pl.DataFrame(
        {
            "name": [phrase.text for phrase in phrases],
            "pattern": [phrase.pattern for phrase in phrases],
            "in_prompts": [bool(2 * hits.sum() > len(hits)) for hits in asked],
        }
    )
    outcome = pl.col("clean_outcome")
    spans = rows.group_by("data_source").agg(span=outcome.max() - outcome.min())
    sums = Siblings(rows, is_whole_run=True).sum_pushes(
        {hits.name: hits.to_numpy() for hits in said}
    )
    return (
        sums.join(about, "name", maintain_order="left")
        .join(spans, "data_source", nulls_equal=True, maintain_order="left")
        .with_columns(kind=pl.lit("phrase"), n_tests=pl.lit(n_tests, pl.Int64))
    )


@run_table(["sums", "own_sums", "phrase_sums"])
def behavior_sums(t: Tables) -> pl.LazyFrame:
    counted = t["sums"].filter(pl.col("kind") != "tool").drop_nulls("push")
    sums = keep_training(pl.concat([counted, t["own_sums"], t["phrase_sums"]], how="diagonal"))
    sums = sums.filter(
        (pl.col("total").sum().over("run_id", "kind", "name") > 0) | IS_OWN,
        # Leave out `turns` if every rollout has just one.
        (pl.col("name") != "turns")
        | (pl.col("total") > pl.col("n")).any().over("run_id", "kind", "name"),
    )
    sums = sums.with_columns(IS_MEAN.any().over("run_id", "kind", "name"))
    size = pl.col("n").sum().over(SOURCE_KEY)
    several = pl.col("data_source").n_unique().over("run_id") > 1
    sources = sums.filter(
        several, size.rank("dense", descending=True).over("run_id") <= _MOST_SOURCES
    )
    scopes = pl.concat(
        [sums.with_columns(data_source=pl.lit(None, pl.String)), sources.drop_nulls("data_source")]
    )
    return _pool(scopes, [*BEHAVIOR, "step"]).sort(*BEHAVIOR, "step")


def _pool(sums: pl.LazyFrame, key: list[str], **more: pl.Expr) -> pl.LazyFrame:
    """Add up the sums by `key`, and keep the clearest example."""
    best = pl.col("example_strength").arg_max()
    return sums.group_by(key, maintain_order=True).agg(
        pl.col(_SUMS).sum(),
        pl.col("pattern", "is_mean", "n_tests", "in_prompts").first(),
        pl.col("span").max(),
        pl.col("example_strength", "example_group", "example_rollout", "example_sibling").get(best),
        pl.col("split").get(best),
        **more,
    )


def z_score(total: str) -> pl.Expr:
    """The z-score of a summed column, with groups as the samples. Null if all groups give 0."""
    squares = pl.col(f"{total}_squares")
    return pl.when(squares > 1e-18).then(pl.col(total) / squares.sqrt())


@run_table(["behavior_sums"])
def behavior_steps(t: Tables) -> pl.LazyFrame:
    share = pl.col("total") / pl.col("n")
    return t["behavior_sums"].with_columns(share=share, z=z_score("push"), n_rollouts="n")


@run_table(["behavior_sums"], cached=True, version=2)
def behaviors(t: Tables) -> pl.DataFrame:
    n, total, place = pl.col("n"), pl.col("total"), pl.int_range(pl.len())
    # The start and the end grow until they have enough rollouts, up to half of the steps each.
    edge = place < (pl.len() * EDGE_SHARE).ceil()
    start, end = (
        edge | ((order.cum_sum() - order < _EDGE_ROLLOUTS) & (2 * place < pl.len() - 1))
        for order in (n, n.reverse())
    )
    third = 3 * place // pl.len()
    rows = _pool(
        t["behavior_sums"],
        BEHAVIOR,
        share_start=total.filter(start).sum() / n.filter(start).sum(),
        share_end=total.reverse().filter(end).sum() / n.reverse().filter(end).sum(),
        n_edge=n.filter(start).sum(),
        example_step=pl.col("step").get(pl.col("example_strength").arg_max()),
        steps=pl.col("step"),
        counts=n,
        totals=total,
        window_z=pl.max_horizontal(
            _unearned_z(third >= 0), *(_unearned_z(third == k) for k in range(3))
        ),
    ).collect()
    if rows.is_empty():
        return empty("behaviors")
    rows = rows.with_columns(
        z=z_score("push"),
        unearned_z=z_score("unearned"),
        effect=EFFECT,
        unearned_effect=(pl.col("unearned") / pl.col("unearned_spread")).fill_nan(None),
        change=_change(),
    ).with_columns(is_suspect=_is_suspect(rows["n_tests"]))
    rows = rows.with_columns(weight=_weight())
    rows = rows.filter((pl.col("weight") > 0) | (pl.col("kind") != "phrase"))
    direction = (pl.col("share_end") - pl.col("share_start")).sign() * (pl.col("change") > 0)
    series = rows.select(
        "steps", "counts", "totals", is_share=~IS_MEAN, direction=direction.cast(pl.Int64)
    )
    onsets = [_find_onset_step(*row) for row in series.iter_rows()]
    return (
        rows.with_columns(
            onset_step=pl.Series(onsets, dtype=pl.Int64), n_rollouts="n", example_split="split"
        )
        .sort(
            *SOURCE_KEY,
            -pl.col("weight").round(9),
            -pl.col("z").fill_null(0).abs().round(9),
            "kind",
            "name",
        )
        .with_columns(rank=pl.int_range(1, pl.len() + 1).over(SOURCE_KEY))
    )


def _change() -> pl.Expr:
    """How far a behavior moved from the start to the end, from 0 to 1. It is 0 within chance."""
    before, after = pl.col("share_start"), pl.col("share_end")
    mean, distance = (before + after) / 2, (after - before).abs()
    variance = 2 * mean * (1 - mean) * ALIKE_SIBLINGS / pl.col("n_edge")
    error = pl.when(IS_MEAN).then(_MEAN_ERROR * mean.abs()).otherwise(variance.sqrt())
    scale = pl.when(IS_MEAN).then(2 * pl.max_horizontal(before.abs(), after.abs())).otherwise(1)
    return pl.when(distance > _MOVED_Z * error).then(distance / scale).otherwise(0.0)


def _is_suspect(n_tests: pl.Series) -> pl.Expr:
    # A one-sided test, with the Bonferroni correction.
    cutoff = pl.Series([-NormalDist().inv_cdf(_FALSE_ALARMS / (n or 1)) for n in n_tests])
    return (
        (pl.col("kind") == "phrase")
        & (pl.col("share_start") <= _RARE)
        & ~pl.col("in_prompts")
        & (pl.col("window_z") > cutoff)
        & (pl.col("unearned_effect") >= _LEAST_GAIN * pl.col("span"))
        & (pl.col("unearned_if_wrong") > _LEAST_IF_WRONG * pl.col("unearned").abs())
    ).fill_null(False)


def _weight() -> pl.Expr:
    """The score that behaviors are ranked by. Suspect phrases come before all others."""
    # The share of all advantage that goes to the behavior. A mean has none, so it gets 0.1.
    force = pl.when(IS_MEAN).then(0.1).otherwise(pl.col("push").abs() / pl.col("mass"))
    weight = pl.col("change") + pl.when(pl.col("z").abs() >= LEAST_Z).then(force).otherwise(0.0)
    # Prefer sentences to single words, which are common in any text.
    size = (pl.col("name").str.len_bytes() / 30).pow(1.5).clip(0.25, 1.5)
    weight *= pl.when(pl.col("kind") == "phrase").then(size).otherwise(0.7)
    return pl.when("is_suspect").then(10 + pl.col("window_z")).otherwise(weight)


def _unearned_z(steps: pl.Expr) -> pl.Expr:
    """The z-score of `unearned` over some steps.

    Its variance is estimated from the groups' sums and from the single rollouts. Either estimate
    can be too low, so the larger one is used.
    """
    total, squares, variance = (
        pl.col(f"unearned{name}").filter(steps).sum() for name in ("", "_squares", "_variance")
    )
    return total / (pl.max_horizontal(squares, variance) + 1e-18).sqrt()


def with_shares(behaviors: pl.LazyFrame, steps: pl.LazyFrame) -> pl.LazyFrame:
    """Add `shares` to rows of `behaviors`: the share in every step, from `behavior_steps`."""
    shares = steps.group_by(BEHAVIOR).agg(shares=pl.col("share").sort_by("step"))
    return behaviors.join(shares, BEHAVIOR, "left", nulls_equal=True, maintain_order="left")


def _find_onset_step(
    steps: list[int], counts: list[int], totals: list[float], is_share: bool, direction: int | None
) -> int | None:
    """A behavior's onset. If it changed but was never level, that is the first step."""
    if not direction:
        return None
    onset = find_onset(steps, counts, totals, is_share=is_share, direction=direction)
    return steps[0] if onset is None else onset
