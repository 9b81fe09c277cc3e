"""A store's folder. Whatever appears in it is written aside first and then renamed."""

import atexit
import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec
import polars as pl

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._store import manifest as manifests
from rlgroup_frames._store.manifest import Manifest

_INNER = {"lock", "tmp", "parts", "derived", "seen.bin"}


@dataclass(frozen=True)
class Store:
    path: Path

    @classmethod
    def temporary(cls) -> "Store":
        """A store that lasts as long as this process."""
        path = Path(tempfile.mkdtemp(prefix="rlgroup-"))
        atexit.register(shutil.rmtree, path, ignore_errors=True)
        store = cls(path)
        store._prepare()
        return store

    @property
    def inner(self) -> Path:
        return self.path / "_store"

    def part(self, name: str, table: str) -> Path:
        # Parquet under another suffix, so that a search for *.parquet finds each row once.
        return self.inner / "parts" / f"{name}.{table}"

    def derived(self, name: str) -> Path:
        return self.inner / "derived" / name

    def scratch(self) -> Path:
        return self.inner / "tmp" / os.urandom(12).hex()

    @property
    def seen(self) -> Path:
        """What the last audit found, as Parquet."""
        return self.inner / "seen.bin"

    def manifest(self) -> Manifest:
        return manifests.load(self.path) if manifests.is_store(self.path) else Manifest()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the lock. A folder that is no store, or a newer one, is refused untouched."""
        from filelock import FileLock, Timeout

        self._refuse_foreign()
        self.inner.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.inner / "lock")
        try:
            lock.acquire(timeout=2)
        except Timeout:
            print(f"Waiting for another audit of {self.path}", file=sys.stderr)
            lock.acquire()
        try:
            shutil.rmtree(self.inner / "tmp", ignore_errors=True)
            self._prepare()
            if not manifests.is_store(self.path):
                self.commit(Manifest())
            yield
        except BaseException:
            # Give back the space of unfinished work: the disk may be full.
            shutil.rmtree(self.inner / "tmp", ignore_errors=True)
            if manifests.is_store(self.path):
                self._remove("parts", self.manifest().parts())
            raise
        finally:
            lock.release()

    def commit(self, manifest: Manifest) -> None:
        self.write(self.path / manifests.NAME, msgspec.json.encode(manifest))

    def write(self, target: Path, content: bytes | pl.DataFrame) -> None:
        scratch = self.scratch()
        if isinstance(content, bytes):
            scratch.write_bytes(content)
        else:
            write_parquet(content, scratch)
        scratch.replace(target)

    def publish(self, name: str, files: dict[str, Path | pl.DataFrame]) -> None:
        """Replace a folder of Parquet files, so that old and new ones are never seen together."""
        fresh, old, target = self.scratch(), self.scratch(), self.path / name
        fresh.mkdir()
        for file, content in files.items():
            if isinstance(content, Path):
                link(content, fresh / file)
            else:
                write_parquet(content, fresh / file)
        if target.exists():
            target.replace(old)
        fresh.replace(target)
        shutil.rmtree(old, ignore_errors=True)

    def sweep(self, manifest: Manifest, derived: Iterable[str]) -> None:
        """Remove what the manifest no longer needs."""
        self._remove("parts", manifest.parts())
        self._remove("derived", set(derived))

    def _remove(self, folder: str, kept: set[str]) -> None:
        for path in (self.inner / folder).glob("*"):
            if path.stem not in kept:
                # A half-removed partition must not pass for a finished one.
                shutil.rmtree(path.replace(self.scratch())) if path.is_dir() else path.unlink()

    def _prepare(self) -> None:
        for name in ("tmp", "parts", "derived"):
            (self.inner / name).mkdir(parents=True, exist_ok=True)

    def _refuse_foreign(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise RlgroupError(f"{self.path} is a file. Give --out a new or empty folder.")
        names = set(os.listdir(self.path)) if self.path.exists() else set()
        if manifests.is_store(self.path):
            self.manifest()
        elif names - {"_store"} or (names and set(os.listdir(self.inner)) - _INNER):
            raise RlgroupError(
                f"{self.path} holds other files and is not a store, so it was left untouched. "
                "Give --out a new or empty folder."
            )


def write_parquet(frame: pl.DataFrame, path: Path) -> None:
    try:
        frame.write_parquet(path, compression="lz4", statistics=False)
    except (pl.exceptions.PolarsError, OSError):
        # Polars may call a full disk a "transport error". A write of our own gets the real one.
        with path.open("ab") as file:
            file.write(bytes(1 << 20))
        raise


def link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise
        shutil.copyfile(source, target)
