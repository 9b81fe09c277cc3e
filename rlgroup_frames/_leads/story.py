"""A lead before folding, with what is needed to compare it with the others."""

from dataclasses import dataclass, field

import numpy as np
import polars as pl

from rlgroup_frames._leads.lead import Lead
from rlgroup_frames._leads.reasons import Reason
from rlgroup_frames._measures.search.questions import Answers
from rlgroup_frames._measures.search.stats import Array
from rlgroup_frames._settings import SEVERITIES

# How early in the chain from cause to symptom something stands.
SET_UP, HARNESS, INCENTIVE, DEFECT, SYMPTOM = range(5)


@dataclass(eq=False)
class Story:
    lead: Lead
    points: float
    depth: int
    # For a check, those about its evidence. None if it has no value for single rollouts.
    answers: Answers | None = None
    reasons: list[Reason] = field(default_factory=list)
    # Its value for each rollout of the run's whole sample, as a flag or a rank.
    values: Array | None = None
    # Evidence that is not the rollouts with a flag.
    evidence: pl.DataFrame | None = None
    is_general: bool = True
    folded: list["Story"] = field(default_factory=list)

    @property
    def gravity(self) -> int:
        """0 for an error, and more for what is milder."""
        return SEVERITIES.index(self.lead.severity)


def spread_values(found: Answers, n_rollouts: int) -> Array:
    """A measure of one data source, laid out over the run's whole sample."""
    values = np.full(n_rollouts, np.nan)
    places = found.inquiry.sample.rows["index"].to_numpy()
    values[places] = found.inquiry.matrix.values[:, found.column]
    return values
