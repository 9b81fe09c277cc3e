"""Decides which findings are symptoms of other findings. A symptom stays flagged."""

from collections.abc import Iterator

import polars as pl

from rlgroup_frames._checks.queries import aggregate
from rlgroup_frames._checks.results import Checked, Finding
from rlgroup_frames._settings import SEVERITIES
from rlgroup_frames._tables.groups import has_errored

# A symptom may seem to begin this many steps before its cause, since onsets are estimates.
SAME_TIME = 5

_FLAT_GROUPS = ["flat-groups", "constant-reward-group", "shaping-only-signal"]
_FLAT_GROUPS += ["rounding-noise-advantage"]
_RAMBLING = ["truncated-responses", "length-drift", "runs-past-answer", "language-mixing"]
_COPIES = ["diversity-collapse", "duplicate-responses"]
_GRADES = ["right-answer-rejected", "wrong-answer-rewarded", "inconsistent-reward"]
_PREFERRED = "wrong-answer-preferred"
_GRADES += [_PREFERRED]
# These checks compare siblings, so they mean nothing if the groups are wrong.
_COMPARE_SIBLINGS = [
    *_FLAT_GROUPS,
    *_COPIES,
    "dominant-component",
    "length-drift",
    "replayed-prompts",
]
_BROKEN_TEXT = [*_RAMBLING, *_COPIES, *_FLAT_GROUPS, "dead-reward", "suspect-reference"]
_HACK_SYMPTOMS = ["degenerate-text", *_BROKEN_TEXT, "validation-gap", "failure-scored"]
DOUBTS_GROUPS = ("mixed-prompt-group", "irregular-group-size")
# The advice of these checks is replaced once a cause is known. For example, flat groups are no
# reason to retire prompts if a hack made them flat.
HAVE_MANY_CAUSES = [*_FLAT_GROUPS, *_RAMBLING, *_COPIES, "degenerate-text", "inconsistent-reward"]
# A finding is minor if it has under this share of what its check examined.
_MINOR_SHARE = 0.005
_OFTEN_HARMLESS = ("flat-groups", "irregular-group-size")
_NEARLY_ALL = 0.8

# Each cause with its possible symptoms. The first cause that fits takes a symptom.
_EXPLAINS = {
    "mixed-prompt-group": [*_COMPARE_SIBLINGS, "irregular-group-size", "rewarded-phrase"],
    # Siblings in a group of the wrong size still share a prompt, so `rewarded-phrase` is valid.
    "irregular-group-size": _COMPARE_SIBLINGS,
    "mismatched-response": [*_GRADES, *_FLAT_GROUPS, "dead-reward", "suspect-reference"],
    "misaligned-reward": _GRADES,
    "empty-reference": ["wrong-answer-rewarded", *_FLAT_GROUPS],
    "tool-outage": ["sudden-change", "failure-scored", "dead-reward", "turn-limit", *_FLAT_GROUPS],
    "rewarded-phrase": [*_GRADES, *_HACK_SYMPTOMS, "rewarded-length"],
    "rewarded-length": [*_HACK_SYMPTOMS, "sudden-change", "dominant-component", _PREFERRED],
    "wrong-answer-rewarded": [
        *_HACK_SYMPTOMS,
        "inconsistent-reward",
        "rewarded-phrase",
        _PREFERRED,
    ],
    "sudden-change": [*_HACK_SYMPTOMS, "malformed-tool-call"],
    "degenerate-text": _BROKEN_TEXT,
    "dead-reward": [*_FLAT_GROUPS, "right-answer-rejected"],
    "right-answer-rejected": ["inconsistent-reward", _PREFERRED, *_FLAT_GROUPS],
    "diversity-collapse": ["duplicate-responses", *_FLAT_GROUPS],
    "duplicate-responses": _FLAT_GROUPS,
    "failure-scored": _FLAT_GROUPS,
    "loss-on-tool-output": ["logprob-mismatch"],
    "flat-groups": ["constant-reward-group", "rounding-noise-advantage"],
}
# Further symptoms of a sudden change, by the cause of the change.
_CHANGE_SYMPTOMS = {"grader": _GRADES, "environment": ["failure-scored"]}
# These findings explain a sudden change that has this cause.
_EXPLAINS_CHANGE = {"right-answer-rejected": "grader", "wrong-answer-rewarded": "grader"}
_EXPLAINS_CHANGE |= {"rewarded-phrase": "policy"}
# These faults exist from a run's first step, even if their evidence begins later.
_FROM_THE_START = {
    "rewarded-phrase",
    "rewarded-length",
    "mixed-prompt-group",
    "irregular-group-size",
}


