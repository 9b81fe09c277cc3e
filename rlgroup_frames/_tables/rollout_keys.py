"""Keys that match saved values to their rollouts, even after a file or run is renamed."""

import polars as pl
from xxhash import xxh3_64_intdigest

from rlgroup_frames._engine.registry import PartitionTables, empty, partition_table
from rlgroup_frames._tables.texts import load_texts, split_by_part
from rlgroup_frames._transforms.frames import IDENTITY, IS_TRAINING
from rlgroup_frames.schema._made_up_ids import strip_file_name

# These stay the same however the log is parsed.
_BARE = [
    IS_TRAINING,
    strip_file_name(pl.col("rollout_id")),
    strip_file_name(pl.col("logged_group_id")),
    pl.col("step", "task_id", "prompt_key", "response_key", "response_chars", "n_turns", "first"),
]
# `episodes` has the reward as it was logged, before any weights.
_REST = pl.col("reward", "components", "extra", "reference_key", "data_source")


@partition_table(["episodes"])
def rollout_keys(t: PartitionTables) -> pl.DataFrame:
    rows, frames = t.frame("episodes"), [empty("rollout_keys")]
    # Each key includes the step's first response, to tell a restarted step from the original, which
    # may share some responses. Events skip this: they have unique ids, and their first rollout may
    # still be running.
    first = pl.col("response_key").first().over("step_number", "source_file")
    rows = rows.with_columns(first=None if t.parts.holds_events else first)
    for _, some in split_by_part(rows, t.parts):
        some = load_texts(some, t.parts, ["extra"])
        keys = {
            "key": _digest(some.select(*_BARE, _REST)),
            "bare_key": _digest(some.select(_BARE)),
            "place_key": _digest(some.select(IDENTITY)),
        }
        frames.append(some.select(IDENTITY).with_columns(**keys))
    t.parts.forget_text()
    return pl.concat(frames)


def _digest(rows: pl.DataFrame) -> pl.Series:
    texts = rows.select(pl.concat_str(pl.all().cast(pl.String).fill_null("\0"), separator="\x1f"))
    digests = map(xxh3_64_intdigest, texts.to_series().cast(pl.Binary).to_list())
    return pl.Series(list(digests), dtype=pl.UInt64)


def look_up(keys: pl.DataFrame, kept: pl.LazyFrame, key: str) -> pl.DataFrame:
    """The saved `value` and `quote` for each row of `keys`, or null.

    A rollout that has moved is matched by its content alone, unless rollouts with that content have
    different values.
    """
    own = kept.join(keys.lazy(), key, "semi", maintain_order="left").collect()
    in_place = own.unique([key, "place_key"], keep="first").with_columns(is_in_place=True)
    moved = own.filter(pl.col("value").n_unique().over(key) == 1).unique(key, keep="first")
    rows = keys.join(in_place, [key, "place_key"], "left", maintain_order="left")
    rows = rows.join(moved, key, "left", suffix="_moved", maintain_order="left")
    return rows.select(
        pl.when("is_in_place").then(name).otherwise(f"{name}_moved") for name in ("value", "quote")
    )
