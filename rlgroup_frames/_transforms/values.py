"""Read a user's column as keys, numbers or components. `sql/01_helpers.sql` does the same."""

import json
import re

import polars as pl

from rlgroup_frames._errors import RlgroupError

_TEXT_TYPES = (pl.String, pl.Categorical, pl.Enum)

# A JSON object without nesting, escapes or text values, which is what a store holds.
_MEMBER = r' *"[^"\\]*" *: *(-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?|true|false|null) *'
_FLAT_OBJECT = rf"^\{{{_MEMBER}(,{_MEMBER})*\}}$"
_BEFORE_VALUE = r"([:,\[]\s*)"


def is_text(dtype: pl.DataType | None) -> bool:
    """Whether a type holds text, plain or categorical."""
    return isinstance(dtype, _TEXT_TYPES)


def is_number_or_text(dtype: pl.DataType) -> bool:
    """Whether `as_number` can read a type."""
    return dtype.is_numeric() or is_text(dtype) or dtype in (pl.Boolean, pl.Null)


def as_key(frame: pl.LazyFrame, name: str) -> pl.Expr:
    """A column in its own type, with null for NaN, which is how pandas writes a missing id."""
    if frame.collect_schema()[name].is_float():
        return pl.col(name).fill_nan(None)
    return pl.col(name)


def as_text(frame: pl.LazyFrame, name: str) -> pl.Expr:
    """A column as String, with null for NaN."""
    if isinstance(frame.collect_schema()[name], pl.List | pl.Array):
        raise RlgroupError(f"The column {name} must hold text, not lists.")
    return as_key(frame, name).cast(pl.String)


def as_number(frame: pl.LazyFrame, name: str) -> pl.Expr:
    """A column as Float64. Text that is not a number becomes null."""
    dtype = frame.collect_schema()[name]
    if not is_number_or_text(dtype):
        raise RlgroupError(f"The column {name} must hold numbers, not {dtype}.")
    return to_number(pl.col(name), dtype)


def as_integer(frame: pl.LazyFrame, name: str) -> pl.Expr:
    """A column as Int64, with halves rounded to even and null for NaN.

    Unless the type is a safe integer type, this reads the column to report a value that fails.
    """
    dtype, column = frame.collect_schema()[name], pl.col(name)
    if dtype == pl.Null or (dtype.is_integer() and dtype not in (pl.UInt64, pl.Int128)):
        return column.cast(pl.Int64)
    number = as_number(frame, name)
    integer = number.round(mode="half_to_even").cast(pl.Int64, strict=False)
    if is_text(dtype) or dtype.is_integer():
        # A float would lose the last digits of a large integer.
        integer = pl.coalesce(column.cast(pl.String).cast(pl.Int64, strict=False), integer)
    missing = column.is_null() | number.is_nan().fill_null(False)
    failed = frame.select(name).filter(integer.is_null() & ~missing).head(1).collect()
    if not failed.is_empty():
        raise RlgroupError(f'The column {name} must hold whole numbers, not "{failed.item()}".')
    return integer


def to_number(value: pl.Expr, dtype: pl.DataType) -> pl.Expr:
    """Values of a known type as Float64. Text is read as DuckDB reads it: " 1_000 " is 1000."""
    if is_text(dtype):
        text = value.cast(pl.String).str.strip_chars().str.replace_all(r"\B_(\d)", "$1")
        return text.cast(pl.Float64, strict=False)
    return value.cast(pl.Float64)


def json_member(document: pl.Expr, name: str) -> pl.Expr:
    """A top-level member of a JSON object as text. Null only if it is absent or the JSON is bad."""
    key = json.dumps(name, ensure_ascii=False)
    # A pattern reads a flat object in less than half the time that the parser takes.
    is_flat = document.str.contains(_FLAT_OBJECT)
    matched = pl.when(is_flat).then(document).str.extract(rf"{re.escape(key)} *: *([^ ,}}]+)")
    # The parser rejects the NaN and Infinity that Python writes, and treats null as absent. So
    # these words are replaced by empty lists, which have no quotes and so cannot break a string.
    parsed = (
        pl.when(~is_flat)
        .then(document)
        .str.replace_all(rf"{_BEFORE_VALUE}(null|NaN)", "${1}[]")
        .str.replace_all(rf"{_BEFORE_VALUE}-?Infinity", "${1}[[]]")
        .str.json_path_match(f"$[{key}]")
        .str.replace("[[]]", "inf", literal=True)
    )
    return pl.coalesce(matched, parsed)
