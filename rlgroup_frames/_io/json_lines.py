"""Read JSON Lines with msgspec, and retry the lines that it refuses with a lenient parser."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any

import msgspec
import pyjson5

from rlgroup_frames._io.containers import DAMAGE, describe_damage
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


def read_lines(stream: IO[bytes], decoder: msgspec.json.Decoder[Any], cursor: Cursor) -> Records:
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
                    record = parse_leniently(line)
            cursor.line += 1
            yield cursor.line, record
    except DAMAGE as error:
        cursor.line += 1
        yield cursor.line, Bad(describe_damage(error))


def parse_leniently(line: bytes) -> Any:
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
        record = _load(text.removesuffix(","))
        if not isinstance(record, dict):
            return Bad("not a JSON object", line, damaged=False)
        return replace_surrogates(record) if _ESCAPED_SURROGATE.search(text) else record
    except RecursionError:
        return Bad(TOO_DEEP, line)
    except ValueError as error:
        if not text.startswith("{"):
            return Bad("not JSON", line, damaged=False)
        return Bad(_describe_syntax_error(error) if line.endswith(b"\n") else TORN, line)


def _load(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        # Require a double-quoted first key, because a printed Python dictionary is not a record.
        with suppress(EOFError, ValueError):
            record, end = parse_json5(text, 0)
            if end == len(text) and re.match(r'\{\s*"', text):
                return record
        raise


def parse_json5(text: str, start: int) -> tuple[Any, int]:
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


def _describe_syntax_error(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"invalid JSON: {error.msg.removesuffix(' at').lower()} at column {error.colno}"
    return "invalid JSON: a number is too long"


def replace_surrogates(value: Any) -> Any:
    """The value with U+FFFD in place of lone surrogates, which UTF-8 cannot hold."""
    if isinstance(value, str):
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if isinstance(value, list | tuple):
        return [replace_surrogates(item) for item in value]
    if isinstance(value, dict):
        return {replace_surrogates(k): replace_surrogates(v) for k, v in value.items()}
    return value
