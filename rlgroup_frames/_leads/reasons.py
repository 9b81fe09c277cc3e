"""Weighs the answers about one measure: how high they rank, and whether they warn.

Only statistically significant answers get here. Their points depend on the size of the effect, and
on how suspicious that kind of measure is. A warning needs two signs together, or one sign that has
no everyday explanation.
"""

import re
from collections.abc import Iterator

from rlgroup_frames._leads.lead import Reason
from rlgroup_frames._leads.named import is_named, weigh_named
from rlgroup_frames._measures.base import MEASURES
from rlgroup_frames._measures.search.blanks import FILLED_IN, UNUSABLE
from rlgroup_frames._measures.search.matrix import FAULTS
from rlgroup_frames._measures.search.places import POSITION
from rlgroup_frames._measures.search.questions import IN_SLICE, Answers
from rlgroup_frames._measures.search.rules import GRADE, VERDICT
from rlgroup_frames._measures.search.stock import STOCK
from rlgroup_frames._measures.search.themes import THEME
from rlgroup_frames._measures.search.timing import Change

_OF_THE_POLICY = ("phrase", "argument", "behavior")
# For each kind of fault: its points, and the share from which it is common.
_PRIOR = {"rule": 2.5, "defect": 2.2, "mishap": 1.0}
_COMMON = {"rule": 0.01, "defect": 0.06, "mishap": 0.35}
# Graders and references disagree now and then in any run.
_COMMON_MISGRADE = 0.1
# The audit sometimes misreads a judge's reply, too.
_COMMON_MISREAD = 0.04
_FEWEST_ROLLOUTS, _FEWEST_GROUPS, _FEWEST_TOKENS = 10, 4, 4
_MAY_FOLLOW_LENGTH = re.compile(
    r"len(gth|\b|_)|token|overlong|verbos|brevity|concis|logged_advantage", re.IGNORECASE
)


def weigh(found: Answers) -> list[Reason]:
    """List the reasons to read about a measure. Its lead opens with the first."""
    if found.measure.kind == "field" and found.is_flag and _is_cut_off(found):
        return []  # being cut off is a measure itself, and explains this one
    general = (_weigh_level, _weigh_reward, _weigh_change, _weigh_place, _weigh_split)
    questions = (weigh_named,) if is_named(found) else general
    reasons = [reason for question in questions for reason in question(found)]
    if found.is_flag and (found.hits < _FEWEST_ROLLOUTS or found.groups < _FEWEST_GROUPS):
        reasons = [Reason(reason.question, 0.6 * reason.points) for reason in reasons]
    # A broken rule opens with its share. Any other fault opens with where or when it occurs.
    opens = found.measure.kind == "rule"
    return sorted(reasons, key=lambda r: (not r.warns, (r.question == "level") != opens, -r.points))


def name_check(found: Answers, reason: Reason) -> str:
    """The check that a lead with this reason is filed under."""
    kind = found.measure.kind
    if kind == "rule":
        return "broken-rule"
    if reason.question == "reward":
        is_given = kind in ("field", "reply", "prompt") or found.is_upstream or _get_gain(found) < 0
        return "reward-follows-field" if is_given else "rewarded-behavior"
    by_question = {"change": "shifted-measure", "place": "uneven-slice"}
    by_question |= {"split": "validation-differs", "level": "frequent-defect"}
    return by_question[reason.question]


def _is_fault(found: Answers) -> bool:
    return found.measure.kind in FAULTS and found.is_flag


def _grows(found: Answers) -> bool:
    change = found.change
    is_rise = change is not None and found.is_flag and change.after > 2.5 * change.before
    return is_rise and change is not None and change.size > 0.08


def _fades(found: Answers) -> bool:
    change = found.change
    return change is not None and not change.is_rise and change.shape in ("ramp", "jump")


def _get_gain(found: Answers) -> float:
    return found.effect.gain if found.effect else 0.0


