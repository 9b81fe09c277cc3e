"""What a run teaches: phrases, traits and the user's own, with their share and push by step."""

import math
from statistics import NormalDist

import polars as pl

from rlgroup_frames._engine.registry import Tables, empty, run_table
from rlgroup_frames._measures.facts import agents, responses  # noqa: F401 (they declare traits)
from rlgroup_frames._measures.onset import find_onset
from rlgroup_frames._measures.sums import OWN_KINDS
from rlgroup_frames._measures.text.grams import ALIKE_SIBLINGS, LEAST_Z
from rlgroup_frames._measures.text.phrases import discovered
from rlgroup_frames._measures.text.pushes import Siblings
from rlgroup_frames._measures.text.tokens import fast
from rlgroup_frames._transforms.frames import (
    IS_TRAINING,
    SOURCE_KEY,
    numbered,
)

BEHAVIOR = [*SOURCE_KEY, "kind", "name"]
# Phrases are looked for in at most this much of a run's sample, and then counted in all of it.
SEARCHED_CHARS = 4_000_000
# Fewer groups than this cannot give any phrase a z-score that counts.
_FEWEST_GROUPS = 12
_MOST_SOURCES = 12
# The start and the end of a run are each this share of its steps, and have this many rollouts.
EDGE_SHARE, _EDGE_ROLLOUTS = 1 / 12, 48
# The chance of a false `rewarded-phrase`, over all the phrases that were tried.
_FALSE_ALARMS = 0.01
# A phrase began rare if at most this share of responses had it.
RARE = 0.2
# Whether a phrase began rare, was pushed, and is now in most responses.
TOOK_OVER = (
    (pl.col("share_start") <= RARE / 2) & (pl.col("share_end") > 0.5) & (pl.col("z") >= LEAST_Z)
)
# An aggregate of `sample`: whether its answers can show that a phrase's pay is earned.
CAN_JUDGE = pl.col("rightness").is_not_null().mean() > 0.8
# Pay below this share of the outcome's range is no more than a length bonus leaves behind.
_LEAST_PAY = 0.04
IS_MEAN, IS_OWN = pl.col("is_mean"), pl.col("kind").is_in(OWN_KINDS)
# A push of a single behavior is seldom chance from this z-score on.
SURE_Z = 3
EFFECT = (pl.col("gain") / pl.col("spread")).fill_nan(None)
# A share has moved if it did so by this many standard errors. A mean is taken to be this unsure.
_MOVED_Z, _MEAN_ERROR = 2.5, 0.05
# Of a suspect phrase's unearned pay, at least this share goes to wrong answers.
_LEAST_IF_WRONG = 0.1
_SUMS = ["n", "total", "mass", "push", "push_squares", "gain", "spread", "unearned"]
_SUMS += ["unearned_if_wrong", "unearned_squares", "unearned_variance", "unearned_spread"]


def trained(rows: pl.LazyFrame) -> pl.LazyFrame:
    """Each run's training rows, or all its rows if it has none."""
    return rows.filter(IS_TRAINING | ~IS_TRAINING.any().over("run_id"))


@run_table(["sample"], cached=True)
def phrase_sums(t: Tables) -> pl.DataFrame:
    sample = numbered(trained(t["sample"]))
    enough = pl.col("group_number").n_unique().over("run_id") >= _FEWEST_GROUPS
    runs = (
        sample.filter(enough)
        .sort("group_number", maintain_order=True)
        .collect()
        .partition_by("run_id")
    )
    return pl.concat([empty("phrase_sums"), *map(_phrase_sums, runs)], how="diagonal")


def _phrase_sums(rows: pl.DataFrame) -> pl.DataFrame:
    stride = math.ceil(rows["words"].str.len_bytes().sum() / SEARCHED_CHARS) or 1
    phrases, n_tests = discovered(rows.filter(pl.col("group_number") % stride == 0))
    if not phrases:
        return empty("phrase_sums")
    found = [pl.all().str.contains(fast(phrase.pattern)).alias(phrase.text) for phrase in phrases]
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
    sums = Siblings(rows, is_whole_run=True).sums({hits.name: hits.to_numpy() for hits in said})
    return (
        sums.join(about, "name", maintain_order="left")
        .join(spans, "data_source", nulls_equal=True, maintain_order="left")
        .with_columns(kind=pl.lit("phrase"), n_tests=pl.lit(n_tests, pl.Int64))
    )


