"""Put metrics and their changes into words."""

from rlgroup_frames._measures.base import map_metrics
from rlgroup_frames._measures.sums import COMPONENT
from rlgroup_frames._measures.time.series import BEHAVIOR
from rlgroup_frames._words import shorten

_OF_GROUPS = {
    "flat_share": "flat groups",
    "similarity": "sibling similarity",
    "batch_share": "the share of the batch",
}


def name_metric(metric: str) -> str:
    if metric.startswith(BEHAVIOR):
        return f'"{shorten(metric.removeprefix(BEHAVIOR), 40)}"'
    if one := map_metrics().get(metric):
        return one.label or (one.says if one.is_mean and metric != "reward" else metric)
    return _OF_GROUPS.get(metric, metric.removeprefix(COMPONENT))


def format_amount(metric: str, value: float) -> str:
    one = map_metrics().get(metric)
    if (one and not one.is_mean) or metric in _OF_GROUPS or metric.startswith(BEHAVIOR):
        return f"{value:.0%}"
    size = abs(value)
    if 20 <= size < 1e9:
        return f"{value:,.0f}"
    return f"{value:.2f}" if 0.05 <= size < 20 or not size else f"{value:.2g}"


def describe_move(metric: str, source: str | None, before: float, after: float) -> str:
    """One move as a clause.

    >>> describe_move("loops", "sub", 0.0, 0.9)
    'loops and gibberish in sub went from 0% to 90%'
    """
    what = name_metric(metric) + (f" in {shorten(source, 40)}" if source else "")
    if metric == "batch_share":
        what = f"the share of {shorten(source or '', 40)} in the batch"
    return f"{what} went from {format_amount(metric, before)} to {format_amount(metric, after)}"