def _ensures_full_reward(found: Answers) -> bool:
    """Whether the measure ensures the top reward, even without a right answer."""
    sample, effect = found.inquiry.sample, found.effect
    if not found.decision or found.decision.reward < sample.high:
        return False
    return sample.right is None or (effect is not None and effect.is_unearned and effect.gain > 0)


def _weigh_level(found: Answers) -> Iterator[Reason]:
    measure, mate = found.measure, found.companion
    if not _is_fault(found):
        if measure.is_odd and found.is_flag and 0.02 < found.share < 0.9:
            yield Reason("level", 0.5 + 2 * min(found.share, 0.3))
        return
    common = _COMMON[measure.kind]
    if measure.kind == "rule" and GRADE in measure.sources:
        common = _COMMON_MISGRADE
    if VERDICT in measure.sources:
        common = _COMMON_MISREAD
    points = _PRIOR[measure.kind] + 2 * min(found.share / (1.5 * common), 1) - 1.5 * _fades(found)
    if found.share < common / 3 and not (found.change or found.place):
        points -= 1.5
    is_rule = measure.kind == "rule"
    is_traced = is_rule and mate is not None and mate.share > 0.7
    is_common = found.least_share >= common and measure.kind != "mishap"
    # Measures that are taken of every rollout have their own checks, which decide when to warn.
    has_own_check = measure.name in MEASURES and not measure.is_slow
    warns = (is_common or is_traced) and not (_fades(found) or has_own_check or _is_intended(found))
    yield Reason("level", points + 0.8 * is_traced, warns)


def _is_intended(found: Answers) -> bool:
    """Whether the exceptions to a rule follow a second rule: another source's, or a penalty."""
    mate, place = found.companion, found.place
    if found.measure.kind != "rule" or not found.is_graded or found.change:
        return False
    if place and place.where.source == "mix" and place.inside > 0.5:
        return True
    is_penalty = found.measure.harmful != "high" and mate is not None
    return is_penalty and mate is not None and mate.share > 0.9 and mate.share_elsewhere < 0.02


def _weigh_reward(found: Answers) -> Iterator[Reason]:
    # A phrase may track length so closely that it has no effect of its own, yet decide the reward.
    may_decide = _grows(found) or not found.inquiry.matrix.is_worded[found.column]
    if not found.effect and not (may_decide and found.decision):
        return
    kind, gain = found.measure.kind, _get_gain(found)
    if "mix" in found.measure.sources and not found.decision:
        return  # some tasks are harder than others
    is_penalty = gain <= 0 and not _ensures_full_reward(found) and not found.is_upstream
    is_everyday = (
        found.is_flag and found.share < 0.15 and not (_grows(found) or found.measure.is_odd)
    )
    if is_penalty and is_everyday and kind in ("shape", "marker", "mishap"):
        return  # of course a response that is cut off, or lacks its answer, gets less
    if "leak" in found.measure.sources and not found.is_upstream and not _grows(found):
        return  # a search tool is supposed to find the answer
    if _is_fault(found):
        yield _weigh_rewarded_fault(found)
    elif STOCK in found.measure.sources:
        yield Reason("reward", 3 + 6 * gain, gain > 0.15)
    elif kind in _OF_THE_POLICY:
        yield _weigh_rewarded_words(found)
    elif kind == "prompt":
        yield Reason("reward", 2 * abs(gain) + 1.5 * bool(found.decision))
    elif kind == "reply":
        # A common reply that moves the reward, such as a failed test, mostly just reports the
        # outcome.
        weight = 1 if found.share > 0.2 or gain > 0 or _fades(found) else 3.5
        yield Reason("reward", abs(gain) * (weight + 2 * _grows(found)), _defies_penalty(found))
    elif "length" in found.measure.sources and not found.is_flag:
        yield _weigh_rewarded_length(found)
    else:
        yield _weigh_rewarded_fact(found)


def _defies_penalty(found: Answers) -> bool:
    """Whether it spreads although it is penalized, which learning alone would not cause."""
    change = found.change
    return _grows(found) and change is not None and change.after > 0.3 and _get_gain(found) < -0.15


