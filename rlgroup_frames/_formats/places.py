"""What a file's path says about its run, split and step."""

import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from pathlib import PurePath
from typing import NamedTuple

from rlgroup_frames._formats.values import split_of
from rlgroup_frames._io.files import exists, located

_STEP = re.compile(
    r"(?:^|[^a-z])(?:global_?)?(?:step|iter|iteration|checkpoint|ckpt)[_\-=]?(\d{1,12})", re.I
)
_STEP_FOLDER = r"(global_?)?(step|iter|iteration|checkpoint|ckpt|rank|shard|worker)[_\-=]?\d+"
# Further ways to name a step, for logs whose rows have none.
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
# An id after the step most likely keeps files apart. One before it may well name the run.
FILE_ID = re.compile(
    r"(?:step|iter|iteration)[_=-]?\d+(?:[_-](?:rank|shard|worker)[_-]?\d+)?[_-]"
    r"([0-9a-f]{6,}(?:-[0-9a-f]{4,12})*)(?![a-z\d])"
)
# A counter of passes, within which the steps may start again. `ep` is one only before another
# counter. After the step, it more often counts episodes.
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
    """What tells a run from others: its folder, its format and, for tables, its files' names."""

    root: str
    format: str
    family: str


def place(path: PurePath, folders: str | None) -> Place:
    """The run's folder is the nearest one that is not named after a step, a split or the format."""
    words = re.findall(_SPLIT_WORD, path.stem.lower())
    root, steps = path.parent, _STEP.findall(path.name)
    # By itself, `test` more often names a trial run than a split.
    has_step = steps or _STEP.search(root.name)
    if _TEST.search(path.stem) and (_has_training_twin(path) or (has_step and _is_bare(path.stem))):
        words.append("test")
    while root.name:
        if re.fullmatch(SPLIT_FOLDER, _as_training(root.name), re.I) and _has_training_twin(root):
            words.append("test")
        elif split := re.fullmatch(SPLIT_FOLDER, root.name, re.IGNORECASE):
            if (word := split["split"].lower()) != "rollout":
                words.append(word)
        elif not re.fullmatch(f"{_STEP_FOLDER}|{folders or _STEP_FOLDER}", root.name):
            break
        root, steps = root.parent, steps + _STEP.findall(root.name)
    named = split_of(words[0].startswith("train")) if words else None
    return Place(root, named, int(steps[0]) if steps else None)


def _as_training(name: str) -> str:
    return _TEST.sub(lambda found: _TRAIN.get(found[0], "train"), name)


def _has_training_twin(path: PurePath) -> bool:
    """Whether the same name lies beside it with `train` in place of `test`."""
    twin = _as_training(path.name)
    return twin != path.name and exists(located(path.with_name(twin)))


def _is_bare(stem: str) -> bool:
    """Whether a name says `test` and a step, and nothing that could name a trial run."""
    return set(re.findall("[a-z]+", stem.lower())) <= {"test", "global", "step", "iter", "rollouts"}


def step_in(name: str) -> int | None:
    """The step in a name such as `grpo_step_000194` or `epoch-2`."""
    found = list(_ANY_STEP.finditer(name))
    best = next((match for match in found if "step" in match[0].lower()), found and found[0])
    return int(best[1] or best[2]) if best else None


def in_words(name: str) -> str:
    """A name in lower case, with its words still apart.

    >>> in_words("trainIter1")
    'train_iter1'
    """
    return re.sub(r"(?<=[a-z]{2})(?=[A-Z][A-Za-z])", "_", name).lower()


def with_step(path: PurePath, where: Place, folders: str | None) -> Place:
    """Look harder for the step of a file whose rows have none, as in `7.jsonl`.

    Of two counters, as in `epoch1_batch5`, the inner one is the step.
    """
    where = _with_any_step(path, where, folders)
    name = in_words(path.relative_to(where.root).as_posix())
    inner = _INNER_STEP.search(name)
    if inner and not re.search(r"step[_=-]?\d", name[: inner.start()]):
        return where._replace(step=int(inner[1]))
    return where


