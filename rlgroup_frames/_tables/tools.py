"""The tool calls with their results, and their counts per rollout."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from rlgroup_frames._engine.registry import (
    PartitionTables,
    partition_table,
)
from rlgroup_frames._formats.messages import decode_spans
from rlgroup_frames._secrets import mask_column
from rlgroup_frames._tables.text.tool_calls import find_calls
from rlgroup_frames._transforms.frames import IDENTITY, count
from rlgroup_frames.schema import TABLES

# Patterns for a result that is an error, as text or as JSON. The setting `tool_error` replaces
# them.
_ERROR_TEXT = (
    r"(?i)^\W*(?:(?:tool |execution |runtime |internal |server )?(?:error|exception)\b|fatal\b"
    r"|fail(?:ed|ure)\b|invalid\b|unknown tool|time(?:d )?out\b|[\w.]*(?:error|exception)\s*[:(])"
    r"|Traceback \(most recent call last\)"
)
_ERROR_OBJECT = (
    r'^\s*\{(?:[^{}]*,)?\s*"(?:error"\s*:\s*(?:"[^"]|\{\s*"|true)'
    r'|status"\s*:\s*"(?:error|failed)"|success"\s*:\s*false)'
)
_TEXTS = ["response", "earlier_turns"]
_OF_ROLLOUT = [*IDENTITY, "split", "step", "group_id", "data_source", "n_turns"]
_OF_CALL: dict[str, Any] = {"index": pl.UInt32, "position": pl.Int64, "turn": pl.Int64}
_OF_CALL |= dict.fromkeys(["tool", "arguments", "result", "problem"], pl.String)
_OF_CALL |= {"failed": pl.Boolean, "result_column": pl.String, "result_start": pl.Int64}


@partition_table(["rollouts"], large=True, uses=["tool_error"], version=2)
def tool_calls(t: PartitionTables) -> Iterator[pl.DataFrame]:
    spans = pl.col("message_spans")
    has_results = spans.str.contains_any(['"calls":', '"role":"tool"', '"role":"environment"'])
    for file in t.each("rollouts"):
        if not file.select(spans.count()).collect().item():
            continue
        is_tagged = pl.any_horizontal(pl.col(_TEXTS).str.contains("<tool_call>", literal=True))
        some = file.filter(
            spans.is_not_null(), pl.col("response").is_not_null(), has_results | is_tagged
        )
        rows = some.select(*_OF_ROLLOUT, *_TEXTS, spans).collect()
        calls = pl.DataFrame(list(_parse_calls(rows)), _OF_CALL, orient="row")
        yield _judge_calls(calls.hstack(rows[_OF_ROLLOUT][calls["index"]]), t.settings.tool_error)


def _parse_calls(rows: pl.DataFrame) -> Iterator[tuple[Any, ...]]:
    for index, (*texts, spans) in enumerate(rows[*_TEXTS, "message_spans"].iter_rows()):
        for call in find_calls(decode_spans(spans), dict(zip(_TEXTS, texts, strict=True))):
            said = (call.tool, call.arguments, call.result, call.problem, call.failed)
            yield index, call.position, call.turn, *said, *call.place


def _judge_calls(calls: pl.DataFrame, pattern: str | None) -> pl.DataFrame:
    result = pl.col("result")
    is_object = result.str.contains(r'^\s*\{\s*"')
    usual = (
        pl.when(is_object)
        .then(result.str.contains(_ERROR_OBJECT))
        .otherwise(result.str.contains(_ERROR_TEXT))
    )
    is_error = result.str.contains(pattern) if pattern else usual
    # A traceback says what went wrong in its last line.
    lines = pl.col("error").str.strip_chars().str.split("\n")
    line = (
        pl.when(result.str.contains("Traceback"))
        .then(lines.list.last())
        .otherwise(lines.list.first())
    )
    return (
        calls.with_columns(
            result_length=result.str.len_chars().cast(pl.Int64),
            well_formed=pl.col("problem").is_null(),
            is_error=pl.when(result.is_not_null()).then(is_error | pl.col("failed")),
            is_repeat=~pl.struct("index", "tool", "arguments").is_first_distinct(),
        )
        .with_columns(error=mask_column(pl.when("is_error").then(result)))
        .with_columns(error=line.str.head(160))
    )


def add_results(calls: pl.LazyFrame, rollouts: pl.LazyFrame) -> pl.LazyFrame:
    """Add each stored call's `result`. The SQL macro `_tool_calls` does the same."""
    texts = rollouts.select(*IDENTITY, *_TEXTS)
    holder = pl.when(result_column="response").then("response").otherwise("earlier_turns")
    result = holder.str.slice(pl.col("result_start"), pl.col("result_length"))
    return (
        calls.join(texts, IDENTITY, "left", nulls_equal=True, maintain_order="left")
        .with_columns(result=pl.when(pl.col("result_start").is_not_null()).then(result))
        .select(*TABLES["tool_calls"].columns)
    )


def add_tool_use(rows: pl.DataFrame, calls: pl.LazyFrame) -> pl.DataFrame:
    """Add the columns of `readings` that sum up each rollout's calls."""
    sums = calls.group_by(IDENTITY).agg(
        tools=pl.col("tool").drop_nulls().unique(maintain_order=True),
        n_calls=pl.len().cast(pl.Int64),
        n_errors=count(pl.col("is_error")),
        n_repeated=count(pl.col("is_repeat")),
        last_call=pl.col("turn").max(),
    )
    found = sums.collect()
    return rows.join(found, IDENTITY, "left", maintain_order="left") if len(found) else rows
