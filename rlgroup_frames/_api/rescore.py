"""`rescore`: grade stored rollouts anew, into a store of their own."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl
from msgspec.structs import replace

from rlgroup_frames._api.audit import audit
from rlgroup_frames._api.opening import Opened
from rlgroup_frames._api.run import Run, read
from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._formats.rescored import LASTING_QUIRKS, Rescored
from rlgroup_frames._report.progress import progress_bar
from rlgroup_frames._rescoring.parts import Grader, Written, rescored_part, running
from rlgroup_frames._store.folder import Store
from rlgroup_frames._store.leases import Lease
from rlgroup_frames._store.manifest import Chunk, Manifest
from rlgroup_frames._tables.runs import how_many_have
from rlgroup_frames._workers import Workers

# These described the old rewards, or are already applied to the rows.
_UNSET = ["format", "columns", "group_by", "reward_range", "reward_weights", "metric", "only_new"]
_ROLLOUT = ["run_id", "split", "step", "rollout_id"]
_CALL = ["run_id", "rollout_id", "attempt_id", "seq", "source_file", "source_line"]
# A file of `rollouts`, and the files of some other tables of its partition.
Work = tuple[Path, dict[str, list[Path]]]


def rescore(
    run: Any,
    function: str | Callable[..., Any],
    *,
    out: str | os.PathLike[str] | None = None,
    timeout: float = 30,
    workers: int | None = None,
    ray: str | None = None,
) -> Run:
    """Run a grader over a run's rollouts. The run itself is left as it is.

    Args:
        run: A `Run`, or anything that `read` takes.
        function: The grader, `"FILE.py:FUNCTION"`, or `"math-verify"`. It has verl's signature,
            `(data_source, solution_str, ground_truth, extra_info)`; TRL's, `(completions,
            **kwargs)`; or just `(response, reference)`. It returns a number, or components whose
            `score` or `reward`, or else whose sum, is the total.
        out: A new folder, which becomes an audited store. Without it, the store is temporary.
        timeout: Seconds for each call. A call that takes longer, raises or returns no finite
            number leaves its rollout with a null reward and the `error`.
        workers: How many processes grade. The default is one per core.
        ray: The address of a running Ray cluster to grade on instead. It needs `out`.

    Returns:
        The rollouts under their new rewards. Its `rescored` table has the old ones beside them.

    Raises:
        RlgroupError: If the grader cannot be loaded, the run has no text, or `out` is in use.

    >>> rollouts = pl.DataFrame({"prompt": "2+2", "response": ["4", "5"], "gts": "4", "reward": 1})
    >>> strict = rescore(rollouts, lambda response, reference: response == reference, workers=1)
    >>> strict.rescored.select("old_reward", "reward").collect().rows()
    [(1.0, 1.0), (1.0, 0.0)]
    """
    old = (run if isinstance(run, Run) else read(run))._opened.catalog
    if old["rollouts"].select("response").drop_nulls().head(1).collect().is_empty():
        raise RlgroupError("The run holds no responses to grade. Audit its logs without --no-text.")
    if not timeout > 0:
        raise RlgroupError(f"The time-out must be above 0 seconds, not {timeout}.")
    pool = Workers(workers, ray)
    if out is None:
        if ray:
            raise RlgroupError("--ray needs a store. Add --out DIR.")
        store = Store.temporary(lease := Lease())
        manifest = _graded(old, store, function, timeout, pool)
        return Run(Opened(Catalog(store, store, manifest, manifest.settings, pool, lease)))
    store = Store.at(out)
    with store.writing():
        if store.manifest().logs:
            raise RlgroupError(f"{out} is a store already. Give --out a new folder.")
        store.commit(_graded(old, store, function, timeout, pool))
    audit(store.path, out=store.path, workers=workers, ray=ray)
    return read(store.path)


def _graded(old: Catalog, store: Store, function: Any, timeout: float, pool: Workers) -> Manifest:
    if pool.ray:
        return _manifest(
            old, store, pool.map(partial(_on_a_node, store, function, timeout), _work(old), 1)
        )
    total = how_many_have(old, "source_line")
    with (
        running(function, pool.width, timeout) as grader,
        progress_bar(total, "Grading") as advance,
    ):
        written = (_one_file(work, grader, store, advance) for work in _work(old))
        return _manifest(old, store, written)


def _work(old: Catalog) -> Iterator[Work]:
    names = ["replayed", "calls", "requests"]
    for rollouts, *others in zip(*map(old.files_by_partition, ["rollouts", *names]), strict=True):
        yield from ((file, dict(zip(names, others, strict=True))) for file in rollouts)


def _one_file(work: Work, grader: Grader, store: Store, advance: Callable[[int], Any]) -> Written:
    file, others = work
    rows = pl.read_parquet(file, glob=False)
    key = [*_ROLLOUT, "group_id", "source_file", "source_line"]
    columns = [*key, "advantage", "grouped_by"]
    replayed = pl.read_parquet(others["replayed"], columns=columns, glob=False).unique(key)
    before = rows[key].join(replayed, key, "left", nulls_equal=True, maintain_order="left")
    return rescored_part(rows, before, _calls_of(rows, others), grader, store, advance)


def _calls_of(rows: pl.DataFrame, files: dict[str, list[Path]]) -> pl.DataFrame:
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


def _on_a_node(store: Store, function: Any, timeout: float, work: Work) -> Written:
    with running(function, 1, timeout) as grader:
        return _one_file(work, grader, store, lambda _: None)


def _manifest(old: Catalog, store: Store, written: Iterator[Written]) -> Manifest:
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
    # Kept values may depend on the old reward.
    kept = [f"behaviors.{name}" for name in old.manifest.marks]
    manifest = Manifest(
        settings=old.settings.without([*_UNSET, *kept]), curves=dict(old.manifest.curves)
    )
    for file in filter(None, (curves.file for curves in manifest.curves.values())):
        manifest.seals[file] = store.write(file, old.stored_part(file))
    for pieces, seals in written:
        manifest.seals |= seals
        for path, components, rows in pieces:
            records = sum(count.rows for count in rows.steps)
            logs[path].chunks.append(
                Chunk(0, 0, records=records, components=components, parts=[rows])
            )
    manifest.logs = [
        logs[path] for path in dict.fromkeys(log.path for log in old.manifest.logs) if path in logs
    ]
    return manifest