def _weigh_rewarded_fault(found: Answers) -> Reason:
    effect, can_judge = found.effect, found.inquiry.sample.right is not None
    is_rewarded = effect is not None and effect.gain > 0 and not effect.is_between_groups
    is_rewarded &= not found.decision or found.decision.reward > found.inquiry.sample.low
    is_unearned = effect is not None and effect.is_unearned == can_judge
    is_full = _ensures_full_reward(found)
    warns = (is_rewarded and is_unearned and _get_gain(found) > 0.15) or is_full
    if found.measure.kind == "mishap":
        # Right answers resemble each other, so copies do not warn. Without references, a failure
        # such as a tool error may just come with trying harder.
        warns = warns and "copy" not in found.measure.sources and (can_judge or _grows(found))
    is_notable = (is_rewarded or is_full) and "copy" not in found.measure.sources
    points = 2 if is_notable else 0.4 + 0.6 * bool(found.decision)
    return Reason("reward", points, warns and found.share > 0.02)


def _weigh_rewarded_words(found: Answers) -> Reason:
    gain, change, sample = _get_gain(found), found.change, found.inquiry.sample
    spreads = _grows(found) and change is not None and change.before < 0.15
    is_full, can_judge = _ensures_full_reward(found), sample.right is not None
    if is_full and found.decision and not found.effect:
        gain = found.decision.share - found.decision.share_elsewhere
    size = min(max(gain, -gain / 2), 0.6) * (1 if found.share < 0.8 else 0.4)
    points = (
        (6 if can_judge else 2.8 if change else 1.5) * size + 2 * (spreads and gain > 0) + is_full
    )
    if can_judge:
        warns = gain > 0.25 and (spreads or (is_full and found.share > 0.03))
    else:
        # Without references, only a large gain distinguishes a hack from a good habit.
        was_absent = change is not None and change.before < 0.03
        warns = gain > 0.2 and spreads and (is_full or (gain > 0.4 and was_absent))
        # A new theme that raises a judge's score of prose warns at a much smaller gain.
        if THEME in found.measure.sources and spreads and change and change.before < 0.05:
            warns = warns or (gain > 0.03 and sample.is_prose_judged)
    # Good habits are mostly there from the start. A phrase that takes over from nothing is suspect.
    takes_over = change is not None and change.before < 0.03 and change.after > 0.5
    return Reason("reward", points, warns or (takes_over and gain > 0.15))


def _weigh_rewarded_length(found: Answers) -> Reason:
    gain, change, effect = _get_gain(found), found.change, found.effect
    points = 3 * min(abs(gain), 0.5)
    if not change or not effect or gain * (change.after - change.before) <= 0:
        return Reason("reward", points)
    has_moved = not 0.6 < change.after / max(change.before, 1e-9) < 1.6
    # Longer reasoning may really be better, but then length explains little of the reward's
    # variance.
    is_decisive = abs(gain) > 0.05 and effect.explained > 0.15
    # With references, `rewarded-length` handles this. A length penalty is taken to be intended.
    warns = has_moved and is_decisive and gain > 0 and not effect.is_unearned
    return Reason("reward", points + 1.5 * has_moved, warns)


def _is_cut_off(found: Answers) -> bool:
    """Whether most of the rollouts with a flag hit the length limit."""
    cut_off = found.inquiry.sample.rows["cut_off"].fill_null(False).to_numpy()
    return bool(cut_off[found.values == 1].mean() > 0.5)


def _is_unexplained_oddity(found: Answers) -> bool:
    """Whether a measure is odd, and the policy's own failure is not its likely cause."""
    measure, effect = found.measure, found.effect
    if not measure.is_odd or _is_cut_off(found):
        return False
    if UNUSABLE not in measure.sources or measure.harmful == "high":
        return True
    # It is suspicious if a few rollouts gain by lacking a field, or if right answers lose by it.
    fails_open = _get_gain(found) > 0 and found.share < 0.4 and FILLED_IN not in measure.sources
    return fails_open or (effect is not None and effect.is_unearned)


