"""Decide which files in one folder belong to the same run, from their names and steps.

A file's *label* is its name without step and shard numbers: `qwen3` for `qwen3_step5_rank0.jsonl`.
Files with different labels are separate runs if they cover the same steps, and one run otherwise.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from rlgroup_frames._formats import FORMATS
from rlgroup_frames._formats.places import (
    DATE,
    FILE_ID,
    OUTER_COUNTER,
    SPLIT_FOLDER,
    RunKey,
    strip_compression,
    to_snake_case,
)
from rlgroup_frames._formats.trackers import strip_counter
from rlgroup_frames._store.manifest import Log

_SHARD = re.compile(
    r"(?<![a-z])(?:local|global)?(?:rank|shard|worker|writer|actor|gpu|cuda|device|node|host|proc"
    r"|process|pid|thread|replica|part|chunk|dp|tp|pp)(?:[_=. -]?\d+|[_-][a-z](?![a-z]))"
    r"(?:[_-]?of[_-]?\d+)?|\d+[_-]?of[_-]?\d+"
)
_STEP = re.compile(
    r"(?<![a-z])(?:global_?)?(?:steps?|checkpoint|ckpt|update|gs)[_=. -]?\d+"
    r"|(?<![\d.])\d+[_-]?steps?(?![a-z]|[_=-]?\d)"
)
_DATE = re.compile(rf"(?<![\da-z])(?=20){DATE}(?![\da-z])", re.IGNORECASE)
_FILLER = re.compile(r"(?<![a-z])(train|val|valid|validation|eval|test|copy|backup|bak)(?![a-z])")
# A number after one of these belongs to the model's name, as in `llama-3`.
_MODEL = r"(?:llama|qwen|gpt|gemma|gemini|phi|claude|mistral|olmo|glm|deepseek|kimi)"
# A number that may count shards, steps or runs. The rows decide, in `pooling.py`.
_NUMBER = re.compile(
    rf"(?P<kept>(?:{_MODEL}|{OUTER_COUNTER})[_=-]?\d[\d.]*|\d+\.\d+)"
    r"|(?<![a-z])(?:(?:mini)?batch|sample|rollout|output|result|log|data|file|episode|ep|traj"
    r"|trajectory|gen|generation|completion|group|prompt|task|problem|[rwpb])s?\d+(?![a-z\d])"
    r"|(?<![a-z\d])\d+(?![a-z\d])"
)
# If more labels than this differ only in a number, the number is a counter and not a run's name.
_MOST_VARIANTS = 8


class Name(NamedTuple):
    label: str
    # A date or a random id. It names a run only if files of several steps share it.
    stamp: str
    shard: str
    # Numbers left out of the label that are neither a step nor a shard.
    numbers: str


def assign_runs(logs: Sequence[Log]) -> dict[Log, RunKey]:
    """Each log's run. It depends on nothing but the logs, whatever order they came in."""
    alike = defaultdict[RunKey, list[Log]](list)
    for log in logs:
        names_its_run = "run_id" in log.layout.fixed or "run_id" in log.layout.guessed
        if FORMATS[log.layout.format].is_named_freely and not names_its_run:
            alike[log.run].append(log)
    keys = {log: log.run for log in logs}
    for run, files in alike.items():
        labels = _assign_labels(files)
        if _labels_share_steps(labels):
            suffix = run.family.rpartition(".")[2]
            for log in files:
                keys[log] = run._replace(family=f"{labels[log] or 'unnamed'}.{suffix}")
    return keys


def parse_name(log: Log) -> Name:
    return _parse_path(*get_name_and_step(log))


def get_name_and_step(log: Log) -> tuple[str, int | None]:
    """A log's name, or its original's if it is a copy, and the step taken from that name."""
    layout = log.layout
    return log.named_like or (layout.name, layout.step if "step" in layout.from_path else None)


@lru_cache(maxsize=1 << 16)
def _parse_path(path: str, step: int | None) -> Name:
    """`step` is the one that was taken from the path."""
    *folders, file = strip_counter(path).split("/")
    folders = [name for name in folders if not re.fullmatch(SPLIT_FOLDER, name, re.IGNORECASE)]
    stem = re.sub(r"\.[a-zA-Z]+(\.\d+)?$", "", strip_compression(file))
    name = to_snake_case("/".join([*folders, stem]))
    stamps = [found[0] for found in _DATE.finditer(name)] or FILE_ID.findall(name)
    for stamp in stamps:
        name = name.replace(stamp, " ")
    shard = " ".join(_SHARD.findall(name))
    name = re.sub(r"(?<![a-z])ep(?=[_=-]?\d+\D+\d)", "epoch", _SHARD.sub(" ", name))
    name, has_step = _STEP.subn(" ", name)
    if step is not None and not has_step:
        name = re.sub(rf"^(.*)(?<![a-z\d])[a-z]*[_=. -]?0*{step}(?!\d)", r"\1 ", name)
    counted = (found[0] for found in _NUMBER.finditer(name) if not found["kept"])
    # In a name that has a step, `batch2` or `sample2` numbers a part of that step.
    numbers = " ".join(number for number in counted if number.isdecimal() or not has_step)
    name = _FILLER.sub(" ", _NUMBER.sub(lambda found: found["kept"] or " ", name))
    words = (word.strip(".-") for word in re.findall(r"[^\s_/()]+", name))
    return Name("_".join(filter(None, words)), "_".join(stamps), shard, numbers)


def _assign_labels(logs: list[Log]) -> dict[Log, str]:
    names = {log: parse_name(log) for log in logs}
    steps, variants = defaultdict[str, set[int | None]](set), defaultdict[str, set[str]](set)
    for log, name in names.items():
        steps[name.stamp] |= log.steps()
        variants[_strip_numbers(name.label)].add(name.label)
    labels = {}
    for log, (label, stamp, *_) in names.items():
        bare = _strip_numbers(label)
        words = [bare if len(variants[bare]) > _MOST_VARIANTS else label]
        labels[log] = "_".join(filter(None, [*words, stamp if len(steps[stamp]) > 1 else ""]))
    return labels


def _strip_numbers(label: str) -> str:
    return re.sub(rf"((?:{_MODEL}|{OUTER_COUNTER})[_=-]?[\d.]+)|\d+", r"\1", label)


def _labels_share_steps(labels: dict[Log, str]) -> bool:
    """Whether two labels cover the same steps of one split and shard."""
    steps = defaultdict[tuple[str | None, str], dict[str, set[int]]](lambda: defaultdict(set))
    for log, label in labels.items():
        for count in (count for count in log.step_counts() if count.run_id is None):
            step = -1 if count.step is None else count.step
            steps[count.split, parse_name(log).shard][label].add(step)
    return any(_have_common_step(list(by_label.values())) for by_label in steps.values())


def _have_common_step(steps: list[set[int]]) -> bool:
    """Whether two sets share a step. It does not count if one set ends where the other begins."""
    spans = defaultdict[int, list[tuple[int, int]]](list)
    for own in sorted(steps, key=min):
        span = min(own), max(own)
        for step in own:
            spans[step].append(span)
    return any(not a[0] < a[1] == b[0] for sharing in spans.values() for a, b in pairwise(sharing))
