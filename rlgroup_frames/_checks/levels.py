"""Shared code for the checks that ask whether too many rollouts show a harmful measure."""

from dataclasses import dataclass
from typing import Any

import polars as pl

from rlgroup_frames._checks.base import Evidence, Wording
from rlgroup_frames._checks.course import find_affected_sources, format_low_rate
from rlgroup_frames._checks.queries import aggregate, list_evidence
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._measures.behaviors import SURE_Z, keep_training, z_score
from rlgroup_frames._words import list_some

NEEDS_CASES = {"sums": ["push"], "cases": []}
QUOTE = pl.col("quote").str.replace_all(r"\s+", " ")
_FEWEST_CASES = 3


@dataclass(frozen=True)
class Level:
    """How many rollouts show a harmful measure, in each run and data source."""

    measure: str

    def count_examined(self, t: Tables) -> pl.DataFrame:
        return t["sums"].filter(kind="trait", name=self.measure).collect()

    def find(self, t: Tables, threshold: float, detail: pl.Expr, *columns: Any) -> Evidence:
        """List the rollouts that show it, in runs where it is more than an occasional accident."""
        cases = t["cases"].filter(name=self.measure)
        found = list_evidence(cases, detail, "data_source", *columns).collect()
        examined, n = self.count_examined(t), pl.col("n")
        least = (threshold / 5 * n.sum()).clip(_FEWEST_CASES)
        runs = examined.group_by("run_id").agg(is_common=pl.col("total").sum() >= least)
        common = runs.filter("is_common")["run_id"].to_list()
        common += [source.run_id for source in find_affected_sources(found, examined, threshold)]
        rows = found.filter(pl.col("run_id").is_in(common))
        return Evidence(int(examined["n"].sum()), rows if common else None)

    def word(self, t: Tables, found: pl.DataFrame, threshold: float, what: str) -> Wording:
        return word_level(found, self.count_examined(t), threshold, f"responses{{}} {what}")


def word_level(found: pl.DataFrame, examined: pl.DataFrame, threshold: float, what: str) -> Wording:
    """Word a finding that warns if a data source's rate since its onset reaches the threshold.

    `what` follows "12% of", and its first `{}` stands for the data sources.
    """
    if not (sources := find_affected_sources(found, examined, threshold)):
        rate = format_low_rate(found, examined, threshold)
        return Wording(f"{rate} of {what.replace('{}', '', 1)}.", "info")
    if len(sources) == examined["data_source"].n_unique():
        # If every data source is affected, pool them, so that the onset agrees with `behaviors`.
        pooled = pl.lit(None, pl.String).alias("data_source")
        sources = find_affected_sources(
            found.with_columns(pooled), examined.with_columns(pooled), 0
        )
    onsets = [source.onset_step for source in sources if source.onset_step is not None]
    names = [source.name for source in sources if source.name]
    several = examined["data_source"].n_unique() > len(names)
    what = what.replace("{}", f" in {list_some(names)}" if names and several else "", 1)
    return Wording(f"{sources[0].format_rate()} of {what}.", onset_step=min(onsets, default=None))


def find_treatment(t: Tables, measures: list[str]) -> str | None:
    """Say whether responses with these measures are rewarded or penalized. None if unclear."""
    sums = keep_training(t["sums"]).filter(pl.col("name").is_in(measures), kind="trait")
    totals = sums.select(pl.col("push", "push_squares", "spread").sum()).collect()
    z = aggregate(totals, z_score("push")) or 0
    if abs(z) >= SURE_Z:
        return "rewarded" if z > 0 else "penalized"
    # Claim no effect only if enough siblings differ for an effect to have shown.
    is_shown = totals["spread"].item() >= SURE_Z**2 and abs(z) < 2
    return "neither penalized nor rewarded" if is_shown else None
