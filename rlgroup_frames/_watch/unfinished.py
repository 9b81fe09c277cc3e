"""Tell a step that is still being written from a whole one, and leave it out."""

import polars as pl
from msgspec.structs import replace

from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._store.manifest import Chunk, Manifest

_COMPARED_STEPS = 5


def unfinished_steps(catalog: Catalog) -> dict[str, int]:
    """By run: its newest step, if that has fewer rollouts or rewards than one of those before."""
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


def without_steps(catalog: Catalog, steps: dict[str, int]) -> Manifest:
    """The catalog's manifest, in which these steps do not count."""
    left_out = {
        log: steps[run.name]
        for run, _ in catalog.stored_runs
        if run.name in steps
        for log in run.logs
    }

    def thinned(chunk: Chunk, step: int | None) -> Chunk:
        parts = [replace(p, steps=[c for c in p.steps if c.step != step]) for p in chunk.parts]
        return replace(chunk, parts=parts)

    logs = [
        replace(log, chunks=[thinned(c, left_out[log]) for c in log.chunks])
        if log in left_out
        else log
        for log in catalog.manifest.logs
    ]
    return replace(catalog.manifest, logs=logs)
