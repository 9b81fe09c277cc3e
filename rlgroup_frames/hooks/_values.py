"""Turn whatever a trainer holds into values that strict JSON can hold."""

import datetime
import math
from collections.abc import Mapping
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from xxhash import xxh3_64_hexdigest

# A larger array is probably an image or a sound, so only its digest is logged.
_MOST_ITEMS = 1000


def to_plain(value: Any, holders: tuple[int, ...] = ()) -> Any:
    """A copy for the log. An image becomes a digest, and an unknown object its type's name.

    >>> to_plain({1: (float("nan"), object())})
    {'1': ['nan', '<object>']}
    """
    if isinstance(value, Enum):
        return to_plain(value.value)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(float(value))
    if isinstance(value, str | PurePath | datetime.date | Decimal | UUID):
        # A string may hold a lone surrogate, which UTF-8 cannot encode.
        return str(value).encode(errors="replace").decode()
    if id(value) not in holders:
        holders = (*holders, id(value))
        if isinstance(value, Mapping):
            return {to_plain(str(key)): to_plain(item, holders) for key, item in value.items()}
        if isinstance(value, list | tuple | set):
            return [to_plain(item, holders) for item in value]
        if hasattr(value, "tolist") and math.prod(getattr(value, "shape", ())) <= _MOST_ITEMS:
            return to_plain(value.tolist(), holders)
    return _describe(value)


def _describe(value: Any) -> str:
    name = type(value).__name__
    try:
        content = value if isinstance(value, bytes) else value.tobytes()
    except Exception:  # it has no bytes, or is an image whose file is gone
        return f"<{name}>"
    return f"<{name} {xxh3_64_hexdigest(content)}>"


def pick_numbers(fields: Mapping[str, Any]) -> dict[str, float | None]:
    """The fields that are numbers, as reward components. NaN means that one abstained."""
    plain = to_plain(fields).items()
    return {
        name: None if value == "nan" else float(value)
        for name, value in plain
        if isinstance(value, int | float) or value in ("nan", "inf", "-inf")
    }
