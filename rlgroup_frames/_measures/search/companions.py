"""Question 5: what does a flag occur together with?"""

from dataclasses import dataclass

import numpy as np

from rlgroup_frames._measures.base import MEASURES, Measure
from rlgroup_frames._measures.search.blanks import FILLED_IN, UNUSABLE
from rlgroup_frames._measures.search.matrix import Matrix
from rlgroup_frames._measures.search.stats import Array, compare_shares, find_critical_z

_MOST_TOGETHER = 3


@dataclass(frozen=True)
class Companion:
    """A flag that occurs together with another, or a few phrases of which any one does."""

    measures: list[Measure]
    # The companion's share among the rollouts with the flag, and among the others.
    share: float
    share_elsewhere: float
    # Whether the companion is not measured in many rollouts, which the shares leave out.
    is_partial: bool


def find_companion(matrix: Matrix, column: int, excluded: Array) -> Companion | None:
    """What best separates the rollouts that have a flag from those that do not."""
    measure = matrix.measures[column]
    has, applies = matrix.filled[:, column], matrix.known[:, column]
    n, lacks = has.sum(), applies - has
    if not lacks.any():
        return None
    both, either = has @ matrix.filled, applies @ matrix.filled
    # A rollout for which a companion is not measured neither has it nor lacks it.
    ours, rest = has @ matrix.known, lacks @ matrix.known
    z = compare_shares(both, ours.clip(1), either - both, rest.clip(1))
    z /= np.sqrt(max(matrix.dispersion[column], 1))
    own = set(measure.sources) - {UNUSABLE, FILLED_IN}
    is_related = [not own.isdisjoint(other.sources) for other in matrix.measures]
    is_eligible = matrix.is_flag & (matrix.kinds != "outcome") & ~matrix.is_grade & ~excluded
    is_eligible &= (z > find_critical_z(len(z))) & ~np.array(is_related)
    is_eligible &= both * rest > np.where(matrix.is_worded, 6, 3) * (either - both) * ours
    is_eligible[column] = False
    # Leave out a built-in measure that is the same flag, as a check's evidence often is.
    is_built_in = np.array([other.name in MEASURES for other in matrix.measures])
    is_eligible &= ~(is_built_in & (2 * both > 0.95 * (either + n)))
    # Prefer long phrases, which mean more to a reader than single words.
    lengths = np.array([min(len(other.name), 18) / 18 for other in matrix.measures])
    clarity = np.where(matrix.is_worded, 0.6 + 0.35 * lengths, 1 - 0.1 * (matrix.kinds == "shape"))
    overlap = 2 * both / (either + n)
    # A companion that nearly all flagged rollouts have counts, even if others have it too.
    cover = (both > 0.9 * n) * (0.46 + 0.1 * both / np.maximum(either, 1))
    match = np.maximum(overlap, cover) * is_eligible * clarity
    picked = [int(match.argmax())] if match.max() > 0.4 else []
    covered = both[picked].sum()
    if covered < 0.9 * n:
        is_pure = is_eligible & matrix.is_worded & (both > 0.7 * either)
        several = _cover(matrix, has, is_pure * clarity**3)
        if several and has @ matrix.filled[:, several].max(axis=1) > max(covered, 0.4 * n):
            picked = several
    if not picked:
        return None
    shown = matrix.filled[:, picked].max(axis=1)
    known = matrix.known[:, picked].max(axis=1)
    return Companion(
        [matrix.measures[other] for other in picked],
        share=float(shown @ has / (known @ has)),
        share_elsewhere=float(shown @ lacks / (known @ lacks)),
        is_partial=bool(min(known @ has / n, known @ lacks / lacks.sum()) < 0.9),
    )


def _cover(matrix: Matrix, has: Array, weights: Array) -> list[int]:
    """A few phrases that together cover the rollouts, since a hack is worded in many ways."""
    picked: list[int] = []
    left = has.copy()
    while len(picked) < _MOST_TOGETHER:
        gains = (left @ matrix.filled) * weights
        if gains.max() <= 0.05 * has.sum():
            break
        picked.append(int(gains.argmax()))
        left *= 1 - matrix.filled[:, picked[-1]]
    return picked
