"""The strict line reader: msgspec first, and the standard library for a line that it refuses."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

import msgspec
import pyjson5

from rlgroup_frames._io.containers import DAMAGE, damage
from rlgroup_frames._io.records import (
    MAX_DEPTH,
    MAX_RECORD_BYTES,
    TOO_DEEP,
    TOO_LONG,
    TORN,
    Bad,
    Records,
    Skip,
)

_SURROGATE = re.compile("[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


@dataclass(slots=True)
class Cursor:
    """The line last read, its first byte, and the byte at which the next line begins."""

    line: int = 0
    start: int = 0
    offset: int = 0


def line_records(stream: IO[bytes], decoder: msgspec.json.Decoder[Any], cursor: Cursor) -> Records:
    read, decode, skips = stream.readline, decoder.decode, decoder.type is not dict
    try:
        while line := read(MAX_RECORD_BYTES + 1):
            cursor.start = cursor.offset
            cursor.offset += len(line)
            if len(line) > MAX_RECORD_BYTES:
                record: Any = Bad(TOO_LONG, line)
                while not line.endswith(b"\n") and (line := read(1 << 20)):
                    cursor.offset += len(line)
            else:
                try:
                    if skips and not line.isascii():
                        line.decode()  # msgspec does not validate the fields that it skips
                    record = decode(line)
                except (msgspec.DecodeError, ValueError, RecursionError):
                    record = lenient(line)
            cursor.line += 1
            yield cursor.line, record
    except DAMAGE as error:
        cursor.line += 1
        yield cursor.line, Bad(damage(error))


def lenient(line: bytes) -> Any:
    """Accept what Python's `json` writes and JSON forbids: NaN, infinity and lone surrogates."""
    try:
        text = line.decode().strip("\ufeff\x00 \t\r\n")
    except UnicodeDecodeError as error:
        torn = error.reason == "unexpected end of data"
        return Bad(TORN if torn else f"not UTF-8 at byte {error.start + 1}", line)
    if not text:
        return Skip("blank line")
    if text.startswith(("```", "//")):
        return Skip("comment")
    try:
        record = _loaded(text.removesuffix(","))
        if not isinstance(record, dict):
            return Bad("not a JSON object", line, damaged=False)
        return without_surrogates(record) if _ESCAPED_SURROGATE.search(text) else record
    except RecursionError:
        return Bad(TOO_DEEP, line)
    except ValueError as error:
        if not text.startswith("{"):
            return Bad("not JSON", line, damaged=False)
        return Bad(_syntax(error) if line.endswith(b"\n") else TORN, line)


def _loaded(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        # Only what opens like JSON: a printed Python dictionary is log noise.
        with suppress(EOFError, ValueError):
            record, end = relaxed(text, 0)
            if end == len(text) and re.match(r'\{\s*"', text):
                return record
        raise


def relaxed(text: str, start: int) -> tuple[Any, int]:
    """The value at `start`, and its end, read as JSON5: with comments and trailing commas."""
    places = iter(range(start, len(text)))
    characters = map(text.__getitem__, places)
    try:
        value = pyjson5.decode_callback(lambda: next(characters, None), MAX_DEPTH, some=True)
    except pyjson5.Json5EOF:
        raise EOFError from None
    except pyjson5.Json5Exception as error:
        raise ValueError(str(error)) from None
    return value, next(places, len(text))


def _syntax(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"invalid JSON: {error.msg.removesuffix(' at').lower()} at column {error.colno}"
    return "invalid JSON: a number is too long"


def without_surrogates(value: Any) -> Any:
    """The value with U+FFFD in place of lone surrogates, which UTF-8 cannot hold."""
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if isinstance(value, list | tuple):
        return [without_surrogates(item) for item in value]
    if isinstance(value, dict):
        return {without_surrogates(k): without_surrogates(v) for k, v in value.items()}
    return value
