"""Find the step at which a measure began to change. All tables, charts and findings use this."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from rlgroup_frames._measures.text.pushes import Array

# The likelihood-ratio statistic that proves two levels instead of one. It is high, because many
# possible steps are tried.
SURPRISE = 16
# A lower bar for the steps just before a proved rise.
_HINT = 4
# An earlier rise is part of a later one if it covers this share of the whole rise, or doubles the
# odds.
_PART_OF_THE_WAY = 0.1
# At most this many siblings count as one sample.
_MOST_ALIKE = 8
# How many starts, and how many ends, are tried for a ramp.
_MOST_TRIED = 200
# A total, and the number of values in it.
Tally = tuple[float, float]


def find_onset(
    steps: Sequence[int],
    counts: Sequence[float],
    totals: Sequence[float],
    *,
    is_share: bool,
    direction: int = 0,
) -> int | None:
    """The step at which the mean, `totals` over `counts`, leaves its first level.

    The change may be a jump, a ramp or a temporary spike. `direction` is 1 for a rise and -1 for a
    fall. By default it is that of the largest move. The result is None if nothing moves beyond
    chance, or if the first step was already at the later level.

    >>> find_onset(range(1, 7), [50] * 6, [0, 0, 0, 9, 40, 45], is_share=True)
    4
    """
    n, total = np.asarray(counts, float), np.asarray(totals, float)
    kept = np.flatnonzero((n > 0) & np.isfinite(total))
    if len(kept) < 2:
        return None
    n, total = n[kept], total[kept]
    if (direction or _find_direction(total / n)) < 0:
        total = n - total if is_share else -total
    curve = _Curve(total, n, is_share, _estimate_noise(total, n, is_share))
    start = curve.find_start()
    return None if start is None else steps[int(kept[start])]


def measure_surprise(first: Tally, second: Tally) -> float:
    """The likelihood-ratio statistic for a difference between two rates, given as (hits, cases)."""
    pooled = (first[0] + second[0], first[1] + second[1])
    return 2 * (_log_likelihood(*first) + _log_likelihood(*second) - _log_likelihood(*pooled))


def has_doubled_odds(before: Tally, after: Tally) -> bool:
    """Whether a rate's odds clearly doubled. Odds can double even if the rate is already high."""
    return after[0] * (before[1] - before[0]) > 2.2 * before[0] * (after[1] - after[0])


