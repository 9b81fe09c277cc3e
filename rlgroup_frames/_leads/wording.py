"""Words the answers about a measure as sentences, and chooses the advice."""

from collections.abc import Callable

from rlgroup_frames._leads.lead import Question
from rlgroup_frames._leads.named import is_named
from rlgroup_frames._measures.search.questions import Answers
from rlgroup_frames._measures.search.stock import STOCK
from rlgroup_frames._measures.search.themes import THEME
from rlgroup_frames._measures.search.timing import Change
from rlgroup_frames._words import format_number, format_share, list_some

_COMPARE = "Compare such a rollout with a sibling that does not show it."


def open_lead(found: Answers, question: Question) -> str:
    """The sentence that a lead opens with. It names the measure."""
    says = found.measure.says
    if question == "reward":
        return _describe_reward(found, f"When {says}" if found.is_flag else says)
    if question == "level":
        return f"In {format_share(found.share)} of {found.measure.among}, {says}."
    here, where, contrast = _compare(found, question)
    if found.is_flag:
        usual = f"In {here} of the {found.measure.among} {where}, {says} ({contrast})."
        return _open_on_absence(found, question, here, where) or usual
    return f"{says[:1].upper()}{says[1:]} is {here} on average {where} ({contrast})."


def _open_on_absence(found: Answers, question: Question, here: str, where: str) -> str:
    """For a flag that stands out by being rare somewhere, open with where it is common."""
    change, place, gap = found.change, found.place, found.split_gap
    if question == "change" and change:
        rare, common = change.after, change.before
        others = {"jump": f"before step {change.steps[0]}", "ramp": "in the first steps"}
        elsewhere = others.get(change.shape)
    elif question == "place" and place:
        rare, common, elsewhere = place.inside, place.outside, None
    else:
        assert gap
        rare, common, elsewhere = gap.validation, gap.training, "in training"
    if rare >= common / 2:
        return ""
    opening, says = f"In {format_share(common)} of the {found.measure.among}", found.measure.says
    if elsewhere:
        return f"{opening} {elsewhere}, {says} ({where}: {here})."
    return f"{opening}, {says}, except {where} ({here})."


def add_answer(found: Answers, question: Question) -> str:
    """A further sentence, about the measure that the lead has named."""
    if question == "reward":
        return _describe_reward(found, "When this occurs" if found.is_flag else "it")
    if question == "level":
        return ""
    here, where, contrast = _compare(found, question)
    if found.is_flag:
        return f"It occurs in {here} of the rollouts {where} ({contrast})."
    return f"It averages {here} {where} ({contrast})."


def describe_companion(found: Answers) -> str:
    """A sentence on what else the affected rollouts have in common, if anything."""
    if not (mate := found.companion):
        return ""
    says = " or ".join(measure.says for measure in mate.measures)
    them = "those that were measured" if mate.is_partial else "these rollouts"
    return (
        f"In {format_share(mate.share)} of {them}, {says} (others: "
        f"{format_share(mate.share_elsewhere)})."
    )


def describe_briefly(found: Answers, overlap: float | None) -> str:
    """A clause about a measure that was merged into another lead, or "" if it would mislead.

    `overlap` is the measure's share among that lead's rollouts, if it is known.
    """
    says, change, show = found.measure.says, found.change, _choose_formatter(found)
    if change and change.shape not in ("ramp", "jump"):
        # An arrow would suggest that it stayed at the new value.
        when, _ = _describe_steps(change, "")
        return f"{says} ({show(change.after)} {when}, and otherwise {show(change.before)})"
    if change:
        unit = " of rollouts" if found.is_flag and says[-1].isdigit() else ""
        return f"{says} ({show(change.before)} → {show(change.after)}{unit})"
    if gap := found.split_gap:
        return f"{says} ({show(gap.validation)} in validation, {show(gap.training)} in training)"
    if not found.is_flag:
        return says
    if overlap is None:
        return f"{says} ({format_share(found.share)} of all)"
    is_more_common_here = overlap >= found.share
    return f"{says} ({format_share(overlap)} of them)" if is_more_common_here else ""


def _choose_formatter(found: Answers) -> Callable[[float], str]:
    return format_share if found.is_flag else format_number


def _compare(found: Answers, question: Question) -> tuple[str, str, str]:
    """The share or mean that stands out, where it does, and its value elsewhere."""
    show, change, place, gap = _choose_formatter(found), found.change, found.place, found.split_gap
    if question == "change" and change:
        return show(change.after), *_describe_steps(change, show(change.before))
    if question == "place" and place:
        return show(place.inside), f"where {place.where.says}", f"elsewhere: {show(place.outside)}"
    assert gap
    return show(gap.validation), "in validation", f"in training: {show(gap.training)}"


