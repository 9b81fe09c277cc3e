"""Declares a story: a candidate lead, with what is needed to merge it with others and rank it."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from rlgroup_frames._leads.lead import Lead, Reason
from rlgroup_frames._measures.search.questions import Answers
from rlgroup_frames._measures.search.stats import Array
from rlgroup_frames._settings import SEVERITIES

# A story's depth: its position in the chain from root cause to symptom.
SET_UP, HARNESS, INCENTIVE, DEFECT, SYMPTOM = range(5)


@dataclass(eq=False)
class Story:
    lead: Lead
    points: float
    depth: int
    # The answers about its measure, or about a check's evidence. None if it is not about single
    # rollouts.
    answers: Answers | None = None
    reasons: list[Reason] = field(default_factory=list)
    # Its value for each rollout of the run's whole sample, as a flag or a rank.
    values: Array | None = None
    # The evidence of a story that has no `answers`.
    evidence: pl.DataFrame | None = None
    is_general: bool = True
    # The stories that were merged into this one.
    merged: list["Story"] = field(default_factory=list)

    @property
    def mildness(self) -> int:
        """0 for an error, 1 for a warning and 2 for info."""
        return SEVERITIES.index(self.lead.severity)


def make_run_story(
    lead: Lead, points: float, steps: pl.DataFrame | None = None, depth: int = HARNESS
) -> Story:
    """Make a story about a whole run. `steps` is its evidence, with a `detail` for each step."""
    if steps is None:
        steps = pl.select(step=pl.lit(None, pl.Int64), detail=pl.lit(lead.sentence))
    evidence = steps.with_columns(run_id=pl.lit(lead.run_id, pl.String))
    return Story(lead, points, depth, evidence=evidence)


def spread_values(found: Answers, n_rollouts: int) -> Array:
    """Lay out a measure over the run's whole sample, with NaN outside its data source."""
    values = np.full(n_rollouts, np.nan)
    places = found.inquiry.sample.rows["index"].to_numpy()
    values[places] = found.inquiry.matrix.values[:, found.column]
    return values


def measure_overlap(head: Story, other: Story) -> float | None:
    """The share of one story's rollouts that have another's flag. None unless both are flags."""
    if not (head.answers and other.answers and head.answers.is_flag and other.answers.is_flag):
        return None
    inside = np.asarray(other.values)[np.asarray(head.values) == 1]
    return float((inside == 1).mean()) if len(inside) else None
