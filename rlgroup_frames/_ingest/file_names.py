"""Tell apart the runs among files that lie in one folder and are named alike.

Their names' *label* is what is left without the counters of steps and shards: `qwen3` of
`qwen3_step5_rank0.jsonl`. Different labels are one run only if they tell of different steps.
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
    in_words,
    unpacked,
)
from rlgroup_frames._formats.trackers import without_counter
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
# The number in these names is part of what they name, even behind a separator.
_MODEL = r"(?:llama|qwen|gpt|gemma|gemini|phi|claude|mistral|olmo|glm|deepseek|kimi)"
# A number that may count shards, steps or runs. The rows decide, in `pooling.py`.
_NUMBER = re.compile(
    rf"(?P<kept>(?:{_MODEL}|{OUTER_COUNTER})[_=-]?\d[\d.]*|\d+\.\d+)"
    r"|(?<![a-z])(?:(?:mini)?batch|sample|rollout|output|result|log|data|file|episode|ep|traj"
    r"|trajectory|gen|generation|completion|group|prompt|task|problem|[rwpb])s?\d+(?![a-z\d])"
    r"|(?<![a-z\d])\d+(?![a-z\d])"
)
# More labels than this, which differ only in a number, count something.
_MOST_VARIANTS = 8


class Name(NamedTuple):
    label: str
    # A date or a random id. It names a launch only if it comes at several steps.
    stamp: str
    shard: str
    # The numbers that the label leaves out, and that nothing explains.
    numbers: str


def run_keys(logs: Sequence[Log]) -> dict[Log, RunKey]:
    """Each log's run. It depends on nothing but the logs, whatever order they came in."""
    alike = defaultdict[RunKey, list[Log]](list)
    for log in logs:
        names_its_run = "run_id" in log.layout.fixed or "run_id" in log.layout.guessed
        if FORMATS[log.layout.format].is_named_freely and not names_its_run:
            alike[log.run].append(log)
    keys = {log: log.run for log in logs}
    for run, files in alike.items():
        labels = _labels(files)
        if _share_steps(labels):
            suffix = run.family.rpartition(".")[2]
            for log in files:
                keys[log] = run._replace(family=f"{labels[log] or 'unnamed'}.{suffix}")
    return keys


def name_of(log: Log) -> Name:
    return _parsed(*naming(log))


def naming(log: Log) -> tuple[str, int | None]:
    """The name that a log goes by, and the step that was taken from it."""
    layout = log.layout
    return log.named_like or (layout.name, layout.step if "step" in layout.from_path else None)


@lru_cache(maxsize=1 << 16)
def _parsed(path: str, step: int | None) -> Name:
    """`step` is the one that was taken from the path."""
    *folders, file = without_counter(path).split("/")
    folders = [name for name in folders if not re.fullmatch(SPLIT_FOLDER, name, re.IGNORECASE)]
    stem = re.sub(r"\.[a-zA-Z]+(\.\d+)?$", "", unpacked(file))
    name = in_words("/".join([*folders, stem]))
    stamps = [found[0] for found in _DATE.finditer(name)] or FILE_ID.findall(name)
    for stamp in stamps:
        name = name.replace(stamp, " ")
    shard = " ".join(_SHARD.findall(name))
    name = re.sub(r"(?<![a-z])ep(?=[_=-]?\d+\D+\d)", "epoch", _SHARD.sub(" ", name))
    name, has_step = _STEP.subn(" ", name)
    if step is not None and not has_step:
        name = re.sub(rf"^(.*)(?<![a-z\d])[a-z]*[_=. -]?0*{step}(?!\d)", r"\1 ", name)
    counted = (found[0] for found in _NUMBER.finditer(name) if not found["kept"])
    # Beside a step, `batch2` or `sample2` is a part of it.
    numbers = " ".join(number for number in counted if number.isdecimal() or not has_step)
    name = _FILLER.sub(" ", _NUMBER.sub(lambda found: found["kept"] or " ", name))
    words = (word.strip(".-") for word in re.findall(r"[^\s_/()]+", name))
    return Name("_".join(filter(None, words)), "_".join(stamps), shard, numbers)


def _labels(logs: list[Log]) -> dict[Log, str]:
    names = {log: name_of(log) for log in logs}
    steps, variants = defaultdict[str, set[int | None]](set), defaultdict[str, set[str]](set)
    for log, name in names.items():
        steps[name.stamp] |= log.steps()
        variants[_without_numbers(name.label)].add(name.label)
    labels = {}
    for log, (label, stamp, *_) in names.items():
        bare = _without_numbers(label)
        words = [bare if len(variants[bare]) > _MOST_VARIANTS else label]
        labels[log] = "_".join(filter(None, [*words, stamp if len(steps[stamp]) > 1 else ""]))
    return labels


def _without_numbers(label: str) -> str:
    return re.sub(rf"((?:{_MODEL}|{OUTER_COUNTER})[_=-]?[\d.]+)|\d+", r"\1", label)


def _share_steps(labels: dict[Log, str]) -> bool:
    """Whether two labels tell of the same steps of one split and shard."""
    steps = defaultdict[tuple[str | None, str], dict[str, set[int]]](lambda: defaultdict(set))
    for log, label in labels.items():
        for count in (count for count in log.step_counts() if count.run_id is None):
            step = -1 if count.step is None else count.step
            steps[count.split, name_of(log).shard][label].add(step)
    return any(_overlap(list(by_label.values())) for by_label in steps.values())


def _overlap(steps: list[set[int]]) -> bool:
    """Whether two sets share a step, other than the last of one where it is the other's first."""
    spans = defaultdict[int, list[tuple[int, int]]](list)
    for own in sorted(steps, key=min):
        span = min(own), max(own)
        for step in own:
            spans[step].append(span)
    return any(not a[0] < a[1] == b[0] for sharing in spans.values() for a, b in pairwise(sharing))
