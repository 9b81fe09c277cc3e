"""A finding's course over the steps: when its rate left the background, and where it stands."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

import polars as pl

from rlgroup_frames._transforms.frames import SOURCE_KEY

Trend = Literal["rising", "steady", "over"]
# Twice the log-likelihood by which two rates must beat one. It is high, since the steps to
# compare are searched for, and since siblings do not fail independently.
_SURPRISE = 16
# Fewer cases than this are no pattern, whatever their share.
_LEAST_CASES = 3
# The latest steps are this share of all, within these bounds.
_RECENT_SHARE, _FEWEST_RECENT, _MOST_RECENT = 0.1, 3, 10
# A finding is over, or rising, when its latest rate is this many times the earlier one.
_FADED, _RISEN = 0.1, 1.25
_SILENT_STEPS = 10


@dataclass(frozen=True)
class Course:
    onset_step: int
    # The share of cases that are affected: from the onset on, and in the latest steps.
    rate: float
    recent_rate: float
    trend: Trend


def trend_of(*, is_over: bool, is_rising: bool) -> Trend:
    if is_over:
        return "over"
    return "rising" if is_rising else "steady"


def course(found: pl.DataFrame, examined: pl.DataFrame, alike: float = 1) -> Course | None:
    """Both frames have `step` and `n`: how many cases were found, and how many were examined.

    `alike` cases count as one, where they do not come independently.
    """
    hits, cases = (
        dict(f.drop_nulls("step").group_by("step").agg(pl.col("n").sum()).iter_rows())
        for f in (found, examined)
    )
    if not hits:
        return None
    steps = sorted(cases.keys() | hits.keys())
    k = [hits.get(step, 0) / alike for step in steps]
    n = [max(cases.get(step, 0), hits.get(step, 0)) / alike for step in steps]
    start = onset(k, n)
    n_recent = min(max(round(_RECENT_SHARE * len(steps)), _FEWEST_RECENT), _MOST_RECENT)
    recent = max(start, len(steps) - n_recent)
    before, now = (sum(k[start:recent]), sum(n[start:recent])), (sum(k[recent:]), sum(n[recent:]))
    trend: Trend = "steady"
    if before[1] and surprise(before, now) > _SURPRISE / 2:
        ratio = (now[0] / now[1]) / (before[0] / before[1]) if before[0] else math.inf
        trend = trend_of(is_over=ratio < _FADED, is_rising=ratio > _RISEN)
    # Rare cases are over once the silence is far longer than the gaps between them were.
    affected = [index for index in range(start, len(k)) if k[index]] or [start]
    gap = (affected[-1] - affected[0]) / max(1, len(affected) - 1)
    if len(k) - 1 - affected[-1] >= max(_SILENT_STEPS, 4 * gap):
        trend = "over"
    return Course(steps[start], sum(k[start:]) / sum(n[start:]), now[0] / (now[1] or 1), trend)


class SourceRate(NamedTuple):
    name: str | None
    rate: float
    onset_step: int | None
    # Whether the source has steps before that, which the rate leaves out.
    is_late: bool

    def share(self) -> str:
        """The rate, to begin a sentence with."""
        since = f"From step {self.onset_step} on, " if self.is_late else ""
        return f"{since}{self.rate:.0%}"


def rates_by_source(found: pl.DataFrame, examined: pl.DataFrame, least: float) -> list[SourceRate]:
    """The data sources whose rate reaches `least` from its onset on. The most affected is first.

    `found` has a row per case, and `examined` counts all cases in `n`.
    """
    rates = []
    counts = found.group_by(*SOURCE_KEY, "step").len("n")
    counts = counts.sort(pl.col("n").sum().over(SOURCE_KEY), *SOURCE_KEY, descending=True)
    everything = examined.partition_by(SOURCE_KEY, as_dict=True)
    for key, hits in counts.group_by(SOURCE_KEY, maintain_order=True):
        cases, total = everything.get(key, hits), int(hits["n"].sum())
        history = course(hits, cases)
        rate = history.rate if history else total / (int(cases["n"].sum()) or 1)
        if rate >= least and total >= _LEAST_CASES:
            since = history.onset_step if history else None
            is_late = since is not None and bool((cases["step"] < since).any())
            rates.append(SourceRate(key[1], rate, since, is_late))
    return rates


def onset(k: list[float], n: list[float]) -> int:
    """The index at which the rate k/n first rises above its background, or else its first case."""
    start = len(k)
    while (rise := _rise(k[:start], n[:start])) is not None:
        start = rise
    if start == len(k):
        return next((index for index, hits in enumerate(k) if hits), 0)
    # A slow rise begins before it can be proved.
    while start > 1:
        background, step = (sum(k[: start - 1]), sum(n[: start - 1])), (k[start - 1], n[start - 1])
        above = step[0] * background[1] > 2 * background[0] * step[1]
        if not above or (background[0] and surprise(background, step) < _SURPRISE / 4):
            break
        start -= 1
    return start


def surprise(first: tuple[float, float], second: tuple[float, float]) -> float:
    """How much better two rates explain two counts of (hits, cases) than one does."""
    pooled = (first[0] + second[0], first[1] + second[1])
    return 2 * (_likelihood(*first) + _likelihood(*second) - _likelihood(*pooled))


def _rise(k: list[float], n: list[float]) -> int | None:
    """Where the stretch begins that stands out most from the steps before it, if any does."""
    rate = sum(k) / (sum(n) or 1)
    excess = [0.0, *accumulate(hits - rate * cases for hits, cases in zip(k, n, strict=True))]
    best, start, end, lowest = 0.0, 0, 0, 0
    for index, value in enumerate(excess):
        if value <= excess[lowest]:
            lowest = index
        elif value - excess[lowest] > best:
            best, start, end = value - excess[lowest], lowest, index
    before, inside = (sum(k[:start]), sum(n[:start])), (sum(k[start:end]), sum(n[start:end]))
    # The odds, since a rate that is high already cannot double.
    doubled = inside[0] * (before[1] - before[0]) > 2.2 * before[0] * (inside[1] - inside[0])
    return start if start and doubled and surprise(before, inside) > _SURPRISE else None


def _likelihood(hits: float, cases: float) -> float:
    return sum(part * math.log(part / cases) for part in (hits, cases - hits) if part > 1e-9)
