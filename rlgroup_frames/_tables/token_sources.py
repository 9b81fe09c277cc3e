"""Fetch stored per-token lists, also where the trainer wrote its own into another file.

slime's update holds all the lists again, and so replaces them. prime-rl's holds only the trainer's
log-probabilities, along one branch of a trace.
"""

from collections.abc import Iterator

import msgspec
import numpy as np
import polars as pl

from rlgroup_frames._engine.parts import Parts
from rlgroup_frames._formats.token_lists import MISSING, TokenLists
from rlgroup_frames._ingest.token_keeping import sum_lists
from rlgroup_frames.schema._quirks import Quirk
from rlgroup_frames.schema._tokens import SUMS, TOKEN_FIGURES

_TOKENS_AT_ONCE = 1 << 20


def split_into_batches(rows: pl.DataFrame) -> Iterator[pl.DataFrame]:
    """Split the rows into batches whose tokens fit in memory."""
    batch = (pl.col("length").cum_sum() - pl.col("length")) // _TOKENS_AT_ONCE
    return (some for _, some in rows.group_by(batch, maintain_order=True))


def apply_token_updates(rows: pl.DataFrame, parts: Parts) -> pl.DataFrame:
    """Add `update_rows`, and recompute the sums of the rows that have updates."""
    figures = parts.token_figures(of_updates=True)
    if figures.is_empty():
        return rows.with_columns(update_rows=pl.lit(None, pl.List(pl.Int64)))
    updates = parts.updates().select("row", "rollout_id", "split", "step")
    updates = updates.join(figures, "row", maintain_order="left")
    if Quirk.CROSSES_STEPS in parts.partition.quirks:
        found = updates.group_by("rollout_id").agg(update_rows="row")
        rows = rows.join(found, "rollout_id", "left", maintain_order="left")
        for some in split_into_batches(rows.drop_nulls("update_rows")):
            rows = rows.update(_sum_again(read_lists(some, parts)), "row", include_nulls=True)
        return rows
    key = ["split", "step", "source_line"]
    updates = updates.with_columns(source_line=pl.col("rollout_id").cast(pl.Int64))
    updates = updates.unique(key, keep="last").with_columns(update_rows=pl.concat_list("row"))
    found = rows.select("row", *key).join(updates.drop("row"), key)
    replaced = found.select(*TOKEN_FIGURES, "update_rows")
    return pl.concat([rows.join(found, "row", "anti"), replaced], how="diagonal").sort("row")


def read_lists(rows: pl.DataFrame, parts: Parts) -> pl.DataFrame:
    """Add the stored per-token lists to rows of `token_rows`."""
    lists = parts.token_lists(rows["row"])
    updated = rows.drop_nulls("update_rows").select("row", "update_rows")
    if len(updated):
        pairs = updated.explode("update_rows", empty_as_null=False)
        updates = parts.token_lists(pairs["update_rows"], of_updates=True)
        updates = pairs.join(updates, left_on="update_rows", right_on="row", maintain_order="left")
        if Quirk.CROSSES_STEPS in parts.partition.quirks:
            lists = lists.update(_merge_branches(lists, updates), "row")
        else:
            lists = lists.update(updates.drop("update_rows"), "row", include_nulls=True)
    return rows.join(lists, "row", maintain_order="left")


def _merge_branches(lists: pl.DataFrame, updates: pl.DataFrame) -> pl.DataFrame:
    """The trainer's log-probabilities of each updated trace. For each token, the newest wins."""
    streams, folded = updates["row", "branches", "trainer"].rows_by_key("row"), {}
    for row, spelled, in_loss in lists["row", "branches", "in_loss"].iter_rows():
        if row not in streams or spelled is None:
            continue
        branches, trainer = msgspec.json.decode(spelled), np.full(len(in_loss), MISSING, "<f8")
        for index, packed in streams[row]:
            rest = np.frombuffer(packed, "<f8")
            for start, length in branches[int(index)] if 0 <= int(index) < len(branches) else ():
                own, rest = rest[:length], rest[length:]
                if start >= 0:
                    np.copyto(trainer[start : start + len(own)], own, where=own != MISSING)
        folded[row] = trainer.tobytes()
    return pl.DataFrame(list(folded.items()), {"row": pl.Int64, "trainer": pl.Binary}, orient="row")


def _sum_again(rows: pl.DataFrame) -> pl.DataFrame:
    rows = rows.drop_nulls(["sampler", "trainer"])
    lists = [
        TokenLists(np.frombuffer(mask, np.bool_), np.frombuffer(s, "<f8"), np.frombuffer(t, "<f8"))
        for mask, s, t in rows["in_loss", "sampler", "trainer"].iter_rows()
    ]
    schema = {name: dtype for name, (dtype, _) in SUMS.items()}
    sums = [own[: len(SUMS)] for own in sum_lists(lists)]
    return pl.DataFrame(sums, schema, orient="row").with_columns(rows["row"])
