"""A fast path that maps a typed table to our columns, with no Python object for each row.

The result must equal what `Table.parse` gives row by row. So a column is either taken as it is, or
its distinct values go through the same converters. Any other case is left to `parse`.
"""

import math
from typing import Any

import msgspec
import polars as pl

from rlgroup_frames._formats.base import TEXTS
from rlgroup_frames._formats.components import take_components
from rlgroup_frames._formats.guessing.fields import COLUMNS
from rlgroup_frames._formats.values import BadRecord, hash_texts, mask_field_name, to_logged_split
from rlgroup_frames.schema import TABLES
from rlgroup_frames.schema._reward_names import is_reward_like, may_be_component

_SCHEMA = TABLES["rollouts"].schema
_IDS = ("group_id", "task_id", "rollout_id", "run_id", "data_source")
# A row that has none of these, and no reward, is rejected.
_IDENTITY = ("prompt", "response", "logged_group_id", "task_id", "prompt_key", "rollout_id")
_ENCODER = msgspec.json.Encoder()


class _NeedsRows(Exception):
    """The table must be parsed row by row."""


def map_columns(
    table: pl.DataFrame, fields: dict[str, str], *, no_text: bool
) -> pl.DataFrame | None:
    """`fields` gives the field of each of our columns. None if the table needs `parse`."""
    table = table.with_columns(pl.selectors.by_dtype(pl.Categorical, pl.Enum).cast(pl.String))
    special = "components" in fields or "extra" in table.columns
    if special or not set(fields.values()) <= set(table.columns):
        return None
    try:
        rows = pl.DataFrame(
            _convert(table.get_column(field), column) for column, field in fields.items()
        ).rename({"group_id": "logged_group_id"}, strict=False)
    except (_NeedsRows, BadRecord):
        return None
    if "split" in fields and any(map(to_logged_split, table.get_column(fields["split"]).unique())):
        return None
    identified = [pl.col(name).fill_null("") != "" for name in _IDENTITY if name in rows.columns]
    if not rows.select(pl.any_horizontal(pl.col("reward").is_not_null(), *identified).all()).item():
        return None
    others = table.drop(pl.selectors.by_name(set(fields.values())))
    return rows.hstack(build_json_columns(others, no_text=no_text, all_numbers=False))


def _convert(values: pl.Series, column: str) -> pl.Series:
    dtype, field = _SCHEMA[column], values.name
    values = values.alias(column)
    if column in TEXTS and values.dtype == pl.String:
        return values
    if column in _IDS and (values.dtype == pl.String or values.dtype.is_integer()):
        return values.cast(pl.String).replace("", None)
    if dtype == pl.Float64 and values.dtype != pl.String:
        return values.cast(pl.Float64)
    distinct = values.drop_nulls().unique()
    converted = [COLUMNS[column][0](value, field) for value in distinct]
    if any(new is None and old != "" for old, new in zip(distinct, converted, strict=True)):
        raise _NeedsRows  # such a value stays in `extra`
    if distinct.is_empty():
        return values.cast(pl.Null).cast(dtype)
    return values.replace_strict(distinct, pl.Series(converted, dtype=dtype), default=None)


def build_json_columns(
    others: pl.DataFrame, *, no_text: bool, all_numbers: bool
) -> list[pl.Series]:
    """Build the JSON columns `components` and `extra`, by the rules of `take_components`."""
    components, extras = [], []
    for values in others:
        name, is_reward = values.name, is_reward_like(values.name)
        label = _ENCODER.encode(mask_field_name(name) if no_text else name).decode() + ":"
        is_number = values.dtype.is_numeric() or values.dtype == pl.Boolean
        if not (is_reward or (all_numbers and is_number and may_be_component(name))):
            extras.append(label + pl.lit(_as_json(values, no_text)))
        elif (values.dtype.is_float() or values.dtype == pl.Boolean) and not values.has_nulls():
            components.append(label + pl.lit(_encode_numbers(values.cast(pl.Float64))))
        else:
            is_taken, numbers = _as_component(values)
            components.append(pl.when(is_taken).then(label + pl.lit(_encode_numbers(numbers))))
            if not is_taken.all():
                extras.append(pl.when(~is_taken).then(label + pl.lit(_as_json(values, no_text))))
    objects = {"components": components, "extra": extras}
    return pl.select(
        _build_object(members).alias(name) for name, members in objects.items() if members
    ).get_columns()


def _as_component(values: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Which cells of a column that may be a reward are components, and their numbers."""
    if values.dtype.is_float() or values.dtype == pl.Null:
        return values.is_not_null() | is_reward_like(values.name), values.cast(pl.Float64)
    distinct = values.unique()
    found = [take_components({values.name: value}, all_numbers=True) for value in distinct]
    places = values.replace_strict(distinct, range(len(distinct)), return_dtype=pl.UInt32)
    numbers = pl.Series([one.get(values.name) for one in found], dtype=pl.Float64)
    return pl.Series(list(map(bool, found))).gather(places), numbers.gather(places)


def _as_json(values: pl.Series, no_text: bool = False) -> pl.Series:
    """Each value as msgspec encodes it. Polars may write floats and escapes differently."""
    if values.dtype.is_integer() or values.dtype == pl.Boolean:
        return values.cast(pl.String).fill_null("null")
    if values.dtype != pl.String:
        return _encode_each(values.to_list())
    runs = values.rle_id()
    texts = values.filter(runs.is_first_distinct()).to_list()
    return _encode_each(list(map(hash_texts, texts)) if no_text else texts).gather(runs)


def _encode_numbers(numbers: pl.Series) -> pl.Series:
    """Components as JSON. JSON has no infinity, so that becomes text, as in `parse`."""
    values = numbers.to_list()
    if numbers.max() == math.inf or numbers.min() == -math.inf:
        values = [str(value) if value and math.isinf(value) else value for value in values]
    return _encode_each(values)


def _encode_each(values: list[Any]) -> pl.Series:
    return pl.Series(_ENCODER.encode_lines(values).decode().split("\n")[:-1], dtype=pl.String)


def _build_object(members: list[Any]) -> pl.Expr:
    """A JSON object of the members that are not null. Null if there is none."""
    inner = pl.concat_str(members, separator=",", ignore_nulls=True)
    return pl.when(inner != "").then(pl.format("{}{}{}", pl.lit("{"), inner, pl.lit("}")))
