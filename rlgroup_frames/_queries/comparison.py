"""Paired differences between two sets of rollouts, over the prompts that they share."""

import math
from collections.abc import Sequence
from typing import Any

import polars as pl

from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._measures.base import list_cheap_measures
from rlgroup_frames._tables.scales import find_unfit_sources, fits_threshold
from rlgroup_frames._transforms.frames import (
    GROUP_KEY,
    IDENTITY,
    STEP_TYPES,
    finite,
    is_flat_group,
    optional,
    score,
    solo,
    succeeds,
)
from rlgroup_frames._transforms.success import Z_95

_KEY = ["split", "data_source", "identity"]
_RIGHT, _METRIC, _BEHAVIOR = "right_answers", "_metric", "_behavior "
_OTHERS = ["response_tokens", "response_chars", "truncated", "failed"]
_NO_SHARES = ["reward", _METRIC, "response_tokens", "response_chars"]
# With fewer shared prompts than this, a difference says little about other prompts.
LEAST_SHARED = 20
# Right answers are compared only if this share of each side's rollouts can be judged.
_LEAST_JUDGED = 0.8
_TYPES: dict[str, Any] = {
    **dict.fromkeys(["task_id", "prompt_key", "prompt", "data_source"], pl.String),
    **dict.fromkeys(["status", "finish_reason"], pl.String),
    **dict.fromkeys(["response_tokens", "response_chars"], pl.Float64),
}
_SUMMARY: dict[str, Any] = {
    **dict.fromkeys(["split", "measure"], pl.String),
    **dict.fromkeys(["a", "b", "difference", "low", "high"], pl.Float64),
    **dict.fromkeys(["n_paired", "n_prompts_a", "n_prompts_b"], pl.Int64),
    "data_source": pl.String,
}


def add_measures(rollouts: pl.LazyFrame, t: Tables, left_out: Sequence[str]) -> pl.LazyFrame:
    """Add whether each rollout's answer is right, and its value of each behavior, or null."""
    values = {
        _BEHAVIOR + one.name if one.kind == "behavior" else _RIGHT: one.stored_value
        for one in list_cheap_measures()
        if one.kind == "behavior" or one.metric == _RIGHT
    }
    shown = {name: finite(value) > 0 for name, value in values.items()}
    frames = [t["readings"].select(*IDENTITY, **shown)]
    for (name,), marks in t["own_marks"].collect().group_by("name", maintain_order=True):
        frames[0] = frames[0].drop(pl.selectors.by_name(f"{_BEHAVIOR}{name}", require_all=False))
        frames.append(marks.lazy().select(*IDENTITY, pl.col("value").alias(f"{_BEHAVIOR}{name}")))
    for frame in frames:
        rollouts = rollouts.join(
            frame.unique(IDENTITY, keep="first"),
            IDENTITY,
            "left",
            nulls_equal=True,
            maintain_order="left",
        )
    return rollouts.drop(pl.selectors.by_name([_BEHAVIOR + n for n in left_out], require_all=False))


def compare_paired(
    a: pl.LazyFrame,
    b: pl.LazyFrame,
    metric: str,
    success_threshold: float,
    *,
    by_source: bool = False,
) -> tuple[pl.DataFrame, pl.DataFrame]:
    """A row per split and measure, and a row per shared prompt with those that moved most first."""
    sides = [frame.with_columns(optional(frame, STEP_TYPES | _TYPES)) for frame in (a, b)]
    known = [
        side.select(pl.col("task_id", "split", "data_source").count()).collect() for side in sides
    ]
    # A column that only one side logs cannot be used to match prompts.
    blank = [name for name in known[0].columns if not all(counts[name][0] for counts in known)]
    sides = [side.with_columns(pl.lit(None, pl.String).alias(n) for n in blank) for side in sides]
    scores = [side.select("data_source", success=score(side, metric), run_id=0) for side in sides]
    scored = [side.collect() for side in scores]
    for name, side in zip("AB", scored, strict=True):
        if metric != "reward" and not side["success"].count():
            raise RlgroupError(f"{name} has no value of {metric!r}. Choose another --metric.")
    fits = fits_threshold(find_unfit_sources(pl.concat(scored), success_threshold))
    read = sorted(
        name
        for name in set.intersection(*(set(side.collect_schema()) for side in sides))
        if name == _RIGHT or name.startswith(_BEHAVIOR)
    )
    first, second = (
        _average_by_prompt(side, metric, success_threshold, fits, read) for side in sides
    )
    names = ["reward", *([_METRIC] if metric != "reward" else []), "pass_rate"]
    names += [*sorted(read, key=lambda name: name != _RIGHT), *_OTHERS, "flat"]
    numbers = [*_NO_SHARES, *_find_numbers(sides, read)]
    both = first.join(second, _KEY, nulls_equal=True, suffix="_b").sort(_KEY)
    if both.is_empty():
        raise RlgroupError(
            f"The two sides share no prompt ({len(first):,} and {len(second):,} prompts), so "
            "nothing can be paired. Prompts match by task id, or else by their exact text. To "
            "compare before and after a step, `rlgroup changes DIR --around STEP` needs no shared "
            "prompts."
        )
    rows = []
    keys = [["split"], ["split", "data_source"]] if by_source else [["split"]]
    for key in keys:
        for values, shared in both.drop_nulls(key[1:]).group_by(key, maintain_order=True):
            own = [pl.col(name).eq_missing(value) for name, value in zip(key, values, strict=True)]
            whole = [side.filter(own) for side in (first, second)]
            source = values[1] if len(values) > 1 else None
            for name in (name for name in names if _is_worth_a_row(name, whole)):
                pairs = shared.select(a=name, b=f"{name}_b").drop_nulls()
                figures = _estimate_difference(pairs, is_share=name not in numbers)
                if len(pairs) < min(LEAST_SHARED, max(side[name].count() for side in whole) / 2):
                    figures = (*(side[name].mean() for side in whole), None, None, None)
                label = metric if name == _METRIC else name.removeprefix(_BEHAVIOR)
                rows.append((values[0], label, *figures, len(pairs), *map(len, whole), source))
    moved = both.select(
        *("split", "data_source", "task_id", "prompt"),
        **{
            f"{name}_{side}": name + suffix
            for name in ("reward", "pass_rate", "n_rollouts")
            for side, suffix in (("a", ""), ("b", "_b"))
        },
        reward_difference=pl.col("reward_b") - pl.col("reward"),
        pass_rate_difference=pl.col("pass_rate_b") - pl.col("pass_rate"),
    )
    order = [pl.col(f"{name}_difference").abs() for name in ("pass_rate", "reward")]
    moved = moved.sort(order, descending=True, nulls_last=True, maintain_order=True)
    summary = pl.DataFrame(rows, _SUMMARY, orient="row")
    return summary if by_source else summary.drop("data_source"), moved


