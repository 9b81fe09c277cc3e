"""Whole conversations, as agent trainers and evaluation tools log them."""

from collections.abc import Iterable
from typing import Any

from rlgroup_frames._formats.messages import opening, text
from rlgroup_frames._formats.values import count_or_none
from rlgroup_frames._io.records import Record


def objects(value: Any) -> list[Record]:
    """The objects in a list. Anything else holds none."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def without(record: Record, *names: str) -> Record:
    return {name: value for name, value in record.items() if name not in names}


def sides(messages: list[Record], cut: int | None = None) -> tuple[str | None, str | None]:
    """The prompt and the response. Without a `cut`, the policy's first message parts them."""
    cut = opening(messages) if cut is None else cut
    return text(messages[:cut] or None, "user"), text(messages[cut:] or None, "assistant")


def chained(histories: Iterable[list[Record]]) -> list[Record]:
    """One conversation from the history at each call, which may repeat the one before it.

    >>> a, b, c = ({"role": "user", "content": said} for said in "abc")
    >>> chained([[a], [a, b], [a, c]]) == [a, b, c]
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


def summed(counts: Iterable[Any]) -> int | None:
    """The sum of the token counts that were logged, if any was."""
    known = [count for count in map(count_or_none, counts) if count is not None]
    return sum(known) if known else None
