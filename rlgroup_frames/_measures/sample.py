"""The sample of whole groups that searches run on."""

import polars as pl

from rlgroup_frames._engine.registry import PartitionTables, partition_table
from rlgroup_frames._secrets import mask_column
from rlgroup_frames._tables.texts import with_texts
from rlgroup_frames.schema._plan import Plan


def _is_thinned(plan: Plan) -> bool:
    """A small run is sampled whole. To keep that sample would be to store its text twice."""
    return plan.sample_rate < 1


@partition_table(["readings"], cached=_is_thinned)
def sample(t: PartitionTables) -> pl.DataFrame:
    rows = t.frame("readings").drop_nulls("sampled_words").rename({"sampled_words": "words"})
    opens = pl.when(pl.col("group_number").is_first_distinct()).then("prompt_row")
    rows = with_texts(rows.with_columns(prompt_row=opens), t.parts, ["prompt"])
    return rows.with_columns(mask_column(pl.col("prompt")).str.head(4000))
