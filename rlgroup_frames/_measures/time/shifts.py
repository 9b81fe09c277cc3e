"""Find abrupt shifts in one series.

Training curves trend and wander, so a shift must explain the steps around it far better than any
smooth or autocorrelated curve does. Each such curve is a Gaussian process on top of a line and the
groups' own sampling noise. The evidence for a shift is the Bayes factor, averaged over all of them.
"""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from rlgroup_frames._measures.text.pushes import Array

# A shift needs this many steps on either side.
FEWEST_STEPS = 3
# It is judged in a window that has about this many on either side.
_SIDE = 24
_AMPLITUDES = 5
# A temporary shift has both a start and an end to choose, so it needs this much more evidence.
_COST_OF_ENDING = 3.5
_MOST_SHIFTS = 40


@dataclass(frozen=True)
class Shift:
    # The index of the first changed value.
    index: int
    # The logarithm of the Bayes factor.
    evidence: float


@dataclass(frozen=True)
class Curve:
    values: Array
    # The sampling variance of each value.
    variances: Array
    # The smallest shift that matters.
    least: float

    def find_shifts(self, needed: float) -> list[Shift]:
        """The shifts with at least the `needed` evidence, strongest first."""
        values, found = self.values.copy(), list[Shift]()
        fits: dict[int, tuple[float, int, int, float]] = {}
        while len(found) < _MOST_SHIFTS:
            for center in self._find_candidates(values) - fits.keys():
                fits[center] = self._find_best(values, center)
            evidence, start, end, size = max(fits.values(), default=(-math.inf, 0, 0, 0))
            if evidence < needed:
                break
            found.append(Shift(start, evidence))
            if end < len(values):
                found.append(Shift(end, evidence))
            values[start:end] -= size
            fits = {center: fit for center, fit in fits.items() if abs(center - start) > 3 * _SIDE}
        return found

    def score_shift(self, index: int, low: int, high: int) -> float:
        """The z-score of a shift at a known index, using only the values from `low` to `high`."""
        low, high = max(low, index - _SIDE), min(high, index + _SIDE)
        likelihoods, a, b = self._fit(self.values[low:high], low)
        a, b = a[:, index - low, -1], b[:, index - low, -1]
        weights = np.exp((scores := likelihoods + self._compute_evidence(a, b)) - scores.max())
        return float(np.average(b / np.sqrt(a + 1e-300), weights=weights))

    def _find_candidates(self, values: Array) -> set[int]:
        """The centers of the windows in which plain means differ enough for a full fit."""
        n, places = len(values), np.arange(FEWEST_STEPS, len(values) - FEWEST_STEPS + 1)
        sums, noise = (np.concatenate([[0], np.cumsum(x)]) for x in (values, self.variances))
        differs = np.zeros(len(places), bool)
        for width in (FEWEST_STEPS, 8, 16):
            low, high = (places - width).clip(0), (places + width).clip(max=n)
            before, after = places - low, high - places
            gap = (sums[high] - sums[places]) / after - (sums[places] - sums[low]) / before
            variance = (noise[high] - noise[places]) / after**2
            variance += (noise[places] - noise[low]) / before**2
            differs |= (np.abs(gap) >= self.least) & (gap**2 > 12 * variance)
        return set((places[differs] // 16 * 16 + 8).tolist())

    def _find_best(self, values: Array, center: int) -> tuple[float, int, int, float]:
        """The evidence, start, end and size of the best shift that starts near a place."""
        low, high = max(0, center - _SIDE), min(len(values), center + _SIDE)
        likelihoods, a, b = self._fit(values[low:high], low)
        start, end = np.arange(high - low)[:, None], np.arange(1, high - low + 1)[None, :]
        lasts = end == high - low
        possible = (start >= FEWEST_STEPS) & (end - start >= FEWEST_STEPS)
        possible &= (np.abs(low + start - center) <= 10) & (
            lasts | (end <= high - low - FEWEST_STEPS)
        )
        start, end = np.nonzero(possible)
        if not len(start):
            return -math.inf, 0, 0, 0
        a, b, lasts = a[:, start, end], b[:, start, end], end == high - low - 1
        scores = likelihoods[:, None] + self._compute_evidence(a, b)
        evidence = np.logaddexp.reduce(scores) - np.logaddexp.reduce(likelihoods)
        sizes = (b / a)[scores.argmax(axis=0), np.arange(len(start))]
        evidence = np.where(
            np.abs(sizes) >= self.least, evidence - _COST_OF_ENDING * ~lasts, -np.inf
        )
        best = int(evidence.argmax())
        last = len(values) if lasts[best] else low + int(end[best]) + 1
        return float(evidence[best]), low + int(start[best]), last, float(sizes[best])

    def _fit(self, window: Array, low: int) -> tuple[Array, Array, Array]:
        """Per kind of curve: its log-likelihood, and two sums for every stretch of the window.

        With K the covariance and u the stretch, these are a = u'K⁻¹u and b = u'K⁻¹y. Then b/a is
        the size of a shift over that stretch, and 1/a its variance.
        """
        n, y = len(window), (window - window.mean()) / self.least
        noise = self.variances[low : low + n] / self.least**2 + 1e-3
        smallest = 0.4 * math.sqrt(np.median(noise))
        amplitudes = np.geomspace(smallest, max(2 * y.std(), 2 * smallest), _AMPLITUDES)
        shapes, line = _build_covariances(n)
        kinds = (amplitudes[:, None, None, None] ** 2 * shapes).reshape(-1, n, n)
        covariance = kinds + np.diag(noise) + line * (4 * y.var() + noise.mean())
        inverse = np.linalg.inv(covariance)
        weighted = inverse @ y
        likelihoods = -0.5 * (np.linalg.slogdet(covariance)[1] + weighted @ y)
        sums = np.pad(inverse.cumsum(1).cumsum(2), ((0, 0), (1, 0), (1, 0)))
        corner = np.einsum("kii->ki", sums)
        a = corner[:, :-1, None] + corner[:, None, 1:] - 2 * sums[:, :-1, 1:]
        running = np.pad(weighted.cumsum(1), ((0, 0), (1, 0)))
        b = running[:, None, 1:] - running[:, :-1, None]
        return likelihoods, a.clip(1e-12) / self.least**2, b / self.least

    def _compute_evidence(self, a: Array, b: Array) -> Array:
        """The log Bayes factor of a shift. Its prior size is about the spread of the series."""
        prior = max(5 * self.least, 2 * float(self.values.std())) ** 2
        return 0.5 * (b**2 / (a + 1 / prior) - np.log1p(a * prior))


@cache
def _build_covariances(n: int) -> tuple[Array, Array]:
    """The ways in which a healthy curve may wander, and the covariance of a straight line."""
    place = np.arange(n)
    gap = np.abs(place[:, None] - place[None, :])
    rough = [memory**gap for memory in (0.0, 0.6, 0.85, 0.97)]
    smooth = [np.exp(-0.5 * (gap / width) ** 2) for width in (3, 8)]
    along = (place - place.mean()) / n
    return np.array(rough + smooth), 1 + 12 * np.outer(along, along)
