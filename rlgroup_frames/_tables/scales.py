"""Whether the default success threshold suits the scale that a data source is graded on."""

import polars as pl

from rlgroup_frames._settings import Settings
from rlgroup_frames._transforms.frames import SOURCE_KEY, succeeds

DEFAULT_THRESHOLD = Settings().success_threshold
# A reward with more distinct values than this is a graded score, not pass/fail plus a bonus.
_MOST_LEVELS = 6


def is_poor_pass() -> pl.Expr:
    """Whether `success` passes while in the lower half of its scale, as 1 does on 0 to 10."""
    success = pl.col("success")
    # Use a quantile, so that one huge reward does not set the scale.
    top = success.quantile(0.99, "higher")
    is_low = success <= (success.min() + top) / 2
    # One data source may be graded on a smaller scale than another.
    is_poor = (is_low & (success < top)).over("run_id") & is_low.over(SOURCE_KEY)
    return succeeds(success, DEFAULT_THRESHOLD) & is_poor


def find_unfit_sources(rows: pl.DataFrame, threshold: float) -> list[str | None]:
    """The sources whose scale does not suit the threshold: poor rollouts pass, or none can.

    The rows need `run_id`, `data_source` and `success`. A threshold that the user chose is trusted.
    """
    if threshold != DEFAULT_THRESHOLD:
        return []
    success = pl.col("success")
    is_graded = success.filter(success > 0).round(6).n_unique() > _MOST_LEVELS
    out_of_reach = is_graded & ~succeeds(success.max(), threshold)
    sources = rows.with_columns(is_poor=is_poor_pass()).group_by("data_source")
    unfit = sources.agg(is_unfit=pl.col("is_poor").any() | out_of_reach).filter("is_unfit")
    return unfit["data_source"].sort().to_list()


def fits_threshold(unfit_sources: list[str | None]) -> pl.Expr:
    """Whether the success threshold suits a row's data source."""
    unfit = pl.Series(unfit_sources, dtype=pl.String).implode()
    return ~pl.col("data_source").is_in(unfit, nulls_equal=True)
