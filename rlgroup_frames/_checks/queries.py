"""What the checks' queries share."""

from typing import Any

import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped
from rlgroup_frames._engine.registry import Tables, empty
from rlgroup_frames._tables.components import MOST_COMPONENTS
from rlgroup_frames._tables.runs import has_quirk, how_many_have
from rlgroup_frames._transforms.frames import GROUP_KEY, IS_TRAINING, PLACE, STEP_KEY
from rlgroup_frames._words import counted
from rlgroup_frames.schema._quirks import Quirk

TOO_MUCH_TEXT = "more text than this check reads"
ROLLOUT_KEY = [*GROUP_KEY, "rollout_id"]


def listing(rows: pl.DataFrame | pl.LazyFrame, detail: pl.Expr, *columns: Any) -> pl.LazyFrame:
    """Each row's identity, its place in the log, a line about it, and further columns."""
    names = rows.collect_schema()
    identity = [name for name in [*ROLLOUT_KEY, *PLACE] if name in names]
    if "seq" in names:
        identity[-2:-2] = ["attempt_id", "seq"]
    return rows.lazy().select(*identity, detail.alias("detail"), *columns)


def worded(template: str, *values: str | pl.Expr) -> pl.Expr:
    """Like `pl.format`, but a null value does not void the text."""
    columns = (pl.col(value) if isinstance(value, str) else value for value in values)
    return pl.format(template, *(column.cast(pl.String).fill_null("–") for column in columns))


def short(value: str | pl.Expr) -> pl.Expr:
    """A number as text, to four significant digits."""
    number = (pl.col(value) if isinstance(value, str) else value).cast(pl.Float64)
    return number.round_sig_figs(4).cast(pl.String).str.strip_suffix(".0")


def misdirected(n: int) -> str:
    """What it means that so many advantages have the wrong sign, or none."""
    return f"Training pushed {counted(n, 'rollout')} the wrong way, or not at all."


def count_steps(rows: pl.DataFrame) -> str:
    """The steps of these rows, in words. Validation repeats training's numbers, so it is apart."""
    steps = rows.select(STEP_KEY).unique()
    trained = len(steps.filter(IS_TRAINING))
    if trained == len(steps):
        return counted(trained, "step")
    validated = counted(len(steps) - trained, "validation step")
    return f"{counted(trained, 'training step')} and {validated}" if trained else validated


def one(rows: pl.DataFrame | pl.LazyFrame, value: pl.Expr) -> Any:
    """The single value of an aggregate."""
    return rows.lazy().select(value).collect().item()


def height(rows: pl.LazyFrame) -> int:
    return int(one(rows, pl.len()))


def in_part(found: Evidence, lack: str, seen: str) -> Evidence:
    """What a check found in only part of its data. If that is nothing, it has not passed.

    `lack` completes "the log has ...", and `seen` completes "nothing was found in ...".
    """
    rows = pl.DataFrame() if found.rows is None else found.rows.lazy().collect()
    if rows.is_empty():
        raise Skipped(lack, f"Nothing was found in {seen}. The rest was not checked.")
    return Evidence(found.total, rows, found.note)


def in_sample(t: Tables, found: Evidence) -> Evidence:
    """The same for a check that reads the sample of groups or steps, which may be all of them."""
    rate = one(t["runs"], pl.col("sample_rate").min())
    return found if rate >= 1 else in_part(found, TOO_MUCH_TEXT, f"a sample of 1 in {1 / rate:g}")


def in_components(t: Tables, found: Evidence) -> Evidence:
    """The same for a check that reads the components in `sums`."""
    if one(t["runs"], pl.col("components").list.len().max()) <= MOST_COMPONENTS:
        return found
    lack = f"more than {MOST_COMPONENTS} reward components"
    return in_part(found, lack, f"the first {MOST_COMPONENTS}")


def sum_rewards(t: Tables) -> pl.LazyFrame:
    """The rows of `sums` about reward components, and with a null `name` about their total."""
    is_part, n = pl.col("kind") == "component", pl.col("n")
    rows = t["sums"].filter(is_part | (pl.col("metric") == "reward"))
    mean = pl.when(n > 0).then(pl.col("total") / n)
    return rows.with_columns(name=pl.when(is_part).then("name"), mean=mean)


def all_rollouts(t: Tables) -> int:
    return how_many_have(t, "source_line")


def having(t: Tables, column: str) -> pl.LazyFrame:
    """A partition's rollouts that have a value in the column. It needs `grouped`."""
    return t["grouped"].drop_nulls(column) if how_many_have(t, column) else empty("grouped").lazy()


def in_groups(t: Tables, condition: pl.Expr) -> pl.LazyFrame:
    """A partition's rollouts in the groups whose `group_figures` meet a condition."""
    groups = t["group_figures"].filter(condition).select(GROUP_KEY).collect()
    rows = t["grouped"] if len(groups) else empty("grouped").lazy()
    return rows.join(groups.lazy(), GROUP_KEY, "semi", nulls_equal=True, maintain_order="left")


def whole_groups(t: Tables) -> pl.LazyFrame:
    """`group_facts`, less the runs whose logs hold only a sample of each group."""
    sampled = has_quirk(t, Quirk.SAMPLED)
    if one(t["runs"], sampled.all()):
        raise Skipped("only a sample of each group", "Log every rollout of a group.")
    return t["group_facts"].filter(~sampled)


def compared(t: Tables) -> pl.LazyFrame:
    """The whole groups with two or more rewards: those of training, if there are any."""
    groups = whole_groups(t).filter(pl.col("n_scored") > 1)
    if not height(groups):
        raise Skipped("no group with two rewards", "Sample more, or set --group-by.")
    return groups.filter(IS_TRAINING | ~IS_TRAINING.any().over("run_id"))
