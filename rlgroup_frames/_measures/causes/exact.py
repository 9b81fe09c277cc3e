"""Cures that the logged values alone can carry out: move an array, or leave tokens out."""

from collections.abc import Callable

import numpy as np
import polars as pl

from rlgroup_frames._measures.causes.pairs import (
    FARTHEST,
    HIGHEST,
    RESOLUTION,
    Cure,
    Flags,
    Floats,
    Pairs,
    apply_where_it_helps,
)
from rlgroup_frames._words import listed

_FEWEST_MATCHES, _FEWEST_FILLED, _FEWEST_PLACES = 10, 3, 6
# A token stands out if, in this share of its places, its gap is this many times that of its peers.
_MOSTLY, _TIMES_PEERS = 0.8, 2.5
# A token's usual gap must also be one that PPO would clip.
_LEAST_TOKEN_GAP = 0.2
_MOST_TOKENS = 5
# No sampled token is this unlikely.
_LOWEST = -50
# Leaving out more than this share of the tokens is no cure.
_NEARLY_ALL = 0.95
_PEER_EDGES = [0.01, 0.1, 0.5, 0.9]


def try_shift(pairs: Pairs) -> Cure:
    """Move the trainer's values by one place. The wrong direction shows what chance would do."""
    tried = [(*_shift(pairs, places), places) for places in (1, -1)]
    (_, by_chance, _), (left, matches, places) = sorted(tried, key=lambda one: one[1])
    lies, move = ("late", "back") if places == 1 else ("early", "forward")
    return Cure(
        "shift",
        left,
        fits=matches >= _FEWEST_MATCHES + 5 * by_chance,
        action=f"Moving the trainer's values {move} one place",
        finding=f"The trainer's log-probabilities are shifted: they lie one token {lies}, "
        "against the sampler's",
    )


def _shift(pairs: Pairs, places: int) -> tuple[Floats, int]:
    """The errors that are left, and how many tokens match only their neighbour."""
    has_partner = (np.roll(pairs.rollout, -places) == pairs.rollout) & (
        np.roll(pairs.position, -places) == pairs.position + places
    )
    moved = np.abs(np.roll(pairs.trainer, -places) - pairs.sampler) * has_partner
    before, after = (pairs.sum_by_rollout(e) for e in (pairs.error * has_partner, moved))
    helps = after < before / 2
    matches = helps & has_partner & pairs.is_new & (pairs.error > 4 * moved + 10 * RESOLUTION)
    return np.where(helps, moved, pairs.error), int(matches.sum())


def try_placeholder(pairs: Pairs) -> Cure:
    """Leave out a constant that one side has in place of its values."""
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
    return min(tried, key=lambda cure: (not cure.fits, cure.left.sum()))


def _leave_out(pairs: Pairs, side: str, value: float, is_filled: Flags, is_proof: Flags) -> Cure:
    spelled = f"{value:g}" + (" or beyond" if abs(value) == FARTHEST else "")
    return Cure(
        "placeholder",
        np.where(is_filled, 0, pairs.error),
        fits=bool(is_proof.sum() >= _FEWEST_FILLED and is_filled.mean() <= _NEARLY_ALL),
        action=f"Leaving out the {side}'s {f'values of {spelled}' if value else 'zeros'}",
        finding=f"Tokens in the loss have a placeholder of {spelled} for the {side}'s "
        "log-probability",
    )


def try_tokens(pairs: Pairs, scope: Flags, name_token: Callable[[int], str]) -> Cure:
    """Leave out the tokens that are always off one way, and far more than others as likely."""
    odd = _find_odd_tokens(pairs.take(scope & pairs.is_new))
    if odd.is_empty():
        return Cure("token", pairs.error, fits=False, action="Leaving out tokens that stand out")
    is_odd = np.isin(pairs.token, odd["token"].to_numpy())
    is_off = is_odd & (pairs.error > _LEAST_TOKEN_GAP)
    is_affected = pairs.sum_by_rollout(is_off) > pairs.sum_by_rollout(is_odd) / 2
    told = (
        f"{abs(gap):.2g} {'higher' if gap < 0 else 'lower'} for {name_token(token)}"
        for token, gap in odd.iter_rows()
    )
    return Cure(
        "token",
        apply_where_it_helps(pairs, np.where(is_odd & is_affected, 0, pairs.error)),
        fits=bool((is_odd & is_affected).mean() <= _NEARLY_ALL),
        action="Leaving out that token" if len(odd) == 1 else "Leaving out those tokens",
        finding="Sampler and trainer disagree on particular tokens: the sampler's log-probability "
        f"is typically {listed(told, _MOST_TOKENS)}",
    )


def _find_odd_tokens(pairs: Pairs) -> pl.DataFrame:
    """Each one's `token` and median `gap`, with the most error first."""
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
            pl.col("n") >= _FEWEST_PLACES,
            pl.max_horizontal("is_above", "is_below") >= _MOSTLY,
            size >= _LEAST_TOKEN_GAP,
        )
        .sort("total", "token", descending=True)
        .select("token", "gap")
        .head(_MOST_TOKENS)
        .collect()
    )
