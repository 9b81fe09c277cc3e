"""The usual field names for each of our columns, and how a field's value is converted."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

from rlgroup_frames._formats.base import Row
from rlgroup_frames._formats.components import pick_numbers
from rlgroup_frames._formats.messages import get_role, to_text
from rlgroup_frames._formats.nested import lookup, parse_object
from rlgroup_frames._formats.values import (
    BadRecord,
    to_count,
    to_finish_reason,
    to_id,
    to_integer,
    to_logged_split,
    to_number,
    to_split,
    to_string,
)
from rlgroup_frames._io.delimited import Cells

_STATUS = dict.fromkeys(["ok", "success", "succeeded", "completed", "done", "truncated"], "ok")
_STATUS |= dict.fromkeys(["error", "errored", "failed", "aborted", "timeout", "crashed"], "error")


def _to_flag(value: Any, field: str) -> bool | None:
    found = to_number(value, field)
    return None if found is None or found != found else found != 0


def _to_advantage(value: Any, field: str) -> float | None:
    """The advantage. From a per-token list, the first value that is not zero padding."""
    if isinstance(value, list):
        value = next(filter(None, value), next(iter(value), None))
    return to_number(value, field)


def _to_version(value: Any, _: str) -> int | None:
    """The oldest of the policy versions that wrote a response."""
    versions = map(to_count, value if isinstance(value, list) else [value])
    return min((version for version in versions if version is not None), default=None)


def _to_split(value: Any, field: str) -> str | None:
    if not normalize_name(field).startswith("is") or (flag := _to_flag(value, field)) is None:
        return to_split(value)
    return "train" if flag == (normalize_name(field) == "istrain") else "validation"


def _to_components(value: Any, _: str) -> Any:
    return pick_numbers(parse_object(value) if isinstance(value, str) else value) or None


Convert = Callable[[Any, str], Any]
_ID: Convert = lambda value, _: to_id(value)  # noqa: E731
_COUNT: Convert = lambda value, _: to_count(value)  # noqa: E731

# For each of our columns: its converter, and its other usual names, best first.
COLUMNS: dict[str, tuple[Convert, str]] = {
    "reward": (
        to_number,
        "rewards score scores total_reward final_reward episode_reward reward_total",
    ),
    "prompt": (
        lambda value, _: to_text(value, "user"),
        "prompts input question query instruction problem prompt_text input_text input_prompt",
    ),
    "response": (
        lambda value, _: to_text(as_messages(value), "assistant"),
        "responses completion completions output generation generated_text response_text "
        "output_text completion_text model_output model_response full_model_response "
        "full_response raw_response answer",
    ),
    "step": (to_integer, "global_step global_steps train_step training_step iteration iter"),
    "group_id": (_ID, "group group_index group_idx"),
    "task_id": (
        _ID,
        "problem_id question_id prompt_id example_id instance_id task_idx task_index qid task",
    ),
    "rollout_id": (_ID, "episode_id trajectory_id"),
    "run_id": (_ID, "run run_name"),
    "split": (_to_split, "phase mode is_eval is_validation is_train"),
    "logged_split": (lambda value, _: to_logged_split(to_id(value)), ""),
    "logged_advantage": (_to_advantage, "advantage advantages adv"),
    "status": (lambda value, _: _STATUS.get(str(value).strip().lower()), ""),
    "finish_reason": (lambda value, _: to_finish_reason(value), "stop_reason"),
    "data_source": (_ID, "dataset env environment env_id"),
    "reference": (lambda value, _: to_string(value), "ground_truth gts gold gold_answer"),
    "prompt_key": (_ID, ""),
    "response_key": (_ID, ""),
    "reference_key": (_ID, ""),
    "response_chars": (_COUNT, ""),
    "prompt_tokens": (_COUNT, "prompt_length prompt_len input_tokens num_prompt_tokens"),
    "response_tokens": (
        _COUNT,
        "response_length response_token_length completion_tokens completion_length response_len "
        "output_tokens num_output_tokens num_completion_tokens generated_tokens",
    ),
    "turn": (_COUNT, "turn_index turn_idx"),
    "n_turns": (_COUNT, ""),
    "policy_version": (_to_version, "model_version weight_version"),
    "logprob_error": (to_number, ""),
    "logprob_shift": (to_number, ""),
    "prompt_loss_tokens": (_COUNT, ""),
    "foreign_loss_tokens": (_COUNT, ""),
    "masked": (_to_flag, ""),
    "double_start": (_to_flag, ""),
    "prediction_found": (_to_flag, ""),
    "components": (_to_components, "reward_components reward_breakdown"),
}
# A bad value in one of these columns rejects the record. In any other, it stays in `extra`.
_ESSENTIAL = ("reward", "step", "logged_advantage")
CONVERSATION = ["messages", "traj", "trajectory", "conversation", "conversations"]
VERDICTS = ["passed", "correct", "is_correct", "success", "solved", "acc", "accuracy"]
VERDICTS += ["correctness", "exact_match", "em", "resolved"]
# A list with such a name holds the turns of one rollout, not several rollouts.
PARTS = re.compile(r"(^|_)(turns|steps|actions|transitions|calls|history|events|trace)$", re.I)
_ACTS = "action thought reasoning response completion"
_OBSERVES = "observation obs result output feedback"


@lru_cache(maxsize=1 << 14)
def normalize_name(name: str) -> str:
    """A name without its letter case and separators.

    >>> normalize_name("Task ID") == normalize_name("taskId") == normalize_name("task_id")
    True
    """
    return re.sub(r"[\s_\-]", "", name).lower()


@lru_cache(maxsize=1 << 14)
def to_words(name: str) -> str:
    """A name's words, in lower case.

    >>> to_words("Correct Answer (Numeric)"), to_words("train/totalReward")
    ('correct answer numeric', 'train total reward')
    """
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def match_names(names: Iterable[str], wanted: Iterable[str]) -> list[str]:
    """The `names` that match one of `wanted`, ignoring case and separators, in `wanted` order."""
    spelled: dict[str, list[str]] = {}
    for name in names:
        spelled.setdefault(normalize_name(name), []).append(name)
    return [
        name for word in map(normalize_name, wanted) if word in spelled for name in spelled[word]
    ]


def list_aliases(*columns: str) -> list[str]:
    """The usual names of some columns, each one's own name first."""
    return [name for column in columns for name in (column, *COLUMNS[column][1].split())]