@dataclass(frozen=True)
class _Curve:
    """A series to search for a rise. A fall is negated first."""

    totals: Array
    counts: Array
    is_share: bool
    # The variance of one value. For a share, how many rollouts count as one.
    noise: float

    def find_start(self) -> int | None:
        if not (stretch := self._find_rise(len(self.counts))):
            return None
        (start, end), peak = stretch, self._tally(*stretch)
        if self._is_recovery(start, peak):
            return None
        while (stretch := self._find_rise(start)) and self._is_part_of_rise(*stretch, peak):
            start = stretch[0]
        # A slow rise begins before it is significant, so extend it backwards.
        foot = self._fit_ramp(start, end)
        while foot < start and _mean(self._tally(foot, foot + 1)) <= _mean(self._tally(0, foot)):
            foot += 1
        if foot < start and self._is_hinted(foot, start, peak):
            start = foot
        while start > 1 and self._is_hinted(start - 1, start, peak):
            start -= 1
        return start

    def _find_rise(self, end: int) -> tuple[int, int] | None:
        """The stretch before `end` that stands out most from the steps before it, if any does."""
        excess = (self.totals - _mean(self._tally(0, end)) * self.counts)[:end]
        # The first step sets the starting level, so no stretch begins there.
        running = np.cumsum(excess)
        last = int((running - np.minimum.accumulate(running)).argmax())
        if not last:
            return None
        start = last - int(running[:last][::-1].argmin())
        before, inside = self._tally(0, start), self._tally(start, last + 1)
        is_rise = (
            _mean(inside) > _mean(before) and self._measure_surprise(before, inside) > SURPRISE
        )
        return (start, last + 1) if is_rise else None

    def _fit_ramp(self, start: int, end: int) -> int:
        """Where a straight rise between two levels begins, if that fits better than `start`."""
        n, place = self.counts[:end], np.arange(end)
        level = _mean(self._tally(0, end))
        excess = self.totals[:end] - level * n
        # Each ramp leaves the first level after `foot`, and reaches the second at `top`.
        foot = np.unique(np.linspace(0, start - 1, _MOST_TRIED).astype(int))[:, None]
        top = np.unique(np.linspace(start, end - 1, _MOST_TRIED).astype(int))[None, :]

        def weigh(values: Array, power: int) -> Array:
            """The sum of the values, each times a power of the ramp's height at its step."""
            sums = [np.cumsum(values * place**k) for k in range(3)]
            s0, s1, s2 = (running[top] - running[foot] for running in sums)
            rising = s1 - foot * s0 if power == 1 else s2 - 2 * foot * s1 + foot**2 * s0
            return rising / (top - foot) ** power + sums[0][-1] - sums[0][top]

        spread = weigh(n, 2) - weigh(n, 1) ** 2 / n.sum()
        fits = (weigh(excess, 1).clip(0) ** 2 / spread).max(axis=1)
        variance = self.noise * (level * (1 - level) if self.is_share else 1)
        is_better = fits.max() - fits[-1] > variance * _HINT
        return int(foot[fits.argmax(), 0]) + 1 if is_better else start

    def _is_recovery(self, start: int, peak: Tally) -> bool:
        """Whether the rise only returns to where the first step was."""
        if start < 2:
            return False
        first, dip = self._tally(0, 1), self._tally(1, start)
        is_high = _mean(first) - _mean(dip) > 0.75 * (_mean(peak) - _mean(dip))
        return is_high and self._measure_surprise(first, dip) > SURPRISE / 2

    def _is_hinted(self, start: int, end: int, peak: Tally) -> bool:
        """Whether the steps just before a proved rise are part of it."""
        before, inside = self._tally(0, start), self._tally(start, end)
        are_first_cases = self.is_share and not before[0]
        is_higher = are_first_cases or self._measure_surprise(before, inside) > _HINT
        return is_higher and self._is_part_of_rise(start, end, peak)

    def _is_part_of_rise(self, start: int, end: int, peak: Tally) -> bool:
        """Whether a stretch rose enough to count as part of the rise to `peak`."""
        before, inside = self._tally(0, start), self._tally(start, end)
        if self.is_share and has_doubled_odds(before, inside):
            return True
        return _mean(inside) - _mean(before) > _PART_OF_THE_WAY * (_mean(peak) - _mean(before))

    def _tally(self, start: int, end: int) -> Tally:
        return float(self.totals[start:end].sum()), float(self.counts[start:end].sum())

    def _measure_surprise(self, first: Tally, second: Tally) -> float:
        if self.is_share:
            return measure_surprise(first, second) / self.noise
        return (_mean(second) - _mean(first)) ** 2 / (1 / first[1] + 1 / second[1]) / self.noise


def _find_direction(means: Array) -> int:
    """1 if the series goes further above its first level than below it, and otherwise -1."""
    window = min(5, 1 + 2 * (len(means) // 15))
    smooth = pl.Series(means).rolling_mean(window, min_samples=1, center=True).to_numpy()
    return 1 if smooth.max() - smooth[0] >= smooth[0] - smooth.min() else -1


def _estimate_noise(totals: Array, counts: Array, is_share: bool) -> float:
    """Estimate `_Curve.noise` from the differences between neighboring steps.

    The two largest differences are left out, since they may be the change itself.
    """
    means = totals / counts
    squares = np.diff(means) ** 2 / (1 / counts[1:] + 1 / counts[:-1])
    usual = np.argsort(squares, kind="stable")[:-2]
    if not is_share:
        floor = (1e-6 * float(np.abs(means).max()) + 1e-12) ** 2 * float(counts.max())
        return max(float(squares[usual].mean()) if len(usual) else 0.0, floor)
    # Siblings do not fail independently, so shares scatter more than coin tosses would.
    share = ((totals[1:] + totals[:-1]) / (counts[1:] + counts[:-1]))[usual]
    expected = max(float((share * (1 - share)).sum()), 1e-12)
    return min(max(float(squares[usual].sum()) / expected, 1.0), _MOST_ALIKE)


def _mean(tally: Tally) -> float:
    return tally[0] / tally[1]


def _log_likelihood(hits: float, cases: float) -> float:
    return sum(part * math.log(part / cases) for part in (hits, cases - hits) if part > 1e-9)
