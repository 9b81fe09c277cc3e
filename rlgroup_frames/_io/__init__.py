"""Turn files into numbered records or Arrow batches. Nothing here depends on a trainer."""

from typing import IO, Any

import msgspec

from rlgroup_frames._io.columnar import read_columnar
from rlgroup_frames._io.containers import Container, open_as_utf8
from rlgroup_frames._io.delimited import read_delimited
from rlgroup_frames._io.eval_archive import read_archive
from rlgroup_frames._io.json_document import read_document
from rlgroup_frames._io.json_lines import Cursor, read_lines
from rlgroup_frames._io.pickled import read_pickled
from rlgroup_frames._io.records import Records


def read_records(
    stream: IO[bytes], container: Container, decoder: msgspec.json.Decoder[Any], cursor: Cursor
) -> Records:
    """The records of a file opened in binary mode. `decoder` is the fast path for JSON Lines."""
    if container.kind in ("parquet", "arrow"):
        return read_columnar(stream, container)
    if container.kind == "pickle":
        return read_pickled(stream)
    if container.kind == "eval":
        return read_archive(stream)
    text = open_as_utf8(stream, container)
    if container.kind == "csv":
        return read_delimited(text)
    if container.kind == "json":
        return read_document(text)
    return read_lines(text, decoder, cursor)
