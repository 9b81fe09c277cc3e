"""Find the preset that explains a sample of logged advantages."""

import math
import struct

import msgspec
import polars as pl

from rlgroup_frames._tables.replay.agreement import compare_advantages
from rlgroup_frames._tables.replay.causes import CAUSES, replay
from rlgroup_frames._transforms.frames import is_flat
from rlgroup_frames._transforms.presets import ESTIMATORS
from rlgroup_frames.schema._plan import Fit, Found

# These presets are searched for known faults even if they explain few groups.
_COMMON = ["verl/grpo", "verl/dr-grpo"]
# A preset that explains this share of the groups wins without a search for known faults.
_CLEAR_SHARE = 2 / 3
# A preset that explains less than this share may do so by chance.
_CHANCE_SHARE = 1 / 4
# Presets tie if their errors differ by no more than float32 rounding can.
_TIE_FACTOR, _TIE_MARGIN = 1.5, 2e-7


def find_best_fit(rows: pl.DataFrame, default: str | None, guesses: list[Fit]) -> Found | None:
    """The best of `guesses`, if it explains a whole step or, with known faults, half the groups.

    Groups that are flat and logged as 0 agree with every estimator, so they do not vote.
    """
    logged, reward = pl.col("logged_advantage"), pl.col("reward")
    flat = is_flat(reward.min().over("group_number"), reward.max().over("group_number"))
    rows = rows.with_columns(
        _mixed=~flat.fill_null(True),
        _votes=(~flat | (logged.abs().max().over("group_number") > 1e-5)).fill_null(False),
    )
    values = rows["logged_advantage"].drop_nulls().drop_nans().unique().to_list()
    precision = {"rounding": _infer_rounding(values), "bfloat16": _is_bfloat16(values)}
    rewards = rows["reward"].drop_nulls().drop_nans().unique().to_list()
    if len(rewards) > 20 and _infer_rounding(rewards) == precision["rounding"]:
        precision["reward_rounding"] = precision["rounding"]
    fits = [msgspec.structs.replace(fit, **precision) for fit in guesses]
    # Huge rewards overflow, which makes the error NaN.
    scores = {
        k: (n, of, math.inf if math.isnan(error) else error)
        for k, (n, of, error) in _score_fits(rows, fits).items()
    }
    trainer = (default or "").partition("/")[0]

    def preference(fit: Fit) -> tuple[bool, ...]:
        own = fit.estimator.partition("/")[0] == trainer
        return fit.scale != 1, fit.estimator != default, not own

    def equals(best: Fit) -> list[Fit]:
        explained, _, error = scores[id(best)]
        alike = [fit for fit in fits if scores[id(fit)][0] == explained]
        return sorted(
            (f for f in alike if scores[id(f)][2] <= _TIE_FACTOR * error + _TIE_MARGIN),
            key=preference,
        )

    ranked = sorted(fits, key=lambda fit: (-scores[id(fit)][0], scores[id(fit)][2]))
    tied = equals(ranked[0])
    explained, total, _ = scores[id(tied[0])]
    if explained < total * _CLEAR_SHARE:
        named = [fit for name in (default, *_COMMON) for fit in fits if fit.estimator == name]
        if explained > 0:
            # The first wins a tie, and a few groups can fit any preset by chance.
            named.insert(0 if explained >= total * _CHANCE_SHARE else len(named), tied[0])
        tried = list({id(fit): fit for fit in named}.values())
        if not tried:
            return None
        counts = [_count_accounted_for(rows, fit) for fit in tried]
        winner = tried[counts.index(max(counts))]
        if max(counts) < total / 2 or _is_only_rescaled(rows, winner):
            if not _fits_a_whole_step(rows, tied[0]):
                return None
            winner = tied[0]
        explained, total, _ = scores[id(winner)]
        tied = [winner, *(equals(winner) if explained else [])]
    others = dict.fromkeys(fit.estimator for fit in tied if fit.estimator != tied[0].estimator)
    return Found(tied[0], list(others), explained / total if total else 1.0)


def _score_fits(rows: pl.DataFrame, fits: list[Fit]) -> dict[int, tuple[int, int, float]]:
    """Per fit: the voting groups that it explains, those it can judge, and its mean error."""
    distinct = {(ESTIMATORS[fit.estimator], fit.scale): fit for fit in fits}
    queries = [
        compare_advantages(rows.lazy(), fit)
        .filter("_votes", pl.col("_fits").is_not_null())
        .group_by("group_number")
        .agg(pl.col("_fits").all(), pl.col("_error").mean(), pl.col("_mixed").first())
        .select(
            explained=pl.col("_fits").sum(),
            total=pl.len(),
            error=pl.col("_error").filter("_fits", "_mixed").mean().fill_null(0.0),
        )
        for fit in distinct.values()
    ]
    results = dict(zip(distinct, pl.collect_all(queries, engine="in-memory"), strict=True))
    return {id(fit): results[ESTIMATORS[fit.estimator], fit.scale].row(0) for fit in fits}


def _count_accounted_for(rows: pl.DataFrame, fit: Fit) -> int:
    verdicts = replay(rows, fit)[1].join(rows.filter("_votes"), "group_number", "semi")
    return len(verdicts.filter(pl.col("explained") | pl.col("cause").is_in(list(CAUSES))))


def _is_only_rescaled(rows: pl.DataFrame, fit: Fit) -> bool:
    """Whether the groups that the fit misses differ from it only by a scale factor each.

    If so, the trainer's estimator has no preset. With few distinct rewards, that can look like a
    known fault.
    """
    logged, expected = pl.col("logged_advantage"), pl.col("advantage")
    missed = (
        compare_advantages(rows.lazy(), fit)
        .filter("_votes", ~pl.col("_fits").all().over("group_number"))
        .group_by("group_number")
        .agg(
            rescaled=((logged * expected > 0) | (expected.abs() < 1e-3)).all()
            & (logged.sum().abs() < 1e-2 * logged.abs().sum())
            & pl.col("_mixed").first()
        )
        .collect()["rescaled"]
    )
    return len(missed) >= 8 and missed.sum() >= 0.9 * len(missed)


def _fits_a_whole_step(rows: pl.DataFrame, fit: Fit) -> bool:
    """Whether some step fits, with too many groups and values for that to be chance."""
    values = pl.col("logged_advantage").abs().round(3).n_unique()
    whole = pl.col("_fits").all() & (pl.col("group_number").n_unique() >= 4) & (values >= 3)
    steps = (
        compare_advantages(rows.lazy(), fit)
        .filter("_votes")
        .group_by("step_number")
        .agg(whole=whole)
    )
    return bool(steps.collect()["whole"].any())


def _infer_rounding(values: list[float]) -> float:
    """The largest error that rounding in the log can have caused. 0 if it does not round."""
    # Values such as 0.25 are round by nature, and say nothing about the log's precision.
    if all(value * 64 % 1 == 0 for value in values):
        return 0.0
    places = next((n for n in range(2, 6) if all(round(v, n) == v for v in values)), None)
    return 0.5 * 10.0**-places if places else 0.0


def _is_bfloat16(values: list[float]) -> bool:
    finite = [value for value in values if abs(value) < 1e38]
    packed = struct.pack(f"<{len(finite)}f", *finite)
    return not any(packed[::4] + packed[1::4]) and any(value * 16 % 1 for value in finite)
