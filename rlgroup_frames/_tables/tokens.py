"""Single tokens, and how far sampler and trainer disagree on them."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from rlgroup_frames._engine.registry import PartitionTables, empty, partition_table
from rlgroup_frames._formats.token_lists import MISSING
from rlgroup_frames._ingest.token_keeping import LISTS, is_sampled, is_worst
from rlgroup_frames._transforms.frames import GROUP_KEY, PLACE, STEP_KEY
from rlgroup_frames._transforms.mismatch import pool_sums
from rlgroup_frames.schema._tokens import SUMS

_ABOUT = [*GROUP_KEY, "rollout_id", "data_source", *PLACE]
_TOKENS_IN_FILE = 1 << 20


@partition_table(["grouped", "calls"])
def rollout_mismatch(t: PartitionTables) -> pl.DataFrame:
    if (stored := t.parts.token_lists()) is None:
        return empty("rollout_mismatch")
    rows = _with_rollouts(stored.drop(LISTS).collect(), t)
    rows = rows.filter(pl.col("n_tokens").is_not_null() | pl.col("is_unpaired"))
    rollouts = rows.group_by("response_row", maintain_order=True).agg(
        pl.col(_ABOUT).first(), pl.col(*SUMS).sum(), pl.col("is_unpaired").any()
    )
    n = pl.col("n_tokens").replace(0, None)
    return rollouts.with_columns(
        k1=(0 - pl.col("sum_gap")) / n, k3=pl.col("sum_k3") / n, mean_abs=pl.col("sum_abs") / n
    )


@partition_table(["rollout_mismatch"])
def mismatch(t: PartitionTables) -> pl.DataFrame:
    if (rollouts := t.frame("rollout_mismatch")).is_empty():
        return empty("mismatch")
    unpaired = pl.col("is_unpaired").sum().cast(pl.Int64)
    return rollouts.group_by(STEP_KEY).agg(**pool_sums(), n_unpaired=unpaired).sort(STEP_KEY)


@partition_table(["grouped", "calls"], large=True, uses=["all_tokens"])
def tokens(t: PartitionTables) -> Iterator[pl.DataFrame]:
    if (stored := t.parts.token_lists()) is None:
        return
    rows = _with_rollouts(stored.drop(LISTS).collect(), t)
    is_whole = t.settings.all_tokens or t.plan.has_few_tokens
    rows = rows.with_columns(in_sample=True if is_whole else is_sampled(STEP_KEY))
    rows = rows.filter(pl.col("in_sample") | is_worst(STEP_KEY))
    file = (pl.col("length").cum_sum() - pl.col("length")) // _TOKENS_IN_FILE
    for _, some in rows.group_by(file, maintain_order=True):
        wanted = pl.col("row").is_in(some["row"].implode())
        lists = stored.filter(wanted).select("row", *LISTS).drop_nulls("in_loss").collect()
        if len(some := some.join(lists, "row", maintain_order="left")):
            yield _unpack(some)


def _with_rollouts(rows: pl.DataFrame, t: PartitionTables) -> pl.DataFrame:
    """Add the rollout that each stored row is, or is a turn of. Rows of no rollout are left out."""
    turns = t.frame("calls").select("row", "last_row", turn="seq")
    rows = rows.join(turns, "row", "left").with_columns(response_row=pl.coalesce("last_row", "row"))
    rollouts = t.frame("grouped").select(*_ABOUT, "response_row")
    return rollouts.join(rows.sort("turn", "row"), "response_row", maintain_order="left_right")


def _unpack(rows: pl.DataFrame) -> pl.DataFrame:
    """A row for each token."""
    lengths = rows["length"].to_numpy()
    owner = np.repeat(np.arange(len(rows)), lengths)

    def decode_side(name: str) -> pl.Series:
        blank = np.array([MISSING], "<f8").tobytes()
        packed = b"".join(side or blank * n for side, n in rows[name, "length"].iter_rows())
        return pl.Series(np.frombuffer(packed, "<f8")).replace(MISSING, None)

    def decode_json(name: str, dtype: pl.DataType) -> pl.Series:
        if not rows[name].count():
            return pl.Series([], dtype=dtype).clear(len(owner))
        blank = ("[" + "null," * (n - 1) + "null]" for n in lengths)
        spelled = rows[name].cast(pl.String).fill_null(pl.Series(blank))
        return spelled.str.json_decode(pl.List(dtype)).explode(empty_as_null=False)

    return rows[*_ABOUT, "in_sample", "turn"][owner].with_columns(
        position=np.arange(len(owner), dtype=np.int64) - (lengths.cumsum() - lengths)[owner],
        token_id=decode_json("token_ids", pl.Int64()),
        token=decode_json("texts", pl.String()),
        sampler_logprob=decode_side("sampler"),
        trainer_logprob=decode_side("trainer"),
        in_loss=np.frombuffer(b"".join(rows["in_loss"]), np.bool_),
    )
