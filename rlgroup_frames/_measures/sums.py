"""The `sums` table: every tracked value, summed by step and data source."""

from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from rlgroup_frames._engine.registry import PartitionTables, empty, partition_table
from rlgroup_frames._measures.base import MEASURES, list_cheap_measures
from rlgroup_frames._measures.search.stats import Array, center_by
from rlgroup_frames._measures.text.pushes import Siblings
from rlgroup_frames._tables.answers import ANSWER_COUNTS, add_grades
from rlgroup_frames._tables.components import MOST_COMPONENTS, decode_components
from rlgroup_frames._transforms.frames import HUGE, PLACE, STEP_KEY, finite, is_flat_group

COMPONENT = "components."
# The kinds of the user's own behaviors.
OWN_KINDS = ["pattern", "own"]
_MOST_TOOLS, _COMPONENTS_IN_SERIES = 40, 8
# A value to sum: its kind, its name, its name in `series`, its values, and whether to compute its
# `push`.
Summand = tuple[str, str, str | None, Array, bool]


@partition_table(["readings", "group_texts"])
def sums(t: PartitionTables) -> pl.DataFrame:
    rows = t.frame("readings")
    if rows.is_empty():
        return empty("sums")
    return _sum_up(rows, _list_summands(rows, t), t)


@partition_table(["readings"])
def standings(t: PartitionTables) -> pl.DataFrame:
    """The columns of `readings` that `own_sums` needs."""
    return t.frame("readings")


@partition_table(["standings", "own_marks"])
def own_sums(t: PartitionTables) -> pl.DataFrame:
    """Separate from `sums`, so that a new behavior needs no new pass over the text."""
    summands = list[Summand]()
    for (name,), marks in t.frame("own_marks").group_by("name", maintain_order=True):
        assert marks["rollout_id"].equals(t.frame("standings")["rollout_id"])
        kind = "pattern" if name in t.settings.patterns else "own"
        if marks["value"].count():
            summands.append((kind, name, None, _to_numbers(marks["value"]), True))
    return _sum_up(t.frame("standings"), summands, t) if summands else empty("sums")


def _sum_up(rows: pl.DataFrame, summands: Iterable[Summand], t: PartitionTables) -> pl.DataFrame:
    cells, frames = _Cells(rows), list[pl.DataFrame]()
    pushed: dict[str, Array] = {}
    abouts: list[dict[str, str | None]] = []
    for kind, name, metric, values, has_push in summands:
        # A component keeps its rows, so that checks can see the steps that lack it.
        if kind != "component" and np.isnan(values).all():
            continue
        figures = cells.add_up(values)
        if kind == "component" and t.plan.outcome:
            figures |= cells.compare_with_reward(values)
        pattern = t.settings.patterns[name] if kind == "pattern" else None
        about = {"kind": kind, "name": name, "metric": metric, "pattern": pattern}
        abouts.append(about)
        is_mean = kind == "trait" and MEASURES[name].is_mean
        is_mean |= kind == "own" and not np.isin(np.nan_to_num(values), (0, 1)).all()
        frames.append(pl.DataFrame(figures | {"is_mean": np.full(len(cells.frame), is_mean)}))
        if has_push and (t.plan.gradings or kind in OWN_KINDS):
            pushed[str(len(frames) - 1)] = values
    number, cell = np.divmod(np.arange(len(frames) * len(cells.frame)), len(cells.frame))
    names = pl.DataFrame(abouts, dict.fromkeys(abouts[0], pl.String))
    found = pl.concat(frames, how="diagonal").with_columns(
        *cells.frame[cell], *names[number], number=number
    )
    if pushed:
        pushes = Siblings(rows).sum_pushes(pushed).rename({"name": "number"}).drop("n", "total")
        key = [*STEP_KEY, "data_source", "number"]
        pushes = pushes.with_columns(pl.col("number").cast(found["number"].dtype))
        found = found.join(pushes, key, "left", nulls_equal=True, maintain_order="left")
    found = found.filter((pl.col("n") > 0) | (pl.col("kind") == "component"))
    return pl.concat([empty("sums"), found], how="diagonal")


def _list_summands(rows: pl.DataFrame, t: PartitionTables) -> Iterator[Summand]:
    for one in list_cheap_measures():
        if (values := rows["measures"].struct.field(one.name)).count():
            metric = (one.metric or one.name) if one.in_series else None
            yield "trait", one.name, metric, _to_numbers(values), one.in_behaviors
    used = rows["tools"].explode(empty_as_null=False).drop_nulls().value_counts()
    for name in used.sort("count", "tools", descending=True)["tools"].head(_MOST_TOOLS):
        uses = rows["tools"].list.contains(name).fill_null(False)
        yield "tool", name, None, _to_numbers(uses), True
    components = decode_components(rows, t.plan.leading_components(MOST_COMPONENTS))
    for n, (name, part) in enumerate(components.items()):
        metric = COMPONENT + name if n < _COMPONENTS_IN_SERIES else None
        yield "component", name, metric, _to_numbers(part), False
    for flags in add_grades(rows, t.plan).select(**ANSWER_COUNTS) if t.plan.gradings else ():
        yield "answer", flags.name, None, _to_numbers(flags.fill_null(False)), False
    for figure in _measure_groups(rows, t):
        yield "group", figure.name, figure.name, _to_numbers(figure), False


