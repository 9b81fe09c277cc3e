"""The arithmetic of one group, as expressions. `rf.expr` and the transforms are built from it."""

from typing import NamedTuple

import polars as pl

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._transforms.frames import is_flat
from rlgroup_frames._transforms.presets import Estimator

JSON_SPACE = r"[ \t\r\n]*"
_INTEGER = rf"{JSON_SPACE}-?(0|[1-9][0-9]*){JSON_SPACE}"
_INTEGER_LIST = rf"^{JSON_SPACE}\[{_INTEGER}(,{_INTEGER})*\]{JSON_SPACE}$"


class Stats(NamedTuple):
    """A group's statistics, as aggregations or as references to columns that hold them."""

    n_rollouts: pl.Expr
    n_scored: pl.Expr
    reward_mean: pl.Expr
    reward_std: pl.Expr
    reward_min: pl.Expr
    reward_max: pl.Expr

    @classmethod
    def of(cls, reward: pl.Expr) -> "Stats":
        """Aggregate rewards that are finite or null."""
        size, n_scored = reward.len().cast(pl.Int64), reward.count().cast(pl.Int64)
        return cls(size, n_scored, reward.mean(), reward.std(), reward.min(), reward.max())

    @classmethod
    def in_columns(cls, prefix: str = "") -> "Stats":
        return cls(*(pl.col(prefix + name) for name in cls._fields))

    def named(self, prefix: str = "") -> list[pl.Expr]:
        return [value.alias(prefix + name) for name, value in self._asdict().items()]

    def fix_rounding(self) -> "Stats":
        """Give equal rewards an exact mean and a standard deviation of 0, despite float error."""
        equal = self.reward_min == self.reward_max
        return self._replace(
            reward_mean=pl.when(equal).then(self.reward_min).otherwise(self.reward_mean),
            reward_std=pl.when(equal & (self.n_scored > 1)).then(0.0).otherwise(self.reward_std),
        )


def check_range(reward_range: tuple[float, float]) -> tuple[pl.Expr, pl.Expr]:
    if not reward_range[0] < reward_range[1]:
        raise RlgroupError(f"The reward range must go from low to high, not {reward_range}.")
    return pl.lit(float(reward_range[0])), pl.lit(float(reward_range[1]))


def signal(stats: Stats, bottom: pl.Expr, top: pl.Expr) -> pl.Expr:
    low, high, n = stats.reward_min, stats.reward_max, stats.n_scored
    return (
        pl.when(n == 0).then(pl.lit("unscored"))
        .when(n == 1).then(pl.lit("singleton"))
        .when(~is_flat(low, high)).then(pl.lit("mixed"))
        .when(is_flat(bottom, low)).then(pl.lit("all_min"))
        .when(is_flat(high, top)).then(pl.lit("all_max"))
        .otherwise(pl.lit("constant"))
    )  # fmt: skip


def center(reward: pl.Expr, stats: Stats, rule: Estimator) -> pl.Expr:
    """The reward minus its baseline."""
    n, gap = stats.n_scored, reward - stats.reward_mean
    alone = reward if rule.singleton == "reward" else reward * 0.0
    if rule.baseline == "loo":
        gap = gap * n / (n - 1)
    return pl.when(n == 1).then(alone).otherwise(gap)


def scale(stats: Stats, rule: Estimator, other_std: pl.Expr) -> pl.Expr:
    """The divisor. `other_std` is the siblings' or the batch's standard deviation, as needed."""
    n = stats.n_scored.cast(pl.Float64)
    own = {"none": pl.lit(1.0), "std": stats.reward_std, "mean": stats.reward_mean}
    value = own.get(rule.scale, other_std)
    if rule.population:
        size = n - 1 if rule.scale == "loo-std" else n
        value = value * ((size - 1).clip(lower_bound=0.0) / size.clip(lower_bound=1.0)).sqrt()
    return pl.when(n == 1).then(1.0).otherwise(value)


def normalize(gap: pl.Expr, divisor: pl.Expr, stats: Stats, rule: Estimator) -> pl.Expr:
    """The advantage, from the results of `center` and `scale`."""
    term = gap / (divisor + rule.epsilon)
    if rule.at_zero != "divide":
        fallback = gap if rule.at_zero == "undivided" else gap * 0.0
        term = pl.when(divisor > 0).then(term).otherwise(fallback)
    if rule.missing == "skipped":
        return term.fill_null(0.0)
    return pl.when(stats.n_scored == stats.n_rollouts).then(term)


def siblings_std(reward: pl.Expr, stats: Stats) -> pl.Expr:
    """For each rollout of a group, the standard deviation of its siblings, in linear time.

    It subtracts the rollout's term from the group's sum of squares. That loses precision only for
    the rollout farthest from the mean, whose value is therefore computed directly.
    """
    n, gap = stats.n_scored, reward - stats.reward_mean
    squares = stats.reward_std**2 * (n - 1) - gap**2 * n / (n - 1)
    is_far = gap.abs() == gap.abs().max()
    is_farthest = is_far & (is_far.sum() == 1)
    others = pl.when(~is_farthest).then(reward)
    return (
        pl.when(n <= 2).then(0.0)
        .when(~is_farthest).then((squares.clip(lower_bound=0.0) / (n - 2)).sqrt())
        .when(others.min() == others.max()).then(0.0)
        .otherwise(others.std())
    )  # fmt: skip


def token_key(ids: pl.Expr) -> pl.Expr:
    """A canonical string for a non-empty list of integers or its JSON text. Otherwise null."""
    # Encoding as JSON turns both lists and text into text, so the column's type need not be known.
    encoded = pl.struct(ids.alias("ids")).struct.json_encode()
    text = encoded.str.strip_prefix('{"ids":').str.strip_suffix("}").str.strip_chars('"')
    text = text.str.replace_all(r"\\[nrt]", " ")
    key = text.str.replace_all(" ", "", literal=True).str.replace_all("-0", "0", literal=True)
    return pl.when(text.str.contains(_INTEGER_LIST)).then(key)
