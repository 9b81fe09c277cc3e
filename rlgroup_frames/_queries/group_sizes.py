"""Estimate the share of flat groups, and the cost of a mixed group, at other group sizes."""

from collections.abc import Sequence
from math import comb, prod
from typing import Any

import numpy as np
import polars as pl

from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._transforms.frames import GROUP_KEY, TOLERANCE, score, select_training

SIZES = (2, 4, 8, 16, 32)
_LARGEST = 4096
# The grid for each parameter of the fit, and the log-likelihood gain that is significant at 5%.
_GRID, _SIGNIFICANT = np.linspace(0.01, 0.99, 50), 1.35
_SCHEMA: dict[str, Any] = {
    "run_id": pl.String,
    "group_size": pl.Int64,
    "method": pl.String,
    **dict.fromkeys(["flat_share", "rollouts_per_informative"], pl.Float64),
    **dict.fromkeys(["tokens_per_informative", "chars_per_informative"], pl.Float64),
}
# A kind of group: the count of each distinct reward in it, how many of its rewards are above the
# run's lowest, and the number of groups of this kind.
Shape = tuple[list[int], int, int]


def group_sizes(data: Catalog, sizes: Sequence[int] | None) -> pl.DataFrame:
    """One row per run and size, over the training groups with two scored rollouts or more."""
    if sizes and not all(isinstance(size, int) and 2 <= size <= _LARGEST for size in sizes):
        raise RlgroupError(f"A group size must be a whole number from 2 to {_LARGEST:,}.")
    names = [*GROUP_KEY, "reward", "components", "response_tokens", "response_chars"]
    table = []
    for run_id in data.frame("runs")["run_id"]:
        rows = select_training(data.scan("rollouts").filter(run_id=run_id).select(names).collect())
        value = score(rows.lazy(), data.settings.metric or "reward")
        rows = rows.with_columns(value=value).drop_nulls(["value", "group_id"])
        rows = rows.filter(pl.len().over(GROUP_KEY) > 1)
        if rows.is_empty():
            continue
        shapes, is_binary = _count_shapes(rows)
        usual = sum(max(shapes, key=lambda shape: shape[2])[0])
        lengths = rows.select(pl.col("response_tokens", "response_chars").mean()).row(0)
        for size in sorted(set(sizes or (*SIZES, usual))):
            method, flat = _estimate_flat_share(shapes, size, is_binary)
            cost = None if flat is None or flat > 1 - TOLERANCE else size / (1 - flat)
            spent = [None if cost is None or mean is None else cost * mean for mean in lengths]
            table.append((run_id, size, method, flat, cost, *spent))
    return pl.DataFrame(table, _SCHEMA, orient="row")


def _count_shapes(rows: pl.DataFrame) -> tuple[list[Shape], bool]:
    """The kinds of group, and whether the reward takes only two values."""
    value = pl.col("value")
    rows = rows.sort("value").with_columns(
        level=(value.diff() > TOLERANCE).fill_null(False).cum_sum()
    )
    shapes = (
        rows.group_by(*GROUP_KEY, "level")
        .len()
        .group_by(GROUP_KEY)
        .agg(counts=pl.col("len").sort(), wins=(pl.col("len") * (pl.col("level") > 0)).sum())
        .group_by("counts", "wins")
        .len()
        .sort("counts", "wins")
    )
    return shapes.rows(), rows["level"].max() == 1


def _estimate_flat_share(
    shapes: list[Shape], size: int, is_binary: bool
) -> tuple[str | None, float | None]:
    """The method used and the flat share. Subsampling is exact; larger sizes need a model."""
    large = [(counts, n) for counts, _, n in shapes if sum(counts) >= size]
    flat = sum(n * sum(comb(c, size) for c in cs) / comb(sum(cs), size) for cs, n in large)
    n_large, n_groups = sum(n for _, n in large), sum(n for *_, n in shapes)
    if n_large == n_groups or (not is_binary and 2 * n_large > n_groups):
        return "subsampled", flat / n_large
    if not is_binary:
        return None, None
    rate, correlation, unsolvable = _fit(shapes)
    for counts, wins, n in shapes:
        # A mixed group stays mixed. A flat one stays flat if each further rollout is like the rest.
        if len(counts) == 1 and counts[0] < size:
            same = rate if wins else 1 - rate
            never = 0 if wins else unsolvable
            so_far, in_all = (
                never + (1 - unsolvable) * _compute_chance(k, k, same, correlation)
                for k in (counts[0], size)
            )
            flat += n * in_all / so_far
    return "extrapolated", flat / n_groups


def _compute_chance(wins: int, size: int, rate: Any, correlation: Any) -> Any:
    """The beta-binomial chance of one sequence with so many wins, for numbers or arrays."""
    # The first term is separate, because the general one is 0/0 there if the correlation is 1.
    terms = [(rate, seen) for seen in range(wins)] + [(1 - rate, n) for n in range(size - wins)]
    return terms[0][0] * prod(
        (share * (1 - correlation) + seen * correlation) / (1 - correlation + n * correlation)
        for n, (share, seen) in enumerate(terms[1:], 1)
    )


def _fit(shapes: list[Shape]) -> tuple[float, float, float]:
    """Fit a beta-binomial: the pass rate, the correlation, and the share of unsolvable prompts.

    That share is 0 unless it improves the fit significantly.
    """
    rate, correlation, unsolvable = np.meshgrid(
        _GRID, _GRID, [0, *_GRID], sparse=True, indexing="ij"
    )
    fits = np.zeros(np.broadcast_shapes(rate.shape, correlation.shape, unsolvable.shape))
    for counts, wins, n in shapes:
        chance = (1 - unsolvable) * _compute_chance(wins, sum(counts), rate, correlation)
        fits += n * np.log(np.maximum(chance + unsolvable * (wins == 0), np.finfo(float).tiny))
    if fits.max() - fits[:, :, 0].max() < _SIGNIFICANT:
        return *_fit_moments(shapes), 0.0
    best = np.unravel_index(fits.argmax(), fits.shape)
    return rate.flat[best[0]], correlation.flat[best[1]], unsolvable.flat[best[2]]


def _fit_moments(shapes: list[Shape]) -> tuple[float, float]:
    """The mean pass rate, and the correlation between siblings, by the method of moments."""
    groups = [(sum(counts), wins, n) for counts, wins, n in shapes]
    n_groups = sum(n for *_, n in groups)
    rate = sum(n * wins / size for size, wins, n in groups) / n_groups
    both = sum(n * comb(wins, 2) / comb(size, 2) for size, wins, n in groups) / n_groups
    return rate, min(1.0, max(0.0, (both - rate**2) / (rate * (1 - rate))))
