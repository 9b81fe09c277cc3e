"""Try every cure on one run's tokens, and choose the cause."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from rlgroup_frames._measures.causes.exact import try_placeholder, try_shift, try_tokens
from rlgroup_frames._measures.causes.fitted import try_temperature, try_top_p
from rlgroup_frames._measures.causes.growth import try_fresh_weights
from rlgroup_frames._measures.causes.pairs import RESOLUTION, Cure, Flags, Pairs
from rlgroup_frames._words import percent

# Fewer tokens show no pattern.
_FEWEST_TOKENS = 100
_MOST_SOURCES, _MOST_STRETCHES = 8, 6
# verl and slime cap importance weights at 2. Rounding must leave nearly every token within that.
_CAP, _MOST_CAPPED = 2.0, 0.002
# A ratio of 20 is no rounding, even once.
_WILD_GAP = 3.0
# Rounding is as large in one stretch of steps, or one source, as in another, within this factor.
_EVEN = 3.0
# Below this share, a cure does not explain an error that is more than rounding.
_LEAST_REMOVED = 0.1


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    # One or two sentences that name the cause, and say what its cure does.
    finding: str
    # The cures that were tried, and the one for the cause. `precision` and `unknown` have none.
    cures: list[Cure]
    chosen: Cure | None


def diagnose(pairs: Pairs, name_token: Callable[[int], str]) -> Diagnosis:
    """`name_token` says how to speak of each kind of token."""
    cures = _try_cures(pairs, name_token)
    fitting = [cure for cure in cures if cure.fits]
    most = max((measure_removed(pairs, cure) for cure in fitting), default=0)
    # A pattern that is harder to produce by chance wins, unless another explains far more.
    for cure in fitting:
        removed = measure_removed(pairs, cure)
        rest = replace(pairs, trainer=pairs.sampler + np.sign(pairs.gap) * cure.left)
        if removed >= most / 2 and (removed >= _LEAST_REMOVED or _is_small(rest)):
            finding = f"{cure.finding}. {cure.action} removes {percent(removed)} of the error."
            return Diagnosis(cure.cause, finding, cures, cure)
    if pairs.is_new.sum() < _FEWEST_TOKENS:
        return Diagnosis(
            "unknown", "Too few distinct tokens are logged to tell the cause.", cures, None
        )
    if _is_rounding(pairs):
        finding = "Sampler and trainer differ as rounding would make them: a little, and both ways."
        return Diagnosis("precision", finding, cures, None)
    return Diagnosis("unknown", f"No known cause fits. {_describe(pairs)}", cures, None)


def measure_removed(pairs: Pairs, cure: Cure) -> float:
    """The share of the summed absolute differences that a cure removes."""
    total = pairs.error.sum()
    return float(1 - cure.left.sum() / total) if total else 0.0


def _try_cures(pairs: Pairs, name_token: Callable[[int], str]) -> list[Cure]:
    """The surest first."""
    cures = [try_shift(pairs), try_placeholder(pairs)]
    if pairs.is_new.sum() < _FEWEST_TOKENS:
        return cures
    wholes, parts = _list_wholes(pairs), list(_list_suspect_parts(pairs))

    def try_best(attempt: Callable[[Pairs, Flags], Cure], scopes: list[Flags]) -> Cure:
        large = (scope for scope in scopes if (scope & pairs.is_new).sum() >= _FEWEST_TOKENS)
        tried = (attempt(pairs, scope) for scope in large)
        return min(tried, key=lambda cure: (not cure.fits, cure.left.sum()))

    return [
        *cures,
        try_best(lambda pairs, scope: try_tokens(pairs, scope, name_token), wholes + parts),
        try_best(try_top_p, wholes + parts),
        try_best(try_fresh_weights, wholes),
        try_best(try_temperature, wholes + parts),
    ]


def _list_wholes(pairs: Pairs) -> list[Flags]:
    """All tokens, and those of each of the sources with the most error."""
    totals = np.bincount(pairs.source, pairs.error)
    parts = [pairs.source == n for n in np.argsort(-totals, kind="stable")[:_MOST_SOURCES]]
    return [np.ones(len(pairs), bool), *(part for part in parts if not part.all())]


def _list_suspect_parts(pairs: Pairs) -> Iterator[Flags]:
    """The worst rollouts, where a fault that only some of them have is not diluted."""
    level = pairs.sum_by_rollout(pairs.error) / pairs.sum_by_rollout(1 - pairs.probability)
    for share in (0.25, 0.05):
        yield level >= np.quantile(level, 1 - share)


def _is_small(pairs: Pairs) -> bool:
    """Whether importance weights would cap almost no token."""
    typical = pairs.error[pairs.in_sample] if pairs.in_sample.any() else pairs.error
    return bool((typical > np.log(_CAP)).mean() <= _MOST_CAPPED and pairs.error.max() < _WILD_GAP)


def _is_rounding(pairs: Pairs) -> bool:
    typical = pairs.take(pairs.in_sample) if pairs.in_sample.any() else pairs
    gap, error = typical.gap, typical.error
    is_balanced = abs(gap.mean()) <= gap.var() + error.mean() / 3 + RESOLUTION
    steps = np.unique(typical.step)
    stretches = [np.isin(typical.step, own) for own in np.array_split(steps, _MOST_STRETCHES)]
    levels = [
        max(typical.take(part).measure_level(), RESOLUTION)
        for part in (*stretches, *_list_wholes(typical))
        if part.sum() >= _FEWEST_TOKENS
    ]
    is_even = not levels or max(levels) <= _EVEN * min(levels)
    return bool(is_balanced and is_even and _is_small(pairs))


def _describe(pairs: Pairs) -> str:
    """Where the error lies, for whoever must find its cause."""
    largest_first = np.sort(pairs.error)[::-1].cumsum()
    few = (np.searchsorted(largest_first, largest_first[-1] / 2) + 1) / len(pairs)
    return (
        f"Half of the error lies in {percent(float(few))} of the tokens, and the trainer's value "
        f"is the lower one in {percent(float((pairs.gap < 0).mean()))}."
    )
