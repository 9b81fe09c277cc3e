"""The geometry of the report's charts, which `templates/plots.html` writes as inline SVG.

Places are percentages of a plot, from its left and its top. Marks stretch with the page, while
labels are ordinary text and keep their size.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import polars as pl

Point = tuple[float, float]
# Beyond this, differences between values overflow.
_LARGEST = 1e150
# A jump is this many times the mean move between neighbours, and this share of the range.
_JUMP, _JUMP_SHARE = 8, 0.4


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    # `steps`, `share` or `number`.
    kind: str = "number"

    @classmethod
    def spanning(cls, values: Iterable[float], kind: str = "number") -> "Axis":
        known = [value for value in values if is_drawable(value)] or [0]
        low, high = min(known), max(known)
        if high - low <= 1e-9 * max(1, abs(high)):
            high = low + max(1, abs(low))
        if kind == "steps":
            return cls(low, high, kind)
        gap = cls(low, high).gap()
        return cls(math.floor(low / gap) * gap, math.ceil(high / gap) * gap, kind)

    def place(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    def gap(self) -> float:
        """The round distance between ticks: 1, 2 or 5 times a power of ten."""
        least = (self.high - self.low) / (6 if self.kind == "steps" else 5)
        power = 10.0 ** math.floor(math.log10(least))
        gap = next(n * power for n in (1, 2, 5, 10) if n * power >= least * (1 - 1e-9))
        return max(1, gap) if self.kind == "steps" else gap

    def ticks(self) -> list[tuple[float, str]]:
        """Places and labels.

        >>> Axis(0, 2, "steps").ticks()
        [(0.0, '0'), (50.0, '1'), (100.0, '2')]
        """
        gap, form = self.gap(), {"steps": ".0f", "share": ".0%", "number": ".5g"}[self.kind]
        first, last = math.ceil(self.low / gap - 1e-6), math.floor(self.high / gap + 1e-6)
        return [(self.place(n * gap), format(n * gap, form)) for n in range(first, last + 1)]


@dataclass
class Shape:
    # CSS classes: how it is drawn, and in which colour.
    look: str
    path: str


@dataclass
class Plot:
    title: str
    note: str
    x: Axis
    y: Axis | None
    x_title: str = "step"
    shapes: list[Shape] = field(default_factory=list)
    # The look and the name of each entry.
    legend: list[tuple[str, str]] = field(default_factory=list)

    def add_curve(self, name: str, look: str, points: list[Point], breaks: Sequence[int]) -> None:
        """A faint line through the points, and a bold one for their trend."""
        self.legend.append((f"line {look}", name))
        trend = smoothed(points, breaks)
        if trend != points:
            self.shapes.append(Shape(f"line faint {look}", self._line(points)))
        self.shapes.append(Shape(f"line {look}", self._line(trend)))

    def add_dots(self, name: str, look: str, points: list[Point]) -> None:
        self.legend.append((f"dots {look}", name))
        self.shapes.append(Shape(f"dots {look}", "".join(self._line([p]) for p in points)))

    def add_boxes(self, name: str, look: str, boxes: Iterable[tuple[Point, Point]]) -> None:
        """Rectangles, each given by two opposite corners."""
        corners = ((self._place(a), self._place(b)) for a, b in boxes)
        path = "".join(f"M{x:g} {y:g}H{x2:g}V{y2:g}H{x:g}z" for (x, y), (x2, y2) in corners)
        self.legend.append((f"box {look}", name))
        self.shapes.append(Shape(f"box {look}", path))

    def _place(self, point: Point) -> Point:
        return self.x.place(point[0]), round(100 - (self.y or SHARES).place(point[1]), 1)

    def _line(self, points: list[Point]) -> str:
        # A stroke of no length is drawn as a dot, so a lone point shows too.
        return "M" + " ".join(f"{x:g} {y:g}" for x, y in map(self._place, points)) + "h0"


SHARES = Axis(0, 1, "share")


def is_drawable(value: float | None) -> bool:
    return value is not None and abs(value) < _LARGEST


def smoothed(points: list[Point], breaks: Sequence[int]) -> list[Point]:
    """A moving mean over about a twelfth of the points. It never reaches across a break or a
    jump, so that an abrupt change stays abrupt."""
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
