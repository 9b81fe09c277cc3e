"""The one chart that pages draw: curves over steps. `templates/chart.html` writes it as SVG.

Positions are percentages of the plot, so lines stretch with the page while labels keep their size.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise

import polars as pl

from rlgroup_frames._words import format_number, format_share

# A step and a value.
Point = tuple[float, float]
# Beyond this, differences between values overflow.
_LARGEST = 1e150
# A jump is this many times the mean move between neighbors, and this share of the range.
_JUMP, _JUMP_SHARE = 8, 0.4
# The Tab key stops at about this many steps of a chart, so that it soon moves on.
_TAB_STOPS = 8
# On a phone, a change's label is this wide.
_LABEL_PERCENT = 12


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    # `steps`, `share` or `number`.
    kind: str = "number"

    @classmethod
    def span(cls, values: Iterable[float], kind: str = "number") -> "Axis":
        known = [value for value in values if is_drawable(value)] or [0]
        low, high = min(known), max(known)
        if high - low <= 1e-9 * max(1, abs(high)):
            high = low + max(1, abs(low))
        if kind == "steps":
            return cls(low, high, kind)
        gap = cls(low, high).gap
        return cls(math.floor(low / gap) * gap, math.ceil(high / gap) * gap, kind)

    def place(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    @property
    def gap(self) -> float:
        """The round distance between ticks: 1, 2 or 5 times a power of ten."""
        least = (self.high - self.low) / (6 if self.kind == "steps" else 5)
        power = 10.0 ** math.floor(math.log10(least))
        gap = next(n * power for n in (1, 2, 5, 10) if n * power >= least * (1 - 1e-9))
        return max(1, gap) if self.kind == "steps" else gap

    def list_ticks(self) -> list[tuple[float, str]]:
        """The position and label of each tick.

        >>> Axis(0, 2, "steps").list_ticks()
        [(0.0, '0'), (50.0, '1'), (100.0, '2')]
        """
        gap, form = self.gap, {"steps": ".0f", "share": ".0%", "number": ".5g"}[self.kind]
        first, last = math.ceil(self.low / gap - 1e-6), math.floor(self.high / gap + 1e-6)
        return [(self.place(n * gap), format(n * gap, form)) for n in range(first, last + 1)]


SHARES = Axis(0, 1, "share")


@dataclass
class Curve:
    # What the legend says. A chart's only curve needs no name.
    name: str
    # In the order of their steps, and with values that are `is_drawable`.
    points: list[Point]
    # A color from `c0` to `c5`, and perhaps `dashed`.
    look: str = "c0"
    # By step, the address that a point leads to.
    links: Mapping[float, str] = field(default_factory=dict)
    # The filter for the rollouts behind it: their `split`, `source`, `answer` or `behavior`.
    about: Mapping[str, str | None] = field(default_factory=dict)


@dataclass
class Dot:
    look: str
    y: float
    text: str
    link: str | None


@dataclass
class Stop:
    """The strip around one step, which shows its values on hover and focus."""

    step: float
    place: float
    left: float
    width: float
    takes_tab: bool
    dots: list[Dot]


@dataclass
class Chart:
    title: str
    note: str
    curves: list[Curve]
    # A vertical line is drawn at each step, and any words are listed under the chart.
    changes: Sequence[tuple[int, str]] = ()
    # Without these, an axis spans the points.
    steps: Axis | None = None
    values: Axis | None = None

    @cached_property
    def x(self) -> Axis:
        return self.steps or Axis.span((x for c in self.curves for x, _ in c.points), "steps")

    @cached_property
    def y(self) -> Axis:
        return self.values or Axis.span(y for c in self.curves for _, y in c.points)

    def trace_paths(self) -> Iterator[tuple[str, str]]:
        """CSS classes and SVG paths: a faint line for the points, and a bold one for the trend."""
        for curve in self.curves:
            trend = smooth(curve.points, [step for step, _ in self.changes])
            if trend != curve.points:
                yield f"raw {curve.look}", self._trace(curve.points)
            if trend:
                yield curve.look, self._trace(trend)

    def list_rules(self) -> Iterator[tuple[float, str]]:
        """The position of each change, with its step as a label if there is room."""
        last_label = -math.inf
        for step in sorted({step for step, _ in self.changes if self.x.low <= step <= self.x.high}):
            place = self.x.place(step)
            has_room = place - last_label > _LABEL_PERCENT
            last_label = place if has_room else last_label
            yield place, str(step) if has_room else ""

    def list_stops(self) -> Iterator[Stop]:
        dots, spell = defaultdict(list), format_share if self.y.kind == "share" else format_number
        for curve in self.curves:
            for step, value in curve.points:
                text = f"{spell(value)} {curve.name}".strip()
                dots[step].append(
                    Dot(curve.look, self._find_height(value), text, curve.links.get(step))
                )
        steps = sorted(dots)
        places = [self.x.place(step) for step in steps]
        edges = [0, *(round((a + b) / 2, 2) for a, b in pairwise(places)), 100]
        tabbed = {
            *steps[:: math.ceil(len(steps) / _TAB_STOPS) or 1],
            *steps[-1:],
            *dict(self.changes),
        }
        for step, place, (left, right) in zip(steps, places, pairwise(edges), strict=False):
            yield Stop(step, place, left, round(right - left, 2), step in tabbed, dots[step])

    def _find_height(self, value: float) -> float:
        return round(100 - self.y.place(value), 1)

    def _trace(self, points: list[Point]) -> str:
        # A stroke of no length is drawn as a dot, so a lone point shows too.
        return (
            "M"
            + " ".join(f"{self.x.place(x):g} {self._find_height(y):g}" for x, y in points)
            + "h0"
        )


def is_drawable(value: float | None) -> bool:
    return value is not None and abs(value) < _LARGEST


def smooth(points: list[Point], breaks: Sequence[int]) -> list[Point]:
    """A moving mean over about a twelfth of the points.

    It never averages across a break or a jump, so an abrupt change stays abrupt.
    """
    window = 2 * (len(points) // 24) + 1
    if window == 1:
        return points
    moves = [abs(b[1] - a[1]) for a, b in pairwise(points)]
    extent = max(y for _, y in points) - min(y for _, y in points)
    jump = max(_JUMP * sum(moves) / max(1, len(moves)), _JUMP_SHARE * extent)
    cuts = (
        move > jump or any(a[0] < step <= b[0] for step in breaks)
        for move, (a, b) in zip(moves, pairwise(points), strict=True)
    )
    steps, values = zip(*points, strict=True)
    curve = pl.DataFrame({"y": values, "side": list(accumulate(cuts, initial=0))}, strict=False)
    trend = pl.col("y").rolling_mean(window, min_samples=1, center=True).over("side")
    return list(zip(steps, curve.select(trend).to_series(), strict=True))
