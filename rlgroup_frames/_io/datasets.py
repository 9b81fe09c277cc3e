"""A user's dataset: read its rows, and copy some of them without changing any."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._io.outputs import replacing
from rlgroup_frames._io.records import MAX_RECORD_BYTES, Record

_BATCH_ROWS = 1024


class _Parquet:
    def __init__(self, path: Path) -> None:
        self._path = path

    def records(self) -> Iterator[Record]:
        with self._path.open("rb") as source:
            for batch in pq.ParquetFile(source).iter_batches(_BATCH_ROWS):
                yield from batch.to_pylist()

    def copy(self, kept: Sequence[bool], out: Path) -> None:
        with self._path.open("rb") as source:
            file, done = pq.ParquetFile(source), 0
            with pq.ParquetWriter(out, file.schema_arrow) as writer:
                for batch in file.iter_batches(_BATCH_ROWS):
                    writer.write_batch(batch.filter(pa.array(kept[done : done + len(batch)])))
                    done += len(batch)


class _Text:
    """A text dataset. It keeps each row's exact text, so that a copy changes nothing."""

    def __init__(self, path: Path) -> None:
        text = path.read_bytes().decode("utf-8")
        body = text.removeprefix("\ufeff")
        self._head, self._between, self._tail = text[: len(text) - len(body)], "", ""
        self._rows: list[tuple[Record, str]] = []
        if path.suffix.lower() in (".csv", ".tsv"):
            self._read_table(body)
        elif body.lstrip().startswith("["):
            self._read_list(body)
        else:
            self._read_lines(body)

    def records(self) -> Iterator[Record]:
        return (record for record, _ in self._rows)

    def copy(self, kept: Sequence[bool], out: Path) -> None:
        rows = self._between.join(text for _, text in compress(self._rows, kept))
        out.write_bytes((self._head + rows + self._tail).encode())

    def _read_table(self, body: str) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))
        lines = io.StringIO(body, newline="").readlines() or [""]
        reader = csv.reader(lines, delimiter=max(",\t;", key=lines[0].count), strict=True)
        done = 0
        try:
            names, done = next(reader), reader.line_num
            self._head += "".join(lines[:done])
            for cells in reader:
                if cells:
                    record = dict(zip(names, cells, strict=False))
                    self._rows.append((record, "".join(lines[done : reader.line_num])))
                done = reader.line_num
        except csv.Error as error:
            raise ValueError(f"line {done + 1} is invalid CSV ({error})") from None

    def _read_list(self, body: str) -> None:
        json.loads(body)  # validates the document for the loop below
        start, decoder = body.index("[") + 1, json.JSONDecoder()
        self._head, self._between = self._head + body[:start], ","
        place = end = start
        while body[place] != "]":
            if body[place] == ",":
                start = place = place + 1
            elif body[place].isspace():
                place += 1
            else:
                value, end = decoder.raw_decode(body, place)
                self._add(value, body[start:end], f"item {len(self._rows) + 1}")
                place = end
        self._tail = body[end:]

    def _read_lines(self, body: str) -> None:
        for number, line in enumerate(io.StringIO(body, newline="\n"), 1):
            try:
                if line.strip():
                    self._add(json.loads(line), line, f"line {number}")
            except json.JSONDecodeError as error:
                raise ValueError(
                    f"line {number} is invalid JSON ({error.msg}). The file must hold a list of "
                    "objects, or one object on each line"
                ) from None

    def _add(self, value: Any, text: str, place: str) -> None:
        if not isinstance(value, dict):
            raise ValueError(f"{place} is not a JSON object")
        self._rows.append((value, text))


class Dataset:
    """A file of Parquet, JSON Lines, JSON or CSV."""

    def __init__(self, path: Path) -> None:
        if path.suffix.lower() not in (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv"):
            raise RlgroupError(f"The dataset {path} must end in .parquet, .jsonl, .json or .csv.")
        if not path.is_file():
            raise RlgroupError(f"The dataset {path} is not a file.")
        self._path = path
        self._file: _Parquet | _Text

    def records(self) -> Iterator[Record]:
        path = self._path
        try:
            self._file = _Parquet(path) if path.suffix.lower() == ".parquet" else _Text(path)
            yield from self._file.records()
        except (ValueError, OSError, RecursionError, pa.ArrowException) as error:
            raise RlgroupError(
                f"Cannot read the dataset {path}: {str(error).rstrip('.')}."
            ) from None

    def check_target(self, out: Path) -> None:
        if out.exists() and out.samefile(self._path):
            raise RlgroupError(f"{out} is the dataset itself. Write to another file.")
        if out.suffix.lower() != self._path.suffix.lower():
            raise RlgroupError(f"{out} must end in {self._path.suffix}, as the dataset does.")
        if out.is_dir() or not out.parent.is_dir():
            raise RlgroupError(f"Cannot write {out}. Name a file in a folder that exists.")

    def copy(self, kept: Sequence[bool], out: Path) -> None:
        """Write the rows that `kept` marks. It has one flag for each item of `records`."""
        with replacing(out) as scratch:
            self._file.copy(kept, scratch)