def _find_numbers(sides: list[pl.LazyFrame], names: list[str]) -> list[str]:
    """The columns that have any value but 0 and 1."""
    are_flags = [pl.col(name).cast(pl.Float64).is_in([0.0, 1.0]).all() for name in names]
    found = [side.select(are_flags).collect() for side in sides]
    return [name for name in names if not all(side[name].item() for side in found)]


def _is_worth_a_row(name: str, sides: list[pl.DataFrame]) -> bool:
    if not all(side[name].count() for side in sides):
        return False
    if name == _RIGHT:
        judged = pl.col("n_judged").sum() >= _LEAST_JUDGED * pl.col("n_rollouts").sum()
        return all(side.select(judged).item() for side in sides)
    return not name.startswith(_BEHAVIOR) or any((side[name] != 0).any() for side in sides)


def _average_by_prompt(
    frame: pl.LazyFrame, metric: str, success_threshold: float, fits: pl.Expr, read: Sequence[str]
) -> pl.DataFrame:
    reward, length = pl.col("reward"), pl.coalesce("response_tokens", "response_chars")
    errored, empty = pl.col("status") == "error", length == 0
    rows = frame.with_columns(
        identity=pl.coalesce("task_id", "prompt_key", "prompt"),
        pass_rate=pl.when(fits).then(succeeds(score(frame, metric), success_threshold)),
        reward=score(frame, "reward"),
        _metric=score(frame, metric),
        truncated=pl.col("finish_reason") == "length",
        failed=pl.coalesce(errored | empty, errored, empty),
        _solo=solo(),
    ).drop_nulls("identity")
    groups = rows.group_by(*GROUP_KEY, "_solo", *_KEY[1:]).agg(flat=is_flat_group(reward))
    means = rows.group_by(_KEY).agg(
        pl.col("task_id", "prompt").first(),
        pl.col("reward", _METRIC, "pass_rate", *_OTHERS, *read).mean(),
        n_judged=pl.col(_RIGHT).count() if _RIGHT in read else 0,
        n_rollouts=pl.len().cast(pl.Int64),
    )
    flat = groups.group_by(_KEY).agg(pl.col("flat").mean())
    # The in-memory engine sums in a fixed order, so a run differs from itself by exactly 0.
    return means.join(flat, _KEY, nulls_equal=True).collect(engine="in-memory")


def _estimate_difference(pairs: pl.DataFrame, *, is_share: bool) -> tuple[Any, ...]:
    gap = (pl.col("b") - pl.col("a")).round(12)
    a, b, mean, std = pairs.select(pl.all().mean(), mean=gap.mean(), std=gap.std()).row(0)
    if len(pairs) < 2:
        return a, b, mean, None, None
    margin = find_t_quantile(len(pairs) - 1) * std / math.sqrt(len(pairs))
    most = 1.0 if is_share else math.inf
    return a, b, mean, max(mean - margin, -most), min(mean + margin, most)


def find_t_quantile(freedom: int) -> float:
    """The 97.5% quantile of Student's t, to four digits, by the Cornish-Fisher expansion.

    >>> [round(find_t_quantile(freedom), 3) for freedom in (1, 5, 10, 38)]
    [12.706, 2.571, 2.228, 2.024]
    """
    if freedom <= 5:
        return (12.7062, 4.3027, 3.1824, 2.7764, 2.5706)[freedom - 1]
    z = Z_95
    terms = [
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    ]
    return z + float(sum(term / freedom**n for n, term in enumerate(terms, 1)))
