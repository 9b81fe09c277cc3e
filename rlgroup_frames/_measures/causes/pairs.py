"""The two log-probabilities of each token as arrays, and what a cure makes of them."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Ints = NDArray[np.int64]

# Logs keep about four decimals, so a mean difference below this shows nothing.
RESOLUTION = 1e-3
# Rounding lifts no log-probability above this.
HIGHEST = 0.01
# A value beyond this stands for an infinity, and its square could overflow.
FARTHEST = 1e4
# A pattern counts when it is this many standard errors from none.
SURE = 5.0


@dataclass(frozen=True)
class Pairs:
    """Tokens in the loss with two finite log-probabilities, in the order of their responses."""

    sampler: Floats
    trainer: Floats
    position: Ints
    # These number each token's rollout, source and kind. An unknown kind is -1.
    rollout: Ints
    source: Ints
    token: Ints
    step: Ints
    # False in a rollout that was kept only for being among the worst.
    in_sample: Flags
    # False where a sibling has this token in this place. One error, repeated, is no pattern.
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
        """The trainer's log-probability less the sampler's."""
        return self.trainer - self.sampler

    @cached_property
    def error(self) -> Floats:
        return np.abs(self.gap)

    @cached_property
    def probability(self) -> Floats:
        """Midway between both sides, so that the noise of neither looks like a trend."""
        return np.exp(np.clip((self.sampler + self.trainer) / 2, -50, -1e-6))

    def list_sides(self) -> list[tuple[str, Floats, Floats]]:
        """Each side's name and values, and the other side's values."""
        return [("sampler", self.sampler, self.trainer), ("trainer", self.trainer, self.sampler)]

    def sum_by_rollout(self, values: Floats | Flags) -> Floats:
        """For each token, the sum over its rollout."""
        return np.asarray(np.bincount(self.rollout, values)[self.rollout], np.float64)

    def measure_level(self) -> float:
        """The error per unit of doubt. A sure token has none to show, whatever the fault."""
        return float(self.error.sum() / (1 - self.probability).sum())


@dataclass(frozen=True)
class Cure:
    """One cure, as tried on all pairs."""

    cause: str
    # The error of each token afterwards. A cure is applied only to the rollouts that it helps.
    left: Floats
    # Whether the errors also have the pattern that this cause must leave.
    fits: bool
    # What was done, as the subject of "removes 80% of the error".
    action: str
    # What that shows, if it fits, as a sentence without its full stop.
    finding: str = ""


def apply_where_it_helps(pairs: Pairs, left: Floats, most_left: float = 1.0) -> Floats:
    """The errors `left` in the rollouts where they sum to under that share of the old ones."""
    helps = pairs.sum_by_rollout(left) < most_left * pairs.sum_by_rollout(pairs.error)
    return np.where(helps, left, pairs.error)


def count_standard_errors(values: Floats) -> float:
    """How far a mean lies from 0, with its sign."""
    if len(values) < 10:
        return 0.0
    return float(values.mean() * np.sqrt(len(values)) / max(values.std(), RESOLUTION))
