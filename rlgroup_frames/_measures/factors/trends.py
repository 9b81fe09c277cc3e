"""Whether a score rises or falls over the steps."""

from dataclasses import dataclass

import numpy as np

from rlgroup_frames._measures.factors.regression import Groups, find_critical_t
from rlgroup_frames._measures.search.sample import Sample
from rlgroup_frames._measures.search.stats import Array

_FEWEST_STEPS = 8
# A move of less than this many standard deviations does not count, however sure it is.
_LEAST_MOVE = 0.05


@dataclass(frozen=True)
class Trend:
    # The means in the first and the last quarter of the steps.
    start: float
    end: float
    # The slope over its standard error, or 0 if those means do not bear it out.
    t: float
    n_steps: int

    def rises(self, chance: float) -> bool:
        """`chance` is how often a level score may seem to."""
        return self.t > find_critical_t(chance, self.n_steps - 2)

    def falls(self, chance: float) -> bool:
        return -self.t > find_critical_t(chance, self.n_steps - 2)


def find_trend(sample: Sample, values: Array) -> Trend | None:
    """A straight line within data sources, so that a change in their mix is no trend."""
    rows = sample.in_training & np.isfinite(values)
    step, values = sample.step[rows].astype(float), values[rows]
    steps = np.unique(step)
    if len(steps) < _FEWEST_STEPS:
        return None
    quarter = len(steps) // 4
    start, end = values[step < steps[quarter]].mean(), values[step >= steps[-quarter]].mean()
    source = sample.source[rows]
    sizes = np.maximum(np.bincount(source), 1)
    time, gaps = (v - (np.bincount(source, v) / sizes)[source] for v in (step, values))
    slope = time @ gaps / max(time @ time, 1)
    pulls = time * (gaps - slope * time)
    # Siblings share a prompt, and the groups of a step may share a batch or a judge's outage.
    error = max(np.linalg.norm(Groups(by).add_up(pulls)) for by in (sample.group[rows], step))
    error *= np.sqrt(len(steps) / (len(steps) - 2))
    least = _LEAST_MOVE * values.std()
    has_moved = min((end - start) * np.sign(slope), abs(slope) * np.ptp(steps)) > least > 0
    t = time @ gaps / max(error, 1e-9 * least) if has_moved else 0
    return Trend(float(start), float(end), float(t), len(steps))
