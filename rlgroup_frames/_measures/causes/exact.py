"""Corrections that need only the logged values: shift an array, or leave tokens out."""

from collections.abc import Callable

import numpy as np
import polars as pl

from rlgroup_frames._measures.causes.pairs import (
    FARTHEST,
    HIGHEST,
    RESOLUTION,
    Correction,
    Flags,
    Floats,
    Pairs,
    apply_where_it_helps,
)
from rlgroup_frames._words import list_some

_FEWEST_MATCHES, _FEWEST_FILLED, _FEWEST_OCCURRENCES = 10, 3, 6
# A token stands out if, in this share of its occurrences, its gap is this many times that of its
# peers: the other tokens with a similar probability.
_MOSTLY, _TIMES_PEERS = 0.8, 2.5
# A token's usual gap must also be one that PPO would clip.
_LEAST_TOKEN_GAP = 0.2
_MOST_TOKENS = 5
# No sampled token is this unlikely.
_LOWEST = -50
# To leave out more than this share of the tokens does not count as a correction.
_NEARLY_ALL = 0.95
_PEER_EDGES = [0.01, 0.1, 0.5, 0.9]


def try_shift(pairs: Pairs) -> Correction:
    """Shift the trainer's values by one position. The worse direction is the chance baseline."""
    tried = [(*_shift(pairs, places), places) for places in (1, -1)]
    (_, by_chance, _), (left, matches, places) = sorted(tried, key=lambda one: one[1])
    timing, move = ("late", "back") if places == 1 else ("early", "forward")
    return Correction(
        "shift",
        left,
        fits=matches >= _FEWEST_MATCHES + 5 * by_chance,
        action=f"Moving the trainer's values {move} by one token",
        finding=f"The trainer's log-probabilities are shifted: they are one token {timing}, "
        "compared with the sampler's",
    )


def _shift(pairs: Pairs, places: int) -> tuple[Floats, int]:
    """The errors after a shift, and how many tokens match only when shifted."""
    has_partner = (np.roll(pairs.rollout, -places) == pairs.rollout) & (
        np.roll(pairs.position, -places) == pairs.position + places
    )
    moved = np.abs(np.roll(pairs.trainer, -places) - pairs.sampler) * has_partner
    before, after = (pairs.sum_by_rollout(e) for e in (pairs.error * has_partner, moved))
    helps = after < before / 2
    matches = helps & has_partner & pairs.is_new & (pairs.error > 4 * moved + 10 * RESOLUTION)
    return np.where(helps, moved, pairs.error), int(matches.sum())


def try_placeholder(pairs: Pairs) -> Correction:
    """Leave out a constant that one side logged instead of real log-probabilities."""
    tried = []
    for side, own, other in pairs.list_sides():
        # A true 0 needs a token that both sides find likely.
        is_zero = (own >= 0) & (own <= HIGHEST)
        is_false = is_zero & (other < -1)
        is_filled = is_zero & (pairs.sum_by_rollout(is_false) > 0)
        tried.append(_leave_out(pairs, side, 0, is_filled, is_false))
        impossible = own[(own > HIGHEST) | (own < _LOWEST)]
        values, counts = np.unique(impossible, return_counts=True)
        if len(values) and counts.max() >= _NEARLY_ALL * len(impossible):
            value = float(values[counts.argmax()])
            is_filled = (own == value) & (other != value)
            tried.append(_leave_out(pairs, side, value, is_filled, is_filled & pairs.is_new))
    return min(tried, key=lambda correction: (not correction.fits, correction.left.sum()))


def _leave_out(
    pairs: Pairs, side: str, value: float, is_filled: Flags, is_proof: Flags
) -> Correction:
    spelled = f"{value:g}" + (" or beyond" if abs(value) == FARTHEST else "")
    return Correction(
        "placeholder",
        np.where(is_filled, 0, pairs.error),
        fits=bool(is_proof.sum() >= _FEWEST_FILLED and is_filled.mean() <= _NEARLY_ALL),
        action=f"Leaving out the {side}'s {f'values of {spelled}' if value else 'zeros'}",
        finding=f"Tokens in the loss have a placeholder of {spelled} for the {side}'s "
        "log-probability",
    )


def try_tokens(pairs: Pairs, scope: Flags, name_token: Callable[[int], str]) -> Correction:
    """Leave out tokens whose gap always has one sign, and is far larger than their peers'."""
    odd = _find_odd_tokens(pairs.take(scope & pairs.is_new))
    if odd.is_empty():
        return Correction(
            "token", pairs.error, fits=False, action="Leaving out tokens that stand out"
        )
    is_odd = np.isin(pairs.token, odd["token"].to_numpy())
    is_off = is_odd & (pairs.error > _LEAST_TOKEN_GAP)
    is_affected = pairs.sum_by_rollout(is_off) > pairs.sum_by_rollout(is_odd) / 2
    clauses = (
        f"{abs(gap):.2g} {'higher' if gap < 0 else 'lower'} for {name_token(token)}"
        for token, gap in odd.iter_rows()
    )
    return Correction(
        "token",
        apply_where_it_helps(pairs, np.where(is_odd & is_affected, 0, pairs.error)),
        fits=bool((is_odd & is_affected).mean() <= _NEARLY_ALL),
        action="Leaving out that token" if len(odd) == 1 else "Leaving out those tokens",
        finding="Sampler and trainer disagree on particular tokens: the sampler's log-probability "
        f"is typically {list_some(clauses, _MOST_TOKENS)}",
    )


def _find_odd_tokens(pairs: Pairs) -> pl.DataFrame:
    """Each such `token` and its median `gap`, with the largest total error first."""
    gap, size, own = pl.col("gap"), pl.col("gap").abs(), ["band", "token"]
    band = np.digitize(pairs.probability, _PEER_EDGES)
    rows = pl.LazyFrame({"token": pairs.token, "gap": pairs.gap, "band": band})
    n_peers = pl.len().over("band") - pl.len().over(own)
    peers = (size.sum().over("band") - size.sum().over(own)) / n_peers
    limit = _TIMES_PEERS * pl.col("peers").clip(RESOLUTION)
    return (
        rows.with_columns(peers=pl.when(n_peers > 0).then(peers))
        .filter(pl.col("token") >= 0)
        .with_columns(is_above=gap > limit, is_below=gap < -limit)
        .group_by("token")
        .agg(gap.median(), pl.col("is_above", "is_below").mean(), n=pl.len(), total=size.sum())
        .filter(
            pl.col("n") >= _FEWEST_OCCURRENCES,
            pl.max_horizontal("is_above", "is_below") >= _MOSTLY,
            size >= _LEAST_TOKEN_GAP,
        )
        .sort("total", "token", descending=True)
        .select("token", "gap")
        .head(_MOST_TOKENS)
        .collect()
    )
