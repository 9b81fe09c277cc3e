"""Collect parsed rows, complete them, and write them as parts."""

import os
from collections.abc import Sequence
from functools import cache
from operator import is_
from typing import Any, NamedTuple

import msgspec
import polars as pl
from xxhash import xxh3_128_hexdigest

from rlgroup_frames._formats import components
from rlgroup_frames._formats.base import TEXTS, UNKNOWN_PROMPT, Event, Layout, Lists, Row
from rlgroup_frames._formats.inline import with_turns
from rlgroup_frames._formats.messages import Transcript, spans_of
from rlgroup_frames._formats.values import Encoded, digested, encode, field_name, key
from rlgroup_frames._ingest.extras import as_extra
from rlgroup_frames._ingest.no_text import without_prose
from rlgroup_frames._io.records import Bad
from rlgroup_frames._store.folder import Store
from rlgroup_frames._store.manifest import Chunk, PartRows, Seal, StepCount, part_file
from rlgroup_frames.schema import STORED
from rlgroup_frames.schema._made_up_ids import make_id, make_ids

# A part is written once its text and rows take about this much memory.
_PART_BYTES = 64 << 20
# Rows become columns while they are still in the processor's cache.
_FRAME_BYTES = 3 << 20
_ROW_BYTES = 600
# Held as UTF-8 until then.
_ENCODED = ("response", "components", "message_spans")
_TABLES = ("rows", "events", "rejects")


class _Reject(msgspec.Struct):
    source_file: str
    source_line: int
    reason: str
    text: str | None
    damaged: bool


class _Mark(NamedTuple):
    """A chunk in the present part, and the length of each table when it began."""

    path: str
    layout: Layout
    chunk: Chunk
    starts: dict[str, int]


