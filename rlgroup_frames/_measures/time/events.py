"""Group the shifts in a run's series into events, and compare the steps before and after."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import polars as pl

from rlgroup_frames._measures.base import map_metrics
from rlgroup_frames._measures.onset import find_onset
from rlgroup_frames._measures.sums import COMPONENT
from rlgroup_frames._measures.text.pushes import Array
from rlgroup_frames._measures.time.series import BEHAVIOR
from rlgroup_frames._measures.time.shifts import FEWEST_STEPS, Curve

# Each side of a change is measured over at most this many steps.
_SIDE_STEPS = 10
# Measures, components and these are searched for shifts. Others are only measured at an event.
_ALSO_SEARCHED = ["batch_share", "similarity"]
_REWARDS = ["reward", "paid_if_right", "paid_if_wrong"]
# The smallest shifts that matter. Any other metric must move by a fifth of its level.
_LEAST = {"batch_share": 0.15, "similarity": 0.15, "flat_share": 0.1}
_LEAST_OF_SHARE = 0.05
_LEAST_OF_RANGE = 0.05
# There are many series, so all but the run's reward need this much more evidence.
_COST_OF_SEARCH = 2.0
# The z-score that is enough when the step is already known.
SUPPORTS = 2.5


@dataclass(frozen=True)
class Move:
    """One metric on both sides of a step."""

    data_source: str | None
    metric: str
    before: float
    after: float
    # The standard error of the difference, and the shift's z-score against the trend.
    error: float
    z: float
    # Whether the difference is large enough to report.
    matters: bool

    @property
    def difference(self) -> float:
        return self.after - self.before


@dataclass(frozen=True)
class Event:
    step: int
    # The steps that each side is measured over.
    before: list[int]
    after: list[int]
    moves: list[Move]

    def list_shifts(self) -> list[Move]:
        return [move for move in self.moves if move.matters and abs(move.z) >= SUPPORTS]


@dataclass
class _Series:
    data_source: str | None
    metric: str
    rows: pl.DataFrame
    # The range of the run's rewards.
    span: float

    @cached_property
    def steps(self) -> Array:
        return self.rows["step"].to_numpy()

    @cached_property
    def curve(self) -> Curve:
        values = self.rows["value"].to_numpy()
        groups = self.rows["n_groups"].fill_null(1).to_numpy().astype(float)
        # One step has too few groups for a good variance, so its neighbors' groups are pooled in.
        squares = (groups - 1) * self.rows["std"].fill_null(0).to_numpy() ** 2
        near, weight = (np.convolve(x, np.ones(11))[5:-5] for x in (squares, groups - 1))
        pooled = np.maximum(near / weight.clip(1), 0.3 * squares.sum() / max(1, (groups - 1).sum()))
        return Curve(values, pooled / groups, self._find_least_shift(values))

    def _find_least_shift(self, values: Array) -> float:
        if self.metric in _REWARDS:
            return _LEAST_OF_RANGE * self.span
        if self.metric.startswith(COMPONENT):
            return max(_LEAST_OF_RANGE * self.span, 0.1 * float(np.abs(values).max()))
        if (one := map_metrics().get(self.metric)) and not one.is_mean:
            return _LEAST_OF_SHARE
        least = 0.15 if self.metric.startswith(BEHAVIOR) else _LEAST.get(self.metric)
        return least or 0.2 * float(np.median(np.abs(values)) or np.abs(values).max() or 1)

    def is_growing_at(self, step: int) -> bool:
        values = self.curve.values
        before, after = values[self.steps < step], values[self.steps >= step]
        sides = before[-FEWEST_STEPS:], after[:FEWEST_STEPS]
        return all(map(len, sides)) and bool(sides[1].mean() - sides[0].mean() >= self.curve.least)

    def find_rise(self, first: int, last: int) -> int | None:
        rows = self.rows.filter(pl.col("step").is_between(first, last))
        steps, counts, totals = (
            column.to_list() for column in (rows["step"], rows["n"], rows["n"] * rows["value"])
        )
        return find_onset(steps, counts, totals, is_share=True, direction=1)

    def compare(self, before: list[int], after: list[int], low: int, high: int) -> Move | None:
        """`low` is the step of the previous event, and `high` that of the next."""
        curve, sides = self.curve, [np.isin(self.steps, side) for side in (before, after)]
        if not all(side.any() for side in sides):
            return None
        sizes = self.rows["n"].fill_null(1).to_numpy()
        first, second = (np.average(curve.values[s], weights=sizes[s]) for s in sides)
        variance = sum(
            max(curve.variances[s].mean(), curve.values[s].var(ddof=s.sum() > 1)) / s.sum()
            for s in sides
        )
        matters = bool(abs(second - first) >= curve.least)
        places = np.searchsorted(self.steps, [after[0], low, high]).tolist()
        z = curve.score_shift(*places) if matters else 0.0
        if z * (second - first) < 0:
            z = 0.0  # the shift against the trend contradicts the plain means
        return Move(self.data_source, self.metric, first, second, math.sqrt(variance), z, matters)


class History:
    """All series of one run and split. The rows are those of `series`."""

    def __init__(self, rows: pl.DataFrame, span: float) -> None:
        rows = rows.drop_nulls("step").filter(pl.col("value").is_finite())
        self._steps = rows.drop_nulls("n_groups")["step"].unique().sort().to_list()
        self._n_sources = rows["data_source"].drop_nulls().n_unique()
        # A lone source only repeats the run.
        if self._n_sources == 1:
            rows = rows.filter(pl.col("data_source").is_null())
        self._series = [
            _Series(source, metric, own, span)
            for (source, metric), own in rows.group_by("data_source", "metric", maintain_order=True)
        ]

    def find_events(self) -> Iterator[Event]:
        places: list[int] = []
        for _, step in sorted(self._find_shifts(), reverse=True):
            place = self._steps.index(step)
            if all(abs(place - other) >= FEWEST_STEPS for other in places):
                places.append(place)
        # A fault may take a few steps to develop. All shifts since its onset are one event.
        starts: dict[int, int] = {}
        edges = [0, *sorted(places), len(self._steps)]
        for place, high in reversed(list(pairwise(edges[1:]))):
            if place < min(starts.values(), default=high):
                low = max((edge for edge in edges if edge < place - _SIDE_STEPS), default=0)
                starts[place] = self._find_start(low, place, high, places)
        kept = sorted(starts)
        ends = [*(starts[place] for place in kept[1:]), len(self._steps)]
        for low, place, high in zip([0, *kept], kept, ends, strict=False):
            yield self._make_event(low, place, high, _SIDE_STEPS, max(starts[place], low + 1))

    def _find_start(self, low: int, place: int, high: int, shifts: list[int]) -> int:
        """The index at which a growing fault began, if that is just before a shift.

        Else `place`.
        """
        faults = {metric for metric, one in map_metrics().items() if one.has_cases()}
        onsets = [
            series.find_rise(self._steps[low], self._steps[high - 1])
            for series in self._series
            if series.metric in faults and series.is_growing_at(self._steps[place])
        ]
        near = [
            index
            for index in range(max(low + 1, place - _SIDE_STEPS), place)
            if any(index <= shift <= index + FEWEST_STEPS for shift in shifts)
        ]
        return next((index for index in near if self._steps[index] in onsets), place)

    def around(self, step: int, width: int) -> Event | None:
        place = int(np.searchsorted(self._steps, step))
        return (
            self._make_event(0, place, len(self._steps), width)
            if 0 < place < len(self._steps)
            else None
        )

    def _find_shifts(self) -> Iterator[tuple[float, int]]:
        """The evidence and the step of each shift in any series."""
        searched = {*map_metrics(), *_ALSO_SEARCHED}
        for series in self._series:
            is_searched = series.metric in searched or series.metric.startswith(COMPONENT)
            if is_searched and len(series.steps) >= 2 * FEWEST_STEPS:
                needed = math.log(max(30, len(self._steps)))
                if (series.data_source, series.metric) != (None, "reward"):
                    alike = self._n_sources if series.data_source else 1
                    needed += _COST_OF_SEARCH + math.log(alike)
                for shift in series.curve.find_shifts(needed):
                    yield shift.evidence, int(series.steps[shift.index])

    def _make_event(self, low: int, place: int, high: int, width: int, start: int = 0) -> Event:
        """The steps from `start` up to `place` are the change itself, and on neither side."""
        start = start or place
        before = self._steps[max(low, start - width) : start]
        after = self._steps[place : min(high, place + width)]
        bounds = self._steps[low], self._steps[high - 1] + 1
        moves = (series.compare(before, after, *bounds) for series in self._series)
        return Event(self._steps[start], before, after, [move for move in moves if move])
