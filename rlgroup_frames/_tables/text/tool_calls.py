"""Read the tool calls of one rollout, and pair each with its result."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rlgroup_frames._formats.messages import POLICY, Span

_TAGGED = re.compile(
    # A tag that is only talked about has no call after it.
    r"<tool_call>(?=\s*[{\[<]|\s*[\w.\-]+(?:[(\n]|[^<\n]*</tool_call>)|\s*\Z)"
    r"(?P<body>(?:(?!<tool_call>).)*?)(?:(?P<closed></tool_call>)|(?=<tool_call>)|\Z)",
    re.DOTALL,
)
# These are calls only where a result follows.
_IMPLIED = re.compile(
    r"(?:<(?P<tag>search|code|action|python)>(?P<a>(?:(?!<(?P=tag)>).)*)</(?P=tag)>"
    r"|```(?P<language>\w*)\n(?P<b>(?:(?!```).)*)```)\s*\Z",
    re.DOTALL,
)
_XML = re.compile(
    r"<function=([^<>\n]*)>\s*((?:<parameter=[^<>\n]+>.*?</parameter>\s*)*)</function>", re.DOTALL
)
_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>\s*(.*?)\s*</parameter>", re.DOTALL)


@dataclass
class Call:
    # The position of the message that makes the call, and the policy's turn number.
    position: int
    turn: int
    tool: str | None
    arguments: str | None
    problem: str | None = None
    id: str | None = None
    result: str | None = None
    # The column that holds the result, and where the result starts in it.
    place: tuple[str, int] | tuple[None, None] = (None, None)
    # Whether the log itself marks the result as an error.
    failed: bool = False


def find_calls(spans: list[Span], texts: Mapping[str, str | None]) -> list[Call]:
    """The calls after the prompt. `texts` are the columns that the spans point into."""
    calls: list[Call] = []
    waiting: list[Call] = []
    turn, previous = 0, ""
    for position, span in enumerate(spans):
        if span.column == "prompt":
            continue
        text = (texts[span.column] or "")[span.start : span.start + span.length]
        if span.role in (POLICY, None):
            if not span.continues:
                turn, waiting = turn + 1, []
            made = [
                _parse_structured(position, turn, text[a : a + n], name)
                for a, n, name in span.calls
            ]
            made = made or list(_parse_tagged(position, turn, text))
            calls += made
            waiting, previous = waiting + made, text
            continue
        is_result = span.role in ("tool", "environment")
        if is_result and not waiting and (implied := _IMPLIED.search(previous[-20_000:])):
            name = implied["tag"] or implied["language"] or "python"
            waiting = [Call(position - 1, turn, name, (implied["a"] or implied["b"] or "").strip())]
            calls += waiting
        for result in _find_results(text, is_result=is_result, is_waiting=bool(waiting)):
            call = next((c for c in waiting if c.id and c.id == span.answers), None)
            if call := call or next(iter(waiting), None):
                call.result, call.failed = result, span.failed
                call.place = (span.column, span.start + text.index(result))
                waiting = [other for other in waiting if other is not call]
        previous = ""
    return calls


def _find_results(text: str, *, is_result: bool, is_waiting: bool) -> list[str]:
    """The tool results in a message. Some chat templates put them in a user message."""
    if is_waiting and (
        tagged := re.findall(r"(?s)<tool_response>\s*(.*?)\s*</tool_response>", text)
    ):
        return tagged
    return [text] if is_result else []


def _parse_structured(position: int, turn: int, text: str, name: str | None) -> Call:
    """Parse a logged call: JSON, or for the Responses API a name and then the arguments."""
    if not text.lstrip().startswith("{"):
        tool, _, arguments = text.partition("\n")
        call = _parse_object(position, turn, {"name": tool, "arguments": arguments}, text)
    else:
        call = _parse_object(position, turn, _decode_json(text), text)
    call.id = name
    return call


def _parse_tagged(position: int, turn: int, text: str) -> Iterator[Call]:
    for found in _TAGGED.finditer(text) if "<tool_call>" in text else ():
        body = found["body"].strip()
        for call in _parse_tag_body(position, turn, body):
            call.problem = call.problem if found["closed"] else "unclosed"
            yield call


def _parse_tag_body(position: int, turn: int, body: str) -> Iterator[Call]:
    """The calls between a pair of tags: as JSON, as XML, or as a name and its arguments."""
    if body.startswith(("{", "[")):
        value = _decode_json(body)
        for item in value if isinstance(value, list) and value else [value]:
            yield _parse_object(position, turn, item, body)
    elif body.startswith("<"):
        named, whole = re.match(r"<function=([^<>\n]+)>", body), _XML.fullmatch(body)
        arguments = (
            json.dumps(dict(_PARAMETER.findall(whole[2])), ensure_ascii=False) if whole else body
        )
        problem = _name_problem(has_name=bool(named), parses=True) if whole else "unparsable"
        yield Call(position, turn, named[1] if named else None, arguments, problem)
    else:
        named = re.match(r"([\w.\-]+)\s*(.*)", body, re.DOTALL)
        tool, arguments = named.groups() if named else (None, body)
        yield Call(position, turn, tool, arguments, None if named else "nameless")


def _parse_object(position: int, turn: int, value: Any, text: str) -> Call:
    if not isinstance(value, dict):
        named = re.search(r'"name"\s*:\s*"([^"\n]+)"', text)
        return Call(position, turn, named[1] if named else None, text, "unparsable")
    value = value["function"] if isinstance(value.get("function"), dict) else value
    tool = next(
        (value[n] for n in ("name", "tool_name", "tool") if isinstance(value.get(n), str)), None
    )
    given: Any = next(
        (value[n] for n in ("arguments", "parameters", "args", "input") if n in value), {}
    )
    arguments = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    is_broken = arguments.lstrip().startswith(("{", "[")) and _decode_json(arguments) is None
    problem = _name_problem(has_name=bool(tool), parses=not is_broken)
    return Call(
        position, turn, _replace_surrogates(tool) or None, _replace_surrogates(arguments), problem
    )


def _name_problem(*, has_name: bool, parses: bool) -> str | None:
    if not has_name:
        return "nameless"
    return None if parses else "unparsable"


def _decode_json(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def _replace_surrogates(text: str | None) -> str | None:
    """Replace lone surrogates, which JSON allows and UTF-8 does not."""
    return text and text.encode(errors="replace").decode()
