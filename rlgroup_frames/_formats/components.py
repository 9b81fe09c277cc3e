"""Which numbers of a record are reward components, going by their names."""

import math
from collections.abc import Mapping
from typing import Any

from rlgroup_frames._formats.values import BadRecord, encode, to_number
from rlgroup_frames.schema._reward_names import is_reward_like, may_be_component

# Matches a JSON metric by which a harness reports its own failure, such as `"sandbox_error": 1`.
FAILURE = (
    r'"((?:is_|has_|had_)?(?:sandbox|env|environment|harness|infra|infrastructure|server|api|judge'
    r'|grader|verifier|executor|system|internal)[_/](?:error|errored|failure|failed|crashed|timeout))"'
    r":(?:true|1|1\.0)[,}]"
)
_NUMBERS = (int, float)


def take_components(fields: dict[str, Any], *, all_numbers: bool) -> dict[str, float | None]:
    """Remove and return the fields named like a reward, and with `all_numbers` other numbers."""
    found: dict[str, float | None] = {}
    for name, value in fields.items():
        if isinstance(value, _NUMBERS):
            wanted = is_reward_like(name) or (all_numbers and may_be_component(name))
            if wanted and not (type(value) is int and abs(value) > 2**53):
                found[name] = float(value)
        elif (value is None or isinstance(value, str)) and is_reward_like(name):
            try:
                found[name] = to_number(value, name)
            except BadRecord:
                continue
    for name in found:
        del fields[name]
    return found


def encode_components(components: dict[str, float | None]) -> bytes:
    """Components as JSON. JSON has no infinity, so that becomes text. NaN becomes null."""
    text = encode(components)
    if b"null" in text:
        return encode({n: str(v) if v and math.isinf(v) else v for n, v in components.items()})
    return text


def pick_numbers(value: Any) -> dict[str, float | None]:
    """The numeric fields of an object."""
    if not isinstance(value, Mapping):
        return {}
    return {k: to_number(v, k) for k, v in value.items() if _is_number(v)}


def _is_number(value: Any) -> bool:
    return value is None or isinstance(value, int | float) or value in ("inf", "-inf")
