"""Find the files behind a URL, which may name a file, a folder or a glob.

fsspec's `glob` and `walk` are not used: they silently skip a folder that they fail to list.
"""

import glob
from collections.abc import Callable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._io import remote
from rlgroup_frames._io.files import File
from rlgroup_frames._io.urls import WEB, get_origin, get_scheme

Details = dict[str, Any]
# Whether to take a file or enter a folder, given its name and its type.
Wanted = Callable[[str, str], bool]
_STORE = {"manifest.json", "_store"}


def list_remote_matches(url: str, wanted: Wanted) -> Iterator[tuple[File, bool]]:
    """Each file, and whether the user named it and not just its folder."""
    is_glob = glob.has_magic(url.removeprefix(get_origin(url))) and get_scheme(url) not in WEB
    try:
        matches = [(url, remote.fetch_details(url))]
    except (FileNotFoundError, PermissionError):
        if not is_glob:
            raise
        parts = url.split("/")
        fixed = next(n for n in range(3, len(parts)) if glob.has_magic(parts[n]))
        matches = list(_glob("/".join(parts[:fixed]), parts[fixed:]))
    if not matches:
        raise RlgroupError(f"{url} matches no file.")
    for match, details in matches:
        if details["type"] != "directory":
            yield File.of_object(match, details), True
            continue
        if not is_glob and remote.list_folder(match).keys() >= _STORE:
            raise RlgroupError(f"{url} is a store. Copy it to a local folder to read it.")
        yield from ((file, False) for file in _walk(match, wanted))


def _list_entries(folder: str) -> list[tuple[str, Details]]:
    """The names in a folder, with their details. A store counts as empty."""
    found = {}
    with suppress(FileNotFoundError):
        found = remote.list_folder(folder)
    if found.keys() >= _STORE:
        return []
    return [(name, details) for name in sorted(found) for details in found[name]]


def _walk(folder: str, wanted: Wanted) -> Iterator[File]:
    for name, details in _list_entries(folder):
        if details["type"] == "file" and wanted(name, "file"):
            yield File.of_object(f"{folder}/{name}", details)
        elif details["type"] == "directory" and wanted(name, "directory"):
            yield from _walk(f"{folder}/{name}", wanted)


def _glob(folder: str, patterns: list[str]) -> Iterator[tuple[str, Details]]:
    """As on a disk, `**` matches any number of folders, and no wildcard matches a leading dot."""
    first, *rest = patterns
    if first == "**":
        yield from _glob(folder, rest) if rest else [(folder, {"type": "directory"})]
    for name, details in _list_entries(folder):
        if not fnmatchcase(name, first) or (name.startswith(".") and not first.startswith(".")):
            continue
        if not rest:
            yield f"{folder}/{name}", details
        elif details["type"] == "directory":
            yield from _glob(f"{folder}/{name}", patterns if first == "**" else rest)
