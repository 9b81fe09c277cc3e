"""What a file's path says about its run, split and step."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from pathlib import PurePath
from typing import NamedTuple

from rlgroup_frames._io.files import exists, to_location

_STEP = re.compile(
    r"(?:^|[^a-z])(?:global_?)?(?:step|iter|iteration|checkpoint|ckpt)[_\-=]?(\d{1,12})", re.I
)
_STEP_FOLDER = r"(global_?)?(step|iter|iteration|checkpoint|ckpt|rank|shard|worker)[_\-=]?\d+"
# Looser ways to name a step. They are tried only for logs whose rows have no step.
_ANY_STEP = re.compile(
    r"(?<![a-z])(?<!max_)(?:(?:global_?)?(?:steps?|iter|iteration|checkpoint|ckpt|epoch|round|update|gs"
    r"|cp|chkpt)"
    r"[_\-=. ]?(\d{1,9})(?![\da-z])|(?<![\d.])(\d{1,9})[_\-]?steps?(?![a-z]|[_\-=]?\d))",
    re.IGNORECASE,
)
DATE = r"\d{4}-?\d\d-?\d\d([_\-T]?\d\d[\-:]?\d\d([\-:]?\d\d)?)?"
SPLIT_FOLDER = (
    r"(?P<split>train|training|val|valid|validation|eval|rollout)s?"
    r"([_\-]?(data|dumps?|logs?|generations|rollouts))?([_\-]dir)?"
)
_SPLIT_WORD = r"(?<![a-z])(train|val|valid|validation|eval)(?![a-z])"
_TEST = re.compile(r"(?<![a-z])test(?![a-z])", re.IGNORECASE)
_TRAIN = {"test": "train", "Test": "Train", "TEST": "TRAIN"}
# A random id after the step only keeps file names unique. An id before it may name the run.
FILE_ID = re.compile(
    r"(?:step|iter|iteration)[_=-]?\d+(?:[_-](?:rank|shard|worker)[_-]?\d+)?[_-]"
    r"([0-9a-f]{6,}(?:-[0-9a-f]{4,12})*)(?![a-z\d])"
)
# An epoch or similar counter, within which the steps may start again. `ep` counts as one only
# before another counter. After the step, it usually means "episode".
OUTER_COUNTER = r"(?<![a-z])(?:[a-z]*epoch|iteration|iter|round|ep(?=[_=-]?\d+\D+\d))"
_INNER_STEP = re.compile(
    rf"{OUTER_COUNTER}[_=-]?\d+.*?(?<![a-z])(?:step|(?:mini)?batch|update)[_=-]?(\d{{1,9}})"
)
PACKED = r"\.(gz|gzip|zst|zstd|bz2|xz)"
_NAMED_RUN = (
    r"(?:(run|exp|experiment|seed|model|trial|lr|v|temp|temperature|beta|kl)[_\-]?"
    r"(\d[\d.e\-]*|(?<=[_\-])[a-z](?![a-z]))|(?<![\d.])\d+(\.\d+)?b(?![a-z\d]))"
)


class Place(NamedTuple):
    root: PurePath
    split: str | None
    step: int | None


class RunKey(NamedTuple):
    """What identifies a run: its folder, its format and, for tables, its files' common name."""

    root: str
    format: str
    family: str


def locate(path: PurePath, folders: str | None) -> Place:
    """What a path says. The run's folder is the nearest not named for a step, split or format."""
    words = re.findall(_SPLIT_WORD, path.stem.lower())
    root, steps = path.parent, _STEP.findall(path.name)
    # By itself, `test` more often names a trial run than the test split.
    has_step = steps or _STEP.search(root.name)
    if _TEST.search(path.stem) and (_has_train_beside(path) or (has_step and _is_bare(path.stem))):
        words.append("test")
    while root.name:
        if re.fullmatch(SPLIT_FOLDER, _as_training(root.name), re.I) and _has_train_beside(root):
            words.append("test")
        elif split := re.fullmatch(SPLIT_FOLDER, root.name, re.IGNORECASE):
            if (word := split["split"].lower()) != "rollout":
                words.append(word)
        elif not re.fullmatch(f"{_STEP_FOLDER}|{folders or _STEP_FOLDER}", root.name):
            break
        root, steps = root.parent, steps + _STEP.findall(root.name)
    named = ("train" if words[0].startswith("train") else "validation") if words else None
    return Place(root, named, int(steps[0]) if steps else None)


def _as_training(name: str) -> str:
    return _TEST.sub(lambda found: _TRAIN.get(found[0], "train"), name)


def _has_train_beside(path: PurePath) -> bool:
    """Whether the same folder has this name with `train` in place of `test`."""
    name = _as_training(path.name)
    return name != path.name and exists(to_location(path.with_name(name)))


def _is_bare(stem: str) -> bool:
    """Whether a name holds only `test` and a step, and no word that could name a trial run."""
    return set(re.findall("[a-z]+", stem.lower())) <= {"test", "global", "step", "iter", "rollouts"}


