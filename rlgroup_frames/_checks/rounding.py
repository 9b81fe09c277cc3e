"""The check on advantages that come from float32 rounding alone."""

import math
import struct
from functools import cache

import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped, Wording, check
from rlgroup_frames._checks.queries import (
    aggregate,
    count_rows,
    describe,
    list_evidence,
    select_whole_groups,
    short,
)
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._settings import Severity
from rlgroup_frames._tables.runs import is_in_runs
from rlgroup_frames._transforms.frames import IS_TRAINING, TOLERANCE
from rlgroup_frames._transforms.groups import FLAT
from rlgroup_frames._transforms.presets import ESTIMATORS
from rlgroup_frames._words import list_some

_ERROR_FACTOR = 50
_EPSILONS = {rule.epsilon for rule in ESTIMATORS.values() if rule.epsilon}


@check(
    "warning",
    "groups",
    needs={"group_facts": []},
    threshold=(0.01, "it warns from this advantage, and is an error from 50 times as much"),
)
def rounding_noise_advantage(t: Tables, _: float) -> Evidence:
    """A flat group has a nonzero advantage because of float32 rounding. For example, the float32
    mean of seven rewards of 0.35 is not exactly 0.35, and dividing by a standard deviation near
    zero magnifies the difference. Logged advantages count only if rounding explains most of those
    in the run's flat groups. If none are logged, the check simulates the trainer's arithmetic.

    Such a group passes a `std > 0` filter, and all its rollouts are rewarded or penalized for no
    reason.

    A tiny advantage does no harm, as with TRL's epsilon of 1e-4. The severity depends on its size.

    Treat a group as flat when max − min is near 0, and give it advantage 0.
    """
    unlogged = {run: ESTIMATORS[name] for run, name in _list_runs_without_advantages(t).iter_rows()}
    groups = select_whole_groups(t).filter(
        pl.col("n_scored") > 1,
        pl.col("explained").is_not_null() | (pl.col("run_id").is_in(list(unlogged)) & IS_TRAINING),
    )
    if not (total := count_rows(groups)):
        raise Skipped(
            "no training group to replay", "The check needs groups of two or more rewards."
        )
    flat, case = groups.filter(pl.col("signal").is_in(FLAT)), ["run_id", "reward_min", "n_scored"]
    cases = flat.select(case).unique().collect()
    simulated = [
        (run, value, n, _simulate_noise(value, n, rule.epsilon))
        for run, value, n in cases.iter_rows()
        if (rule := unlogged.get(run)) and rule.scale == "std" and rule.at_zero == "divide"
    ]
    noise = pl.LazyFrame(simulated, dict(cases.schema) | {"simulated": pl.Float64}, orient="row")
    logged = flat.filter(pl.col("max_logged") > 0, pl.col("max_error") > TOLERANCE).collect()
    figures = logged.select("max_error", "reward_min", "n_scored").iter_rows()
    fits = pl.lit(pl.Series([_is_rounding(*row) for row in figures], dtype=pl.Boolean))
    # Another fault, such as a shared baseline, can give a fitting value by chance. So most must
    # fit.
    seen = logged.with_columns(fits=fits).filter("fits", pl.mean("fits").over("run_id") > 0.5)
    unseen = flat.join(noise, case, maintain_order="left").filter(pl.col("simulated") > TOLERANCE)
    noisy = pl.concat([seen.lazy(), unseen], how="diagonal").with_columns(
        advantage=pl.coalesce("simulated", "max_error")
    )
    detail = describe(
        "{} rewards of {} give an advantage of {}",
        "n_scored",
        short("reward_mean"),
        short("advantage"),
    )
    return Evidence(
        total, list_evidence(noisy, detail, "advantage", pl.col("simulated").is_not_null())
    )


@rounding_noise_advantage.wording
def _(t: Tables, found: pl.DataFrame, threshold: float) -> Wording:
    sure = found.filter(~pl.col("simulated") | is_in_runs(t, pl.col("estimator_is_known")))
    worst, top = (aggregate(rows, pl.col("advantage").max().fill_null(0)) for rows in (sure, found))
    severity: Severity = "info"
    if worst >= threshold:
        severity = "warning" if worst < _ERROR_FACTOR * threshold else "error"
    message = f"Float32 rounding gave flat groups advantages of up to {top:.2g}."
    if found["simulated"].any():
        names = list_some(_list_runs_without_advantages(t)["estimator"].unique().sort())
        message = f"Under {names}, simulated float32 rounding gives advantages of up to {top:.2g}."
    return Wording(message, severity)


def _list_runs_without_advantages(t: Tables) -> pl.DataFrame:
    logging = t["coverage"].filter(pl.col("name") == "logged_advantage", pl.col("n") > 0)
    return t["runs"].join(logging, "run_id", "anti").select("run_id", "estimator").collect()


@cache
def _simulate_noise(value: float, n: int, epsilon: float) -> float:
    """The size of the advantage of n equal rewards. Sums run in eight lanes, as on a CPU.

    >>> round(_simulate_noise(0.35, 7, 1e-6), 3), _simulate_noise(0.5, 7, 1e-6)
    (0.029, 0.0)
    """
    gap = _compute_mean_error(value, n)
    return float(gap / (gap * (n / (n - 1)) ** 0.5 + epsilon))


@cache
def _is_rounding(advantage: float, value: float, n: int) -> bool:
    """Whether some trainer's float32 arithmetic gives n equal rewards this advantage."""
    if value * 1024 % 1 == 0:
        return False  # sums of such values are exact
    # With another order of summing, as on a GPU, the mean is off by one or two of its last bits.
    bit = 2.0 ** (math.frexp(value)[1] - 24)
    return any(
        math.isclose(advantage, gap / (gap * spread + epsilon), rel_tol=0.02, abs_tol=5e-5)
        for gap in {bit, 2 * bit, _compute_mean_error(value, n) or bit}
        # The standard deviation is exact, or is taken around the rounded mean with n or n − 1.
        for spread in (0, 1, (n / (n - 1)) ** 0.5)
        for epsilon in _EPSILONS
    )


def _compute_mean_error(value: float, n: int) -> float:
    """The rounding error of the float32 mean of n equal values."""
    if abs(value) * n > 1e38:
        return 0.0
    value, lane, total = _to_float32(value), 0.0, 0.0
    for _ in range(n // 8):
        lane = _to_float32(lane + value)
    for term in [value] * (n % 8) + [lane] * 8:
        total = _to_float32(total + term)
    return abs(value - _to_float32(total / n))


def _to_float32(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])
