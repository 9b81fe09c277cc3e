"""Read fields of nested records, whatever types they turn out to have."""

import json
import re
from typing import Any

import msgspec

from rlgroup_frames._formats.values import BadRecord
from rlgroup_frames._io.json_lines import replace_surrogates


def at(value: Any, *path: str) -> Any:
    """A nested field, or None."""
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def lookup(record: Any, field: str, default: Any = None) -> Any:
    """A field named with dots, as in `info.score` or `choices.0.text`."""
    if isinstance(record, dict) and field in record:
        return record[field]
    head, dot, rest = field.partition(".")
    if isinstance(record, list) and re.fullmatch(r"-?\d+", head):
        if -len(record) <= int(head) < len(record):
            return lookup(record[int(head)], rest, default) if dot else record[int(head)]
    elif dot and isinstance(record, dict):
        inner = record.get(head)
        return lookup(parse_object(inner) if isinstance(inner, str) else inner, rest, default)
    return default


def flatten(record: dict[str, Any], depth: int = 2) -> dict[str, Any]:
    """The fields of a record and of the objects in it, under the names that `lookup` takes."""
    found: dict[str, Any] = {}
    for name, value in record.items():
        is_saved_as_text = isinstance(value, str) and value.startswith('{"')
        inner = parse_object(value) if is_saved_as_text else value
        if depth and isinstance(inner, dict):
            found |= {f"{name}.{k}": v for k, v in flatten(inner, depth - 1).items()}
        else:
            found[str(name)] = value
    return found


def parse_object(text: str) -> dict[str, Any] | None:
    """An object that was saved as text, as in a CSV cell."""
    value = from_json(text) if text.lstrip().startswith("{") else None
    return value if isinstance(value, dict) else None


def from_json(value: Any) -> Any:
    """Decode JSON text. Any other value stays as it is."""
    try:
        return msgspec.json.decode(value) if isinstance(value, str) else value
    except msgspec.DecodeError:
        pass
    try:
        return replace_surrogates(json.loads(value))  # Python writes NaN, which msgspec refuses
    except ValueError:
        return value


def to_list(value: Any, field: str) -> list[Any]:
    if value is not None and not isinstance(value, list):
        raise BadRecord(f"{field} is not a list")
    return value or []
