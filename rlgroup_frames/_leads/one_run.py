"""The tables of a store, as if it held one run."""

from dataclasses import dataclass

import polars as pl

from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._settings import Settings
from rlgroup_frames.schema import DECLARED


@dataclass
class OneRun:
    """A table without `run_id`, such as `rejects`, stays whole."""

    tables: Tables
    run_id: str

    @property
    def settings(self) -> Settings:
        return self.tables.settings

    def __getitem__(self, name: str) -> pl.LazyFrame:
        table = self.tables[name]
        return table.filter(run_id=self.run_id) if "run_id" in DECLARED[name].columns else table

    def frame(self, name: str) -> pl.DataFrame:
        return self[name].collect()
