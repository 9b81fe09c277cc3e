"""Estimates a finding's time course: when it began, and whether it is rising or over."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

import polars as pl

from rlgroup_frames._measures.onset import SURPRISE, find_onset, has_doubled_odds, measure_surprise
from rlgroup_frames._transforms.frames import SOURCE_KEY
from rlgroup_frames._words import format_share

Trend = Literal["rising", "steady", "over"]
# Fewer cases than this are no pattern, whatever their share.
_LEAST_CASES = 3
# The latest steps are this share of all, within these bounds.
_RECENT_SHARE, _FEWEST_RECENT, _MOST_RECENT = 0.1, 3, 10
# A finding is over if its latest rate is below `_FADED` times the earlier rate, and rising if it is
# above `_RISEN` times that.
_FADED, _RISEN = 0.1, 1.25
_SILENT_STEPS = 10


@dataclass(frozen=True)
class Course:
    onset_step: int
    # The share of cases that are affected: from the onset on, and in the latest steps.
    rate: float
    recent_rate: float
    trend: Trend


def name_trend(*, is_over: bool, is_rising: bool) -> Trend:
    if is_over:
        return "over"
    return "rising" if is_rising else "steady"


def estimate_course(found: pl.DataFrame, examined: pl.DataFrame, alike: float = 1) -> Course | None:
    """Estimate the course from the cases `found` and `examined`. Both have `step` and `n`.

    Where cases are not independent, every `alike` of them count as one.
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
    start = _find_start([x * alike for x in k], [x * alike for x in n])
    n_recent = min(max(round(_RECENT_SHARE * len(steps)), _FEWEST_RECENT), _MOST_RECENT)
    recent = max(start, len(steps) - n_recent)
    before, now = (sum(k[start:recent]), sum(n[start:recent])), (sum(k[recent:]), sum(n[recent:]))
    trend: Trend = "steady"
    if before[1] and measure_surprise(before, now) > SURPRISE / 2:
        ratio = (now[0] / now[1]) / (before[0] / before[1]) if before[0] else math.inf
        trend = name_trend(is_over=ratio < _FADED, is_rising=ratio > _RISEN)
    # A rare fault is over once it has been absent for far longer than its usual gap.
    affected = [index for index in range(start, len(k)) if k[index]] or [start]
    gap = (affected[-1] - affected[0]) / max(1, len(affected) - 1)
    if len(k) - 1 - affected[-1] >= max(_SILENT_STEPS, 4 * gap):
        trend = "over"
    return Course(steps[start], sum(k[start:]) / sum(n[start:]), now[0] / (now[1] or 1), trend)


class SourceRate(NamedTuple):
    name: str | None
    rate: float
    onset_step: int | None
    # Whether the data source has steps before the onset. The rate leaves those out.
    is_late: bool
    run_id: str

    def format_rate(self) -> str:
        """The rate as the start of a sentence, such as "From step 70 on, 59%"."""
        since = f"From step {self.onset_step} on, " if self.is_late else ""
        return f"{since}{self.rate:.0%}"


def find_affected_sources(
    found: pl.DataFrame, examined: pl.DataFrame, least: float
) -> list[SourceRate]:
    """The data sources whose rate reaches `least` from its onset on. The most affected is first.

    `found` has a row per case, and `examined` counts all cases in `n`.
    """
    rates = []
    counts = found.group_by(*SOURCE_KEY, "step").len("n")
    counts = counts.sort(pl.col("n").sum().over(SOURCE_KEY), *SOURCE_KEY, descending=True)
    everything = examined.partition_by(SOURCE_KEY, as_dict=True)
    for key, hits in counts.group_by(SOURCE_KEY, maintain_order=True):
        cases, total = everything.get(key, hits), int(hits["n"].sum())
        history = estimate_course(hits, cases)
        rate = history.rate if history else total / (int(cases["n"].sum()) or 1)
        if rate >= least and total >= _LEAST_CASES:
            since = history.onset_step if history else None
            is_late = since is not None and bool((cases["step"] < since).any())
            rates.append(SourceRate(key[1], rate, since, is_late, key[0]))
    return rates


def format_low_rate(found: pl.DataFrame, examined: pl.DataFrame, least: float) -> str:
    """The rate where no source is affected. It reaches `least` only with very few cases."""
    rate = len(found) / max(int(examined["n"].sum()), len(found), 1)
    return f"Under {least:.0%}" if rate < least else format_share(rate)


def _find_start(k: list[float], n: list[float]) -> int:
    """The index of the onset. Without a clear rise from a low rate, that of the first case."""
    start = find_onset(range(len(k)), n, k, is_share=True, direction=1)
    if start is not None:
        before = (sum(k[:start]), sum(n[:start]))
        since = zip(accumulate(k[start:]), accumulate(n[start:]), strict=True)
        if 2 * before[0] <= before[1] and any(
            has_doubled_odds(before, t) and measure_surprise(before, t) > SURPRISE for t in since
        ):
            return start
    return next((index for index, hits in enumerate(k) if hits), 0)
