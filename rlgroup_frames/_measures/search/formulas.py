"""Find the formula that most rows obey, such as "the reward is passed over total"."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
import polars as pl

from rlgroup_frames._measures.search.stats import Array, correlate, find_most_common
from rlgroup_frames._words import format_number

# A formula must hold in this share of the rows. A target with few values obeys one more easily.
_HOLDS, _HOLDS_IF_FEW = 0.55, 0.75
# Or else it must hold in this share of the run's first quarter.
_HELD_AT_FIRST = 0.95
_MOST_TERMS, _TRIED_TERMS, _TRIES = 3, 6, 30
# As shares of the target's standard deviation: a row obeys a formula within the first distance, and
# breaks it beyond the second.
_EXACT, BROKEN = 3e-3, 0.05


@dataclass(frozen=True, eq=False)
class Term:
    name: str
    value: pl.Expr
    values: Array
    sources: tuple[str, ...]
    is_component: bool = False


@dataclass(frozen=True)
class Formula:
    terms: tuple[Term, ...]
    # A weight for each term, and then the constant.
    weights: list[float]
    # The target's standard deviation.
    scale: float

    def predict(self) -> pl.Expr:
        value = pl.lit(self.weights[-1])
        for term, weight in zip(self.terms, self.weights, strict=False):
            value = value + weight * term.value.cast(pl.Float64)
        return value

    def spell(self) -> str:
        parts = [
            term.name if abs(weight - 1) < 0.005 else f"{format_number(weight)} × {term.name}"
            for term, weight in zip(self.terms, self.weights, strict=False)
        ]
        if abs(self.weights[-1]) > _EXACT * self.scale:
            parts.append(format_number(self.weights[-1]))
        return " + ".join(parts).replace("+ -", "- ")


def fit_formula(target: Array, terms: list[Term], is_early: Array) -> Formula | None:
    """The simplest linear formula that most rows obey exactly.

    Least squares would be skewed by the very rows that we look for. So, as in RANSAC, it fits small
    random sets of rows, and keeps the fit that most other rows obey.
    """
    closest = sorted(terms, key=lambda term: -abs(correlate(term.values, target)))[:_TRIED_TERMS]
    choices = [c for size in range(1, _MOST_TERMS + 1) for c in combinations(closest, size)]
    components = tuple(term for term in terms if term.is_component)
    choices += [components] if 1 < len(components) <= 12 else []
    best, needed = None, _HOLDS if len(np.unique(target)) > 4 else _HOLDS_IF_FEW
    for chosen in choices:
        if needed > 0.995:
            break
        share, formula = _fit(target, chosen, is_early)
        # A longer formula must be clearly better.
        if share > needed + 0.02:
            best, needed = formula, share
    return best


def _fit(target: Array, terms: tuple[Term, ...], is_early: Array) -> tuple[float, Formula | None]:
    """The best formula with these terms, and the share of rows that obey it."""
    inputs = np.column_stack([*(term.values for term in terms), np.ones(len(target))])
    known = np.isfinite(inputs).all(axis=1) & np.isfinite(target)
    if known.sum() < max(30, 0.5 * len(target)) or not target[known].std():
        return 0, None
    inputs, target, is_early = inputs[known], target[known], is_early[known]
    tolerance = _EXACT * target.std()
    # Any formula that gives the usual value would seem to hold, so the other rows must obey too.
    is_unusual = target != find_most_common(target)[0]
    random, size = np.random.default_rng(0), len(terms) + 2
    handfuls = np.hstack(
        [
            random.choice(np.flatnonzero(is_unusual), (_TRIES, 1)),
            random.choice(len(target), (_TRIES, size)),
        ]
    )
    weights = (np.linalg.pinv(inputs[handfuls]) @ target[handfuls][..., None])[..., 0]
    obeys = np.abs(inputs @ weights.T - target[:, None]) <= tolerance

    def share(rows: Array) -> Array:
        unusual = rows & is_unusual
        if unusual.sum() < 8:
            return np.zeros(_TRIES)
        return np.minimum(obeys[rows].mean(axis=0), obeys[unusual].mean(axis=0))

    at_first = share(is_early)
    shares = np.maximum(share(is_early | True), 0.85 * at_first * (at_first > _HELD_AT_FIRST))
    shares *= (np.abs(weights[:, :-1]) * inputs[:, :-1].std(axis=0) > tolerance).all(axis=1)
    if not shares.any():
        return 0, None
    rows = obeys[:, shares.argmax()]
    exact = np.linalg.lstsq(inputs[rows], target[rows], rcond=None)[0]
    return float(shares.max()), Formula(terms, exact.tolist(), float(target.std()))
