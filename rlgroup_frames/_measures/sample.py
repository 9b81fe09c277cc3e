"""The `sample` table: the rows of `examined` that have text. Phrases are counted in it."""

import polars as pl

from rlgroup_frames._engine.registry import Tables, run_table


@run_table(["examined"])
def sample(t: Tables) -> pl.LazyFrame:
    return t["examined"].drop_nulls("words").with_columns(prompt="prompt_start")
