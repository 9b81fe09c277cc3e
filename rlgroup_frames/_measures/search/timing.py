"""Question 2: when did a measure change, and in what shape?

Each measure's means by step are fitted with many shapes at once. A sudden shape must fit clearly
better than the best ramp, since normal learning is gradual.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from rlgroup_frames._measures.onset import find_onset
from rlgroup_frames._measures.search.matrix import Matrix
from rlgroup_frames._measures.search.stats import (
    Array,
    average,
    compare_shares,
    find_critical_z,
    sum_by,
)

Shape = Literal["ramp", "jump", "window", "period", "after validation", "at validation"]
# By how many units of noise variance each shape must beat a ramp.
_COST: dict[Shape, float] = {"ramp": 0, "jump": 6, "window": 12, "period": 12}
_COST |= {"after validation": 6, "at validation": 6}
FEWEST_STEPS, _LONGEST_PERIOD = 4, 50


@dataclass(frozen=True)
class Change:
    shape: Shape
    # The steps that differ. For a ramp or a jump, all from its onset on.
    steps: tuple[int, ...]
    before: float
    after: float
    # How far it moved, from 0 to 1.
    size: float
    # Whether it is a jump in the run's first steps, where quick changes are normal.
    is_early: bool
    in_validation: bool

    @property
    def is_sudden(self) -> bool:
        return self.shape != "ramp"

    @property
    def is_rise(self) -> bool:
        return self.after > self.before

    def coincides(self, other: "Change | None") -> bool:
        """Whether two sudden changes are one event."""
        if other is None or not (self.is_sudden and other.is_sudden):
            return False
        ours, theirs = set(self.steps), set(other.steps)
        if self.shape == other.shape == "jump":
            return len(ours ^ theirs) <= 1 or self.steps[0] == other.steps[0]
        return len(ours & theirs) >= 0.7 * len(ours | theirs)


def find_changes(matrix: Matrix, *, in_validation: bool = False) -> dict[int, Change]:
    """The changes that are beyond chance, by their measure's column."""
    sample = matrix.sample
    rows = sample.in_validation if in_validation else sample.in_training
    steps = np.unique(sample.step[rows])
    if len(steps) < FEWEST_STEPS:
        return {}
    hits, cases = (sum_by(v[rows], sample.step[rows]) for v in (matrix.filled, matrix.known))
    total = np.maximum(cases.sum(axis=0), 1)
    share = hits.sum(axis=0) / total
    excess, gaps = hits - cases * share, (matrix.filled[rows] - share) * matrix.known[rows]
    validations = np.unique(sample.step[sample.in_validation & ~rows])
    fits = {
        shape: _fit(profiles, excess, cases) for shape, profiles in _list_shapes(steps, validations)
    }
    fits["window"] = _fit_windows(excess, cases)
    shapes, gains = list(fits), np.array([gain for gain, _ in fits.values()])
    unexplained = (excess**2 / np.maximum(cases, 1)).sum(axis=0) - gains.max(axis=0)
    noise = np.maximum(unexplained / max(len(steps) - 3, 1), (gaps**2).sum(axis=0) / total + 1e-9)
    best = (gains - np.array([_COST[shape] for shape in shapes])[:, None] * noise).argmax(axis=0)
    profiles = np.array([fits[shapes[shape]][1][column] for column, shape in enumerate(best)]).T
    hits_in, cases_in = ((values * (profiles > 0.5)).sum(axis=0) for values in (hits, cases))
    by_group = (sum_by(gaps, sample.group[rows]) ** 2).sum(axis=0) / total
    dispersion = np.maximum(by_group, noise) / np.maximum(share * (1 - share), 1e-9)
    z = compare_shares(hits_in, cases_in, hits.sum(axis=0) - hits_in, total - cases_in)
    # Every stretch that was tried counts as a test.
    choices = {"window": len(steps) ** 2 / 2, "period": 200, "jump": len(steps)}
    tried = np.array([choices.get(shape, 10) for shape in shapes])[best]
    changes = {}
    for column in np.flatnonzero(z / np.sqrt(dispersion) > find_critical_z(matrix.n_tests * tried)):
        shape, profile = shapes[best[column]], profiles[:, column]
        if change := _make_change(matrix, int(column), rows, steps, shape, profile):
            changes[int(column)] = change
    return changes


