"""One run's sample as arrays, in the order of its groups."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import polars as pl

from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._measures.own.measures import with_own_behaviors
from rlgroup_frames._measures.search.stats import Array, correlate, sum_by
from rlgroup_frames._measures.search.structure import ends_on_reference
from rlgroup_frames._measures.text.pushes import RIGHT
from rlgroup_frames._transforms.frames import GROUP_KEY, PLACE

MOST_ROLLOUTS = 6000
# Fewer rollouts than this cannot show anything beyond chance.
FEWEST_ROLLOUTS = 48
_FEWEST_IN_SPLIT = 16
_MOST_SOURCES = 6
# Larger values would overflow in sums of squares.
_LARGEST = 1e15


def count_rollouts(t: Tables) -> dict[str | None, int]:
    """The number of rollouts in each run."""
    return dict(t["steps"].group_by("run_id").agg(pl.col("n_rollouts").sum()).collect().rows())


def load_rows(t: Tables, run_id: str | None) -> pl.DataFrame:
    """About `MOST_ROLLOUTS` of a run's rows of `examined`, with facts from the whole run added."""
    ours = pl.col("run_id").eq_missing(run_id)
    hashes = t["examined"].filter(ours).select(pl.col("draw").sort()).collect().to_series()
    highest = hashes[MOST_ROLLOUTS] if len(hashes) > MOST_ROLLOUTS else 1.0
    rows = t["examined"].filter(ours, pl.col("draw") <= highest).head(2 * MOST_ROLLOUTS)
    is_validation = pl.col("split").eq_missing("validation")
    task = pl.coalesce("task_id", "prompt_key")
    of_groups = (
        t["group_facts"]
        .filter(ours)
        .with_columns(task=pl.struct("data_source", task).hash(), is_known=task.is_not_null())
        .with_columns(size=pl.col("n_rollouts").sum().over("split", "step", "task"))
        .select(
            *GROUP_KEY,
            counts_more=pl.col("size")
            > pl.col("size").median().over("split", "step", "data_source"),
            is_drawn_twice=pl.when("is_known").then(pl.len().over("split", "step", "task") > 1),
            is_under_two_ids=pl.when(
                pl.col("prompt_key").is_not_null() & pl.col("task_id").is_not_null()
            ).then(pl.col("task_id").n_unique().over("split", "prompt_key", "reference_key") > 1),
        )
        .drop_nulls("group_id")
    )
    success = pl.col("success")
    solo = pl.when(pl.col("group_id").is_null()).then(pl.int_range(pl.len()))
    return with_own_behaviors(
        rows.join(of_groups, GROUP_KEY, "left", nulls_equal=True, maintain_order="left")
        .with_columns(is_validation=is_validation)
        .sort("is_validation", "step", "group_id", *PLACE, maintain_order=True)
        .with_columns(group=pl.struct(*GROUP_KEY, solo=solo).rle_id())
        .with_columns(
            # Where all rollouts get 0, none has the full score.
            is_accepted=(success == success.max().over("data_source"))
            & ((success > success.min().over("data_source")) | (success > 0))
            & pl.col("answer_key").str.contains(r"^-?[\d.]+$"),
            place=pl.int_range(pl.len()).over("group"),
            group_size=pl.len().over("group"),
            groups_with_response=pl.col("group").n_unique().over("response_key"),
        )
        .collect(),
        t,
    )


def find_large_sources(rows: pl.DataFrame) -> list[str]:
    """The data sources that are large enough to search separately, the largest first."""
    sizes = rows.drop_nulls("data_source").group_by("data_source").len()
    large = sizes.filter(pl.col("len").is_between(2 * FEWEST_ROLLOUTS, 0.95 * len(rows)))
    large = large.sort("len", "data_source", descending=[True, False]).head(_MOST_SOURCES)
    return large["data_source"].to_list()


