"""Corrections for temperature and top-p.

To apply them exactly takes each token's whole distribution. Logs lack that, so a curve is fitted.
"""

import numpy as np

from rlgroup_frames._measures.causes.pairs import (
    RESOLUTION,
    SURE,
    Correction,
    Flags,
    Pairs,
    apply_where_it_helps,
    count_standard_errors,
)

_MOSTLY, _RAREST = 0.8, 0.15


def try_temperature(pairs: Pairs, scope: Flags) -> Correction:
    """Fit the gap that a difference in temperature would leave.

    A temperature scales a token's log-odds, and adds a term that depends on the other candidates.
    So the colder side is higher on every likely token, and lower on the rarest.
    """
    p, scope = pairs.probability, scope & pairs.is_new
    terms = np.column_stack([1 - p, (1 - p) * np.log(p / (1 - p))])
    weights = np.linalg.lstsq(terms[scope], pairs.gap[scope])[0]
    left = apply_where_it_helps(pairs, np.abs(pairs.gap - terms @ weights))
    colder, warmer = ("trainer", "sampler") if weights[1] > 0 else ("sampler", "trainer")
    excess = pairs.gap * np.sign(weights[1])
    likely = excess[scope & (p > 0.4) & (p < 0.95)]
    rare = excess[scope & (p <= np.quantile(p[scope], _RAREST))]
    fits = (
        count_standard_errors(likely) > SURE
        and (likely > 0).mean() >= _MOSTLY
        and count_standard_errors(rare) < -SURE / 2
    )
    return Correction(
        "temperature",
        left,
        bool(fits),
        action="A curve fitted for temperature",
        finding=f"The {colder}'s log-probabilities seem to use a lower temperature than the "
        f"{warmer}'s: higher for likely tokens, and lower for rare ones",
    )


def try_top_p(pairs: Pairs, scope: Flags) -> Correction:
    """Fit the gap that top-p or top-k on one side would leave.

    Cutting the tail raises the log-probability of each kept token by the same amount, up to 0.
    """
    scope = scope & pairs.is_new
    is_sampler = pairs.gap[scope].mean() < 0
    side, rise = ("sampler", -pairs.gap) if is_sampler else ("trainer", pairs.gap)
    cut, whole = (pairs.sampler, pairs.trainer) if is_sampler else (pairs.trainer, pairs.sampler)
    doubtful, sure = rise[scope & (pairs.probability < 0.5)], rise[scope & (cut > -0.05)]
    usual = float(np.median(doubtful)) if len(doubtful) else 0.0
    left = apply_where_it_helps(pairs, np.abs(rise - np.minimum(usual, np.abs(whole))))
    # Noise also favors the side that sampled the tokens, but only by half its variance.
    is_one_sided = len(doubtful) > 0 and (
        doubtful.mean() > 1.5 * doubtful.var() or doubtful.sum() > 0.96 * np.abs(doubtful).sum()
    )
    fits = (
        is_one_sided
        and usual > max(5 * RESOLUTION, np.abs(doubtful).mean() / 4)
        and count_standard_errors(doubtful) > SURE
        and (len(sure) < 5 or np.median(sure) < _MOSTLY * usual)
    )
    return Correction(
        "top-p",
        left,
        bool(fits),
        action="A curve fitted for top-p",
        finding=f"The {side}'s log-probabilities seem to be computed after top-p or top-k, and "
        f"the other side's before. They are higher, as if {np.exp(-abs(usual)):.0%} of the "
        "probability were kept",
    )
