"""Parse an Agent Lightning `model_request` event, by the rules of the server's triplet view."""

from bisect import bisect_left
from typing import Any

import msgspec
from msgspec import Raw
from xxhash import xxh3_128_hexdigest

from rlgroup_frames._formats.base import Event
from rlgroup_frames._formats.messages import POLICY, get_role, to_text
from rlgroup_frames._formats.nested import at
from rlgroup_frames._formats.tokens import canonicalize
from rlgroup_frames._formats.values import LARGEST_INTEGER, to_finish_reason

_ABSENT, _UNSET = Raw(b"null"), Raw()
_MESSAGES = msgspec.json.Decoder(list[Raw])


class Choice(msgspec.Struct, gc=False):
    prompt_token_ids: Raw = _ABSENT
    token_ids: Raw = _ABSENT
    finish_reason: Any = None
    message: Any = None
    delta: Any = None
    text: Any = None


class Response(msgspec.Struct, gc=False):
    prompt_token_ids: Raw = _ABSENT
    choices: list[Choice] | None = None
    usage: Any = None


class Request(msgspec.Struct, gc=False):
    messages: Raw = _ABSENT
    prompt: Raw = _ABSENT


class Data(msgspec.Struct, gc=False):
    request: Request | None = None
    response: Response | list[Response] | None = None
    # The triplet view adds these three. In a raw event they are ignored.
    response_log_probs: Raw = _UNSET
    prompt_token_ids: Raw = _ABSENT
    response_token_ids: Raw = _ABSENT
    server: Any = msgspec.UNSET
    status: Any = None
    http_status: Any = None
    finish_reason: Any = None
    value: Any = None


class Prefix(msgspec.Struct, gc=False):
    """The size of a prefix of a call's tokens: in bytes of `logged` and of `ids`, and in tokens."""

    logged_bytes: int
    ids_bytes: int
    length: int


class Tokens(msgspec.Struct, gc=False):
    """A trainable call's key, its position in the file, and its token IDs."""

    key: str
    start: int
    # Prompt and response as one JSON list without its closing bracket: as logged, and canonical.
    logged: bytes
    ids: bytes
    prompt: Prefix
    whole: Prefix

    def find_prefix(self, asked: bytes) -> Prefix | None:
        """The longest prefix of this call that the prompt `asked` repeats exactly and extends."""
        for prefix in (self.whole, self.prompt):
            end = prefix.logged_bytes
            if asked[end : end + 1] == b"," and asked.startswith(self.logged[:end]):
                return prefix
        return None


def to_data(data: Any) -> Data:
    """Convert a plain dictionary to `Data`. If it is malformed, `server` is set to None."""
    if not isinstance(data, dict):
        return Data(server=None)
    data = dict(data)
    response = data.get("response")
    if isinstance(response, dict):
        chunks = [response]
    else:
        chunks = response if isinstance(response, list) else []
    valid = []
    for chunk in chunks:
        choices = at(chunk, "choices") or []
        first = choices[:1] if isinstance(choices, list) else [None]
        if not isinstance(chunk, dict) or not all(isinstance(choice, dict) for choice in first):
            data["server"] = None
        else:
            valid.append(chunk | {"choices": first})
    data["response"] = valid if isinstance(response, list) else next(iter(valid), None)
    if not isinstance(data.get("request"), dict):
        data["request"] = None
    result = msgspec.json.decode(msgspec.json.encode(data, enc_hook=str), type=Data)
    result.value = data.get("value")  # JSON has no NaN
    return result


def read_call(event: Event, data: Data, start: int, previous: Tokens | None) -> Tokens | None:
    """Fill in a call's event. Returns its tokens if it would be trained on."""
    asked, answered, usage = _read_response(event, data)
    (prompt, length), response = _read_prompt(asked, previous), canonicalize(answered)
    event.http_status = _to_int(data.http_status)
    failed = data.status == "error" or (event.http_status or 0) >= 400
    event.status = ("error" if failed else "ok") if data.status or event.http_status else None
    if data.finish_reason:
        event.finish_reason = to_finish_reason(data.finish_reason) or event.finish_reason
    if type(data.server) is dict:
        event.policy_version = _to_int(data.server.get("version"))
    if type(usage) is dict:
        event.reported_tokens = _to_int(usage.get("completion_tokens"))
    event.response_tokens = added = response.count(b",") + 1 if response else _count_ids(answered)
    if event.response is None and response:
        event.response_key = xxh3_128_hexdigest(response)
    if data.server is not msgspec.UNSET and not isinstance(data.server, dict):
        event.key_problem = "malformed envelope"
    elif prompt is None:
        event.key_problem, event.faulty_key = _diagnose_ids(_decode(asked))
    else:
        event.prompt_key = xxh3_128_hexdigest(prompt)
        event.prompt_tokens = length
        first = prompt[1:48].rstrip(b"]").split(b",", 2)
        event.double_start = first[0] == first[1] if len(first) > 1 else None
        if response and not failed:
            comma = b", " if b" " in asked else b","
            logged = comma.join((memoryview(asked)[:-1], answered[1:-1]))
            ids = b",".join((memoryview(prompt)[:-1], response[1:-1]))
            own = Prefix(len(asked) - 1, len(prompt) - 1, length)
            whole = Prefix(len(logged), len(ids), length + added)
            return Tokens(event.prompt_key, start, logged, ids, own, whole)
    return None


