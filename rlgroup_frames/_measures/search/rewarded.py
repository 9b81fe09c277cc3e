"""Question 1: is a measure rewarded or penalized among siblings, and does it fix the reward?"""

from dataclasses import dataclass

import numpy as np

from rlgroup_frames._measures.search.matrix import Matrix
from rlgroup_frames._measures.search.sample import Sample
from rlgroup_frames._measures.search.stats import Array, compare_shares, find_most_common, sum_by


@dataclass(frozen=True)
class Effect:
    """The difference in reward with a flag, or between a number's upper and lower half."""

    amount: float
    # The same as a share of the reward's range.
    gain: float
    # The share of the differences between siblings that it explains.
    explained: float
    # Whether only equally right siblings were compared.
    is_unearned: bool = False
    # Whether whole groups were compared, since siblings share the measure.
    is_between_groups: bool = False
    # Whether the difference is clearly another if siblings of any length are compared.
    depends_on_length: bool = False


@dataclass(frozen=True)
class Decision:
    """Nearly all rollouts with a flag get this one reward."""

    reward: float
    share: float
    share_elsewhere: float


def _list_controls(sample: Sample, *, length: bool, rightness: bool) -> list[Array]:
    """The control variables: the length, and whether the answer is right."""
    size, right = np.log1p(np.nan_to_num(sample.length).clip(0)), sample.right
    held = [size, size**2] if length else [np.zeros(sample.n)]
    return [*held, right == 1, right == 0] if rightness and right is not None else held


def remove_held(sample: Sample, centered: Array, held: list[Array]) -> Array:
    """The differences between siblings that are left after regressing out the `held` columns."""
    is_used = (sample.in_training & sample.is_scored)[:, None]
    basis = sample.center(np.column_stack(held).astype(float)) * is_used
    centered = centered * is_used
    weights = np.linalg.pinv(basis, rcond=1e-5).astype(centered.dtype) @ centered
    return centered - basis.astype(centered.dtype) @ weights


def compute_residual_reward(sample: Sample, *, length: bool, rightness: bool) -> Array:
    """Each reward minus its siblings' mean, with the chosen controls regressed out."""
    reward = sample.outcome if rightness and length else sample.reward
    held = _list_controls(sample, length=length, rightness=rightness)
    return remove_held(sample, sample.center(reward)[:, None], held)[:, 0]


def find_effects(matrix: Matrix) -> list[Effect | None]:
    """Each measure's effect, or None where it may be chance."""
    can_judge = matrix.sample.right is not None
    plain = _compare_siblings(matrix, length=True, rightness=False)
    unearned = _compare_siblings(matrix, length=True, rightness=True) if can_judge else plain
    of_length = _compare_siblings(matrix, length=False, rightness=True)
    between, effects = _compare_groups(matrix), []
    for n, measure in enumerate(matrix.measures):
        if matrix.is_upstream[n]:
            effects.append(between[n])
        elif "length" in measure.sources and not matrix.is_flag[n]:
            effects.append(of_length[n])
        elif measure.kind in ("phrase", "argument"):
            # Words that only correlate with right answers are honest learning.
            effects.append(unearned[n])
        else:
            # Other measures may act by making answers wrong, so the plain effect counts too.
            effects.append(unearned[n] or plain[n])
    return effects


def _compare_siblings(matrix: Matrix, *, length: bool, rightness: bool) -> list[Effect | None]:
    sample = matrix.sample
    reward = compute_residual_reward(sample, length=length, rightness=rightness) / sample.span
    left = remove_held(
        sample, matrix.centered, _list_controls(sample, length=length, rightness=rightness)
    )
    squares = (left**2).sum(axis=0)
    # Groups are the independent samples.
    scores = sum_by(left * reward[:, None].astype(np.float32), sample.group)
    total = scores.sum(axis=0)
    z = total / np.sqrt((scores**2).sum(axis=0) + 1e-12)
    slope = total / np.maximum(squares, 1e-6)
    is_distinct = squares > np.maximum(0.05 * (matrix.centered**2).sum(axis=0), 0.5)
    is_sure = is_distinct & (np.abs(z) > matrix.least_z) & (np.abs(slope) > 0.01)
    ratios = np.ones(len(slope))
    if length:
        ratios[is_sure] = _fit_at_any_length(matrix, is_sure, rightness=rightness) / slope[is_sure]
    # Holding the length fixed can create an effect. At equal length, a rollout that repeats a call
    # has left out a useful one. So much of the effect must also show at any length.
    is_sure &= ratios > 1 / 3
    gains = slope * np.where(matrix.is_flag, 1, 0.5)
    explained = slope * total / max(reward @ reward, 1e-12)
    is_unearned = rightness and sample.right is not None
    effects: list[Effect | None] = [None] * len(slope)
    for n in np.flatnonzero(is_sure):
        gain, differs = float(gains[n]), bool(abs(ratios[n] - 1) > 0.2)
        effects[n] = Effect(
            gain * sample.span, gain, float(explained[n]), is_unearned, depends_on_length=differs
        )
    return effects


def _fit_at_any_length(matrix: Matrix, columns: Array, *, rightness: bool) -> Array:
    """The slopes of some measures among siblings, without holding the length fixed."""
    sample = matrix.sample
    held = _list_controls(sample, length=False, rightness=rightness)
    reward = sample.center(sample.outcome if rightness else sample.reward) / sample.span
    left = remove_held(sample, matrix.centered[:, columns], held)
    return reward @ left / np.maximum((left**2).sum(axis=0), 1e-6)


def _compare_groups(matrix: Matrix) -> list[Effect | None]:
    sample = matrix.sample
    rows = sample.in_training & sample.is_scored
    if not rows.any():
        return [None] * len(matrix.measures)
    reward = ((sample.reward[rows] - sample.low) / sample.span).clip(0, 1)
    has, lacks = matrix.filled[rows], matrix.known[rows] - matrix.filled[rows]
    totals, cases = (reward @ has, reward @ lacks), (has.sum(axis=0), lacks.sum(axis=0))
    by_task = (sum_by(reward - reward.mean(), sample.task[rows]) ** 2).sum()
    dispersion = max(by_task / max(reward.sum() * (1 - reward.mean()), 1e-9), 0.05)
    z = compare_shares(totals[0], cases[0], totals[1], cases[1]) / np.sqrt(dispersion)
    gains = totals[0] / np.maximum(cases[0], 1) - totals[1] / np.maximum(cases[1], 1)
    return [
        Effect(float(gain) * sample.span, float(gain), 0, is_between_groups=True) if sure else None
        for gain, sure in zip(gains, matrix.is_flag & (z > matrix.least_z), strict=True)
    ]


def find_decision(matrix: Matrix, column: int) -> Decision | None:
    sample = matrix.sample
    has, lacks = ((matrix.values[:, column] == value) & sample.is_scored for value in (1, 0))
    if min(has.sum(), lacks.sum()) < 10 or sample.count_groups(has) < 5:
        return None
    reward, n = find_most_common(sample.reward[has])
    elsewhere = (sample.reward[lacks] == reward).sum()
    decision = Decision(float(reward), n / has.sum(), elsewhere / lacks.sum())
    z = compare_shares(n, has.sum(), elsewhere, lacks.sum()) / np.sqrt(
        max(matrix.dispersion[column], 1)
    )
    is_clear = decision.share >= 0.9 and decision.share > decision.share_elsewhere + 0.2
    return decision if is_clear and z > matrix.least_z[column] else None
