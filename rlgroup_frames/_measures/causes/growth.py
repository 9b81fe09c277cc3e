"""Stale weights, which show in how the error moves over the steps."""

from typing import NamedTuple

import numpy as np

from rlgroup_frames._measures.causes.pairs import RESOLUTION, SURE, Cure, Flags, Floats, Ints, Pairs

_MOST_STRETCHES, _FEWEST_STEPS = 12, 4
# Stale weights must multiply the error by this much.
_LEAST_GROWTH = 2.0
_STALE = "The sampler's weights look stale: its disagreement with the trainer grows with the steps"


class Growth(NamedTuple):
    finding: str
    # The first step of each stretch, and its error as a multiple of that of the best stretches.
    starts: Ints
    multiples: Floats

    def measure_excess(self, steps: Ints) -> Floats:
        """That multiple in each of these steps, or 1 where it is not clearly more."""
        multiples = self.multiples[(np.searchsorted(self.starts, steps, "right") - 1).clip(0)]
        return np.where(multiples > 1.5, multiples, 1.0)


def try_fresh_weights(pairs: Pairs, scope: Flags) -> Cure:
    """No log holds what fresh weights would give, so the best steps stand in for that."""
    action = "Going back to the level of the best steps"
    own = pairs.take(scope & pairs.in_sample)
    if (growth := find_growth(own.step, own.error, 1 - own.probability)) is None:
        return Cure("stale-weights", pairs.error, fits=False, action=action)
    left = pairs.error / np.where(scope, growth.measure_excess(pairs.step), 1)
    return Cure("stale-weights", left, fits=True, action=action, finding=growth.finding)


def find_growth(step: Ints, error: Floats, weight: Floats) -> Growth | None:
    """Weights that are not passed on agree at first, and drift further apart with each update.

    Long stretches show a slow climb. Single steps show one that each sync or restart ends.
    """
    steps = np.unique(step)
    if len(steps) < _FEWEST_STEPS:
        return None
    stretches = np.array_split(steps, min(len(steps), _MOST_STRETCHES))
    for starts, has_shape, finding in (
        (np.array([stretch[0] for stretch in stretches]), _is_climb, _STALE),
        (steps, _is_sawtooth, f"{_STALE}, falls back, and grows again"),
    ):
        stretch = np.searchsorted(starts, step, "right") - 1
        total = np.bincount(stretch, weight)
        levels = np.bincount(stretch, error) / total
        doubts = np.sqrt(np.bincount(stretch, (error - levels[stretch] * weight) ** 2)) / total
        if levels.max() > 10 * RESOLUTION and has_shape(levels, doubts):
            best = max(float(np.quantile(levels, 0.05, method="lower")), RESOLUTION)
            return Growth(finding, starts, levels / best)
    return None


def _is_climb(levels: Floats, doubts: Floats) -> bool:
    """Whether the error ends far above its start, and went on rising after it first rose."""
    rise = levels[-1] - levels[0]
    if levels[-1] < _LEAST_GROWTH * levels[0] or rise <= SURE * np.hypot(doubts[0], doubts[-1]):
        return False
    # The stretch in which it first rose may lie astride a jump, so it does not count.
    first = int(np.argmax(levels > levels[0] + rise / 10)) + 1
    later, unsure = levels[first:], doubts[first:]
    if len(later) < 2 or later[-1] - later[0] <= max(rise / 5, 2 * np.hypot(*unsure[[0, -1]])):
        return False
    return bool(np.diff(levels).max() < 0.6 * rise and np.diff(later).min() > -rise / 3)


def _is_sawtooth(levels: Floats, doubts: Floats) -> bool:
    """Whether the error rises in many small moves, and falls in a few large ones."""
    moves = np.diff(levels) / np.hypot(doubts[1:], doubts[:-1]).clip(RESOLUTION)
    rises = int((moves > 2).sum())
    falls = (moves < -SURE) & (levels[:-1] > _LEAST_GROWTH * levels[1:])
    is_mostly_rising = rises >= max(4, len(moves) / 3, 2 * (moves < -2).sum())
    return bool(is_mostly_rising and falls.any())
