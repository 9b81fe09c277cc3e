"""Dynamic sampling and overlong shaping, as DAPO and its relatives do them."""

import polars as pl

from rlgroup_frames._errors import RlgroupError, make_unknown_error
from rlgroup_frames._transforms.frames import Frame, is_flat
from rlgroup_frames._transforms.groups import inferred_range
from rlgroup_frames._transforms.inputs import check_frame
from rlgroup_frames._transforms.presets import RULES
from rlgroup_frames._transforms.values import as_number

_NEEDED = ["n_rollouts", "n_scored", "reward_mean", "reward_std", "reward_min", "reward_max"]


def filter_groups(
    groups: Frame,
    rule: str = "dapo",
    *,
    threshold: float = 1e-6,
    reward_range: tuple[float, float] | None = None,
) -> pl.LazyFrame:
    """Label the groups that a trainer's dynamic sampling would keep. No row is dropped.

    Args:
        groups: The result of `group_stats`. Give that a `metric` to filter on a component.
        rule: The name of a filter, such as `"dapo"` or `"nemo"`.
        threshold: The standard deviation or range that a group's rewards must exceed, for the rules
            that have a threshold.
        reward_range: The bounds that a group's mean must lie strictly between, for the
            `openrlhf` and `keep-interior` rules. By default, the lowest and highest in each run.

    Returns:
        The same rows, in order, plus `kept`, `reason`, `n_kept` and `critic_gap`. `n_kept` counts
        rollouts, because the `nemo` rule drops a group's lone outlier and keeps the rest.

        `critic_gap` is a kept group's mean reward. It matters only if you train a critic on GRPO's
        returns: those average 0 in every group, so the critic's value is off by this much. Keeping
        flat groups (`keep-interior`) does not fix that, and adds no policy gradient.

    Raises:
        RlgroupError: A column of `group_stats` is missing, or the rule is unknown.

    >>> from rlgroup_frames import group_stats
    >>> rollouts = pl.DataFrame({"group_id": list("aabb"), "reward": [0, 1, 1, 1]})
    >>> filter_groups(group_stats(rollouts)).select("kept", "reason").collect().rows()
    [(True, 'varies'), (False, 'flat')]
    """
    if rule not in RULES:
        raise make_unknown_error("rule", rule, RULES)
    preset = RULES[rule]
    frame = check_frame(groups, _NEEDED).drop(
        "kept", "reason", "n_kept", "critic_gap", strict=False
    )
    size, n, mean, std, low, high = (pl.col(name) for name in _NEEDED)
    run = pl.col("run_id") if "run_id" in frame.collect_schema() else size.is_null()
    bottom, top = reward_range or (bound.over(run) for bound in inferred_range())
    inside = (mean > bottom) & (mean < top)
    flat = is_flat(low, high)
    passes = {
        "varies": ~flat,
        "loo-varies": ~flat & (n > 2),
        "population-std": std * ((n - 1) / n).sqrt() > threshold,
        "sample-std": std > threshold,
        "spread": high - low > threshold,
        "mean": inside,
    }[preset.test]
    verdicts = [
        (n < size, "missing_reward", preset.keeps_missing),
        (inside & (preset.test == "mean"), "mean_in_range", True),
        (pl.lit(preset.test == "mean"), "mean_out_of_range", False),
        (size == 1, "singleton", preset.keeps_singleton),
        (passes, "varies", True),
        (inside & preset.keeps_interior, "constant_interior", True),
        (flat, "flat", False),
        (pl.lit(preset.test == "loo-varies"), "pair", False),
        (pl.lit(True), "below_threshold", False),
    ]
    others_flat = is_flat(low, (n * mean - high) / (n - 1)) | is_flat(
        (n * mean - low) / (n - 1), high
    )
    lone_outlier = (others_flat & (preset.test == "loo-varies")).fill_null(False)
    return frame.with_columns(
        kept=pl.coalesce(pl.when(case).then(kept) for case, _, kept in verdicts),
        reason=pl.coalesce(pl.when(case).then(pl.lit(reason)) for case, reason, _ in verdicts),
    ).with_columns(
        n_kept=pl.when("kept").then(size - lone_outlier.cast(pl.Int64)).otherwise(0).cast(pl.Int64),
        critic_gap=pl.when("kept").then(mean),
    )


def shape_overlong(
    rollouts: Frame, max_tokens: int, buffer: int, *, factor: float = 1.0, capped: bool = False
) -> pl.LazyFrame:
    """Subtract DAPO's penalty for overlong responses from each reward.

    Args:
        rollouts: A row per rollout, with `reward` and `response_tokens`.
        max_tokens: The length at which the penalty reaches `factor`.
        buffer: How many tokens before `max_tokens` the penalty starts to rise from 0.
        factor: The penalty at `max_tokens`.
        capped: Whether it stops rising there, as in OpenRLHF. verl and NeMo RL let it rise.

    Returns:
        The same rows, in order, plus `shaped_reward`. It is null if the reward or length is null.

    Raises:
        RlgroupError: A column is missing or of the wrong type, or `buffer` is not positive.

    >>> rollouts = pl.DataFrame({"reward": 1.0, "response_tokens": [80, 90, 100]})
    >>> shape_overlong(rollouts, max_tokens=100, buffer=20).collect()["shaped_reward"].to_list()
    [1.0, 0.5, 0.0]
    """
    if buffer <= 0:
        raise RlgroupError("The overlong buffer must be at least one token.")
    frame = check_frame(rollouts, ["reward", "response_tokens"]).drop("shaped_reward", strict=False)
    excess = (as_number(frame, "response_tokens") - (max_tokens - buffer)) / buffer
    penalty = factor * excess.clip(0.0, 1.0 if capped else None)
    return frame.with_columns(shaped_reward=as_number(frame, "reward") - penalty)