class Sample:
    """Rollouts of one run, or of one of its data sources. The rows are those of `load_rows`."""

    def __init__(self, rows: pl.DataFrame) -> None:
        self.rows, self.n = rows, len(rows)
        task = pl.coalesce("task_id", "prompt_key", pl.col("group").cast(pl.String))
        self.group = self._number(pl.col("group"))
        self.task = self._number(task)
        self.step = rows["step"].fill_null(0).to_numpy()
        is_validation = rows["is_validation"].to_numpy()
        # A log with almost no training rows is an evaluation. All its rows count as training.
        is_evaluation = (~is_validation).sum() < _FEWEST_IN_SPLIT
        self.in_training = ~is_validation | is_evaluation
        self.in_validation = ~self.in_training
        # The first sixth of training, which shows how things began.
        self.is_early = self.in_training & (
            self.in_training.cumsum() <= self.in_training.sum() / 6 + 1
        )
        self.reward = self.values(pl.col("reward"))
        self.is_scored = np.isfinite(self.reward)
        scores = self.reward[self.is_scored]
        ends = np.quantile(scores, [0.01, 0.99], method="nearest") if len(scores) else (0, 1)
        self.low, self.high = float(ends[0]), float(ends[1])
        # Dividing by a range far below the largest reward would overflow.
        least_span = float(np.abs(scores).max(initial=0)) / _LARGEST
        self.span = max(float(self.high - self.low) or 1.0, least_span)
        has_tokens = rows["response_tokens"].count() > 0.9 * self.n
        self.length = self.values(pl.col("response_tokens" if has_tokens else "response_chars"))
        trained = self.group[self.in_training]
        self.has_siblings = bool(len(trained) > 1.5 * len(np.unique(trained)))
        # Without siblings, a rollout is compared with the others of its step and source.
        cell = pl.struct("is_validation", "step", "data_source")
        self._peers = self.group if self.has_siblings else self._number(cell)

    @property
    def has_validation(self) -> bool:
        return bool(self.in_validation.sum() >= _FEWEST_IN_SPLIT)

    @property
    def is_prose_judged(self) -> bool:
        """Whether a judge seems to score prose: many reward values, and few answers or calls."""
        has_result = pl.col("answer_key").is_not_null() | (pl.col("n_calls").fill_null(0) > 0)
        has_levels = len(np.unique(self.reward[self.is_scored])) > 4
        return has_levels and self.values(has_result).mean() < 0.5

    @cached_property
    def source(self) -> Array:
        return self._number(pl.col("data_source").fill_null(""))

    @cached_property
    def rightness(self) -> pl.Expr:
        return pl.coalesce(pl.col("rightness") == RIGHT, ends_on_reference())

    @cached_property
    def right(self) -> Array | None:
        """1 for a right answer, 0 for a wrong one, or NaN. None if too few can be judged."""
        right = self.values(self.rightness)
        is_usable = np.isfinite(right).mean() > 0.6 and np.nanmean(right) > 0.02
        if self.rows["rightness"].count() < 0.6 * self.n:
            # Trust `ends_on_reference` only if the reward agreed with it early in the run.
            is_usable &= correlate(right[self.is_early], self.reward[self.is_early]) > 0.5
        return right if is_usable else None

    @cached_property
    def outcome(self) -> Array:
        """The reward, or its outcome component if that follows right answers more closely."""
        component = self.values(pl.col("outcome"))
        if self.right is None or np.isfinite(component).mean() < 0.9:
            return self.reward
        return max(self.reward, component, key=lambda values: correlate(values, self.right))

    def values(self, value: pl.Expr) -> Array:
        """An expression as floats, with NaN for null."""
        return self.matrix([value])[:, 0]

    def matrix(self, values: Sequence[pl.Expr]) -> Array:
        """Several expressions as columns of floats, with NaN for null and for infinities."""
        columns = (value.cast(pl.Float64).alias(str(n)) for n, value in enumerate(values))
        # Column by column, since a whole frame's `to_numpy` can wait for Polars' threads while it
        # holds the GIL, and a query in another thread may need both.
        matrix = np.empty((self.n, len(values)), order="F")
        for n, column in enumerate(self.rows.select("group", *columns).drop("group")):
            matrix[:, n] = column.to_numpy()
        matrix[np.isinf(matrix)] = np.nan
        return matrix.clip(-_LARGEST, _LARGEST, out=matrix)

    def center(self, values: Array) -> Array:
        """Each value minus the mean of its siblings, and 0 where it is NaN."""
        known = np.isfinite(values)
        values = np.where(known, values, 0)
        sizes = np.maximum(sum_by(known.astype(values.dtype), self._peers), 1)
        return np.where(known, values - (sum_by(values, self._peers) / sizes)[self._peers], 0)

    def count_groups(self, where: Array) -> int:
        return len(np.unique(self.group[where]))

    def _number(self, value: pl.Expr) -> Array:
        return self.rows.select(value.rank("dense") - 1).to_series().to_numpy().astype(np.intp)
