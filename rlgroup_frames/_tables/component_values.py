"""Each rollout's reward components, as rows."""

from collections.abc import Iterator

import polars as pl

from rlgroup_frames._engine.registry import PartitionTables, partition_table
from rlgroup_frames._transforms.frames import GROUP_KEY, PLACE

# A name and its value, in the flat JSON object that `rollouts.components` holds.
_PAIR = r'("(?:[^"\\]|\\.)*"):\s*"?([^,}"]+)'


@partition_table(["grouped"], large=True)
def components(t: PartitionTables) -> Iterator[pl.DataFrame]:
    """Extract the pairs with a pattern, since decoding JSON takes a pass per distinct name."""
    about = [*GROUP_KEY, "rollout_id", "data_source", *PLACE]
    rows = t["grouped"].select(*about, "components").collect()
    pair = pl.col("components").str.extract_all(_PAIR)
    parts = pl.col("pair").str.extract_groups(_PAIR).struct
    pairs = (
        rows.select(pl.col("components").drop_nulls().unique())
        .with_columns(pair=pair)
        .filter(pl.col("pair").list.len() > 0)
        .select(
            pl.col("components")
            .repeat_by(pl.col("pair").list.len())
            .list.explode(empty_as_null=False),
            pl.col("pair").list.explode(empty_as_null=False),
        )
        .select(
            "components",
            name=parts[0].str.json_decode(pl.String),
            value=parts[1].cast(pl.Float64, strict=False),
        )
        .drop_nulls("value")
    )
    yield rows.join(pairs, "components", maintain_order="left_right")
