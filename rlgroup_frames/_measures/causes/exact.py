"""Cures that the logged values alone can carry out: move an array, or leave tokens out."""

from collections.abc import Callable

import numpy as np
import polars as pl

from rlgroup_frames._measures.causes.pairs import (
    RESOLUTION,
    Cure,
    Flags,
    Floats,
    Pairs,
    apply_where_it_helps,
)
from rlgroup_frames._words import listed

_FEWEST_MATCHES, _FEWEST_ZEROS, _FEWEST_PLACES = 10, 3, 6
# A token stands out if, in this share of its places, its gap is this many times that of its peers.
_MOSTLY, _TIMES_PEERS = 0.8, 2.5
# A token's usual gap must also be one that PPO would clip.
_LEAST_TOKEN_GAP = 0.2
_MOST_TOKENS = 5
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
    """Leave out the zeros of one side. A true 0 needs a token that both sides find likely."""
    sides = {"sampler": (pairs.sampler, pairs.trainer), "trainer": (pairs.trainer, pairs.sampler)}
    false_zeros = {side: (own >= 0) & (other < -1) for side, (own, other) in sides.items()}
    side = max(sides, key=lambda side: false_zeros[side].sum())
    is_filled = (sides[side][0] >= 0) & (pairs.sum_by_rollout(false_zeros[side]) > 0)
    return Cure(
        "placeholder",
        np.where(is_filled, 0, pairs.error),
        fits=bool(false_zeros[side].sum() >= _FEWEST_ZEROS),
        action=f"Leaving out the {side}'s zeros",
        finding=f"Tokens in the loss have a placeholder of 0 for the {side}'s log-probability",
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
        fits=True,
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
