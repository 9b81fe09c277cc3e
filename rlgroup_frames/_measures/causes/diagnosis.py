"""Try every cure on one run's tokens, and choose the cause."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from rlgroup_frames._measures.causes.advice import ADVICE, NOT_LOGPROBS
from rlgroup_frames._measures.causes.exact import try_placeholder, try_shift, try_tokens
from rlgroup_frames._measures.causes.fitted import try_temperature, try_top_p
from rlgroup_frames._measures.causes.growth import try_fresh_weights
from rlgroup_frames._measures.causes.pairs import HIGHEST, RESOLUTION, Cure, Flags, Pairs
from rlgroup_frames._words import counted, percent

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
# With a larger share of values above 0, no cure means anything.
_MOST_POSITIVE = 0.01
# Noise on a token that is almost certain may reach a little above 0, but not this far.
_BEYOND_NOISE = 0.25


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    # One or two sentences that name the cause, and say what its cure does.
    finding: str
    advice: str
    # The cures that were tried.
    cures: list[Cure]
    # The tokens that show the fault, if it is a clear one.
    affected: Flags | None = None


def diagnose(pairs: Pairs, name_token: Callable[[int], str]) -> Diagnosis:
    """`name_token` says how to speak of each kind of token."""
    cures = _try_cures(pairs, name_token)
    chosen = _choose_cure(pairs, cures)
    is_positive = np.maximum(pairs.sampler, pairs.trainer) > HIGHEST
    if chosen and chosen.cause == "placeholder":
        is_positive &= chosen.left > 0
    # A few such values must not hide a clear cause.
    is_clear = is_positive & (np.maximum(pairs.sampler, pairs.trainer) > _BEYOND_NOISE)
    if is_clear.mean() > (_MOST_POSITIVE if chosen else 0):
        return Diagnosis("unknown", _describe_positive(pairs), NOT_LOGPROBS, cures, is_positive)
    if chosen:
        removed = percent(measure_removed(pairs, chosen))
        finding = f"{chosen.finding}. {chosen.action} removes {removed} of the error."
        affected = chosen.left < pairs.error
        return Diagnosis(chosen.cause, finding, ADVICE[chosen.cause], cures, affected)
    if pairs.is_new.sum() < _FEWEST_TOKENS:
        cause, finding = "unknown", "Too few distinct tokens are logged to tell the cause."
    elif _is_rounding(pairs):
        cause = "precision"
        finding = "Sampler and trainer differ as rounding would make them: a little, and both ways."
    else:
        cause, finding = "unknown", f"No known cause fits. {_describe(pairs)}"
    return Diagnosis(cause, finding, ADVICE[cause], cures)


def _choose_cure(pairs: Pairs, cures: list[Cure]) -> Cure | None:
    fitting = [cure for cure in cures if cure.fits]
    most = max((measure_removed(pairs, cure) for cure in fitting), default=0)
    # A pattern that is harder to produce by chance wins, unless another explains far more.
    for cure in fitting:
        removed = measure_removed(pairs, cure)
        rest = replace(pairs, trainer=pairs.sampler + np.sign(pairs.gap) * cure.left)
        if removed >= most / 2 and (removed >= _LEAST_REMOVED or _is_small(rest)):
            return cure
    return None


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
    lower = float(pairs.error[pairs.gap < 0].sum() / (pairs.error.sum() or 1))
    return (
        f"Half of the error lies in {percent(max(float(few), 0.001))} of the tokens. Weighed by "
        f"error, the trainer's value is the {'lower' if lower > 0.5 else 'higher'} one in "
        f"{percent(max(lower, 1 - lower))}."
    )


def _describe_positive(pairs: Pairs) -> str:
    """Which side has values above 0, and what they may be instead."""
    sides = [side for side in pairs.list_sides() if (side[1] > HIGHEST).any()]
    is_positive = np.maximum(pairs.sampler, pairs.trainer) > HIGHEST
    whose = " and ".join(f"the {name}'s" for name, _, _ in sides).capitalize()
    finding = (
        f"{whose} values cannot be log-probabilities: they are above 0 for "
        f"{int(is_positive.sum()):,} of the {counted(len(pairs), 'token')} examined."
    )
    own, other = (values[is_positive] for values in sides[0][1:])
    readings = {
        "Negated, they": -own,
        "They look like probabilities: their logarithms": np.log(own.clip(1e-30)),
    }
    left = {name: np.abs(values - other).sum() for name, values in readings.items()}
    best = min(left, key=left.__getitem__)
    if left[best] < np.abs(other).sum() / 4:
        return f"{finding} {best} match the other side's."
    return f"{finding} They may be logits or losses."
