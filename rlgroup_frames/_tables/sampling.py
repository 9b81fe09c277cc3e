"""Read the samples from which runs are planned. Small runs are read together, for speed."""

from collections import defaultdict
from functools import cached_property
from typing import Any

import polars as pl

from rlgroup_frames._engine.deriving import Deriving
from rlgroup_frames._engine.partitions import Partition, Step, StoredRun
from rlgroup_frames._engine.small_runs import LEAST_RUNS, Pool, may_share, pool_partitions
from rlgroup_frames._settings import Settings
from rlgroup_frames._store.folder import Store
from rlgroup_frames._tables.grading import extract_in_each_form
from rlgroup_frames._tables.texts import SAID, load_own_words

_READ = ["reference", "extra", "prompt"]


class Sampler:
    """Reads the sample of one run."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self.store, self.settings = store, settings

    def read_tables(self, run: StoredRun, steps: list[Step], plan: Any = None) -> Deriving:
        return Deriving(self.store, self.store, run.select(steps), plan, self.settings)

    def add_text(self, rows: pl.DataFrame, tables: Deriving) -> pl.DataFrame:
        return load_own_words(rows, tables.parts, _READ)

    def extract_answers(self, read: pl.DataFrame) -> pl.DataFrame:
        return extract_in_each_form(read, self.settings.answer_form)


class _PoolSampler(Sampler):
    """Reads all rows of some small runs at once, and hands each run its own."""

    def __init__(self, store: Store, settings: Settings, pool: Pool) -> None:
        super().__init__(store, settings)
        self._whole = Deriving(store, store, pool, None, settings)
        self._by_run: dict[str, dict[Any, pl.DataFrame]] = {}

    def read_tables(self, run: StoredRun, steps: list[Step], plan: Any = None) -> Deriving:
        own = super().read_tables(run, steps, plan)
        if len(steps) == len(run.rows):
            names = ("turns", "episodes")
            own.take_over(self._whole.parts, {n: self._select_run(run, n) for n in names})
        return own

    def add_text(self, rows: pl.DataFrame, tables: Deriving) -> pl.DataFrame:
        texts = self._read.select("response_row", "words", *SAID, *_READ)
        return rows.join(texts, "response_row", maintain_order="left")

    def extract_answers(self, read: pl.DataFrame) -> pl.DataFrame:
        return self._answers.filter(pl.col("response_row").is_in(read["response_row"].implode()))

    def _select_run(self, run: StoredRun, table: str) -> pl.DataFrame:
        rows = self._whole.frame(table)
        if table not in self._by_run:
            self._by_run[table] = rows.partition_by("run_id", as_dict=True)
        return self._by_run[table][(run.name,)]

    @cached_property
    def _read(self) -> pl.DataFrame:
        return super().add_text(self._whole.frame("episodes"), self._whole)

    @cached_property
    def _answers(self) -> pl.DataFrame:
        return super().extract_answers(self._read)


def make_samplers(store: Store, runs: list[StoredRun], settings: Settings) -> dict[str, Sampler]:
    """A sampler for each run, by name. Small runs of the same format share one."""
    found = dict.fromkeys((run.name for run in runs), Sampler(store, settings))
    alike = defaultdict[Any, list[Partition]](list)
    for run in runs:
        if may_share(whole := run.select(run.steps())):
            alike[whole.quirks].append(whole)
    for small in (small for small in alike.values() if len(small) >= LEAST_RUNS):
        for pool in pool_partitions(small):
            shared = _PoolSampler(store, settings, pool)
            found |= {member.run: shared for member in pool.members}
    return found
