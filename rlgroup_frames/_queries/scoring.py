"""Score a behavior against the user's labels."""

from typing import Any

import polars as pl

from rlgroup_frames._engine.catalog import Catalog
from rlgroup_frames._errors import RlgroupError, make_unknown_error
from rlgroup_frames._measures.base import list_cheap_measures
from rlgroup_frames._measures.own.marks import read_flag_or_number
from rlgroup_frames._transforms.frames import GROUP_KEY, IDENTITY, PLACE, to_lazy
from rlgroup_frames._transforms.success import wilson_bounds
from rlgroup_frames._transforms.values import as_text
from rlgroup_frames._words import list_some, pluralize

_KEY = [*GROUP_KEY, "rollout_id", *PLACE]


def label_rollouts(data: Catalog, behavior: str, labels: Any) -> pl.DataFrame:
    """The labeled rollouts, each with its `label`, `value` and `quote`."""
    given = to_lazy(labels, "label")
    schema, rollouts = given.collect_schema(), _load_values(data, behavior)
    key = [name for name in _KEY if name in schema]
    if "rollout_id" not in key and "source_line" not in key:
        raise RlgroupError("The labels need a column rollout_id or source_line.")
    text = as_text(given, "label").str.strip_chars().replace("", None)
    number, types = read_flag_or_number(text), rollouts.collect_schema()
    is_odd = text.is_not_null() & ~number.is_in([0.0, 1.0]).fill_null(False)
    if len(odd := given.filter(is_odd).select("label").head(1).collect()):
        raise RlgroupError(f"A label must be true, false, 1, 0 or null, not {odd.item()!r}.")
    columns = (pl.col(name).cast(types[name], strict=False) for name in key)
    known = given.select(*columns, label=number > 0).drop_nulls("label").unique().collect()
    if known.is_empty():
        raise RlgroupError("Every label is empty.")
    if known.select(key).is_duplicated().any():
        raise RlgroupError("The labels say both true and false for the same rollout.")
    rows = rollouts.join(known.lazy(), key, nulls_equal=True, maintain_order="left").collect()
    if rows.select(key).is_duplicated().any():
        others = list_some([name for name in _KEY if name not in key], len(_KEY))
        raise RlgroupError(f"Some labels fit several rollouts. Add one of the columns {others}.")
    if len(lost := known.join(rows, key, "anti", nulls_equal=True)):
        raise RlgroupError(
            f"The run has no rollout for {pluralize(len(lost), 'label')}, such as "
            f"{lost.select(key).sort(key).row(0, named=True)}."
        )
    return rows.select(*_KEY, "label", "value", "quote")


def _load_values(data: Catalog, behavior: str) -> pl.LazyFrame:
    own, marks = data.settings.list_behaviors(), data["marks"].filter(name=behavior)
    if behavior in own:
        return marks
    named = [one.name for one in list_cheap_measures() if one.kind == "behavior"]
    if behavior not in named:
        raise make_unknown_error("behavior", behavior, [*own, *named])
    # `marks` has a row for a named behavior only if the rollout shows it.
    was_read = pl.col("response").is_not_null()
    return (
        data["rollouts"]
        .select(*_KEY, absent=pl.when(was_read).then(0.0))
        .join(marks.select(*IDENTITY, "value", "quote"), IDENTITY, "left", maintain_order="left")
        .with_columns(value=pl.coalesce("value", "absent"))
    )


def score_labels(rows: pl.DataFrame) -> pl.DataFrame:
    """Precision and recall, over the labeled rollouts that were measured."""
    measured = rows.drop_nulls("value")
    marked, label = measured["value"] > 0, measured["label"]
    counts = {
        "figure": ["precision", "recall"],
        "n_right": (marked & label).sum(),
        "n": [marked.sum(), label.sum()],
    }
    share, n = pl.when(pl.col("n") > 0).then(pl.col("n_right") / pl.col("n")), pl.col("n")
    low, high = wilson_bounds(share, n)
    figures = pl.DataFrame(counts).with_columns(value=share, low=low, high=high)
    return figures.select("figure", "value", "low", "high", "n_right", "n")
