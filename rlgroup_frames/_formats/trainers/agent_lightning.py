"""Agent Lightning: raw events, saved API responses, and `{"rollout", "events"}` archives."""

import re
import secrets
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import PurePath
from typing import Any, ClassVar

import msgspec

from rlgroup_frames._formats.base import Event, Format, Layout
from rlgroup_frames._formats.nested import at
from rlgroup_frames._formats.trainers.agent_calls import (
    Data,
    Response,
    Tokens,
    find_prefix_break,
    read_call,
    read_prompt_text,
    read_replies,
    to_data,
)
from rlgroup_frames._formats.values import (
    BadRecord,
    as_json,
    hash_text,
    to_count,
    to_id,
    to_number,
    to_string,
)
from rlgroup_frames._io.files import exists, to_location
from rlgroup_frames._io.json_lines import parse_leniently
from rlgroup_frames._io.records import Record, Unreadable
from rlgroup_frames.schema._quirks import Quirk

# Calls further apart in a file are not compared. This bounds memory, and lets a worker that
# starts mid-file reach the same result by looking back this far.
LOOKBACK = 16 << 20
_USUAL_CALL_BYTES = 8192
_ROLLOUT_ID = re.compile(rb'"rollout_id"\s*:\s*("(?:[^"\\]++|\\.)*"|\d+)')
_PROMPT_IDS = re.compile(rb'"prompt_token_ids": ?\[')
# Holds the place of a prompt's token IDs while the rest of its line is decoded.
_STAND_IN = msgspec.Raw(b"%d" % secrets.randbits(64))
_STATUS = {"succeeded": "ok", "failed": "error", "terminal_failed": "error", "cancelled": "error"}

# For each attempt: its last trainable call, and the last one before that with another prompt.
History = dict[tuple[str, str], list[Tokens]]


class Envelope(msgspec.Struct, gc=False):
    event_type: str
    rollout_id: Any = None
    attempt_id: Any = None
    timestamp: Any = None
    data: Data = msgspec.field(default_factory=Data)


class Line(Envelope, gc=False):
    """An event, or a rollout with its events."""

    event_type: str = ""
    rollout: dict[str, Any] | None = None
    events: list[Envelope] = []

    def __post_init__(self) -> None:
        if not self.event_type and self.rollout is None:
            raise ValueError  # the line then arrives as a plain dictionary


_decode_line = msgspec.json.Decoder(Line).decode
_check_json = msgspec.json.Decoder(msgspec.Raw).decode


class _LineDecoder:
    """Decodes a `Line` without scanning the token IDs that its prompt repeats from the last call.

    They are most of a log's bytes, and comparing bytes is many times faster than checking JSON.
    """

    type = Line

    def __init__(self, history: History) -> None:
        self._history, self._is_promising = history, False

    def decode(self, text: bytes) -> Line:
        if self._is_promising and (line := self._decode_around_prompt(text)):
            return line
        line = _decode_line(text)
        # A failed attempt at the fast path decodes a line twice, so it is not tried for archives
        # and streamed calls.
        if line.event_type == "model_request" or line.events:
            response = line.data.response
            self._is_promising = isinstance(response, Response) and (
                response.prompt_token_ids != msgspec.Raw(b"null")
            )
        return line

    def _decode_around_prompt(self, text: bytes) -> Line | None:
        """None unless the line is a valid event with one response, which has a flat prompt."""
        found = _PROMPT_IDS.search(text)
        if not found or not (end := text.find(b"]", found.end()) + 1):
            return None
        start = found.end() - 1
        asked = text[start:end]
        try:
            line = _decode_line(b"".join((text[:start], _STAND_IN, b" ", text[end:])))
            response = line.data.response
            if not isinstance(response, Response) or response.prompt_token_ids != _STAND_IN:
                return None
            calls = self._history.get((to_id(line.rollout_id) or "", _get_attempt(line)))
            prefix = calls[-1].find_prefix(asked) if calls else None
            _check_json(b"[0" + asked[prefix.logged_bytes :] if prefix else asked)
        except msgspec.DecodeError:
            return None
        response.prompt_token_ids = msgspec.Raw(asked)
        return line


