"""The `.eval` container: a ZIP file with a header, and a JSON member for each sample."""

import copy
import io
import re
import shutil
import tempfile
import zipfile
import zlib
from typing import IO, Any

from rlgroup_frames._io.containers import DAMAGE, decompress
from rlgroup_frames._io.json_document import read_document
from rlgroup_frames._io.records import MAX_RECORD_BYTES, TOO_LONG, Bad, Damaged, Records, Unreadable

_ZSTANDARD = 93
# An unfinished evaluation has only the second.
_HEADERS = ("header.json", "_journal/start.json")
_SAMPLE = re.compile(r"samples/(?P<id>.*)_epoch_(?P<epoch>\d+)\.json", re.DOTALL)


def read_archive(stream: IO[bytes]) -> Records:
    """Yield each sample as `{"eval": ..., "samples": [sample]}`, numbered as if it were a line."""
    if stream.seekable():
        yield from _read_samples(stream)
        return
    with tempfile.TemporaryFile() as whole:
        shutil.copyfileobj(stream, whole)
        yield from _read_samples(whole)


def _read_samples(stream: IO[bytes]) -> Records:
    try:
        archive = zipfile.ZipFile(stream)
    except zipfile.BadZipFile:
        raise Damaged("a .eval file that is cut off or damaged") from None
    with archive:
        # A retried sample is in the archive twice. Looking up its name gives the later one.
        names = set(archive.namelist())
        header = next((_read_member(archive, name) for name in _HEADERS if name in names), None)
        if header is None:
            raise Unreadable("a zip archive without an evaluation's header")
        if isinstance(header, Bad):
            raise Damaged(header.reason)
        samples = sorted(filter(None, map(_SAMPLE.fullmatch, names)), key=_order_as_in_json_log)
        if not samples:
            yield 1, {"eval": header.get("eval"), "samples": []}
        for line, name in enumerate(samples, 1):
            if isinstance(sample := _read_member(archive, name[0]), Bad):
                yield line, sample
            else:
                yield line, {"eval": header.get("eval"), "samples": [sample]}


def _order_as_in_json_log(name: re.Match[str]) -> tuple[int, str]:
    return int(name["epoch"]), name["id"].zfill(20) if name["id"].isdecimal() else name["id"]


def _read_member(archive: zipfile.ZipFile, name: str) -> Any:
    if archive.getinfo(name).file_size > MAX_RECORD_BYTES:
        return Bad(f"{name}: {TOO_LONG}")
    try:
        content = _extract(archive, archive.getinfo(name))
    except (zipfile.BadZipFile, NotImplementedError, *DAMAGE) as error:
        if getattr(error, "errno", None) is not None:
            raise
        return Bad(f"{name} is damaged")
    _, record = next(read_document(io.BytesIO(content)), (1, Bad("empty")))
    return Bad(f"{name}: {record.reason}", record.text) if isinstance(record, Bad) else record


def _extract(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    if member.compress_type != _ZSTANDARD:
        return archive.read(member)
    # `zipfile` lacks Zstandard before Python 3.14, and from then on reads only a member's first
    # frame. So read the compressed bytes without a checksum, and verify it after decompressing.
    stored = copy.copy(member)
    stored.compress_type, stored.file_size = zipfile.ZIP_STORED, member.compress_size
    del stored.CRC
    content = decompress(io.BytesIO(archive.read(stored)), "zstd").read(member.file_size)
    if zlib.crc32(content) != member.CRC:
        raise zipfile.BadZipFile
    return content
