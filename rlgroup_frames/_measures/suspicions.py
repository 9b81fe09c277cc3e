"""The `suspicions` table: reasons to doubt that a run's passes are real."""

import polars as pl

from rlgroup_frames._engine.registry import Tables, run_table
from rlgroup_frames._measures.behaviors import CAN_JUDGE, TOOK_OVER, keep_training
from rlgroup_frames._measures.time.validation import LEAST_RISE, find_validation_gaps
from rlgroup_frames._transforms.frames import SOURCE_KEY


@run_table(["behaviors", "sample", "sums", "steps"])
def suspicions(t: Tables) -> pl.LazyFrame:
    """Code that advises or decides from pass rates must check this table first."""
    phrases, source = t["behaviors"].filter(kind="phrase"), pl.col("data_source")
    unjudged = keep_training(t["sample"]).group_by(SOURCE_KEY).agg(judged=CAN_JUDGE)
    unjudged = unjudged.filter(~pl.col("judged")).select("run_id", unjudged_source=source)
    spread = (
        phrases.filter(TOOK_OVER)
        .join(unjudged, "run_id")
        .filter(source.is_null() | (source == pl.col("unjudged_source")))
        # The hack may be worded in other ways, so all passes are in doubt.
        .with_columns(data_source="unjudged_source", pattern=pl.lit(None, pl.String))
    )
    gaps, _ = find_validation_gaps(t, LEAST_RISE)
    by_kind = {
        "paid phrase": phrases.filter("is_suspect"),
        "spreading phrase": spread,
        "validation gap": gaps.lazy().with_columns(pattern=pl.lit(None, pl.String)),
    }
    rows = pl.concat(
        rows.select(*SOURCE_KEY, "pattern", kind=pl.lit(kind)) for kind, rows in by_kind.items()
    )
    return rows.unique().sort(pl.all())
