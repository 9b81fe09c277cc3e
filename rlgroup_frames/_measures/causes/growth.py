"""Detect stale sampler weights, from how the error grows over the steps."""

from typing import NamedTuple

import numpy as np

from rlgroup_frames._measures.causes.pairs import (
    RESOLUTION,
    SURE,
    Correction,
    Flags,
    Floats,
    Ints,
    Pairs,
)

_MOST_STRETCHES, _FEWEST_STEPS = 12, 4
# Stale weights must multiply the error by this much.
_LEAST_GROWTH = 2.0
_STALE = "The sampler's weights look stale: its disagreement with the trainer grows with the steps"


class Growth(NamedTuple):
    finding: str
    # The first step of each stretch of steps, and its error as a multiple of the lowest level.
    starts: Ints
    multiples: Floats

    def measure_excess(self, steps: Ints) -> Floats:
        """The multiple for each of these steps, or 1 where it is not clearly above 1."""
        multiples = self.multiples[(np.searchsorted(self.starts, steps, "right") - 1).clip(0)]
        return np.where(multiples > 1.5, multiples, 1.0)


def try_fresh_weights(pairs: Pairs, scope: Flags) -> Correction:
    """Estimate the error with fresh weights, from the steps with the lowest error."""
    action = "Scaling the error down to that of the best steps"
    own = pairs.take(scope & pairs.in_sample)
    if (growth := find_growth(own.step, own.error, 1 - own.probability)) is None:
        return Correction("stale-weights", pairs.error, fits=False, action=action)
    left = pairs.error / np.where(scope, growth.measure_excess(pairs.step), 1)
    return Correction("stale-weights", left, fits=True, action=action, finding=growth.finding)


def find_growth(step: Ints, error: Floats, weight: Floats) -> Growth | None:
    """Find an error that grows with each update, as it does when weights are not synced.

    A slow climb shows in long stretches of steps. A climb that each sync or restart resets shows in
    single steps.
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
        std_errors = np.sqrt(np.bincount(stretch, (error - levels[stretch] * weight) ** 2)) / total
        if levels.max() > 10 * RESOLUTION and has_shape(levels, std_errors):
            best = max(float(np.quantile(levels, 0.05, method="lower")), RESOLUTION)
            return Growth(finding, starts, levels / best)
    return None


def _is_climb(levels: Floats, std_errors: Floats) -> bool:
    """Whether the error ends far above its start, and went on rising after it first rose."""
    rise = levels[-1] - levels[0]
    if levels[-1] < _LEAST_GROWTH * levels[0] or rise <= SURE * np.hypot(
        std_errors[0], std_errors[-1]
    ):
        return False
    # The stretch in which it first rose may contain a jump, so it is left out.
    first = int(np.argmax(levels > levels[0] + rise / 10)) + 1
    later, later_errors = levels[first:], std_errors[first:]
    if len(later) < 2 or later[-1] - later[0] <= max(
        rise / 5, 2 * np.hypot(*later_errors[[0, -1]])
    ):
        return False
    return bool(np.diff(levels).max() < 0.6 * rise and np.diff(later).min() > -rise / 3)


def _is_sawtooth(levels: Floats, std_errors: Floats) -> bool:
    """Whether the error rises in many small moves, and falls in a few large ones."""
    moves = np.diff(levels) / np.hypot(std_errors[1:], std_errors[:-1]).clip(RESOLUTION)
    rises = int((moves > 2).sum())
    falls = (moves < -SURE) & (levels[:-1] > _LEAST_GROWTH * levels[1:])
    is_mostly_rising = rises >= max(4, len(moves) / 3, 2 * (moves < -2).sum())
    return bool(is_mostly_rising and falls.any())
