"""Measures of how far the sampler and the trainer disagree on a rollout's tokens."""

import polars as pl

from rlgroup_frames._engine.registry import PartitionTables
from rlgroup_frames._measures.base import measure

_ADVICE = (
    "In the `tokens` table, compare sampler_logprob with trainer_logprob for these rollouts and "
    "for others."
)


def with_mismatch(rows: pl.DataFrame, t: PartitionTables) -> pl.DataFrame:
    """Add the columns that these measures read."""
    figures = t.frame("rollout_mismatch").select("response_row", "mean_abs", "k3")
    if figures.is_empty():
        return rows.with_columns(mean_abs=pl.lit(None, pl.Float64), k3=pl.lit(None, pl.Float64))
    return rows.join(figures, "response_row", "left", maintain_order="left")


@measure(
    "logprob_gap",
    "shape",
    "the gap between the sampler's and the trainer's log-probabilities",
    harmful="high",
    advice=_ADVICE,
    sources=("logprobs",),
    is_mean=True,
    in_behaviors=False,
    label="log-probability gap",
)
def logprob_gap() -> pl.Expr:
    return pl.col("mean_abs")


@measure(
    "logprob_k3",
    "shape",
    "the KL divergence (k3) of the trainer from the sampler",
    harmful="high",
    advice=_ADVICE,
    sources=("logprobs",),
    is_mean=True,
    in_behaviors=False,
    in_series=False,
)
def logprob_k3() -> pl.Expr:
    return pl.col("k3")
