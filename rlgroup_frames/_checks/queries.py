"""Helpers that the checks' queries and messages share."""

from typing import Any

import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped
from rlgroup_frames._engine.registry import Tables, empty
from rlgroup_frames._tables.components import MOST_COMPONENTS
from rlgroup_frames._tables.runs import count_with_value, has_quirk
from rlgroup_frames._transforms.frames import GROUP_KEY, IS_TRAINING, PLACE, STEP_KEY
from rlgroup_frames._words import pluralize, shorten
from rlgroup_frames.schema._quirks import Quirk

TOO_MUCH_TEXT = "more text than this check reads"
ROLLOUT_KEY = [*GROUP_KEY, "rollout_id"]
IS_UNMASKED = pl.col("masked").ne_missing(True)


def list_evidence(
    rows: pl.DataFrame | pl.LazyFrame, detail: pl.Expr, *columns: Any
) -> pl.LazyFrame:
    """Select evidence: each row's ids, its file and line, a `detail` sentence, and `columns`."""
    names = rows.collect_schema()
    identity = [name for name in [*ROLLOUT_KEY, *PLACE] if name in names]
    if "seq" in names:
        identity[-2:-2] = ["attempt_id", "seq"]
    return rows.lazy().select(*identity, detail.alias("detail"), *columns)


def describe(template: str, *values: str | pl.Expr) -> pl.Expr:
    """Like `pl.format`, but a null value shows as a dash and does not make the text null."""
    columns = (pl.col(value) if isinstance(value, str) else value for value in values)
    return pl.format(template, *(column.cast(pl.String).fill_null("–") for column in columns))


def short(value: str | pl.Expr) -> pl.Expr:
    """A number as text, to four significant digits."""
    number = (pl.col(value) if isinstance(value, str) else value).cast(pl.Float64)
    return number.round_sig_figs(4).cast(pl.String).str.strip_suffix(".0")


def describe_wrong_signs(n: int) -> str:
    """Say how many advantages a fault turned between positive, zero and negative."""
    if not n:
        return "This changed the sign of no advantage."
    return f"As a result, {pluralize(n, 'rollout')} got an advantage of the wrong sign, or none."


def name_source(source: str | None) -> str:
    """The words " in SOURCE", or nothing if the data source has no name."""
    return f" in {shorten(source, 60)}" if source else ""


def count_steps(rows: pl.DataFrame) -> str:
    """Count the steps of these rows in words, with training and validation apart."""
    steps = rows.select(STEP_KEY).unique()
    trained = len(steps.filter(IS_TRAINING))
    if trained == len(steps):
        return pluralize(trained, "step")
    validated = pluralize(len(steps) - trained, "validation step")
    return f"{pluralize(trained, 'training step')} and {validated}" if trained else validated


def aggregate(rows: pl.DataFrame | pl.LazyFrame, value: pl.Expr) -> Any:
    """The single value of an aggregate."""
    return rows.lazy().select(value).collect().item()


def count_rows(rows: pl.LazyFrame) -> int:
    return int(aggregate(rows, pl.len()))


def skip_if_empty(found: Evidence, lack: str, seen: str) -> Evidence:
    """Return what a check found in part of the data. If it found nothing, skip the check.

    `lack` completes "The log has ...", and `seen` completes "Nothing was found in ...".
    """
    rows = pl.DataFrame() if found.rows is None else found.rows.lazy().collect()
    if rows.is_empty():
        raise Skipped(lack, f"Nothing was found in {seen}. The rest was not checked.")
    return Evidence(found.total, rows, found.note)


def skip_if_sampled(t: Tables, found: Evidence) -> Evidence:
    """Like `skip_if_empty`, for a check that reads the sample, unless that is the whole run."""
    rate = aggregate(t["runs"], pl.col("sample_rate").min())
    return (
        found
        if rate >= 1
        else skip_if_empty(found, TOO_MUCH_TEXT, f"a sample of 1 in {1 / rate:g}")
    )


def skip_if_many_components(t: Tables, found: Evidence) -> Evidence:
    """Like `skip_if_empty`, for a check that reads the components in `sums`."""
    if aggregate(t["runs"], pl.col("components").list.len().max()) <= MOST_COMPONENTS:
        return found
    lack = f"more than {MOST_COMPONENTS} reward components"
    return skip_if_empty(found, lack, f"the first {MOST_COMPONENTS}")


def sum_rewards(t: Tables) -> pl.LazyFrame:
    """The rows of `sums` about reward components. Those about the total have a null `name`."""
    is_part, n = pl.col("kind") == "component", pl.col("n")
    rows = t["sums"].filter(is_part | (pl.col("metric") == "reward"))
    mean = pl.when(n > 0).then(pl.col("total") / n)
    return rows.with_columns(name=pl.when(is_part).then("name"), mean=mean)


def count_rollouts(t: Tables) -> int:
    return count_with_value(t, "source_line")


def select_having(t: Tables, column: str) -> pl.LazyFrame:
    """A partition's rollouts that have a value in the column. It needs `grouped`."""
    return (
        t["grouped"].drop_nulls(column) if count_with_value(t, column) else empty("grouped").lazy()
    )


def select_in_groups(t: Tables, condition: pl.Expr) -> pl.LazyFrame:
    """A partition's rollouts in the groups whose `group_figures` meet a condition."""
    groups = t["group_figures"].filter(condition).select(GROUP_KEY).collect()
    rows = t["grouped"] if len(groups) else empty("grouped").lazy()
    return rows.join(groups.lazy(), GROUP_KEY, "semi", nulls_equal=True, maintain_order="left")


def select_whole_groups(t: Tables) -> pl.LazyFrame:
    """`group_facts` without the runs whose logs hold only a sample of each group."""
    sampled = has_quirk(t, Quirk.SAMPLED)
    if aggregate(t["runs"], sampled.all()):
        raise Skipped("only a sample of each group", "Log every rollout of a group.")
    return t["group_facts"].filter(~sampled)


def select_comparable(t: Tables) -> pl.LazyFrame:
    """The whole groups with two or more rewards: those of training, if there are any."""
    groups = select_whole_groups(t).filter(pl.col("n_scored") > 1)
    if not count_rows(groups):
        raise Skipped(
            "no group with two rewards", "Log several rollouts per prompt, or set --group-by."
        )
    return groups.filter(IS_TRAINING | ~IS_TRAINING.any().over("run_id"))
