"""Read the trainer's own curves, such as entropy by step, from the files that it logs."""

import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import IO, Any

from rlgroup_frames._formats.base import Format
from rlgroup_frames._formats.guessing.fields import match_names
from rlgroup_frames._formats.guessing.table import has_identity
from rlgroup_frames._io import read_records
from rlgroup_frames._io.columnar import expand_batches
from rlgroup_frames._io.containers import sniff
from rlgroup_frames._io.delimited import Cells, convert_cells
from rlgroup_frames._io.json_lines import Cursor
from rlgroup_frames._io.records import Record, Unreadable

# A logged run id or None, the step, the name and the value.
Point = tuple[str | None, int, str, float]

# Files beside a run that are searched for curves, even if the user gave only its rollouts.
USUAL_NAME = re.compile(r"metric|scalars|history|^logging\.jsonl$|^trainer_state\.json$|tfevents")
CONSOLE_NAME = re.compile(r"\.(log|out|txt)$", re.IGNORECASE)
# ms-swift writes the second as "12/300", and Weights & Biases exports `_step`.
_STEPS = ["global_step", "global_step/max_steps", "training/global_step", "train/global_step"]
_STEPS += ["step", "_step", "iteration", "iter"]
_CONSOLE_LINE = re.compile(r"\bstep:(\d{1,12})((?: - [^:]+:\S+)+)")
_CONSOLE_PAIR = re.compile(r" - ([^:]+):(?:np\.\w+\()?(-?(?:nan|inf|[\d.]+(?:e[+-]?\d+)?))")
_COLORS = re.compile(r"\x1b\[[0-9;]*m")
# Stop reading a file if this many of its first records hold no curve.
_PATIENCE = 20
# A record with one of these lists describes a sequence, not a step.
_PER_TOKEN = ("token_ids", "input_ids", "loss_mask")
# slime logs this tag by rollout step, but its `train/` curves by optimizer update. Those curves get
# the step at which this tag was last seen.
_SLIME_BATCH = "rollout/raw_reward"


class NeedsExtra(Unreadable):
    """The file holds curves, but the library that reads them is not installed."""


def read_points(file: IO[bytes], path: PurePath) -> Iterator[Point]:
    """The points of a file's curves, if it has any. A later point replaces an earlier one."""
    if "tfevents" in path.name:
        return _read_tensorboard(file)
    if CONSOLE_NAME.search(path.name):
        return _read_console(file)
    container = sniff(file, path)
    file.seek(0)
    if container.kind in ("pickle", "eval"):
        return iter(())
    found = expand_batches(read_records(file, container, Format.decoder, Cursor()))
    return _read_table(record for _, record in found)


def is_curves(sample: list[Record]) -> bool:
    """Whether records that have a reward are means by step, and not rollouts."""
    steps = [_find_step(record) for record in sample]
    varied = len(set(steps)) == len(steps) > 2 and None not in steps
    return varied and not has_identity(sample[0]) and len({p[2] for p in _read_table(sample)}) > 1


def _read_table(found: Iterable[Any]) -> Iterator[Point]:
    has_points = False
    for number, record in enumerate(found):
        if not has_points and number > _PATIENCE:
            return
        if not isinstance(record, dict):
            continue
        if isinstance(history := record.get("log_history"), list):
            yield from _read_table(history)
        elif (step := _find_step(record)) is not None:
            if not has_points and _is_rollout(record):
                return
            for point in _read_record(
                convert_cells(record) if isinstance(record, Cells) else record, step
            ):
                has_points = True
                yield point


def _is_rollout(record: Record) -> bool:
    has_tokens = any(isinstance(record.get(name), list) for name in _PER_TOKEN)
    return has_tokens or has_identity({k: v for k, v in record.items() if v})


def _read_record(record: Record, step: int) -> Iterator[Point]:
    run = next((record[n] for n in match_names(record, ["run_id", "run"]) if record[n]), None)
    run = None if run is None else str(run)
    names = match_names(record, ["name", "tag", "metric", "key"])
    values = match_names(record, ["value"])
    if names and values:
        record = {str(record[names[0]]): record[values[0]]}
    # verl's file logger nests its scalars in `data`.
    for holder in ("data", "metrics"):
        record = record | record[holder] if isinstance(record.get(holder), dict) else record
    others = set(match_names(record, [*_STEPS, "run_id", "run"]))
    for name, value in record.items():
        if name not in others and (number := _to_float(value)) is not None:
            yield run, step, str(name), number


def _find_step(record: Record) -> int | None:
    for name in match_names(record, _STEPS):
        if found := re.fullmatch(r"(\d{1,12})(\.0*|\s*/\s*\d+)?", str(record[name]).strip()):
            return int(found[1])
    return None


def _to_float(value: Any) -> float | None:
    """Some versions of ms-swift and of Transformers log numbers as text."""
    try:
        return None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _read_console(file: IO[bytes]) -> Iterator[Point]:
    """verl prints `step:3 - actor/entropy:0.5 - ...`, and Ray puts a prefix before it."""
    for line in (raw.decode(errors="replace") for raw in file if b"step:" in raw):
        if found := _CONSOLE_LINE.search(_COLORS.sub("", line)):
            # An incomplete last line may end in the middle of a number.
            pairs = _CONSOLE_PAIR.findall(found[2])
            for name, text in pairs if line.endswith("\n") else pairs[:-1]:
                if (number := _to_float(text)) is not None:
                    yield None, int(found[1]), name, number


def _read_tensorboard(file: IO[bytes]) -> Iterator[Point]:
    try:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise NeedsExtra("its curves need `pip install 'rlgroup-frames[tensorboard]'`") from None
    # The library takes only a path, and no open file.
    with tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        copy.flush()
        batch = None
        for event in EventFileLoader(copy.name).Load():
            for value in event.summary.value:
                array = make_ndarray(value.tensor) if value.HasField("tensor") else None
                if array is not None and array.size == 1 and array.dtype.kind in "fiu":
                    batch = event.step if value.tag == _SLIME_BATCH else batch
                    is_update = value.tag.startswith("train/")
                    step = batch if is_update and batch is not None else event.step
                    yield None, step, value.tag, float(array.item())
