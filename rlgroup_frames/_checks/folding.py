"""Which findings are symptoms of which others. Each keeps its own status either way."""

from collections.abc import Iterator

import polars as pl

from rlgroup_frames._checks.queries import one
from rlgroup_frames._checks.results import Checked, Finding
from rlgroup_frames._settings import SEVERITIES
from rlgroup_frames._tables.groups import errored

# A symptom may seem to begin this many steps before its cause, since onsets are estimates.
SAME_TIME = 5

_NO_SIGNAL = ["flat-groups", "constant-reward-group", "shaping-only-signal"]
_NO_SIGNAL += ["rounding-noise-advantage"]
_RAMBLING = ["truncated-responses", "length-drift", "runs-past-answer", "language-mixing"]
_COPIES = ["diversity-collapse", "duplicate-responses"]
_GRADES = ["right-answer-rejected", "wrong-answer-rewarded", "inconsistent-reward"]
_PREFERRED = "wrong-answer-preferred"
_GRADES += [_PREFERRED]
# These compare siblings, so they mean nothing if the groups are wrong.
_OF_GROUPS = [*_NO_SIGNAL, *_COPIES, "dominant-component", "length-drift", "replayed-prompts"]
_BROKEN_TEXT = [*_RAMBLING, *_COPIES, *_NO_SIGNAL, "dead-reward", "suspect-reference"]
_OF_A_HACK = ["degenerate-text", *_BROKEN_TEXT, "validation-gap", "failure-scored"]
DOUBTS_GROUPS = ("mixed-prompt-group", "irregular-group-size")
# Their own advice misleads once a cause is known: hacked prompts are not solved, for instance.
HAVE_MANY_CAUSES = [*_NO_SIGNAL, *_RAMBLING, *_COPIES, "degenerate-text", "inconsistent-reward"]
# A finding is minor if it has under this share of what its check examined.
_MINOR_SHARE = 0.005
_OFTEN_HARMLESS = ("flat-groups", "irregular-group-size")
_NEARLY_ALL = 0.8

# Causes come before what they explain, and the first that fits takes a symptom.
_EXPLAINS = {
    "mixed-prompt-group": [*_OF_GROUPS, "irregular-group-size", "rewarded-phrase"],
    # In a group of an odd size, siblings still share a prompt, so a phrase's pay can be told.
    "irregular-group-size": _OF_GROUPS,
    "mismatched-response": [*_GRADES, *_NO_SIGNAL, "dead-reward", "suspect-reference"],
    "misaligned-reward": _GRADES,
    "empty-reference": ["wrong-answer-rewarded", *_NO_SIGNAL],
    "tool-outage": ["sudden-change", "failure-scored", "dead-reward", "turn-limit", *_NO_SIGNAL],
    "rewarded-phrase": [*_GRADES, *_OF_A_HACK, "rewarded-length"],
    "rewarded-length": [*_OF_A_HACK, "sudden-change", "dominant-component", _PREFERRED],
    "wrong-answer-rewarded": [*_OF_A_HACK, "inconsistent-reward", "rewarded-phrase", _PREFERRED],
    "sudden-change": [*_OF_A_HACK, "malformed-tool-call"],
    "degenerate-text": _BROKEN_TEXT,
    "dead-reward": [*_NO_SIGNAL, "right-answer-rejected"],
    "right-answer-rejected": ["inconsistent-reward", _PREFERRED, *_NO_SIGNAL],
    "diversity-collapse": ["duplicate-responses", *_NO_SIGNAL],
    "duplicate-responses": _NO_SIGNAL,
    "failure-scored": _NO_SIGNAL,
    "loss-on-tool-output": ["logprob-mismatch"],
    "flat-groups": ["constant-reward-group", "rounding-noise-advantage"],
}
# What a sudden change explains besides, by its cause.
_BY_CAUSE = {"grader": _GRADES, "environment": ["failure-scored"]}
# The causes of a sudden change that these findings tell more exactly.
_TELLS_MORE = {"right-answer-rejected": "grader", "wrong-answer-rewarded": "grader"}
_TELLS_MORE |= {"rewarded-phrase": "policy"}
# These hold from a run's first step, however late they can be proved.
_STANDING = {"rewarded-phrase", "rewarded-length", "mixed-prompt-group", "irregular-group-size"}


