"""The trainer's own curves: scalars by step, in the layouts that trainers log them in."""

import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import PurePath
from typing import IO, Any

from rlgroup_frames._formats.base import Format
from rlgroup_frames._formats.guessing.fields import candidates
from rlgroup_frames._formats.guessing.table import has_identity
from rlgroup_frames._io import records
from rlgroup_frames._io.columnar import one_by_one
from rlgroup_frames._io.containers import sniff
from rlgroup_frames._io.delimited import Cells, typed
from rlgroup_frames._io.json_lines import Cursor
from rlgroup_frames._io.records import Record, Unreadable

# A logged run id or None, the step, the name and the value.
Point = tuple[str | None, int, str, float]

# Files that are worth a look beside a run, even if the user gave only its rollouts.
USUAL_NAME = re.compile(r"metric|scalars|history|^logging\.jsonl$|^trainer_state\.json$|tfevents")
CONSOLE_NAME = re.compile(r"\.(log|out|txt)$", re.IGNORECASE)
# ms-swift writes the second as "12/300", and Weights & Biases exports `_step`.
_STEPS = ["global_step", "global_step/max_steps", "training/global_step", "train/global_step"]
_STEPS += ["step", "_step", "iteration", "iter"]
_CONSOLE_LINE = re.compile(r"\bstep:(\d{1,12})((?: - [^:]+:\S+)+)")
_CONSOLE_PAIR = re.compile(r" - ([^:]+):(?:np\.\w+\()?(-?(?:nan|inf|[\d.]+(?:e[+-]?\d+)?))")
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
# A file is given up if this many of its first records show no curve.
_PATIENCE = 20
# A record with one of these lists describes a sequence, and no step.
_PER_TOKEN = ("token_ids", "input_ids", "loss_mask")
# slime logs this under the dump's step, and then `train/` curves under a count of updates.
_SLIME_BATCH = "rollout/raw_reward"


class NeedsExtra(Unreadable):
    """It holds curves, and a library for them is not installed."""


def points_in(file: IO[bytes], path: PurePath) -> Iterator[Point]:
    """Nothing for a file that holds no curves. A later point replaces an earlier one."""
    if "tfevents" in path.name:
        return _tensorboard(file)
    if CONSOLE_NAME.search(path.name):
        return _console(file)
    container = sniff(file, path)
    file.seek(0)
    if container.kind in ("pickle", "eval"):
        return iter(())
    found = one_by_one(records(file, container, Format.decoder, Cursor()))
    return _table(record for _, record in found)


def is_curves(sample: list[Record]) -> bool:
    """Whether records that have a reward are means by step, and not rollouts."""
    steps = [_step(record) for record in sample]
    varied = len(set(steps)) == len(steps) > 2 and None not in steps
    return varied and not has_identity(sample[0]) and len({p[2] for p in _table(sample)}) > 1


def _table(found: Iterable[Any]) -> Iterator[Point]:
    has_shown = False
    for number, record in enumerate(found):
        if not has_shown and number > _PATIENCE:
            return
        if not isinstance(record, dict):
            continue
        if isinstance(history := record.get("log_history"), list):
            yield from _table(history)
        elif (step := _step(record)) is not None:
            if not has_shown and _is_of_a_rollout(record):
                return
            for point in _points(typed(record) if isinstance(record, Cells) else record, step):
                has_shown = True
                yield point


def _is_of_a_rollout(record: Record) -> bool:
    has_tokens = any(isinstance(record.get(name), list) for name in _PER_TOKEN)
    return has_tokens or has_identity({k: v for k, v in record.items() if v})


def _points(record: Record, step: int) -> Iterator[Point]:
    run = next((record[n] for n in candidates(record, ["run_id", "run"]) if record[n]), None)
    run = None if run is None else str(run)
    names = candidates(record, ["name", "tag", "metric", "key"])
    values = candidates(record, ["value"])
    if names and values:
        record = {str(record[names[0]]): record[values[0]]}
    # verl's file logger nests its scalars in `data`.
    for holder in ("data", "metrics"):
        record = record | record[holder] if isinstance(record.get(holder), dict) else record
    others = set(candidates(record, [*_STEPS, "run_id", "run"]))
    for name, value in record.items():
        if name not in others and (number := _number(value)) is not None:
            yield run, step, str(name), number


def _step(record: Record) -> int | None:
    for name in candidates(record, _STEPS):
        if found := re.fullmatch(r"(\d{1,12})(\.0*|\s*/\s*\d+)?", str(record[name]).strip()):
            return int(found[1])
    return None


def _number(value: Any) -> float | None:
    """Some versions of ms-swift and of Transformers log numbers as text."""
    try:
        return None if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _console(file: IO[bytes]) -> Iterator[Point]:
    """verl prints `step:3 - actor/entropy:0.5 - ...`, and Ray puts a prefix before it."""
    for line in (raw.decode(errors="replace") for raw in file if b"step:" in raw):
        if found := _CONSOLE_LINE.search(_COLOURS.sub("", line)):
            # A line without its break may end inside a number.
            pairs = _CONSOLE_PAIR.findall(found[2])
            for name, text in pairs if line.endswith("\n") else pairs[:-1]:
                if (number := _number(text)) is not None:
                    yield None, int(found[1]), name, number


def _tensorboard(file: IO[bytes]) -> Iterator[Point]:
    try:
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError:
        raise NeedsExtra("its curves need `pip install 'rlgroup-frames[tensorboard]'`") from None
    # The library opens paths alone.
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
