"""List a sample's logged fields and components, and the numbers and verdicts in their text."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import polars as pl

from rlgroup_frames._formats.nested import parse_object
from rlgroup_frames._secrets import mask_column, mask_secrets

# The standard columns that count as fields, each with the source that it shares with built-in
# measures.
_COLUMNS = {
    "logged_advantage": "advantage",
    "status": "status",
    "failure": "status",
    "finish_reason": "length",
    "response_tokens": "length",
    "data_source": "mix",
    "reference": "mix",
    "prompt_tokens": "prompt",
    "policy_version": "policy_version",
    "logprob_error": "logprobs",
    "logprob_shift": "logprobs",
    "masked": "masked",
}
PREFIX = "field:"
_MOST_FIELDS, _MOST_DEPTH, _MOST_LEVELS = 80, 4, 32
_NUMBER = r"-?[0-9]+(?:\.[0-9]+)?"
_VERDICT = (
    r"(?i)\b((?:not |in)?(?:correct|equivalent|valid)|yes|no|true|false"
    r"|pass(?:ed)?|success|fail(?:ed|ure)?)\b"
)
_LABELED_NUMBER = rf"(?i)([a-z][a-z_]{{2,24}})\W{{0,3}}[:=]\W{{0,4}}?{_NUMBER}"
_COUNTED = r"(?i)\b[0-9]+ ([a-z]{3,16})\b"


@dataclass(frozen=True, eq=False)
class Field:
    """A column of the sample, or a value that was extracted from one."""

    # Its name in a message, such as "`worker`" or "the last number in `judge_reply`".
    name: str
    value: pl.Expr
    values: pl.Series
    holds: Literal["number", "label", "text", "id"]
    source: str
    # Where it comes from: a standard column, a reward component, or any other logged field.
    origin: Literal["column", "component", "extra"]
    # Whether it is a number or a verdict that was extracted from a text.
    is_read_out: bool = False


def with_fields(rows: pl.DataFrame, wanted: dict[str, pl.DataType] | None = None) -> pl.DataFrame:
    """Add a column for each field in `components` and `extra`, or for the `wanted` columns."""
    records = [
        dict(_flatten(parse_object(parts or "{}") or {}, f"{PREFIX}c:", 0))
        | dict(_flatten(parse_object(extra or "{}") or {}, f"{PREFIX}e:", 0))
        for parts, extra in rows["components", "extra"].iter_rows()
    ]
    usage = Counter(name for record in records for name in record)
    names = list(wanted or (name for name, _ in usage.most_common(_MOST_FIELDS)))
    types = wanted or {}
    columns = [
        _to_series(name, [record.get(name) for record in records], types.get(name))
        for name in names
    ]
    rows = rows.hstack(columns)
    texts = [name for name in names if rows.schema[name] == pl.String]
    return rows.with_columns(mask_column(pl.col(name)) for name in texts)


def _flatten(record: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, str) and value.startswith("{"):
            value = parse_object(value) or value
        if isinstance(value, dict):
            if depth < _MOST_DEPTH:
                yield from _flatten(value, f"{prefix}{key}.", depth + 1)
        elif isinstance(value, list):
            yield from _sum_up_list(value, f"{prefix}{key}")
        else:
            yield f"{prefix}{key}", value


def _sum_up_list(items: list[Any], name: str) -> Iterator[tuple[str, Any]]:
    yield f"{name}\tthe length of", len(items)
    if items and all(isinstance(item, dict) for item in items):
        for key in list(items[0])[:8]:
            yield from list(_sum_up_list([item.get(key) for item in items], f"{name}.{key}"))[1:]
    elif numbers := [item for item in items if isinstance(item, int | float)]:
        yield f"{name}\tthe mean of", sum(map(_to_float, numbers)) / len(numbers)
        yield f"{name}\tthe last of", numbers[-1]
    elif texts := [item for item in items if isinstance(item, str)]:
        yield name, "\n".join(texts)


def _to_float(number: float) -> float:
    """JSON's integers can be too large for a float."""
    return float(max(min(number, 2**63), -(2**63))) if isinstance(number, int) else number


def _to_series(name: str, values: list[Any], wanted: pl.DataType | None) -> pl.Series:
    """Type a field's values. `wanted` forces the type that the field has in the sample."""
    kinds = {type(value) for value in values} - {type(None)}
    if wanted == pl.Boolean or (wanted is None and kinds <= {bool}):
        return pl.Series(name, [v if isinstance(v, bool) else None for v in values], pl.Boolean)
    if wanted is None and kinds == {int} and any(abs(v or 0) > 2**53 for v in values):
        # Such numbers are ids or seeds, and a float would round them into one another.
        return pl.Series(name, [None if v is None else str(v) for v in values], pl.String)
    if wanted != pl.String and kinds <= {bool, int, float}:
        return pl.Series(name, [None if v is None else _to_float(v) for v in values], pl.Float64)
    texts = pl.Series(name, [None if v is None else str(v) for v in values], pl.String)
    numbers = texts.cast(pl.Float64, strict=False)
    is_number = numbers.count() == texts.count() if wanted is None else wanted == pl.Float64
    return numbers if is_number else texts


