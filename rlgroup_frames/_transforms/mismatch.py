"""How far the sampler's and the trainer's log-probabilities disagree."""

import math

import polars as pl

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._transforms.frames import STEP_KEY, STEP_TYPES, Frame, optional
from rlgroup_frames._transforms.inputs import checked
from rlgroup_frames._transforms.values import as_key, as_number

# The bounds of a token's ratio, of which the upper also caps its weight, and that of a sequence's.
LOW, HIGH, SEQUENCE_HIGH = 0.5, 2.0, 3.0
# exp(d) stops growing here, so that a stand-in such as −9999 leaves the figures finite.
LARGEST_GAP = 80.0


def mismatch(
    tokens: Frame, *, low: float = LOW, high: float = HIGH, sequence_high: float = SEQUENCE_HIGH
) -> pl.LazyFrame:
    """How far sampler and trainer disagree in each step.

    With d = trainer − sampler log-probability, a token's ratio is exp(d). Tokens count if they are
    in the loss and both values are finite.

    Args:
        tokens: A row per token, with `rollout_id`, `sampler_logprob` and `trainer_logprob`. Where
            it has `in_loss`, the rows with false or 0 are left out.
        low: Importance weights would mask a token whose ratio is below this.
        high: Or above this. It also caps the weights for `ess`.
        sequence_high: They would mask a rollout if the product of its ratios is above this.

    Returns:
        A row per run, split and step in which a loss token has both values, sorted. `k1`, `k3` and
        `mean_abs` are the means of −d, exp(d) − 1 − d and abs(d). `ess` is the effective sample
        size, as a share. `masked_token_share` is a share of `n_tokens`, and
        `masked_sequence_share` one of `n_rollouts`. `n_non_finite` counts the tokens left out for
        NaN or an infinity.

    Raises:
        RlgroupError: A column is missing or is not numeric, or the bounds are out of order.

    >>> sides = {"sampler_logprob": [-1.0, -2.0], "trainer_logprob": [-1.0, -1.0]}
    >>> mismatch(pl.DataFrame({"rollout_id": "a", **sides})).select("k1").collect().item()
    -0.5
    """
    if not (0 <= low < high and sequence_high > 0):
        raise RlgroupError("The bounds must have 0 <= low < high, and sequence_high > 0.")
    needed = ["rollout_id", "sampler_logprob", "trainer_logprob"]
    frame = checked(tokens, needed, [*STEP_KEY, "group_id", "in_loss"])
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
    """The figures of some rollouts, as aggregations of a row of sums for each."""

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
