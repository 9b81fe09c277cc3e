"""Write a file that the user named, and replace only what we wrote there before.

A hidden receipt beside the file holds its digest. A file that was edited since is not replaced.
"""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._io.files import hash_range

_HEAD_BYTES = 256


@contextmanager
def replacing(path: Path, *, mark: bytes = b"") -> Iterator[Path]:
    """Yield a scratch file, which then takes the place of `path`.

    If this type of file always has certain bytes of ours near its start, give them as `mark`. It
    then needs no receipt.
    """
    try:
        if path.is_char_device() or path.is_fifo():  # such as /dev/stdout
            yield path
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as folder:
            yield (scratch := Path(folder, path.name))
            if not target.is_file() or _hash_file(target) != _hash_file(scratch):
                refuse_foreign(path, mark=mark)
            if target.exists():
                shutil.copymode(target, scratch)
            scratch.replace(target)
        if not mark:
            _locate_receipt(target).unlink(missing_ok=True)
            _locate_receipt(target).write_bytes(_hash_file(target))
    except OSError as error:
        raise RlgroupError(f"Could not write {path}: {error.strerror or error}.") from None


def refuse_foreign(path: Path, *, mark: bytes = b"") -> None:
    """Raise if writing to `path` would destroy something that we did not write."""
    if path.is_dir():
        raise RlgroupError(f"{path} is a folder. Name a file to write.")
    if not path.is_file() or not path.stat().st_size:
        return
    if mark:
        with path.open("rb") as file:
            is_ours = mark in file.read(_HEAD_BYTES)
    else:
        receipt = _locate_receipt(path.resolve())
        is_ours = receipt.is_file() and receipt.read_bytes() == _hash_file(path)
    if not is_ours:
        raise RlgroupError(
            f"{path} was not written by rlgroup, or was edited since, so it was left untouched. "
            "Remove it, or write to another file."
        )


def _locate_receipt(path: Path) -> Path:
    return path.with_name(f".{path.name}.rlgroup")


def _hash_file(path: Path) -> bytes:
    return hash_range(str(path), 0, path.stat().st_size).encode()
