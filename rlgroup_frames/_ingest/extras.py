"""Encode the fields that have no column of their own as the JSON in `extra`."""

from typing import Any

from rlgroup_frames._formats.values import BadRecord, encode
from rlgroup_frames._io.records import MAX_DEPTH, TOO_DEEP


def encode_extra(value: Any) -> str:
    try:
        text = encode(value).decode()
    except (TypeError, ValueError, OverflowError):
        raise BadRecord("it holds a value that cannot be stored as JSON") from None
    if len(text) > 2 * MAX_DEPTH and text.count("[") + text.count("{") > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            inner = (v.values() if isinstance(v, dict) else v for v in level)
            level = [item for items in inner for item in items if isinstance(item, list | dict)]
        if level:
            raise BadRecord(TOO_DEEP)
    return text
