"""Write tables as Parquet files."""

import io
from pathlib import Path
from typing import IO, Any, Literal

import polars as pl
import xxhash

# For a smaller table, importing pyarrow takes longer than it saves.
_WORTH_PYARROW_BYTES = 8 << 20
# Reading a few rows decodes a whole row group, but many small row groups slow down full scans.
_ROW_GROUP_ROWS, _ROW_GROUP_BYTES = 1 << 17, 8 << 20
# These columns' values rarely repeat, so a dictionary would be wasted work.
_VARIED = {"response", "response_key", "rollout_id", "source_line", "extra"}
# Columns that queries filter on, and so get statistics. Rewards get none: statistics ignore NaN.
_FILTERED_ON = {"run_id", "split", "step", "source_line"}


class _Digesting(io.RawIOBase):
    """A file that hashes the bytes as they are written, so that they need not be read back."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.hash = file, xxhash.xxh3_128()

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        self.hash.update(content)
        return self._file.write(content)


def write_parquet(
    frame: pl.DataFrame | pl.LazyFrame,
    path: Path,
    codec: Literal["uncompressed", "lz4", "zstd"] = "lz4",
) -> None:
    level = 1 if codec == "zstd" else None
    try:
        frame.lazy().sink_parquet(
            path, compression=codec, compression_level=level, statistics=False
        )
    except (pl.exceptions.PolarsError, OSError):
        # Polars may call a full disk a "transport error". A plain write raises the real error.
        with path.open("ab") as file:
            file.write(bytes(1 << 20))
        raise


def write_rows(frame: pl.DataFrame, path: Path, *, compress: bool) -> str:
    """Write a table that may hold much text, and return the file's digest."""
    size = int(frame.estimated_size())
    with path.open("wb", buffering=1 << 16) as file:
        digesting = _Digesting(file)
        if size < _WORTH_PYARROW_BYTES:
            buffer = io.BytesIO()
            codec: Literal["zstd", "uncompressed"] = "zstd" if compress else "uncompressed"
            frame.write_parquet(buffer, compression=codec, statistics=False)
            digesting.write(buffer.getbuffer())
        else:
            groups = 1 + max(size // _ROW_GROUP_BYTES, len(frame) // _ROW_GROUP_ROWS)
            _write_with_pyarrow(frame, digesting, 1 + len(frame) // groups, compress=compress)
    return digesting.hash.hexdigest()


def _write_with_pyarrow(
    frame: pl.DataFrame, file: _Digesting, group_rows: int, *, compress: bool
) -> None:
    """pyarrow is faster than Polars here, as it lets us choose which columns get a dictionary."""
    import pyarrow as pa
    from pyarrow import parquet

    filled = {column.name for column in frame if column.count()}
    # Empty columns stay, so that the part can be published as it is. They take a few bytes each.
    columns = {
        column.name: column.to_arrow(compat_level=pl.CompatLevel.newest())
        if column.name in filled
        else pa.nulls(len(frame), column.clear().to_arrow().type)
        for column in frame
    }
    parquet.write_table(
        pa.table(columns),
        file,
        row_group_size=group_rows,
        compression="zstd" if compress else "none",
        use_dictionary=sorted(filled - _VARIED),
        dictionary_pagesize_limit=_ROW_GROUP_BYTES,
        write_statistics=sorted(filled & _FILTERED_ON),
        store_schema=False,
    )
