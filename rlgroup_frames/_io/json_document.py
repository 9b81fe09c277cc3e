"""Stream the records of JSON arrays and indented objects."""

import codecs
import json
import re
from typing import IO, Any

from rlgroup_frames._io.containers import DAMAGE, describe_damage
from rlgroup_frames._io.json_lines import parse_json5, replace_surrogates
from rlgroup_frames._io.records import (
    MAX_RECORD_BYTES,
    QUOTED_BYTES,
    TOO_DEEP,
    TOO_LONG,
    TORN,
    Bad,
    Records,
)

_BLOCK = 1 << 20
# What may come between two records: the array's punctuation, comments and code fences.
_BETWEEN = re.compile(r"(?:[\s,\[\]\ufeff]|(?:```|//|#)[^\n]*|/\*.*?\*/)*+", re.DOTALL)
_FIRST_KEY = re.compile(r'\{\s*("[^"\n]{0,80}")')
_DECODER = json.JSONDecoder()


def read_document(stream: IO[bytes]) -> Records:
    """Yield each top-level object with its first line. Reading continues after a bad one."""
    text, open_arrays = _Text(stream), 0
    while True:
        while len(text.data) - text.at < _BLOCK // 4 and text.read_more():
            pass
        gap = _BETWEEN.match(text.data, text.at)
        assert gap is not None
        open_arrays += gap[0].count("[") - gap[0].count("]")
        text.advance(gap.end())
        if text.at == len(text.data):
            if text.read_more():
                continue
            break
        line, record = text.line, _read_record(text)
        if isinstance(record, Bad) and not record.damaged:
            open_arrays += record.text.count(b"[") - record.text.count(b"]")
        elif text.at == len(text.data) and not isinstance(record, dict):
            open_arrays = 0
        yield line, record
    if text.problem or open_arrays > 0:
        yield text.line, Bad(text.problem or TORN)


class _Text:
    """The unread part of a file starts at `data[at]`, on `line`."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self.data, self.at, self.line = "", 0, 1
        self.problem: str | None = None

    def read_more(self) -> bool:
        """Read about as much again as is still unparsed. Returns False at the end of the file."""
        blocks: list[bytes] = []
        wanted = min(max(_BLOCK, len(self.data) - self.at), MAX_RECORD_BYTES // 4)
        try:
            while not self.problem and wanted > 0 and (block := self._stream.read1(_BLOCK)):
                blocks.append(block)
                wanted -= len(block)
        except DAMAGE as error:
            self.problem = describe_damage(error)
        if blocks:
            self.data, self.at = self.data[self.at :] + self._decoder.decode(b"".join(blocks)), 0
        return bool(blocks)

    def advance(self, to: int) -> None:
        self.line += self.data.count("\n", self.at, to)
        self.at = to


def _read_record(text: _Text) -> Any:
    excerpt = text.data[text.at : text.at + QUOTED_BYTES].encode(errors="replace")
    if text.data[text.at] != "{":
        stop = re.compile(r"[\n{]|$").search(text.data, text.at + 1)
        noise = text.data[text.at : stop.start() if stop else None]
        text.advance(text.at + len(noise))
        return Bad("not a JSON object", noise.encode(errors="replace"), damaged=False)
    while True:
        try:
            record, end = _decode(text.data, text.at)
            source = text.data[text.at : end]
            if "\\ud" in source or "\\uD" in source:
                record = replace_surrogates(record)
            text.advance(end)
            valid = source.isascii() or not re.search("[\udc80-\udcff]", source)
            return record if valid else Bad("not UTF-8", excerpt)
        except RecursionError:
            reason = TOO_DEEP
        except json.JSONDecodeError as error:
            unfinished = error.pos >= len(text.data) - 16 or error.msg.startswith("Unterminated")
            if not unfinished:
                reason = f"invalid JSON: {error.msg.removesuffix(' at').lower()}"
            elif len(text.data) - text.at > MAX_RECORD_BYTES:
                reason = TOO_LONG
            elif text.read_more():
                continue
            else:
                reason = TORN
        except ValueError:
            reason = "invalid JSON: a number is too long"
        if _skip_record(text) and reason == TORN:
            reason = "invalid JSON: the record is not closed"
        return Bad(reason, excerpt)


def _decode(data: str, start: int) -> tuple[Any, int]:
    """The object at `start`, and where it ends."""
    try:
        return _DECODER.raw_decode(data, start)
    except json.JSONDecodeError as error:
        try:
            return parse_json5(data, start)
        except EOFError:
            raise json.JSONDecodeError("Unterminated object", data, start) from None
        except ValueError:
            raise error from None


def _skip_record(text: _Text) -> bool:
    """Move to the next object with this one's indentation or first key. False if there is none."""
    indent = text.data[text.data.rfind("\n", 0, text.at) + 1 : text.at]
    key = _FIRST_KEY.match(text.data, text.at)
    if not indent.strip() and text.line > 1:
        start = re.compile(rf"\n{indent}(?=\{{)")
    else:
        start = re.compile(rf"(?:\}}\s*,|\n)\s*(?=\{{\s*{re.escape(key[1]) if key else ''})")
    text.advance(text.at + 1)
    while not (found := start.search(text.data, text.at)):
        text.advance(max(text.at, len(text.data) - 256))
        if not text.read_more():
            text.advance(len(text.data))
            return False
    text.advance(found.end())
    return True
