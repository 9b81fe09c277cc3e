"""The sampler's and the trainer's log-probability of each token, as arrays."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Ints = NDArray[np.int64]

# Logs keep about four decimals, so a smaller mean difference means nothing.
RESOLUTION = 1e-3
# Rounding never makes a log-probability larger than this.
HIGHEST = 0.01
# Larger values are treated as infinite and clipped, since their squares could overflow.
FARTHEST = 1e4
# A pattern is significant from this many standard errors on.
SURE = 5.0


@dataclass(frozen=True)
class Pairs:
    """Tokens in the loss with two finite log-probabilities, in the order of their responses."""

    sampler: Floats
    trainer: Floats
    position: Ints
    # Numbers for each token's rollout, data source and vocabulary entry (-1 if unknown).
    rollout: Ints
    source: Ints
    token: Ints
    step: Ints
    # False in a rollout that was kept only for being among the worst.
    in_sample: Flags
    # False if an earlier sibling has the same token at this position. It only repeats that error.
    is_new: Flags

    @classmethod
    def from_frame(cls, rows: pl.DataFrame) -> Self:
        columns: dict[str, Any] = {f.name: rows[f.name].to_numpy() for f in fields(cls)}
        return cls(**columns)

    def __len__(self) -> int:
        return len(self.sampler)

    def take(self, chosen: Flags) -> Self:
        return replace(self, **{f.name: getattr(self, f.name)[chosen] for f in fields(self)})

    @cached_property
    def gap(self) -> Floats:
        """The trainer's log-probability minus the sampler's."""
        return self.trainer - self.sampler

    @cached_property
    def error(self) -> Floats:
        return np.abs(self.gap)

    @cached_property
    def probability(self) -> Floats:
        """The geometric mean of both sides, so that neither side's noise looks like a trend."""
        return np.exp(np.clip((self.sampler + self.trainer) / 2, -50, -1e-6))

    def list_sides(self) -> list[tuple[str, Floats, Floats]]:
        """Each side's name and values, and the other side's values."""
        return [("sampler", self.sampler, self.trainer), ("trainer", self.trainer, self.sampler)]

    def sum_by_rollout(self, values: Floats | Flags) -> Floats:
        """For each token, the sum over its rollout."""
        return np.asarray(np.bincount(self.rollout, values)[self.rollout], np.float64)

    def measure_level(self) -> float:
        """The error relative to the tokens' uncertainty. Near-certain tokens show no error."""
        return float(self.error.sum() / (1 - self.probability).sum())


@dataclass(frozen=True)
class Correction:
    """The result of trying the correction for one cause."""

    cause: str
    # The error of each token afterwards. A correction is applied only to rollouts that it helps.
    left: Floats
    # Whether the errors also have the pattern that this cause would produce.
    fits: bool
    # What was done, as the subject of "removes 80% of the error".
    action: str
    # The diagnosis if it fits, as a sentence without its full stop.
    finding: str = ""


def apply_where_it_helps(pairs: Pairs, left: Floats) -> Floats:
    """The corrected errors `left` in rollouts where their sum is lower, and else the old ones."""
    helps = pairs.sum_by_rollout(left) < pairs.sum_by_rollout(pairs.error)
    return np.where(helps, left, pairs.error)


def count_standard_errors(values: Floats) -> float:
    """The mean in standard errors, with its sign. It is 0 for fewer than 10 values."""
    if len(values) < 10:
        return 0.0
    return float(values.mean() * np.sqrt(len(values)) / max(values.std(), RESOLUTION))
