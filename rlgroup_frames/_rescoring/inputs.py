"""Rebuild a grader's inputs from stored rollouts, with the types that the log had."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import polars as pl

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._formats.messages import Span, decode_spans
from rlgroup_frames._formats.nested import at, from_json, lookup, parse_object

Message = dict[str, Any]
_TEXTS = ["prompt", "earlier_turns", "response"]
_COLUMNS = ["data_source", "task_id", "step", "finish_reason"]
_ABSENT = object()


class Rollout(NamedTuple):
    """Everything that a grader may ask for about one rollout."""

    texts: dict[str, str | None]
    message_spans: str | None
    # The other logged values by name, including `reference`.
    fields: dict[str, Any]
    # What verl calls `extra_info`.
    info: dict[str, Any]
    # The keys of `fields` and of `info` that any rollout of the same run and split has, plus those
    # that the user set to none. A grader that uses any other key is stopped.
    known_fields: set[str]
    known_info: set[str]

    def build_messages(self, side: str) -> list[Message]:
        """The messages of the `prompt`, or of the `response` with the turns before it."""
        if not self.message_spans:
            role = "user" if side == "prompt" else "assistant"
            return [{"role": role, "content": self.texts[side]}]
        messages, unanswered = [], list[Message]()
        for span in decode_spans(self.message_spans):
            if (span.column == "prompt") == (side == "prompt"):
                text = (self.texts[span.column] or "")[span.start : span.start + span.length]
                messages.append(message := _build_message(span, text))
                unanswered = list(message.get("tool_calls", unanswered))
                calls = (call for call in unanswered if call.get("id") in (span.answers, None))
                if span.role == "tool" and (call := next(calls, None)):
                    unanswered.remove(call)
                    message["name"] = at(call, "function", "name")
        return messages


def _build_message(span: Span, text: str) -> Message:
    message: Message = {"role": span.role, "content": text}
    if span.calls:
        message["content"] = text[: span.calls[0][0]].removesuffix("\n")
        message["tool_calls"] = [
            _build_call(text[start : start + length], name) for start, length, name in span.calls
        ]
    return message | ({"tool_call_id": span.answers} if span.answers else {})


def _build_call(text: str, call_id: str | None) -> Message:
    function = from_json(text)
    call = {"type": "function", "function": at(function, "function") or function}
    return call | ({"id": call_id} if call_id else {})


def list_inputs(rows: pl.DataFrame, given: Mapping[str, str], *, is_trl: bool) -> list[Rollout]:
    """Build a `Rollout` for each row. `given` holds the user's `--field` options."""
    extras = [parse_object(text or "{}") or {} for text in rows["extra"]]
    numbers = [parse_object(text or "{}") or {} for text in rows["components"]]
    _restore_integers(numbers + extras if is_trl else numbers)
    logged = rows.select(*_COLUMNS, "reference", "reference_is_json").iter_rows(named=True)
    fields, infos = [], []
    for extra, parts, own in zip(extras, numbers, logged, strict=True):
        if own.pop("reference_is_json") and own["reference"]:
            own["reference"] = json.loads(own["reference"])
        extra.pop("rescored", None)
        fields.append(parts | extra | {n: value for n, value in own.items() if value is not None})
        nested = from_json(extra.get("extra_info", extra.get("info")))
        infos.append(dict(nested if isinstance(nested, dict) else fields[-1]))
    for name, source in given.items():
        found = [_read_given(name, source, values) for values in fields]
        if source != "none" and all(value is _ABSENT for value in found):
            raise RlgroupError(
                f"--field {name}={source}: {rows['source_file'][0]} has no field {source!r}. To "
                f"pass that as literal text, use --field {name}=text:{source}."
            )
        for value, values, info in zip(found, fields, infos, strict=True):
            if value is not _ABSENT:
                values["reference" if name == "ground_truth" else name] = info[name] = value
    unset = {name for name, source in given.items() if source == "none"}
    # Validation often logs fields that training does not.
    known = defaultdict[Any, tuple[set[str], set[str]]](lambda: (set(unset), set(unset)))
    splits = rows.select("run_id", "split", pl.col("data_source").is_null()).rows()
    for split, values, info in zip(splits, fields, infos, strict=True):
        known[split][0].update(values)
        known[split][1].update(info)
    texts = rows.select(_TEXTS).iter_rows(named=True)
    rollouts = zip(texts, rows["message_spans"], fields, infos, splits, strict=True)
    return [
        Rollout(text, spans, own, info, *known[key]) for text, spans, own, info, key in rollouts
    ]


def _restore_integers(records: list[dict[str, Any]]) -> None:
    """Turn whole floats back into integers. The store keeps possible components as floats."""
    floats = [(r, name) for r in records for name, value in r.items() if type(value) is float]
    fractional = {name for record, name in floats if not record[name].is_integer()}
    for record, name in floats:
        if name not in fractional:
            record[name] = int(record[name])


def _read_given(name: str, source: str, fields: dict[str, Any]) -> Any:
    kind, _, value = source.partition(":")
    if kind == "json":
        try:
            return json.loads(value)
        except ValueError as error:
            raise RlgroupError(f"--field {name}={source} is not valid JSON: {error}.") from None
    if source == "none":
        return _ABSENT
    return value if kind == "text" else lookup(fields, source, _ABSENT)
