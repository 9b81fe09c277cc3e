"""Stop and ask the user when a log of the format `table` can be grouped in two ways.

Examples are groups that mix two models, and steps that start again with each epoch.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache
from pathlib import PurePath

import polars as pl

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._formats.guessing.fields import match_names
from rlgroup_frames._formats.guessing.guesses import NAMES_NO_STEP
from rlgroup_frames._formats.guessing.scoring import MAY_COUNT_SAMPLES
from rlgroup_frames._formats.nested import flatten, parse_object
from rlgroup_frames._formats.places import RunKey
from rlgroup_frames._formats.values import to_id
from rlgroup_frames._ingest.file_names import assign_runs, parse_name
from rlgroup_frames._ingest.fingerprints import STEP_KEY
from rlgroup_frames._ingest.overlaps import is_table
from rlgroup_frames._io.records import Record
from rlgroup_frames._store.folder import Store
from rlgroup_frames._store.manifest import Log, Manifest, StepCount, part_file
from rlgroup_frames._words import format_column_flags

_NAMES_A_RUN = ["model", "model_name", "policy", "experiment", "exp_name", "checkpoint", "ckpt"]
_NAMES_A_RUN += ["method", "variant", "model_id", "model_path", "condition", "algorithm", "arm"]
_NAMES_A_PASS = ["epoch", "iteration", "iter", "round"]
_GROUP = [*STEP_KEY, "group_id"]
# About this many rows of a run are looked at, in whole groups.
_SAMPLE_ROWS = 4000
# Up to this share of groups may look merged only because a prompt was sampled twice.
_BY_CHANCE = 0.1
_AS_ONE = {"run_id": "text:NAME"}
_WHOLE_NAME = r"path:([^/]+)\.\w+$"

ReadPart = Callable[[str], pl.DataFrame]


def refuse_pooled(store: Store, manifest: Manifest, changed: Collection[Log]) -> None:
    """Raise the first question about a run that has a `changed` log."""
    if manifest.settings.group_by not in ("auto", "prompt", "task"):
        return  # the user has said what a group is

    @lru_cache(maxsize=2)
    def read_part(file: str) -> pl.DataFrame:
        return pl.read_parquet(
            store.inner / file, columns=[*_GROUP, "rollout_id", "extra"], glob=False
        )

    runs = defaultdict[RunKey, list[Log]](list)
    for log, run in assign_runs(manifest.counted()).items():
        if is_table(log) and _keep_current(log.step_counts()):
            runs[run].append(log)
    for logs in (logs for logs in runs.values() if any(log in changed for log in logs)):
        for question in _list_questions(logs, read_part):
            splits_runs = len(runs) > 1 and "run_id=" in question
            alone = " The flag applies to all logs, so audit this run by itself." * splits_runs
            raise RlgroupError(f"{logs[0].path}: {question}{alone}")


def _list_questions(logs: list[Log], read_part: ReadPart) -> Iterator[str]:
    layout, has_steps = logs[0].layout, logs[0].steps() != {None}
    chosen = layout.fields.keys() - layout.guessed.keys()
    first = _decode_extras(next(_read_slices(logs[0], read_part)).head(1))[0]
    models = [] if "run_id" in chosen else match_names(first, _NAMES_A_RUN)
    counters = [name for name, value in first.items() if type(value) is int]
    if has_steps:
        counters = [] if "run_id" in chosen else match_names(counters, _NAMES_A_PASS)
    else:
        counters = [] if "step" in chosen else [n for n in counters if not NAMES_NO_STEP.search(n)]
    doubted = {c: f for c, f in layout.guessed.items() if match_names([f], MAY_COUNT_SAMPLES)}
    names = {_strip_shard(log) for log in logs}
    files_at = Counter(step for log in logs for step in log.steps())
    may_pool_files = (
        len(names) > 1 and max(files_at.values()) > 1 and not chosen & {"run_id", "step"}
    )
    if not (models or counters or doubted or may_pool_files):
        return
    rows = _read_sample(logs, read_part)
    if rows.is_empty():
        return
    extras = _decode_extras(rows) if models or counters else []
    for field in models:
        values = pl.Series([to_id(extra.get(field)) for extra in extras], dtype=pl.String)
        kinds = rows.with_columns(value=values).group_by(_GROUP).agg(pl.col("value").n_unique())
        if 2 * (kinds["value"] > 1).sum() > len(kinds):
            yield (
                f"most groups mix several values of {field!r}. If those are runs, give "
                f"{format_column_flags({'run_id': field})}; if they are one run, "
                f"{format_column_flags(_AS_ONE)}."
            )
    numbers = {field: _read_integers(extras, field) for field in counters}
    for field in sorted(counters, key=lambda field: -numbers[field].n_unique()):
        counted = rows.with_columns(value=numbers[field]).drop_nulls("value")
        yield from _ask_about_counter(field, counted, has_steps=has_steps)
    if may_pool_files and _merges_groups(rows, "name"):
        yield _ask_about_files(logs, rows, has_steps=has_steps)
    for column, field in doubted.items():
        without = [name for name in _GROUP if name != column]
        if rows.n_unique(_GROUP) == len(rows) >= 2 * rows.n_unique(without):
            yield (
                f"every group has one rollout. If {field!r} numbers each prompt's rollouts, give "
                f"{format_column_flags({column: 'none'})}; if not, "
                f"{format_column_flags({column: field})}."
            )


def _ask_about_counter(field: str, rows: pl.DataFrame, *, has_steps: bool) -> Iterator[str]:
    """Ask whether a counter field marks runs or steps. `rows` have the field as `value`."""
    value, is_epoch = pl.col("value"), bool(match_names([field], ["epoch"]))
    falls = rows.select((value.diff().over("log", "run_id", "split") < 0).any()).item()
    # Some logs number a prompt's rollouts with such a field.
    counts_samples = 2 * rows.n_unique([*_GROUP, "value"]) > len(rows)
    if rows.is_empty() or counts_samples or (falls and not is_epoch):
        return
    if has_steps and _steps_start_again(rows):
        yield (
            f"the steps start again with each {field!r}. To read each as a run, give "
            f"{format_column_flags({'run_id': field})}; to use it as the step, "
            f"{format_column_flags({'step': field, 'run_id': 'none'})}; to treat all as one run, "
            f"{format_column_flags(_AS_ONE)}."
        )
    elif not has_steps and _merges_groups(rows, "value"):
        yield (
            f"no step was recognized, and prompts repeat with another {field!r}. If that is "
            f"the step, give {format_column_flags({'step': field})}; to pool all rollouts "
            f"of a prompt, {format_column_flags({'step': 'none'})}."
        )


def _steps_start_again(rows: pl.DataFrame) -> bool:
    """Whether the steps of one `value` begin in the first half of the previous value's steps."""
    step, run = pl.col("step"), ["run_id", "split"]
    passes = rows.group_by(*run, "value").agg(first=step.min(), last=step.max()).sort("value")
    first, last = pl.col("first"), pl.col("last")
    goes_back = 2 * first < (first + last).shift().over(run)
    return bool(passes.select(goes_back.any()).item())


