"""Collect parsed rows, and write them as parts."""

import os
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import msgspec
import polars as pl
from xxhash import xxh3_128_hexdigest

from rlgroup_frames._readers.records import MAX_DEPTH, TOO_DEEP, Bad
from rlgroup_frames._sources.base import Event, Layout, Row
from rlgroup_frames._sources.values import BadRecord, key
from rlgroup_frames._store.folder import Store, write_parquet
from rlgroup_frames._store.manifest import Chunk, Segment, StepCount
from rlgroup_frames.schema import TABLES

_ROWS = dict(TABLES["rollouts"].schema)
SCHEMAS: dict[str, dict[str, Any]] = {
    "rows": _ROWS,
    "events": _ROWS
    | dict.fromkeys(["kind", "attempt_id", "input_key"], pl.String)
    | dict.fromkeys(["key_problem", "faulty_key", "previous_key"], pl.String)
    | dict.fromkeys(["http_status", "reported_tokens", "prefix_break"], pl.Int64)
    | {"timestamp": pl.Float64, "archived": pl.Boolean},
    "rejects": dict(TABLES["rejects"].schema) | {"damaged": pl.Boolean},
}
# A part is written once its text and rows take about this much memory.
_PART_BYTES = 64 << 20
_ROW_BYTES = 600
_encode = msgspec.json.Encoder(enc_hook=str).encode


class _Reject(msgspec.Struct):
    source_file: str
    source_line: int
    reason: str
    text: str | None
    damaged: bool


