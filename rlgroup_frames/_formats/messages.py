"""Turn chat messages and API responses into readable text, with each message's position."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from rlgroup_frames._formats.nested import at, parse_object
from rlgroup_frames._formats.values import as_json, hash_text

POLICY = "assistant"
# Other names of roles, and the types of the Responses API's items, which have no role.
_ROLES = dict.fromkeys(["agent", "model", "gpt", "ai", "reasoning", "function_call"], POLICY)
_ROLES |= dict.fromkeys(["function", "function_call_output", "observation", "ipython"], "tool")
_ROLES |= {"human": "user"}
_BLOCKS = ("tool_use", "tool_result")
# A tool call's start and length within its message, and its id.
CallPlace = tuple[int, int, str | None]


class Span(msgspec.Struct, omit_defaults=True, gc=False):
    """A message, as an item of `rollouts.message_spans`. Positions count characters."""

    role: str | None
    # The column that holds its text: `prompt`, `earlier_turns` or `response`.
    column: str
    start: int
    length: int
    calls: list[CallPlace] = []
    # Whether it belongs to the same turn of the policy as the message before it.
    continues: bool = False
    # For a tool's result: the id of its call, and whether the log marks it as an error.
    answers: str | None = None
    failed: bool = False


decode_spans = msgspec.json.Decoder(list[Span]).decode


class Transcript(str):
    """The text of one or more messages."""

    spans: list[Span]
    # How much of it the policy wrote, and in how many turns.
    policy_chars: int
    turns: int


def to_text(value: Any, role: str) -> str | None:
    """Render a logged prompt or response as text.

    Each message gets a `[role]` heading, except for a single message with the expected `role`.

    >>> to_text([{"role": "user", "content": "Hi"}], "user")
    'Hi'
    """
    if value is None or isinstance(value, str):
        return value
    if alone := _render_plain_message(value, role):
        return alone
    if isinstance(value, dict):
        choices = value.get("choices")
        if isinstance(choices, list) and choices and isinstance(choices[0], dict):
            return to_text(choices[0].get("message") or choices[0].get("text"), role)
        return (
            to_text([value], role) if value.keys() & {"content", "tool_calls"} else as_json(value)
        )
    if not isinstance(value, list):
        return None if value != value else str(value)
    if not all(isinstance(item, dict) for item in value):
        # With tool calls, TRL saves each message as JSON text.
        messages = [parse_object(item) if isinstance(item, str) else None for item in value]
        return to_text(messages, role) if all(at(m, "role") for m in messages) else as_json(value)
    value = [message for logged in value for message in _to_openai_shape(logged)]
    if len(value) == 1 and value[0].get("role", role) == role:
        return _join([("", get_role(value[0]) or role, _render_body(value[0]), value[0])], "", role)
    headed = ((f"[{_get_label(m)}]\n", get_role(m), _render_body(m), m) for m in value)
    return _join(headed, "\n\n", role)


def _render_plain_message(value: Any, role: str) -> Transcript | None:
    """A fast path for the most common value: one message with only the expected role and text."""
    message = value[0] if type(value) is list and len(value) == 1 else value
    if type(message) is not dict or len(message) != 2 or message.get("role") != role:
        return None
    if type(content := message.get("content")) is not str or role not in ("user", POLICY):
        return None
    transcript, is_policy = Transcript(content), role == POLICY
    transcript.spans = [Span(role, "response" if is_policy else "prompt", 0, len(content))]
    transcript.policy_chars, transcript.turns = (len(content), 1) if is_policy else (0, 0)
    return transcript


def join_bare_messages(messages: list[str], role: str) -> str:
    """Join messages that were logged as bare text. In a response, policy and tools alternate."""
    roles: list[str | None] = [role] if len(messages) == 1 else [None] * len(messages)
    if role == POLICY:
        roles = [(POLICY, "environment")[n % 2] for n in range(len(messages))]
    said: Iterable[Said] = (
        ("", who, _Body(body, len(body)), {})
        for who, body in zip(roles, messages, strict=True)
        if body
    )
    return _join(said, "\n", role)


def make_tool_call(call_id: Any, name: Any, arguments: Any) -> dict[str, Any]:
    """A call in the shape of OpenAI's chat API."""
    return {"id": call_id, "function": {"name": name, "arguments": arguments}}


def get_role(message: Any) -> str | None:
    """Who wrote a message, under the usual name for that role."""
    label = _get_label(message)
    return normalize_role(label) if isinstance(label, str) else None


def normalize_role(label: str) -> str:
    return _ROLES.get(label.lower(), label.lower())


def count_prompt_messages(messages: list[Any]) -> int:
    """How many messages precede the policy's first, for logs that record no prompt length."""
    return next((n for n, m in enumerate(messages) if get_role(m) == POLICY), len(messages))