def _merges_groups(rows: pl.DataFrame, source: str) -> bool:
    """Whether many groups would split by the column `source` into several full-sized groups."""
    subgroups = rows.group_by(*_GROUP, source).len()
    usual = subgroups["len"].mode().max()
    groups = subgroups.group_by(_GROUP).agg(merged=(pl.col("len") >= usual).sum() > 1)
    return usual != 1 and groups["merged"].sum() > _BY_CHANCE * len(groups)


def _ask_about_files(logs: list[Log], rows: pl.DataFrame, *, has_steps: bool) -> str:
    shared = rows.filter(pl.col("name").n_unique().over(_GROUP) > 1)
    of_one_group = shared.join(shared.head(1), _GROUP, "semi", nulls_equal=True).sort("log")
    files = of_one_group.unique("name", keep="first", maintain_order=True)["log"]
    one, other = (logs[n] for n in files.head(2))
    source = _find_differing_number(PurePath(one.path).name, PurePath(other.path).name)
    can_be_steps = source and not has_steps
    as_steps = (
        f"if they are steps, {format_column_flags({'step': source})}; " if can_be_steps else ""
    )
    return (
        f"files such as {one.layout.name} and {other.layout.name} hold rollouts of the same "
        "prompts. If they are runs, give "
        f"{format_column_flags({'run_id': source or _WHOLE_NAME})}; "
        f"{as_steps}if they are shards of one run, {format_column_flags(_AS_ONE)}."
    )


