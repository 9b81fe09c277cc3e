"""A fast path: convert many records to columns at once, for formats that support it."""

from collections.abc import Iterator
from operator import itemgetter

import polars as pl

from rlgroup_frames._formats.base import Format
from rlgroup_frames._ingest.writer import PartWriter
from rlgroup_frames._io.columnar import Columns
from rlgroup_frames._io.records import Record, Records

# A block of lines must fit the processor's cache, and be long enough to outweigh Polars' overhead.
_BLOCK_BYTES, _FEWEST_LINES = 6 << 20, 256
_DTYPES = {str: pl.String, float: pl.Float64, int: pl.Int64, bool: pl.Boolean}


def write_batches(found: Records, parser: Format, writer: PartWriter) -> Records:
    """Write the Arrow batches that the format can parse as columns. Yield the other records."""
    for line, record in found:
        if not isinstance(record, Columns):
            yield line, record
        elif (rows := _parse_batch(record, parser)) is None:
            yield from record.records(line)
        else:
            writer.add_columns(rows, line)
            parser.cursor.line = line + len(rows) - 1


def write_line_blocks(found: Records, parser: Format, writer: PartWriter) -> Records:
    """The same for JSON Lines, in blocks of adjacent lines with the same fields in one order."""
    if not _can_parse_columns(parser):
        return found
    return _write_by_block(found, parser, writer)


def _write_by_block(found: Records, parser: Format, writer: PartWriter) -> Records:
    cursor, block, first, end = parser.cursor, list[Record](), 0, 0
    shape: tuple[str, ...] | None = None

    def finish_block() -> Iterator[tuple[int, Record]]:
        # The cursor is already past the block. The consumer moves it back, so restore it.
        reached = cursor.line
        if len(block) < _FEWEST_LINES or not _try_write_block(block, first, parser, writer):
            yield from enumerate(block, first)
        cursor.line = reached

    for line, record in found:
        names = tuple(record) if type(record) is dict else None
        if not names or names != shape or cursor.offset > end:
            yield from finish_block()
            block, shape, first, end = [], names, line, cursor.offset + _BLOCK_BYTES
        if names:
            block.append(record)
        else:
            yield line, record
    yield from finish_block()


def _try_write_block(block: list[Record], line: int, parser: Format, writer: PartWriter) -> bool:
    fields = {name: list(map(itemgetter(name), block)) for name in block[0]}
    table = _build_typed_table(fields)
    if table is None or (rows := parser.parse_columns(table)) is None:
        return False
    writer.add_columns(rows, line)
    return True


def _build_typed_table(fields: dict[str, list[object]]) -> pl.DataFrame | None:
    """The fields as columns. None if a field mixes types, or holds lists or objects."""
    columns = []
    for name, values in fields.items():
        kinds = set(map(type, values)) - {type(None)}
        if len(kinds) > 1 or not kinds <= _DTYPES.keys():
            return None
        try:
            columns.append(pl.Series(name, values, _DTYPES[kinds.pop()] if kinds else pl.Null))
        except (OverflowError, TypeError):  # an integer of more than 64 bits
            return None
    # Polars reads some names as patterns, and invents a name where it is empty.
    is_odd = any(not name or name == "*" or name.startswith("^") for name in fields)
    return None if is_odd else pl.DataFrame(columns)


def _parse_batch(columns: Columns, parser: Format) -> pl.DataFrame | None:
    if not _can_parse_columns(parser) or not columns.is_plain():
        return None
    return parser.parse_columns(pl.DataFrame(columns.batch))


def _can_parse_columns(parser: Format) -> bool:
    return type(parser).parse_columns is not Format.parse_columns