class AgentLightning(Format):
    name = "agent-lightning"
    estimator = "verl/grpo"
    folders = "events|triplets"
    quirks = (
        Quirk.CROSSES_STEPS,
        Quirk.LOGS_EVENTS,
        Quirk.FILLS_MISSING_REWARD,
        Quirk.FIXED_POLICY_VERSION,
    )
    caveats: ClassVar = {
        "input": "Agent Lightning's server holds no group id, so consecutive rollouts with the "
        "same input count as a group. `rlgroup hook` records the real groups and steps.",
        "prompt": "These events name no task or step, so rollouts with the same first prompt "
        "count as a group. `rlgroup hook` records the real groups and steps.",
    }

    @classmethod
    def matches(cls, record: Record, path: PurePath) -> bool:
        return (
            record.keys() >= {"event_type", "rollout_id"}
            or at(record, "rollout", "rollout_id") is not None
            or (record.keys() >= {"rollout_id", "input", "status"} and "reward" not in record)
        )

    @classmethod
    def lay_out(cls, layout: Layout, sample: Sequence[Record], path: PurePath) -> Layout:
        if path.parent.name == "triplets" and exists(to_location(path.parent.parent / "events")):
            raise Unreadable("a triplet view, which repeats the events folder beside it")
        return msgspec.structs.replace(layout, fields={})

    @cached_property
    def decoder(self) -> _LineDecoder:  # type: ignore[override]
        return _LineDecoder(self._history)

    @cached_property
    def _history(self) -> History:
        return {}

    @cached_property
    def _earlier(self) -> dict[str | None, list[tuple[int, memoryview]]]:
        """The lines just before this chunk, by rollout."""
        window, lines = self.before(LOOKBACK), dict[str | None, list[tuple[int, memoryview]]]()
        start, view = 0, memoryview(window)
        named = cache(lambda raw: to_id(at(parse_leniently(b'{"id":%s}' % raw), "id")))
        while (end := window.find(b"\n", start)) >= 0:
            if found := _ROLLOUT_ID.search(window, start, end):
                lines.setdefault(named(found[1]), []).append((start - len(window), view[start:end]))
            start = end + 1
        return lines

    _first: int | None = None
    _position = _pruned = 0

    def parse(self, record: Any) -> Sequence[Event]:
        line = _to_line(record)
        if line.rollout is not None:
            rollout, history = _parse_rollout(line.rollout), History()
            events = [_parse_event(e, history, 0, rollout.rollout_id) for e in line.events]
            for event in events:
                event.archived = True
            return [rollout, *events]
        if self._first is None:
            self._first = self.cursor.start
        for offset, text in self._earlier.pop(to_id(line.rollout_id), []):
            self._recall(bytes(text), self._first + offset)
        # Only JSON Lines has byte offsets. Elsewhere, the position is estimated by counting calls.
        self._position = (
            self.cursor.start if self.cursor.offset else self._position + _USUAL_CALL_BYTES
        )
        if self._position > self._pruned + LOOKBACK:
            self._pruned = self._position
            for attempt, calls in list(self._history.items()):
                if not calls or calls[-1].start < self._position - LOOKBACK:
                    del self._history[attempt]
        return [_parse_event(line, self._history, self._position, None)]

    def _recall(self, text: bytes, start: int) -> None:
        """Add a line from before this chunk to the history of calls."""
        try:
            try:
                line = _decode_line(text.decode())
            except (msgspec.DecodeError, ValueError):
                line = _to_line(parse_leniently(text))
            if line.rollout is None:
                _parse_event(line, self._history, start, None)
        except (BadRecord, RecursionError):
            return  # the chunk that holds this line reports it


