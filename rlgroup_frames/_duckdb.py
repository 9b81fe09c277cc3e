"""The SQL side: the macros, views over a store, and running a query."""

import glob
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import polars as pl

from rlgroup_frames._errors import RlgroupError


def macros() -> str:
    package = Path(__file__).parent
    folder = package / "sql" if (package / "sql").is_dir() else package.parent / "sql"
    return "\n".join(path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.sql")))


def init_sql(folder: Path, views: Mapping[str, str]) -> str:
    """A script for `duckdb -init`. `views` gives each view's files, as a pattern in the folder."""
    lines = [
        "-- Views and macros for `duckdb -init init.sql`. If the folder moves, edit the next line.",
        f"set variable rlgroup_store = {_quoted(glob.escape(str(folder)))};",
    ]
    for name, pattern in views.items():
        files = f"getvariable('rlgroup_store') || {_quoted('/' + pattern)}"
        lines.append(f'create or replace view "{name}" as from {_parquet(files)};')
    return "\n".join([*lines, "", macros()])


def query(sql: str, tables: Mapping[str, list[Path] | pl.DataFrame]) -> pl.DataFrame:
    """Run SQL over tables, each a list of Parquet files or a frame."""
    import duckdb

    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        connection.execute("set python_enable_replacements = false")
        with suppress(duckdb.InvalidInputException):  # in Jupyter without widgets it is off already
            connection.execute("set enable_progress_bar = false")
        connection.execute(macros())
        for name, table in tables.items():
            if isinstance(table, pl.DataFrame):
                connection.register(name, table.to_arrow())
            else:
                files = ", ".join(_quoted(glob.escape(str(path))) for path in table)
                connection.execute(f'create view "{name}" as from {_parquet(f"[{files}]")}')
        try:
            result = connection.sql(sql)
            return pl.DataFrame() if result is None else pl.DataFrame(result.to_arrow_table())
        except (duckdb.Error, pl.exceptions.PolarsError) as error:
            hint = f"\nThe tables are: {', '.join(tables)}." * ("Table with name" in str(error))
            raise RlgroupError(f"{error}{hint}") from None


def _parquet(files: str) -> str:
    return f"read_parquet({files}, hive_partitioning = false)"


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