class PartWriter:
    """Small files share a part, and a large one fills several."""

    def __init__(self, store: Store) -> None:
        self.seals: dict[str, Seal] = {}
        self._store = store
        self._waiting: dict[str, list[Any]] = {name: [] for name in _TABLES}
        self._frames: dict[str, list[pl.DataFrame]] = {name: [] for name in _TABLES}
        self._converted = dict.fromkeys(_TABLES, 0)
        self._marks: list[_Mark] = []
        self._size, self._next_pause = 0, _FRAME_BYTES

    def begin(self, path: str, layout: Layout, chunk: Chunk) -> None:
        # A part that ends with a file seldom shares a step, and so a partition, with the next.
        if self._size > 0.75 * _PART_BYTES:
            self.flush()
        self._path, self._layout, self._chunk = path, layout, chunk
        self._components: dict[str, Any] = {}
        self._line = self._on_line = 0
        self._mark()

    def end(self) -> None:
        self._chunk.components = sorted(self._components)

    def add(self, rows: Sequence[Row], line: int) -> None:
        """Keep the rows of one record: all of them, or none. This runs for every row of a log."""
        no_text, size = self._layout.no_text, 0
        for row in rows:
            row.extra = (
                as_extra(digested(row.extra) if no_text else row.extra) if row.extra else None
            )
        for row in rows:
            row.source_line = line
            prompt, response = row.prompt, row.response
            if type(response) is str and type(row) is not Event:
                response = with_turns(response, prompt)
            if row.components and no_text:
                row.components = {field_name(name): n for name, n in row.components.items()}
            if row.components:
                self._components.update(row.components)
            row.components = components.encoded(row.components) if row.components else None
            if spans := row.message_spans or spans_of(prompt, response):
                row.message_spans = encode(spans)
            if response is not None:
                if row.response_chars is None:
                    spoken = type(response) is Transcript
                    row.response_chars = response.policy_chars if spoken else len(response)  # type: ignore[attr-defined]
                if row.n_turns is None and row.turn is None and type(row) is not Event:
                    row.n_turns = response.turns if type(response) is Transcript else 1
                encoded = response.encode()
                row.response_key = row.response_key or xxh3_128_hexdigest(encoded)
                row.response = encoded  # type: ignore[assignment]
            if row.reference is not None:
                row.reference_key = xxh3_128_hexdigest(row.reference.encode())
                row.reference_is_json = row.reference_is_json or type(row.reference) is Encoded
            if type(row) is Event:
                self._waiting["events"].append(row)
            else:
                if row.prompt_key is None and prompt:
                    row.prompt_key = xxh3_128_hexdigest(prompt.encode())
                elif row.prompt_key == UNKNOWN_PROMPT:
                    row.prompt_key = None
                if row.rollout_id is None and line == self._line:
                    self._on_line += 1
                    row.rollout_id = make_id(self._layout.name, line, self._on_line)
                elif row.rollout_id is None:
                    self._line, self._on_line = line, 0
                self._waiting["rows"].append(row)
            if no_text:
                row.prompt = row.response = row.reference = row.earlier_turns = None
            size += (
                _ROW_BYTES + len(row.extra or "") + len(row.prompt or "") + len(row.response or "")
            )
        self._chunk.records += 1
        self._grow(size)

    def add_lists(self, given: Lists, first_line: int) -> bool:
        """The same for records of one row each, with a plain prompt and response.

        False if a response holds turns. Nothing is kept then.
        """
        prompts, responses, no_text = given["prompt"], given["response"], self._layout.no_text
        if not all(map(is_, map(with_turns, responses, prompts), responses)):
            return False
        count, encoded = len(prompts), list(map(str.encode, responses))
        keys = {prompt: key(prompt) for prompt in set(prompts) if prompt}
        rows = dict(given) | {
            "source_line": range(first_line, first_line + count),
            "prompt_key": list(map(keys.get, prompts)),
            "response": encoded,
            "response_key": list(map(xxh3_128_hexdigest, encoded)),
            "response_chars": list(map(len, responses)),
            "n_turns": [1] * count,
        }
        if references := given.get("reference"):
            keys = {text: key(text) for text in set(references) if text is not None}
            rows["reference_key"] = list(map(keys.get, references))
            rows["reference_is_json"] = [
                None if text is None else type(text) is Encoded for text in references
            ]
        if scores := given.get("components"):
            self._components.update(dict.fromkeys(set().union(*scores)))
            rows["components"] = [components.encoded(one) if one else None for one in scores]
        if extras := given.get("extra"):
            extras = list(map(digested, extras)) if no_text else extras
            rows["extra"] = [as_extra(one) if one else None for one in extras]
        for name in TEXTS if no_text else ():
            rows.pop(name, None)
        self._convert()
        frame = _frame(rows, count, "rows")
        self._keep(frame, int(frame.estimated_size()))
        return True

    def add_columns(self, rows: pl.DataFrame, first_line: int) -> None:
        """The same for many records of one row each, which have come as columns."""
        self._convert()
        schema = STORED["rows"].schema
        absent = schema.keys() - set(rows.columns)
        rows = rows.hstack([_null(n, schema[n]).new_from_index(0, len(rows)) for n in absent])
        rows = rows.with_columns(
            source_line=pl.int_range(first_line, first_line + len(rows)),
            response_chars=pl.coalesce("response_chars", pl.col("response").str.len_chars()),
            n_turns=pl.coalesce("n_turns", pl.when(pl.col("response").is_not_null()).then(1)),
            prompt_key=pl.coalesce("prompt_key", _keys(rows["prompt"].replace("", None))),
            response_key=pl.coalesce("response_key", _keys(rows["response"])),
            reference_is_json=pl.when(pl.col("reference").is_not_null()).then(
                pl.col("reference_is_json").fill_null(False)
            ),
            reference_key=pl.coalesce(_keys(rows["reference"]), "reference_key"),
        )
        if self._layout.no_text:
            rows = rows.with_columns(pl.lit(None, pl.String).alias(name) for name in TEXTS)
        # One decoding of all the distinct objects costs far less than one of each.
        objects = rows["components"].drop_nulls().unique().str.join(",").item()
        self._components.update(dict.fromkeys(set().union(*msgspec.json.decode(f"[{objects}]"))))
        self._keep(rows.select(*schema).cast(schema), int(rows.estimated_size()))

    def reject(self, bad: Bad, line: int) -> None:
        text = None if self._layout.no_text else bad.text.decode(errors="replace").strip() or None
        self._waiting["rejects"].append(_Reject(self._path, line, bad.reason, text, bad.damaged))
        self._grow(_ROW_BYTES + len(bad.text))

    def flush(self) -> None:
        self._convert()
        part, totals = os.urandom(12).hex(), self._converted
        ends = [mark.starts for mark in self._marks[1:]] + [totals]
        places = []
        for mark, end in zip(self._marks, ends, strict=True):
            lengths = {table: end[table] - start for table, start in mark.starts.items()}
            tables = {t: (mark.starts[t], n, totals[t]) for t, n in lengths.items() if n}
            places.append(PartRows(part, tables))
        for table, frames in self._frames.items():
            if frames:
                frame = pl.concat(frames, rechunk=True)
                frames.clear()
                if table != "rejects":
                    frame = self._completed(frame, table, places)
                name = part_file(part, table)
                self.seals[name] = self._store.write_part(name, frame)
        for mark, rows in zip(self._marks, places, strict=True):
            if rows.tables:
                mark.chunk.parts.append(rows)
        self._converted, self._marks = dict.fromkeys(_TABLES, 0), []
        self._size, self._next_pause = 0, _FRAME_BYTES

    def _keep(self, rows: pl.DataFrame, size: int) -> None:
        self._frames["rows"].append(rows)
        self._converted["rows"] += len(rows)
        self._chunk.records += len(rows)
        self._grow(max(size, _ROW_BYTES * len(rows)))

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > _PART_BYTES:
            self.flush()
            self._mark()
        elif self._size > self._next_pause:
            self._convert()
            self._next_pause = self._size + _FRAME_BYTES

    def _convert(self) -> None:
        for table, rows in self._waiting.items():
            if rows:
                fields = zip(*map(msgspec.structs.astuple, rows), strict=True)
                given = dict(zip(rows[0].__struct_fields__, fields, strict=True))
                self._frames[table].append(_frame(given, len(rows), table))
                self._converted[table] += len(rows)
                rows.clear()

    def _mark(self) -> None:
        starts = {table: n + len(self._waiting[table]) for table, n in self._converted.items()}
        self._marks.append(_Mark(self._path, self._layout, self._chunk, starts))

    def _completed(self, frame: pl.DataFrame, table: str, places: list[PartRows]) -> pl.DataFrame:
        """Fill in what each row's file decides, and count its steps into `places`."""
        if self._layout.no_text:
            frame = without_prose(frame)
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
                n_turns=pl.coalesce("n_turns", pl.when(pl.col("turn").is_not_null()).then(1)),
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


def _keys(texts: pl.Series) -> pl.Series:
    """Digests. Siblings share a prompt, so each run of equal texts is digested once."""
    if texts.null_count() == len(texts):
        return texts
    runs = texts.rle_id()
    firsts = texts.filter(runs.diff().fill_null(1) != 0)
    digests = list(map(xxh3_128_hexdigest, firsts.fill_null("").cast(pl.Binary).to_list()))
    keys = pl.when(firsts.is_not_null()).then(pl.Series(digests, dtype=pl.String))
    return pl.select(keys).to_series().gather(runs)


def _frame(given: Lists, count: int, table: str) -> pl.DataFrame:
    columns = []
    for name, (dtype, _) in STORED[table].columns.items():
        values = given.get(name)
        if values is None or (values[0] is None and values.count(None) == count):
            columns.append(_null(name, dtype).new_from_index(0, count))
        else:
            columns.append(
                pl.Series(name, values, pl.Binary if name in _ENCODED else dtype).cast(dtype)
            )
    return pl.DataFrame(columns)


@cache
def _null(name: str, dtype: Any) -> pl.Series:
    return pl.Series(name, [None], dtype)