def _to_line(record: Any) -> Line:
    if isinstance(record, Line):
        return record
    if not isinstance(record, dict):
        raise BadRecord("not a JSON object")
    if isinstance(record.get("event_type"), str) and record["event_type"]:
        return Line(*msgspec.structs.astuple(_to_envelope(record)))
    if isinstance(record.get("rollout"), dict):
        events = record.get("events") or []
        if not isinstance(events, list):
            raise BadRecord("events is not a list")
        return Line(rollout=record["rollout"], events=list(map(_to_envelope, events)))
    if record.keys() >= {"rollout_id", "status"}:
        return Line(rollout=record)
    raise BadRecord("not an Agent Lightning event or rollout")


def _to_envelope(event: Any) -> Envelope:
    return Envelope(
        event_type=str(at(event, "event_type")),
        rollout_id=at(event, "rollout_id"),
        attempt_id=at(event, "attempt_id"),
        timestamp=at(event, "timestamp"),
        data=to_data(at(event, "data")),
    )


def _parse_rollout(record: Record) -> Event:
    name, given = to_id(record.get("rollout_id")), record.get("input")
    if name is None:
        raise BadRecord("the rollout has no rollout_id")
    # Before version 1.0, the status was a string and its details were top-level fields.
    status = record["status"] if isinstance(record.get("status"), dict) else record
    state = status.get("state", record.get("status"))
    attempt = to_id(status.get("last_attempt_id") or status.get("succeeded_attempt_id"))
    metadata, is_train = record.get("metadata"), record.get("is_train")
    input_key = None if given in (None, {}, [], "") else hash_text(as_json(given))
    named = to_id(at(given, "data_id")) or to_id(at(given, "instance_id"))
    step = to_count(at(metadata, "step"))
    return Event(
        kind="rollout",
        rollout_id=name,
        attempt_id=attempt or ("0" if "last_attempt_id" in status else None),
        timestamp=_to_time(status.get("created_at")),
        split=("train" if is_train else "validation") if isinstance(is_train, bool) else None,
        step=to_count(at(metadata, "batch_idx")) if step is None else step,
        logged_group_id=to_id(at(metadata, "group_id")),
        task_id=named or (input_key and input_key[:16]),
        input_key=input_key,
        status=_STATUS.get(state) if isinstance(state, str) else None,
        data_source=to_id(at(given, "data_source")),
        reference=to_string(at(given, "answer")),
        extra={"input": given, "metadata": metadata, "error": status.get("error_message")},
    )


def _parse_event(envelope: Envelope, history: History, start: int, rollout: str | None) -> Event:
    name = rollout or to_id(envelope.rollout_id)
    if name is None:
        raise BadRecord("the event has no rollout_id")
    attempt, data = _get_attempt(envelope), envelope.data
    event = Event(rollout_id=name, attempt_id=attempt, timestamp=_to_time(envelope.timestamp))
    if envelope.event_type == "reward":
        event.kind = "reward"
        # The trainer does not accept text or a boolean as a reward.
        event.reward = (
            to_number(data.value, "the reward") if type(data.value) in (int, float) else None
        )
    elif envelope.event_type == "model_request":
        event.kind = "call"
        first = (name, attempt) not in history
        event.prompt = read_prompt_text(data) if first else read_replies(data)
        calls = history.setdefault((name, attempt), [])
        if tokens := read_call(event, data, start, calls[-1] if calls else None):
            calls[:] = [*[call for call in calls if call.key != tokens.key][-1:], tokens]
            if len(calls) == 2 and start - calls[0].start <= LOOKBACK:
                event.previous_key = calls[0].key
                event.prefix_break = find_prefix_break(calls[0], tokens)
    return event


def _get_attempt(envelope: Envelope) -> str:
    return to_id(envelope.attempt_id) or "0"


def _to_time(value: Any) -> float | None:
    return float(value) if type(value) in (float, int) and abs(value) < 1e18 else None
