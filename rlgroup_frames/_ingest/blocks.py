"""Hand many records to a format at once, where it can turn them into columns."""

from collections.abc import Iterator
from operator import itemgetter

import polars as pl

from rlgroup_frames._formats.base import Format
from rlgroup_frames._ingest.writer import PartWriter
from rlgroup_frames._io.columnar import Columns
from rlgroup_frames._io.records import Record, Records

# A block of lines is short enough for the processor's cache, and long enough to repay Polars.
_BLOCK_BYTES, _FEWEST_LINES = 6 << 20, 256
_DTYPES = {str: pl.String, float: pl.Float64, int: pl.Int64, bool: pl.Boolean}


def batches_as_columns(found: Records, parser: Format, writer: PartWriter) -> Records:
    """Write the Arrow batches that the format takes whole, and yield the records of the others."""
    for line, record in found:
        if not isinstance(record, Columns):
            yield line, record
        elif (rows := _parsed_whole(record, parser)) is None:
            yield from record.records(line)
        else:
            writer.add_columns(rows, line)
            parser.cursor.line = line + len(rows) - 1


def lines_as_columns(found: Records, parser: Format, writer: PartWriter) -> Records:
    """The same for JSON Lines. A block is neighbouring lines with the same fields in one order."""
    if not _takes_columns(parser):
        return found
    return _by_block(found, parser, writer)


def _by_block(found: Records, parser: Format, writer: PartWriter) -> Records:
    cursor, block, first, end = parser.cursor, list[Record](), 0, 0
    shape: tuple[str, ...] | None = None

    def left_over() -> Iterator[tuple[int, Record]]:
        # Reading is ahead of the block, and whoever takes its records moves the cursor back.
        reached = cursor.line
        if len(block) < _FEWEST_LINES or not _written(block, first, parser, writer):
            yield from enumerate(block, first)
        cursor.line = reached

    for line, record in found:
        names = tuple(record) if type(record) is dict else None
        if not names or names != shape or cursor.offset > end:
            yield from left_over()
            block, shape, first, end = [], names, line, cursor.offset + _BLOCK_BYTES
        if names:
            block.append(record)
        else:
            yield line, record
    yield from left_over()


def _written(block: list[Record], line: int, parser: Format, writer: PartWriter) -> bool:
    fields = {name: list(map(itemgetter(name), block)) for name in block[0]}
    table = _typed_table(fields)
    if table is None or (rows := parser.parse_columns(table)) is None:
        return False
    writer.add_columns(rows, line)
    return True


def _typed_table(fields: dict[str, list[object]]) -> pl.DataFrame | None:
    """None unless each field holds one plain type, which its column then keeps."""
    columns = []
    for name, values in fields.items():
        kinds = set(map(type, values)) - {type(None)}
        if len(kinds) > 1 or not kinds <= _DTYPES.keys():
            return None
        try:
            columns.append(pl.Series(name, values, _DTYPES[kinds.pop()] if kinds else pl.Null))
        except (OverflowError, TypeError):  # an integer of more than 64 bits
            return None
    # Polars reads some names as patterns, and makes one up for a column that has none.
    is_odd = any(not name or name == "*" or name.startswith("^") for name in fields)
    return None if is_odd else pl.DataFrame(columns)


def _parsed_whole(columns: Columns, parser: Format) -> pl.DataFrame | None:
    if not _takes_columns(parser) or not columns.is_plain():
        return None
    return parser.parse_columns(pl.DataFrame(columns.batch))


def _takes_columns(parser: Format) -> bool:
    return type(parser).parse_columns is not Format.parse_columns
