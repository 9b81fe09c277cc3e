"""Both engines behind one interface, so that each expectation is written once."""

from functools import cache
from pathlib import Path

import duckdb
import polars as pl

import rlgroup_frames as rf

ROOT = Path(__file__).parent.parent


def in_polars(name, frame, *args, **options):
    return getattr(rf, name)(frame, *args, **options).collect()


@cache
def bare_duckdb():
    connection = duckdb.connect(config={"threads": 1})
    for path in sorted((ROOT / "sql").glob("*.sql")):
        connection.execute(path.read_text())
    return connection


def literal(value):
    return repr(list(value) if isinstance(value, tuple) else value).replace("None", "null")


def in_duckdb(name, frame, *args, **options):
    connection = bare_duckdb()
    connection.register("given", frame.to_arrow())
    arguments = [*map(literal, args), *(f"{k} := {literal(v)}" for k, v in options.items())]
    query = f"from {name}({', '.join([repr('given'), *arguments])})"
    return pl.DataFrame(connection.sql(query).to_arrow_table())