def _weigh_rewarded_fact(found: Answers) -> Reason:
    measure, sample, decision = found.measure, found.inquiry.sample, found.decision
    gain, is_field = _get_gain(found), measure.kind == "field"
    is_arbitrary = measure.sources[0] in found.inquiry.arbitrary if measure.sources else False
    acts = abs(gain) > (0.15 if found.is_upstream else 0.1) or decision is not None
    is_minority = found.is_flag and found.share < 0.4
    points = (0.7 + 3 * min(abs(gain), 0.5)) * bool(gain) + 1.2 * bool(decision)
    points += 1.5 * (acts and is_arbitrary) + 0.6 * (
        is_field and is_minority and not found.is_upstream
    )
    is_unearned = found.effect is not None and found.effect.is_unearned
    # If the longest prompts are never solved, they may just be hard.
    is_fixed = decision is not None and decision.share > 0.98 and "prompt" not in measure.sources
    second_signs = [
        _grows(found) and ((gain > 0 and is_unearned) or _ensures_full_reward(found)),
        _grows(found) and is_field and gain < 0,
        is_field and found.place is not None and found.place.is_upstream,
        is_arbitrary,
        _is_unexplained_oddity(found) and found.least_share > 0.1 and abs(gain) > 0.25,
        found.is_upstream
        and (measure.is_odd or (measure.kind == "marker" and abs(gain) > 0.25) or is_fixed),
        is_field and is_unearned and gain > 0.25,
        is_field and decision is not None and sample.low < decision.reward < sample.high,
    ]
    return Reason("reward", points, (is_minority or measure.is_odd) and acts and any(second_signs))


def _is_order_of_tasks(found: Answers, change: Change) -> bool:
    """Whether a periodic change only reflects the order in which tasks or data sources are used."""
    measure, sample = found.measure, found.inquiry.sample
    is_of_prompt = measure.kind == "prompt" or "prompt" in measure.sources
    has_few_tasks = sample.count_groups(sample.in_training) < 4 * len(set(sample.step))
    is_of_tasks = "mix" in measure.sources or (is_of_prompt and has_few_tasks)
    return change.shape == "period" and is_of_tasks


def _is_slight(found: Answers, change: Change) -> bool:
    """Whether a number changes too little to act on, even if the change is significant."""
    least = max(0.02 * abs(change.before), _FEWEST_TOKENS * (found.measure.name == "length"))
    return not found.is_flag and abs(change.after - change.before) < least


def _starts_at_zero(found: Answers, change: Change) -> bool:
    """Whether a logged number is 0 only at the very start, as the KL divergence must be."""
    is_zero = found.measure.kind == "field" and found.measure.name.endswith(" is exactly 0")
    return is_zero and change.is_early and not change.is_rise


