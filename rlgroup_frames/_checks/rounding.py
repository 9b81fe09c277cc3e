"""The check on advantages that come from float32 rounding alone."""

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


@check(
    "warning",
    "groups",
    needs={"group_facts": []},
    threshold=(0.01, "the advantage from which it is a warning; 50 times that is an error"),
)
def rounding_noise_advantage(t: Tables, _: float) -> Evidence:
    """Flat groups with a nonzero advantage. In float32 the mean of seven rewards of 0.35 is not
    0.35, and dividing by a deviation near zero magnifies the difference. Where the log has no
    advantages, the trainer's float32 arithmetic is simulated.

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
    seen = pl.when(pl.col("max_logged") > 0).then("max_error")
    noisy = (
        flat.join(noise, case, "left", maintain_order="left")
        .with_columns(advantage=pl.coalesce(seen, "simulated"))
        .filter(pl.col("advantage") > TOLERANCE)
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
    if abs(value) * n > 1e38:
        return 0.0
    value, lane, total = _single(value), 0.0, 0.0
    for _ in range(n // 8):
        lane = _single(lane + value)
    for term in [value] * (n % 8) + [lane] * 8:
        total = _single(total + term)
    gap = abs(value - _single(total / n))
    return float(gap / (gap * (n / (n - 1)) ** 0.5 + epsilon))


def _single(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])
