"""Parse chunks of logs into parts. This is the work that runs on every core or node."""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePath
from typing import IO, Any

from rlgroup_frames._formats import FORMATS
from rlgroup_frames._formats.base import Format, Layout, Row
from rlgroup_frames._formats.guessing.fields import assign
from rlgroup_frames._formats.guessing.references import as_reference
from rlgroup_frames._formats.guessing.wrappers import unwrap
from rlgroup_frames._formats.nested import lookup
from rlgroup_frames._formats.values import BadRecord, encode, hash_text
from rlgroup_frames._ingest.blocks import write_batches, write_line_blocks
from rlgroup_frames._ingest.detect import fits_format
from rlgroup_frames._ingest.writer import PartWriter
from rlgroup_frames._io import files, read_records
from rlgroup_frames._io.columnar import expand_batches, read_columnar
from rlgroup_frames._io.json_lines import Cursor
from rlgroup_frames._io.records import TOO_DEEP, Bad, Records, Skip, Unreadable
from rlgroup_frames._store.folder import Store
from rlgroup_frames._store.manifest import Chunk, Seal
from rlgroup_frames.schema._quirks import Quirk


@dataclass
class Order:
    """A chunk to parse and fill in. Its `last_line` starts as the number of lines before it."""

    path: str
    layout: Layout
    chunk: Chunk


def parse_chunks(work: tuple[Store, list[Order]]) -> tuple[list[Order], dict[str, Seal]]:
    store, orders = work
    # Freeing one large block makes glibc keep freed memory. Otherwise it gives each block of
    # records back to the system, and the page faults take a tenth of the time.
    bytes(24 << 20)
    writer = PartWriter(store)
    for order in orders:
        writer.begin(order.path, order.layout, order.chunk)
        try:
            file = files.open_file(order.path)
        except OSError as error:
            if not store.inner.is_dir():
                raise  # this cluster node cannot see the store either
            writer.reject(Bad(f"cannot be opened: {error.strerror}"), order.chunk.last_line + 1)
            continue
        with file:
            _parse_chunk(order, file, writer)
    writer.flush()
    return orders, writer.seals


def _parse_chunk(order: Order, file: IO[bytes], writer: PartWriter) -> None:
    layout, chunk = order.layout, order.chunk
    cursor = Cursor(chunk.last_line, chunk.start, chunk.start)

    def before(size: int) -> bytes:
        with files.open_file(order.path) as again:
            return again.read(chunk.start - again.seek(max(0, chunk.start - size)))

    parser = FORMATS[layout.format](layout, cursor, before)
    decoder = (
        Format.decoder if layout.fields or layout.wrapped or layout.reference else parser.decoder
    )
    window = files.ByteRange(file, chunk.start, chunk.end)
    stream: IO[bytes] = file
    if layout.container.kind in ("parquet", "arrow", "pickle"):
        window.digest()  # these containers are read out of order, so hash the bytes first
        file.seek(0)
    else:
        stream = io.BufferedReader(window, min(1 << 18, chunk.end - chunk.start + 16))
    with stream:
        if layout.container.kind == "parquet":
            found = read_columnar(stream, layout.container, range(chunk.start, chunk.end))
        else:
            found = read_records(stream, layout.container, decoder, cursor)
        consume(found, parser, writer, chunk)
        chunk.digest = window.digest()


def consume(found: Records, parser: Format, writer: PartWriter, chunk: Chunk) -> None:
    """Turn each record into rows, a reject, or a counted skip."""
    layout, cursor, skipped = parser.layout, parser.cursor, Counter[str]()
    mapped = {} if Quirk.HOME_MADE in parser.quirks else layout.fields
    is_remapped = bool(mapped or layout.reference or layout.fixed)
    parse_record = partial(_parse_with_overrides, parser, mapped) if is_remapped else parser.parse
    repeats = Quirk.REPEATS_BATCHES in parser.quirks
    held: list[tuple[Sequence[Row], int]] = []
    if layout.wrapped:
        found = _unwrap(expand_batches(found), parser)
    elif layout.container.kind in ("parquet", "arrow"):
        found = expand_batches(found) if layout.fixed else write_batches(found, parser, writer)
    elif layout.container.kind == "jsonl" and not (is_remapped or layout.whole or repeats):
        found = write_line_blocks(found, parser, writer)
    try:
        for cursor.line, record in found:
            rows, line = record, cursor.line
            try:
                if type(record) is not Bad and type(record) is not Skip:
                    rows = parse_record(record)
                if type(rows) is Skip:
                    skipped[rows.reason] += 1
                elif type(rows) is Bad:
                    writer.reject(rows, line)
                elif layout.whole or repeats:
                    held.append((rows, line))
                else:
                    writer.add(rows, line)
            except (BadRecord, RecursionError) as error:
                writer.reject(_make_reject(error, record), line)
    except Unreadable as error:
        writer.reject(Bad(str(error)), cursor.line + 1)
    chunk.last_line, chunk.skipped = cursor.line, dict(skipped)
    parser.finish()
    if repeats:
        batch = [
            (r.prompt, r.response, r.logged_advantage, r.components) for s, _ in held for r in s
        ]
        chunk.batch = hash_text(repr(batch))
    for rows, line in held:
        try:
            writer.add(rows, line)
        except (BadRecord, RecursionError) as error:
            writer.reject(_make_reject(error, None), line)
    writer.end()


def _parse_with_overrides(
    parser: Format, fields: dict[str, str], record: Any
) -> Sequence[Row] | Skip:
    rows = parser.parse(type(record)(record))
    for row in [] if isinstance(rows, Skip) else rows:
        if "prompt" in fields:
            row.prompt_key = None
        for column, field in fields.items():
            assign(row, column, record, field)
        for column in parser.layout.fixed:
            assign(row, column, parser.layout.fixed, column)
        if parser.layout.reference and row.reference is None:
            row.reference = as_reference(lookup(record, parser.layout.reference))
    return rows


def _unwrap(found: Records, parser: Format) -> Iterator[tuple[int, Any]]:
    layout = parser.layout
    is_row = partial(fits_format, type(parser), layout.fields, PurePath(layout.name))
    for line, record in found:
        for row in (unwrap(record, is_row) if isinstance(record, dict) else None) or [record]:
            yield line, row if isinstance(row, dict | Bad | Skip) else Bad("not a JSON object")


def _make_reject(error: Exception, record: Any) -> Bad:
    if isinstance(error, RecursionError):
        return Bad(TOO_DEEP)
    try:
        return Bad(str(error), encode(record) if record else b"")
    except (TypeError, ValueError, RecursionError):
        return Bad(str(error))
