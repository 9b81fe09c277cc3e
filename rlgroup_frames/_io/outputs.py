"""Write a file that the user named, and replace only what we wrote there before.

A hidden receipt beside the file holds its digest, so a file that was edited since is not ours.
"""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._io.files import digest

_HEAD_BYTES = 256


@contextmanager
def replacing(path: Path, *, mark: bytes = b"") -> Iterator[Path]:
    """Yield a scratch file, which then takes the place of `path`.

    A kind of file that names us near its start gives those bytes as `mark`, and needs no receipt.
    """
    try:
        if path.is_char_device() or path.is_fifo():  # such as /dev/stdout
            yield path
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as folder:
            yield (scratch := Path(folder, path.name))
            if not target.is_file() or _digest(target) != _digest(scratch):
                refuse_foreign(path, mark=mark)
            if target.exists():
                shutil.copymode(target, scratch)
            scratch.replace(target)
        if not mark:
            _receipt(target).unlink(missing_ok=True)
            _receipt(target).write_bytes(_digest(target))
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
        receipt = _receipt(path.resolve())
        is_ours = receipt.is_file() and receipt.read_bytes() == _digest(path)
    if not is_ours:
        raise RlgroupError(
            f"{path} exists and is not as rlgroup wrote it, so it was left untouched. Remove it, "
            "or write to another file."
        )


def _receipt(path: Path) -> Path:
    return path.with_name(f".{path.name}.rlgroup")


def _digest(path: Path) -> bytes:
    return digest(str(path), 0, path.stat().st_size).encode()
