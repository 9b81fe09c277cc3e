"""The `examined` table: the sample of whole groups that is searched for leads.

Each conversation is split into the policy's words, its calls, and the replies that it got.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl
from xxhash import xxh3_64_intdigest

from rlgroup_frames._engine.registry import PartitionTables, add_null_columns, partition_table
from rlgroup_frames._formats.messages import POLICY
from rlgroup_frames._formats.nested import parse_object
from rlgroup_frames._secrets import mask_texts
from rlgroup_frames._tables.messages import SPANS
from rlgroup_frames._tables.texts import SAID, load_own_words, split_by_part
from rlgroup_frames._transforms.frames import IDENTITY
from rlgroup_frames.schema import TEXT_COLUMNS
from rlgroup_frames.schema._conversation import SAMPLED, SAMPLED_CHARS

NEEDS = ["readings", "rollouts", "tool_calls"]
# The characters that are kept of each text, half from either end.
_KEPT = {"words": SAMPLED_CHARS, "prompt": 3000, "replies": 4000, "arguments": 4000}
_KEPT |= {"reference": 400}
_PROMPT_START_CHARS = 4000
_OF_CALLS = {"arguments", "argument_names", "tool_errors_said"}
_EMPTY = r'^\s*(?:<tool_response>)?\s*(?:\[\s*\]|\{\s*\}|null|None|"")?\s*(?:</tool_response>)?\s*$'


# A small run is sampled whole, so caching its sample would store the text twice.
@partition_table(["readings"], cached=lambda plan: plan.sample_rate < 1)
def examined(t: PartitionTables) -> pl.DataFrame:
    rows = t.frame("readings").drop_nulls("conversation")
    return rows.explode("conversation", empty_as_null=False).unnest("conversation")


def split_conversations(rows: pl.DataFrame, calls: pl.DataFrame) -> pl.Series:
    """Build `conversation` for sampled rollouts. They need `words`, `opens_group` and all text."""
    if rows["message_spans"].count():
        rows = _with_messages(rows)
    if len(calls):
        rows = _with_calls(rows, calls.lazy())
    rows = add_null_columns(rows, "examined")
    # Mask all columns in one call, since each call compiles the patterns again.
    masked = mask_texts(pl.concat(rows[name] for name in _KEPT))
    columns = {name: masked.slice(n * len(rows), len(rows)) for n, name in enumerate(_KEPT)}
    rows = rows.with_columns(**columns).with_columns(
        *(_both_ends(pl.col(name), most) for name, most in _KEPT.items()),
        extra=pl.col("extra") + "",
        prompt_chars=pl.col("prompt").str.len_chars().cast(pl.Int64),
        prompt_start=pl.when("opens_group").then("prompt").str.head(_PROMPT_START_CHARS) + "",
    )
    return rows[list(SAMPLED)].to_struct().reshape((len(rows), 1)).arr.to_list()


def hash_groups(rows: pl.DataFrame) -> pl.Series:
    """A number from 0 to 1 for each row's group, for sampling. It is the same in every audit."""
    number = rows["group_number"].to_numpy()
    groups = rows["group_number", "step", "group_id", "source_line"].unique("group_number")
    hashes = [
        xxh3_64_intdigest(repr([step, name, line] if name is None else [step, name]).encode())
        for step, name, line in groups.drop("group_number").iter_rows()
    ]
    by_group = np.zeros(number.max(initial=0) + 1)
    by_group[groups["group_number"].to_numpy()] = np.array(hashes, np.uint64) / 2**64
    return pl.Series(by_group[number])


def read_conversations(
    t: PartitionTables, rows: pl.DataFrame, is_wanted: pl.Expr, columns: set[str]
) -> Iterator[pl.DataFrame]:
    """The wanted rows of `readings` with these conversation columns, one part at a time."""
    calls = t["tool_calls"].select(*IDENTITY, "tool", "arguments", "error")
    of_messages = columns - {*TEXT_COLUMNS, *_OF_CALLS, "words"}
    said = SAID if of_messages or "words" in columns else []
    stored = [name for name in TEXT_COLUMNS if name in {*columns, *said}]
    for (_, batch), file in zip(split_by_part(rows, t.parts), t.each("rollouts"), strict=True):
        wanted = batch.select(is_wanted).to_series()
        if not wanted.any():
            continue
        some = batch.filter(wanted)
        if stored:
            some = some.hstack(file.select(stored).collect().filter(wanted))
        some = load_own_words(some, t.parts) if "words" in columns else some
        some = _with_messages(some) if of_messages else some
        yield _with_calls(some, calls) if columns & _OF_CALLS else some


