"""Find steps that are still being written, so that they raise no alerts."""

import polars as pl
from msgspec.structs import replace

from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._formats.places import name_runs
from rlgroup_frames._ingest.file_names import assign_runs
from rlgroup_frames._store.manifest import Chunk, Log, Manifest, StepCount, launch_suffix

_COMPARED_STEPS = 5


def find_unfinished_steps(catalog: Catalog) -> dict[str, int]:
    """By run: its newest step, if that has fewer rollouts or rewards than a recent step."""
    steps = catalog.frame("steps").drop_nulls("step").sort("step")
    split = ["run_id", "split"]
    usual = (
        pl.col(name) >= pl.col(name).shift().rolling_max(_COMPARED_STEPS, min_samples=1).over(split)
        for name in ("n_rollouts", "n_rewards")
    )
    # NaN is a reward that has arrived.
    broken = catalog["group_facts"].group_by(*split, "step").agg(pl.col("n_non_finite").sum())
    steps = steps.join(broken.collect(), [*split, "step"], nulls_equal=True, maintain_order="left")
    steps = steps.with_columns(n_rewards=pl.col("n_scored") + pl.col("n_non_finite"))
    is_newest = pl.col("step") == pl.col("step").max().over("run_id")
    newest = steps.filter(is_newest & ~pl.all_horizontal(usual).fill_null(False))
    return dict(newest.select("run_id", "step").iter_rows())


def drop_steps(catalog: Catalog, steps: dict[str, int]) -> Manifest:
    """The catalog's manifest without one step of each of these runs."""
    run_of = assign_runs(catalog.manifest.counted())
    names = name_runs(run_of.values())

    def is_kept(count: StepCount, log: Log) -> bool:
        # One log may hold several runs, or a run's rows from before and after a restart.
        run = (count.run_id or names[run_of[log]]) + launch_suffix(count.launch)
        return run not in steps or count.step != steps[run]

    def thin_out(chunk: Chunk, log: Log) -> Chunk:
        parts = [replace(p, steps=[c for c in p.steps if is_kept(c, log)]) for p in chunk.parts]
        return replace(chunk, parts=parts)

    logs = [
        replace(log, chunks=[thin_out(chunk, log) for chunk in log.chunks])
        if log in run_of and not log.layout.updates
        else log
        for log in catalog.manifest.logs
    ]
    return replace(catalog.manifest, logs=logs)
