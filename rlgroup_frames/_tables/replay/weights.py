"""Recover reward weights from advantages.

Within a group, the centered total reward is proportional to the advantages. That condition is
linear in the weights, so they lie in the null space of one system of equations for all groups.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from rlgroup_frames._tables.components import decode_components
from rlgroup_frames.schema._reward_names import is_reward_like

# A group agrees with some weights if its residual is under this share of its spread.
_AGREES = 2e-3
# Columns of length 1 are independent if their smallest eigenvalue is above this.
_INDEPENDENT = 1e-9


class Sample:
    """Centred components and advantages, for groups with two or more scored rollouts."""

    def __init__(self, rows: pl.DataFrame, names: Sequence[str], *, standardize: bool) -> None:
        values = np.column_stack(
            [part.to_numpy() for part in decode_components(rows, names).values()]
        )
        logged = rows["logged_advantage"].to_numpy()
        # The trainer gives exactly 0 to a rollout that no reward function scored.
        abstained = np.isnan(values).any(axis=1) & (logged == 0)
        usable = np.isfinite(logged) & ~abstained
        self.names = list(names)
        self.group = np.unique(rows["group_number"].to_numpy()[usable], return_inverse=True)[1]
        self.size = np.bincount(self.group)
        self.advantage = logged[usable]
        values = np.nan_to_num(values[usable], posinf=0, neginf=0)
        self.x = np.column_stack([self._center(column) for column in values.T])
        if standardize:
            self.x = np.column_stack([x / (self._std(x)[self.group] + 1e-4) for x in self.x.T])
        norm = self._sum(self.advantage**2)[self.group]
        # A flat group's advantages are float32 noise, so ignore their direction.
        unit = np.where(norm > 1e-4, self.advantage / np.sqrt(np.maximum(norm, 1e-4)), 0)
        self.residual = np.column_stack(
            [x - unit * self._sum(x * unit)[self.group] for x in self.x.T]
        )
        self.active = self._sum(unit**2) > 0

    def _sum(self, values: Any) -> Any:
        return np.bincount(self.group, values, minlength=len(self.size))

    def _center(self, values: Any) -> Any:
        centered = values - (self._sum(values) / self.size)[self.group]
        return np.where(np.abs(centered) < 1e-12 * np.abs(values), 0, centered)

    def _std(self, centered: Any) -> Any:
        return np.sqrt(self._sum(centered**2) / np.maximum(self.size - 1, 1))

    def list_varying(self) -> list[str]:
        return [name for name, x in zip(self.names, self.x.T, strict=True) if x.any()]

    def _vector(self, weights: dict[str, float]) -> Any:
        return np.array([weights.get(name, 0.0) for name in self.names])

    def find_agreeing(self, weights: dict[str, float]) -> Any:
        """Per group, whether these weights give its advantages on some positive scale."""
        total = self.x @ self._vector(weights)
        spread = np.sqrt(self._sum(total**2))
        off = np.sqrt(self._sum((self.residual @ self._vector(weights)) ** 2))
        aligned = (self._sum(total * self.advantage) > 0) & (off <= _AGREES * spread + 1e-6)
        return np.where(self.active, aligned, spread < 2e-2)

    def solve(self, names: list[str]) -> dict[str, float]:
        """Weights for independent columns, the largest being 1. Faulty groups are trimmed."""
        columns = [self.names.index(name) for name in names]
        spread = np.sqrt((self.x[:, columns] ** 2).sum(axis=0))
        system, keep = self.residual[:, columns] / spread, np.ones(len(self.size), bool)
        for share in (0.9, 0.8, 0.7, 0.6, 0.6):
            rows = system[keep[self.group]]
            vector = np.linalg.eigh(rows.T @ rows)[1][:, 0]
            off = self._sum((system @ vector) ** 2)
            keep = off <= max(np.quantile(off[self.active], share), 1e-12)
        vector = vector / spread
        vector *= np.sign(self.x[:, columns] @ vector @ self.advantage) / np.abs(vector).max()
        return {n: float(f"{w:.4g}") for n, w in zip(names, vector, strict=True) if abs(w) > 1e-5}

    def keep_independent(self, names: list[str]) -> list[str]:
        """Drop each name whose column is a linear combination of the earlier ones."""
        chosen: list[str] = []
        for name in names:
            x = self.x[:, [self.names.index(n) for n in [*chosen, name]]]
            x = x / np.linalg.norm(x, axis=0)
            if np.linalg.eigvalsh(x.T @ x)[0] > _INDEPENDENT:
                chosen.append(name)
        return chosen

    def guess_scales(self, weights: dict[str, float]) -> list[float]:
        """Candidates for the factor between the trainer's reward and ours."""
        total, good = self.x @ self._vector(weights), self.find_agreeing(weights) & self.active
        if not good.any():
            return [1.0]
        ratio = np.sqrt(self._sum(self.advantage**2)[good] / self._sum(total**2)[good])
        size, gap = self.size[good], 1 / ratio - self._std(total)[good]
        guesses = [np.median(ratio), np.median(ratio * (size - 1) / size)]
        guesses.append(1e-4 / np.median(gap) if np.median(gap) > 0 else 1)  # through TRL's epsilon
        return list(dict.fromkeys([1.0, *(float(f"{guess:.3g}") for guess in guesses)]))


@np.errstate(all="ignore")  # huge values overflow, and then explain nothing
def recover_weights(
    rows: pl.DataFrame, columns: Sequence[str], declared: Sequence[str], *, per_component: bool
) -> tuple[dict[str, float], list[float]] | None:
    """Weights and their possible scales, or None if no weights explain most groups.

    `declared` are the columns known to be rewards. A column that never varies within a group
    leaves no trace, and gets weight 1 only if it is declared or named like a reward.
    """
    sample = Sample(rows, columns, standardize=per_component)
    if not sample.active.any():
        return None
    likely = list(declared) or [name for name in columns if is_reward_like(name)]
    varying = sorted(sample.list_varying(), key=lambda name: name not in likely)
    varying = [name for name in varying if name in declared] if declared else varying
    hinted = [name for name in varying if name in likely]
    trials = [dict.fromkeys(names, 1.0) for names in (hinted, varying) if names]
    spanning = (sample.keep_independent(names) for names in (hinted, varying))
    trials += [sample.solve(names) for names in spanning if names]
    agreeing = [int(sample.find_agreeing(weights).sum()) for weights in trials]
    if not trials:
        return None
    weights = trials[agreeing.index(max(agreeing))]
    if sample.find_agreeing(weights)[sample.active].mean() < 0.5:
        return None
    unseen = dict.fromkeys((name for name in likely if name not in varying), 1.0)
    return dict(sorted((weights | unseen).items())), sample.guess_scales(weights)
