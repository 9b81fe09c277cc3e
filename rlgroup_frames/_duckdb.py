"""Run SQL in DuckDB, with our macros and with views over a store's tables."""

import glob
import re
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import polars as pl

from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._engine.registry import RECIPES
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._secrets import define_mask_macro
from rlgroup_frames._transforms.frames import to_lazy
from rlgroup_frames.schema import DECLARED, TABLES

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

Table = list[Path] | pl.DataFrame
# Views that take their text from another table, so that it is stored once. Each entry gives that
# table and the view's query.
VIEWS = {
    "messages": ("rollouts", "from _messages('rollouts')"),
    "policy_texts": ("rollouts", "from _policy_texts('rollouts')"),
    "tool_calls": ("rollouts", "from _tool_calls('_stored_calls', 'rollouts')"),
}
# For a view that also has files of its own: the name under which SQL sees those files.
_FILES_OF = {"tool_calls": "_stored_calls"}


def read_macros() -> str:
    """The text of all macros. A wheel has `sql/` inside the package, and a checkout beside it."""
    package = Path(__file__).parent
    folder = package / "sql" if (package / "sql").is_dir() else package.parent / "sql"
    texts = [path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.sql"))]
    return "\n".join([*texts, define_mask_macro()])


def _list_macro_names() -> list[str]:
    return re.findall(r"create or replace macro (\w+)", read_macros())


def build_init_sql(folder: Path, views: Mapping[str, list[str]]) -> str:
    """A script for `duckdb -init`. `views` gives each view's files, below the folder."""
    lines = [
        "-- Views and macros for `duckdb -init init.sql`. If the folder moves, edit the next line.",
        f"set variable rlgroup_store = {_quote(glob.escape(str(folder)))};",
    ]
    for name, files in views.items():
        # A glob also finds the files of later audits. But DuckDB reads a backslash in a glob as a
        # slash, so a folder with one gets a list of files.
        if files[0].endswith("/000000.parquet") and "\\" not in str(folder):
            files = [files[0].replace("000000", "*")]
        paths = ", ".join(f"getvariable('rlgroup_store') || {_quote('/' + file)}" for file in files)
        view = _FILES_OF.get(name, name)
        lines.append(f'create or replace view "{view}" as from {_scan_sql(f"[{paths}]")};')
    made = [f"create or replace view {name} as {text};" for name, (_, text) in VIEWS.items()]
    return "\n".join([*lines, "", read_macros(), *made, ""])


def collect_user_tables(frames: Mapping[str, Any]) -> dict[str, Table]:
    """Collect the user's frames. Their names become lower case, since SQL ignores case."""
    tables: dict[str, Table] = {}
    for name, frame in frames.items():
        if name.lower() in DECLARED:
            raise RlgroupError(f"There is already a table named {name}. Give yours another name.")
        try:
            table = to_lazy(frame).collect()
        except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
            raise RlgroupError(f"{name} cannot be read as a table: {error}") from None
        # DuckDB would get such a column as the objects' addresses in memory.
        if objects := [column for column, dtype in table.schema.items() if dtype == pl.Object]:
            raise RlgroupError(
                f"Column {objects[0]} of {name} holds Python objects, which SQL cannot read. "
                "Turn them into text, or leave the column out."
            )
        tables[name.lower()] = table
    return tables


def query(
    sql: str,
    catalog: Catalog,
    results: Mapping[str, Table] | None = None,
    *,
    confined: bool = False,
) -> pl.DataFrame:
    """Run SQL over the declared tables and an audit's `results`.

    With `confined`, the SQL must be one SELECT query, and can read nothing but those tables.
    """
    import duckdb
    from pyarrow import ArrowException

    results = results or {}
    # A table can be slow to build, so build only those whose names appear in the SQL.
    words = set(re.findall(r"\w+", sql.lower()))
    if words & {"show", "information_schema", "duckdb_views", "duckdb_columns", "duckdb_tables"}:
        words |= {*TABLES, *results}
    words |= {table for name, (table, _) in VIEWS.items() if name in words}
    stored = words - (VIEWS.keys() - _FILES_OF.keys())
    names = [name for name in DECLARED if name in RECIPES and name in stored]
    catalog.prepare(RECIPES[name] for name in names)
    tables = {
        name: table for name, table in results.items() if name in words or name in sql.lower()
    }
    for name in names:
        partitions = RECIPES[name].per_partition and catalog.files(name)
        tables[_FILES_OF.get(name, name)] = partitions or catalog.frame(name)
    with (
        tempfile.TemporaryDirectory(prefix="rlgroup-") as spill,
        duckdb.connect(
            config={"autoinstall_known_extensions": False, "temp_directory": spill}
        ) as connection,
    ):
        connection.execute("set python_enable_replacements = false")
        with suppress(duckdb.InvalidInputException):  # in Jupyter without widgets it is off already
            connection.execute("set enable_progress_bar = false")
        # Defining the macros takes longer than most queries do.
        if words & {*_list_macro_names(), *VIEWS, "duckdb_functions", "show"}:
            connection.execute(read_macros())
        try:
            for name, table in tables.items():
                if isinstance(table, pl.DataFrame):
                    connection.register(name, table.to_arrow())
                else:
                    connection.execute(f'create view "{name}" as from {build_parquet_scan(table)}')
            for name in VIEWS.keys() & words:
                connection.execute(f"create view {name} as {VIEWS[name][1]}")
            if confined:
                _confine(connection, tables, sql)
            result = connection.sql(sql)
            return pl.DataFrame() if result is None else pl.DataFrame(result.to_arrow_table())
        except (duckdb.Error, pl.exceptions.PolarsError, ArrowException) as error:
            message = str(error)
            if "Table with name" in message:
                known = [name for name in TABLES if name in RECIPES]
                message += f"\nThe tables are: {', '.join([*known, *results])}."
            raise RlgroupError(message) from None


def _confine(connection: "DuckDBPyConnection", tables: Mapping[str, Table], sql: str) -> None:
    from duckdb import StatementType

    files = [str(path) for table in tables.values() if isinstance(table, list) for path in table]
    allowed = ", ".join(map(_quote, {*files, *map(glob.escape, files)}))
    connection.execute(
        f"""set allowed_paths = [{allowed}];
        set allow_persistent_secrets = false;
        set autoload_known_extensions = false;
        set enable_external_access = false;
        set lock_configuration = true"""
    )
    # Even parsing can open files, so it comes after the lock.
    if [found.type for found in connection.extract_statements(sql)] != [StatementType.SELECT]:
        raise RlgroupError("A check must be one SELECT query. Use WITH for its steps.")


def build_parquet_scan(paths: list[Path]) -> str:
    """The SQL that reads these Parquet files as one table."""
    return _scan_sql(f"[{', '.join(_quote(glob.escape(str(path))) for path in paths)}]")


def _scan_sql(files: str) -> str:
    return f"read_parquet({files}, hive_partitioning = false)"


def _quote(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"
