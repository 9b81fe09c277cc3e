"""Format a behavior's name, share and trend in a few characters."""

from collections.abc import Sequence

from rlgroup_frames._queries.groups import Row
from rlgroup_frames._queries.outline import downsample
from rlgroup_frames._words import format_share, shorten

_BARS = "▁▂▃▄▅▆▇█"
_POINTS = 8


def draw_bars(values: Sequence[float], points: int = _POINTS, least_top: float = 0.0) -> str:
    """Values as small bars that start from 0. Neighbors are averaged to fit.

    >>> draw_bars([0, 0, 0.5, 0.5, 1, 1], 3)
    '▁▅█'
    """
    means = downsample(values, points)
    top = max([*means, least_top]) or 1
    return "".join(_BARS[min(7, max(0, int(8 * mean / top)))] for mean in means)


def format_name(behavior: Row, most: int = 60) -> str:
    name = shorten(behavior["name"], most)
    return f'"{name}"' if behavior["kind"] == "phrase" else name


def format_level(behavior: Row, value: float | None) -> str:
    if value is None:
        return "–"
    if behavior["is_mean"]:
        if abs(value) < 1:
            return f"{value:.2g}"
        return f"{value:,.0f}" if abs(value) >= 10 else f"{value:.1f}"
    return format_share(value)