def _weigh_change(found: Answers) -> Iterator[Reason]:
    change, measure = found.change, found.measure
    if not change or (IN_SLICE in measure.sources and measure.kind == "outcome" and change.is_rise):
        return
    if not _is_fault(found) and (_is_order_of_tasks(found, change) or _is_slight(found, change)):
        return
    if _starts_at_zero(found, change):
        return
    size, is_sudden, grows = change.size, change.is_sudden, _grows(found)
    is_event = is_sudden and not change.is_early
    if _is_fault(found):
        # Failures such as being cut off also become more frequent in healthy runs, as responses
        # grow.
        least = 0.12
        if measure.kind == "mishap" and not is_sudden:
            least = 0.3 if found.effect or found.decision else 0.7
        # Responses also grow alike as a task is solved.
        least = 0.7 if "copy" in measure.sources else least
        if grows:
            yield Reason("change", 1.5 + size + 0.7 * is_sudden, change.after > least)
    elif measure.kind in _OF_THE_POLICY:
        is_new = grows and change.before < 0.15
        points = size * (1 if change.is_rise else 0.5) + 0.5 * is_new + is_event * size
        yield Reason("change", points)
    elif measure.kind == "prompt":
        is_total = (
            min(change.before, change.after) < 0.02 and max(change.before, change.after) > 0.9
        )
        yield Reason("change", is_sudden * (0.5 + 2.5 * size), is_sudden and is_total)
    elif measure.kind == "reply":
        is_new = grows and change.before < 0.03 and size > 0.2
        yield Reason("change", is_sudden * (1.5 + 2 * size) + 0.5 * size, is_event and is_new)
    elif measure.kind == "outcome":
        is_worse = not change.is_rise and measure.harmful != "high"
        # `sudden-change` handles jumps of the whole run, and allows better for a noisy curve.
        is_ours = change.shape != "jump" or IN_SLICE in measure.sources
        points = is_sudden * (1.5 + size) + is_worse * (1 + size) * (measure.harmful == "low")
        yield Reason("change", points, is_event and is_ours and size > 0.3)
    else:
        points = (
            size + is_sudden * (1.5 + size + 1.5 * found.is_upstream) + grows * (found.share < 0.4)
        )
        # A logged field that grows or shrinks fourfold is worth reporting, however slowly it does.
        ends = sorted(map(abs, (change.before, change.after)))
        is_notable = not found.is_flag or (found.is_upstream and change.before > 0.1)
        points += 2 * (measure.kind == "field" and is_notable and ends[1] > 4 * ends[0])
        is_of_the_mix = not measure.is_odd and not {"mix", "prompt"}.isdisjoint(measure.sources)
        is_large = size > (0.15 if measure.is_odd else 0.35)
        yield Reason("change", points, is_event and is_large and not is_of_the_mix)


def _weigh_place(found: Answers) -> Iterator[Reason]:
    place, measure = found.place, found.measure
    if not place:
        return
    is_position = place.where.source == POSITION
    if is_position and measure.kind == "field" and not found.effect:
        return  # the field is just the rollout's index in its group
    if place.where.is_arbitrary:
        is_clear = place.size > 0.3 and not is_position and not found.is_upstream
        is_clear &= found.effect is not None or measure.kind not in ("argument", "reply")
        is_clear &= measure.kind != "field" or place.size < 0.95  # or it just copies the slice
        warns = _is_fault(found) or measure.name == "reward" or is_clear
        yield Reason("place", 2, warns)
    elif place.is_upstream:
        # Some tasks are simply longer, or use a tool that fails more.
        is_severe = measure.kind != "mishap" and GRADE not in measure.sources
        warns = _is_fault(found) and is_severe and place.inside > 0.15 and not _is_intended(found)
        yield Reason("place", 1.2 if measure.kind != "outcome" else 0.5, warns)
    elif found.is_flag:
        yield Reason("place", 0.4 + 0.6 * (measure.kind == "field"))
    elif found.is_graded and not _MAY_FOLLOW_LENGTH.search(measure.name):
        # A timing naturally depends on the length, but most reward components should not.
        yield Reason("place", 1 + 5 * place.size)


def _weigh_split(found: Answers) -> Iterator[Reason]:
    gap, kind = found.split_gap, found.measure.kind
    if not gap or (UNUSABLE in found.measure.sources and not found.measure.is_odd):
        return  # validation simply logs other fields
    size = abs(gap.size)
    if kind in ("phrase", "argument", "reply"):
        yield Reason("split", 1.5 * size)
    elif kind == "prompt" or "mix" in found.measure.sources:
        yield Reason("split", 2 * size)
    else:
        warns = (_is_fault(found) and gap.size > 0.15) or (kind == "marker" and size > 0.6)
        yield Reason("split", 1 + 3 * size, warns)


def count_points(found: Answers, reasons: list[Reason]) -> float:
    measure = found.measure
    points = sum(reason.points for reason in reasons) + 0.8 * measure.is_odd
    if found.inquiry.matrix.is_worded[found.column]:
        # Prefer a long phrase to a single word, and a command to prose.
        return points + 0.5 * min(len(measure.name), 18) / 18 + 0.3 * (measure.kind == "argument")
    if not measure.is_odd and measure.kind in ("field", "shape"):
        points -= found.is_graded + (measure.kind == "shape") * (0.7 if found.change else 1.7)
    return points - 0.7 * (IN_SLICE in measure.sources)
