"""Publish an audit's files all at once, after every one of them has been written."""

import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import polars as pl

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._store.folder import Store, link
from rlgroup_frames._store.manifest import Manifest
from rlgroup_frames._store.writing import write_parquet

# This file exists only while all other published files are complete.
RESULT = "audit.json"
REPORT = "report.html"
# The last audit's findings, as Parquet. Written last, so a kill cannot lose an alarm.
SEEN = "_store/seen.bin"
# How the files in a table's folder are named.
_is_table_file = re.compile(r"\d{6}\.parquet").fullmatch


class Staging:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._staged: dict[str, Path] = {}
        # For each published folder, a test of whether a file name is one that we write.
        self._is_ours: dict[str, Callable[[str], object]] = {}

    def add(self, name: str, content: bytes | pl.DataFrame | pl.LazyFrame) -> None:
        path = self._staged[name] = self._store.scratch()
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            write_parquet(content, path)

    def add_folder(
        self,
        name: str,
        files: Sequence[tuple[str, Path]],
        is_ours: Callable[[str], object] = _is_table_file,
    ) -> None:
        """Stage a folder of links to store files. Publishing replaces only our own files in it."""
        self._is_ours[name] = is_ours
        folder = self._staged[name] = self._store.scratch()
        folder.mkdir()
        for inner, source in files:
            link(source, folder / inner)

    def publish(self, manifest: Manifest) -> None:
        store = self._store
        for name, staged in self._staged.items():
            for path in self._find_user_files(name):
                if not staged.is_dir() or (staged / path.name).exists():
                    raise RlgroupError(f"{path} is in the way of the audit's results. Move it.")
        for name in (RESULT, REPORT):
            (store.path / name).unlink(missing_ok=True)
        store.commit(manifest)
        for name in sorted(self._staged, key=lambda name: (name == SEEN, name == RESULT)):
            target, old = store.path / name, store.scratch()
            if user_files := self._find_user_files(name):
                _refill(target, self._staged[name], user_files)
                continue
            if target.is_dir():
                target.replace(old)
            elif self._staged[name].is_dir():
                target.unlink(missing_ok=True)
            self._staged[name].replace(target)
            shutil.rmtree(old, ignore_errors=True)

    def _find_user_files(self, name: str) -> set[Path]:
        """What the user has put into a published folder."""
        target, is_ours = self._store.path / name, self._is_ours.get(name, _is_table_file)
        inside = target.iterdir() if target.is_dir() else ()
        return {path for path in inside if path.is_dir() or not is_ours(path.name)}


def _refill(folder: Path, staged: Path, user_files: set[Path]) -> None:
    """Replace our files one by one. The user's files never move, so a kill cannot lose them."""
    for path in set(folder.iterdir()) - user_files:
        path.unlink()
    for path in list(staged.iterdir()):
        path.replace(folder / path.name)
