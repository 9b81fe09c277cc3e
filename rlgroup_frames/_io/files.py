"""List and open log files. A path may also be a URL, which `remote.py` serves."""

import io
import re
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import PurePath
from typing import IO, Any

import fsspec
import xxhash

from rlgroup_frames._io import remote
from rlgroup_frames._io.urls import is_url

# File times may be this coarse, so a file newer than this can change without a new time.
_CLOCK_TICK_SECONDS = 2.0
_BLOCK_BYTES = 1 << 18
# What fsspec's drivers call an object's version, and its time of writing.
_VERSIONS = ("generation", "ETag", "etag", "blob_id")
_TIMES = ("LastModified", "mtime", "updated", "last_modified", "created")


@dataclass(frozen=True)
class File:
    """A file as it was listed."""

    path: str
    size: int
    # Changes whenever the content does. Empty for a file too fresh for its times to be trusted.
    stamp: str
    # Stays the same when the file is renamed or moved within its file system.
    inode: str
    modified: float

    @classmethod
    def listed(cls, path: str, details: dict[str, Any]) -> "File":
        inode = f"{details['ino']}:{details['mtime']}"
        settled = time.time() - max(details["mtime"], details["created"]) >= _CLOCK_TICK_SECONDS
        stamp = f"{inode}:{details['created']}:{details['size']}" if settled else ""
        return cls(path, details["size"], stamp, inode, details["mtime"])

    @classmethod
    def of_object(cls, url: str, details: dict[str, Any]) -> "File":
        """A file behind a URL. The stamp comes from its version, or else from its time."""
        version = next(filter(None, map(details.get, _VERSIONS)), None)
        written = next(filter(None, map(details.get, _TIMES)), 0)
        if isinstance(written, str):
            written = datetime.fromisoformat(written)
        modified = written.timestamp() if isinstance(written, datetime) else float(written)
        if not version and time.time() - modified >= _CLOCK_TICK_SECONDS:
            version = modified
        stamp = f"{version}:{details['size']}" if version else ""
        return cls(url, details["size"], stamp, "", modified)


def get_file_system(path: str) -> Any:
    return fsspec.filesystem(fsspec.core.split_protocol(path)[0] or "file")


def exists(path: str) -> bool:
    if not is_url(path):
        return bool(get_file_system(path).exists(path))
    try:
        return bool(remote.fetch_details(path))
    except FileNotFoundError:
        return False
    except PermissionError:
        raise remote.Unreachable(f"Access to {path} is denied. Check the credentials.") from None


def fetch_stamp(path: str) -> str:
    """The stamp of a file behind a URL. A local file has none: it is cheap to read again."""
    return File.of_object(path, remote.fetch_details(path)).stamp if is_url(path) else ""


def list_names(folder: str) -> list[str]:
    """The names in a folder, or none if it cannot be listed."""
    try:
        if is_url(folder):
            return list(remote.list_folder(folder))
        return [PurePath(path).name for path in get_file_system(folder).ls(folder, detail=False)]
    except OSError:
        return []


def list_files(folder: str) -> list[File]:
    """The files directly in a folder, or none if it cannot be listed."""
    try:
        if is_url(folder):
            return [
                File.of_object(f"{folder}/{name}", details)
                for name, entries in remote.list_folder(folder).items()
                for details in entries
                if details["type"] == "file"
            ]
        entries = get_file_system(folder).ls(folder, detail=True)
    except OSError:
        return []
    return [
        File.listed(f"{folder.rstrip('/')}/{PurePath(details['name']).name}", details)
        for details in entries
        if details["type"] == "file"
    ]


def to_location(path: PurePath) -> str:
    """A path or URL as text. It restores the slash that `PurePath` drops from `://`."""
    return re.sub(r"^(\w[\w+]+):/", r"\1://", str(path))


def open_file(path: str) -> IO[bytes]:
    """The file's bytes as they are stored, read-only."""
    return remote.open_url(path) if is_url(path) else open(path, "rb")


class ByteRange(io.RawIOBase):
    """A byte range of an open file, which is hashed as it is read."""

    def __init__(self, file: Any, start: int, end: int) -> None:
        file.seek(start)
        self._file, self._left, self._hash = file, end - start, xxhash.xxh3_128()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: self._left]
        size = self._file.readinto(view) or 0
        self._hash.update(view[:size])
        self._left -= size
        return size

    def digest(self) -> str:
        """The digest of the whole range, reading whatever is left of it."""
        buffer = bytearray(min(_BLOCK_BYTES, self._left))
        while self.readinto(buffer):
            pass
        return self._hash.hexdigest()


def hash_range(path: str, start: int, end: int) -> str:
    with open_file(path) as file:
        return ByteRange(file, start, end).digest()
