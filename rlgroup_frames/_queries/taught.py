"""Choose the behaviors that `rlgroup behaviors` lists."""

import polars as pl

from rlgroup_frames._measures.behaviors import IS_OWN, SURE_Z, with_shares

# A behavior that never reaches this share is listed only if its z is large.
_LEAST_SHARE = 0.03


def add_trends(rows: pl.DataFrame, steps: pl.LazyFrame) -> pl.DataFrame:
    return with_shares(rows.lazy(), steps).collect()


def choose_behaviors(rows: pl.DataFrame, top: int, source: str | None) -> pl.DataFrame:
    """A source's `top` behaviors and the user's own (`is_own`), from rows with `shares`."""
    is_scope = pl.col("data_source").eq_missing(source)
    # A hack that shows in one source alone belongs in the overview too.
    is_local_hack = pl.col("is_suspect") & ~(is_scope & pl.col("is_suspect")).any().over(
        "run_id", "name"
    )
    is_seen = pl.col("shares").list.max() >= _LEAST_SHARE
    chosen = rows.filter(
        is_seen | IS_OWN | (pl.col("z").abs() >= SURE_Z),
        (is_scope & ((pl.col("rank") <= top) | IS_OWN)) | (is_local_hack & pl.lit(source is None)),
    )
    return chosen.with_columns(is_own=IS_OWN)
