"""Validate a user's frame, and keep its columns from clashing with a transform's working ones."""

import json
from collections.abc import Sequence
from contextlib import suppress
from difflib import get_close_matches

import polars as pl

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._transforms.frames import Frame, raw_score, to_lazy
from rlgroup_frames._transforms.values import is_text, json_member

# What logs call the step. `sql/00_presets.sql` is generated from this.
STEP_NAMES = ["global_step", "global_steps", "train_step", "training_step", "iteration", "iter"]

# No working column starts with this.
_GIVEN = "given_"
# Component names are looked for in this many rows first.
_FIRST_ROWS = 1000


def check_frame(
    table: Frame, required: Sequence[str], optional: Sequence[str] = ()
) -> pl.LazyFrame:
    """Convert to a LazyFrame, and raise an error for a missing or misspelled column.

    Ignoring a `Step` or `global_step` column would silently merge the steps.
    """
    frame = to_lazy(table)
    names = frame.collect_schema().names()
    for name in names:
        meant = "step" if name.lower() in STEP_NAMES else name.lower()
        if meant in (*required, *optional) and meant not in names:
            raise RlgroupError(
                f"The frame has {name} but no {meant}. "
                f"Rename it to {meant}, or to another name if it means something else."
            )
    return to_lazy(frame, *required)


def check_score(frame: pl.LazyFrame, name: str) -> pl.Expr:
    """Like `raw_score`, but raise an error if no column or reward component has the name."""
    columns = frame.collect_schema().names()
    if name in columns or _has_component(frame, name):
        return raw_score(frame, name)
    if frame.head(1).collect().is_empty():
        return pl.lit(None, pl.Float64)
    known = {other.lower(): other for other in [*_list_component_names(frame), *columns]}
    if close := get_close_matches(name.lower(), known, n=1):
        hint = f"Did you mean {known[close[0]]!r}?"
    else:
        hint = f"It has: {', '.join(known.values())}."
    raise RlgroupError(
        f"The frame lacks {name}: no column or reward component has that name. {hint}"
    )


def set_aside(frame: pl.LazyFrame, *values: pl.Expr, **named: pl.Expr) -> pl.LazyFrame:
    """Select the values, and keep the frame's own columns under a prefix so that none can clash."""
    return frame.select(pl.all().name.prefix(_GIVEN), *values, **named)


def put_back(frame: pl.LazyFrame, *results: str) -> pl.LazyFrame:
    """Restore the columns from `set_aside`, and add the results. A result replaces its namesake."""
    given = pl.selectors.starts_with(_GIVEN).exclude([_GIVEN + result for result in results])
    return frame.select(given.name.replace(f"^{_GIVEN}", ""), *results)


def _has_component(frame: pl.LazyFrame, name: str) -> bool:
    dtype = frame.collect_schema().get("components")
    if not is_text(dtype):
        return name in _list_component_names(frame)
    member = json_member(pl.col("components").cast(pl.String), name)
    # Polars 1 would read every row before it takes the first match, and its streaming engine can
    # panic when stopped early. The first rows nearly always settle it.
    for rows in (frame.head(_FIRST_ROWS), frame):
        if not rows.select(member).drop_nulls().head(1).collect().is_empty():
            return True
    return False


def _list_component_names(frame: pl.LazyFrame) -> list[str]:
    """The fields of a `components` struct, or the names in the first rows of JSON text."""
    dtype = frame.collect_schema().get("components")
    if isinstance(dtype, pl.Struct):
        return [field.name for field in dtype.fields]
    if not is_text(dtype):
        return []
    names: set[str] = set()
    first = frame.select("components").drop_nulls().head(_FIRST_ROWS).collect()
    for text in first.to_series():
        with suppress(ValueError):
            if isinstance(document := json.loads(text), dict):
                names.update(document)
    return sorted(names)
