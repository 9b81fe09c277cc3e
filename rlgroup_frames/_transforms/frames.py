"""What the transforms share: accepted inputs, the group key and the meaning of flat."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import polars as pl

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._transforms.values import (
    as_integer,
    as_number,
    as_text,
    is_number_or_text,
    json_member,
    to_number,
)

if TYPE_CHECKING:
    import pyarrow as pa

Frame: TypeAlias = "pl.LazyFrame | pl.DataFrame | pa.Table"

AnyFrame = TypeVar("AnyFrame", pl.DataFrame, pl.LazyFrame)
STEP_KEY = ["run_id", "split", "step"]
GROUP_KEY = [*STEP_KEY, "group_id"]
# A run's training, or its validation.
SPLIT_KEY = ["run_id", "split"]
SOURCE_KEY = ["run_id", "data_source"]
PLACE = ["source_file", "source_line"]
# A logged id can repeat, so it takes the file and line too to identify a row of `rollouts`.
IDENTITY = ["run_id", "rollout_id", *PLACE]
STEP_TYPES: dict[str, Any] = {"run_id": pl.String, "split": pl.String, "step": pl.Int64}
TOLERANCE = 1e-6
# A damaged log can hold numbers whose squares overflow, so sums of squares clip at this.
HUGE = 1e30
IS_TRAINING = pl.col("split").ne_missing("validation")


def to_lazy(frame: Frame, *required: str) -> pl.LazyFrame:
    """Convert to a LazyFrame, and raise an error if a required column is missing."""
    if isinstance(frame, pl.LazyFrame | pl.DataFrame):
        result = frame.lazy()
    elif type(frame).__module__.startswith("pandas"):
        result = _from_pandas(frame).lazy()
    elif hasattr(frame, "__arrow_c_stream__"):
        result = pl.DataFrame(frame).lazy()
    else:
        raise RlgroupError(
            f"Expected a Polars, Arrow or pandas table, not {type(frame).__name__}. "
            "For a Run, pass one of its tables, such as run.rollouts."
        )
    names = result.collect_schema().names()
    if missing := [name for name in required if name not in names]:
        raise RlgroupError(f"The frame lacks {', '.join(missing)}. It has: {', '.join(names)}.")
    return result


def _from_pandas(frame: Any) -> pl.DataFrame:
    """Each named level of the index becomes a column, unless a column has that name."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    try:
        return pl.from_pandas(frame.reset_index(levels) if levels else frame)
    except (TypeError, ValueError) as error:
        raise RlgroupError(f"Each column of a pandas frame must hold one type: {error}") from None


def optional(frame: pl.LazyFrame, types: Mapping[str, Any]) -> list[pl.Expr]:
    """The named columns in the given types, null where the frame lacks them."""
    schema = frame.collect_schema()

    def column(name: str, dtype: Any) -> pl.Expr:
        if name not in schema:
            return pl.lit(None, dtype)
        if dtype == pl.String:
            return as_text(frame, name)
        if dtype == pl.Int64:
            return as_integer(frame, name)
        if dtype == pl.Float64:
            return as_number(frame, name)
        return pl.col(name).cast(dtype)

    return [column(name, dtype).alias(name) for name, dtype in types.items()]


def component(name: str) -> pl.Expr:
    """One value of the JSON `components` column. Null if it is absent or not a number."""
    text = json_member(pl.col("components").cast(pl.String), name)
    return to_number(text.replace({"true": "1", "false": "0"}), pl.String())


def raw_score(frame: pl.LazyFrame, name: str) -> pl.Expr:
    """A column or, failing that, a reward component, as Float64. It can be NaN or infinite."""
    schema = frame.collect_schema()
    if name in schema or "components" not in schema:
        return as_number(to_lazy(frame, name), name)
    if not isinstance(components := schema["components"], pl.Struct):
        return component(name)
    dtype = pl.Schema(components.to_schema()).get(name)
    if dtype is not None and is_number_or_text(dtype):
        return to_number(pl.col("components").struct[name], dtype)
    return pl.lit(None, pl.Float64)


def score(frame: pl.LazyFrame, name: str) -> pl.Expr:
    """The finite values of a column or, failing that, of a reward component."""
    return finite(raw_score(frame, name))


def finite(value: pl.Expr) -> pl.Expr:
    """Null in place of NaN and infinity, on which the engines' aggregates disagree."""
    return pl.when(value.is_finite()).then(value)


def solo(key: str = "group_id") -> pl.Expr:
    """An extra grouping key that keeps rows with a null key apart from each other."""
    return pl.when(pl.col(key).is_null()).then(pl.int_range(pl.len(), dtype=pl.UInt32))


def is_flat(low: pl.Expr, high: pl.Expr) -> pl.Expr:
    """Whether values from `low` to `high` are equal, up to rounding error."""
    return high - low <= TOLERANCE * pl.max_horizontal(1.0, low.abs(), high.abs())


def is_flat_group(reward: pl.Expr) -> pl.Expr:
    """An aggregate: whether a group's rewards are equal. Null with fewer than two rewards."""
    return pl.when(reward.count() > 1).then(is_flat(reward.min(), reward.max()))


def add_group_numbers(rows: AnyFrame) -> AnyFrame:
    """Add `group_number` and `step_number`, over rows that may come from several partitions."""
    return rows.with_columns(
        group_number=pl.struct(*GROUP_KEY, solo().alias("_solo")).rank("dense"),
        step_number=pl.struct(STEP_KEY).rank("dense"),
    )


def sign(value: pl.Expr, zero_within: float = TOLERANCE) -> pl.Expr:
    """−1, 0 or 1. A value within `zero_within` of 0 counts as 0."""
    return (value * (value.abs() > zero_within)).sign()


def succeeds(value: pl.Expr, threshold: float) -> pl.Expr:
    """Whether a value reaches the success threshold, up to rounding error."""
    return value >= threshold - TOLERANCE


def total(value: pl.Expr) -> pl.Expr:
    """A sum that is null, not 0, when nothing is known."""
    return pl.when(value.count() > 0).then(value.sum())


def count(condition: pl.Expr) -> pl.Expr:
    """How many rows meet the condition."""
    return condition.sum().cast(pl.Int64)


def select_training(rows: pl.DataFrame) -> pl.DataFrame:
    """The rows that are not validation, or all of them if there are no others."""
    trained = rows.filter(IS_TRAINING)
    return trained if len(trained) else rows
