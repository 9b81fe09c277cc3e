"""Where a hook writes: a folder `launchN` for each job, with a file per split and process."""

import mmap
import re
from pathlib import Path

_LAUNCH = re.compile(r"launch([1-9][0-9]*)")
_OPENING = re.compile(rb'\{"step":([0-9]+),"split":"(train|validation)"')


def find_last_launch(out: Path) -> Path | None:
    numbers = _list_launches(out)
    return out / f"launch{max(numbers)}" if numbers else None


def choose_launch(out: Path, step: int, split: str) -> tuple[Path, bool]:
    """The folder for a job that begins with this batch, and whether the folder is new.

    A job that continues where the last one ended uses the same folder. Any other job gets a new
    folder, and so is a separate run. That way no step mixes the rollouts of two jobs.
    """
    if last := find_last_launch(out):
        ends = [_read_last_batch(path) for path in last.glob("*_rank*.jsonl")]
        # Within a step, "train" comes before "validation".
        if ends and all(end is not None and end < (step, split) for end in ends):
            return last, False
    return out / f"launch{max(_list_launches(out), default=0) + 1}", True


def _list_launches(out: Path) -> list[int]:
    return [int(name[1]) for path in out.glob("launch*") if (name := _LAUNCH.fullmatch(path.name))]


def _read_last_batch(path: Path) -> tuple[int, str] | None:
    """The step and split of a file's last line. None if the line is incomplete or not ours."""
    if not path.stat().st_size:
        return None
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        start = text.rfind(b"\n", 0, len(text) - 1) + 1
        opening = _OPENING.match(text[start : start + 100])
        is_whole = text[-1:] == b"\n"
    return (int(opening[1]), opening[2].decode()) if opening and is_whole else None
