"""Compare the steps before a given step with those after it."""

import polars as pl

from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._measures.time.causes import PROVES
from rlgroup_frames._measures.time.changes import describe_event, list_histories
from rlgroup_frames._measures.time.events import SUPPORTS
from rlgroup_frames._transforms.frames import SPLIT_KEY
from rlgroup_frames.schema import TABLES


def compare_around(data: Catalog, step: int, width: int) -> pl.DataFrame:
    if width < 1:
        raise RlgroupError(f"The width must be at least 1, not {width}.")
    rows = []
    for draws, history in list_histories(data, 2):
        if event := history.around(step, width):
            rows += describe_event(draws, event, event.moves)
    if not rows:
        first, last = data.frame("steps").select(a=pl.min("step"), b=pl.max("step")).row(0)
        known = "The log has no steps" if first is None else f"Steps go from {first} to {last}"
        raise RlgroupError(f"No run has steps on both sides of step {step}. {known}.")
    # A change of prompts is evidence in itself, so the shift in reward needs a lower z.
    needed = pl.when(cause="mix", metric="reward").then(SUPPORTS).otherwise(PROVES)
    has_shifted = (pl.col("z").abs() >= needed).any().over(SPLIT_KEY)
    return pl.DataFrame(rows, TABLES["changes"].schema).with_columns(
        pl.when(has_shifted).then(pl.col("cause", "evidence")),
        is_harmful=pl.col("is_harmful") & has_shifted,
    )
