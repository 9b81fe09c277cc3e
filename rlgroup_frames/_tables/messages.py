"""The `messages` table, cut out of the text in `rollouts` by `message_spans`."""

from collections.abc import Iterator

import msgspec
import polars as pl
from msgspec.structs import replace

from rlgroup_frames._engine.parts import Parts
from rlgroup_frames._engine.registry import Tables, run_table
from rlgroup_frames._formats.messages import POLICY, Span, decode_spans

SPANS = pl.List(
    pl.Struct({"role": pl.String, "column": pl.String, "start": pl.Int64, "length": pl.Int64})
)


@run_table(["rollouts"], large=True)
def messages(t: Tables) -> pl.LazyFrame:
    """The SQL macro `_messages` does the same."""
    span, column = pl.col("span").struct, pl.col("span").struct["column"]
    holder = (
        pl.when(column == "prompt")
        .then("prompt")
        .when(column == "response")
        .then("response")
        .otherwise("earlier_turns")
    )
    return (
        t["rollouts"]
        .drop_nulls("message_spans")
        .with_columns(span=pl.col("message_spans").str.json_decode(SPANS))
        .with_columns(position=pl.int_ranges(pl.col("span").list.len()))
        .explode("span", "position", empty_as_null=False)
        .with_columns(
            role=span["role"],
            in_prompt=column == "prompt",
            chars=span["length"],
            text=holder.str.slice(span["start"], span["length"]),
        )
    )


def add_earlier_turns(rows: pl.DataFrame, calls: pl.DataFrame, parts: Parts) -> pl.DataFrame:
    """Set `earlier_turns` and `message_spans` where the log has a row or an event per turn."""
    last = pl.col("last_row")
    opening = pl.col("row").is_in(rows["prompt_row"].implode())
    used = (pl.col("kept") & pl.col("trainable")) | (pl.col("row") == last)
    calls = calls["row", "last_row", "seq", "kept", "trainable", "response_chars"]
    calls = calls.filter(last.is_in(rows["response_row"].implode()), opening | used).sort("seq")
    turns = calls.select(
        "last_row",
        *(parts.text(name, calls["row"]) for name in ("prompt", "response", "message_spans")),
        "response_chars",
        opens=opening,
        used=used,
        closes=pl.col("row") == last,
    ).rows_by_key("last_row")
    texts, spans = [], []
    for key, earlier, known in rows["response_row", "earlier_turns", "message_spans"].iter_rows():
        if len(turns.get(key, ())) > 1:
            earlier, known = _join_turns(turns[key], events=parts.holds_events)
        texts.append(earlier)
        spans.append(known)
    return rows.with_columns(
        earlier_turns=pl.Series(texts, dtype=pl.String),
        message_spans=pl.Series(spans, dtype=pl.String),
    )


Turn = tuple[str | None, str | None, str | None, int | None, bool, bool, bool]


def _join_turns(turns: list[Turn], *, events: bool) -> tuple[str | None, str]:
    """The text between the first prompt and the last response, and the spans of all messages."""
    texts: list[str] = []
    spans: list[Span] = []
    length, any_text = 0, False
    for prompt, response, logged, chars, opens, used, closes in turns:
        for span in decode_spans(logged) if logged else _make_plain_spans(prompt, response, chars):
            in_prompt = span.column == "prompt"
            if (in_prompt and opens) or (closes and not in_prompt):
                spans.append(span)
            elif used and (events or not in_prompt):
                # An event's prompt holds only what is new. A row's repeats the whole history.
                whole = prompt if in_prompt else response
                heading = f"[{span.role}]\n"
                body = whole[span.start : span.start + span.length] if whole else ""
                texts.append(heading + body)
                spans.append(replace(span, column="earlier_turns", start=length + len(heading)))
                length += len(texts[-1]) + 2
                any_text = any_text or whole is not None
    return "\n\n".join(texts) if any_text else None, msgspec.json.encode(spans).decode()


def _make_plain_spans(
    prompt: str | None, response: str | None, chars: int | None
) -> Iterator[Span]:
    if prompt:
        yield Span("user", "prompt", 0, len(prompt))
    if chars is not None:
        yield Span(POLICY, "response", 0, chars if response is None else len(response))
