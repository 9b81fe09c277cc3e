"""Least squares within groups, with the groups as the independent samples."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from rlgroup_frames._measures.search.stats import Array

# The chance that any of the confidence intervals misses its true value.
_MISSES = 0.05
_FOLDS = 5
# On a scale of 1, a smaller number is rounding error.
_ROUNDING = 1e-9
_FLAT = 1e-6


class Groups:
    """Groups of adjacent rows that have the same label."""

    def __init__(self, labels: Array) -> None:
        is_first = np.r_[True, labels[1:] != labels[:-1]]
        self._starts, self.of_row = np.flatnonzero(is_first), is_first.cumsum() - 1
        self.sizes = np.bincount(self.of_row)

    def __len__(self) -> int:
        return len(self.sizes)

    def add_up(self, values: Array) -> Array:
        return np.add.reduceat(values, self._starts, axis=0)

    def center(self, values: Array) -> Array:
        """Each value of a matrix minus its group's mean, and exactly 0 where siblings agree."""
        values = values - values[self._starts][self.of_row]
        return values - (self.add_up(values) / self.sizes[:, None])[self.of_row]

    def find_uneven(self, values: Array) -> Array:
        """Whether each group's known values differ by more than rounding."""
        low, high = (end.reduceat(values, self._starts) for end in (np.fmin, np.fmax))
        return high - low > _FLAT * np.maximum(1, np.maximum(-low, high))


@dataclass(frozen=True)
class Estimates:
    """For each column: its effect, its standard error, and the effective number of groups."""

    effect: Array
    error: Array
    groups: Array

    def find_margin(self, column: int, n_intervals: int) -> float:
        """Half the width of a 95% interval, with the Bonferroni correction for `n_intervals`."""
        return float(self.error[column]) * find_critical_t(
            _MISSES / 2 / n_intervals, self.groups[column] - 1
        )


class Regression:
    """Columns that are centered within groups, ready to be fitted to any target."""

    def __init__(self, columns: Array, groups: Groups) -> None:
        norms = np.linalg.norm(columns, axis=0)
        self._groups, self._norms = groups, np.where(norms > 0, norms, 1)
        self._columns = columns / self._norms
        strengths, axes = np.linalg.eigh(self._columns.T @ self._columns)
        is_seen = strengths > _ROUNDING
        seen, unseen = axes[:, is_seen], axes[:, ~is_seen]
        # Two columns are entangled if they are collinear, so that their effects cannot be
        # separated.
        self.entangled = np.abs(unseen @ unseen.T) > _FLAT
        self.rank = int(is_seen.sum())
        self.free_rows = len(columns) - len(groups) - self.rank
        # Each effect is the dot product of the target with one column of these weights.
        self._weights = self._columns @ ((seen / strengths[is_seen]) @ seen.T)
        # A row with high leverage has too small a residual, so scale it up, as in HC2 errors.
        sizes = groups.sizes[groups.of_row]
        leverage = np.einsum("ij,ij->i", self._weights, self._columns) * sizes / (sizes - 1)
        self._inflation = 1 / np.sqrt(np.maximum(1 - leverage, 0.01))
        # The effective number of groups is lower if a few groups have most of the weight.
        shares = groups.add_up(self._weights**2)
        self._variances = shares.sum(axis=0)
        self._effective = self._variances**2 / np.maximum((shares**2).sum(axis=0), _ROUNDING**2)

    def fit(self, target: Array) -> Estimates:
        """Fit a target that is centered within groups. The errors are clustered by group."""
        effect = target @ self._weights
        residuals = target - self._columns @ effect
        influences = self._groups.add_up(self._weights * (residuals * self._inflation)[:, None])
        by_group = (
            (influences**2).sum(axis=0) * self._effective / np.maximum(self._effective - 1, 1)
        )
        # A few groups may agree by chance, so the error is never below that of independent rows.
        by_row = self._variances * (residuals @ residuals) / max(self.free_rows, 1)
        error = np.sqrt(np.maximum(by_group, by_row))
        least = _ROUNDING * np.linalg.norm(target)
        effect, error = (np.where(np.abs(v) > least, v, 0) / self._norms for v in (effect, error))
        return Estimates(effect, error, self._effective)


def find_critical_t(chance: float, freedom: float) -> float:
    """The value that Student's t exceeds with this chance.

    The closed form is close from five degrees of freedom on.

    >>> round(find_critical_t(0.025, 10), 2), round(find_critical_t(0.001, 1000), 2)
    (2.23, 3.1)
    """
    z, freedom = NormalDist().inv_cdf(1 - chance), max(freedom, 3)
    return float(np.sqrt(freedom * np.expm1(z**2 * (freedom - 1.5) / (freedom - 1) ** 2)))


def predict_held_out(columns: Array, target: Array, groups: Groups, is_uneven: Array) -> float:
    """The cross-validated share of the advantage's variance that centered columns predict.

    The advantage is the centered target over its group's standard deviation. Flat groups are left
    out.
    """
    rows = is_uneven[groups.of_row]
    deviations = np.sqrt(groups.add_up(target**2) / groups.sizes)[groups.of_row]
    columns, advantage = columns[rows], target[rows] / deviations[rows]
    folds = (is_uneven.cumsum() % _FOLDS)[groups.of_row][rows]
    parts = [(columns[folds == fold], advantage[folds == fold]) for fold in range(_FOLDS)]
    squares, products = np.array([x.T @ x for x, _ in parts]), np.array([y @ x for x, y in parts])
    inverses = np.linalg.pinv(squares.sum(axis=0) - squares, _ROUNDING, hermitian=True)
    effects = np.einsum("fij,fj->fi", inverses, products.sum(axis=0) - products)
    missed = sum(((y - x @ own) ** 2).sum() for (x, y), own in zip(parts, effects, strict=True))
    return max(float(1 - missed / (advantage @ advantage)), 0.0)
