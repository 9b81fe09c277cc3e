"""Make the tables of one partition. This is the work that runs on every core or node."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import polars as pl

from rlgroup_frames._engine.partitions import PARTITION_ROWS, Partition
from rlgroup_frames._engine.parts import Parts
from rlgroup_frames._engine.registry import (
    RECIPES,
    KeptValues,
    Needed,
    Recipe,
    empty,
    select_declared,
)
from rlgroup_frames._settings import Settings
from rlgroup_frames._store.folder import Store
from rlgroup_frames._store.manifest import Derived, Seal, name_derived_file
from rlgroup_frames._workers import Workers
from rlgroup_frames.schema import DECLARED

# Polars already uses every core, so start one more process only per this many rows.
_ROWS_PER_WORKER = 1_600_000
# A job's number, the tables that it made, and the seals of their files.
Made = tuple[int, dict[str, Derived], dict[str, Seal]]


@dataclass
class Deriving:
    """A partition's tables, each made when it is first needed. Parts are read from `source`."""

    source: Store
    target: Store
    partition: Partition
    plan: Any
    settings: Settings
    wanted: list[Recipe] = field(default_factory=list)
    # The files of the tables that exist already, and of those made here.
    files: dict[str, list[str]] = field(default_factory=dict)
    kept: dict[str, KeptValues] = field(default_factory=dict)
    made: dict[str, Derived] = field(default_factory=dict)
    seals: dict[str, Seal] = field(default_factory=dict)
    # A worker process gets these with its job, so it needs no registry of its own.
    recipes: dict[str, Recipe] = field(default_factory=lambda: RECIPES)
    _frames: dict[str, pl.DataFrame] = field(default_factory=dict)

    @cached_property
    def parts(self) -> Parts:
        return Parts(self.source, self.partition)

    def take_over(self, parts: Parts, frames: dict[str, pl.DataFrame]) -> None:
        """Use tables that were made elsewhere, and whose row numbers refer to these parts."""
        self.parts, self._frames = parts, self._frames | frames

    def __getitem__(self, name: str) -> pl.LazyFrame:
        if not self.recipes[name].large:
            return self.frame(name).lazy()
        if name not in self.files:
            self.save(self.recipes[name])
        return self._scan(name)

    def each(self, name: str) -> list[pl.LazyFrame]:
        """A large table as one frame per file, so that it is never all in memory."""
        if name not in self.files:
            self.save(self.recipes[name])
        return [pl.scan_parquet(file, glob=False) for file in self.files[name]]

    def frame(self, name: str) -> pl.DataFrame:
        if name not in self._frames:
            recipe = self.recipes[name]
            made = self._scan(name) if name in self.files else self._call(recipe)
            self._frames[name] = select_declared(_collect(made), name)
        return self._frames[name]

    def save(self, recipe: Recipe) -> None:
        name, derived = recipe.name, Derived([], 0)
        contents: Any
        if name not in DECLARED:
            evidence = self._call(recipe)
            contents = [] if evidence.rows is None else [_collect(evidence.rows)]
            derived.examined = evidence.total
        elif recipe.large:
            contents = (self._check_columns(content, name) for content in self._call(recipe))
        else:
            contents = [self.frame(name)]
        for content in contents:
            if isinstance(content, int):
                derived.files.append(self.parts.files[content])
                derived.rows += self.parts.lengths[content]
            elif len(content) or name not in DECLARED:
                derived.files.append(file := name_derived_file())
                derived.rows += len(content)
                self.seals[file] = self.target.write(file, content)
        self.made[name] = derived
        self.files[name] = list_paths(derived, self.source, self.target)

    def _call(self, recipe: Recipe) -> Any:
        return recipe.function(Needed(self, recipe.name, recipe.needs))

    def _scan(self, name: str) -> pl.LazyFrame:
        files = self.files[name]
        return pl.scan_parquet(files, glob=False) if files else empty(name).lazy()

    @staticmethod
    def _check_columns(content: pl.DataFrame | int, name: str) -> pl.DataFrame | int:
        """An integer means: reuse the stored part of that number unchanged."""
        return content if isinstance(content, int) else select_declared(content, name)


def derive_all(work: list[tuple[int, Deriving]], workers: Workers) -> Iterator[Made]:
    """Run numbered jobs. Each is taken off the list, so that its memory is freed when it ends."""
    if not work:
        return
    sizes = [deriving.partition.rows for _, deriving in work]
    useful = sum(sizes) // _ROWS_PER_WORKER
    jobs = (work.pop(0) for _ in sizes)
    is_local = not workers.ray and useful <= 1
    # A step with more rows than a partition should have is too large to share memory with another.
    if is_local and min(workers.width, len(sizes)) > 1 and max(sizes) <= PARTITION_ROWS:
        # Much of a job runs on one core without the GIL, so a second thread can use another.
        pool = ThreadPoolExecutor(2)
        try:
            yield from pool.map(derive, jobs)
        finally:
            pool.shutdown(cancel_futures=True)
    else:
        yield from workers.map(derive, jobs, useful)


def derive(work: tuple[int, Deriving]) -> Made:
    number, deriving = work
    for recipe in deriving.wanted:
        if recipe.name not in deriving.made:
            deriving.save(recipe)
    return number, deriving.made, deriving.seals


def list_paths(derived: Derived, source: Store, target: Store) -> list[str]:
    stores = (source if file.startswith("parts/") else target for file in derived.files)
    return [str(store.inner / file) for store, file in zip(stores, derived.files, strict=True)]


def _collect(frame: pl.DataFrame | pl.LazyFrame | Iterator[Any]) -> pl.DataFrame:
    assert not isinstance(frame, Iterator), "a table that yields frames must be declared `large`"
    return frame.collect() if isinstance(frame, pl.LazyFrame) else frame