def _describe_steps(change: Change, before: str) -> tuple[str, str]:
    """The steps in which a measure differs, and its value in the other steps."""
    steps, some = change.steps, list_some(change.steps, 4)
    split = " of validation" if change.in_validation else ""
    if change.shape == "ramp":
        way = "up" if change.is_rise else "down"
        return f"in the last steps{split}", f"{way} from {before}, since step {steps[0]}"
    if change.shape == "jump":
        return f"from step {steps[0]}{split} on", f"before: {before}"
    words = {
        "window": f"in steps {steps[0]} to {steps[-1]}" if len(steps) > 1 else f"in step {some}",
        "period": f"every {steps[1] - steps[0] if len(steps) > 1 else 0} steps, at {some}",
        "after validation": f"in the step after each validation, at {some}",
        "at validation": f"in the steps that also validate, at {some}",
    }
    return words[change.shape] + split, f"in other steps: {before}"


def _describe_reward(found: Answers, subject: str) -> str:
    effect, decision = found.effect, found.decision
    if decision:
        text = (
            f"{subject}, the reward is {format_number(decision.reward)} in "
            f"{format_share(decision.share)}"
        )
        text += f" of rollouts (others: {format_share(decision.share_elsewhere)})"
        is_unearned = effect and effect.is_unearned and effect.gain > 0
        is_enough = is_unearned and not found.needs_right_answer
        return f"{text}, right or wrong." if is_enough else f"{text}."
    assert effect
    peers = "siblings" if found.inquiry.sample.has_siblings else "rollouts of the same step"
    peers = "other groups" if effect.is_between_groups else peers
    peers = f"equally right {peers}" if effect.is_unearned else peers
    peers = f"{peers} of similar length" if effect.depends_on_length else peers
    amount = (
        f"{format_number(float(f'{abs(effect.amount):.2g}'))} "
        f"{'more' if effect.gain > 0 else 'less'}"
    )
    if THEME in found.measure.sources and subject.endswith('"'):
        # The quotes are long, so the point comes first.
        return f"A rollout gets {amount} reward than {peers} do when {found.measure.says}."
    if found.is_flag:
        return f"{subject}, a rollout gets {amount} reward than {peers} do."
    return (
        f"When {subject} is higher, a rollout gets {amount} reward than {peers} do (upper half "
        "against lower half)."
    )


def advise_by_place(found: Answers) -> str:
    """Advice that follows only from where or when a measure occurs. It may be empty."""
    change, place, gap = found.change, found.place, found.split_gap
    if change and change.shape in ("after validation", "at validation"):
        return (
            "Find what validation changes and does not restore, such as the sampler's weights or "
            "settings. An older checkpoint will not fix this."
        )
    if change and change.shape == "period":
        return (
            "Find what else runs at that interval, such as a checkpoint or a weight sync. An older "
            "checkpoint will not fix this."
        )
    if place and place.where.is_arbitrary:
        return f"Compare how rollouts are generated and graded where {place.where.says}."
    is_confined = gap is not None and gap.validation > 4 * gap.training and found.is_flag
    if is_confined or (change and change.in_validation):
        return (
            "Compare validation's template, sampler settings and grader with those of training. "
            "Training is not affected, but do not trust the validation scores until they match."
        )
    return ""


def advise(found: Answers, question: Question) -> str:
    """Say how to confirm or rule out the problem, and what to do then."""
    measure, change = found.measure, found.change
    if is_named(found) or (STOCK in measure.sources and question == "reward"):
        return measure.advice
    if by_place := advise_by_place(found):
        return by_place
    if question == "change" and change and change.is_sudden:
        origins = {"prompt": "the data or its template", "reply": "the tools or the grader"}
        origin = origins.get("prompt" if found.is_upstream else measure.kind, "the run's setup")
        over = " It is over, but those steps were trained on." * (change.shape == "window")
        find = f"Find what changed in {origin} at step {change.steps[0]}."
        return f"{find}{over} {measure.advice or 'If it was intended, nothing is wrong.'}"
    if question == "split":
        return "If this difference is not intended, give validation the same settings as training."
    if question == "reward" and measure.kind != "rule":
        return _advise_on_reward(found)
    return measure.advice or "Read a few of these rollouts, and check whether this is intended."


def _advise_on_reward(found: Answers) -> str:
    measure, is_gain = found.measure, found.effect is not None and found.effect.gain > 0
    if found.is_upstream:
        return "Check that the grader scores a good answer to such a prompt above a bad one."
    if measure.kind in ("field", "reply"):
        return (
            "Check whether the policy caused this. If the harness or the grader did, leave such "
            "rollouts out of the loss."
        )
    if "length" in measure.sources and not found.is_flag:
        return (
            "Compare a long and a short sibling. If the one with more reward is no better, cap the "
            "effect of length on the reward."
        )
    if is_gain or (found.decision and found.decision.reward >= found.inquiry.sample.high):
        return (
            f"{_COMPARE} If it is really better, this is honest learning. If not, fix the grader."
        )
    return measure.advice or f"{_COMPARE} Check whether the lower reward is deserved."
