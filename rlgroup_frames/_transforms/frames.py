"""What the transforms share: accepted inputs, the group key and the meaning of flat."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import polars as pl

from rlgroup_frames._errors import RlgroupError

if TYPE_CHECKING:
    import pyarrow as pa

Frame: TypeAlias = "pl.LazyFrame | pl.DataFrame | pa.Table"

STEP_KEY = ["run_id", "split", "step"]
GROUP_KEY = [*STEP_KEY, "group_id"]
STEP_TYPES: dict[str, Any] = {"run_id": pl.String, "split": pl.String, "step": pl.Int64}
TOLERANCE = 1e-6
IS_TRAINING = pl.col("split").ne_missing("validation")


def lazy(frame: Frame, *required: str) -> pl.LazyFrame:
    """The frame as a LazyFrame, once it is known to have the required columns."""
    if isinstance(frame, pl.LazyFrame | pl.DataFrame):
        result = frame.lazy()
    elif type(frame).__module__.startswith("pandas"):
        result = pl.from_pandas(frame).lazy()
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


def optional(frame: pl.LazyFrame, types: Mapping[str, Any]) -> list[pl.Expr]:
    """The named columns in the given types, null where the frame lacks them."""
    schema = frame.collect_schema()

    def column(name: str, dtype: Any) -> pl.Expr:
        if name not in schema:
            return pl.lit(None)
        # DuckDB's cast to an integer rounds.
        return (
            pl.col(name).round() if dtype == pl.Int64 and schema[name].is_float() else pl.col(name)
        )

    return [column(name, dtype).cast(dtype).alias(name) for name, dtype in types.items()]


def component(name: str) -> pl.Expr:
    """One value of the JSON `components` column."""
    return pl.col("components").str.json_decode(pl.Struct({name: pl.Float64})).struct[0]


def score(frame: pl.LazyFrame, name: str) -> pl.Expr:
    """The finite values of a column or, failing that, of a reward component."""
    schema = frame.collect_schema()
    if name not in schema and "components" in schema:
        return finite(component(name))
    lazy(frame, name)
    return finite(pl.col(name).cast(pl.Float64, strict=False))


def finite(value: pl.Expr) -> pl.Expr:
    """Null in place of NaN and infinity, on which the engines' aggregates disagree."""
    return pl.when(value.is_finite()).then(value)


def solo(key: str = "group_id") -> pl.Expr:
    """An extra grouping key that keeps rows with a null key apart from each other."""
    return pl.when(pl.col(key).is_null()).then(pl.int_range(pl.len(), dtype=pl.UInt32))


def is_flat(low: pl.Expr, high: pl.Expr) -> pl.Expr:
    """Whether values from `low` to `high` are equal but for rounding."""
    return high - low <= TOLERANCE * pl.max_horizontal(1.0, low.abs(), high.abs())


def sign(value: pl.Expr, zero_within: float = TOLERANCE) -> pl.Expr:
    """−1, 0 or 1, where rounding counts as 0."""
    return (value * (value.abs() > zero_within)).sign()


def succeeds(value: pl.Expr, threshold: float) -> pl.Expr:
    """Whether a value reaches the success threshold, but for rounding."""
    return value >= threshold - TOLERANCE


def total(value: pl.Expr) -> pl.Expr:
    """A sum that is null, not 0, when nothing is known."""
    return pl.when(value.count() > 0).then(value.sum())


def count(condition: pl.Expr) -> pl.Expr:
    """How many rows meet the condition."""
    return condition.sum().cast(pl.Int64)


def training(rows: pl.DataFrame) -> pl.DataFrame:
    """The rows that are not validation, or all of them if there are no others."""
    trained = rows.filter(IS_TRAINING)
    return trained if len(trained) else rows
