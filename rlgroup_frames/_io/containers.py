"""Detect a file's type, compression and encoding, and read its content as UTF-8."""

import codecs
import io
import json
import lzma
import re
import sys
import zlib
from itertools import chain
from pathlib import PurePath
from typing import IO, Any, Literal

import msgspec
from fsspec.compression import compr as decompressors

from rlgroup_frames._io.records import Damaged, Unreadable

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

Kind = Literal["jsonl", "json", "csv", "parquet", "arrow", "pickle", "eval"]

# What reading a damaged compressed file raises. gzip and bzip2 use a plain OSError.
DAMAGE = (EOFError, OSError, zlib.error, zstd.ZstdError, lzma.LZMAError)
_SIGNATURES = {
    "gzip": rb"\x1f\x8b",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "bz2": rb"BZh[1-9]",
    "xz": rb"\xfd7zXZ",
}
_HEAD_BYTES = 1 << 16
_PREAMBLE = re.compile(r"(?:\s|(?:```|//|#)[^\n]*\n|/\*.*?\*/)*+", re.DOTALL)
_TABLE_SUFFIXES = {".csv", ".tsv"}
_TEXT_SUFFIXES = {".txt", ".tab", ".dat"}


class Container(msgspec.Struct, frozen=True, omit_defaults=True):
    kind: Kind
    compression: str | None = None
    # Set only where the text must be converted to UTF-8 with \n line ends.
    encoding: str | None = None

    @property
    def splittable(self) -> bool:
        """Whether reading can start at any line."""
        return self.kind == "jsonl" and not self.compression and not self.encoding


def sniff(file: IO[bytes], path: PurePath) -> Container:
    """Detect the container from the first bytes. The suffix only decides between text formats."""
    magic = file.read(8)
    compression = next((n for n, start in _SIGNATURES.items() if re.match(start, magic)), None)
    file.seek(0)
    stream = decompress(file, compression)
    head = _read_head(stream, compression)
    if head.startswith(b"PAR1"):
        return Container("parquet", compression)
    if head.startswith((b"ARROW1", b"\xff\xff\xff\xff")):
        return Container("arrow", compression)
    if head.startswith(b"PK\x03\x04"):
        if ".eval" in (suffix.lower() for suffix in path.suffixes) and not compression:
            return Container("eval")
        if b"data.pkl" not in head[:1024]:
            raise Unreadable("a zip archive or spreadsheet; unpack it, or save it as CSV")
        return Container("pickle")
    suffixes = {suffix.lower() for suffix in path.suffixes}
    encoding = _detect_encoding(
        head, stream, spreadsheet=bool(suffixes & (_TABLE_SUFFIXES | {".txt"}))
    )
    text = head.decode(encoding or "utf-8", "replace").removeprefix("\ufeff")
    # Where rows end in \r alone, a cell may still hold \n.
    rows_end_in_cr = suffixes & _TABLE_SUFFIXES and re.match(r"[^\r\n]*\r[^\r\n]", text)
    if rows_end_in_cr or ("\r" in text and "\n" not in text):
        encoding, text = encoding or "utf-8", text.replace("\r", "\n")
    return Container(_detect_text_kind(text, suffixes), compression, encoding)


def decompress(stream: IO[bytes], compression: str | None) -> IO[bytes]:
    return decompressors[compression](stream, mode="rb") if compression else stream


def open_as_utf8(stream: IO[bytes], container: Container) -> IO[bytes]:
    plain = decompress(stream, container.compression)
    if container.encoding is None:
        return plain
    return io.BufferedReader(_AsUtf8(io.TextIOWrapper(plain, container.encoding, "replace")))


def describe_damage(error: Exception) -> str:
    """The message for an error in `DAMAGE`. A disk or network error is raised again instead."""
    if getattr(error, "errno", None) is not None:
        raise error
    how = "is cut off" if isinstance(error, EOFError) else "is damaged"
    return f"the compressed file {how} here, so the rest cannot be read"


class _AsUtf8(io.RawIOBase):
    def __init__(self, text: io.TextIOWrapper) -> None:
        self._text = text

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._text.read(len(buffer) // 4).encode()
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        self._text.close()
        super().close()


def _read_head(stream: Any, compression: str | None) -> bytes:
    head = b""
    try:
        while len(head) < _HEAD_BYTES and (block := stream.read1(_HEAD_BYTES)):
            head += block
    except DAMAGE as error:
        describe_damage(error)
        if not head:
            raise Damaged(f"a {compression} file that is cut off or damaged") from None
    return head


def _detect_encoding(head: bytes, rest: IO[bytes], *, spreadsheet: bool) -> str | None:
    """The file's encoding, or None for UTF-8. Only spreadsheets save text as Windows-1252."""
    name: str = json.detect_encoding(head)
    if name == "utf-8" and spreadsheet:
        import chardet

        # Only the first non-ASCII line decides. Given the whole file, chardet would take one stray
        # byte in UTF-8 as a sign of Windows-1252, and garble every row.
        line = _read_first_non_ascii(head, rest)
        found = chardet.detect(line, include_encodings=["utf-8", "cp1252"], no_match_encoding=name)
        name = codecs.lookup(found["encoding"] or name).name
    return None if name.startswith("utf-8") else name


def _read_first_non_ascii(head: bytes, rest: IO[bytes]) -> bytes:
    try:
        lines = chain(io.BytesIO(head + rest.readline(_HEAD_BYTES)), rest)
        return next((line for line in lines if not line.isascii()), b"")
    except DAMAGE as error:
        describe_damage(error)  # parsing reports it
        return b""


def _detect_text_kind(text: str, suffixes: set[str]) -> Kind:
    if not text.strip():
        raise Unreadable("an empty file")
    if text.startswith("version https://git-lfs"):
        raise Damaged("a Git LFS pointer, not the log itself; run `git lfs pull`")
    preamble = _PREAMBLE.match(text)
    body = text[preamble.end() if preamble else 0 :]
    if re.match(r"\[\s*(\{|\]\s*$|//|/\*)|\{\s*\n", body):
        return "json"
    if body.startswith("{"):
        first, _, rest = body.partition("\n")
        wrapped = not first.rstrip().endswith("}") and re.match(r'\s+["{]|"', rest)
        return "json" if wrapped or (rest and first.rstrip().endswith("[")) else "jsonl"
    if suffixes & _TABLE_SUFFIXES:
        return "csv"
    if re.search(r'^\s*\{\s*"', body, re.MULTILINE):
        return "json" if re.search(r"^\[\s*$", body, re.MULTILINE) else "jsonl"
    if re.search(r"^[\[{]\s*$", body, re.MULTILINE):
        return "json"
    if re.fullmatch(r"(<[^<>\n]*>\s*)+", body) and "placeholder" in body.lower():
        raise Damaged("a placeholder file, with no JSON in it")
    if suffixes & {".jsonl", ".ndjson"}:
        return "jsonl"
    if "\x00" in body or body.count("\ufffd") > len(body) / 10:
        raise Unreadable("binary data of an unknown kind")
    if suffixes & _TEXT_SUFFIXES or not suffixes:
        return "csv"
    raise Unreadable("not JSON, CSV, Parquet or Arrow")
