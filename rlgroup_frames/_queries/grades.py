"""How a rollout was graded, as far as its log says: the components, and the judge's words."""

import re
from collections.abc import Sequence
from typing import Any

from rlgroup_frames._formats.nested import flatten, parse_object
from rlgroup_frames._secrets import mask_secrets

_JUDGE_FIELD = re.compile(
    "judge|reasoning|rationale|critique|feedback|explanation|justification|verdict|grader",
    re.IGNORECASE,
)
_PROSE = re.compile(r"\S\s+\S+\s+\S+\s+\S")


def read_components(rollout: dict[str, Any]) -> dict[str, Any]:
    return parse_object(rollout["components"] or "{}") or {}


def read_remarks(siblings: Sequence[dict[str, Any]]) -> list[dict[str, str]]:
    """For each sibling, the logged texts that comment on it, by field.

    A text that all siblings share is part of the task, unless its field's name suggests a judge.
    """
    texts = [_read_texts(rollout) for rollout in siblings]
    return [
        {
            name: text
            for name, text in own.items()
            if _JUDGE_FIELD.search(name)
            or (_PROSE.search(text) and any(other.get(name) != text for other in texts))
        }
        for own in texts
    ]


def _read_texts(rollout: dict[str, Any]) -> dict[str, str]:
    texts = {}
    # Mask before parsing, because some secrets are recognized only by their field name.
    fields = parse_object(mask_secrets(rollout["extra"] or "{}")) or {}
    for name, value in flatten(fields, depth=3).items():
        if isinstance(value, list):
            value = "\n".join(map(_format_item, value)).strip()
        if isinstance(value, str) and value.strip() and value != rollout["response"]:
            texts[name] = value
    return texts


def _format_item(item: Any) -> str:
    """A list item as text, such as a rubric's entry with its criterion, score and reason."""
    if isinstance(item, dict):
        return ", ".join(f"{name}: {value}" for name, value in item.items())
    return item if isinstance(item, str) else ""
