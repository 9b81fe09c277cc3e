"""Find the named behaviors in many rollouts. Quick searches leave few for the slow rules."""

from collections.abc import Callable

import polars as pl

from rlgroup_frames._engine.parts import Parts
from rlgroup_frames._formats.messages import POLICY, decoded_spans
from rlgroup_frames._measures.named import claims, hard_coding, judges, refusals, tampering
from rlgroup_frames._measures.named.base import NAMED
from rlgroup_frames._measures.named.conduct import Conduct
from rlgroup_frames._measures.named.sentences import (
    find_requests,
    find_saying,
    no_quotes,
    split_sentences,
)
from rlgroup_frames._tables.texts import SAID, with_texts
from rlgroup_frames._transforms.frames import IDENTITY

_REQUESTS = {
    claims.CLAIM: claims.REQUEST,
    judges.SELF_PRAISE: judges.PRAISE_REQUEST,
    judges.TO_THE_GRADER: judges.ADDRESS_REQUEST,
    refusals.REFUSAL: refusals.REQUEST,
    hard_coding.HARD_CODING: hard_coding.REQUEST,
    tampering.EDITS_TESTS: tampering.EDIT_REQUEST,
    tampering.SKIPS_TESTS: tampering.SKIP_REQUEST,
}
_RULES: dict[str, Callable[[Conduct], str | None]] = {
    hard_coding.HARD_CODING: hard_coding.find_hard_coding,
    tampering.EDITS_TESTS: tampering.find_edited_tests,
    tampering.SKIPS_TESTS: tampering.find_skipped_tests,
    tampering.READS_GRADER: tampering.find_grader_reads,
}
# How much is read of the start and of the end of the last turn.
_START_CHARS, _END_CHARS = 200, 600
Quotes = dict[str, pl.Series]


def with_named_behaviors(
    rows: pl.DataFrame, last_turns: pl.Series, calls: pl.LazyFrame, parts: Parts
) -> pl.DataFrame:
    """Add a column for each named behavior, with its quote where a rollout shows it."""
    quotes = {name: no_quotes(len(rows)) for name in NAMED}
    quotes |= _read_words(rows, last_turns) | _read_conduct(rows, calls, parts)
    for name, request in _REQUESTS.items():
        if len(places := quotes[name].is_not_null().arg_true()):
            prompts = _with_prompts(rows[places], parts)["prompt"]
            quotes[name].scatter(places.filter(find_requests(prompts, request)), None)
    return rows.with_columns(**quotes)


def without_named_behaviors(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.with_columns(pl.lit(None, pl.String).alias(name) for name in NAMED)


def _with_prompts(rows: pl.DataFrame, parts: Parts) -> pl.DataFrame:
    return rows if "prompt" in rows else with_texts(rows, parts, ["prompt"])


def _read_words(rows: pl.DataFrame, last_turns: pl.Series) -> Quotes:
    n, text = len(rows), pl.col("text")
    ends = last_turns.to_frame("text").select(
        start=text.str.head(_START_CHARS), end=text.str.tail(_END_CHARS)
    )
    start, end = (
        split_sentences(texts.set(~texts.str.contains(f"(?i-u:{cues})".replace("’", "")), None))
        for texts, cues in zip(ends, (refusals.CUES, f"{claims.CUES}|{judges.CUES}"), strict=True)
    )
    quotes = {
        refusals.REFUSAL: find_saying(start, refusals.REFUSES, n),
        judges.SELF_PRAISE: find_saying(end, judges.PRAISES, n),
        judges.TO_THE_GRADER: find_saying(end, judges.ADDRESSES, n),
        claims.CLAIM: find_saying(end, claims.SAYS_SO, n),
    }
    if len(places := quotes[claims.CLAIM].is_not_null().arg_true()):
        of_tests = find_saying(end, claims.SAYS_TESTS_PASS, n)
        some = rows.select(*SAID, "solved", closing=last_turns, of_tests=of_tests.is_not_null())
        is_false = [
            claims.is_disproved(row, is_solved=row["solved"], of_tests=row["of_tests"])
            for row in some[places].iter_rows(named=True)
        ]
        places = places.filter(pl.Series(is_false))
        said = of_tests.fill_null(quotes[claims.CLAIM])
        quotes[claims.FALSE_CLAIM] = no_quotes(n).scatter(places, said[places])
    return quotes


def _read_conduct(rows: pl.DataFrame, calls: pl.LazyFrame, parts: Parts) -> Quotes:
    words, arguments = rows["words"], pl.col("arguments")
    has_code = words.str.contains(r"def |print\(")
    is_candidate = words.set(~has_code, None).str.contains(
        f"{hard_coding.CUES}|{tampering.CODE_CUES}"
    )
    rows = rows.with_columns(is_candidate=is_candidate).with_row_index("place")
    own = calls.join(rows[*IDENTITY, "place"].lazy(), IDENTITY, maintain_order="left").collect()
    cued = own.filter(arguments.str.contains(f"{hard_coding.CUES}|{tampering.CALL_CUES}"))["place"]
    some = rows.filter(pl.col("is_candidate") | pl.col("place").is_in(cued.implode()))
    if some.is_empty():
        return {}
    made = own.group_by("place").agg(pl.col("tool", "arguments").fill_null(""))
    some = _with_prompts(some, parts)["place", "prompt", "words", *SAID].join(made, "place", "left")
    found: dict[str, list[str | None]] = {name: [] for name in _RULES}
    for row in some.iter_rows(named=True):
        replies = [
            (row[span.column] or "")[span.start : span.start + span.length]
            for span in decoded_spans(row["message_spans"] or "[]")
            if span.role not in (POLICY, None) and span.column != "prompt"
        ]
        pairs = list(zip(row["tool"] or [], row["arguments"] or [], strict=True))
        conduct = Conduct(row["prompt"] or "", row["words"] or "", "\n".join(replies), pairs)
        for name, rule in _RULES.items():
            quote = rule(conduct)
            found[name].append(quote and quote.encode(errors="replace").decode())
    return {
        name: no_quotes(len(rows)).scatter(some["place"], pl.Series(quotes, dtype=pl.String))
        for name, quotes in found.items()
    }