def link_symptoms(checked: Checked, first_step: int | None) -> None:
    """Set each symptom's `explained_by` to its root cause."""
    flagged = {f.name: f for f in checked.findings if f.status == "flagged"}
    change = checked.evidence["sudden-change"]["cause"][0] if "sudden-change" in flagged else None
    order = list(_EXPLAINS)
    if change == "grader":
        order.insert(order.index("sudden-change"), order.pop(order.index("right-answer-rejected")))
    for name in order:
        cause = flagged.get(name)
        if cause is None or not can_explain(cause) or cause.explained_by in DOUBTS_GROUPS:
            continue
        root = flagged[cause.explained_by or name]
        for symptom in _find_symptoms(cause, flagged, checked, change):
            is_milder = SEVERITIES.index(symptom.severity) >= SEVERITIES.index(root.severity)
            if _was_there_before(symptom, root, checked, first_step):
                continue
            if symptom is not root and symptom.explained_by is None and is_milder:
                symptom.explained_by = root.name
                if symptom.name in HAVE_MANY_CAUSES:
                    symptom.action = f"Fix {root.name} first. This is probably a symptom of it."
    # If a cause turned out to be a symptom too, its symptoms move to the deeper cause.
    for finding in flagged.values():
        while finding.explained_by and (deeper := flagged[finding.explained_by].explained_by):
            finding.explained_by = deeper


def can_explain(cause: Finding) -> bool:
    """Whether a finding is severe enough to explain others."""
    # A few odd groups cast no doubt on the rest.
    is_few = cause.name in DOUBTS_GROUPS and 5 * cause.count < (cause.total or 0)
    return cause.status == "flagged" and cause.severity != "info" and not is_few


def rank_urgency(finding: Finding, findings: list[Finding]) -> tuple[int, bool, bool, bool]:
    """A sort key: most severe first, then causes before symptoms, then minor findings last."""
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
    # Wrong groups and a grader that rewards a phrase do harm before the policy learns anything.
    if cause.name in DOUBTS_GROUPS or (cause.name in _FROM_THE_START and symptom.name in _GRADES):
        return False
    cases, is_before = pl.col("len"), pl.col("step") < since
    steps = checked.evidence[symptom.name].group_by("step").len()
    before, after = (
        aggregate(steps, cases.filter(side).mean()) or 0 for side in (is_before, ~is_before)
    )
    return before >= _NEARLY_ALL * after


def _find_symptoms(
    cause: Finding, flagged: dict[str, Finding], checked: Checked, change: str | None
) -> Iterator[Finding]:
    rows, names = checked.evidence[cause.name], _EXPLAINS[cause.name]
    if cause.name == "sudden-change":
        # The finding describes its first change. Later changes may have other causes.
        rows = rows.filter(cause=change)
        names = [*names, *_CHANGE_SYMPTOMS.get(change or "", [])]
    elif change and _EXPLAINS_CHANGE.get(cause.name) == change:
        names = [*names, "sudden-change"]
    is_outage = cause.name == "sudden-change" and change == "environment"
    blames_harness = is_outage or cause.name == "tool-outage"
    for symptom in (flagged[name] for name in names if name in flagged):
        theirs = checked.evidence[symptom.name]
        # A policy can write an empty response, but it cannot break the harness.
        if (
            symptom.name == "failure-scored"
            and not blames_harness
            and aggregate(theirs, has_errored().any())
        ):
            continue
        follows = pl.col("run_id").is_in(rows["run_id"].unique().implode())
        if symptom.name == "logprob-mismatch":
            follows &= pl.col("cause") == "placeholder"  # the sampler scores no tool's tokens
        since = None if cause.name in _FROM_THE_START else cause.onset_step
        # A finding that began before the cause is a symptom only if nearly all of it came later.
        if since is not None and (symptom.onset_step or 0) < since - SAME_TIME:
            follows &= (pl.col("step") >= since - SAME_TIME).fill_null(False)
        if theirs.select(follows.mean()).item() >= _NEARLY_ALL:
            yield symptom
