"""How far the sampler's and the trainer's log-probabilities disagree."""

import math

import polars as pl

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._transforms.frames import STEP_KEY, STEP_TYPES, Frame, optional
from rlgroup_frames._transforms.inputs import check_frame
from rlgroup_frames._transforms.values import as_key, as_number

# The default bounds of a token's probability ratio, and the upper bound of a sequence's.
LOW, HIGH, SEQUENCE_HIGH = 0.5, 2.0, 3.0
# d is capped here before exp(d), so that a placeholder such as −9999 gives a finite result.
LARGEST_GAP = 80.0


def mismatch(
    tokens: Frame, *, low: float = LOW, high: float = HIGH, sequence_high: float = SEQUENCE_HIGH
) -> pl.LazyFrame:
    """Measure how far the sampler's and the trainer's log-probabilities differ in each step.

    With d = trainer − sampler log-probability, a token's ratio is exp(d). Tokens count if they are
    in the loss and both values are finite. d is capped at 80 before exp, which keeps the results
    finite. One placeholder, such as a log-probability of −9999, can still make `k3` about 1e32.

    Args:
        tokens: A row per token, with `rollout_id`, `sampler_logprob` and `trainer_logprob`. Rows
            whose `in_loss` is false or 0 are left out.
        low: A token counts as masked if its ratio is below this.
        high: A token counts as masked if its ratio is above this. It also caps the `ess` weights.
        sequence_high: A rollout counts as masked if the product of its ratios is above this.

    Returns:
        A row per run, split and step with both values logged, sorted. `k1`, `k3` and `mean_abs` are
        the means of −d, exp(d) − 1 − d and abs(d). `ess` is the effective sample size, as a share
        of `n_tokens`. `masked_token_share` and `masked_sequence_share` are the shares of tokens and
        rollouts that importance sampling with these bounds would mask. `n_non_finite` counts the
        tokens left out for a NaN or infinite value.

    Raises:
        RlgroupError: A column is missing or is not numeric, or the bounds are out of order.

    >>> sides = {"sampler_logprob": [-1.0, -2.0], "trainer_logprob": [-1.0, -1.0]}
    >>> mismatch(pl.DataFrame({"rollout_id": "a", **sides})).select("k1").collect().item()
    -0.5
    """
    if not (0 <= low < high and sequence_high > 0):
        raise RlgroupError("The bounds must have 0 <= low < high, and sequence_high > 0.")
    needed = ["rollout_id", "sampler_logprob", "trainer_logprob"]
    frame = check_frame(tokens, needed, [*STEP_KEY, "group_id", "in_loss"])
    gap = pl.col("gap").filter(pl.col("gap").is_finite())
    ratio = gap.clip(upper_bound=LARGEST_GAP).exp()
    weight = ratio.clip(upper_bound=high)
    rollouts = (
        frame.select(
            *optional(frame, STEP_TYPES | {"group_id": pl.String, "in_loss": pl.Float64}),
            as_key(frame, "rollout_id"),
            gap=as_number(frame, "trainer_logprob") - as_number(frame, "sampler_logprob"),
        )
        .filter(pl.col("in_loss").ne_missing(0), pl.col("gap").is_not_null())
        .group_by(*STEP_KEY, "group_id", "rollout_id")
        .agg(
            n_tokens=gap.len(),
            n_non_finite=pl.len() - gap.len(),
            sum_gap=gap.sum(),
            sum_abs=gap.abs().sum(),
            sum_k3=(ratio - 1 - gap.clip(upper_bound=LARGEST_GAP)).sum(),
            sum_weight=weight.sum(),
            sum_weight_squared=(weight**2).sum(),
            n_outside=(~ratio.is_between(low, high)).sum(),
        )
    )
    steps = rollouts.group_by(STEP_KEY).agg(**pool_sums(sequence_high))
    return steps.sort(STEP_KEY)


def pool_sums(sequence_high: float = SEQUENCE_HIGH) -> dict[str, pl.Expr]:
    """Aggregations that turn rows of per-rollout sums into the columns of `mismatch`."""

    def total(name: str) -> pl.Expr:
        return pl.col(name).cast(pl.Int64 if name.startswith("n_") else pl.Float64).sum()

    def divide(part: pl.Expr, whole: pl.Expr) -> pl.Expr:
        return pl.when(whole > 0).then(part / whole)

    rollouts, tokens = (pl.col("n_tokens") > 0).sum().cast(pl.Int64), total("n_tokens")
    is_masked = (pl.col("n_tokens") > 0) & (pl.col("sum_gap") > math.log(sequence_high))
    return {
        "n_rollouts": rollouts,
        "n_tokens": tokens,
        "k1": divide(0 - total("sum_gap"), tokens),
        "k3": divide(total("sum_k3"), tokens),
        "mean_abs": divide(total("sum_abs"), tokens),
        "ess": divide(total("sum_weight") ** 2, tokens * total("sum_weight_squared")),
        "masked_token_share": divide(total("n_outside"), tokens),
        "masked_sequence_share": divide(is_masked.sum(), rollouts),
        "n_non_finite": total("n_non_finite"),
    }
