"""Group statistics that are quick on many rows, as steps of a lazy plan.

Hashing every row's key is most of what `group_by` and `over` cost. A log nearly always keeps
siblings together, so only the first row of each stretch of equal keys is hashed here. Stretches
with one key are then merged, so that rows may come in any order.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from rlgroup_frames._transforms.formulas import Stats
from rlgroup_frames._transforms.frames import solo

# Blocks of this many rows fit in the processor's cache.
_BLOCK_ROWS = 65_536
_STATS = pl.Schema(
    {name: pl.Int64 if name.startswith("n_") else pl.Float64 for name in Stats._fields}
)
# What an advantage is computed from.
_SPREAD = {name: _STATS[name] for name in ["n_rollouts", "n_scored", "reward_mean", "reward_std"]}


def summarise_groups(rows: pl.LazyFrame, key: Sequence[str]) -> pl.LazyFrame:
    """The key, which ends in `group_id`, and the `Stats` of `reward` for each group, sorted."""
    rows = rows.select(*key, "reward", _mark_starts(key))
    schema = rows.collect_schema()
    return rows.map_batches(
        _summarise,
        schema={name: schema[name] for name in key} | _STATS,
        predicate_pushdown=False,
        projection_pushdown=False,
        slice_pushdown=False,
    )


def number_groups(key: Sequence[str]) -> pl.Expr:
    """A number for each row's group. The key ends in `group_id`."""
    return pl.struct(*key, _mark_starts(key)).map_batches(
        lambda rows: pl.Series(_number(rows.struct.unnest())[0], dtype=pl.Int64), pl.Int64
    )


def spread_stats(rows: pl.LazyFrame, group: Sequence[str]) -> pl.LazyFrame:
    """Add the counts, mean and deviation of `_reward` in groups from `number_groups`."""
    stats = pl.struct(*group, "_reward").map_batches(_spread, pl.Struct(_SPREAD))
    return rows.with_columns(_stats=stats).with_columns(
        pl.col("_stats").struct[name].alias(f"_{name}") for name in _SPREAD
    )


def _mark_starts(key: Sequence[str]) -> pl.Expr:
    """Whether a row starts a stretch. A row without a `group_id` is a stretch of its own."""
    changes = (pl.col(name).ne_missing(pl.col(name).shift()) for name in key)
    return pl.any_horizontal(pl.col("group_id").is_null(), *changes).alias("_starts")


def _number(rows: pl.DataFrame) -> tuple[NDArray[np.intp], pl.DataFrame]:
    """Each row's group, numbered from 0 in order of appearance, and the key of each group."""
    keys, starts = rows.drop("_starts"), rows["_starts"].to_numpy()
    if 2 * np.count_nonzero(starts) > len(rows):
        # Stretches this short are not worth picking out.
        return _merge(keys)
    places = np.flatnonzero(starts)
    heads = keys.filter(rows["_starts"])
    # Different hashes prove that no group is split.
    if _drop_constants(heads).hash_rows().n_unique() == len(heads):
        numbers = np.arange(len(heads))
    else:
        numbers, heads = _merge(heads)
    return np.repeat(numbers, np.diff(places, append=len(rows))), heads


def _merge(keys: pl.DataFrame) -> tuple[NDArray[np.intp], pl.DataFrame]:
    """The result of `_number`, by hashing every key."""
    varying = _drop_constants(keys)
    first_place = pl.col("_place").min().over(varying.columns)
    firsts = varying.lazy().with_row_index("_place").select(first_place).collect()
    first = firsts.to_series().to_numpy()
    is_first = first == np.arange(len(keys), dtype=first.dtype)
    return (np.cumsum(is_first) - 1).take(first), keys[np.flatnonzero(is_first)]


def _drop_constants(keys: pl.DataFrame) -> pl.DataFrame:
    """The columns that tell these groups apart. Most frames hold one run and one split."""
    varying = [key.name for key in keys.drop("group_id") if key.ne_missing(key.head(1)).any()]
    apart = [solo().alias("_solo")] if keys["group_id"].has_nulls() else []
    return keys.select(*varying, "group_id", *apart)


def _summarise(rows: pl.DataFrame) -> pl.DataFrame:
    numbers, keys = _number(rows.drop("reward"))
    varying = _drop_constants(keys)
    order = varying.with_row_index("_place").sort(varying.columns)["_place"]
    return keys.hstack(_aggregate(numbers, rows["reward"]))[order]


def _spread(rows: pl.Series) -> pl.Series:
    numbers, rewards = rows.struct.unnest()
    groups = _aggregate(numbers.to_numpy(), rewards)
    return groups.select(Stats.in_columns().settled().named()).select(*_SPREAD)[numbers].to_struct()


def _aggregate(numbers: NDArray[np.intp], rewards: pl.Series) -> pl.DataFrame:
    """`Stats.of` for each group number, in under half the time that Polars takes."""
    values = rewards.to_numpy()
    if len(numbers) > _BLOCK_ROWS and np.all(numbers[:-1] <= numbers[1:]):
        # Siblings are together, so threads can take blocks of whole groups.
        cuts = np.unique(np.searchsorted(numbers, numbers[::_BLOCK_ROWS]))
        with ThreadPoolExecutor(pl.thread_pool_size()) as pool:
            blocks = pool.map(
                lambda rows: _aggregate_block(numbers[rows] - numbers[rows.start], values[rows]),
                [slice(start, end) for start, end in pairwise([*cuts, len(numbers)])],
            )
            columns = [np.concatenate(parts) for parts in zip(*blocks, strict=True)]
    else:
        columns = _aggregate_block(numbers, values)
    n = pl.col("n_scored")
    return pl.DataFrame(columns, _STATS, orient="col").with_columns(
        pl.when(n > 0).then(pl.col("reward_mean", "reward_min", "reward_max")),
        pl.when(n > 1).then(pl.col("reward_std")),
    )


def _aggregate_block(numbers: NDArray[np.intp], values: NDArray[np.float64]) -> list[NDArray[Any]]:
    """The columns of `Stats`, from rewards that are NaN where they are missing."""
    size = count = np.bincount(numbers)
    if (missing := np.isnan(values)).any():
        numbers, values = numbers[~missing], values[~missing]
        count = np.bincount(numbers, minlength=len(size))
    low, high = np.full(len(size), np.inf), np.full(len(size), -np.inf)
    np.minimum.at(low, numbers, values)
    np.maximum.at(high, numbers, values)
    with np.errstate(all="ignore"):
        mean = np.bincount(numbers, values, len(size)) / count
        squares = np.square(mean.take(numbers) - values)
        std = np.sqrt(np.bincount(numbers, squares, len(size)) / (count - 1))
    return [size, count, mean, std, low, high]
