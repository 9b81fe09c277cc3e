"""Read a partition's rows from its parts. Text columns are read only for the rows asked for."""

import threading
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np
import polars as pl

from rlgroup_frames._engine.partitions import Partition, Range
from rlgroup_frames._store.folder import Store
from rlgroup_frames.schema import STORED, TEXT_COLUMNS
from rlgroup_frames.schema._made_up_ids import rename_ids
from rlgroup_frames.schema._tokens import STORED_TOKENS, TOKEN_FIGURES, TOKEN_LISTS

# The text of adjacent parts is read together, up to this size.
_TEXT_BYTES_AT_ONCE = 32 << 20
# A smaller part's text columns are all read at once, since opening it costs more than reading.
_SMALL_PART_BYTES = 256 << 10
_PLACING = ["run_id", "split", "step", "source_file", "rollout_id", "logged_group_id"]
_COMPACT = pl.CompatLevel.oldest()


class Parts:
    """A partition's parts, as if concatenated. `row` is a row's index in that concatenation."""

    def __init__(self, store: Store, partition: Partition) -> None:
        self.partition, self._store = partition, store
        self._ranges = partition.ranges()
        lengths = _get_part_lengths(self._ranges)
        self.files, self.lengths = list(lengths), list(lengths.values())
        self.holds_events = self.files[0].endswith(".events")
        self._schema = STORED["events" if self.holds_events else "rows"].schema
        self._starts = [0, *accumulate(self.lengths)]
        self._last_read: dict[tuple[int, str], tuple[int, pl.Series]] = {}

    def narrow(self, columns: Sequence[str] = ()) -> pl.DataFrame:
        """The rows in log order, without text, and with the current names of their file and run.

        With `columns`, only those are read, plus the columns that identify a row.
        """
        index = _number_rows(self._ranges)
        rows = self._gather(_get_part_lengths(self._ranges), index["row"], columns).hstack(index)
        run = pl.when(pl.col("run_id") == pl.col("stored_run")).then("run").otherwise("run_id")
        run += pl.col("launch")
        same_place = (run == pl.col("run_id")) & (pl.col("path") == pl.col("source_file"))
        rows = rows.with_columns(run_id=run, source_file="path", as_stored=same_place)
        if any(rows.name != rows.id_name for rows in self._ranges):
            rows = _rename_generated_ids(rows)
        if len(rows) == self.partition.rows:
            return rows
        return self._keep_own_rows(rows)

    def _keep_own_rows(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Drop the rows of other runs and steps, which a range may also hold."""
        ours = pl.DataFrame(
            [
                (member.run, stored.order, *step)
                for member in self.partition.by_run()
                for step, ranges in member.steps.items()
                for stored in ranges
            ],
            {"run_id": pl.String, "order": pl.Int64, "split": pl.String, "step": pl.Int64},
            orient="row",
        )
        return rows.join(ours, ours.columns, "semi", nulls_equal=True, maintain_order="left")

    def rejects(self) -> pl.DataFrame:
        """The unreadable lines of the partition's logs."""
        return read_rejects(self._store, self.partition.rejects)

    def beside(self, table: str) -> list[pl.LazyFrame]:
        """The files of another table that were stored with these parts."""
        paths = ((self._store.inner / file).with_suffix(f".{table}") for file in self.files)
        return [pl.scan_parquet(path, glob=False) for path in paths if path.exists()]

    def token_figures(self, *, of_updates: bool = False) -> pl.DataFrame:
        """The sums of each row's per-token lists. `of_updates` reads those of the update rows."""
        return self._read_tokens(list(TOKEN_FIGURES), None, of_updates)

    def token_lists(self, rows: pl.Series, *, of_updates: bool = False) -> pl.DataFrame:
        """The per-token lists of these row numbers."""
        return self._read_tokens(["row", *TOKEN_LISTS], rows, of_updates)

    def _read_tokens(
        self, columns: list[str], rows: pl.Series | None, of_updates: bool
    ) -> pl.DataFrame:
        found, start = [pl.DataFrame(schema={n: STORED_TOKENS.schema[n] for n in columns})], 0
        ranges = self.partition.updates if of_updates else self._ranges
        for file, length in _get_part_lengths(ranges).items():
            path = (self._store.inner / file).with_suffix(".tokens")
            is_wanted = rows is None or rows.is_between(start, start + length, "left").any()
            if is_wanted and path.exists():
                stored = pl.scan_parquet(path, glob=False).select(columns)
                stored = stored.with_columns(pl.col("row") + start)
                if rows is not None:
                    stored = stored.filter(pl.col("row").is_in(rows.implode()))
                found.append(stored.collect())
            start += length
        return pl.concat(found)

    def updates(self) -> pl.DataFrame:
        """The rows that update the partition's rollouts, in log order."""
        ranges = self.partition.updates
        rows = _number_rows(ranges)["row"]
        return self._gather(_get_part_lengths(ranges), rows).with_columns(rows)

    def _gather(
        self, lengths: dict[str, int], rows: pl.Series, columns: Sequence[str] = ()
    ) -> pl.DataFrame:
        """Read these row numbers from the concatenation of the parts in `lengths`."""
        names = dict.fromkeys([*_PLACING, *columns])
        wanted = pl.col(*names) if columns else pl.exclude(TEXT_COLUMNS)
        if 2 * len(rows) > sum(lengths.values()):
            stored = _rechunk(self._scan(list(lengths)).select(wanted).collect())
            return stored if len(rows) == len(stored) and rows.is_sorted() else stored[rows]
        # The rows are scattered, so only one part is held at a time.
        ordered, found, start = rows.sort(), [], 0
        for file, length in lengths.items():
            own = ordered.filter(ordered.is_between(start, start + length, "left")) - start
            stored = self._scan([file]).select(wanted).collect()[own]
            # Gathered strings still point into the whole part's buffers. A copy frees those.
            found.append(pl.read_ipc(stored.write_ipc(None, compat_level=_COMPACT).getvalue()))
            start += length
        return _rechunk(pl.concat(found))[ordered.search_sorted(rows)]

    def is_complete(self, part: int) -> bool:
        """Whether a part has all current columns. An older version may have written it."""
        stored = pl.scan_parquet(self._store.inner / self.files[part], glob=False)
        return dict(stored.collect_schema()) == dict(self._schema)

    def part_of(self, row: pl.Expr) -> pl.Expr:
        return pl.lit(pl.Series(self._starts)).search_sorted(row, side="right") - 1

    @cached_property
    def neighbourhoods(self) -> list[int]:
        """A batch number for each part. The parts of one batch are adjacent, and fit in memory."""
        ends = accumulate((self._store.inner / file).stat().st_size for file in self.files)
        return [end // _TEXT_BYTES_AT_ONCE for end in ends]

    def neighbourhood_of(self, row: pl.Expr) -> pl.Expr:
        return pl.lit(pl.Series(self.neighbourhoods)).gather(self.part_of(row))

    def text(self, column: str, rows: pl.Series) -> pl.Series:
        """A text column's values at these row numbers, reading one part at a time."""
        if not rows.count():
            return pl.Series(column, [], pl.String).clear(len(rows))
        is_stretch = not rows.has_nulls() and bool((np.diff(rows.to_numpy()) == 1).all())
        wanted = rows if is_stretch else rows.drop_nulls().unique().sort()
        found, done = [pl.Series(column, [], pl.String)], 0
        while done < len(wanted):
            part = bisect_right(self._starts, wanted[done]) - 1
            end = int(wanted.search_sorted(self._starts[part + 1]))
            values, own = self._read_column(column, part), wanted[done:end] - self._starts[part]
            found.append(values.slice(own[0], len(own)) if is_stretch else values.gather(own))
            done = end
        if is_stretch:
            return pl.concat(found)
        places = pl.select(pl.when(rows.is_not_null()).then(wanted.search_sorted(rows)))
        return pl.concat(found).gather(places.to_series())

    def _read_column(self, name: str, part: int) -> pl.Series:
        thread = threading.get_ident()
        if self._last_read.get((thread, name), (None,))[0] != part:
            file = self.files[part]
            names = [name]
            if (self._store.inner / file).stat().st_size < _SMALL_PART_BYTES:
                names += [n for n in TEXT_COLUMNS if n != name and n in self._schema]
            for values in self._scan([file]).select(names).collect():
                self._last_read[thread, values.name] = part, values
        return self._last_read[thread, name][1]

    def forget_text(self) -> None:
        """Free the text that this thread has read."""
        for name in TEXT_COLUMNS:
            self._last_read.pop((threading.get_ident(), name), None)

    def _scan(self, files: list[str]) -> pl.LazyFrame:
        paths = [self._store.inner / file for file in files]
        return pl.scan_parquet(paths, glob=False, schema=self._schema, missing_columns="insert")


def read_rejects(store: Store, ranges: Sequence[Range]) -> pl.DataFrame:
    if not ranges:
        return pl.DataFrame(schema=STORED["rejects"].schema)
    stored = pl.scan_parquet(
        [store.inner / file for file in _get_part_lengths(ranges)], glob=False
    ).collect()
    index = _number_rows(ranges)
    return stored[index["row"]].with_columns(source_file=index["path"])


def _rechunk(rows: pl.DataFrame) -> pl.DataFrame:
    """Rechunk, and turn empty columns into constants, which are free to copy, filter or join."""
    empty = {c.name: pl.lit(None, c.dtype) for c in rows if c.null_count() == len(rows)}
    filled = rows.with_row_index("_row").drop(list(empty)).rechunk()
    return filled.with_columns(**empty).select(rows.columns)


def _get_part_lengths(ranges: Sequence[Range]) -> dict[str, int]:
    """The parts that these ranges are in, each with its number of rows."""
    return {rows.file: rows.part_length for rows in ranges}


def _number_rows(ranges: Sequence[Range]) -> pl.DataFrame:
    """One row for each row of the ranges: its `row` number, and the fields of its `Range`."""
    lengths = _get_part_lengths(ranges)
    starts = dict(zip(lengths, accumulate(lengths.values(), initial=0), strict=False))
    places = pl.DataFrame(ranges, list(Range._fields), orient="row")
    first = pl.Series([starts[rows.file] + rows.offset for rows in ranges])
    numbers = pl.int_ranges(first, first + places["length"])
    if any(rows.picked for rows in ranges):
        numbers = pl.lit(pl.Series([_list_indexes(rows) + starts[rows.file] for rows in ranges]))
    index = places.select(
        "order", "path", "stored_run", "run", "name", "id_name", "launch", row=numbers
    )
    index = index.explode("row", empty_as_null=False)
    # The ranges of several steps may interleave within one stored range.
    return index if index["row"].is_sorted() else index.sort("order", "row")


def _list_indexes(rows: Range) -> pl.Series:
    if rows.picked:
        return pl.Series(np.frombuffer(rows.picked, "<u4"), dtype=pl.Int64)
    return pl.int_range(rows.offset, rows.offset + rows.length, eager=True)


def _rename_generated_ids(rows: pl.DataFrame) -> pl.DataFrame:
    """Make ids that were generated from a file's name unique, where two files had that name."""
    renamed = [
        rename_ids(pl.col(column), pl.col("name"), pl.col("id_name")).alias(column)
        for column in ("rollout_id", "logged_group_id")
    ]
    same = pl.col("as_stored") & (pl.col("name") == pl.col("id_name"))
    return rows.with_columns(*renamed, as_stored=same)