class Batch:
    """Rows on their way into parts. Small files share a part, and a large one fills several."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._tables: dict[str, list[Any]] = {name: [] for name in SCHEMAS}
        # The chunks in this part, and the length of each table when they began.
        self._marks: list[tuple[Chunk, dict[str, int]]] = []
        self._size = 0

    def begin(self, path: str, layout: Layout, chunk: Chunk) -> None:
        self._path, self._layout, self._chunk = path, layout, chunk
        self._names: dict[str, Any] = {}
        self._line = self._on_line = 0
        self._mark()

    def end(self) -> None:
        self._chunk.components = sorted(self._names)

    def add(self, rows: Sequence[Row], line: int) -> None:
        """Complete and keep the rows of one record: all of them, or none."""
        layout, size = self._layout, 0
        for row in rows:
            if row.extra:
                row.extra = _json(_digested(row.extra) if layout.no_text else row.extra)
                size += len(row.extra)
            else:
                row.extra = None
        for row in rows:
            row.source_file, row.source_line = self._path, line
            if row.components:
                self._names.update(row.components)
                row.components = _encode(row.components).decode()
            else:
                row.components = None
            prompt, response = row.prompt, row.response
            if response is not None:
                row.response_chars = row.response_chars or len(response)
                row.response_key = row.response_key or xxh3_128_hexdigest(response.encode())
            if row.reference is not None:
                row.reference_key = xxh3_128_hexdigest(row.reference.encode())
            if type(row) is Event:
                self._tables["events"].append(row)
            else:
                self._complete(row, line)
            if layout.no_text:
                row.prompt = row.response = row.reference = None
            else:
                size += len(prompt or "") + len(response or "")
            row.run_id = row.run_id or self._chunk.run_id
            size += _ROW_BYTES
        self._chunk.records += 1
        self._grow(size)

    def _complete(self, row: Row, line: int) -> None:
        layout = self._layout
        if row.prompt_key is None and row.prompt:
            row.prompt_key = xxh3_128_hexdigest(row.prompt.encode())
        if row.rollout_id is None:
            self._line, self._on_line = line, self._on_line + 1 if line == self._line else 0
            suffix = f".{self._on_line}" if self._on_line else ""
            row.rollout_id = f"{layout.name}#L{line}{suffix}"
        if row.step is None:
            row.step = layout.step
        if row.turn is not None:
            row.n_turns = row.n_turns or 1
        row.split = row.split or layout.split
        # The usual grouping, so that the part can be published as it is.
        row.group_id = row.logged_group_id or row.task_id or row.prompt_key
        self._tables["rows"].append(row)

    def reject(self, bad: Bad, line: int) -> None:
        text = None if self._layout.no_text else bad.text.decode(errors="replace").strip() or None
        self._tables["rejects"].append(_Reject(self._path, line, bad.reason, text, bad.damaged))
        self._grow(_ROW_BYTES + len(bad.text))

    def flush(self) -> None:
        part = os.urandom(12).hex()
        totals = {name: len(rows) for name, rows in self._tables.items()}
        ends = [start for _, start in self._marks[1:]] + [totals]
        segments = [
            Segment(part, {t: (a[t], b[t] - a[t], totals[t]) for t in totals if b[t] > a[t]})
            for (_, a), b in zip(self._marks, ends, strict=True)
        ]
        for name, rows in self._tables.items():
            if rows:
                frame = _frame(rows, SCHEMAS[name])
                rows.clear()
                scratch = self._store.scratch()
                write_parquet(frame, scratch)
                scratch.replace(self._store.part(part, name))
                if name != "rejects":
                    self._count_steps(frame, name, segments)
        for (chunk, _), segment in zip(self._marks, segments, strict=True):
            chunk.segments += [segment] * bool(segment.tables)
        self._marks, self._size = [], 0

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > _PART_BYTES:
            self.flush()
            self._mark()

    def _mark(self) -> None:
        self._marks.append((self._chunk, {name: len(rows) for name, rows in self._tables.items()}))

    def _count_steps(self, frame: pl.DataFrame, table: str, segments: list[Segment]) -> None:
        starts = pl.Series([start[table] for _, start in self._marks], dtype=pl.Int64)
        segment = pl.lit(starts).search_sorted(pl.int_range(pl.len()), side="right") - 1
        counts = (
            frame.select("run_id", "split", "step", "logged_advantage", segment=segment)
            .group_by("segment", "run_id", "split", "step", maintain_order=True)
            .agg(pl.len(), (pl.col("logged_advantage") != 0).sum())
        )
        for index, run, *rest in counts.iter_rows():
            own = run == self._marks[index][0].run_id
            segments[index].steps.append(StepCount(None if own else run, *rest))


def _frame(rows: list[Any], schema: dict[str, Any]) -> pl.DataFrame:
    columns = []
    for name, dtype in schema.items():
        values = list(map(attrgetter(name), rows))
        if values[0] is None and values.count(None) == len(values):
            columns.append(pl.Series(name, [], dtype).clear(len(values)))
        else:
            columns.append(pl.Series(name, values, dtype))
    return pl.DataFrame(columns)


def _json(value: Any) -> str:
    try:
        text = _encode(value).decode()
    except (TypeError, ValueError, OverflowError):
        raise BadRecord("it holds a value that JSON cannot") from None
    if len(text) > 2 * MAX_DEPTH and text.count("[") + text.count("{") > MAX_DEPTH:
        level = [value]
        for _ in range(MAX_DEPTH):
            inner = (v.values() if isinstance(v, dict) else v for v in level)
            level = [item for items in inner for item in items if isinstance(item, list | dict)]
        if level:
            raise BadRecord(TOO_DEEP)
    return text


def _digested(value: Any) -> Any:
    """Any field may quote the prompt or the response. Digests still tell values apart."""
    if isinstance(value, str):
        return key(value)[:16] if value else value
    if isinstance(value, dict):
        return {name: _digested(item) for name, item in value.items()}
    if isinstance(value, list):
        # A long list of integers may be token IDs, which are text in all but name.
        tokens = len(value) > 8 and all(type(item) is int for item in value)
        return key(str(value))[:16] if tokens else [_digested(item) for item in value]
    return None if isinstance(value, bytes) else value