def fold(checked: Checked, first_step: int | None) -> None:
    """Set `explained_by` on each symptom, to the finding at the root of it."""
    flagged = {f.name: f for f in checked.findings if f.status == "flagged"}
    change = checked.evidence["sudden-change"]["cause"][0] if "sudden-change" in flagged else None
    order = list(_EXPLAINS)
    if change == "grader":
        order.insert(order.index("sudden-change"), order.pop(order.index("right-answer-rejected")))
    for name in order:
        cause = flagged.get(name)
        if cause is None or not symptoms_follow(cause) or cause.explained_by in DOUBTS_GROUPS:
            continue
        root = flagged[cause.explained_by or name]
        for symptom in _symptoms(cause, flagged, checked, change):
            is_milder = SEVERITIES.index(symptom.severity) >= SEVERITIES.index(root.severity)
            if _was_there_before(symptom, root, checked, first_step):
                continue
            if symptom is not root and symptom.explained_by is None and is_milder:
                symptom.explained_by = root.name
                if symptom.name in HAVE_MANY_CAUSES:
                    symptom.action = f"Mend {root.name} first, which explains this."
    # A cause that was itself explained later hands its symptoms on.
    for finding in flagged.values():
        while finding.explained_by and (deeper := flagged[finding.explained_by].explained_by):
            finding.explained_by = deeper


def symptoms_follow(cause: Finding) -> bool:
    """Whether a finding is grave enough to explain others."""
    # A few odd groups cast no doubt on the rest.
    is_few = cause.name in DOUBTS_GROUPS and 5 * cause.count < (cause.total or 0)
    return cause.status == "flagged" and cause.severity != "info" and not is_few


def urgency(finding: Finding, findings: list[Finding]) -> tuple[int, bool, bool, bool]:
    """Sorts the worst first. Within a severity, causes lead and symptoms come last."""
    explains = any(other.explained_by == finding.name for other in findings)
    explains |= (finding.name, finding.status) == ("sudden-change", "flagged")
    minor = finding.status == "flagged" and is_minor(finding.name, finding.count, finding.total)
    return SEVERITIES.index(finding.severity), bool(finding.explained_by), not explains, minor


def is_minor(name: str, count: int, total: int | None) -> bool:
    return name in _OFTEN_HARMLESS or count < _MINOR_SHARE * (total or 0)


def _was_there_before(
    symptom: Finding, cause: Finding, checked: Checked, first_step: int | None
) -> bool:
    """Whether a symptom dates from the run's first step, and hardly grew once the cause came."""
    since = cause.onset_step
    if first_step is None or since is None or not symptom.onset_step == first_step < since:
        return False
    # Wrong groups, and a grader that pays for a phrase, need no learning to do their harm.
    if cause.name in DOUBTS_GROUPS or (cause.name in _STANDING and symptom.name in _GRADES):
        return False
    cases, is_before = pl.col("len"), pl.col("step") < since
    steps = checked.evidence[symptom.name].group_by("step").len()
    before, after = (one(steps, cases.filter(side).mean()) or 0 for side in (is_before, ~is_before))
    return before >= _NEARLY_ALL * after


def _symptoms(
    cause: Finding, flagged: dict[str, Finding], checked: Checked, change: str | None
) -> Iterator[Finding]:
    rows, names = checked.evidence[cause.name], _EXPLAINS[cause.name]
    if cause.name == "sudden-change":
        # The finding tells of its first event. Another run may have changed for another reason.
        rows = rows.filter(cause=change)
        names = [*names, *_BY_CAUSE.get(change or "", [])]
    elif change and _TELLS_MORE.get(cause.name) == change:
        names = [*names, "sudden-change"]
    is_outage = cause.name == "sudden-change" and change == "environment"
    blames_harness = is_outage or cause.name == "tool-outage"
    for symptom in (flagged[name] for name in names if name in flagged):
        theirs = checked.evidence[symptom.name]
        # A policy can write an empty response, but it cannot break the harness.
        if symptom.name == "failure-scored" and not blames_harness and one(theirs, errored().any()):
            continue
        follows = pl.col("run_id").is_in(rows["run_id"].unique().implode())
        if symptom.name == "logprob-mismatch":
            follows &= pl.col("cause") == "placeholder"  # the sampler scores no tool's tokens
        since = None if cause.name in _STANDING else cause.onset_step
        # One that began earlier is a symptom only if nearly all of it came later.
        if since is not None and (symptom.onset_step or 0) < since - SAME_TIME:
            follows &= (pl.col("step") >= since - SAME_TIME).fill_null(False)
        if theirs.select(follows.mean()).item() >= _NEARLY_ALL:
            yield symptom