def _list_shapes(steps: Array, validations: Array) -> Iterator[tuple[Shape, Array]]:
    """For each shape, its profiles over the steps, from 0 to 1."""
    n, place = len(steps), np.arange(len(steps))
    grid = np.unique(np.linspace(0, n - 1, 17).astype(int))
    spans = [(a, b) for a in grid for b in grid if b - a >= max(3, n / 6)]
    yield "ramp", np.array([((place - a) / (b - a)).clip(0, 1) for a, b in spans])
    yield "jump", place >= np.arange(1, n, 1 + n // 400)[:, None]
    periods = range(2, min(n // 3, _LONGEST_PERIOD) + 1)
    beats = [steps % period == phase for period in periods for phase in range(period)]
    if beats := [beat for beat in beats if 3 <= beat.sum() <= n / 2 + 1]:
        yield "period", np.array(beats)
    following = np.isin(place, np.searchsorted(steps, validations, "right"))
    if 2 <= following.sum() <= n / 2:
        yield "after validation", following[None]
    if 2 <= (same := np.isin(steps, validations)).sum() <= n / 2:
        yield "at validation", same[None]


def _fit(profiles: Array, excess: Array, cases: Array) -> tuple[Array, Array]:
    """For each measure: the sum of squares that its best profile explains, and that profile."""
    profiles = profiles.astype(np.float32)
    spread = profiles**2 @ cases - (profiles @ cases) ** 2 / np.maximum(cases.sum(axis=0), 1)
    gains = (profiles @ excess) ** 2 / np.maximum(spread, 0.5)
    return gains.max(axis=0), profiles[gains.argmax(axis=0)]


def _fit_windows(excess: Array, cases: Array) -> tuple[Array, Array]:
    """`_fit` for stretches that begin after the first step and end before the last."""
    n = len(excess)
    widths = {*range(1, min(n - 1, 48)), *np.geomspace(1, n - 2, 40).astype(int).tolist()}
    starts = [np.arange(1, n - width, 1 + width // 48 + n // 400) for width in widths]
    first = np.concatenate(starts)
    end = first + np.repeat(list(widths), list(map(len, starts)))
    sums, sizes = (np.pad(values.cumsum(axis=0), ((1, 0), (0, 0))) for values in (excess, cases))
    inside = sizes[end] - sizes[first]
    spread = inside - inside**2 / np.maximum(sizes[-1], 1)
    gains = (sums[end] - sums[first]) ** 2 / np.maximum(spread, 0.5)
    best, place = gains.argmax(axis=0), np.arange(n)
    profiles = (place >= first[best, None]) & (place < end[best, None])
    return gains.max(axis=0), profiles.astype(np.float32)


def _make_change(
    matrix: Matrix, column: int, rows: Array, steps: Array, shape: Shape, profile: Array
) -> Change | None:
    """The change for the chosen shape. None if it is tiny, or rests on two groups or fewer."""
    sample, raw, edge = matrix.sample, matrix.raw[:, column], max(len(steps) // 8, 2)
    sides = (steps[:edge], steps[-edge:])
    if shape != "ramp":
        sides = (steps[profile == 0], steps[profile > 0])
    before, after = (rows & np.isin(sample.step, side) & np.isfinite(raw) for side in sides)
    values = matrix.values[:, column]
    # Two sides' mean ranks can differ by a half at most.
    size = abs(average(values[after]) - average(values[before])) * (
        1 if matrix.is_flag[column] else 1.6
    )
    if not size > 0.02 or sample.count_groups(after) <= 2:
        return None
    changed = steps[profile > 0]
    if shape == "ramp":
        known = rows & np.isfinite(raw)
        totals, counts = (sum_by(v[known], sample.step[known]) for v in (raw, np.ones(sample.n)))
        with_values = np.unique(sample.step[known]).tolist()
        is_share = bool(matrix.is_flag[column])
        onset = find_onset(with_values, counts.tolist(), totals.tolist(), is_share=is_share)
        changed = changed if onset is None else steps[steps >= onset]
    return Change(
        shape,
        tuple(changed.tolist()),
        average(raw[before]),
        average(raw[after]),
        min(size, 1),
        is_early=shape == "jump" and len(steps) - len(changed) < max(len(steps) / 8, 2),
        in_validation=bool(sample.in_validation[rows].all()),
    )
