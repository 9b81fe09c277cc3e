"""`rescore`: grade stored rollouts with another grader, and write them to a new store."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
from msgspec.structs import replace

from rlgroup_frames._api.audit import audit
from rlgroup_frames._api.keeping import carry_marks
from rlgroup_frames._api.opening import Opened
from rlgroup_frames._api.run import Run, open_run, read
from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._formats.rescored import LASTING_QUIRKS, Rescored
from rlgroup_frames._report.progress import show_progress
from rlgroup_frames._rescoring.choosing import ROW_KEY, choose_rollouts
from rlgroup_frames._rescoring.inputs import list_inputs
from rlgroup_frames._rescoring.parts import Grader, Written, rescore_part, start_graders
from rlgroup_frames._store.folder import Store
from rlgroup_frames._store.leases import Lease
from rlgroup_frames._store.manifest import Chunk, Manifest
from rlgroup_frames._workers import Workers
from rlgroup_frames.schema._quirks import Quirk

_ROLLOUTS_PER_TASK = 1000
# Settings that the new store drops: they describe the old rewards, or are already applied.
_UNSET = ["format", "columns", "group_by", "reward_range", "reward_weights", "metric", "only_new"]
_ROLLOUT = ["run_id", "split", "step", "rollout_id"]
_CALL = ["run_id", "rollout_id", "attempt_id", "seq", "source_file", "source_line"]


class Work(NamedTuple):
    """One file of `rollouts`, and what is needed to grade it."""

    file: Path
    # The same partition's files of `replayed`, `calls` and `requests`.
    others: dict[str, list[Path]]
    # The rollouts to grade, or None for all.
    chosen: pl.DataFrame | None
    size: int
    fields: Mapping[str, str]
    is_trl: bool


def rescore(
    run: Any,
    function: str | Callable[..., Any],
    *,
    out: str | os.PathLike[str] | None = None,
    fields: Mapping[str, str] | None = None,
    sample: int | None = None,
    steps: tuple[int, int] | None = None,
    timeout: float = 30,
    workers: int | None = None,
    ray: str | None = None,
) -> Run:
    """Grade a run's rollouts with another grader. The original run is not changed.

    Args:
        run: A `Run`, or anything that `read` takes.
        function: The grader: a function, `"FILE.py:FUNCTION"` or `"math-verify"`. It may have
            verl's signature, `(data_source, solution_str, ground_truth, extra_info)`; TRL's,
            `(completions, **kwargs)`; or just `(response, reference)`. It returns a number or a
            dictionary of components. A dictionary's total is its `score` or `reward`, or its sum.
        out: A new folder, which becomes an audited store. Without it, the store is temporary.
        fields: Values that the grader needs and the log lacks, by name. Each is a logged field's
            name, `"text:VALUE"`, `"json:VALUE"`, or `"none"` if the trainer did not pass it either.
        sample: Grade only about this many rollouts, in whole groups. The sample is repeatable.
        steps: Grade only the steps from `steps[0]` to `steps[1]`, inclusive.
        timeout: Seconds allowed for each call. If a call takes longer, raises or returns no finite
            number, its rollout gets a null reward and an `error`.
        workers: The most processes to use. The default is one per core.
        ray: The address of a running Ray cluster to grade on. It needs `out`.

    Returns:
        A `Run` with the new rewards. Its `rescored` table shows the old rewards beside them.

    Raises:
        RlgroupError: If the grader cannot be loaded, uses a field that the log lacks or fails on
            every rollout; if the run has no text; or if `out` is already a store.

    >>> import rlgroup_frames as rf
    >>> rollouts = pl.DataFrame({"prompt": "2+2", "response": ["4", "5"], "gts": "4", "reward": 1})
    >>> exact = rf.rescore(rollouts, lambda response, reference: response == reference, workers=1)
    >>> exact.rescored.select("old_reward", "reward").collect().rows()
    [(1.0, 1.0), (1.0, 0.0)]
    """
    old = open_run(run)._opened.catalog
    if old["rollouts"].select("response").drop_nulls().head(1).collect().is_empty():
        raise RlgroupError("The run holds no responses to grade. Audit its logs without --no-text.")
    if not timeout > 0:
        raise RlgroupError(f"The timeout must be above 0 seconds, not {timeout}.")
    pool = Workers(workers, ray)
    is_whole = sample is None and steps is None
    chosen = None if is_whole else choose_rollouts(old["grouped"], sample, steps)
    work = _list_work(old, chosen, fields or {})
    if out is None:
        if ray:
            raise RlgroupError("--ray needs a store. Add --out DIR.")
        store = Store.temporary(lease := Lease())
        manifest = _grade_run(old, work, store, function, timeout, pool)
        return Run(Opened(Catalog(store, store, manifest, manifest.settings, pool, lease)))
    store = Store.at(out)
    with store.writing():
        if store.manifest().logs:
            raise RlgroupError(f"{out} is a store already. Give --out a new folder.")
        store.commit(_grade_run(old, work, store, function, timeout, pool))
    audit(store.path, out=store.path, workers=workers, ray=ray)
    return read(store.path)


def _grade_run(
    old: Catalog, work: list[Work], store: Store, function: Any, timeout: float, pool: Workers
) -> Manifest:
    if pool.ray:
        done = pool.map(partial(_grade_bundle, store, function, timeout), _bundle(work), 1)
        return _build_manifest(old, store, chain.from_iterable(done))
    total = sum(one.size for one in work)
    with (
        start_graders(function, pool.width, timeout) as grader,
        show_progress(total, "Grading") as advance,
    ):
        return _build_manifest(
            old, store, (_grade_file(one, grader, store, advance) for one in work)
        )


def _list_work(old: Catalog, chosen: pl.DataFrame | None, fields: Mapping[str, str]) -> list[Work]:
    names, work = ["replayed", "calls", "requests"], []
    is_trl = any(Quirk.NO_TOTAL_REWARD in run.quirks for run, _ in old.stored_runs)
    for rollouts, *others in zip(*map(old.files_by_partition, ["rollouts", *names]), strict=True):
        for file in rollouts:
            keys = pl.read_parquet(file, columns=ROW_KEY, glob=False)
            own = None if chosen is None else keys.join(chosen, ROW_KEY, "semi", nulls_equal=True)
            if size := len(keys if own is None else own):
                tables = dict(zip(names, others, strict=True))
                work.append(Work(file, tables, own, size, fields, is_trl))
    return work


def _grade_file(work: Work, grader: Grader, store: Store, advance: Callable[[int], Any]) -> Written:
    rows, key = pl.read_parquet(work.file, glob=False), ROW_KEY
    # List the inputs before sampling, so that the sample does not change which fields exist.
    given = list_inputs(rows, work.fields, is_trl=work.is_trl)
    if work.chosen is not None:
        rows = rows.with_row_index().join(work.chosen, key, "semi", nulls_equal=True).sort("index")
        given = [given[n] for n in rows.drop_in_place("index")]
    columns = [*key, "advantage", "grouped_by"]
    replayed = pl.read_parquet(work.others["replayed"], columns=columns, glob=False).unique(key)
    before = rows[key].join(replayed, key, "left", nulls_equal=True, maintain_order="left")
    return rescore_part(rows, given, before, _load_calls(rows, work.others), grader, store, advance)


def _load_calls(rows: pl.DataFrame, files: dict[str, list[Path]]) -> pl.DataFrame:
    if not files["calls"]:
        return pl.DataFrame()
    calls = pl.read_parquet(files["calls"], glob=False).join(
        rows, _ROLLOUT, "semi", nulls_equal=True, maintain_order="left"
    )
    texts = (
        pl.scan_parquet(files["requests"], glob=False)
        .filter(pl.col("rollout_id").is_in(calls["rollout_id"].implode()))
        .select(*_CALL, "response")
        .unique(_CALL)
    )
    return calls.join(texts.collect(), _CALL, "left", nulls_equal=True, maintain_order="left")


def _bundle(work: list[Work]) -> Iterator[list[Work]]:
    """Combine small files into one Ray task, since each task loads the grader again."""
    bundle, size = [], 0
    for one in work:
        bundle.append(one)
        size += one.size
        if size >= _ROLLOUTS_PER_TASK:
            yield bundle
            bundle, size = [], 0
    if bundle:
        yield bundle


def _grade_bundle(store: Store, function: Any, timeout: float, bundle: list[Work]) -> list[Written]:
    with start_graders(function, 1, timeout) as grader:
        return [_grade_file(work, grader, store, lambda _: None) for work in bundle]


def _build_manifest(old: Catalog, store: Store, written: Iterator[Written]) -> Manifest:
    logs = {
        log.path: replace(
            log,
            layout=replace(
                log.layout,
                format=Rescored.name,
                fields={},
                guessed={},
                estimator=decisions.plan.estimator,
                sampled=decisions.sampled,
                kept_quirks=[quirk for quirk in run.quirks if quirk in LASTING_QUIRKS],
            ),
            chunks=[],
            present=False,
        )
        for run, decisions in old.stored_runs
        for log in run.logs
    }
    manifest = Manifest(settings=old.settings.without(_UNSET), curves=dict(old.manifest.curves))
    for file in filter(None, (curves.file for curves in manifest.curves.values())):
        manifest.seals[file] = store.write(file, old.stored_part(file))
    errors = Counter[str | None]()
    for written_logs, seals, counts in written:
        errors += counts
        manifest.seals |= seals
        for path, components, rows in written_logs:
            records = sum(count.rows for count in rows.steps)
            logs[path].chunks.append(
                Chunk(0, 0, records=records, components=components, parts=[rows])
            )
    if not errors[None]:
        raise RlgroupError(
            f"The grader failed on all {errors.total():,} rollouts, so nothing was written. "
            f"The most common error: {errors.most_common(1)[0][0]}"
        )
    paths = dict.fromkeys(log.path for log in old.manifest.logs)
    manifest.logs = [logs[path] for path in paths if path in logs and logs[path].chunks]
    if old.settings.behaviors:
        aside = Store.temporary(lease := Lease())
        new = Catalog(store, aside, deepcopy(manifest), manifest.settings, Workers(1, None), lease)
        carry_marks(old, new, manifest)
    return manifest
