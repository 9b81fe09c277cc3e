"""Helpers for logs that hold whole conversations, as agent trainers and evaluators write."""

from collections.abc import Iterable
from typing import Any

from rlgroup_frames._formats.messages import count_prompt_messages, to_text
from rlgroup_frames._formats.values import to_count
from rlgroup_frames._io.records import Record


def pick_objects(value: Any) -> list[Record]:
    """The dictionaries in a list. For any other value, an empty list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def omit(record: Record, *names: str) -> Record:
    return {name: value for name, value in record.items() if name not in names}


def split_conversation(
    messages: list[Record], cut: int | None = None
) -> tuple[str | None, str | None]:
    """The prompt and the response, which starts at message `cut` or else at the policy's first."""
    cut = count_prompt_messages(messages) if cut is None else cut
    return to_text(messages[:cut] or None, "user"), to_text(messages[cut:] or None, "assistant")


def join_histories(histories: Iterable[list[Record]]) -> list[Record]:
    """Join the message histories of successive calls, without the messages that they repeat.

    >>> a, b, c = ({"role": "user", "content": said} for said in "abc")
    >>> join_histories([[a], [a, b], [a, c]]) == [a, b, c]
    True
    """
    whole: list[Record] = []
    before: list[Record] = []
    for history in filter(None, histories):
        shared = 0
        for old, new in zip(before, history, strict=False):
            if not _is_repeat(old, new):
                break
            shared += 1
        whole += history[shared:]
        before = history
    return whole


def _is_repeat(old: Record, new: Record) -> bool:
    if old.get("role") != new.get("role"):
        return False
    # An agent may reword the policy's message when it sends it back, as by dropping the reasoning.
    return old.get("role") == "assistant" or old.get("content") == new.get("content")


def sum_counts(counts: Iterable[Any]) -> int | None:
    """The sum of the token counts that were logged, if any was."""
    known = [count for count in map(to_count, counts) if count is not None]
    return sum(known) if known else None
