"""A read-only view of a store in DuckDB, which any number of threads may query."""

import tempfile
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import duckdb
import polars as pl

from rlgroup_frames._duckdb import Table, build_parquet_scan
from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._engine.registry import RECIPES, empty
from rlgroup_frames._secrets import SIGN_OF_SECRET, define_mask_macro
from rlgroup_frames._transforms.frames import IDENTITY

# Large tables are read from their files at each query. Small ones are kept in memory.
_LARGE = ["rollouts", "advantages", "answers", "marks", "tool_calls", "requests", "triplets"]
_LARGE += ["tokens"]
_SMALL = ["behaviors", "tools", "reward_factors"]
_MEMORY_LIMIT = "400MB"
# `_place` numbers each rollout within one snapshot, because numbers join faster than ids.
ROWS_PER_FILE = 1 << 32
_PLACES = f"""file_index as _file, file_row_number as _row,
    file_index::bigint * {ROWS_PER_FILE} + file_row_number as _place"""
# Joining on the four columns themselves takes three times the memory.
_KEY = f"hash({', '.join(IDENTITY)}) as _key"
_FIGURES = f"""
    create table _figures as
    select _place, advantage, matches_reference
    from (select _place, {_KEY} from rollouts)
    left join (select distinct on (_key) {_KEY}, advantage from advantages) using (_key)
    left join (select distinct on (_key) {_KEY}, matches_reference from answers) using (_key)"""
_NARROW_ROWS = """
    select _place, run_id, split, step, reward, advantage, response_chars
    from rollouts join _figures using (_place)"""
_SIZES = """
    create table _sizes as
    select run_id, split, data_source, step, count(*) as n_rollouts
    from rollouts group by all"""


class Snapshot:
    """A store as one audit left it. The catalog's lease keeps later audits from deleting it."""

    def __init__(self, catalog: Catalog, results: Mapping[str, Table]) -> None:
        self.catalog = catalog
        self.has_text = not catalog.settings.no_text
        spill = tempfile.TemporaryDirectory(prefix="rlgroup-")
        catalog.lease.at_end(spill.cleanup)
        self._connection = duckdb.connect(
            config={
                "autoinstall_known_extensions": False,
                "memory_limit": _MEMORY_LIMIT,
                "temp_directory": spill.name,
            }
        )
        self._connection.execute("set parquet_metadata_cache = true")
        # The system already caches local files.
        self._connection.execute("set enable_external_file_cache = false")
        self._connection.execute(define_mask_macro())
        catalog.prepare(RECIPES[name] for name in _LARGE)
        self._evidence = {name: rows for name, rows in results.items() if "evidence_" in name}
        for name in _LARGE:
            self._add_table(name, catalog.files(name) or empty(name))
        for name in _SMALL:
            self._add_table(name, catalog.frame(name))
        for name, rows in self._evidence.items():
            self._add_table(name, rows)
        suspects = _find_suspects(catalog.files("rollouts"))
        self._add_table("_suspects", suspects)
        self.may_hold_secrets = not suspects.is_empty()
        with self.open_cursor() as cursor:
            cursor.execute(_FIGURES)
            cursor.execute(_SIZES)
        # The columns to sort and plot by, for every rollout, ordered by `_place`.
        self.figures = self.fetch(_NARROW_ROWS).sort("_place")
        self.figures = self.figures.with_columns(pl.col(pl.String).cast(pl.Categorical)).rechunk()
        self.runs = self._list_values("run_id", "_sizes")
        self.splits = self._list_values("split", "_sizes")
        self.sources = self._list_values("data_source", "_sizes")
        self.has_steps = bool(self._list_values("step", "_sizes"))
        self.has_answers = bool(self._list_values("matches_reference", "_figures"))
        self.tools = self._list_values("tool", "tool_calls")
        self.marks = self._list_values("name", "marks")
        phrases = catalog.frame("behaviors").filter(kind="phrase").sort("rank")
        self.phrases: dict[str, str] = dict(phrases["name", "pattern"].drop_nulls().iter_rows())

    def open_cursor(self) -> duckdb.DuckDBPyConnection:
        cursor = self._connection.cursor()
        with suppress(duckdb.InvalidInputException):  # in Jupyter without widgets it is off already
            cursor.execute("set enable_progress_bar = false")
        return cursor

    def fetch(self, sql: str, **values: Any) -> pl.DataFrame:
        with self.open_cursor() as cursor:
            return pl.DataFrame(cursor.sql(sql, params=values).to_arrow_table())

    def has_evidence(self, view: str) -> bool:
        return view in self._evidence

    def stores_evidence(self) -> bool:
        """Whether the evidence is in the store, and was not made just for this snapshot."""
        return all(isinstance(rows, list) for rows in self._evidence.values())

    def _list_values(self, column: str, table: str) -> list[Any]:
        found = self.fetch(f"select distinct {column} from {table} order by 1")
        return found.to_series().drop_nulls().to_list()

    def _add_table(self, name: str, table: Table) -> None:
        if isinstance(table, pl.DataFrame):
            self._connection.from_arrow(table.to_arrow()).create(name)
        else:
            columns = f"*, {_PLACES}" if name == "rollouts" else "*"
            self._connection.execute(
                f"create view {quote_name(name)} as select {columns} from "
                f"{build_parquet_scan(table)}"
            )


def _find_suspects(files: list[Path]) -> pl.DataFrame:
    """The rollouts that may contain a secret. A search needs to mask only these."""
    with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
        by_file = enumerate(pool.map(_find_suspects_in, files))
        return pl.concat(rows.select(pl.col("_place") + n * ROWS_PER_FILE) for n, rows in by_file)


@lru_cache(maxsize=1 << 14)  # a store's files never change, and updates keep most
def _find_suspects_in(file: Path) -> pl.DataFrame:
    texts = pl.col("prompt", "earlier_turns", "response", "extra")
    sign = SIGN_OF_SECRET.replace(r"\b", "")  # Polars is slow at word boundaries
    rows = pl.scan_parquet(file, glob=False, row_index_name="_place")
    rows = rows.filter(pl.any_horizontal(texts.str.contains(sign)))
    return rows.select(pl.col("_place").cast(pl.Int64)).collect()


def quote_name(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'
