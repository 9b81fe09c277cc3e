"""Group-relative advantages: one family of formulas, chosen by preset."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

import polars as pl

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._transforms.formulas import Stats, center, normalize, scale, siblings_std
from rlgroup_frames._transforms.frames import STEP_KEY, Frame, finite, optional, raw_score, solo
from rlgroup_frames._transforms.inputs import check_frame, check_score, put_back, set_aside
from rlgroup_frames._transforms.presets import Estimator, get_estimator
from rlgroup_frames._transforms.values import as_key


def advantages(
    rollouts: Frame, estimator: str = "verl/grpo", *, weights: Mapping[str, float] | None = None
) -> pl.LazyFrame:
    """Compute each rollout's advantage over its group, as a trainer would, in float64.

    Args:
        rollouts: A row per rollout, with `group_id` and `reward`. Each `run_id`, `split` and `step`
            is a batch of its own. Distinct steps stay apart, even if they are not integers.
            Presets that whiten over tokens read `response_tokens`, and count 1 where it is unknown.
        estimator: The name of a preset, such as `"verl/grpo"` or `"trl/dr-grpo"`.
        weights: Columns or reward components, each with its weight, whose sum replaces `reward`.
            A null, NaN or infinite one makes the reward missing, except that the TRL presets skip
            a null or NaN one. The GDPO presets normalize each one separately.

    Returns:
        The same rows, in order, plus `advantage`. A missing or non-finite reward makes it null for
        the whole group, or for the whole batch if the preset whitens. The TRL presets instead leave
        that rollout out and give it 0. A rollout with a null or NaN `group_id` is its own group.

    Raises:
        RlgroupError: A column is missing, misspelled (`Step`, `global_step`) or of the wrong type,
            the estimator is unknown, a weight is not a finite number, or no column or component
            has a weight's name.

    >>> rollouts = pl.DataFrame({"group_id": "g", "reward": [1.0, 0.0, 0.0, 0.0]})
    >>> advantages(rollouts, "verl/dr-grpo").collect()["advantage"].to_list()
    [0.75, -0.25, -0.25, -0.25]
    """
    rule = get_estimator(estimator)
    frame = check_frame(rollouts, ["group_id"], [*STEP_KEY, "response_tokens"])
    batch = [name for name in STEP_KEY if name in frame.collect_schema()]
    parts, part_weights = [], {}
    for index, (name, weight) in enumerate((weights or {"reward": 1.0}).items()):
        parts.append(check_score(frame, name).alias(f"_part_{index}"))
        part_weights[f"_part_{index}"] = _check_weight(name, weight)
    rows = set_aside(
        frame,
        *(as_key(frame, name) for name in [*batch, "group_id"]),
        *optional(frame, {"response_tokens": pl.Float64}),
        *parts,
    )
    result = estimate(
        rows.with_columns(_solo=solo()),
        rule,
        group=[*batch, "group_id", "_solo"],
        batch=batch,
        weights=part_weights,
    )
    return put_back(result, "advantage")


def _check_weight(name: str, weight: float) -> float:
    with suppress(TypeError, ValueError):
        if math.isfinite(float(weight)):
            return float(weight)
    raise RlgroupError(f"The weight of {name} must be a finite number.")


def estimate(
    frame: pl.LazyFrame,
    rule: Estimator,
    *,
    group: Sequence[str],
    batch: Sequence[str],
    weights: Mapping[str, float] | None = None,
) -> pl.LazyFrame:
    """Add `advantage`, and working columns such as `_centered` and `_scale`, which replay reads."""
    parts = [(raw_score(frame, name), float(w)) for name, w in (weights or {"reward": 1.0}).items()]
    if weights and not rule.per_component:
        parts = [(_weighted_sum(parts, rule), 1.0)]
    parts = [(finite(reward), weight) for reward, weight in parts]
    scored = _has_reward([reward for reward, _ in parts], rule)
    (tokens,) = optional(frame, {"response_tokens": pl.Float64})
    frame = frame.with_columns(advantage=pl.lit(0.0), _tokens=finite(tokens).fill_null(1.0))
    value, empty = pl.col("advantage"), pl.col("_tokens") == 0
    for reward, weight in parts:
        frame = _normalize(frame.with_columns(_reward=reward), rule, group, batch)
        frame = frame.with_columns(advantage=value + weight * pl.col("_term"))
    if rule.clip is not None:
        frame = frame.with_columns(value.clip(-rule.clip, rule.clip))
    zeroed = pl.when(empty & value.is_not_null()).then(0.0).otherwise(value).alias("advantage")
    if rule.zero_empty == "before":
        frame = frame.with_columns(zeroed)
    if rule.whiten != "none":
        frame = _whiten(frame.with_columns(advantage=pl.when(scored).then(value)), rule, batch)
    if rule.zero_empty == "after":
        frame = frame.with_columns(zeroed)
    return frame.with_columns(value.fill_null(0.0)) if rule.missing == "skipped" else frame


def _weighted_sum(parts: Sequence[tuple[pl.Expr, float]], rule: Estimator) -> pl.Expr:
    """TRL's `nansum` skips a null or NaN component, but not an infinite one."""
    terms = [(value * weight).fill_nan(None) for value, weight in parts]
    return pl.when(_has_reward(terms, rule)).then(pl.sum_horizontal(terms))


