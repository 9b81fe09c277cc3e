"""Split a rollout into messages, and find the turn at which siblings diverge."""

from dataclasses import dataclass
from typing import Any

from rlgroup_frames._formats.messages import POLICY, decode_spans
from rlgroup_frames._secrets import mask_secrets
from rlgroup_frames._tables.text.tool_calls import find_calls


@dataclass(frozen=True)
class Line:
    """A message, a tool call or its result. `turn` counts the policy's turns so far, from 1."""

    turn: int
    # A role, `call` or `result`.
    kind: str
    text: str


def list_lines(rollout: dict[str, Any]) -> list[Line]:
    """The lines after the prompt. Empty for a plain response, or if no text is stored."""
    spans = (
        decode_spans(rollout["message_spans"] or "[]") if rollout["response"] is not None else []
    )
    calls = find_calls(spans, rollout)
    if not calls and sum(span.column != "prompt" for span in spans) < 2:
        return []
    lines, turn, results = [], 0, {call.result for call in calls}
    for position, span in enumerate(spans):
        if span.column == "prompt":
            continue
        text = (rollout[span.column] or "")[span.start : span.start + span.length]
        own = [call for call in calls if call.position == position]
        if span.role in (POLICY, None):
            turn += not span.continues
            if span.calls:
                text = text[: span.calls[0][0]]
            elif own:
                text = text.partition("<tool_call>")[0]
        if text.strip() and (span.role in (POLICY, None) or text not in results):
            lines.append(Line(turn, span.role or POLICY, mask_secrets(text.strip())))
        for call in own:
            problem = f"({call.problem}) " if call.problem else ""
            asked = f"{problem}{call.tool or ''} {call.arguments or ''}"
            result = "(none)" if call.result is None else call.result
            lines.append(Line(turn, "call", mask_secrets(asked)))
            lines.append(Line(turn, "result", mask_secrets(result)))
    return lines


def find_shared_turns(rollouts: list[list[Line]]) -> list[Line]:
    """The whole turns that all siblings have in common, from the start."""
    if len(rollouts) < 2 or not all(rollouts):
        return []
    for place, (first, *others) in enumerate(zip(*rollouts, strict=False)):
        if any(line != first for line in others):
            first_different = min(line.turn for line in (first, *others))
            return [line for line in rollouts[0][:place] if line.turn < first_different]
    shortest = min(rollouts, key=len)
    return [line for line in shortest if line.turn < shortest[-1].turn]
