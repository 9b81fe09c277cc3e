"""Fold the stories that tell of one thing under its cause, and rank what remains."""

from itertools import pairwise

import numpy as np

from rlgroup_frames._checks.folding import SAME_TIME
from rlgroup_frames._leads.named import is_named
from rlgroup_frames._leads.story import DEFECT, INCENTIVE, SET_UP, Story
from rlgroup_frames._measures.search.rules import GRADE, REWARD
from rlgroup_frames._measures.search.stats import correlation
from rlgroup_frames._measures.search.themes import THEME

_MOST_WARNINGS, _MOST_NOTES, _MOST_WORDED_NOTES = 5, 4, 2
# Only this many stories are compared. The rest would be folded or cut anyway.
_MOST_COMPARED = 120
# After one of these, much else in the policy's text changes too.
_REMAKE_THE_POLICY = ["sudden-change", "degenerate-text", "wrong-answer-rewarded"]
_REMAKE_THE_POLICY += ["rewarded-phrase", "rewarded-length", "rewarded-behavior"]
# These say that the grader can be fooled. A named behavior says how.
_SHOW_A_HACK = ("rewarded-phrase", "wrong-answer-rewarded")


def fold_and_rank(checks: list[Story], general: list[Story]) -> list[Story]:
    heads = [_choose_head(cluster) for cluster in _cluster(general)]
    heads.sort(key=_order)
    checks = list(checks)
    for story in list(heads):
        related = [check for check in checks if _goes_with(story, check)]
        causes = [check for check in related if not _explains(story, check)]
        cause = next((check for check in causes if check.gravity <= story.gravity), None)
        if cause and not is_named(story.answers):
            cause.folded += [story, *story.folded]
            heads.remove(story)
            continue
        for symptom in (check for check in related if _explains(story, check)):
            story.folded += [symptom, *symptom.folded]
            story.points = max(story.points, symptom.points)
            checks.remove(symptom)
    for story in list(heads):
        causes = [cause for cause in (*checks, *heads) if cause is not story]
        causes = [c for c in causes if c.gravity <= story.gravity and _is_aftermath(story, c)]
        if causes:
            causes[0].folded += [story, *story.folded]
            heads.remove(story)
    # The checks come ranked among themselves, and keep that order.
    for earlier, later in pairwise(checks):
        if earlier.gravity == later.gravity:
            later.points = min(later.points, earlier.points)
    return sorted([*checks, *_within_limits(heads)], key=_order)


def _order(story: Story) -> tuple[int, float]:
    return story.gravity, -story.points


def _order_as_heads(story: Story) -> tuple[int, int, float]:
    """Named behaviors come first, and the widest of them, so that its wordings gather under it."""
    if story.answers and is_named(story.answers):
        return story.gravity, story.depth != INCENTIVE, -story.answers.hits
    return story.gravity, 2, -story.points


def _cluster(stories: list[Story]) -> list[list[Story]]:
    clusters: list[list[Story]] = []
    for story in sorted(stories, key=_order_as_heads)[:_MOST_COMPARED]:
        home = next((cluster for cluster in clusters if _is_same(cluster[0], story)), None)
        if home is None:
            clusters.append([story])
        else:
            home.append(story)
    return clusters


def _choose_head(cluster: list[Story]) -> Story:
    """The story that leads a cluster: a cause, told of the whole run, in the clearest words."""
    best = cluster[0]
    rivals = [story for story in cluster if story.gravity == best.gravity]
    points = max(story.points for story in rivals)
    if is_named(best.answers):
        rivals = [s for s in rivals if s.lead.measure == best.lead.measure]
        rivals.sort(key=_order)
    if run_wide := [story for story in rivals if story.lead.data_source is None]:
        own = [story for story in rivals if _is_diluted(run_wide[0], story)]
        rivals = own if len(own) == 1 else run_wide
    # A broken rule tells more than what causes it, but anything tells more than its symptoms.
    latest = INCENTIVE if best.depth >= DEFECT else SET_UP
    causes = [story for story in rivals if story.depth <= latest]
    head = causes[0] if causes and best.lead.severity != "info" else rivals[0]
    if _is_worded(head):
        peers = [s for s in rivals if _is_worded(s) and s.depth == head.depth]
        head = max((s for s in peers if s.points > head.points - 1.5), key=_how_telling)
        # The user's own name for a thing tells more than its wording does.
        head = next((s for s in rivals if _is_own(s) and _likeness(s, head) > 0.6), head)
    head.folded, head.points = [story for story in cluster if story is not head], points
    return head


def _is_diluted(whole: Story, part: Story) -> bool:
    """Whether a change in the whole run is only a weaker trace of the same change in one source."""
    if not (whole.answers and part.answers) or whole.lead.measure != part.lead.measure:
        return False
    weak, strong = whole.answers.change, part.answers.change
    if not (weak and strong):
        return False
    return abs(strong.after - strong.before) > 1.5 * abs(weak.after - weak.before)


def _how_telling(story: Story) -> float:
    """Of the phrases for one thing, the best is long, covers much of it, and is no mere prose."""
    assert story.answers
    measure = story.answers.measure
    # A theme's edge is blurred, so a phrase that covers most of it tells it better.
    weight = 0.7 if THEME in measure.sources else 1 + (measure.kind == "argument")
    return story.answers.hits * min(len(measure.name), 16) * weight


