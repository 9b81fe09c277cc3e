"""Find, page, plot and export the rollouts that match a filter."""

from typing import IO

import polars as pl
from pyarrow import parquet

from rlgroup_frames._queries.browsing.filters import Filter, Where
from rlgroup_frames._queries.browsing.snapshot import Snapshot
from rlgroup_frames._secrets import mask_texts
from rlgroup_frames.schema import TABLES

# A column, and whether its highest values come first.
ORDERS = {
    "earliest": ("step", False),
    "latest": ("step", True),
    "highest reward": ("reward", True),
    "lowest reward": ("reward", False),
    "highest advantage": ("advantage", True),
    "lowest advantage": ("advantage", False),
    "longest": ("response_chars", True),
    "shortest": ("response_chars", False),
}
_MOST_POINTS, _EXPORT_ROWS = 150, 2048
_ROLLOUTS = "rollouts r join _figures using (_place)"


def find_matches(snapshot: Snapshot, wanted: Filter) -> pl.DataFrame:
    """A narrow row per match, so that paging, sorting and plotting need no second search."""
    where = Where(snapshot, wanted)
    rows = _ROLLOUTS if wanted.answer else "rollouts r"
    found = snapshot.fetch(f"select _place from {rows} where {where.text}", **where.values)
    figures = snapshot.figures
    if len(found) == len(figures):
        return figures
    return figures[figures["_place"].search_sorted(found["_place"].sort())]


def choose_page(matches: pl.DataFrame, order: str, start: int, size: int) -> list[int]:
    """The `_place` of each match on a page. Ties keep the log order, and NaN comes last."""
    column, descending = ORDERS[order]
    value = pl.col(column).cast(pl.Float64).fill_nan(None)
    ranked = matches.lazy().sort(value, "_place", descending=[descending, False], nulls_last=True)
    return ranked.select("_place").slice(start, size).collect().to_series().to_list()


def count_scope(snapshot: Snapshot, wanted: Filter) -> pl.DataFrame:
    """Count all rollouts in the filter's run, split, source and steps, by run, split and step."""
    where = Where(snapshot, wanted.keep_scope())
    return snapshot.fetch(
        f"""select run_id, split, step, sum(n_rollouts)::bigint as n_rollouts
        from _sizes r where {where.text} group by all""",
        **where.values,
    )


def trace_matches(matches: pl.DataFrame, scope: pl.DataFrame) -> pl.DataFrame:
    """For each run, split and bin of steps: the matches' share, mean reward and mean advantage."""
    key, means = ["run_id", "split", "step"], ["reward", "advantage"]
    finite = {name: pl.col(name).filter(pl.col(name).is_finite()) for name in means}
    sums = matches.group_by(key).agg(
        *(value.sum() for value in finite.values()),
        *(value.len().alias(f"n_{name}") for name, value in finite.items()),
        n_matches=pl.len(),
    )
    sums = sums.with_columns(pl.col("run_id", "split").cast(pl.String))
    steps = scope.drop_nulls("step").join(sums, key, "left", nulls_equal=True).sort("step")
    width = (pl.len() + _MOST_POINTS - 1) // _MOST_POINTS
    stretch = (pl.int_range(pl.len()) // width).over("run_id", "split")
    return (
        steps.with_columns(stretch=stretch)
        .group_by("run_id", "split", "stretch")
        .agg(
            *(pl.col(name).sum() / pl.col(f"n_{name}").sum() for name in means),
            pl.col("n_matches").sum(),
            first=pl.col("step").min(),
            last=pl.col("step").max(),
            share=pl.col("n_matches").sum() / pl.col("n_rollouts").sum(),
        )
        .sort("run_id", "split", "first")
    )


def export_matches(snapshot: Snapshot, wanted: Filter, file: IO[bytes]) -> None:
    """Write masked rows as Parquet. Masking shifts text, so `message_spans` is left out."""
    where = Where(snapshot, wanted)
    schema = {n: dtype for n, dtype in TABLES["rollouts"].schema.items() if n != "message_spans"}
    query = f"select {', '.join(schema)}, advantage from {_ROLLOUTS} where {where.text}"
    written = pl.DataFrame(schema=schema | {"advantage": pl.Float64}).to_arrow().schema
    with snapshot.open_cursor() as cursor, parquet.ParquetWriter(file, written) as writer:
        for batch in cursor.sql(query, params=where.values).to_arrow_reader(_EXPORT_ROWS):
            rows = pl.DataFrame(batch)
            masked = (mask_texts(column) for column in rows if column.dtype == pl.String)
            writer.write_table(rows.with_columns(masked).to_arrow())