def _read_prompt(asked: bytes, previous: Tokens | None) -> tuple[bytes | None, int]:
    """A prompt's canonical IDs and their number. A prefix shared with the last call is reused."""
    if previous and (prefix := previous.find_prefix(asked)):
        if rest := canonicalize(b"[" + asked[prefix.logged_bytes + 1 :]):
            whole = b",".join((previous.ids[: prefix.ids_bytes], rest[1:]))
            return whole, prefix.length + rest.count(b",") + 1
        return None, 0
    prompt = canonicalize(asked)
    return prompt, prompt.count(b",") + 1 if prompt else 0


def _to_int(value: Any) -> int | None:
    return value if type(value) is int and abs(value) < LARGEST_INTEGER else None


def read_prompt_text(data: Data) -> str | None:
    request = data.request or Request()
    return to_text(_decode(bytes(request.messages)) or _decode(bytes(request.prompt)), "user")


def read_replies(data: Data) -> str | None:
    """The messages at the end of a request that the policy did not write, such as tool results."""
    try:
        messages = _MESSAGES.decode((data.request or Request()).messages)
    except msgspec.DecodeError:
        return None
    replies: list[Any] = []
    for raw in reversed(messages):
        message = _decode(bytes(raw))
        if get_role(message) == POLICY:
            return to_text(replies[::-1], "user") if replies else None
        replies.append(message)
    return None  # the policy has no earlier turn here


def find_prefix_break(previous: Tokens, call: Tokens) -> int | None:
    """The first token at which a prompt departs from the previous prompt plus its response."""
    end, prompt_end = len(previous.ids), call.prompt.ids_bytes
    if end <= prompt_end and call.ids[end] == ord(",") and call.ids.startswith(previous.ids):
        return None
    expected, found = previous.ids + b",", call.ids[: prompt_end + 1]
    # The place of the first byte that differs, or else the length of the shorter.
    place = bisect_left(
        range(len(found)), True, key=lambda n: not expected.startswith(found[: n + 1])
    )
    return found.count(b",", 0, place)


def _read_response(event: Event, data: Data) -> tuple[bytes, bytes, Any]:
    """The raw prompt IDs, response IDs and usage. Sets the text and the finish reason."""
    body = data.response
    if body is None and not data.response_log_probs:
        return b"null", b"null", None
    if body is None:
        return bytes(data.prompt_token_ids), bytes(data.response_token_ids), None
    if isinstance(body, Response):
        choice = body.choices[0] if body.choices else Choice()
        asked = bytes(body.prompt_token_ids)
        event.response = to_text(choice.message or choice.text, "assistant")
        event.finish_reason = to_finish_reason(choice.finish_reason)
        asked = asked if _is_truthy(asked) else bytes(choice.prompt_token_ids)
        return asked, bytes(choice.token_ids), body.usage
    asked = next(filter(_is_truthy, (bytes(chunk.prompt_token_ids) for chunk in body)), b"null")
    choices = [chunk.choices[0] for chunk in body if chunk.choices]
    parts = [_decode(bytes(choice.token_ids)) or [] for choice in choices]
    if not all(isinstance(part, list | str | dict) for part in parts):
        data.server, parts = None, []
    words = [at(choice.delta, "content") or choice.text for choice in choices]
    event.response = "".join(word for word in words if isinstance(word, str)) or None
    event.finish_reason = next(
        filter(None, (to_finish_reason(c.finish_reason) for c in choices)), None
    )
    answered = msgspec.json.encode([token for part in parts for token in part])
    return asked, answered, body[-1].usage if body else None


def _decode(raw: bytes) -> Any:
    try:
        return msgspec.json.decode(raw)
    except msgspec.DecodeError:  # a float out of range, or a lone surrogate
        return "unreadable"


def _is_truthy(raw: bytes) -> bool:
    return (len(raw) > 64 and b"," in raw) or bool(_decode(raw))


def _count_ids(raw: bytes) -> int:
    """The number of response IDs. A malformed value counts as 1 if truthy, as in the trainer."""
    value = _decode(raw)
    return len(value) if isinstance(value, list) else int(bool(value))


def _diagnose_ids(ids: Any) -> tuple[str, str | None]:
    """What is wrong with invalid IDs, and the key that Agent Lightning 1.0.1 gave them."""
    if ids is None:
        return "missing", "[]"
    if not isinstance(ids, list) or not ids:
        return "empty" if ids == [] else "not a list", "[]"
    if any(isinstance(item, list | dict) for item in ids):
        return "nested", None
    # In Python, 1 == 1.0 == True.
    equal = [int(x) if isinstance(x, int | float) and x % 1 == 0 else x for x in ids]
    return "not integers", xxh3_128_hexdigest(msgspec.json.encode(equal))
