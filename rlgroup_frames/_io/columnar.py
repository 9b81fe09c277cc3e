"""Parquet and Arrow IPC files, as Arrow batches."""

import os
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

from rlgroup_frames._io.containers import DAMAGE, Container, decompress
from rlgroup_frames._io.records import Bad, Damaged, Records

# Batches are sized to about this much uncompressed data.
_BATCH_BYTES = 16 << 20
_MOST_BATCH_ROWS = 65_536
_ROWS_AS_OBJECTS = 256


@dataclass(slots=True)
class Columns:
    """Consecutive rows of a typed table, as an Arrow batch. It is yielded with its first line."""

    batch: Any

    def is_plain(self) -> bool:
        """Whether every column holds numbers, booleans or text."""
        from pyarrow import types

        tests = [types.is_integer, types.is_float32, types.is_float64, types.is_boolean]
        tests += [types.is_string, types.is_large_string, types.is_string_view, types.is_null]
        kinds = (t.value_type if types.is_dictionary(t) else t for t in self.batch.schema.types)
        return all(any(test(kind) for test in tests) for kind in kinds)

    def records(self, first_line: int) -> Records:
        """The same rows, one at a time."""
        for start in range(0, len(self.batch), _ROWS_AS_OBJECTS):
            batch = self.batch.slice(start, _ROWS_AS_OBJECTS)
            try:
                rows = batch.to_pylist()
            except (OverflowError, ValueError):
                rows = [_read_row(batch.slice(n, 1)) for n in range(len(batch))]
            yield from enumerate(rows, first_line + start)


class _Stretch(NamedTuple):
    """Rows that are readable even if others are damaged. `last` is None at the file's end."""

    first: int
    last: int | None
    batches: Iterator[Any]


def _read_row(batch: Any) -> Any:
    try:
        return batch.to_pylist()[0]
    except (OverflowError, ValueError) as error:
        return Bad(f"a value cannot be read: {error}")


def expand_batches(found: Records) -> Records:
    """The same records, with each batch expanded into single rows."""
    for line, record in found:
        if isinstance(record, Columns):
            yield from record.records(line)
        else:
            yield line, record


def number_batches(batches: Iterator[Any], line: int = 1) -> Records:
    for batch in batches:
        if twice := [name for name, n in Counter(batch.schema.names).items() if n > 1]:
            raise Damaged(f"a table with two columns named {twice[0]!r}")
        yield line, Columns(batch)
        line += len(batch)


def read_columnar(stream: IO[bytes], container: Container, span: range | None = None) -> Records:
    """All rows, or those of the Parquet row groups that start within a `span` of bytes."""
    with ExitStack() as cleanup:
        try:
            if container.compression:
                # These files are read from their end, which a compressed stream does not allow.
                plain = cleanup.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(decompress(stream, container.compression), plain)
                plain.seek(0)
                stream, span = plain, None
            stretches = _list_stretches(stream, container, span)
        except _list_errors() as error:
            raise Damaged(_describe_error(error, container)) from None
        for line, last, batches in stretches:
            yield from _read_stretch(line, last, batches, container)


def find_row_group_starts(stream: IO[bytes]) -> list[tuple[int, int]]:
    """The first byte of each row group, and the number of rows before it. Empty if damaged."""
    from pyarrow import parquet

    try:
        return _list_starts(parquet.read_metadata(stream))
    except _list_errors():
        return []


def _list_starts(metadata: Any) -> list[tuple[int, int]]:
    starts, offset, rows = [], 0, 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        # Keep the offsets in order, even if the file's metadata does not.
        offset = max(offset, group.column(0).data_page_offset if group.num_columns else 0)
        starts.append((offset, rows))
        rows += group.num_rows
    return starts


def _list_stretches(stream: IO[bytes], container: Container, span: range | None) -> list[_Stretch]:
    from pyarrow import parquet

    if container.kind == "arrow":
        return [_Stretch(1, None, _read_arrow(stream))]
    size = stream.seek(0, os.SEEK_END)
    file, stretches = parquet.ParquetFile(stream), []
    for n, (offset, before) in enumerate(_list_starts(file.metadata)):
        if span is None or min(offset, size - 1) in span:
            is_last = n == file.num_row_groups - 1
            last = None if is_last else before + file.metadata.row_group(n).num_rows
            stretches.append(_Stretch(before + 1, last, _read_row_group(file, n)))
    return stretches


def _read_stretch(
    line: int, last: int | None, batches: Iterator[Any], container: Container
) -> Records:
    try:
        for first, columns in number_batches(batches, line):
            yield first, columns
            line = first + len(columns.batch)
    except _list_errors() as error:
        cause = _describe_error(error, container)
        if line == 1:
            raise Damaged(cause) from None
        yield line, Bad(f"{cause} from this row " + (f"to row {last}" if last else "on"))


def _list_errors() -> tuple[type[Exception], ...]:
    from pyarrow import ArrowException

    return ArrowException, ValueError, *DAMAGE


def _describe_error(error: Exception, container: Container) -> str:
    """The message for a damaged file. A disk or network error is raised again instead."""
    if getattr(error, "errno", None) is not None:
        raise error
    return f"a {container.kind.title()} file that is cut off or damaged"


def _read_row_group(file: Any, n: int) -> Iterator[Any]:
    group = file.metadata.row_group(n)
    rows = _BATCH_BYTES * group.num_rows // max(1, group.total_byte_size)
    size = max(1, min(rows, _MOST_BATCH_ROWS))
    yield from file.iter_batches(size, row_groups=[n], use_threads=False)


def _read_arrow(stream: IO[bytes]) -> Iterator[Any]:
    from pyarrow import ipc

    has_footer = stream.read(6) == b"ARROW1"
    stream.seek(0)
    if has_footer:
        reader = ipc.open_file(stream)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from ipc.open_stream(stream)
