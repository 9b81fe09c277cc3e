"""A store's folder. Every file in it is written under a temporary name and then renamed."""

import errno
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._io.files import hash_range
from rlgroup_frames._io.urls import to_local_path
from rlgroup_frames._store import migrations
from rlgroup_frames._store.leases import Lease, is_leased
from rlgroup_frames._store.manifest import KIND, Manifest, Seal
from rlgroup_frames._store.writing import write_parquet, write_rows

_MANIFEST = "manifest.json"
_FOLDERS = ("tmp", "parts", "derived", "retired")


def is_store(folder: Path) -> bool:
    try:
        with (folder / _MANIFEST).open("rb") as file:
            return KIND.encode() in file.read(4096) or (folder / "_store").is_dir()
    except OSError:
        return False


@dataclass(frozen=True)
class Store:
    path: Path
    # Whether the rollouts that are written from now on are compressed.
    compress: bool = field(default=False, compare=False)

    @classmethod
    def temporary(cls, lease: Lease, *, compress: bool = False) -> "Store":
        """A store that is deleted along with the lease."""
        store = cls(Path(tempfile.mkdtemp(prefix="rlgroup-")), compress)
        lease.at_end(shutil.rmtree, store.path, ignore_errors=True)
        store._make_folders()
        return store

    @classmethod
    def at(cls, out: str | os.PathLike[str]) -> "Store":
        """The store in the folder that a user named."""
        return cls(to_local_path(out).expanduser().absolute())

    @property
    def inner(self) -> Path:
        return self.path / "_store"

    def scratch(self) -> Path:
        return self.inner / "tmp" / os.urandom(12).hex()

    def manifest(self, lease: Lease | None = None) -> Manifest:
        """The manifest. No audit removes the files that it names while `lease` lasts."""
        if not is_store(self.path):
            return Manifest()
        path = self.path / _MANIFEST
        return migrations.decode_manifest(
            lease.read(path) if lease else path.read_bytes(), self.path
        )

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Hold the store's write lock. On failure, files that were not committed are removed."""
        from filelock import FileLock, Timeout

        self.refuse_foreign()
        is_new = not self.path.exists()
        self.inner.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.inner / "lock")
        try:
            lock.acquire(timeout=2)
        except Timeout:
            print(f"Waiting for another audit of {self.path}", file=sys.stderr)
            lock.acquire()
        before = set(self.inner.glob("*/*"))
        try:
            self._make_folders()
            if not is_store(self.path):
                self.commit(Manifest())
            yield
            self._sweep()
        except BaseException:
            shutil.rmtree(self.inner / "tmp", ignore_errors=True)
            manifest = self.manifest()
            committed = manifest.files()
            for path in set(self.inner.glob("*/*")) - before:
                if self._relative_name(path) not in committed:
                    path.unlink(missing_ok=True)
            if is_new and not manifest.logs:
                shutil.rmtree(self.path, ignore_errors=True)
            raise
        finally:
            lock.release()

    def commit(self, manifest: Manifest) -> None:
        """Replace the manifest. The old one stays in `retired/`, as a reader may still use it."""
        with suppress(OSError):
            os.link(self.path / _MANIFEST, self.inner / "retired" / os.urandom(12).hex())
        scratch = self.scratch()
        scratch.write_bytes(migrations.encode_manifest(manifest))
        scratch.replace(self.path / _MANIFEST)

    def write(self, name: str, frame: pl.DataFrame) -> Seal:
        """Write a table below `_store/`."""
        if "response" in frame.columns:
            return self.write_part(name, frame)
        write_parquet(frame, scratch := self.scratch(), "zstd" if self.compress else "lz4")
        scratch.replace(self.inner / name)
        return self.seal(name)

    def write_part(self, name: str, frame: pl.DataFrame) -> Seal:
        """Write a table that may hold much text, such as rollouts, below `_store/`."""
        content = write_rows(frame, scratch := self.scratch(), compress=self.compress)
        status = scratch.replace(self.inner / name).stat()
        return Seal(status.st_size, status.st_mtime_ns, content)

    def seal(self, name: str) -> Seal:
        status = (self.inner / name).stat()
        content = hash_range(str(self.inner / name), 0, status.st_size)
        return Seal(status.st_size, status.st_mtime_ns, content)

    def is_intact(self, name: str, seal: Seal | None, *, trust_times: bool = False) -> bool:
        """Whether a file below `_store/` is unchanged since it was written."""
        try:
            status = (self.inner / name).stat()
            if seal is None:  # format 1 has no seals
                pl.read_parquet_schema(self.inner / name)
                return True
            if trust_times and (status.st_size, status.st_mtime_ns) == (seal.size, seal.modified):
                return True
            return self.seal(name).digest == seal.digest
        except (FileNotFoundError, pl.exceptions.PolarsError):
            return False

    def _sweep(self) -> None:
        """Remove what neither the manifest nor a reader needs."""
        needed = self.manifest().files()
        for path in (self.inner / "retired").iterdir():
            if is_leased(path):
                needed |= migrations.decode_manifest(path.read_bytes(), self.path).files()
                needed.add(self._relative_name(path))
        for path in self.inner.glob("*/*"):
            if self._relative_name(path) in needed:
                continue
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    @staticmethod
    def _relative_name(path: Path) -> str:
        return f"{path.parent.name}/{path.name}"

    def _make_folders(self) -> None:
        for name in _FOLDERS:
            (self.inner / name).mkdir(parents=True, exist_ok=True)

    def refuse_foreign(self) -> None:
        """Raise if the folder holds something other than a store that this version can read."""
        if self.path.exists() and not self.path.is_dir():
            raise RlgroupError(f"{self.path} is a file. Give --out a new or empty folder.")
        names = set(os.listdir(self.path)) if self.path.exists() else set()
        if is_store(self.path):
            self.manifest()
        elif names - {"_store"} or (names and set(os.listdir(self.inner)) - {"lock", *_FOLDERS}):
            raise RlgroupError(
                f"{self.path} holds other files and is not a store, so it was left untouched. "
                "Give --out a new or empty folder."
            )


def link(source: Path, target: Path) -> None:
    """Hard-link a file, or copy it where the file system has no hard links."""
    try:
        os.link(source, target)
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise
        shutil.copy2(source, target)