def _within_limits(heads: list[Story]) -> list[Story]:
    notes = [story for story in heads if story.lead.severity == "info"]
    worded = [story for story in notes if _is_worded(story)]
    notes = [story for story in notes if story not in worded[_MOST_WORDED_NOTES:]]
    serious = [story for story in heads if story.lead.severity != "info"]
    return [*serious[:_MOST_WARNINGS], *notes[:_MOST_NOTES]]


def _is_worded(story: Story) -> bool:
    found = story.answers
    return found is not None and bool(found.inquiry.matrix.is_worded[found.column])


def _is_own(story: Story) -> bool:
    found = story.answers
    return found is not None and found.measure.kind == "behavior" and not is_named(found)


def _likeness(first: Story, second: Story) -> float:
    if first.values is None or second.values is None:
        return 0.0
    if np.array_equal(first.values, second.values):
        return 1.0  # also where every rollout has both
    return abs(correlation(first.values, second.values))


def _lies_within(inner: Story, outer: Story) -> bool:
    if not (inner.answers and outer.answers and inner.answers.is_flag and outer.answers.is_flag):
        return False
    has = np.asarray(inner.values) == 1
    return bool((np.asarray(outer.values)[has] == 1).mean() > 0.85)


def _is_one_event(first: Story, second: Story) -> bool:
    changes = [story.answers.change if story.answers else None for story in (first, second)]
    return changes[0] is not None and changes[0].coincides(changes[1])


def _is_same(head: Story, story: Story) -> bool:
    """Whether two general stories tell of one thing."""
    if not head.answers or not story.answers:
        return head.lead.sentence == story.lead.sentence
    ours, theirs, likeness = head.answers.measure, story.answers.measure, _likeness(head, story)
    if ours.name == theirs.name or (ours.sources[:1] == theirs.sources[:1] not in ((REWARD,), ())):
        return True
    if likeness > 0.6 or _is_one_event(head, story):
        return True
    both_warn = "info" not in (head.lead.severity, story.lead.severity)
    both_split = all(s.reasons[0].question == "split" for s in (head, story))
    least = 0.6
    if _lies_within(story, head) or both_split:
        least = 0.25
    if _is_worded(story) and ours.kind == theirs.kind:
        least = 0.35
    if (both_warn and _is_worded(story)) or GRADE in set(ours.sources) & set(theirs.sources):
        least = 0.2
    return likeness > least


def _goes_with(story: Story, check: Story) -> bool:
    """Whether a general story and a check, or one of its symptoms, tell of one thing."""
    for other in (check, *(folded for folded in check.folded if not folded.is_general)):
        likeness = _likeness(story, other)
        is_nested = _lies_within(story, other) or _lies_within(other, story)
        if likeness > (0.2 if is_nested else 0.5) or _is_one_event(story, other):
            return True
        if _begins_with(story, other):
            return True
    if check.lead.check == "logprob-mismatch" and story.answers:
        return "logprobs" in story.answers.measure.sources
    # Words that earn a reward only beside a right answer are the form that the grader wants.
    if check.lead.check == "right-answer-rejected" and story.lead.check == "rewarded-behavior":
        return story.answers is not None and story.answers.needs_right_answer
    # A reward that pays for the wrong thing explains whatever goes wrong with the text after it.
    is_incentive = story.lead.check == "rewarded-behavior" and story.lead.severity != "info"
    is_later = (check.lead.onset_step or 0) >= (story.lead.onset_step or 0) - SAME_TIME
    return is_incentive and story.depth == INCENTIVE and check.depth >= DEFECT and is_later


def _begins_with(story: Story, check: Story) -> bool:
    """Whether a check without single rollouts, such as a jump, begins at the story's event."""
    change, onset = story.answers.change if story.answers else None, check.lead.onset_step
    if change is None or not change.is_sudden or onset is None or check.answers is not None:
        return False
    if change.shape == "period":
        return False  # its first step is no beginning
    return min(abs(onset - change.steps[0]), abs(onset - change.steps[-1] - 1)) <= 1


def _explains(story: Story, check: Story) -> bool:
    """A check that names a cause keeps the lead. One with many possible causes gives it up."""
    if is_named(story.answers):
        is_symptom = check.depth >= DEFECT or check.lead.check in _SHOW_A_HACK
        return is_symptom and story.depth == INCENTIVE and story.gravity <= check.gravity
    is_vague = check.depth >= DEFECT or check.lead.severity == "info"
    is_cause = story.gravity == check.gravity and story.depth <= INCENTIVE
    return is_vague and (story.gravity < check.gravity or is_cause)


def _is_aftermath(story: Story, cause: Story) -> bool:
    """Whether the policy's text changed once it had broken, or had found a hack."""
    found, onset = story.answers, cause.lead.onset_step
    if cause.lead.check not in _REMAKE_THE_POLICY or cause.lead.severity == "info":
        return False
    if is_named(found):
        return False  # it needs a remedy of its own
    is_wording = _is_worded(story) and story.lead.severity == "info"
    is_of_the_policy = story.depth >= DEFECT or is_wording
    if not found or not found.change or found.change.in_validation or not is_of_the_policy:
        return False
    if cause.lead.data_source not in (None, story.lead.data_source):
        return False
    # A stretch that ends where the cause begins is the same event.
    edges = found.change.steps[:1] if found.change.shape != "window" else found.change.steps
    return max(edges) >= (onset or 0) - SAME_TIME and found.measure.kind not in ("reply", "prompt")
