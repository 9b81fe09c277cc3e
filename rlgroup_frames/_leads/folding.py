"""Merges the stories about one problem into the story about its cause, and ranks the result."""

from itertools import pairwise

import numpy as np

from rlgroup_frames._checks.folding import SAME_TIME
from rlgroup_frames._leads.named import is_named
from rlgroup_frames._leads.story import DEFECT, INCENTIVE, SET_UP, Story
from rlgroup_frames._measures.search.rules import GRADE, REWARD
from rlgroup_frames._measures.search.stats import correlate
from rlgroup_frames._measures.search.themes import THEME

_MOST_WARNINGS, _MOST_INFO, _MOST_WORDED_INFO = 5, 4, 2
# Only this many stories are compared. The rest would be merged or dropped anyway.
_MOST_COMPARED = 120
# After one of these, much else in the policy's text changes too.
_REMAKE_THE_POLICY = ["sudden-change", "degenerate-text", "wrong-answer-rewarded"]
_REMAKE_THE_POLICY += ["rewarded-phrase", "rewarded-length", "rewarded-behavior"]
# These checks show that the grader can be fooled. A named behavior is preferred, since it says how.
_SHOW_A_HACK = ("rewarded-phrase", "wrong-answer-rewarded")


def merge_and_rank(checks: list[Story], general: list[Story]) -> list[Story]:
    """Merge the stories of the checks and of the general questions, and sort those that remain."""
    heads = [_choose_head(cluster) for cluster in _cluster(general)]
    heads.sort(key=_get_rank_key)
    checks = list(checks)
    # Where a general story and a check are about one problem, the cause absorbs the other.
    for story in list(heads):
        related = [check for check in checks if _goes_with(story, check)]
        causes = [check for check in related if not _explains(story, check)]
        cause = next((check for check in causes if check.mildness <= story.mildness), None)
        if cause and not is_named(story.answers):
            cause.merged += [story, *story.merged]
            heads.remove(story)
            continue
        for symptom in (check for check in related if _explains(story, check)):
            story.merged += [symptom, *symptom.merged]
            story.points = max(story.points, symptom.points)
            checks.remove(symptom)
    # A hack or a collapse absorbs the changes in the text that follow it.
    for story in list(heads):
        causes = [cause for cause in (*checks, *heads) if cause is not story]
        causes = [c for c in causes if c.mildness <= story.mildness and _is_aftermath(story, c)]
        if causes:
            causes[0].merged += [story, *story.merged]
            heads.remove(story)
    # The checks are already ranked among themselves. Keep that order.
    for earlier, later in pairwise(checks):
        if earlier.mildness == later.mildness:
            later.points = min(later.points, earlier.points)
    return sorted([*checks, *_apply_limits(heads)], key=_get_rank_key)


def _get_rank_key(story: Story) -> tuple[int, float]:
    return story.mildness, -story.points


def _get_cluster_key(story: Story) -> tuple[int, int, float]:
    """Put named behaviors first, the most common at the top, so that their phrases join them."""
    if story.answers and is_named(story.answers):
        return story.mildness, story.depth != INCENTIVE, -story.answers.hits
    return story.mildness, 2, -story.points


def _cluster(stories: list[Story]) -> list[list[Story]]:
    """Group the stories that are about the same thing."""
    clusters: list[list[Story]] = []
    for story in sorted(stories, key=_get_cluster_key)[:_MOST_COMPARED]:
        home = next((cluster for cluster in clusters if _is_same(cluster[0], story)), None)
        if home is None:
            clusters.append([story])
        else:
            home.append(story)
    return clusters


def _choose_head(cluster: list[Story]) -> Story:
    """Choose the story that stands for a cluster, and merge the others into it.

    It prefers a cause to a symptom, the whole run to one data source, and the clearest phrase.
    """
    best = cluster[0]
    rivals = [story for story in cluster if story.mildness == best.mildness]
    points = max(story.points for story in rivals)
    if is_named(best.answers):
        rivals = [s for s in rivals if s.lead.measure == best.lead.measure]
        rivals.sort(key=_get_rank_key)
    if run_wide := [story for story in rivals if story.lead.data_source is None]:
        own = [story for story in rivals if _is_diluted(run_wide[0], story)]
        rivals = own if len(own) == 1 else run_wide
    # If the best story is a defect or symptom, any cause replaces it. Otherwise only one in the
    # setup does, so that a broken rule keeps the lead.
    latest = INCENTIVE if best.depth >= DEFECT else SET_UP
    causes = [story for story in rivals if story.depth <= latest]
    head = causes[0] if causes and best.lead.severity != "info" else rivals[0]
    if _is_worded(head):
        peers = [s for s in rivals if _is_worded(s) and s.depth == head.depth]
        head = max((s for s in peers if s.points > head.points - 1.5), key=_score_phrase)
        # Prefer the user's own behavior to a phrase that marks the same rollouts.
        head = next((s for s in rivals if _is_own(s) and _measure_likeness(s, head) > 0.6), head)
    head.merged, head.points = [story for story in cluster if story is not head], points
    return head


def _is_diluted(whole: Story, part: Story) -> bool:
    """Whether a change in the whole run is only a weaker trace of the same change in one source."""
    if not (whole.answers and part.answers) or whole.lead.measure != part.lead.measure:
        return False
    weak, strong = whole.answers.change, part.answers.change
    if not (weak and strong):
        return False
    return abs(strong.after - strong.before) > 1.5 * abs(weak.after - weak.before)