def find_step(name: str) -> int | None:
    """The step in a name such as `grpo_step_000194` or `epoch-2`."""
    found = list(_ANY_STEP.finditer(name))
    best = next((match for match in found if "step" in match[0].lower()), found and found[0])
    return int(best[1] or best[2]) if best else None


def to_snake_case(name: str) -> str:
    """A name in lower case, with an underscore between its camel-case words.

    >>> to_snake_case("trainIter1")
    'train_iter1'
    """
    return re.sub(r"(?<=[a-z]{2})(?=[A-Z][A-Za-z])", "_", name).lower()


def guess_step(path: PurePath, where: Place, folders: str | None) -> Place:
    """Try looser patterns for the step of a file whose rows have none, as in `7.jsonl`.

    Of two counters, as in `epoch1_batch5`, the inner one is the step.
    """
    where = _guess_any_step(path, where, folders)
    name = to_snake_case(path.relative_to(where.root).as_posix())
    inner = _INNER_STEP.search(name)
    if inner and not re.search(r"step[_=-]?\d", name[: inner.start()]):
        return where._replace(step=int(inner[1]))
    return where


def _guess_any_step(path: PurePath, where: Place, folders: str | None) -> Place:
    folder = where.root.name
    # `qwen_500steps/` gives the run's length, not a step. In `epoch_1/step_1.jsonl`, the step is
    # the file's.
    step = find_step(re.sub(r"\d+[_\-]?steps(?![a-z]|[_\-]?\d)", "", folder, flags=re.IGNORECASE))
    if step is not None and (where.step is None or (where.step == step and _STEP.search(folder))):
        above = locate(where.root, folders)
        return Place(above.root, where.split or above.split, step)
    is_numbered = re.fullmatch(
        r"(steps|iterations|checkpoints)/[0-9]{1,7}", f"{where.root.parent.name}/{folder}"
    )
    if is_numbered and where.step is None:
        above = locate(where.root.parent, folders)
        return Place(above.root, where.split or above.split, int(folder))
    stem = strip_compression(path.name).rpartition(".")[0]
    step = int(stem) if re.fullmatch(r"[0-9]{1,7}", stem) else find_step(stem)
    return where if where.step is not None else where._replace(step=step)


def make_run_key(root: str, format: str, name: str, split: str | None = None) -> RunKey:
    """The run that a file's path suggests. `name` is its path below `root`."""
    *folders, file = name.split("/")
    # `sft_step_1/` and `grpo_step_1/` hold two runs.
    stepped = [_ANY_STEP.sub(" ", folder) for folder in folders if _ANY_STEP.search(folder)]
    words = re.findall(r"[^\W_][^\s_]*(?<!-)", re.sub(DATE, " ", " ".join(stepped)))
    if format == "table":
        words.append(name_family(_TEST.sub("val", file) if split == "validation" else file))
    ending = "." if words and format != "table" else ""
    return RunKey(root, format, "_".join(words) + ending)


def strip_compression(name: str) -> str:
    """A file's name without its compression suffix."""
    return re.sub(f"{PACKED}$", "", name, flags=re.IGNORECASE)


@lru_cache(maxsize=1 << 16)
def name_family(name: str) -> str:
    """What the table files of one run have in common: their name without counters and splits.

    >>> list(map(name_family, ["part-0001.jsonl.gz", "val_step_20.jsonl", "seed1_step_2.csv"]))
    ['part.jsonl', '.jsonl', 'seed1.csv']
    """
    without_id = FILE_ID.sub(
        lambda found: found[0].removesuffix(found[1]), strip_compression(name).lower()
    )
    path = PurePath(re.sub(r"[.\-]\d[\d\-_]*$", "", without_id))
    kept = [match[0].rstrip("-.") for match in re.finditer(f"(?<![a-z]){_NAMED_RUN}", path.stem)]
    rest = re.sub(f"(?<![a-z]){_NAMED_RUN}|{_SPLIT_WORD}", " ", path.stem)
    counters = ("step", "global", "iter", "iteration", "of", "copy", "backup", "bak")
    words = [word for word in re.findall(r"[^\W\d_]{2,}", rest) if word not in counters]
    return "_".join(words + kept) + path.suffix


def name_runs(keys: Iterable[RunKey]) -> dict[RunKey, str]:
    """Name each run by the shortest end of its path that is unique."""
    runs = set(keys)
    neighbors = Counter(run.root for run in runs)
    paths = {}
    for run in runs:
        parts = list(PurePath(run.root).parts[1:]) or ["run"]
        if neighbors[run.root] > 1:
            stem = run.family.rpartition(".")[0]
            alike = sum(o.root == run.root and o.family.rpartition(".")[0] == stem for o in runs)
            parts.append(stem if stem and alike == 1 else run.family or run.format)
        paths[run] = parts
    ends = Counter(tuple(parts[n:]) for parts in paths.values() for n in range(len(parts)))
    names = {}
    for run, parts in paths.items():
        n = next((n for n in reversed(range(len(parts))) if ends[tuple(parts[n:])] == 1), 0)
        names[run] = "/".join(parts[n:])
    return names