def list_spans(prompt: str | None, response: str | None) -> list[Span] | None:
    """The messages of a rollout, if either side was logged as messages."""
    if type(prompt) is not Transcript and type(response) is not Transcript:
        return None
    spans = []
    for column, role, value in (("prompt", "user", prompt), ("response", POLICY, response)):
        if isinstance(value, Transcript):
            spans += value.spans
        elif value:
            spans.append(Span(role, column, 0, len(value)))
    return spans


class _Body(NamedTuple):
    text: str
    # How much of it the author wrote, without the JSON that we put around tool calls.
    written: int
    calls: list[CallPlace] = []  # noqa: RUF012 (it is never changed)


# A message's heading, role and body, and the object that it was logged as.
Said = tuple[str, str | None, _Body, dict[str, Any]]


def _join(messages: Iterable[Said], separator: str, side: str) -> Transcript:
    column = "response" if side == POLICY else "prompt"
    texts, spans, start, policy_chars, turns = [], list[Span](), 0, 0, 0
    was_item = False
    for heading, role, body, logged in messages:
        texts.append(heading + body.text)
        span = Span(role, column, start + len(heading), len(body.text))
        start += len(texts[-1]) + len(separator)
        if role in (POLICY, None):
            # The Responses API logs one turn as several items, each with a type.
            span.continues = was_item and spans[-1].role == POLICY
            span.calls, was_item = body.calls, "type" in logged
            policy_chars, turns = policy_chars + body.written, turns + (not span.continues)
        elif role == "tool":
            span.answers, was_item = _find_call_id(logged), False
            span.failed = bool(logged.get("is_error") or logged.get("error"))
        spans.append(span)
    transcript = Transcript(separator.join(texts))
    transcript.spans, transcript.policy_chars, transcript.turns = spans, policy_chars, turns
    return transcript


def _find_call_id(logged: Any) -> str | None:
    names = ("tool_call_id", "call_id", "tool_use_id", "id")
    return next((found for name in names if type(found := at(logged, name)) is str), None)


def _to_openai_shape(message: dict[str, Any]) -> list[dict[str, Any]]:
    """Convert a message of Anthropic's API, whose calls and results are blocks of its content."""
    blocks = message.get("content")
    if type(blocks) is not list:
        return [message]
    calls, results = ([b for b in blocks if at(b, "type") == kind] for kind in _BLOCKS)
    if not calls and not results:
        return [message]
    rest = [block for block in blocks if at(block, "type") not in _BLOCKS]
    made = [make_tool_call(call.get("id"), call.get("name"), call.get("input")) for call in calls]
    own = [message | {"content": rest, "tool_calls": made}] if rest or made else []
    return [{"content": ""} | result | {"role": "tool"} for result in results] + own


def _get_label(message: Any) -> Any:
    return at(message, "role") or at(message, "from") or at(message, "type")


def _render_body(message: dict[str, Any]) -> _Body:
    if not message.keys() & {"content", "tool_calls"}:
        shown = ("name", "arguments", "output", "summary", "value")
        texts = [_render_content(message[name]) for name in shown if name in message]
        whole = "\n".join(texts) or as_json(message)
        is_call = _get_label(message) == "function_call"
        places = [(0, len(whole), _find_call_id(message))] if is_call else []
        return _Body(whole, sum(map(len, texts)), places)
    texts = [
        _render_content(c) for name in ("reasoning_content", "content") if (c := message.get(name))
    ]
    written, places = sum(map(len, texts)), []
    calls = message.get("tool_calls") or [message.get("function_call")]
    for call in filter(None, calls) if isinstance(calls, list) else []:
        function = at(call, "function") or call  # without its random id
        if isinstance(function, str) and isinstance(call, dict):
            function = {"name": function, "arguments": call.get("arguments")}
        start = sum(map(len, texts)) + len(texts)
        texts.append(function if isinstance(function, str) else as_json(function))
        places.append(
            (
                start,
                len(texts[-1]),
                _find_call_id(parse_object(call) if isinstance(call, str) else call),
            )
        )
        own = [
            _render_content(said) for name in ("name", "arguments") if (said := at(function, name))
        ]
        written += sum(map(len, own)) or len(texts[-1])
    return _Body("\n".join(texts), written, places)


def _render_content(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        return "\n".join(map(_render_content, content))
    if isinstance(content, dict) and isinstance(content.get("text"), str):
        return str(content["text"])
    if isinstance(content, dict) and "type" in content:
        # An image or a sound. The digest keeps prompts with different media distinct.
        return f"[{content['type']} {hash_text(as_json(content))[:12]}]"
    return as_json(content)
