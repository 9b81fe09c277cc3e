"""Shuffle rollouts into an order that stays the same when the sample or the logs grow."""

import numpy as np
import polars as pl
from xxhash import xxh3_64_intdigest

from rlgroup_frames._transforms.frames import GROUP_KEY

ID_COLUMNS = [*GROUP_KEY, "rollout_id", "source_file", "source_line"]
_TEXTS = ["prompt", "earlier_turns", "response", "message_spans"]
# Rewards that agree to this many decimals are a tie.
_DECIMALS = 6


def list_rollouts(rollouts: pl.LazyFrame) -> pl.DataFrame:
    """List the rollouts that have a response, shuffled.

    `wins` is the share of a rollout's group that scored lower than it, and `losses` the share that
    scored higher.
    """
    is_scored = pl.col("reward").is_finite() & pl.col("group_id").is_not_null()
    reward = pl.when(is_scored).then(pl.col("reward").round(_DECIMALS))
    size = reward.count().over(GROUP_KEY)
    listed = (
        rollouts.with_row_index("row")
        .filter(pl.col("response").is_not_null())
        .select("row", *GROUP_KEY, "rollout_id", "reward")
        .collect(engine="streaming")
        .with_columns(
            wins=((reward.rank("min").over(GROUP_KEY) - 1) / size).fill_null(0),
            losses=((size - reward.rank("max").over(GROUP_KEY)) / size).fill_null(0),
        )
    )
    return listed[np.argsort(_hash_names(listed), kind="stable")]


def add_texts(drawn: pl.DataFrame, rollouts: pl.LazyFrame) -> pl.DataFrame:
    texts = (
        rollouts.with_row_index("row")
        .filter(pl.col("row").is_in(drawn["row"].implode()))
        .select("row", "source_file", "source_line", *_TEXTS)
        .collect(engine="streaming")
    )
    return drawn.join(texts, "row", maintain_order="left")


def _hash_names(listed: pl.DataFrame) -> np.ndarray:
    """Hash each rollout's run, split, step and id. Repeated ids are numbered first."""
    parts = pl.col("run_id", "split", "step", "rollout_id").cast(pl.String).fill_null("")
    names = listed.select(name=pl.concat_str(parts, separator="\n"))
    distinct = names.select(pl.format("{}\n{}", "name", pl.int_range(pl.len()).over("name")))
    hashes = map(xxh3_64_intdigest, map(str.encode, distinct.to_series()))
    return np.fromiter(hashes, np.uint64, len(listed))
