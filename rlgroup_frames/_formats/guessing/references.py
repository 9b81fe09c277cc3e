"""Find the reference answer among the fields that a format has no column for."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from rlgroup_frames._formats.base import Row
from rlgroup_frames._formats.guessing.fields import match_names, to_words
from rlgroup_frames._formats.nested import flatten, lookup
from rlgroup_frames._formats.values import Encoded, to_string
from rlgroup_frames._io.records import Record

_CLEAR = ["reference", "ground_truth", "gts", "gt", "gt_answer", "gold", "gold_answer"]
_CLEAR += ["golden_answer", "expected_answer", "correct_answer", "reference_answer"]
_CLEAR += ["true_answer", "target_answer"]
# Some logs use these names for the policy's answer, or for the grader's verdict.
_DOUBTFUL = ["answer", "final_answer", "solution", "target", "expected", "label"]
_HOLDERS = "reward_model reward_spec extra_info info metadata meta extra extras example problem doc"
_HOLDERS += " task data env_extras"
_ASIDE = re.compile(r"(config|args|params|settings|summary|stats|baseline|reference)\w*\.", re.I)
_FORM = re.compile(r" (text|numeric|number|value|str|raw)$")


def list_reference_fields(record: Record) -> list[str]:
    """The fields of a record that may hold its reference, likeliest first."""
    return [field for names in (_CLEAR, _DOUBTFUL) for field in _find_named(record, names)]


def is_doubtful(field: str) -> bool:
    return not match_names([_strip_name(field)], _CLEAR)


def as_reference(value: Any) -> str | None:
    if isinstance(value, float):
        return None if value != value else Encoded(int(value) if value.is_integer() else value)
    return to_string(value)


def choose_reference_field(
    sample: Sequence[tuple[Record, Row]], taken: Sequence[str]
) -> str | None:
    """The field with the reference, given some records and the rows that they became."""
    if not sample or any(row.reference is not None for _, row in sample):
        return None
    fields = (field for field in list_reference_fields(sample[0][0]) if field not in taken)
    return next((f for f in fields if not is_doubtful(f) or _is_like_reference(f, sample)), None)


def _strip_name(field: str) -> str:
    """A field's last name, in the singular and without a suffix such as `text` or `numeric`."""
    return _FORM.sub("", to_words(field.rpartition(".")[2])).replace("truths", "truth")


def _find_named(record: Record, names: list[str]) -> Iterator[str]:
    yield from match_names(record, names)
    flat = flatten(record)
    # Of an answer and its worked solution, the shorter is the one to compare with.
    found = [f for f in flat if match_names([_strip_name(f)], names) and not _ASIDE.search(f)]
    for field in sorted(found, key=lambda field: (flat[field] is None, len(str(flat[field])))):
        if names is _CLEAR or field.rpartition(".")[0].lower() in _HOLDERS.split():
            yield field


def _is_like_reference(field: str, sample: Sequence[tuple[Record, Row]]) -> bool:
    """Whether siblings share the field, and it is neither the reward nor the policy's answer."""
    by_prompt: dict[Any, set[str]] = defaultdict(set)
    follows_reward = in_response = True
    for record, row in sample:
        value = lookup(record, field)
        if isinstance(value, bool | dict):
            return False
        if text := as_reference(value):
            by_prompt[row.step, row.logged_group_id or row.task_id or row.prompt].add(text)
            follows_reward = follows_reward and value == row.reward
            in_response = in_response and text in (row.response or "")
    shared = all(len(values) == 1 for values in by_prompt.values())
    rewards = {row.reward for _, row in sample}
    return (
        bool(by_prompt) and shared and not follows_reward and not (in_response and len(rewards) > 1)
    )
