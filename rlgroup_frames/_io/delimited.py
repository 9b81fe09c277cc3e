"""CSV and TSV, as spreadsheets and scripts save them."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any

from rlgroup_frames._io.containers import DAMAGE, damage
from rlgroup_frames._io.marks import Marks, marks_in
from rlgroup_frames._io.records import (
    MAX_RECORD_BYTES,
    TOO_LONG,
    Bad,
    Records,
    Skip,
    Unreadable,
)

_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)
_UNDECODED = re.compile("[\udc80-\udcff]")
_HEAD_LINES, _MOST_LINES_ABOVE, _SNIFFED_CHARS = 400, 30, 2000


class Cells(dict[str, Any]):
    """A record whose values are all text, because its container has no types."""

    marks = Marks()


def delimited_records(stream: IO[bytes]) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    faults: list[str] = []
    lines = _lines(stream, faults)
    head = list(islice(lines, _HEAD_LINES))
    start, dialect = _header(head)
    for line in range(start):
        yield line + 1, Skip("line above the header")
    rows = _rows(chain(head[start:], lines), dialect)
    header = [cell.strip() for cell in next(rows)[1]]
    while header and not header[-1]:
        header.pop()
    if twice := [name for name, n in Counter(header).items() if name and n > 1]:
        raise Unreadable(f"a table with two columns named {twice[0]!r}")
    yield start + 1, Skip("header")
    line = 1
    first = [cells for _, cells in _rows(head[start:], dialect) if isinstance(cells, list)]

    class FileCells(Cells):
        marks = marks_in(header, first, dialect.delimiter)

    # The columns that every row so far has filled. Only a total leaves one of them blank.
    always: set[str] | None = None
    for line, cells in rows:
        record = _record(cells, header, dialect.delimiter, always or set(), FileCells)
        if isinstance(record, Cells):
            always = {name for name in (record if always is None else always) if record[name]}
        yield start + line, record
    for fault in faults:
        yield start + line + 1, Bad(fault)


def _lines(stream: IO[bytes], faults: list[str]) -> Iterator[str]:
    try:
        while line := stream.readline(MAX_RECORD_BYTES + 1):
            if len(line) > MAX_RECORD_BYTES:
                # Quoting is unknown from here on, so later rows cannot be told apart.
                faults.append(f"{TOO_LONG}, so the rest cannot be read")
                return
            yield line.decode("utf-8-sig", "surrogateescape")
    except DAMAGE as error:
        faults.append(damage(error))


def _rows(lines: Iterable[str], dialect: Any) -> Iterator[tuple[int, Any]]:
    """Each row's first line, and its cells or a Bad."""
    padded = dialect.skipinitialspace
    reader = csv.reader(lines, delimiter=dialect.delimiter, skipinitialspace=padded, strict=True)
    while True:
        line = reader.line_num + 1
        try:
            yield line, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            span = (
                f" (to line {reader.line_num - line + 1} of it)" if reader.line_num > line else ""
            )
            yield line, Bad(f"invalid CSV row{span}: {error}")


def _header(head: list[str]) -> tuple[int, Any]:
    """The index of the header's line, and its dialect. Titles and notes may stand above it."""
    for index, line in enumerate(head[:_MOST_LINES_ABOVE]):
        for mark in sorted(",\t;|", key=line.count, reverse=True):
            try:
                dialect = csv.Sniffer().sniff(line.strip("\r\n")[:_SNIFFED_CHARS], mark)
            except csv.Error:
                continue
            rows = [cells for _, cells in _rows(head[index:], dialect) if isinstance(cells, list)]
            if rows and _heads(rows[0], rows[1:50]):
                return index, dialect
    raise Unreadable("text without a table header")


def _heads(first: list[str], below: list[list[str]]) -> bool:
    """Whether a row names the columns of the rows below it. A title or note is of another width."""
    names = [cell.strip() for cell in first if cell.strip()]
    if len(names) < 2 or any(map(_NUMBER.fullmatch, names)):
        return False
    width = len(names) if first[0].strip() else len(names) + 1  # pandas leaves its index unnamed
    rows = [
        (len(row), sum(bool(cell.strip()) for cell in row))
        for row in below
        if any(row) and not row[0].startswith("#")
    ]
    fitting = sum(cells >= len(names) and filled <= width for cells, filled in rows)
    return 2 * fitting >= len(rows)


def _record(
    cells: Any, header: list[str], delimiter: str, always: set[str], kind: type[Cells]
) -> Any:
    if isinstance(cells, Bad):
        return cells
    filled = [cell.strip() for cell in cells if cell.strip()]
    if not all(map(str.isascii, filled)) and _UNDECODED.search("".join(filled)):
        return Bad("not UTF-8", delimiter.join(cells).encode(errors="replace"))
    if not filled:
        return Skip("blank line")
    if filled[0].startswith("```") and len(cells) == 1:
        return Skip("comment")
    if filled[0] == header[0] and [cell.strip() for cell in cells[: len(header)]] == header:
        return Skip("header")
    labelled = re.fullmatch(r"(grand )?totals?:?|sum|average|mean", filled[0], re.IGNORECASE)
    if labelled and all(map(_NUMBER.fullmatch, filled[1:])):
        present = {name for name, cell in zip(header, cells, strict=False) if cell.strip()}
        if always - present:
            return Skip("total row")
    if len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :]):
        reason = f"{len(cells)} cells where the header has {len(header)}"
        text = delimiter.join(cells).encode()
        return Bad(reason, text, damaged=len(cells) > 1)
    return kind((name, cell) for name, cell in zip(header, cells, strict=False) if name)


def typed(cells: dict[str, str]) -> dict[str, Any]:
    """Cells with numbers as numbers and blanks as None."""
    return {name: _typed(cell) for name, cell in cells.items()}


def _typed(cell: str) -> Any:
    if re.fullmatch(r"-?(0|[1-9]\d{0,14})", cell):
        return int(cell)
    if re.fullmatch(r"-?(0|[1-9]\d{0,14})([.,]\d+([eE][-+]?\d+)?|[eE]-\d+)", cell):
        return float(cell.replace(",", "."))
    return cell or None