def _find_differing_number(one: str, other: str) -> str:
    """A `path:REGEX` that captures the one number in which two names differ. Otherwise empty."""
    ours, theirs = (re.findall(r"\d+", name)[::-1] for name in (one, other))
    places = [n for n, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b]
    if len(ours) != len(theirs) or len(places) != 1:
        return ""
    return r"path:(\d+)" + r"\D+\d+" * places[0] + r"\D*$"


def _strip_shard(log: Log) -> str:
    """A file's name without the step and shard, which do not distinguish runs."""
    name = parse_name(log)
    return " ".join([name.label, name.numbers, name.stamp if None in log.steps() else ""])


def _read_integers(extras: list[Record], field: str) -> pl.Series:
    numbers = [n if type(n := extra.get(field)) is int else None for extra in extras]
    return pl.Series(numbers, dtype=pl.Int64, strict=False)


def _read_sample(logs: list[Log], read_part: ReadPart) -> pl.DataFrame:
    """One row for each rollout of some prompts, in log order."""
    total = sum(log.count_rows() for log in logs)
    slices, sizes = [], []
    for log in logs:
        own = list(_read_slices(log, read_part))
        slices += own
        sizes.append(sum(map(len, own)))
    places = pl.DataFrame(
        [(n, _strip_shard(log), sizes[n]) for n, log in enumerate(logs)],
        ["log", "name", "rows"],
        orient="row",
    )
    places = places.select(pl.col("log", "name").repeat_by("rows").explode(empty_as_null=False))
    rows = pl.concat(slices).hstack(places).drop_nulls("group_id")
    stride = -(-total // _SAMPLE_ROWS)
    rows = rows.filter((pl.col("group_id").rank("dense") - 1) % stride == 0)
    rows = rows.unique([*_GROUP, "log", "rollout_id", "extra"], keep="first", maintain_order=True)
    return rows.head(10 * _SAMPLE_ROWS)


def _read_slices(log: Log, read_part: ReadPart) -> Iterator[pl.DataFrame]:
    for chunk in log.chunks:
        for rows in chunk.parts:
            if "rows" not in rows.tables or not (counts := _keep_current(rows.steps)):
                continue
            offset, length, _ = rows.tables["rows"]
            found = read_part(part_file(rows.part, "rows")).slice(offset, length)
            if len(counts) < len(rows.steps):
                steps = pl.Series([count.step for count in counts], dtype=pl.Int64)
                found = found.filter(pl.col("step").is_in(steps.implode(), nulls_equal=True))
            # A part holds the run's name from the time of parsing, which may have changed since.
            yield found.with_columns(found["run_id"].replace(chunk.run_id, ""))


def _keep_current(counts: Iterable[StepCount]) -> list[StepCount]:
    """Drop copies and rows that a restart replaced, which never join a current group."""
    return [count for count in counts if not count.copied and not count.launch]


def _decode_extras(rows: pl.DataFrame) -> list[Record]:
    return [flatten(parse_object(text) or {}) if text else {} for text in rows["extra"]]
