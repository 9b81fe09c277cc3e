"""Choose the rollouts to grade: some steps, or a sample of whole groups."""

import polars as pl
from xxhash import xxh3_64_intdigest

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._transforms.frames import GROUP_KEY, PLACE

ROW_KEY = [*GROUP_KEY, "rollout_id", *PLACE]


def choose_rollouts(
    rollouts: pl.LazyFrame, sample: int | None, steps: tuple[int, int] | None
) -> pl.DataFrame:
    """Groups are sampled by a hash of their name, so a larger sample includes a smaller one."""
    rows = rollouts.select(ROW_KEY).collect()
    if steps and (rows := rows.filter(pl.col("step").is_between(*steps))).is_empty():
        raise RlgroupError(f"The run has no step in {steps[0]}-{steps[1]}.")
    if sample is None:
        return rows
    if sample < 1:
        raise RlgroupError(f"The sample must be at least 1 rollout, not {sample}.")
    parts = [pl.col(name) for name in GROUP_KEY[:-1]] + [pl.coalesce("group_id", "rollout_id")]
    name = pl.concat_str((part.cast(pl.String).fill_null("") for part in parts), separator="\n")
    rows = rows.with_columns(name=name)
    groups = rows.group_by("name").len()
    hashes = pl.Series([xxh3_64_intdigest(n.encode()) for n in groups["name"]], dtype=pl.UInt64)
    size = pl.col("len")
    drawn = groups.with_columns(hash=hashes).sort("hash", "name")
    drawn = drawn.filter(size.cum_sum() - size < sample)
    return rows.join(drawn, "name", "semi").drop("name")
