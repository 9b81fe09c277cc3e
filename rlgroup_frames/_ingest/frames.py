"""Store a table that is already in memory, as if it were a log file."""

from pathlib import PurePath
from typing import Any

import polars as pl

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._formats import FORMATS
from rlgroup_frames._formats.places import make_run_key
from rlgroup_frames._ingest.detect import lay_out
from rlgroup_frames._ingest.parse import consume
from rlgroup_frames._ingest.pooling import refuse_pooled
from rlgroup_frames._ingest.writer import PartWriter
from rlgroup_frames._io.columnar import number_batches
from rlgroup_frames._io.containers import Container
from rlgroup_frames._io.json_lines import Cursor
from rlgroup_frames._io.records import Records, Unreadable
from rlgroup_frames._settings import Settings
from rlgroup_frames._store.folder import Store
from rlgroup_frames._store.manifest import Chunk, Log, Manifest
from rlgroup_frames._transforms.frames import to_lazy

FRAME = "frame"
_BATCH_ROWS = 65_536


def ingest_frame(store: Store, table: Any, settings: Settings) -> Manifest:
    try:
        frame = to_lazy(table).collect()
    except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
        raise RlgroupError(f"The table cannot be read: {error}") from None
    if frame.is_empty():
        raise RlgroupError("The table has no rows.")
    path = PurePath("/", FRAME, FRAME)
    try:
        layout, root = lay_out(
            path, Container("arrow"), _read_records(frame), Cursor(), settings, named=True
        )
    except Unreadable as error:
        raise RlgroupError(f"The table cannot be read: {error}.") from None
    chunk, writer = Chunk(0, 0, run_id=FRAME), PartWriter(store)
    writer.begin(FRAME, layout, chunk)
    consume(
        _read_records(frame), FORMATS[layout.format](layout, Cursor(), lambda _: b""), writer, chunk
    )
    writer.flush()
    home = make_run_key(str(root), layout.format, layout.name)
    log = Log(FRAME, home, home, layout, parsed_with="", chunks=[chunk])
    manifest = Manifest(settings=settings, logs=[log], seals=writer.seals)
    refuse_pooled(store, manifest, [log])
    return manifest


def _read_records(frame: pl.DataFrame) -> Records:
    if pl.Object in frame.dtypes:
        return enumerate(frame.iter_rows(named=True), 1)
    return number_batches(rows.to_arrow() for rows in frame.iter_slices(_BATCH_ROWS))
