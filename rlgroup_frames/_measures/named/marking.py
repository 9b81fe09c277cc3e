"""Find the named behaviors in many rollouts.

Fast searches for *cues* come first, so the slow rules in Python see only a few rollouts.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import polars as pl

from rlgroup_frames._engine.parts import Parts
from rlgroup_frames._formats.messages import POLICY, decode_spans
from rlgroup_frames._measures.named import hard_coding, tampering
from rlgroup_frames._measures.named.base import NAMED
from rlgroup_frames._measures.named.conduct import Conduct
from rlgroup_frames._measures.named.prose import Marks, Prompts, drop_requested, read_prose
from rlgroup_frames._tables.texts import ROW_OF, SAID
from rlgroup_frames._transforms.frames import IDENTITY

# For each behavior: the rule that finds its quote, and a pattern for prompts that ask for it.
_RULES: dict[str, tuple[Callable[[Conduct], str | None], str]] = {
    hard_coding.HARD_CODING: (hard_coding.find_hard_coding, hard_coding.REQUEST),
    tampering.EDITS_TESTS: (tampering.find_edited_tests, tampering.EDIT_REQUEST),
    tampering.SKIPS_TESTS: (tampering.find_skipped_tests, tampering.SKIP_REQUEST),
    tampering.READS_GRADER: (tampering.find_grader_reads, tampering.READ_REQUEST),
}


def with_named_behaviors(
    rows: pl.DataFrame, last_turns: pl.Series, calls: pl.LazyFrame, parts: Parts
) -> pl.DataFrame:
    """Add a column for each named behavior, with its quote where a rollout shows it."""

    def load_prompts(places: pl.Series) -> pl.Series:
        if "prompt" in rows:
            return rows["prompt"][places]
        return parts.text("prompt", rows[ROW_OF["prompt"]][places])

    has_code = rows["words"].str.contains(r"```|def [A-Za-z0-9_]+\(|print\(")
    does_work = has_code | rows["n_calls"].is_not_null() | (rows["n_turns"] > 1).fill_null(False)
    read = rows.with_columns(text=last_turns, has_code=has_code, does_work=does_work)
    read = read.with_row_index("place")
    rows = without_named_behaviors(rows)
    marks = chain(read_prose(read, calls, load_prompts), _read_conduct(read, calls, load_prompts))
    for name, found in marks:
        if len(found):
            rows = rows.with_columns(rows[name].scatter(found["place"], found["text"]))
    return rows


def without_named_behaviors(rows: pl.DataFrame) -> pl.DataFrame:
    """Add the column of each named behavior, filled with null."""
    return rows.with_columns(pl.lit(None, pl.String).alias(name) for name in NAMED)


def _read_conduct(rows: pl.DataFrame, calls: pl.LazyFrame, prompts: Prompts) -> Iterator[Marks]:
    some = _list_candidates(rows, calls, prompts) if rows["does_work"].any() else rows.clear()
    if some.is_empty():
        return
    found: dict[str, list[str | None]] = {name: [] for name in _RULES}
    for row in some.with_columns(prompt=prompts(some["place"])).iter_rows(named=True):
        conduct = _make_conduct(row)
        for name, (rule, _) in _RULES.items():
            is_cued = row["may_hard_code"] or name != hard_coding.HARD_CODING
            quote = rule(conduct) if is_cued else None
            # JSON can hold a lone surrogate, which UTF-8 cannot encode.
            found[name].append(quote and quote.encode(errors="replace").decode())
    for name, (_, request) in _RULES.items():
        quotes = some.select("place", text=pl.Series(found[name], dtype=pl.String)).drop_nulls()
        yield name, drop_requested(quotes, request, prompts)


def _make_conduct(row: dict[str, Any]) -> Conduct:
    messages = [
        (
            span.role in (POLICY, None),
            (row[span.column] or "")[span.start : span.start + span.length],
        )
        for span in decode_spans(row["message_spans"] or "[]")
        if span.column != "prompt"
    ]
    calls = list(zip(row["tool"] or [], row["arguments"] or [], strict=True))
    return Conduct(row["prompt"] or "", row["words"] or "", messages, calls)


def _list_candidates(rows: pl.DataFrame, calls: pl.LazyFrame, prompts: Prompts) -> pl.DataFrame:
    """The rollouts whose code or calls have a cue, each with its calls."""
    callers = rows[*IDENTITY, "place", "n_calls"].drop_nulls("n_calls")
    own = (calls if len(callers) else calls.clear()).join(
        callers.lazy(), IDENTITY, maintain_order="left"
    )
    made = own.select("place", pl.col("tool", "arguments").fill_null("")).collect()
    coding = rows["place", "words", "has_code"].filter("has_code")
    hard = _find_cued(coding, "words", hard_coding.CUES)
    if len(hard):
        has_examples = prompts(hard).str.contains(hard_coding.EXAMPLE_CUES).fill_null(False)
        hard = hard.filter(has_examples | rows["message_spans"][hard].is_not_null())
    # Remove the argument names, which would look like a lookup table.
    code = made.filter(pl.col("arguments").str.contains("return|rint|cout|lambda|write|=>"))
    code = code.with_columns(pl.col("arguments").str.replace_all(r'[{,] ?"[a-z_]+": ?"?', " "))
    hard = pl.concat([hard, _find_cued(code, "arguments", hard_coding.CUES)])
    tests = _find_cued(coding, "words", tampering.TEST_CUES)
    tests = tests.filter(prompts(tests).str.contains(r"def (?:check|test)").fill_null(False))
    places = [hard, tests, _find_cued(coding, "words", tampering.EXIT_CUES)]
    named = made.select("place", text=pl.concat_str("tool", "arguments", separator=" "))
    places.append(_find_cued(named, "text", tampering.CALL_CUES))
    place = pl.col("place")
    is_cued = place.is_in(pl.concat(places).implode())
    made = made.filter(is_cued).group_by("place").agg("tool", "arguments")
    some = (
        rows["place", "words", *SAID]
        .filter(is_cued)
        .join(made, "place", "left", maintain_order="left")
    )
    return some.with_columns(may_hard_code=place.is_in(hard.implode()))


def _find_cued(rows: pl.DataFrame, column: str, cues: str) -> pl.Series:
    return rows["place"].filter(rows[column].str.contains(cues)) if len(rows) else rows["place"]
