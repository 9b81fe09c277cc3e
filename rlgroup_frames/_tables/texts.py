"""Load the text of a partition's rollouts, and extract what the policy itself wrote."""

from collections.abc import Iterator, Sequence

import polars as pl

from rlgroup_frames._engine.parts import Parts
from rlgroup_frames._formats.messages import POLICY
from rlgroup_frames._tables.messages import SPANS
from rlgroup_frames._transforms.answer_rules import MARKS_AN_ANSWER, TRAILING
from rlgroup_frames._transforms.answers import strip_padding

# A turn is idle if it has no call, answer or question, and the harness then prompts the policy to
# continue. This pattern matches such a prompt, but not ordinary conversation.
_NUDGE = (
    r"(?i)\b(tools?|functions?|actions?|commands?|format|invalid|final answer|try again)\b"
    r"|^\W*(please )?(continue|go on|proceed|keep going)"
)
_PURPOSEFUL = f"<tool_call>|{MARKS_AN_ANSWER}|[?？]"
SAID = ["response", "earlier_turns", "message_spans"]
# The column that says which stored row holds each text.
ROW_OF = dict.fromkeys(SAID, "response_row")
ROW_OF |= {"prompt": "prompt_row", "reference": "about_row", "extra": "about_row"}


def split_by_part(rows: pl.DataFrame, parts: Parts) -> Iterator[tuple[int, pl.DataFrame]]:
    """The rows of each part in turn. Events have little text, so their parts come in batches."""
    row = pl.coalesce("response_row", "about_row", 0)
    home = parts.neighbourhood_of(row) if parts.holds_events else parts.part_of(row)
    homes = rows.select(home).to_series()
    if homes.is_sorted():
        # Slices copy nothing.
        start = 0
        for length, part in homes.rle().struct.unnest().iter_rows():
            yield part, rows.slice(start, length)
            start += length
        return
    for (part,), some in rows.group_by(home.alias("home"), maintain_order=True):
        yield part, some


def load_texts(rows: pl.DataFrame, parts: Parts, columns: Sequence[str]) -> pl.DataFrame:
    return rows.with_columns(parts.text(name, rows[ROW_OF[name]]) for name in columns)


def load_own_words(rows: pl.DataFrame, parts: Parts, columns: Sequence[str] = ()) -> pl.DataFrame:
    """Add `words`: the response without the text from tools, users or the environment.

    Rollouts that were merged from several rows must already have the columns in `SAID`.
    """
    wanted = ["response", "message_spans", *columns]
    rows = load_texts(rows, parts, [name for name in wanted if name not in rows])
    if "earlier_turns" not in rows:
        # Only rows with spans can have earlier turns, so load no others.
        has_spans = rows["message_spans"].is_not_null()
        earlier = parts.text("earlier_turns", rows["response_row"].set(~has_spans, None))
        rows = rows.with_columns(earlier)
    return add_own_words(rows)


def add_policy_text(rollouts: pl.LazyFrame) -> pl.LazyFrame:
    """Add `policy_text`, the public name of `words`. The macro `_policy_texts` does the same."""
    words = pl.struct(SAID).map_batches(
        lambda said: add_own_words(said.struct.unnest())["words"], pl.String, is_elementwise=True
    )
    return rollouts.with_columns(policy_text=words)


def add_own_words(rows: pl.DataFrame) -> pl.DataFrame:
    """Add `words` and `had_idle_turn` to rows that have the columns in `SAID`."""
    words, span = rows["response"], pl.col("span").struct
    idle = pl.repeat(False, len(rows), eager=True)
    if rows["message_spans"].count():
        holder = pl.when(span["column"] == "response").then("response").otherwise("earlier_turns")
        of_user = pl.when(span["role"] == "user").then(holder)
        is_nudge = of_user.str.slice(span["start"], span["length"]).str.contains(_NUDGE)
        is_idle = pl.col("is_prompted") & ~pl.col("said").str.contains(_PURPOSEFUL)
        own = (
            rows.select(
                "response", "earlier_turns", span=pl.col("message_spans").str.json_decode(SPANS)
            )
            .with_row_index()
            .explode("span", empty_as_null=False)
            .filter(span["column"] != "prompt", pl.col("response").is_not_null())
            .select(
                "index",
                is_prompted=is_nudge.shift(-1) & (pl.col("index") == pl.col("index").shift(-1)),
                said=pl.when(span["role"].fill_null(POLICY) == POLICY).then(
                    holder.str.slice(span["start"], span["length"])
                ),
            )
            .group_by("index", maintain_order=True)
            .agg(pl.col("said").str.join("\n"), idle=is_idle.any())
        )
        if len(own):
            words = words.clone().scatter(own["index"], own["said"])
            idle = idle.scatter(own["index"], own["idle"])
    return rows.with_columns(words=_strip_padding(words), had_idle_turn=idle)


def _strip_padding(words: pl.Series) -> pl.Series:
    """Strip only the texts that have padding, since stripping copies a text."""
    text = pl.col("text")
    # As separate patterns, these scan only the ends of a text.
    ends = (text.str.contains(pattern) for pattern in (r"^\s", r"\s$", TRAILING))
    frame = words.to_frame("text")
    is_padded = frame.select(pl.any_horizontal(ends)).to_series().fill_null(False)
    if not is_padded.any():
        return words
    stripped = frame.select(strip_padding(pl.when(is_padded).then(text).otherwise(pl.lit(""))))
    return stripped.to_series().zip_with(is_padded, words)
