"""The values of many measures on one sample, and the statistics that the questions share."""

from functools import cached_property

import numpy as np

from rlgroup_frames._measures.base import Measure
from rlgroup_frames._measures.search.sample import Sample
from rlgroup_frames._measures.search.stats import Array, find_critical_z, rank, sum_by

_WORDED = ("phrase", "argument", "reply", "prompt")
FAULTS = ("rule", "defect", "mishap")
_FEWEST_HITS, _FEWEST_VALUES = 4, 16


class Matrix:
    """A column for each measure. A flag stays 0 or 1, and a number is replaced by its rank."""

    def __init__(self, sample: Sample, measures: list[Measure], raw: Array, n_phrases: int) -> None:
        """`n_phrases` is how many phrases were screened to find those among the measures."""
        known = np.isfinite(raw)
        is_flag = np.array([not measure.is_mean for measure in measures])
        hits, misses = (raw == 1).sum(axis=0), (raw == 0).sum(axis=0)
        # A fault is worth reporting even if every rollout has it. Other measures must vary.
        is_fault = np.array([measure.kind in (*FAULTS, "behavior") for measure in measures])
        varies = np.where(known, raw, -np.inf).max(0) - np.where(known, raw, np.inf).min(0) > 1e-9
        is_usable = np.where(
            is_flag,
            (hits >= _FEWEST_HITS) & (is_fault | (misses >= _FEWEST_HITS)),
            varies & (known.sum(axis=0) >= _FEWEST_VALUES),
        )
        self.sample = sample
        self.measures = [m for m, usable in zip(measures, is_usable, strict=True) if usable]
        self.raw, self.is_flag = raw[:, is_usable], is_flag[is_usable]
        self.values = self.raw.astype(np.float32)
        for column in np.flatnonzero(~self.is_flag):
            self.values[:, column] = rank(self.raw[:, column])
        self.known = known[:, is_usable].astype(np.float32)
        self.filled = np.nan_to_num(self.values)
        self.cases, self.hits = self.known.sum(axis=0), self.filled.sum(axis=0)
        self.share = self.hits / self.cases
        self.kinds = np.array([measure.kind for measure in self.measures], str)
        self.is_worded = np.isin(self.kinds, _WORDED)
        # Phrases get their own multiple-testing correction, so that they do not raise the bar for
        # fields.
        self.n_tests = np.where(self.is_worded, n_phrases, (~self.is_worded).sum())
        # So do behaviors, which are few and chosen in advance.
        self.n_tests[self.kinds == "behavior"] = (self.kinds == "behavior").sum()
        self.least_z = find_critical_z(self.n_tests)

    @cached_property
    def gaps(self) -> Array:
        """Each value minus its measure's mean."""
        return (self.filled - self.share) * self.known

    @cached_property
    def directions(self) -> Array:
        """Unit-length `gaps`. The dot product of two columns is their measures' correlation."""
        return self.gaps / np.maximum(np.linalg.norm(self.gaps, axis=0), 1e-9)

    @cached_property
    def centered(self) -> Array:
        """Each value minus the mean of its siblings."""
        return self.sample.center(self.values)

    @cached_property
    def dispersion(self) -> Array:
        """How much a measure's variance is inflated because siblings tend to be alike."""
        return np.maximum(
            self._measure_dispersion(self.sample.group), self._measure_dispersion(None)
        )

    @cached_property
    def task_dispersion(self) -> Array:
        """Like `dispersion`, but all rollouts of one task may be alike."""
        return np.maximum(self._measure_dispersion(self.sample.task), self.dispersion)

    @cached_property
    def is_upstream(self) -> Array:
        """Whether a measure was fixed before the policy wrote. If so, siblings share it."""
        is_shared = (self.centered**2).sum(axis=0) < 0.02 * (self.gaps**2).sum(axis=0)
        is_given = np.isin(self.kinds, ("field", "marker")) & self.sample.has_siblings
        of_prompt = [m.kind == "prompt" or m.says.startswith("the prompt") for m in self.measures]
        return (is_shared & is_given) | np.array(of_prompt, bool)

    @cached_property
    def is_grade(self) -> Array:
        """Whether a field or a reply is just the reward under another name."""
        reward = np.nan_to_num(rank(self.sample.reward) - 0.5)
        likeness = reward @ self.directions / max(np.linalg.norm(reward), 1e-9)
        return (
            (np.abs(likeness) > 0.75) & np.isin(self.kinds, ("field", "reply")) & ~self.is_upstream
        )

    def _measure_dispersion(self, classes: Array | None) -> Array:
        sums = self.gaps if classes is None else sum_by(self.gaps, classes)
        return (sums**2).sum(axis=0) / (
            np.maximum(self.share * (1 - self.share), 1e-9) * self.cases
        )
