"""The shape of a check on a measure's level: too many rollouts show it."""

from dataclasses import dataclass
from typing import Any

import polars as pl

from rlgroup_frames._checks.base import Evidence, Wording
from rlgroup_frames._checks.course import rates_by_source
from rlgroup_frames._checks.queries import listing, one
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._measures.behaviors import SURE_Z, trained, z_score
from rlgroup_frames._words import listed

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
        """Every sampler gives an odd response now and then, and that is no finding."""
        cases = t["cases"].filter(name=self.measure)
        found = listing(cases, detail, "data_source", *columns).collect()
        examined, n = self.count_examined(t), pl.col("n")
        least = (threshold / 5 * n.sum()).clip(_FEWEST_CASES)
        runs = examined.group_by("run_id").agg(is_common=pl.col("total").sum() >= least)
        common = runs.filter("is_common")["run_id"].to_list()
        common += [source.run_id for source in rates_by_source(found, examined, threshold)]
        rows = found.filter(pl.col("run_id").is_in(common))
        return Evidence(int(examined["n"].sum()), rows if common else None)

    def word(self, t: Tables, found: pl.DataFrame, threshold: float, what: str) -> Wording:
        return word_level(found, self.count_examined(t), threshold, f"responses{{}} {what}")


def word_level(found: pl.DataFrame, examined: pl.DataFrame, threshold: float, what: str) -> Wording:
    """A warning if some source's rate, from its onset on, reaches the threshold.

    `what` follows "12% of", and its first `{}` stands for the data sources.
    """
    if not (sources := rates_by_source(found, examined, threshold)):
        return Wording(f"Under {threshold:.0%} of {what.replace('{}', '', 1)}.", "info")
    if len(sources) == examined["data_source"].n_unique():
        # What is in every source is the whole run's, and has the onset that `behaviors` gives.
        pooled = pl.lit(None, pl.String).alias("data_source")
        sources = rates_by_source(found.with_columns(pooled), examined.with_columns(pooled), 0)
    onsets = [source.onset_step for source in sources if source.onset_step is not None]
    names = [source.name for source in sources if source.name]
    several = examined["data_source"].n_unique() > len(names)
    what = what.replace("{}", f" in {listed(names)}" if names and several else "", 1)
    return Wording(f"{sources[0].share()} of {what}.", onset_step=min(onsets, default=None))


def find_treatment(t: Tables, measures: list[str]) -> str | None:
    """What the advantages make of responses that show these. None if no siblings differ in them."""
    sums = trained(t["sums"]).filter(pl.col("name").is_in(measures), kind="trait")
    totals = sums.select(pl.col("push", "push_squares", "spread").sum()).collect()
    z = one(totals, z_score("push")) or 0
    if abs(z) >= SURE_Z:
        return "rewarded" if z > 0 else "penalised"
    # With few siblings to compare, a penalty could not show either.
    is_shown = totals["spread"].item() >= SURE_Z**2 and abs(z) < 2
    return "neither penalised nor rewarded" if is_shown else None