@run_table(["sums", "own_sums", "phrase_sums"])
def behavior_sums(t: Tables) -> pl.LazyFrame:
    counted = t["sums"].filter(pl.col("kind") != "tool").drop_nulls("push")
    sums = trained(pl.concat([counted, t["own_sums"], t["phrase_sums"]], how="diagonal"))
    sums = sums.filter(
        (pl.col("total").sum().over("run_id", "kind", "name") > 0) | IS_OWN,
        # One turn each is nothing to follow.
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
    return _pooled(scopes, [*BEHAVIOR, "step"]).sort(*BEHAVIOR, "step")


def _pooled(sums: pl.LazyFrame, key: list[str], **more: pl.Expr) -> pl.LazyFrame:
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
    """A column of sums over the root of its groups' squares. Null where no group adds to it."""
    squares = pl.col(f"{total}_squares")
    return pl.when(squares > 1e-18).then(pl.col(total) / squares.sqrt())


@run_table(["behavior_sums"])
def behavior_steps(t: Tables) -> pl.LazyFrame:
    share = pl.col("total") / pl.col("n")
    return t["behavior_sums"].with_columns(share=share, z=z_score("push"), n_rollouts="n")


@run_table(["behavior_sums"], cached=True, version=2)
def behaviors(t: Tables) -> pl.DataFrame:
    n, total, place = pl.col("n"), pl.col("total"), pl.int_range(pl.len())
    # An edge takes further steps until it has enough rollouts, but never more than half of them.
    edge = place < (pl.len() * EDGE_SHARE).ceil()
    start, end = (
        edge | ((order.cum_sum() - order < _EDGE_ROLLOUTS) & (2 * place < pl.len() - 1))
        for order in (n, n.reverse())
    )
    third = 3 * place // pl.len()
    rows = _pooled(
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
    way = (pl.col("share_end") - pl.col("share_start")).sign() * (pl.col("change") > 0)
    series = rows.select("steps", "counts", "totals", is_share=~IS_MEAN, way=way.cast(pl.Int64))
    onsets = [_date(*row) for row in series.iter_rows()]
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
    """How far a behavior moved from the start to the end, from 0 to 1. Chance counts as 0."""
    before, after = pl.col("share_start"), pl.col("share_end")
    mean, distance = (before + after) / 2, (after - before).abs()
    variance = 2 * mean * (1 - mean) * ALIKE_SIBLINGS / pl.col("n_edge")
    error = pl.when(IS_MEAN).then(_MEAN_ERROR * mean.abs()).otherwise(variance.sqrt())
    scale = pl.when(IS_MEAN).then(2 * pl.max_horizontal(before.abs(), after.abs())).otherwise(1)
    return pl.when(distance > _MOVED_Z * error).then(distance / scale).otherwise(0.0)


def _is_suspect(n_tests: pl.Series) -> pl.Expr:
    # One-sided, by Bonferroni's rule.
    cutoff = pl.Series([-NormalDist().inv_cdf(_FALSE_ALARMS / (n or 1)) for n in n_tests])
    return (
        (pl.col("kind") == "phrase")
        & (pl.col("share_start") <= RARE)
        & ~pl.col("in_prompts")
        & (pl.col("window_z") > cutoff)
        & (pl.col("unearned_effect") >= _LEAST_PAY * pl.col("span"))
        & (pl.col("unearned_if_wrong") > _LEAST_IF_WRONG * pl.col("unearned").abs())
    ).fill_null(False)


def _weight() -> pl.Expr:
    """What behaviors are ranked by. Suspect phrases come before all others."""
    # The share of all advantage that goes to it. A mean has no such share, so it gets a usual one.
    force = pl.when(IS_MEAN).then(0.1).otherwise(pl.col("push").abs() / pl.col("mass"))
    weight = pl.col("change") + pl.when(pl.col("z").abs() >= LEAST_Z).then(force).otherwise(0.0)
    # A sentence says more than a lone word, which is common by nature.
    size = (pl.col("name").str.len_bytes() / 30).pow(1.5).clip(0.25, 1.5)
    weight *= pl.when(pl.col("kind") == "phrase").then(size).otherwise(0.7)
    return pl.when("is_suspect").then(10 + pl.col("window_z")).otherwise(weight)


def _unearned_z(steps: pl.Expr) -> pl.Expr:
    """The smaller of two z-scores. Each is too high where the other one is not."""
    total, squares, variance = (
        pl.col(f"unearned{name}").filter(steps).sum() for name in ("", "_squares", "_variance")
    )
    return total / (pl.max_horizontal(squares, variance) + 1e-18).sqrt()


def with_shares(behaviors: pl.LazyFrame, steps: pl.LazyFrame) -> pl.LazyFrame:
    """Add `shares` to rows of `behaviors`: the share in every step, from `behavior_steps`."""
    shares = steps.group_by(BEHAVIOR).agg(shares=pl.col("share").sort_by("step"))
    return behaviors.join(shares, BEHAVIOR, "left", nulls_equal=True, maintain_order="left")


def _date(
    steps: list[int], counts: list[int], totals: list[float], is_share: bool, way: int | None
) -> int | None:
    """What has moved, but never left a first level, has been moving from the first step."""
    if not way:
        return None
    onset = find_onset(steps, counts, totals, is_share=is_share, direction=way)
    return steps[0] if onset is None else onset