def _has_reward(values: Sequence[pl.Expr], rule: Estimator) -> pl.Expr:
    present = [value.is_not_null() for value in values]
    return pl.any_horizontal(present) if rule.missing == "skipped" else pl.all_horizontal(present)


def _over(value: pl.Expr, keys: Sequence[str]) -> pl.Expr:
    return value.over(keys) if keys else value


def _normalize(
    frame: pl.LazyFrame, rule: Estimator, group: Sequence[str], batch: Sequence[str]
) -> pl.LazyFrame:
    """Add `_term`, the normalized `_reward`."""
    reward, stats = pl.col("_reward"), Stats.in_columns("_")
    frame = frame.with_columns(value.over(group) for value in Stats.of(reward).named("_"))
    frame = frame.with_columns(stats.fix_rounding().named("_"))
    is_loo = rule.scale == "loo-std"
    other = siblings_std(reward, stats).over(group) if is_loo else _over(reward.std(), batch)
    frame = frame.with_columns(
        _centered=center(reward, stats, rule), _scale=scale(stats, rule, other)
    )
    return frame.with_columns(_term=normalize(pl.col("_centered"), pl.col("_scale"), stats, rule))


def _whiten(frame: pl.LazyFrame, rule: Estimator, batch: Sequence[str]) -> pl.LazyFrame:
    value, weight, gap = pl.col("advantage"), pl.col("_weight"), pl.col("_gap")
    size = _over(weight.sum(), batch)
    squares = _over((weight * gap**2).sum(), batch)
    sample_variance = squares / (size - 1).clip(lower_bound=1.0)
    divisor = {
        "tokens": (sample_variance + 1e-8).sqrt(),
        "tokens-floor": (squares / size).clip(lower_bound=1e-8).sqrt(),
        "rows": sample_variance.sqrt() + rule.epsilon_rows,
    }[rule.whiten]
    whitened = pl.when(divisor > 0).then(gap / divisor).otherwise(gap)
    if rule.missing == "voids":
        whitened = pl.when(_over(value.null_count(), batch) == 0).then(whitened)
    counts = pl.lit(1.0) if rule.whiten == "rows" else pl.col("_tokens")
    return (
        frame.with_columns(_weight=pl.when(value.is_not_null()).then(counts))
        .with_columns(
            _gap=pl.when(size > 0).then(value - _over((weight * value).sum(), batch) / size)
        )
        .with_columns(advantage=whitened)
    )
