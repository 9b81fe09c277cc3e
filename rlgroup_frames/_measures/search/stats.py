"""Small statistical functions on NumPy arrays."""

import math
from typing import Any

import numpy as np

Array = Any
# The chance of a false alarm, over all tests together.
_FALSE_ALARMS = 0.01


def find_critical_z(n_tests: Array) -> Array:
    """The z-score that is significant among `n_tests` tests, close to Bonferroni's bound."""
    return np.sqrt(2 * np.log(np.maximum(n_tests, 20) / _FALSE_ALARMS)) - 0.5


def compare_shares(hits: Array, cases: Array, other_hits: Array, other_cases: Array) -> Array:
    """The unsigned z-score for two shares' difference, by a likelihood-ratio test.

    Unlike the normal approximation, this holds for rare events.
    """
    apart = _log_likelihood(hits, cases) + _log_likelihood(other_hits, other_cases)
    pooled = _log_likelihood(hits + other_hits, cases + other_cases)
    return np.sqrt(np.maximum(2 * (apart - pooled), 0))


def _log_likelihood(hits: Array, cases: Array) -> Array:
    share = np.clip(np.asarray(hits, np.float64) / np.maximum(cases, 1e-9), 1e-9, 1 - 1e-9)
    return hits * np.log(share) + (cases - hits) * np.log(1 - share)


def sum_by(values: Array, classes: Array) -> Array:
    """The rows of `values` summed by class, in the classes' order."""
    if (np.diff(classes) < 0).any():
        order = np.argsort(classes, kind="stable")
        values, classes = values[order], classes[order]
    return np.add.reduceat(values, np.flatnonzero(np.r_[True, np.diff(classes) != 0]), axis=0)


def center_by(values: Array, classes: Array) -> Array:
    """Each value minus the mean of its class. The values must be finite."""
    return values - (np.bincount(classes, values) / np.bincount(classes).clip(1))[classes]


def find_most_common(values: Array) -> tuple[Any, int]:
    """The most frequent value, and how often it occurs."""
    distinct, counts = np.unique(values, return_counts=True)
    return distinct[counts.argmax()], int(counts.max())


def rank(values: Array) -> Array:
    """Each value's rank from 0 to 1, so that outliers cannot dominate. NaN stays NaN."""
    known = np.isfinite(values)
    _, places, counts = np.unique(values[known], return_inverse=True, return_counts=True)
    ranks = np.full(len(values), np.nan)
    ranks[known] = (np.cumsum(counts) - counts / 2)[places] / known.sum()
    return ranks


def average(values: Array) -> float:
    """The mean of the finite values, or NaN if there are none."""
    known = values[np.isfinite(values)]
    return float(known.mean(dtype=np.float64)) if len(known) else math.nan


def correlate(first: Array, second: Array) -> float:
    """Pearson's correlation over the rows that have both values. It is 0 if either is constant."""
    known = np.isfinite(first) & np.isfinite(second)
    if known.sum() < 3:
        return 0.0
    a, b = (values[known] - values[known].mean() for values in (first, second))
    return float(a @ b / math.sqrt((a @ a) * (b @ b) + 1e-18))
