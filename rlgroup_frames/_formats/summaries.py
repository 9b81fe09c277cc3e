"""A trainer's own summary of a run: TRL's `trainer_state.json` and verifiers' `metadata.json`."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from rlgroup_frames._formats.nested import at
from rlgroup_frames._formats.values import LARGEST_INTEGER
from rlgroup_frames._io import files
from rlgroup_frames._io.records import Record
from rlgroup_frames.schema._summary import Evaluation, Figure, Summary

_EVAL_TIME = re.compile(r"eval_(.+_)?runtime")
_EVAL_MEAN = re.compile(r"eval_rewards/(.+)/mean")


def read_summary(folder: str, name: str, known: Summary | None = None) -> Summary | None:
    """Read the summary file in a run's folder, or else in its newest checkpoint.

    `known` is the result of an earlier call. It is reused if a remote file has not changed.
    """
    for path in _list_paths(folder, name):
        try:
            stamp = files.fetch_stamp(path)
            if known and stamp and (known.path, known.stamp) == (path, stamp):
                return known
            with files.open_file(path) as file:
                document = json.load(file)
        except (OSError, ValueError, RecursionError):
            continue
        history = at(document, "log_history")
        if isinstance(history, list):
            figures = [figure for entry in history for figure in _read_figures(entry)]
            per_step = at(document, "logging_steps") == 1 and not any(map(_is_averaged, history))
            evaluations = _read_evaluations(history)
            schedule = _find_schedule(document, evaluations)
            return Summary(path, figures, per_step, evaluations, schedule, stamp)
        if _is_finite(mean := at(document, "avg_reward")):
            return Summary(path, [Figure(None, "reward", float(mean))], stamp=stamp)
    return None


def _list_paths(folder: str, name: str) -> Iterator[str]:
    yield f"{folder}/{name}"
    numbers = (re.fullmatch(r"checkpoint-(\d+)", inner) for inner in files.list_names(folder))
    for checkpoint in sorted(filter(None, numbers), key=lambda found: -int(found[1])):
        yield f"{folder}/{checkpoint[0]}/{name}"


def _read_figures(entry: Any) -> list[Figure]:
    if type(step := at(entry, "step")) is not int:
        return []
    known = {"reward": "reward", "completions/clipped_ratio": "truncated"}
    figures = []
    for field, value in entry.items():
        part = re.fullmatch(r"rewards/(.+)/mean", field)
        if (name := f"components.{part[1]}" if part else known.get(field)) and _is_finite(value):
            figures.append(Figure(step, name, float(value)))
    return figures


def _is_averaged(entry: Any) -> bool:
    """Whether an entry averages several batches, as a fractional min or max length shows."""
    lengths = (
        at(entry, f"completions/{end}_{kind}length")
        for end in ("min", "max")
        for kind in ("", "terminated_")
    )
    return any(_is_finite(length) and length % 1 for length in lengths)


def _read_evaluations(history: list[Any]) -> list[Evaluation]:
    by_step = defaultdict[int, Record](dict)
    for entry in history:
        if type(step := at(entry, "step")) is int:
            by_step[step] |= entry
    evaluations = []
    for step, logged in sorted(by_step.items()):
        # Runtime times samples per second gives the number of prompts in each evaluation set.
        sets = [name.removesuffix("runtime") for name in logged if _EVAL_TIME.fullmatch(name)]
        timed = [(logged[f"{s}runtime"], logged.get(f"{s}samples_per_second")) for s in sets]
        sizes = [time * speed for time, speed in timed if _is_finite(time) and _is_finite(speed)]
        if _is_finite(prompts := sum(sizes)) and 1 <= round(prompts) < LARGEST_INTEGER:
            parts = ((_EVAL_MEAN.fullmatch(name), value) for name, value in logged.items())
            means = {part[1]: float(value) for part, value in parts if part and _is_finite(value)}
            evaluations.append(Evaluation(step, round(prompts), means, "reward" in logged))
    return evaluations


def _find_schedule(state: Record, evaluations: list[Evaluation]) -> tuple[int, int] | None:
    """The last saved step and the steps between evaluations, if the run followed that interval."""
    saved, interval = state.get("global_step"), state.get("eval_steps")
    if type(saved) is not int or type(interval) is not int or interval < 1:
        return None
    # The interval is also saved for a run that evaluates by epoch, or never.
    steps = [evaluation.step for evaluation in evaluations]
    is_followed = interval in steps and all(step % interval == 0 for step in steps)
    return (saved, interval) if is_followed else None


def _is_finite(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300
