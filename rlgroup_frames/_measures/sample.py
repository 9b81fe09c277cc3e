"""The sample of whole groups that phrases are counted in: a view of `examined`."""

import polars as pl

from rlgroup_frames._engine.registry import Tables, run_table


@run_table(["examined"])
def sample(t: Tables) -> pl.LazyFrame:
    return t["examined"].drop_nulls("words").with_columns(prompt="prompt_start")
