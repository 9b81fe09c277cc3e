"""Find the files behind paths, folders, globs and URLs."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from pathlib import Path

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._formats.places import PACKED
from rlgroup_frames._ingest.find_remote import list_remote_matches
from rlgroup_frames._io.files import File, get_file_system
from rlgroup_frames._io.remote import make_replaced_error, report_unreachable
from rlgroup_frames._io.urls import is_url
from rlgroup_frames._store.folder import is_store

_ROTATED = r"[.\-](?P<rotation>\d[\d\-_]*)"
LOG_NAME = re.compile(
    rf"\.(jsonl|ndjson|json|parquet|pq|arrows?|ipc|feather|csv|tsv|pt|eval)"
    rf"(?P<after>({_ROTATED})?({PACKED})?)$",
    re.IGNORECASE,
)
# The hidden folders in which a trainer keeps its logs.
_HIDDEN_LOGS = {".art"}


@report_unreachable()
def find(paths: Iterable[str | os.PathLike[str]]) -> dict[File, bool]:
    """Each file once, in log order. True if the user named it, and not just its folder."""
    found: dict[File, bool] = {}
    for given in (os.fspath(path) for path in paths):
        try:
            for file, named in (
                list_remote_matches(given, _is_wanted) if is_url(given) else _list_matches(given)
            ):
                found[file] = named or found.get(file, False)
        except FileNotFoundError as error:
            raise RlgroupError(f"{error.filename} does not exist.") from None
        except OSError as error:
            raise RlgroupError(f"{error.filename} cannot be listed: {error.strerror}.") from None
    ordered = sorted(found, key=lambda file: log_order(file.path))
    links = {file.path for file in ordered if os.path.islink(file.path)}
    # Thousands of files may share a folder, which is resolved once.
    real_folder, unique = cache(os.path.realpath), dict[str, File]()
    for file in sorted(ordered, key=lambda file: file.path in links):
        folder, name = os.path.split(file.path)
        real = (
            os.path.realpath(file.path)
            if file.path in links
            else os.path.join(real_folder(folder), name)
        )
        unique.setdefault(real, file)
    kept = set(unique.values())
    return {file: found[file] for file in ordered if file in kept}


def refuse_replaced(paths: Iterable[str | os.PathLike[str]], read: list[File]) -> None:
    """Raise if a remote file changed while it was read, since its ranges may then not match."""
    now = {file.path: file for file in find(path for path in paths if is_url(os.fspath(path)))}
    for old in (file for file in read if is_url(file.path)):
        new = now.get(old.path)
        if new is None or new.size != old.size or (old.stamp and new.stamp != old.stamp):
            raise make_replaced_error(old.path)


@lru_cache(maxsize=1 << 16)
def log_order(path: str) -> tuple[str, int, int, str]:
    """A sort key: `2.jsonl` precedes `10.jsonl`, and a rotated log precedes the live one."""
    name, age, packed = path, 0, 0
    if ending := LOG_NAME.search(path):
        name, packed = path[: ending.start("after")], len(ending["after"])
        if ending["rotation"]:
            number = int(re.sub(r"\D", "", ending["rotation"]))
            # A higher count is older, and a higher date is newer.
            age = number if number < 10**6 else 10**20 - number
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), -age, -packed, path


def strip_rotation(path: str) -> str:
    """The path that a log had before it was rotated.

    >>> strip_rotation("train.jsonl.2.gz"), strip_rotation("train.jsonl.gz")
    ('train.jsonl', 'train.jsonl.gz')
    """
    ending = LOG_NAME.search(path)
    return path[: ending.start("after")] if ending and ending["rotation"] else path


def _list_matches(given: str) -> Iterator[tuple[File, bool]]:
    files, path = get_file_system(given), os.path.abspath(os.path.expanduser(given))
    literal = files.exists(path)
    matches = [path] if literal else glob.glob(path, recursive=True)
    if not matches:
        cause = "matches no file" if glob.has_magic(given) else "does not exist"
        raise RlgroupError(f"{given} {cause}.")
    for match in matches:
        if not literal and any(map(is_store, Path(match).parents)):
            continue
        details = files.info(match)
        if details["type"] == "directory":
            yield from ((file, False) for file in _walk(match, set()))
        elif details["type"] == "file":
            yield File.listed(match, details), True
        else:
            raise RlgroupError(f"{given} is not a regular file. Save its content to a file first.")


def _walk(folder: str, visited: set[str]) -> Iterator[File]:
    """Links are followed, each folder is visited once, and stores and hidden names are left out."""
    real = os.path.realpath(folder)
    if real in visited or is_store(Path(folder)):
        return
    visited.add(real)
    try:
        entries = get_file_system(folder).ls(folder, detail=True)
    except FileNotFoundError:
        return
    for details in sorted(entries, key=lambda entry: (entry.get("islink", False), entry["name"])):
        name = details["name"].rpartition("/")[2]
        path = f"{folder.rstrip('/')}/{name}"
        if details.get("islink") and os.path.exists(path):
            details = get_file_system(path).info(os.path.realpath(path))
        if not _is_wanted(name, details["type"]):
            continue
        if details["type"] == "file":
            yield File.listed(path, details)
        elif details["type"] == "directory":
            yield from _walk(path, visited)


def _is_wanted(name: str, kind: str) -> bool:
    hidden = name.startswith(".") or (kind == "directory" and name.startswith("__"))
    return not hidden or name in _HIDDEN_LOGS
