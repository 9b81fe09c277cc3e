"""The trainer's own curves, each given to the run that it lies nearest to."""

import os
import re

import polars as pl

from rlgroup_frames._engine.registry import StoreTables, empty, run_table
from rlgroup_frames._ingest.find import log_order
from rlgroup_frames._store.manifest import split_launch

# The names under which trainers log what we look at, after any `train/` or `actor/`.
ROLES = {
    "entropy": r"(mean_|policy_)?entropy(_loss|_avg|/mean)?",
    "kl": r"kl|kl_loss|kl_div|approx_kl|ppo_kl|objective/kl",
    "clip_share": r"clip_ratio(/region_mean)?|(pg_)?clip_?frac(tion)?",
    "grad_norm": r"grad(ient)?_norm",
}


def role_of(name: pl.Expr) -> pl.Expr:
    plain = name.str.to_lowercase().str.replace(r"^(train|actor|policy|optim|loss)[/_.]", "")
    return pl.coalesce(
        pl.when(plain.str.contains(f"^(?:{names})$")).then(pl.lit(role))
        for role, names in ROLES.items()
    )


@run_table()
def metrics(t: StoreTables) -> pl.DataFrame:
    homes = {split_launch(run.name)[0]: next(iter(run.logs)).run.root for run, _ in t.stored_runs}
    frames = []
    for name in sorted(t.manifest.curves, key=log_order):
        if (curves := t.manifest.curves[name]).file:
            path, launch = split_launch(name)
            run, distance = _nearest(path, homes)
            logged = pl.when(pl.col("run_id").is_in(list(homes))).then("run_id")
            rows = t.stored_part(curves.file)
            # A table of several runs, none of which we know, says nothing about ours.
            own = pl.lit(run if rows["run_id"].n_unique() == 1 else None, pl.String)
            frames.append(
                rows.with_columns(
                    run_id=pl.coalesce(logged, own) + launch,
                    source_file=pl.lit(path),
                    folder=pl.lit(re.sub(r"/checkpoint-\d+$", "", os.path.dirname(path))),
                    distance=-1 if curves.named else distance,
                )
            )
    if not frames:
        return empty("metrics")
    curve = ["run_id", "name"]
    # One folder gives each curve. A restart writes a further file into it, and that one wins.
    rows = pl.concat(frames).filter(pl.col("distance") == pl.col("distance").min().over(curve))
    rows = rows.filter(
        (pl.col("folder") == pl.col("folder").last().over(curve)) | (pl.col("distance") < 0)
    )
    rows = rows.unique([*curve, "step"], keep="last").sort(*curve, "step")
    return rows.with_columns(role=role_of(pl.col("name")))


def _nearest(path: str, homes: dict[str, str]) -> tuple[str | None, int]:
    """The run that a file belongs to, if one stands out, and how many folders lie between them."""
    parts = path.split("/")
    words = {*parts, os.path.splitext(parts[-1])[0]}

    def distance(run: str) -> int:
        home = homes[run].split("/")
        shared = max(n for n in range(len(parts)) if parts[:n] == home[:n])
        is_named = run.rpartition("/")[2] in words
        # The run's name in the path counts most, then folders up from the run, then folders down.
        up, down = len(home) - shared, len(parts) - shared
        return (0 if is_named else 100) + 10 * up + down

    first, *others = sorted(homes, key=distance)
    return (None if others and distance(others[0]) == distance(first) else first), distance(first)