def lists_turns(value: Any) -> bool:
    """Whether a value is like `[{"thought": ..., "action": ..., "observation": ...}]`."""
    first = value[0] if type(value) is list and value else None
    if type(first) is not dict or get_role(first):
        return False
    return bool(match_names(first, ["action", "observation"]) and match_names(first, _ACTS.split()))


def find_turns_field(record: dict[str, Any]) -> str | None:
    return next((n for n, value in record.items() if lists_turns(value) and PARTS.search(n)), None)


def as_messages(value: Any) -> Any:
    """Turns as the messages of the policy and its tools. Any other value stays as it is."""
    if not lists_turns(value):
        return value
    return [
        {"role": role, "content": said}
        for turn in value
        for role, names in (("assistant", _ACTS), ("tool", _OBSERVES))
        if type(turn) is dict
        if (
            said := [
                turn[n] for n in turn if turn[n] is not None and normalize_name(n) in names.split()
            ]
        )
    ]


def _is_number(column: str) -> bool:
    return column in _ESSENTIAL or COLUMNS[column][0] is _COUNT


class UnclearNumber(BadRecord):
    """A number such as `1,250` can be read in two ways. This stops a table's audit."""


def strip_thousands(record: Cells, field: str, cell: str, *, is_whole: bool) -> str:
    if (found := record.marks.strip_thousands(cell, field, is_whole=is_whole)) is None:
        raise UnclearNumber(
            f"{field} is {cell.strip()}, where the separator could mark decimals or thousands. "
            "Save the file with a point for decimals and no thousands separator"
        )
    return found


def assign(row: Row, column: str, record: dict[str, Any], field: str) -> bool:
    """Store a field's value in a column. Returns False if the value does not fit the column."""
    value = lookup(record, field)
    if isinstance(record, Cells) and isinstance(value, str) and column.endswith(("_id", "_key")):
        value = value.strip()
    elif isinstance(record, Cells) and isinstance(value, str) and _is_number(column):
        try:
            is_whole = COLUMNS[column][0] in (to_integer, _COUNT)
            value = strip_thousands(record, field, value, is_whole=is_whole)
        except UnclearNumber:
            if column in _ESSENTIAL:
                raise
            return False
    try:
        stored = None if value is None else COLUMNS[column][0](value, field)
    except BadRecord:
        if column in _ESSENTIAL:
            raise
        return False
    if (
        column == "split"
        and (stored or normalize_name(field) == "split")
        and isinstance(value, str)
    ):
        row.logged_split = (
            None if normalize_name(field).startswith("is") else to_logged_split(value)
        )
    setattr(row, "logged_group_id" if column == "group_id" else column, stored)
    return stored is not None or value in (None, "")
