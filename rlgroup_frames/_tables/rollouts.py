"""The tables that hold the logs' text. They are built one part at a time, to bound memory."""

from collections.abc import Iterator

import polars as pl

from rlgroup_frames._engine.registry import PartitionTables, partition_table
from rlgroup_frames._formats.nested import parse_object
from rlgroup_frames._formats.values import as_json
from rlgroup_frames._tables.messages import add_earlier_turns
from rlgroup_frames._tables.rescored import scan_kept_calls
from rlgroup_frames._tables.texts import load_texts, split_by_part
from rlgroup_frames.schema import TABLES, TEXT_COLUMNS
from rlgroup_frames.schema._quirks import Quirk


@partition_table(["grouped", "calls"], large=True)
def rollouts(t: PartitionTables) -> Iterator[pl.DataFrame | int]:
    """Yielding a part's number means: reuse that stored file unchanged."""
    # The calls that `rescore` kept have no stored row, since their turns are already merged.
    parts, calls = t.parts, t.frame("calls").drop_nulls("row")
    for part, rows in split_by_part(t.frame("grouped"), parts):
        is_whole = rows["as_stored"].all() and len(rows) == parts.lengths[part]
        if is_whole and calls.is_empty() and parts.is_complete(part):
            yield part
            continue
        rows = load_texts(rows, parts, TEXT_COLUMNS)
        if Quirk.NO_TOTAL_REWARD in parts.partition.quirks:
            rows = _move_non_rewards(rows, t.plan.components)
        yield add_earlier_turns(rows, calls, parts) if len(calls) else rows


@partition_table(["calls"], large=True)
def requests(t: PartitionTables) -> Iterator[pl.DataFrame]:
    yield from _read_calls(t, pl.lit(True))


@partition_table(["calls"], large=True)
def triplets(t: PartitionTables) -> Iterator[pl.DataFrame]:
    yield from _read_calls(t, pl.col("kept"))


@partition_table(["logged", "turns", "grouped"])
def coverage(t: PartitionTables) -> pl.DataFrame:
    rows, turns = t.frame("grouped"), t.frame("turns")
    names = [name for name in TABLES["rollouts"].columns if name in rows]
    counts = (
        rows.group_by(run="run_id", maintain_order=True)
        .agg(pl.col(names).count().cast(pl.Int64))
        .unpivot(index="run", variable_name="name", value_name="n")
    )
    reward, turn_rows = pl.col("reward"), turns.drop_nulls("episode")
    last = reward.get(pl.col("turn").arg_max()).over("episode")
    lost = turn_rows.filter(reward != 0, reward.ne_missing(last)) if len(turn_rows) else turn_rows
    uneven = (
        lost.unique("episode").group_by(run="run_id").agg(name=pl.lit("uneven_turns"), n=pl.len())
    )
    # Only a run with a partition of its own has repeated rows.
    repeated = [(t.parts.partition.run, "repeated_rows", len(t.frame("logged")) - len(turns))]
    others = pl.DataFrame(repeated, counts.schema, orient="row").filter(pl.col("n") > 0)
    return pl.concat([counts, uneven.cast(counts.schema), others]).rename({"run": "run_id"})


def _read_calls(t: PartitionTables, wanted: pl.Expr) -> Iterator[pl.DataFrame]:
    if Quirk.RESCORED in t.parts.partition.quirks:
        yield from (calls.filter(wanted).collect() for calls in scan_kept_calls(t))
    elif len(calls := t.frame("calls").filter(wanted)):
        for _, some in calls.group_by(t.parts.neighbourhood_of(pl.col("row")), maintain_order=True):
            yield some.with_columns(t.parts.text("response", some["row"]))


def _move_non_rewards(frame: pl.DataFrame, rewards: list[str]) -> pl.DataFrame:
    """Move the numeric fields that are not rewards from `components` to `extra`."""
    components, extras = [], []
    for numbers, extra in frame.select("components", "extra").iter_rows():
        values = parse_object(numbers or "{}") or {}
        kept = {name: values.pop(name) for name in rewards if name in values}
        components.append(as_json(kept) if kept else None)
        extras.append(as_json((parse_object(extra or "{}") or {}) | values) if values else extra)
    return frame.with_columns(
        components=pl.Series(components, dtype=pl.String), extra=pl.Series(extras, dtype=pl.String)
    )
