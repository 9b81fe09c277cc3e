"""The trainer's own curves, each assigned to the run whose folder is nearest."""

import os
import re

import polars as pl

from rlgroup_frames._engine.registry import StoreTables, empty, run_table
from rlgroup_frames._ingest.find import log_order
from rlgroup_frames._store.manifest import split_launch

# Entropy and KL are recognized by a word anywhere in a curve's name.
_WORDS = {"entropy": "entropy", "kl": r"kl\d?|kld|kldiv"}
# With one of these words the curve is something else.
_OTHER_WORDS = [
    # A setting.
    "coef|coeff|coefficient|beta|alpha|weight|target|threshold|bonus|ctl|lr",
    # Another statistic than the mean.
    r"min|max|std|var|variance|p\d+|quantile|low|high|top|count|num|frac|fraction|ratio|mask|masked",
    "diff|delta|change|cov|grad|clip|clipped|time|timing|perf",
    # Not about the policy in training.
    "eval|val|validation|test|cross|value|teacher|answer|semantic",
    # The sampler against the trainer.
    "mismatch|error|corr|correction|sample|sampler|sampling|inference|vllm",
]
# These must match the whole name, after any `train/` or `actor/`. That excludes
# `response_length/clip_ratio` and a critic's `grad_norm`.
_NAMES = {
    "clip_share": r"clip_ratio(/region_mean)?|(pg_)?clip_?frac(tion)?",
    "grad_norm": r"grad(ient)?_norm",
}


def role_of(name: pl.Expr) -> pl.Expr:
    """The `role` of the curve with this name, such as `entropy`. Null for any other curve."""
    plain = name.str.to_lowercase().str.replace(r"^(train|actor|policy|optim|loss)[/_.]", "")

    def has_word(words: str) -> pl.Expr:
        return plain.str.contains(f"(?:^|[^a-z0-9])(?:{words})(?:$|[^a-z0-9])")

    is_other = has_word("|".join(_OTHER_WORDS))
    tests = {role: has_word(words) & ~is_other for role, words in _WORDS.items()}
    tests |= {role: plain.str.contains(f"^(?:{names})$") for role, names in _NAMES.items()}
    return pl.coalesce(pl.when(test).then(pl.lit(role)) for role, test in tests.items())


@run_table()
def metrics(t: StoreTables) -> pl.DataFrame:
    homes = {split_launch(run.name)[0]: next(iter(run.logs)).run.root for run, _ in t.stored_runs}
    frames = []
    for name in sorted(t.manifest.curves, key=log_order):
        if (curves := t.manifest.curves[name]).file:
            path, launch = split_launch(name)
            run, distance = _find_nearest_run(path, homes)
            logged = pl.when(pl.col("run_id").is_in(list(homes))).then("run_id")
            rows = t.stored_part(curves.file)
            # If a file covers several runs, its location does not say which of them is ours.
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
    # Take each curve from the nearest folder. If a restart added a file there, the later one wins.
    rows = pl.concat(frames).filter(pl.col("distance") == pl.col("distance").min().over(curve))
    rows = rows.filter(
        (pl.col("folder") == pl.col("folder").last().over(curve)) | (pl.col("distance") < 0)
    )
    rows = rows.unique([*curve, "step"], keep="last").sort(*curve, "step")
    roles = rows.select(pl.col("name").unique()).with_columns(role=role_of(pl.col("name")))
    return rows.join(roles, "name", "left", maintain_order="left")


def _find_nearest_run(path: str, homes: dict[str, str]) -> tuple[str | None, int]:
    """The run nearest to a file, or None for a tie, and its distance."""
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