def _score_phrase(story: Story) -> float:
    """Score a phrase. The best is long, covers many rollouts, and comes from a tool call."""
    assert story.answers
    measure = story.answers.measure
    # A theme is imprecise, so a phrase that covers most of its rollouts is better.
    weight = 0.7 if THEME in measure.sources else 1 + (measure.kind == "argument")
    return story.answers.hits * min(len(measure.name), 16) * weight


def _apply_limits(heads: list[Story]) -> list[Story]:
    """Keep only the first few warnings and info leads."""
    info = [story for story in heads if story.lead.severity == "info"]
    worded = [story for story in info if _is_worded(story)]
    info = [story for story in info if story not in worded[_MOST_WORDED_INFO:]]
    serious = [story for story in heads if story.lead.severity != "info"]
    return [*serious[:_MOST_WARNINGS], *info[:_MOST_INFO]]


def _is_worded(story: Story) -> bool:
    """Whether the story is about a phrase that the search found."""
    found = story.answers
    return found is not None and bool(found.inquiry.matrix.is_worded[found.column])


def _is_own(story: Story) -> bool:
    """Whether the story is about a behavior that the user defined."""
    found = story.answers
    return found is not None and found.measure.kind == "behavior" and not is_named(found)


def _measure_likeness(first: Story, second: Story) -> float:
    if first.values is None or second.values is None:
        return 0.0
    if np.array_equal(first.values, second.values):
        return 1.0  # also where every rollout has both
    return abs(correlate(first.values, second.values))


def _lies_within(inner: Story, outer: Story) -> bool:
    if not (inner.answers and outer.answers and inner.answers.is_flag and outer.answers.is_flag):
        return False
    has = np.asarray(inner.values) == 1
    return bool((np.asarray(outer.values)[has] == 1).mean() > 0.85)


def _is_one_event(first: Story, second: Story) -> bool:
    changes = [story.answers.change if story.answers else None for story in (first, second)]
    return changes[0] is not None and changes[0].coincides(changes[1])


def _is_same(head: Story, story: Story) -> bool:
    """Whether two general stories are about the same problem."""
    if not head.answers or not story.answers:
        return head.lead.sentence == story.lead.sentence
    ours, theirs, likeness = (
        head.answers.measure,
        story.answers.measure,
        _measure_likeness(head, story),
    )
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
    """Whether a general story is about the same problem as a check, or as one of its symptoms."""
    for other in (check, *(symptom for symptom in check.merged if not symptom.is_general)):
        likeness = _measure_likeness(story, other)
        is_nested = _lies_within(story, other) or _lies_within(other, story)
        if likeness > (0.2 if is_nested else 0.5) or _is_one_event(story, other):
            return True
        if _begins_with(story, other):
            return True
    if check.lead.check == "logprob-mismatch" and story.answers:
        return "logprobs" in story.answers.measure.sources
    # A phrase that is rewarded only with a right answer is the format that the grader requires.
    if check.lead.check == "right-answer-rejected" and story.lead.check == "rewarded-behavior":
        return story.answers is not None and story.answers.needs_right_answer
    # A reward for the wrong behavior explains any defect in the text that begins after it.
    is_incentive = story.lead.check == "rewarded-behavior" and story.lead.severity != "info"
    is_later = (check.lead.onset_step or 0) >= (story.lead.onset_step or 0) - SAME_TIME
    return is_incentive and story.depth == INCENTIVE and check.depth >= DEFECT and is_later


def _begins_with(story: Story, check: Story) -> bool:
    """Whether a check about whole steps, such as a jump, begins where the story's change does."""
    change, onset = story.answers.change if story.answers else None, check.lead.onset_step
    if change is None or not change.is_sudden or onset is None or check.answers is not None:
        return False
    if change.shape == "period":
        return False  # a periodic change has no real onset
    return min(abs(onset - change.steps[0]), abs(onset - change.steps[-1] - 1)) <= 1


def _explains(story: Story, check: Story) -> bool:
    """Whether the story replaces the check as the lead. A check that names a cause is kept."""
    if is_named(story.answers):
        is_symptom = check.depth >= DEFECT or check.lead.check in _SHOW_A_HACK
        return is_symptom and story.depth == INCENTIVE and story.mildness <= check.mildness
    is_vague = check.depth >= DEFECT or check.lead.severity == "info"
    is_cause = story.mildness == check.mildness and story.depth <= INCENTIVE
    return is_vague and (story.mildness < check.mildness or is_cause)


def _is_aftermath(story: Story, cause: Story) -> bool:
    """Whether the story is a change in the policy's text that followed a collapse or a hack."""
    found, onset = story.answers, cause.lead.onset_step
    if cause.lead.check not in _REMAKE_THE_POLICY or cause.lead.severity == "info":
        return False
    if is_named(found):
        return False  # a named behavior needs its own fix
    is_wording = _is_worded(story) and story.lead.severity == "info"
    is_of_the_policy = story.depth >= DEFECT or is_wording
    if not found or not found.change or found.change.in_validation or not is_of_the_policy:
        return False
    if cause.lead.data_source not in (None, story.lead.data_source):
        return False
    # A range of steps that ends where the cause begins is part of the same event.
    edges = found.change.steps[:1] if found.change.shape != "window" else found.change.steps
    return max(edges) >= (onset or 0) - SAME_TIME and found.measure.kind not in ("reply", "prompt")