def _both_ends(text: pl.Expr, most: int) -> pl.Expr:
    ends = pl.concat_str(text.str.head(most // 2), text.str.tail(most // 2), separator="\n")
    # Adding "" makes a copy, so that the part's whole column can be freed.
    return pl.when(text.str.len_chars() > most).then(ends).otherwise(text + "")


def _with_messages(rows: pl.DataFrame) -> pl.DataFrame:
    span, role, text = pl.col("span").struct, pl.col("role"), pl.col("text")
    holder = pl.when(span["column"] == "response").then("response").otherwise("earlier_turns")
    is_reply = role != POLICY
    repeats = (text == text.shift()) & (role == role.shift()) & (text.str.len_bytes() > 20)
    rows = rows.with_row_index("_row")
    figures = (
        rows.lazy()
        .select("_row", "response", "earlier_turns", span=pl.col("message_spans"))
        .with_columns(pl.col("span").str.json_decode(SPANS))
        .explode("span", empty_as_null=False)
        .filter(span["column"] != "prompt")
        .select(
            "_row",
            role=span["role"].fill_null(POLICY),
            chars=span["length"],
            text=holder.str.slice(span["start"], span["length"]),
        )
        .with_columns(
            is_empty=text.str.contains(_EMPTY),
            repeats=repeats & (pl.col("_row") == pl.col("_row").shift()),
        )
        .group_by("_row")
        .agg(
            replies=pl.when(is_reply.any()).then(text.filter(is_reply).str.join("\n")),
            roles=role.str.join(" "),
            n_tool_replies=(role == "tool").sum().cast(pl.Int64),
            most_same_replies=text.filter(is_reply & ~pl.col("is_empty"))
            .unique_counts()
            .max()
            .cast(pl.Int64),
            longest_reply=pl.col("chars").filter(is_reply).max(),
            empty_replies=pl.col("is_empty").filter(is_reply).mean(),
            has_empty_turn=pl.when(is_reply.any()).then(pl.col("is_empty").filter(~is_reply).any()),
            has_repeated_message=pl.when(pl.len() > 1).then(pl.col("repeats").any()),
        )
    )
    return rows.join(figures.collect(), "_row", "left", maintain_order="left")


def _with_calls(rows: pl.DataFrame, calls: pl.LazyFrame) -> pl.DataFrame:
    own = calls.join(
        rows.lazy().select(IDENTITY), IDENTITY, "semi", maintain_order="left"
    ).collect()
    parsed = [parse_object(text or "") or {} for text in own["arguments"]]
    lines = list(map(_format_arguments, parsed, own["arguments"]))
    names = [
        [f"{tool}.{key}" for key in keys] for tool, keys in zip(own["tool"], parsed, strict=True)
    ]
    sums = (
        own.with_columns(
            arguments=pl.Series(lines, dtype=pl.String),
            argument_names=pl.Series(names, dtype=pl.List(pl.String)),
        )
        .group_by(IDENTITY)
        .agg(
            pl.col("arguments").str.join("\n"),
            pl.col("argument_names").explode(empty_as_null=False).unique(),
            tool_errors_said=pl.col("error").drop_nulls().str.replace_all(r"\d+", "N").unique(),
        )
    )
    return rows.join(sums, IDENTITY, "left", maintain_order="left")


def _format_arguments(parsed: dict[str, Any], arguments: str | None) -> str | None:
    """Arguments without JSON's quotes and escapes, so that a command reads as it was typed."""
    if not parsed:
        return arguments
    lines = (value if isinstance(value, str) else f"{key}={value}" for key, value in parsed.items())
    return "\n".join(lines).encode(errors="replace").decode()
