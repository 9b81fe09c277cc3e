"""Find the turns in plain text, as verl and slime dump it, by role markers and tool results."""

import re
from collections.abc import Iterator

from rlgroup_frames._formats.messages import POLICY, Span, Transcript, normalize_role
from rlgroup_frames._transforms.answer_rules import MARKS_AN_ANSWER

# Tags that an environment puts around a tool's result. All but the first two are also ordinary
# words, so they count only directly after a closing tag or code fence.
_RESULT = re.compile(
    r"<(?P<sure>tool_response|tool_result)>\s*(?P<a>.*?)\s*(?:</(?P=sure)>|\Z)"
    r"|(?:(?<=</search>)|(?<=</code>)|(?<=</action>)|(?<=</python>)|(?<=</tool_call>)|(?<=```))\s*"
    r"<(?P<tag>information|interpreter|observation|result|output|state)>\s*(?P<b>.*?)\s*(?:</(?P=tag)>|\Z)"
    r"|(?<=```)\s*```(?:output|result)\n(?P<c>.*?)\n?(?:```|\Z)"
    r"|(?<=```)\s*Code execution result: ?(?P<d>[^\n]*(?:\n[^\n]+)*)",
    re.DOTALL,
)
_TOKEN_MARKER = re.compile(
    r"(?:<\|im_end\|>|<\|eot_id\|>|<\|eom_id\|>|<end_of_turn>)?\s*"
    r"(?:<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>)([a-z]+)(?:<\|end_header_id\|>)?\n+"
)
# Role markers whose special tokens were dropped. The role may directly follow the previous text.
_BARE_MARKER = re.compile(r"(?:(?<=[\n>.!?}`\d])|^)(user|tool|assistant)\n")
_FINAL_ANSWER = re.compile(MARKS_AN_ANSWER, re.IGNORECASE)
_FEEDBACK = re.compile(
    r"correct|wrong|try again|feedback|reward|reflect|<tool_response>", re.IGNORECASE
)

_AFTER_CODE = ["```output", "```result", "execution result:"]
# Any text that `mark_turns` changes has one of these.
_HINTS = [*_AFTER_CODE, "<tool_", "assistant\n", "<|im_start|>"]
_HINTS += ["<|start_header", "<start_of", "<information>", "<interpreter>", "<observation>"]
_HINTS += ["<result>", "<output>", "<state>"]
# For Polars, where this regular expression is six times as fast as `contains_any`.
ANY_HINT = "|".join(hint.replace("|", r"\|") for hint in _HINTS)
_HINT = re.compile("|".join(re.escape(hint) for hint in _HINTS if hint[0] == "<"))

# A role, and where its text starts and ends.
Part = tuple[str, int, int]


def mark_turns(response: str, prompt: str | None) -> str:
    """The same text, as a `Transcript` if it holds turns or tool calls. This runs for every row."""
    # Bare role names mark turns only where the prompt shows that the template writes them so.
    is_bare = (prompt is None or "assistant\n" in prompt[-40:]) and "assistant\n" in response
    is_fenced = "`" in response and any(mark in response for mark in _AFTER_CODE)
    if not (is_bare or is_fenced or ("<" in response and _HINT.search(response))):
        return response
    parts = [
        part
        for turn in _split_by_role(response, is_bare)
        for part in _split_by_result(response, *turn)
    ]
    if len(parts) < 2 and "<tool_call>" not in response:
        return response
    transcript = Transcript(response)
    transcript.spans = [Span(role, "response", start, end - start) for role, start, end in parts]
    transcript.policy_chars = sum(end - start for role, start, end in parts if role == POLICY)
    transcript.turns = sum(role == POLICY for role, _, _ in parts)
    return transcript


def mark_prompt_messages(prompt: str) -> str:
    """The same prompt, as a `Transcript` if a chat template's tokens mark its messages."""
    if not (markers := list(_TOKEN_MARKER.finditer(prompt))):
        return prompt
    ends = [marker.start() for marker in markers[1:]] + [len(prompt)]
    transcript = Transcript(prompt)
    transcript.spans = [
        Span(normalize_role(marker[1]), "prompt", marker.end(), end - marker.end())
        for marker, end in zip(markers, ends, strict=True)
    ]
    if transcript.spans[-1].role == POLICY:
        transcript.spans.pop()  # the last marker only opens the response
    return transcript


def _split_by_role(text: str, is_bare: bool) -> list[Part]:
    markers = list(_TOKEN_MARKER.finditer(text)) or (
        list(_BARE_MARKER.finditer(text)) if is_bare else []
    )
    parts, role, start = [], POLICY, 0
    for marker in markers:
        parts.append((role, start, marker.start()))
        role, start = normalize_role(marker[1]), marker.end()
    parts.append((role, start, len(text)))
    if all(role == POLICY for role, _, _ in parts):
        return [(POLICY, 0, len(text))]
    # A policy that fails to stop after its final answer writes role markers itself.
    first, second = (text[start:end] for _, start, end in parts[:2])
    runs_on = (
        "<tool_call>" not in first and _FINAL_ANSWER.search(first) and not _FEEDBACK.search(second)
    )
    return [(POLICY, 0, len(text))] if runs_on else parts


def _split_by_result(text: str, role: str, start: int, end: int) -> Iterator[Part]:
    """Split the tool results out of one turn's text. Blank parts are dropped."""
    for found in _RESULT.finditer(text, start, end):
        if text[start : found.start()].strip():
            yield role, start, found.start()
        yield "tool", *found.span(next(name for name in "abcd" if found[name] is not None))
        start = found.end()
    if text[start:end].strip():
        yield role, start, end
