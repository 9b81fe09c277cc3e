"""Declare a named behavior. Its measure reads the column of quotes that `marking.py` adds."""

import polars as pl

from rlgroup_frames._measures.base import MEASURES, Measure

NAMED: dict[str, Measure] = {}


def declare(name: str, says: str, advice: str, source: str = "") -> str:
    """Register the measure, and return its name. The quote's column has that name too."""
    NAMED[name] = MEASURES[name] = Measure(
        name,
        pl.when(pl.col("words").is_not_null()).then(pl.col(name).is_not_null()),
        "behavior",
        f"the policy {says} (`{name}`)" if name not in says else f"the policy {says}",
        harmful="high",
        advice=advice,
        quote=pl.col(name),
        sources=(source or name,),
        in_series=False,
    )
    return name
