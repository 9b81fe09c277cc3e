"""List and read files behind URLs, through fsspec's drivers.

A missing file raises FileNotFoundError and a forbidden one PermissionError, as on a disk. Any other
failure raises `Unreachable`.
"""

import errno
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any
from urllib.parse import unquote

import fsspec

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._io.urls import SECRETS, WEB, get_origin, get_scheme

_EXTRAS = {"s3": "s3", "s3a": "s3", "gs": "gcs", "gcs": "gcs"}
# Requests grow while a file is read in order. Detection stays cheap, and long reads need few.
_LEAST_BYTES, _MOST_BYTES = 1 << 18, 16 << 20
_CREDENTIALS = "Check the credentials, the endpoint and the network."


class Unreachable(Exception):
    """The storage failed. It is not an OSError, because readers take those for a damaged file."""


@contextmanager
def report_unreachable() -> Iterator[None]:
    """Turn a failure of the storage into the error that the user sees."""
    try:
        yield
    except Unreachable as error:
        raise RlgroupError(str(error)) from None


def make_replaced_error(url: str) -> Unreachable:
    return Unreachable(f"{url} was replaced or deleted while it was being read. Run it again.")


def fetch_details(url: str) -> dict[str, Any]:
    system, path = _get_driver(url)
    with _translate_errors(url):
        details: dict[str, Any] = system.info(path)
    if details["type"] == "file" and details.get("size") is None:
        raise Unreachable(f"The server does not give the size of {url}. Download it first.")
    return details


def list_folder(folder: str) -> dict[str, list[dict[str, Any]]]:
    """The entries of a folder, by name. In a bucket, a file and a folder may share a name."""
    if get_scheme(folder) in WEB:
        return {}
    system, path = _get_driver(folder)
    with _translate_errors(folder):
        entries = system.ls(path, detail=True)
    found: dict[str, list[dict[str, Any]]] = {}
    for details in entries:
        is_itself = details["name"].strip("/") == path.strip("/")
        if not is_itself:
            found.setdefault(details["name"].rstrip("/").rpartition("/")[2], []).append(details)
        elif details["type"] == "directory" and details["name"].endswith("/"):
            raise Unreachable(f"{folder} has keys with // in them. Rename or download them.")
    return found


def open_url(url: str) -> IO[bytes]:
    system, path = _get_driver(url)
    with _translate_errors(url):
        file = system.open(path, "rb", cache_type="none")
        return io.BufferedReader(_Download(url, file, file.seek(0, os.SEEK_END) or file.tell()))


class _Download(io.RawIOBase):
    """A remote file, of which one block at a time is held in memory."""

    def __init__(self, url: str, file: Any, size: int) -> None:
        self._url, self._file, self._size = url, file, size
        self._position, self._start, self._block = 0, 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        base = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if base + offset < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = base + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        if not 0 <= self._position - self._start < len(self._block):
            self._fetch()
        data = memoryview(self._block)[self._position - self._start :][: len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        with suppress(OSError):
            self._file.close()
        super().close()

    def _fetch(self) -> None:
        in_order = self._position == self._start + len(self._block)
        wanted = min(_MOST_BYTES, max(_LEAST_BYTES, 4 * len(self._block) if in_order else 0))
        start = self._position - self._position % _LEAST_BYTES
        wanted = min(wanted, self._size - start)
        try:
            with _translate_errors(self._url):
                self._file.seek(start)
                block = self._file.read(wanted)
        except FileNotFoundError:
            raise make_replaced_error(self._url) from None
        except PermissionError:
            raise Unreachable(f"Access to {self._url} is denied. Check the credentials.") from None
        if len(block) != wanted:
            raise Unreachable(f"Only a part of {self._url} arrived. Run it again.")
        self._start, self._block = start, block


def _get_driver(url: str) -> tuple[Any, str]:
    """The file system and the path within it. It caches no listing, since logs keep coming."""
    scheme, _, place = url.partition("://")
    try:
        fsspec.get_filesystem_class(scheme)
    except ValueError:
        raise Unreachable(f"{url}: fsspec has no driver for {scheme}://.") from None
    except ImportError as error:
        if extra := _EXTRAS.get(scheme):
            advice = f"needs the extra: pip install 'rlgroup-frames[{extra}]'"
            raise Unreachable(f"{url} {advice}") from None
        raise Unreachable(f"{url} needs a driver. {error}") from None
    login = SECRETS.logins.get(get_origin(url), "")
    options: dict[str, Any] = {"use_listings_cache": False}
    if login and _EXTRAS.get(scheme) == "s3":
        key, _, secret = login.removesuffix("@").partition(":")
        login, options = "", options | {"key": unquote(key), "secret": unquote(secret)}
    if query := SECRETS.queries.get(url, ""):
        options["encoded"] = True  # re-encoding would break the signature
    with _translate_errors(url):
        system, path = fsspec.url_to_fs(f"{scheme}://{login}{place}{query}", **options)
    return system, path


@contextmanager
def _translate_errors(url: str) -> Iterator[None]:
    """Convert the drivers' exceptions to ours, without their text, which may quote credentials."""
    try:
        yield
    except Exception as error:
        cause: BaseException = error
        if get_scheme(url) in WEB:
            cause = error.__cause__ or error  # this driver reports any failure as a missing file
        status = getattr(cause, "status", None) or getattr(cause, "code", None)
        if isinstance(cause, FileNotFoundError) or status == 404:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url) from None
        if isinstance(cause, PermissionError) or status in (401, 403):
            raise PermissionError(errno.EACCES, "access is denied", url) from None
        if type(cause).__name__ == "FileExpired":
            raise make_replaced_error(url) from None
        kind = type(cause.__cause__ or cause).__name__
        raise Unreachable(f"{url} cannot be reached ({kind}). {_CREDENTIALS}") from None
