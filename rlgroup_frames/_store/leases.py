"""Keep a store's files in place for as long as something may read them."""

import os
import sys
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import polars as pl


class Lease:
    """Keeps files from being deleted until nothing refers to it, not even a LazyFrame."""

    def at_end(self, action: Callable[..., object], *arguments: Any, **options: Any) -> None:
        weakref.finalize(self, action, *arguments, **options)

    def read(self, manifest: Path) -> bytes:
        """Read a manifest, and hold a shared lock on it so that audits keep its files."""
        while True:
            file = manifest.open("rb")
            self.at_end(file.close)
            with suppress(OSError):  # a file system without locks can still be read
                _lock(file, shared=True)
            if os.path.samestat(os.fstat(file.fileno()), manifest.stat()):
                return file.read()

    def scan(self, files: Sequence[Path]) -> pl.LazyFrame:
        # Local files need no credentials. But the query plan keeps a reference to the provider, and
        # so to this lease. That keeps `rf.read(logs).rollouts` working after its Run is gone.
        return pl.scan_parquet(list(files), glob=False, credential_provider=self._no_credentials)

    def _no_credentials(self) -> tuple[dict[str, str], None]:
        return {}, None


def is_leased(manifest: Path) -> bool:
    with manifest.open("rb+") as file:
        try:
            _lock(file, shared=False)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def _lock(file: IO[bytes], *, shared: bool) -> None:
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX | fcntl.LOCK_NB)
