"""Whether a logged advantage is the expected one, allowing for how trainers compute and log."""

import polars as pl

from rlgroup_frames._transforms.advantages import estimate
from rlgroup_frames._transforms.presets import ESTIMATORS
from rlgroup_frames.schema._plan import Fit

# The gap between 1 and the next number, in float32 and in bfloat16.
_EPS32, _EPS_BFLOAT16 = 2.0**-23, 2.0**-7
_RELATIVE, _ABSOLUTE = 1e-3, 1e-5
# The largest epsilon that trainers add to a standard deviation.
_EPSILON = 1e-4


def mark_clipped(rows: pl.DataFrame) -> pl.DataFrame:
    """Add `_at_limit`: whether an advantage looks clipped, being round and its step's extreme."""
    logged = pl.col("logged_advantage")
    extreme = (logged == logged.max().over("step_number")) | (
        logged == logged.min().over("step_number")
    )
    is_round = ((logged * 10 - (logged * 10).round()).abs() < 1e-5) & (logged.abs() >= 1)
    return rows.with_columns(_at_limit=(extreme & is_round).fill_null(False))


def add_advantages(
    rows: pl.LazyFrame,
    estimator: str,
    weights: dict[str, float] | None,
    group: str = "group_number",
) -> pl.LazyFrame:
    """Add `advantage`. `reward` is already weighted; `weights` are for per-component presets."""
    rule = ESTIMATORS[estimator]
    weights = weights if rule.per_component else None
    return estimate(rows, rule, group=[group], batch=["step_number"], weights=weights)


def compare_advantages(rows: pl.LazyFrame, fit: Fit, group: str = "group_number") -> pl.LazyFrame:
    """Add `advantage`, `_error` and `_fits`. The last two are null if an advantage is missing."""
    rule = ESTIMATORS[fit.estimator]
    scaled = rows.with_columns(reward=pl.col("reward") * fit.scale)
    frame = add_advantages(scaled, fit.estimator, fit.weights, group)
    logged, expected = pl.col("logged_advantage"), pl.col("advantage")
    scale, centered = pl.col("_scale").abs(), pl.col("_centered").abs()
    low, high = pl.col("_reward_min"), pl.col("_reward_max")
    size = pl.max_horizontal(low.abs(), high.abs())
    # Sums of values such as 0, 0.5 and 1 are exact in float32; 0.35 is not.
    exact = (low == high) & (low * 1024 % 1 == 0)
    noise = pl.when(exact).then(0.0).otherwise(4 * _EPS32 * size)
    noise += 2 * fit.reward_rounding
    divided = scale > 0 if rule.at_zero != "divide" else pl.lit(True)
    divisor = pl.when(divided).then(scale + rule.epsilon).otherwise(1.0).clip(lower_bound=1e-12)
    other_epsilon = 0.0 if rule.scale == "none" else _EPSILON / divisor.clip(lower_bound=_EPSILON)
    tolerance = (
        _ABSOLUTE
        + fit.rounding
        + (_EPS_BFLOAT16 if fit.bfloat16 else _RELATIVE) * expected.abs().max().over(group)
        + noise * (1 + expected.abs()) / divisor
        + other_epsilon * expected.abs()
    )
    error = (logged - expected).abs()
    clipped = pl.col("_at_limit") & (expected / logged > 1)
    fits = (error <= tolerance) | clipped
    if rule.at_zero == "undivided":
        # NeMo RL takes the variance as E[r²] − E[r]² in float32, which loses small ones.
        dyadic = (low * 64 % 1 == 0) & (high * 64 % 1 == 0)
        lost = pl.when(dyadic & (scale == 0)).then(0.0).otherwise(8 * _EPS32 * size**2)
        least = (scale**2 - lost).clip(lower_bound=0.0).sqrt() + rule.epsilon
        most = (scale**2 + lost).sqrt() + rule.epsilon
        plausible = logged.abs().is_between(centered / most, centered / least) | pl.col("_at_limit")
        undivided = (scale**2 <= lost) & ((logged.abs() - centered).abs() <= _RELATIVE * centered)
        plausible &= logged.abs() <= centered / least
        fits |= (lost > 0) & (logged * expected > 0) & (plausible | undivided)
    known = logged.is_finite() & expected.is_not_null()
    return frame.with_columns(
        _error=pl.when(known & ~clipped).then(error), _fits=pl.when(known).then(fits)
    )
