"""Try every correction on one run's tokens, and choose the cause."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from rlgroup_frames._measures.causes.advice import ADVICE, NOT_LOGPROBS
from rlgroup_frames._measures.causes.exact import try_placeholder, try_shift, try_tokens
from rlgroup_frames._measures.causes.fitted import try_temperature, try_top_p
from rlgroup_frames._measures.causes.growth import try_fresh_weights
from rlgroup_frames._measures.causes.pairs import HIGHEST, RESOLUTION, Correction, Flags, Pairs
from rlgroup_frames._words import format_share, pluralize

# Fewer tokens cannot show a pattern.
_FEWEST_TOKENS = 100
_MOST_SOURCES, _MOST_STRETCHES = 8, 6
# verl and slime cap importance weights at 2. Rounding must leave nearly every token within that.
_CAP, _MOST_CAPPED = 2.0, 0.002
# A probability ratio of 20 is never rounding, even for one token.
_WILD_GAP = 3.0
# Rounding error is the same in all steps and data sources, within this factor.
_EVEN = 3.0
# A correction must remove this share of the error, unless only rounding is left.
_LEAST_REMOVED = 0.1
# If a larger share of the values is above 0, they are not log-probabilities.
_MOST_POSITIVE = 0.01
# Noise on a token that is almost certain may reach a little above 0, but not this far.
_BEYOND_NOISE = 0.25


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    # One or two sentences that name the cause, and say how much error its correction removes.
    finding: str
    advice: str
    # The corrections that were tried, for the `cures` table.
    cures: list[Correction]
    # The tokens that show the fault. None if the cause is unknown or only rounding.
    affected: Flags | None = None


def diagnose(pairs: Pairs, name_token: Callable[[int], str]) -> Diagnosis:
    """Find the cause. `name_token` gives the words for a value of `pairs.token`."""
    corrections = _try_corrections(pairs, name_token)
    chosen = _choose_correction(pairs, corrections)
    is_positive = np.maximum(pairs.sampler, pairs.trainer) > HIGHEST
    if chosen and chosen.cause == "placeholder":
        is_positive &= chosen.left > 0
    # A few positive values must not hide a clear cause.
    is_clear = is_positive & (np.maximum(pairs.sampler, pairs.trainer) > _BEYOND_NOISE)
    if is_clear.mean() > (_MOST_POSITIVE if chosen else 0):
        return Diagnosis(
            "unknown", _describe_positive(pairs), NOT_LOGPROBS, corrections, is_positive
        )
    if chosen:
        removed = format_share(measure_removed(pairs, chosen))
        finding = f"{chosen.finding}. {chosen.action} removes {removed} of the error."
        affected = chosen.left < pairs.error
        return Diagnosis(chosen.cause, finding, ADVICE[chosen.cause], corrections, affected)
    if pairs.is_new.sum() < _FEWEST_TOKENS:
        cause, finding = "unknown", "Too few distinct tokens are logged to find the cause."
    elif _is_rounding(pairs):
        cause = "precision"
        finding = "The differences look like rounding: they are small, and go both ways."
    else:
        cause, finding = "unknown", f"No known cause fits. {_describe_error(pairs)}"
    return Diagnosis(cause, finding, ADVICE[cause], corrections)


def _choose_correction(pairs: Pairs, corrections: list[Correction]) -> Correction | None:
    fitting = [correction for correction in corrections if correction.fits]
    most = max((measure_removed(pairs, correction) for correction in fitting), default=0)
    # Earlier corrections are less likely to fit by chance. They win unless a later one removes far
    # more error.
    for correction in fitting:
        removed = measure_removed(pairs, correction)
        rest = replace(pairs, trainer=pairs.sampler + np.sign(pairs.gap) * correction.left)
        if removed >= most / 2 and (removed >= _LEAST_REMOVED or _is_small(rest)):
            return correction
    return None


def measure_removed(pairs: Pairs, correction: Correction) -> float:
    """The share of the summed absolute differences that a correction removes."""
    total = pairs.error.sum()
    return float(1 - correction.left.sum() / total) if total else 0.0


def _try_corrections(pairs: Pairs, name_token: Callable[[int], str]) -> list[Correction]:
    """All corrections, starting with those that are least likely to fit by chance."""
    corrections = [try_shift(pairs), try_placeholder(pairs)]
    if pairs.is_new.sum() < _FEWEST_TOKENS:
        return corrections
    sources, worst = _list_sources(pairs), list(_list_worst_rollouts(pairs))

    def try_best(attempt: Callable[[Pairs, Flags], Correction], scopes: list[Flags]) -> Correction:
        large = (scope for scope in scopes if (scope & pairs.is_new).sum() >= _FEWEST_TOKENS)
        tried = (attempt(pairs, scope) for scope in large)
        return min(tried, key=lambda correction: (not correction.fits, correction.left.sum()))

    return [
        *corrections,
        try_best(lambda pairs, scope: try_tokens(pairs, scope, name_token), sources + worst),
        try_best(try_top_p, sources + worst),
        try_best(try_fresh_weights, sources),
        try_best(try_temperature, sources + worst),
    ]


def _list_sources(pairs: Pairs) -> list[Flags]:
    """Masks for all tokens, and for each of the data sources with the most error."""
    totals = np.bincount(pairs.source, pairs.error)
    parts = [pairs.source == n for n in np.argsort(-totals, kind="stable")[:_MOST_SOURCES]]
    return [np.ones(len(pairs), bool), *(part for part in parts if not part.all())]


def _list_worst_rollouts(pairs: Pairs) -> Iterator[Flags]:
    """Masks for the worst rollouts. A fault that few rollouts have stands out there."""
    level = pairs.sum_by_rollout(pairs.error) / pairs.sum_by_rollout(1 - pairs.probability)
    for share in (0.25, 0.05):
        yield level >= np.quantile(level, 1 - share)


def _is_small(pairs: Pairs) -> bool:
    """Whether importance weights would cap almost no token."""
    typical = pairs.error[pairs.in_sample] if pairs.in_sample.any() else pairs.error
    return bool((typical > np.log(_CAP)).mean() <= _MOST_CAPPED and pairs.error.max() < _WILD_GAP)


def _is_rounding(pairs: Pairs) -> bool:
    """Whether the errors are small, go both ways, and are even across steps and sources."""
    typical = pairs.take(pairs.in_sample) if pairs.in_sample.any() else pairs
    gap, error = typical.gap, typical.error
    is_balanced = abs(gap.mean()) <= gap.var() + error.mean() / 3 + RESOLUTION
    steps = np.unique(typical.step)
    stretches = [np.isin(typical.step, own) for own in np.array_split(steps, _MOST_STRETCHES)]
    levels = [
        max(typical.take(part).measure_level(), RESOLUTION)
        for part in (*stretches, *_list_sources(typical))
        if part.sum() >= _FEWEST_TOKENS
    ]
    is_even = not levels or max(levels) <= _EVEN * min(levels)
    return bool(is_balanced and is_even and _is_small(pairs))


def _describe_error(pairs: Pairs) -> str:
    """Describe the error, to help the user find a cause that we could not."""
    largest_first = np.sort(pairs.error)[::-1].cumsum()
    few = (np.searchsorted(largest_first, largest_first[-1] / 2) + 1) / len(pairs)
    lower = float(pairs.error[pairs.gap < 0].sum() / (pairs.error.sum() or 1))
    return (
        f"Half of the error is in {format_share(max(float(few), 0.001))} of the tokens. "
        f"{format_share(max(lower, 1 - lower))} of the error is in tokens where the "
        f"trainer's value is {'lower' if lower > 0.5 else 'higher'}."
    )


def _describe_positive(pairs: Pairs) -> str:
    """Which side has values above 0, and what they may be instead."""
    sides = [side for side in pairs.list_sides() if (side[1] > HIGHEST).any()]
    is_positive = np.maximum(pairs.sampler, pairs.trainer) > HIGHEST
    whose = " and ".join(f"the {name}'s" for name, _, _ in sides).capitalize()
    finding = (
        f"{whose} values cannot be log-probabilities: they are above 0 for "
        f"{int(is_positive.sum()):,} of the {pluralize(len(pairs), 'token')} examined."
    )
    own, other = (values[is_positive] for values in sides[0][1:])
    guesses = {
        "Negated, they": -own,
        "They look like probabilities: their logarithms": np.log(own.clip(1e-30)),
    }
    left = {name: np.abs(values - other).sum() for name, values in guesses.items()}
    best = min(left, key=left.__getitem__)
    if left[best] < np.abs(other).sum() / 4:
        return f"{finding} {best} match the other side's."
    return f"{finding} They may be logits or losses."