def _measure_groups(rows: pl.DataFrame, t: PartitionTables) -> pl.DataFrame:
    """The metrics of whole groups. Each value is on its group's first rollout."""
    number = pl.col("group_number")
    flat = rows.group_by(number).agg(flat_share=is_flat_group(finite(pl.col("reward"))))
    texts = t.frame("group_texts").select(number, "similarity")
    groups = flat.join(texts, "group_number", "left").with_columns(batch_share=1)
    firsts = rows.select(pl.when(number.is_first_distinct()).then(number))
    return firsts.join(groups, "group_number", "left", maintain_order="left").drop("group_number")


def _to_numbers(values: pl.Series) -> Array:
    numbers = values.cast(pl.Float64).to_numpy()
    return np.where(np.isinf(numbers), np.nan, numbers) if values.dtype.is_float() else numbers


class _Cells:
    """Sums values by *cell*, which is one data source in one step."""

    def __init__(self, rows: pl.DataFrame) -> None:
        outcome, reward = pl.col("outcome"), finite(pl.col("reward")).clip(-HUGE, HUGE)
        is_contested = (outcome.min() < outcome.max()).over("group_number") & reward.is_not_null()
        numbers = rows.select(
            cell=pl.struct("step_number", "data_source").rank("dense") - 1,
            group=pl.col("group_number").rank("dense") - 1,
            gain=pl.when(is_contested).then(reward - reward.mean().over("group_number")),
        )
        self._cell, self._group = (numbers[n].to_numpy().astype(np.intp) for n in ("cell", "group"))
        self._gain = numbers["gain"].to_numpy()
        self._cell_of_group = np.zeros(self._group.max() + 1, np.intp)
        self._cell_of_group[self._group[::-1]] = self._cell[::-1]
        sizes = np.bincount(self._cell).astype(np.int64)
        self._order, self._starts = np.argsort(self._cell, kind="stable"), sizes.cumsum() - sizes
        firsts = rows[*STEP_KEY, "data_source", "form", *PLACE][self._order[self._starts]]
        self.frame = firsts.with_columns(n_rollouts=sizes)
        self._of_zeros: dict[str, Array] | None = None

    def add_up(self, values: Array) -> dict[str, Array]:
        if values.any():
            return self._add_up(values)
        # Most built-in behaviors never occur, so their sums are computed once.
        self._of_zeros = self._of_zeros or self._add_up(values)
        return dict(self._of_zeros)

    def _add_up(self, values: Array) -> dict[str, Array]:
        size, known = len(self.frame), ~np.isnan(values)
        value = np.where(known, values, 0).clip(-HUGE, HUGE)
        counts = np.bincount(self._group, known)
        totals = np.bincount(self._group, value)
        means, ordered = totals / counts.clip(1), values[self._order]
        return {
            "n": np.add.reduceat(known[self._order], self._starts, dtype=np.int64),
            "total": np.bincount(self._cell, value),
            "low": pl.Series(np.fmin.reduceat(ordered, self._starts), nan_to_null=True),
            "high": pl.Series(np.fmax.reduceat(ordered, self._starts), nan_to_null=True),
            "n_groups": np.bincount(self._cell_of_group, counts > 0, size).astype(np.int64),
            "group_total": np.bincount(self._cell_of_group, means, size),
            "group_squares": np.bincount(self._cell_of_group, means**2, size),
        }

    def compare_with_reward(self, values: Array) -> dict[str, Array]:
        """The sums for a correlation with the reward, within the groups whose outcome varies."""
        value, gain = np.nan_to_num(values).clip(-HUGE, HUGE), np.nan_to_num(self._gain)
        own = np.where(np.isnan(self._gain), 0, center_by(value, self._group))
        terms = {"own_squares": own**2, "reward_squares": gain**2, "products": own * gain}
        return {name: np.bincount(self._cell, term) for name, term in terms.items()}


@partition_table(["readings"])
def cases(t: PartitionTables) -> pl.DataFrame:
    rows, frames = t.frame("readings"), [empty("cases")]
    for one in list_cheap_measures() if len(rows) else ():
        if one.has_cases() and (has_it := rows.select(one.stored_value > 0).to_series()).any():
            quote = pl.lit(None, pl.String) if one.quote is None else one.stored_quote
            own = rows.lazy().filter(has_it).with_columns(name=pl.lit(one.name), quote=quote)
            frames.append(own.select(frames[0].columns).collect())
    return pl.concat(frames)
