"""Collect parsed rows, complete them, and write them as parts."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import polars as pl

from rlgroup_frames._formats import components
from rlgroup_frames._formats.base import TEXTS, Event, Layout, Row
from rlgroup_frames._formats.inline import mark_turns
from rlgroup_frames._formats.messages import Transcript, list_spans
from rlgroup_frames._formats.token_lists import TELLING, take_lists
from rlgroup_frames._formats.values import Encoded, encode, hash_texts, mask_field_name
from rlgroup_frames._ingest.extras import encode_extra
from rlgroup_frames._ingest.no_text import hash_text_in_ids
from rlgroup_frames._ingest.text_facts import add_inline_turns, add_text_facts
from rlgroup_frames._ingest.token_keeping import TokenKeeper
from rlgroup_frames._io.records import Bad
from rlgroup_frames._store.folder import Store
from rlgroup_frames._store.manifest import Chunk, PartRows, Seal, StepCount, part_file
from rlgroup_frames.schema import STORED
from rlgroup_frames.schema._made_up_ids import make_id, make_ids

# A part is written once its text and rows take about this much memory.
_PART_BYTES = 64 << 20
# Once a part is this full, it ends at the next file or step. It then shares no step with the next
# part, and so can be published without being rewritten.
_NEARLY_FULL = 0.75
# Rows become columns while they are still in the processor's cache. Their keys and lengths are
# added in larger batches, since that takes Polars some milliseconds however few they are.
_FRAME_BYTES, _BATCH_BYTES = 3 << 20, 24 << 20
_ROW_BYTES = 600
# These fields of a row are UTF-8 bytes until they become columns.
_ENCODED = ("components", "message_spans")
_TABLES = ("rows", "events", "rejects")
_SCHEMAS = {table: STORED[table].schema for table in _TABLES}
_BLANK = {table: pl.DataFrame(schema=schema).get_columns() for table, schema in _SCHEMAS.items()}


class _Reject(msgspec.Struct):
    source_file: str
    source_line: int
    reason: str
    text: str | None
    damaged: bool


class _Mark(NamedTuple):
    """A chunk in the current part, and the length of each table when the chunk began."""

    path: str
    layout: Layout
    chunk: Chunk
    starts: dict[str, int]
    # The length of each of its rows' per-token lists.
    tokens: list[int]


class PartWriter:
    """Writes rows into parts. Small files share a part, and a large file fills several.

    A row first waits as a Python object, then joins a batch of columns, and is then in a finished
    frame, with its keys and lengths. `flush` writes the finished frames as one part.
    """

    def __init__(self, store: Store) -> None:
        self.seals: dict[str, Seal] = {}
        self._store = store
        self._waiting: dict[str, list[Any]] = {name: [] for name in _TABLES}
        self._batches: dict[str, list[pl.DataFrame]] = {name: [] for name in _TABLES}
        self._frames: dict[str, list[pl.DataFrame]] = {name: [] for name in _TABLES}
        self._converted = dict.fromkeys(_TABLES, 0)
        self._marks: list[_Mark] = []
        self._tokens = TokenKeeper()
        # The bytes in memory of the waiting rows, of the batches, and of the finished frames.
        self._waiting_size = self._batch_size = self._size = 0

    def begin(self, path: str, layout: Layout, chunk: Chunk) -> None:
        if self._count_free_bytes() < 0:
            self.flush()
        self._path, self._layout, self._chunk = path, layout, chunk
        self._components: dict[str, Any] = {}
        self._line = self._on_line = 0
        self._step: int | None = None
        self._tokens.begin(layout, chunk.end)
        self._mark_chunk_start()

    def end(self) -> None:
        self._chunk.components = sorted(self._components)
        self._tokens.sum_waiting()
        self._tokens.thin_out()

    def add(self, rows: Sequence[Row], line: int) -> None:
        """Keep the rows of one record: all of them, or none. This runs for every row of a log."""
        if rows and rows[0].step != self._step:
            self._step = rows[0].step
            if self._count_free_bytes() < 0:
                self._begin_part()
        no_text, size = self._layout.no_text, 0
        for row in rows:
            if row.extra and not TELLING.isdisjoint(row.extra) and type(row) is not Event:
                row.token_lists = row.token_lists or take_lists(row)
            row.extra = (
                encode_extra(hash_texts(row.extra) if no_text else row.extra) if row.extra else None
            )
        for row in rows:
            row.source_line = line
            prompt, response = row.prompt, row.response
            if type(response) is str and type(row) is not Event:
                response = mark_turns(response, prompt)
            if row.components and no_text:
                row.components = {mask_field_name(name): n for name, n in row.components.items()}
            if row.components:
                self._components.update(row.components)
            row.components = (
                components.encode_components(row.components) if row.components else None
            )
            if spans := row.message_spans or list_spans(prompt, response):
                row.message_spans = encode(spans)
            if type(response) is Transcript:
                if row.response_chars is None:
                    row.response_chars = response.policy_chars
                if row.n_turns is None and row.turn is None and type(row) is not Event:
                    row.n_turns = response.turns
            if type(row.reference) is Encoded:
                row.reference_is_json = True
            if type(row) is Event:
                self._waiting["events"].append(row)
            else:
                if row.rollout_id is None and line == self._line:
                    self._on_line += 1
                    row.rollout_id = make_id(self._layout.name, line, self._on_line)
                elif row.rollout_id is None:
                    self._line, self._on_line = line, 0
                if row.token_lists:
                    place = self._converted["rows"] + len(self._waiting["rows"])
                    self._marks[-1].tokens.append(self._tokens.add(row, place))
                self._waiting["rows"].append(row)
            size += _ROW_BYTES + len(row.extra or "") + len(prompt or "") + len(response or "")
            size += len(row.reference or "")
        self._chunk.records += 1
        self._add_waiting_size(size)

    def add_columns(self, rows: pl.DataFrame, first_line: int) -> None:
        """Like `add`, for many records of one row each that are already columns."""
        self._convert_waiting()
        while end := self._find_end_of_part(rows):
            self._add_columns(rows.head(end), first_line)
            self._begin_part()
            rows, first_line = rows.slice(end), first_line + end
        self._add_columns(rows, first_line)

    def _find_end_of_part(self, rows: pl.DataFrame) -> int | None:
        """The index of the first row that begins a new step once the part is nearly full."""
        fitting = max(0, len(rows) * self._count_free_bytes() // max(1, _estimate_size(rows)))
        if "step" not in rows or fitting >= len(rows):
            return None
        steps = rows["step"].slice(fitting)
        later = steps.ne_missing(steps[0]).arg_true()
        return fitting + later[0] if len(later) else None

    def _add_columns(self, rows: pl.DataFrame, first_line: int) -> None:
        given = add_inline_turns(rows).to_dict()
        given["source_line"] = pl.int_range(first_line, first_line + len(rows), eager=True)
        if "components" in given:
            # Decoding all distinct objects as one JSON array is far faster than one by one.
            objects = given["components"].drop_nulls().unique().str.join(",").item()
            self._components.update(
                dict.fromkeys(set().union(*msgspec.json.decode(f"[{objects}]")))
            )
        self._add_to_batch(given, "rows")
        self._chunk.records += len(rows)
        self._flush_if_full()

    def reject(self, bad: Bad, line: int) -> None:
        text = None if self._layout.no_text else bad.text.decode(errors="replace").strip() or None
        self._waiting["rejects"].append(_Reject(self._path, line, bad.reason, text, bad.damaged))
        self._add_waiting_size(_ROW_BYTES + len(bad.text))

    def flush(self) -> None:
        self._convert_waiting()
        self._finish_batches()
        part, totals = os.urandom(12).hex(), self._converted
        ends = [mark.starts for mark in self._marks[1:]] + [totals]
        places = []
        for mark, end in zip(self._marks, ends, strict=True):
            lengths = {table: end[table] - start for table, start in mark.starts.items()}
            tables = {t: (mark.starts[t], n, totals[t]) for t, n in lengths.items() if n}
            places.append(PartRows(part, tables, tokens=sum(mark.tokens)))
        if (lists := self._tokens.take_table()) is not None:
            name = part_file(part, "tokens")
            self.seals[name] = self._store.write(name, lists)
        for table, frames in self._frames.items():
            if frames:
                frame = _concat(frames, table)
                frames.clear()
                if table != "rejects":
                    frame = self._add_file_columns(frame, table, places)
                name = part_file(part, table)
                self.seals[name] = self._store.write_part(name, frame)
        for mark, rows in zip(self._marks, places, strict=True):
            if rows.tables:
                mark.chunk.parts.append(rows)
        self._converted, self._marks = dict.fromkeys(_TABLES, 0), []
        self._size = 0

    def _add_waiting_size(self, size: int) -> None:
        self._waiting_size += size
        if self._waiting_size > _FRAME_BYTES:
            self._convert_waiting()
            self._flush_if_full()

    def _flush_if_full(self) -> None:
        if self._batch_size > min(_BATCH_BYTES, _PART_BYTES - self._size):
            self._finish_batches()
        if self._size + self._tokens.size > _PART_BYTES:
            self._begin_part()

    def _count_free_bytes(self) -> int:
        """The bytes that are left until the part is nearly full."""
        return int(_NEARLY_FULL * _PART_BYTES) - self._waiting_size - self._batch_size - self._size

    def _begin_part(self) -> None:
        self.flush()
        self._mark_chunk_start()

    def _convert_waiting(self) -> None:
        self._tokens.sum_waiting()
        for table, rows in self._waiting.items():
            if rows:
                self._add_to_batch(_build_columns(rows, table), table)
                rows.clear()
        self._waiting_size = 0

    def _add_to_batch(self, given: dict[str, pl.Series], table: str) -> None:
        schema = _SCHEMAS[table]
        frame = pl.DataFrame({name: values.cast(schema[name]) for name, values in given.items()})
        self._batches[table].append(frame)
        self._converted[table] += len(frame)
        self._batch_size += _estimate_size(frame)

    def _finish_batches(self) -> None:
        """Add keys and lengths to the batches. Rows from both `add` and `add_columns` pass here."""
        for table, batch in self._batches.items():
            if not batch:
                continue
            frame = _concat(batch, table)
            batch.clear()
            if table != "rejects":
                frame = add_text_facts(frame, are_events=table == "events")
            dropped = (*TEXTS, "earlier_turns") if self._layout.no_text else ()
            # Drop empty columns for now: they are as slow to concatenate as filled ones.
            frame = pl.DataFrame([c for c in frame if c.count() and c.name not in dropped])
            self._frames[table].append(frame)
            self._size += _estimate_size(frame)
        self._batch_size = 0

    def _mark_chunk_start(self) -> None:
        starts = {table: n + len(self._waiting[table]) for table, n in self._converted.items()}
        self._marks.append(_Mark(self._path, self._layout, self._chunk, starts, []))

    def _add_file_columns(
        self, frame: pl.DataFrame, table: str, places: list[PartRows]
    ) -> pl.DataFrame:
        """Fill in the columns that depend on a row's file, and count its steps into `places`."""
        if self._layout.no_text:
            frame = hash_text_in_ids(frame)
        files = pl.DataFrame(
            [
                (m.path, m.chunk.run_id, m.layout.name, m.layout.split, m.layout.step)
                for m in self._marks
            ],
            dict.fromkeys(["path", "run", "name", "split"], pl.String) | {"step": pl.Int64},
            orient="row",
        )
        starts = pl.Series([mark.starts[table] for mark in self._marks], dtype=pl.Int64)
        index = starts.search_sorted(pl.int_range(len(frame), eager=True), side="right") - 1
        file = files[index]
        frame = frame.with_columns(
            source_file=file["path"], run_id=pl.coalesce("run_id", file["run"])
        )
        if table == "rows":
            named = (
                pl.col(name).str.extract(components.FAILURE) for name in ("components", "extra")
            )
            frame = frame.with_columns(failure=pl.coalesce(named))
            frame = frame.with_columns(
                rollout_id=pl.coalesce(
                    "rollout_id", make_ids(pl.lit(file["name"]), pl.col("source_line"))
                ),
                step=pl.coalesce("step", file["step"]),
                split=pl.coalesce("split", file["split"]),
                # The usual grouping, so that the part can be published as it is.
                group_id=pl.coalesce("logged_group_id", "task_id", "prompt_key"),
            )
        counts = (
            frame.select(
                "run_id", "split", "step", "logged_advantage", "response_chars", index=index
            )
            .group_by("index", "run_id", "split", "step", maintain_order=True)
            .agg(pl.len(), (pl.col("logged_advantage") != 0).sum(), pl.col("response_chars").sum())
        )
        for n, run, *rest in counts.iter_rows():
            own = run == self._marks[n].chunk.run_id
            places[n].steps.append(StepCount(None if own else run, *rest))
        return frame


def _build_columns(rows: list[Any], table: str) -> dict[str, pl.Series]:
    """The rows as columns, without those that are null in every row."""
    declared, columns = STORED[table].columns, {}
    fields = zip(*map(msgspec.structs.astuple, rows), strict=True)
    for name, values in zip(rows[0].__struct_fields__, fields, strict=True):
        if name in declared and (values[0] is not None or values.count(None) < len(rows)):
            columns[name] = pl.Series(
                values, dtype=pl.Binary if name in _ENCODED else declared[name][0]
            )
    return columns


def _concat(frames: list[pl.DataFrame], table: str) -> pl.DataFrame:
    """The frames concatenated, with all of the table's columns."""
    frame = pl.concat(frames, how="diagonal", rechunk=True)
    given = frame.to_dict()
    return pl.DataFrame(
        [given[c.name] if c.name in given else c.clear(len(frame)) for c in _BLANK[table]]
    )


def _estimate_size(frame: pl.DataFrame) -> int:
    return max(int(frame.estimated_size()), _ROW_BYTES * len(frame))
