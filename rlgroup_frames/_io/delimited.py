"""CSV and TSV, as spreadsheets and scripts save them."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import IO, Any

from rlgroup_frames._io.containers import DAMAGE, describe_damage
from rlgroup_frames._io.marks import Marks, find_marks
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


def read_delimited(stream: IO[bytes]) -> Records:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
    problems: list[str] = []
    lines = _read_lines(stream, problems)
    head = list(islice(lines, _HEAD_LINES))
    start, dialect = _find_header(head)
    for line in range(start):
        yield line + 1, Skip("line above the header")
    rows = _read_rows(chain(head[start:], lines), dialect)
    header = [cell.strip() for cell in next(rows)[1]]
    while header and not header[-1]:
        header.pop()
    if twice := [name for name, n in Counter(header).items() if name and n > 1]:
        raise Unreadable(f"a table with two columns named {twice[0]!r}")
    yield start + 1, Skip("header")
    line = 1
    first = [cells for _, cells in _read_rows(head[start:], dialect) if isinstance(cells, list)]

    class FileCells(Cells):
        marks = find_marks(header, first, dialect.delimiter)

    # The columns that every row so far has filled. A row of totals leaves some of them blank.
    always: set[str] | None = None
    for line, cells in rows:
        record = _to_record(cells, header, dialect.delimiter, always or set(), FileCells)
        if isinstance(record, Cells):
            always = {name for name in (record if always is None else always) if record[name]}
        yield start + line, record
    for problem in problems:
        yield start + line + 1, Bad(problem)


def _read_lines(stream: IO[bytes], problems: list[str]) -> Iterator[str]:
    try:
        while line := stream.readline(MAX_RECORD_BYTES + 1):
            if len(line) > MAX_RECORD_BYTES:
                # A quote may be open here, so the starts of later rows are unknown.
                problems.append(f"{TOO_LONG}, so the rest cannot be read")
                return
            yield line.decode("utf-8-sig", "surrogateescape")
    except DAMAGE as error:
        problems.append(describe_damage(error))


def _read_rows(lines: Iterable[str], dialect: Any) -> Iterator[tuple[int, Any]]:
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
            span = f" of {reader.line_num - line + 1} lines" if reader.line_num > line else ""
            yield line, Bad(f"invalid CSV row{span}: {error}")


def _find_header(head: list[str]) -> tuple[int, Any]:
    """The index of the header's line, and its dialect. Titles and notes may come before it."""
    for index, line in enumerate(head[:_MOST_LINES_ABOVE]):
        for mark in sorted(",\t;|", key=line.count, reverse=True):
            try:
                dialect = csv.Sniffer().sniff(line.strip("\r\n")[:_SNIFFED_CHARS], mark)
            except csv.Error:
                continue
            rows = [
                cells for _, cells in _read_rows(head[index:], dialect) if isinstance(cells, list)
            ]
            if rows and _is_header(rows[0], rows[1:50]):
                return index, dialect
    raise Unreadable("text without a table header")


def _is_header(first: list[str], below: list[list[str]]) -> bool:
    """Whether a row is the header of the rows below it. A title or note has another width."""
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


def _to_record(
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
    labeled = re.fullmatch(r"(grand )?totals?:?|sum|average|mean", filled[0], re.IGNORECASE)
    if labeled and all(map(_NUMBER.fullmatch, filled[1:])):
        present = {name for name, cell in zip(header, cells, strict=False) if cell.strip()}
        if always - present:
            return Skip("total row")
    if len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :]):
        reason = f"{len(cells)} cells where the header has {len(header)}"
        text = delimiter.join(cells).encode()
        return Bad(reason, text, damaged=len(cells) > 1)
    return kind((name, cell) for name, cell in zip(header, cells, strict=False) if name)


def convert_cells(cells: dict[str, str]) -> dict[str, Any]:
    """Cells with numbers as numbers and blanks as None."""
    return {name: _convert_cell(cell) for name, cell in cells.items()}


def _convert_cell(cell: str) -> Any:
    if re.fullmatch(r"-?(0|[1-9]\d{0,14})", cell):
        return int(cell)
    if re.fullmatch(r"-?(0|[1-9]\d{0,14})([.,]\d+([eE][-+]?\d+)?|[eE]-\d+)", cell):
        return float(cell.replace(",", "."))
    return cell or None