def _with_any_step(path: PurePath, where: Place, folders: str | None) -> Place:
    folder = where.root.name
    # `qwen_500steps/` says how long a run was, and `epoch_1/step_1.jsonl` has one step, not two.
    step = step_in(re.sub(r"\d+[_\-]?steps(?![a-z]|[_\-]?\d)", "", folder, flags=re.IGNORECASE))
    if step is not None and (where.step is None or (where.step == step and _STEP.search(folder))):
        above = place(where.root, folders)
        return Place(above.root, where.split or above.split, step)
    is_numbered = re.fullmatch(
        r"(steps|iterations|checkpoints)/[0-9]{1,7}", f"{where.root.parent.name}/{folder}"
    )
    if is_numbered and where.step is None:
        above = place(where.root.parent, folders)
        return Place(above.root, where.split or above.split, int(folder))
    stem = unpacked(path.name).rpartition(".")[0]
    step = int(stem) if re.fullmatch(r"[0-9]{1,7}", stem) else step_in(stem)
    return where if where.step is not None else where._replace(step=step)


def home_of(root: str, format: str, name: str, split: str | None = None) -> RunKey:
    """The run that a file's path suggests. `name` is its path below `root`."""
    *folders, file = name.split("/")
    # `sft_step_1/` and `grpo_step_1/` hold two runs.
    stepped = [_ANY_STEP.sub(" ", folder) for folder in folders if _ANY_STEP.search(folder)]
    words = re.findall(r"[^\W_][^\s_]*(?<!-)", re.sub(DATE, " ", " ".join(stepped)))
    if format == "table":
        words.append(family(_TEST.sub("val", file) if split == "validation" else file))
    ending = "." if words and format != "table" else ""
    return RunKey(root, format, "_".join(words) + ending)


def unpacked(name: str) -> str:
    """A file's name without its compression suffix."""
    return re.sub(f"{PACKED}$", "", name, flags=re.IGNORECASE)


@lru_cache(maxsize=1 << 16)
def family(name: str) -> str:
    """What the table files of one run have in common: their name without counters and splits.

    >>> family("part-0001.jsonl.gz"), family("val_step_20.jsonl"), family("seed1_step_2.csv")
    ('part.jsonl', '.jsonl', 'seed1.csv')
    """
    without_id = FILE_ID.sub(lambda found: found[0].removesuffix(found[1]), unpacked(name).lower())
    path = PurePath(re.sub(r"[.\-]\d[\d\-_]*$", "", without_id))
    kept = [match[0].rstrip("-.") for match in re.finditer(f"(?<![a-z]){_NAMED_RUN}", path.stem)]
    rest = re.sub(f"(?<![a-z]){_NAMED_RUN}|{_SPLIT_WORD}", " ", path.stem)
    counters = ("step", "global", "iter", "iteration", "of", "copy", "backup", "bak")
    words = [word for word in re.findall(r"[^\W\d_]{2,}", rest) if word not in counters]
    return "_".join(words + kept) + path.suffix


def run_names(keys: Iterable[RunKey]) -> dict[RunKey, str]:
    """The shortest end of each run's path that tells it from the others."""
    runs = set(keys)
    neighbours = Counter(run.root for run in runs)
    paths = {}
    for run in runs:
        parts = list(PurePath(run.root).parts[1:]) or ["run"]
        if neighbours[run.root] > 1:
            stem = run.family.rpartition(".")[0]
            twins = sum(o.root == run.root and o.family.rpartition(".")[0] == stem for o in runs)
            parts.append(stem if stem and twins == 1 else run.family or run.format)
        paths[run] = parts
    ends = Counter(tuple(parts[n:]) for parts in paths.values() for n in range(len(parts)))
    names = {}
    for run, parts in paths.items():
        n = next((n for n in reversed(range(len(parts))) if ends[tuple(parts[n:])] == 1), 0)
        names[run] = "/".join(parts[n:])
    return names
