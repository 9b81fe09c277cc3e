"""Group statistics and advantages as Polars expressions, for your own columns and grouping.

Polars treats all null keys as one group, while transforms such as `rf.advantages` make each such
row a group of its own. To keep them apart here too, add a second key to `.over()` or `.group_by()`:
`pl.when(key.is_null()).then(pl.int_range(pl.len()))`.
"""

import polars as pl

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._transforms import formulas
from rlgroup_frames._transforms.frames import finite
from rlgroup_frames._transforms.presets import get_estimator

__all__ = ["advantage", "dedup_key", "signal", "stats"]


def stats(reward: str | pl.Expr = "reward") -> pl.Expr:
    """A group's statistics, for `.agg()` or `.over()`.

    Args:
        reward: A column of numbers or booleans. Only its finite values count.

    Returns:
        A struct named `stats`, with `n_rollouts`, `n_scored`, `reward_mean`, `reward_std` (the
        sample standard deviation), `reward_min` and `reward_max`.

    >>> rollouts = pl.DataFrame({"task": "a", "score": [0.0, 1.0, None]})
    >>> groups = rollouts.group_by("task").agg(stats("score")).unnest("stats")
    >>> groups.select("n_rollouts", "n_scored", "reward_mean").rows()
    [(3, 2, 0.5)]
    """
    return pl.struct(_stats(reward).named()).alias("stats")


def signal(reward: str | pl.Expr = "reward", reward_range: tuple[float, float] = (0, 1)) -> pl.Expr:
    """Whether a group's rewards differ, for `.agg()` or `.over()`.

    Args:
        reward: A column of numbers or booleans. Only its finite values count.
        reward_range: The lowest and highest possible reward.

    Returns:
        `signal`, which is `mixed` if the rewards differ. A flat group is `all_min` or `all_max` at
        an end of the range, and `constant` inside it. `singleton` has one scored rollout, and
        `unscored` none.

    Raises:
        RlgroupError: The range does not go from low to high.

    >>> rollouts = pl.DataFrame({"task": list("aabb"), "score": [0, 1, 1, 1]})
    >>> rollouts.select(signal("score").over("task")).to_series().to_list()
    ['mixed', 'mixed', 'all_max', 'all_max']
    """
    return formulas.signal(_stats(reward), *formulas.check_range(reward_range)).alias("signal")


def advantage(reward: str | pl.Expr = "reward", estimator: str = "verl/grpo") -> pl.Expr:
    """Each rollout's advantage over its group, for `.over()`.

    Args:
        reward: A column of numbers or booleans.
        estimator: The name of a preset that needs only the group, not the whole batch.

    Returns:
        `advantage`, as `rf.advantages` gives it for a frame without `response_tokens`.

    Raises:
        RlgroupError: The estimator is unknown, or needs the whole batch.

    >>> rollouts = pl.DataFrame({"task": list("aabb"), "score": [0, 1, 1, 1]})
    >>> rollouts.select(advantage("score", "verl/dr-grpo").over("task")).to_series().to_list()
    [-0.5, 0.5, 0.0, 0.0]
    """
    rule = get_estimator(estimator)
    if rule.reads_batch:
        raise RlgroupError(f"{estimator} needs the whole batch. Use rf.advantages for it.")
    value, group = _finite(reward), _stats(reward)
    scale = formulas.scale(group, rule, formulas.siblings_std(value, group))
    result = formulas.normalize(formulas.center(value, group, rule), scale, group, rule)
    return (result if rule.clip is None else result.clip(-rule.clip, rule.clip)).alias("advantage")


def dedup_key(token_ids: str | pl.Expr = "prompt_token_ids") -> pl.Expr:
    """The key by which `rf.triplets` recognizes a repeated model call.

    Args:
        token_ids: A column of the prompts' token IDs, as lists or as JSON text.

    Returns:
        `dedup_key`. It is null unless the IDs are a non-empty list of integers. A call with a null
        key never counts as a repeat.

    >>> calls = pl.DataFrame({"rollout": "r", "ids": [[], [], [7], [7]]})
    >>> key = dedup_key("ids")
    >>> calls.filter(key.is_null() | key.is_last_distinct().over("rollout"))["ids"].to_list()
    [[], [], [7]]
    """
    return formulas.token_key(_column(token_ids)).alias("dedup_key")


def _column(column: str | pl.Expr) -> pl.Expr:
    return pl.col(column) if isinstance(column, str) else column


def _finite(reward: str | pl.Expr) -> pl.Expr:
    return finite(_column(reward).cast(pl.Float64))


def _stats(reward: str | pl.Expr) -> formulas.Stats:
    return formulas.Stats.of(_finite(reward)).fix_rounding()
