"""Single tokens, and how far sampler and trainer disagree on them."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from rlgroup_frames._engine.registry import PartitionTables, empty, partition_table
from rlgroup_frames._formats.token_lists import MISSING
from rlgroup_frames._ingest.token_keeping import is_sampled, is_worst
from rlgroup_frames._tables.token_sources import apply_token_updates, read_lists, split_into_batches
from rlgroup_frames._transforms.frames import GROUP_KEY, PLACE, STEP_KEY
from rlgroup_frames._transforms.mismatch import pool_sums
from rlgroup_frames.schema._tokens import SUMS

_ABOUT = [*GROUP_KEY, "rollout_id", "data_source", *PLACE]


@partition_table(["logged"], version=2)
def token_rows(t: PartitionTables) -> pl.DataFrame:
    rows = t.parts.token_figures()
    if rows.is_empty():
        return empty("token_rows")
    own = t.frame("logged").select("row", "rollout_id", "split", "step", "source_line")
    return apply_token_updates(own.join(rows, "row", maintain_order="left"), t.parts)


@partition_table(["token_rows", "grouped", "calls"], version=3)
def rollout_mismatch(t: PartitionTables) -> pl.DataFrame:
    if t.frame("token_rows").is_empty():
        return empty("rollout_mismatch")
    rows = _join_rollouts(t).filter(pl.col("n_tokens").is_not_null() | pl.col("is_unpaired"))
    rollouts = rows.group_by("response_row", maintain_order=True).agg(
        pl.col(_ABOUT).first(),
        pl.col(*SUMS).sum(),
        pl.col("is_unpaired").any(),
        pl.col("surplus").drop_nulls().first(),
    )
    n = pl.col("n_tokens").replace(0, None)
    return rollouts.with_columns(k3=pl.col("sum_k3") / n, mean_abs=pl.col("sum_abs") / n)


@partition_table(["rollout_mismatch"])
def mismatch(t: PartitionTables) -> pl.DataFrame:
    if (rollouts := t.frame("rollout_mismatch")).is_empty():
        return empty("mismatch")
    unpaired = pl.col("is_unpaired").sum().cast(pl.Int64)
    return rollouts.group_by(STEP_KEY).agg(**pool_sums(), n_unpaired=unpaired).sort(STEP_KEY)


@partition_table(["token_rows", "grouped", "calls"], large=True, uses=["all_tokens"])
def tokens(t: PartitionTables) -> Iterator[pl.DataFrame]:
    if t.frame("token_rows").is_empty():
        return
    is_whole = t.settings.all_tokens or t.plan.has_few_tokens
    rows = _join_rollouts(t).with_columns(in_sample=True if is_whole else is_sampled(STEP_KEY))
    for some in split_into_batches(rows.filter(pl.col("in_sample") | is_worst(STEP_KEY))):
        if len(kept := read_lists(some, t.parts).drop_nulls("in_loss")):
            yield _unpack(kept)


def _join_rollouts(t: PartitionTables) -> pl.DataFrame:
    """`token_rows`, joined with the rollout that each row belongs to."""
    turns = t.frame("calls").select("row", "last_row", turn="seq")
    rows = t.frame("token_rows").join(turns, "row", "left").sort("turn", "row")
    rows = rows.with_columns(response_row=pl.coalesce("last_row", "row"))
    rollouts = t.frame("grouped").select(*_ABOUT, "response_row")
    return rollouts.join(rows, "response_row", maintain_order="left_right")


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