def list_fields(rows: pl.DataFrame) -> list[Field]:
    """The fields of rows that `with_fields` has been applied to."""
    fields = []
    for column in rows.columns:
        if column in _COLUMNS:
            name, source, origin = f"`{column}`", _COLUMNS[column], "column"
        elif column.startswith(PREFIX):
            source, _, what = mask_secrets(column[len(PREFIX) + 2 :]).partition("\t")
            name = f"{what} `{source}`".strip()
            origin = "component" if column.startswith(f"{PREFIX}c:") else "extra"
        else:
            continue
        if rows[column].count() and not (origin != "column" and _is_redundant(rows, column)):
            fields.append(_make_field(rows, name, pl.col(column), source, origin))
    # Text that siblings share, such as a worked solution, is part of the task and not a verdict.
    texts = [f for f in fields if f.holds == "text" and f.origin != "column"]
    texts = [field for field in texts if not is_shared(rows, field)]
    inner = [found for field in texts[:4] for found in _read_text(rows, field)]
    return [*fields, *inner]


def is_shared(rows: pl.DataFrame, field: Field) -> bool:
    """Whether there are siblings, and they always have the same value."""
    groups = rows["group"].n_unique()
    pairs = rows.select("group", value=field.value).n_unique()
    return len(rows) > 1.5 * groups and pairs == groups


def _is_redundant(rows: pl.DataFrame, column: str) -> bool:
    """Whether a field only repeats the reference, the answer, or a count that we already have."""
    values = rows[column]
    if values.dtype == pl.String:
        return bool(values.equals(rows["reference"]))
    if not values.dtype.is_float():
        return False
    for name in ("reference", "answer"):
        if (rows[name].cast(pl.Float64, strict=False) == values).sum() > 0.95 * values.count():
            return True
    ours = ("n_turns", "n_calls", "response_tokens")
    links = rows.select(pl.corr(column, pl.col(name).fill_null(0)).alias(name) for name in ours)
    return any(link is not None and link > 0.999 for link in links.fill_nan(None).row(0))


def _make_field(rows: pl.DataFrame, name: str, value: pl.Expr, source: str, origin: Any) -> Field:
    values = rows.select(value).to_series()
    given = values.drop_nulls()
    holds: Any = "number"
    if values.dtype == pl.String:
        is_few = given.n_unique() <= min(_MOST_LEVELS, len(rows) / 8)
        is_prose = 4 * given.str.contains(r"\S\s+\S+\s+\S").sum() > len(given)
        has_default = 2 * (given.unique_counts().max() or 0) > len(rows)  # type: ignore[operator]
        if is_prose and given.n_unique() > 6:
            holds = "text"
        else:
            holds = "label" if is_few or has_default else "id"
    return Field(name, value, values, holds, source, origin)


def _read_text(rows: pl.DataFrame, field: Field) -> Iterator[Field]:
    """Extract numbers and verdicts from a text field, such as a judge's reply."""
    text, name = field.value, field.name
    found = {
        f"the length of {name}": text.str.len_chars().cast(pl.Float64),
        f"the first number in {name}": text.str.extract(_NUMBER, 0).cast(pl.Float64),
        f"the last number in {name}": text.str.extract_all(_NUMBER).list.last().cast(pl.Float64),
        f"the last verdict in {name}": text.str.extract_all(_VERDICT)
        .list.last()
        .str.to_lowercase(),
    }
    for label in _list_usual_labels(field.values, _LABELED_NUMBER):
        numbers = text.str.extract_all(
            rf"(?i)\b{label}\W{{0,3}}[:=]\W{{0,4}}?{_NUMBER}"
        ).list.last()
        found[f'the number after "{label}" in {name}'] = numbers.str.extract(_NUMBER, 0).cast(float)
    for label in _list_usual_labels(field.values, _COUNTED):
        number = text.str.extract(rf"(?i)\b([0-9]+) {label}\b").cast(pl.Float64)
        found[f'the number before "{label}" in {name}'] = number
    seen: list[pl.Series] = []
    for words, value in sorted(found.items(), key=lambda item: "the last" not in item[0]):
        inner = _make_field(rows, words, value, field.source, field.origin)
        is_new = not any(inner.values.equals(other) for other in seen)
        if is_new and inner.values.count() >= 0.3 * field.values.count():
            seen.append(inner.values)
            yield replace(inner, is_read_out=True)


def _list_usual_labels(texts: pl.Series, pattern: str) -> list[str]:
    """The words that a pattern captures in a third of the texts or more."""
    some = texts.drop_nulls().gather_every(1 + len(texts) // 400)
    matches = some.str.extract_all(pattern).explode(empty_as_null=False).drop_nulls()
    counts = Counter(matches.str.extract(pattern).str.to_lowercase())
    return [label for label, n in counts.most_common(4) if 3 * n >= len(some)]
