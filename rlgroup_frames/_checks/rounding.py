"""The check on advantages that come from float32 rounding alone."""

import math
import struct
from functools import cache

import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped, Wording, check
from rlgroup_frames._checks.queries import height, listing, one, short, whole_groups, worded
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._settings import Severity
from rlgroup_frames._tables.runs import in_runs
from rlgroup_frames._transforms.frames import IS_TRAINING, TOLERANCE
from rlgroup_frames._transforms.groups import FLAT
from rlgroup_frames._transforms.presets import ESTIMATORS
from rlgroup_frames._words import listed

_ERROR_FACTOR = 50
_EPSILONS = {rule.epsilon for rule in ESTIMATORS.values() if rule.epsilon}


@check(
    "warning",
    "groups",
    needs={"group_facts": []},
    threshold=(0.01, "the advantage from which it is a warning; 50 times that is an error"),
)
def rounding_noise_advantage(t: Tables, _: float) -> Evidence:
    """Flat groups with a nonzero advantage. In float32 the mean of seven rewards of 0.35 is not
    0.35, and dividing by a deviation near zero magnifies the difference. Where the log has no
    advantages, the trainer's float32 arithmetic is simulated. Logged ones count only if such
    arithmetic gives them, in most of the run's flat groups that have one.

    Such a group passes a `std > 0` filter, and all its rollouts are pushed one way for no reason.

    When the value is tiny, as with TRL's epsilon of 1e-4. The severity follows its size.

    Treat a group as flat when max − min is near 0, and give it advantage 0.
    """
    unlogged = {run: ESTIMATORS[name] for run, name in _without_advantages(t).iter_rows()}
    groups = whole_groups(t).filter(
        pl.col("n_scored") > 1,
        pl.col("explained").is_not_null() | (pl.col("run_id").is_in(list(unlogged)) & IS_TRAINING),
    )
    if not (total := height(groups)):
        raise Skipped("no training group to replay", "It takes groups of two or more rewards.")
    flat, case = groups.filter(pl.col("signal").is_in(FLAT)), ["run_id", "reward_min", "n_scored"]
    cases = flat.select(case).unique().collect()
    simulated = [
        (run, value, n, float32_noise(value, n, rule.epsilon))
        for run, value, n in cases.iter_rows()
        if (rule := unlogged.get(run)) and rule.scale == "std" and rule.at_zero == "divide"
    ]
    noise = pl.LazyFrame(simulated, dict(cases.schema) | {"simulated": pl.Float64}, orient="row")
    logged = flat.filter(pl.col("max_logged") > 0, pl.col("max_error") > TOLERANCE).collect()
    figures = logged.select("max_error", "reward_min", "n_scored").iter_rows()
    fits = pl.lit(pl.Series([_is_rounding(*row) for row in figures], dtype=pl.Boolean))
    # Another cause, such as a baseline shared between groups, gives a fitting value now and then.
    seen = logged.with_columns(fits=fits).filter("fits", pl.mean("fits").over("run_id") > 0.5)
    unseen = flat.join(noise, case, maintain_order="left").filter(pl.col("simulated") > TOLERANCE)
    noisy = pl.concat([seen.lazy(), unseen], how="diagonal").with_columns(
        advantage=pl.coalesce("simulated", "max_error")
    )
    detail = worded(
        "{} rewards of {} give {}", "n_scored", short("reward_mean"), short("advantage")
    )
    return Evidence(total, listing(noisy, detail, "advantage", pl.col("simulated").is_not_null()))


@rounding_noise_advantage.wording
def _(t: Tables, found: pl.DataFrame, threshold: float) -> Wording:
    sure = found.filter(~pl.col("simulated") | in_runs(t, pl.col("estimator_is_known")))
    worst, top = (one(rows, pl.col("advantage").max().fill_null(0)) for rows in (sure, found))
    severity: Severity = "info"
    if worst >= threshold:
        severity = "warning" if worst < _ERROR_FACTOR * threshold else "error"
    message = f"Float32 rounding gave flat groups advantages of up to {top:.2g}."
    if found["simulated"].any():
        names = listed(_without_advantages(t)["estimator"].unique().sort())
        message = f"Under {names}, simulated float32 rounding gives advantages of up to {top:.2g}."
    return Wording(message, severity)


def _without_advantages(t: Tables) -> pl.DataFrame:
    logging = t["coverage"].filter(pl.col("name") == "logged_advantage", pl.col("n") > 0)
    return t["runs"].join(logging, "run_id", "anti").select("run_id", "estimator").collect()


@cache
def float32_noise(value: float, n: int, epsilon: float) -> float:
    """The size of the advantage of n equal rewards. Sums run in eight lanes, as on a CPU.

    >>> round(float32_noise(0.35, 7, 1e-6), 3), float32_noise(0.5, 7, 1e-6)
    (0.029, 0.0)
    """
    gap = _miss_mean(value, n)
    return float(gap / (gap * (n / (n - 1)) ** 0.5 + epsilon))


@cache
def _is_rounding(advantage: float, value: float, n: int) -> bool:
    """Whether some trainer's float32 arithmetic gives n equal rewards this advantage."""
    if value * 1024 % 1 == 0:
        return False  # sums of such values are exact
    # In another order of summing, as on a GPU, the mean misses by one or two of its last bits.
    bit = 2.0 ** (math.frexp(value)[1] - 24)
    return any(
        math.isclose(advantage, gap / (gap * spread + epsilon), rel_tol=0.02, abs_tol=5e-5)
        for gap in {bit, 2 * bit, _miss_mean(value, n) or bit}
        # The deviation is taken exactly, or around the rounded mean over n or n − 1.
        for spread in (0, 1, (n / (n - 1)) ** 0.5)
        for epsilon in _EPSILONS
    )


def _miss_mean(value: float, n: int) -> float:
    """By how much the float32 mean of n equal values misses them."""
    if abs(value) * n > 1e38:
        return 0.0
    value, lane, total = _single(value), 0.0, 0.0
    for _ in range(n // 8):
        lane = _single(lane + value)
    for term in [value] * (n % 8) + [lane] * 8:
        total = _single(total + term)
    return abs(value - _single(total / n))


def _single(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])
