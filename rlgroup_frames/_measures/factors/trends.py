"""Test whether a score rises or falls over the steps.

A trend is a straight line over eight steps or more. `table.py` tests a component's fall at 2.5%
over all components together, or at 5% for one whose fall a trade predicts. In a trade, a rewarded
factor lowers that component among siblings.
"""

from dataclasses import dataclass

import numpy as np

from rlgroup_frames._measures.factors.regression import Groups, find_critical_t
from rlgroup_frames._measures.search.sample import Sample
from rlgroup_frames._measures.search.stats import Array, center_by

_FEWEST_STEPS = 8
# A move of less than this many standard deviations does not count, even if it is significant.
_LEAST_MOVE = 0.05


@dataclass(frozen=True)
class Trend:
    # The means in the first and the last quarter of the steps.
    start: float
    end: float
    # The slope over its standard error. It is 0 unless those means moved the same way.
    t: float
    n_steps: int

    def is_rising(self, chance: float) -> bool:
        """Whether it rises, in a one-sided test at the significance level `chance`."""
        return self.t > find_critical_t(chance, self.n_steps - 2)

    def is_falling(self, chance: float) -> bool:
        return -self.t > find_critical_t(chance, self.n_steps - 2)


def find_trend(sample: Sample, values: Array) -> Trend | None:
    """Fit a line within data sources, so that a change in their mix is not a trend."""
    rows = sample.in_training & np.isfinite(values)
    step, values = sample.step[rows].astype(float), values[rows]
    steps = np.unique(step)
    if len(steps) < _FEWEST_STEPS:
        return None
    quarter = len(steps) // 4
    start, end = values[step < steps[quarter]].mean(), values[step >= steps[-quarter]].mean()
    source = sample.source[rows]
    time, gaps = center_by(step, source), center_by(values, source)
    slope = time @ gaps / max(time @ time, 1)
    influences = time * (gaps - slope * time)
    # Cluster the errors by group or by step, whichever is larger. Siblings share a prompt, and a
    # step's groups may share a judge's outage.
    error = max(np.linalg.norm(Groups(by).add_up(influences)) for by in (sample.group[rows], step))
    error *= np.sqrt(len(steps) / (len(steps) - 2))
    least = _LEAST_MOVE * values.std()
    has_moved = min((end - start) * np.sign(slope), abs(slope) * np.ptp(steps)) > least > 0
    t = time @ gaps / max(error, 1e-9 * least) if has_moved else 0
    return Trend(float(start), float(end), float(t), len(steps))
