"""Register the functions that compute tables, and define what those functions may read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Protocol, TypeVar

import polars as pl

from rlgroup_frames._engine.partitions import StoredRun
from rlgroup_frames._engine.parts import Parts
from rlgroup_frames._settings import Settings
from rlgroup_frames._store.folder import Store
from rlgroup_frames._store.manifest import Manifest
from rlgroup_frames.schema import DECLARED
from rlgroup_frames.schema._columns import ANY_FIELDS
from rlgroup_frames.schema._plan import Decisions, Plan

Function = TypeVar("Function", bound=Callable[..., Any])


class KeptValues(NamedTuple):
    """The file with a behavior's stored values, and the `rollout_keys` column to join it on."""

    path: str
    key: str


class Tables(Protocol):
    """Declared tables by name, over all runs or over one partition."""

    @property
    def settings(self) -> Settings: ...

    def __getitem__(self, name: str) -> pl.LazyFrame: ...


class PartitionTables(Tables, Protocol):
    """The tables of one partition, with its stored rows and its run's plan."""

    @property
    def parts(self) -> Parts: ...

    @property
    def plan(self) -> Plan: ...

    @property
    def kept(self) -> dict[str, KeptValues]: ...

    def frame(self, name: str) -> pl.DataFrame: ...

    def each(self, name: str) -> list[pl.LazyFrame]: ...


class StoreTables(Tables, Protocol):
    """The tables of all runs, plus the store's manifest and raw parts."""

    @property
    def manifest(self) -> Manifest: ...

    @property
    def stored_runs(self) -> list[tuple[StoredRun, Decisions]]: ...

    def stored_rejects(self) -> pl.DataFrame: ...

    def stored_part(self, file: str) -> pl.DataFrame: ...


@dataclass(frozen=True)
class Recipe:
    """How one table is made."""

    name: str
    function: Callable[..., Any]
    needs: tuple[str, ...]
    per_partition: bool
    # Raise it whenever the function's result changes, so that cached copies are not reused.
    version: int = 1
    # The settings that it reads, other than those that only affect the run's plan.
    uses: tuple[str, ...] = ()
    # Whether it holds the logs' text, and so may never be loaded whole.
    large: bool = False
    # Whether the store keeps it. For a partition table, that may depend on the run's plan.
    cached: bool | Callable[[Any], bool] = True


RECIPES: dict[str, Recipe] = {}

# A run, and a function that decides its plan, which is called only if no plan is cached.
RunToPlan = tuple[StoredRun, Callable[[], Decisions]]
Planner = Callable[[Store, Manifest, Settings], list[RunToPlan]]
_planner: Planner | None = None


def planner(function: Planner) -> Planner:
    """Register the one function that finds a store's runs, and says how to plan each."""
    global _planner
    _planner = function
    return function


def find_runs(store: Store, manifest: Manifest, settings: Settings) -> list[RunToPlan]:
    assert _planner, "import the tables before using a catalog"
    return _planner(store, manifest, settings)


def partition_table(
    needs: Sequence[str] = (),
    *,
    version: int = 1,
    uses: Sequence[str] = (),
    large: bool = False,
    cached: bool | Callable[[Any], bool] = True,
) -> Callable[[Function], Function]:
    """Register a table that is computed for each partition separately, on any worker.

    The function has the table's name and takes `PartitionTables`. It returns a frame, or yields
    several in turn where the text would not fit in memory.
    """
    return _register(
        needs, per_partition=True, version=version, uses=tuple(uses), large=large, cached=cached
    )


def run_table(
    needs: Sequence[str] = (), *, large: bool = False, cached: bool = False, version: int = 1
) -> Callable[[Function], Function]:
    """Register a table that spans partitions. The function takes `Tables` or `StoreTables`."""
    return _register(needs, per_partition=False, large=large, cached=cached, version=version)


def _register(needs: Sequence[str], **options: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        name = function.__name__
        assert name in DECLARED, f"declare the columns of {name} in rlgroup_frames/schema"
        RECIPES[name] = Recipe(name, function, tuple(needs), **options)
        return function

    return register


class Needed:
    """Gives a function only the tables that it lists in `needs`."""

    def __init__(self, tables: Any, user: str, needs: Sequence[str]) -> None:
        self._tables, self._user, self._needs = tables, user, needs

    def __getitem__(self, name: str) -> pl.LazyFrame:
        return self._tables[self._check_declared(name)]  # type: ignore[no-any-return]

    def frame(self, name: str) -> pl.DataFrame:
        return self._tables.frame(self._check_declared(name))  # type: ignore[no-any-return]

    def each(self, name: str) -> list[pl.LazyFrame]:
        return self._tables.each(self._check_declared(name))  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tables, name)

    def _check_declared(self, name: str) -> str:
        assert name in self._needs, f"{self._user} must declare that it needs {name}"
        return name


def empty(name: str) -> pl.DataFrame:
    return _empty(name).clone()


@cache
def _empty(name: str) -> pl.DataFrame:
    return pl.DataFrame(schema=DECLARED[name].schema)


def select_declared(frame: pl.DataFrame, name: str) -> pl.DataFrame:
    """Just the table's declared columns, which must have their declared types."""
    declared = _empty(name)
    frame = frame[declared.columns]
    for found, dtype in zip(frame.dtypes, declared.dtypes, strict=True):
        assert found == dtype or dtype == ANY_FIELDS, f"{name} has {frame.schema}"
    return frame


def add_null_columns(frame: pl.DataFrame, name: str) -> pl.DataFrame:
    """Add the table's columns that the frame lacks, as nulls."""
    known = set(frame.columns)
    return frame.with_columns(
        null for column, null in _build_nulls(name).items() if column not in known
    )


@cache
def _build_nulls(name: str) -> dict[str, pl.Expr]:
    return {
        column: pl.lit(None, dtype).alias(column) for column, dtype in _empty(name).schema.items()
    }
