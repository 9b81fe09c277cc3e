"""Cut large logs into chunks, and share the chunks out among workers."""

import io
from collections.abc import Callable, Iterator
from typing import IO

from msgspec.structs import replace

from rlgroup_frames._formats import FORMATS
from rlgroup_frames._ingest.parse import Order
from rlgroup_frames._io.columnar import find_row_group_starts
from rlgroup_frames._io.containers import Container
from rlgroup_frames._io.files import open_file
from rlgroup_frames.schema._quirks import Quirk

# A share is what one worker parses in one go. Early shares are large, to save overhead. Later ones
# are small, so that the workers finish together.
LEAST_BYTES, MOST_BYTES = 16 << 20, 128 << 20
_MOST_CHUNKS = 2000
# A share may be this much larger than wanted, to avoid a tiny share after it.
_SLACK = 1.25
_BLOCK = 1 << 18


def share_out(orders: list[Order], workers: int) -> Iterator[list[Order]]:
    """Lists of chunks, each for one worker to parse in one go."""
    left = sum(order.chunk.end - order.chunk.start for order in orders)

    def wanted() -> int:
        return max(LEAST_BYTES, min(MOST_BYTES, left // (2 * workers)))

    share: list[Order] = []
    size = 0
    for order in (cut for whole in orders for cut in _cut(whole, wanted)):
        length = order.chunk.end - order.chunk.start
        if share and (size + length > wanted() * _SLACK or len(share) >= _MOST_CHUNKS):
            yield share
            share, size = [], 0
        share.append(order)
        size, left = size + length, left - length
    if share:
        yield share


def _cut(order: Order, wanted: Callable[[], int]) -> Iterator[Order]:
    """Chunks that end on line breaks, then an unfinished last line as a chunk of its own."""
    path, layout, whole = order.path, order.layout, order.chunk
    is_large = whole.end > wanted() * _SLACK
    # Only in the format `table` are rows known to be independent of each other.
    is_table = Quirk.HOME_MADE in FORMATS[layout.format].quirks
    by_row_group = is_large and is_table and layout.container == Container("parquet")
    if not (layout.container.splittable or by_row_group) or layout.whole:
        yield order
        return
    try:
        file = open_file(path)
    except OSError:
        yield order  # parsing reports it
        return
    with file:
        if by_row_group:
            yield from _cut_by_row_group(order, file, wanted)
            return
        start, lines = whole.start, whole.last_line
        closed = _find_last_line_end(file, start, whole.end)
        while start < whole.end:
            end = closed if start < closed else whole.end
            if end - start > wanted() * _SLACK:
                end = _find_next_line_end(file, start + wanted(), end)
            chunk = replace(whole, start=start, end=end, last_line=lines, parts=[])
            chunk.closed = end <= closed
            yield Order(path, layout, chunk)
            if end < whole.end:
                lines += _count_breaks(file, start, end)
            start = end


def _cut_by_row_group(order: Order, file: IO[bytes], wanted: Callable[[], int]) -> Iterator[Order]:
    whole = order.chunk
    start = rows = previous = 0
    for offset, before in find_row_group_starts(file):
        if before and previous < offset < whole.end and offset - start >= wanted():
            chunk = replace(whole, start=start, end=offset, last_line=rows, parts=[])
            yield Order(order.path, order.layout, chunk)
            start, rows = offset, before
        previous = offset
    yield Order(order.path, order.layout, replace(whole, start=start, last_line=rows, parts=[]))


def _read_blocks(file: IO[bytes], start: int, end: int) -> Iterator[tuple[int, bytes]]:
    for offset in range(start, end, _BLOCK):
        file.seek(offset)
        yield offset, file.read(min(_BLOCK, end - offset))


def _find_last_line_end(file: IO[bytes], start: int, end: int) -> int:
    size = 1
    while end > start:
        offset = file.seek(max(start, end - size))
        if (found := file.read(end - offset).rfind(b"\n")) >= 0:
            return offset + found + 1
        end, size = offset, _BLOCK
    return start


def _find_next_line_end(file: IO[bytes], start: int, end: int) -> int:
    breaks = ((offset, block.find(b"\n")) for offset, block in _read_blocks(file, start, end))
    return next((offset + found + 1 for offset, found in breaks if found >= 0), end)


def _count_breaks(file: IO[bytes], start: int, end: int) -> int:
    # Splitting goes through memchr, which on long lines is several times faster than `count`.
    blocks = (block for _, block in _read_blocks(file, start, end))
    return sum(
        len(io.BytesIO(block).readlines()) - (block[-1:] != b"\n") for block in blocks if block
    )
