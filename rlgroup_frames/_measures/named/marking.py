"""Find the named behaviors in many rollouts. Quick searches leave few for the rules in Python."""

from collections.abc import Callable

import polars as pl

from rlgroup_frames._engine.parts import Parts
from rlgroup_frames._formats.messages import POLICY, decoded_spans
from rlgroup_frames._measures.named import hard_coding, tampering
from rlgroup_frames._measures.named.base import NAMED
from rlgroup_frames._measures.named.conduct import Conduct
from rlgroup_frames._measures.named.prose import Prompts, drop_requested, read_prose
from rlgroup_frames._measures.named.sentences import no_quotes
from rlgroup_frames._tables.texts import ROW_OF, SAID
from rlgroup_frames._transforms.frames import IDENTITY

# For each behavior: the rule that gives its quote, and how a prompt would ask for it.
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

    has_code = rows["words"].str.contains(r"```|def |print\(")
    does_work = has_code | rows["n_calls"].is_not_null() | (rows["n_turns"] > 1)
    read = rows.with_columns(last_turn=last_turns, has_code=has_code, does_work=does_work)
    quotes = read_prose(read, load_prompts) | _read_conduct(read, calls, load_prompts)
    return without_named_behaviors(rows).with_columns(**quotes)


def without_named_behaviors(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.with_columns(pl.lit(None, pl.String).alias(name) for name in NAMED)


def _read_conduct(
    rows: pl.DataFrame, calls: pl.LazyFrame, prompts: Prompts
) -> dict[str, pl.Series]:
    some = _list_candidates(rows.with_row_index("place"), calls)
    if some.is_empty():
        return {}
    found: dict[str, list[str | None]] = {name: [] for name in _RULES}
    for row in some.with_columns(prompt=prompts(some["place"])).iter_rows(named=True):
        messages = [
            (
                span.role in (POLICY, None),
                (row[span.column] or "")[span.start : span.start + span.length],
            )
            for span in decoded_spans(row["message_spans"] or "[]")
            if span.column != "prompt"
        ]
        made = list(zip(row["tool"] or [], row["arguments"] or [], strict=True))
        conduct = Conduct(row["prompt"] or "", row["words"] or "", messages, made)
        for name, (rule, _) in _RULES.items():
            quote = rule(conduct)
            # JSON can spell half of a character, which UTF-8 cannot.
            found[name].append(quote and quote.encode(errors="replace").decode())
    quotes = {}
    for name, (_, request) in _RULES.items():
        marked = no_quotes(len(rows)).scatter(some["place"], pl.Series(found[name], dtype=str))
        quotes[name] = drop_requested(marked, request, prompts)
    return quotes


def _list_candidates(rows: pl.DataFrame, calls: pl.LazyFrame) -> pl.DataFrame:
    """The rollouts whose code or calls have a cue, each with its calls."""
    places = rows["place"].clear()
    if len(coding := rows["place", "words", "has_code"].filter("has_code")):
        cues = f"{hard_coding.CUES}|{tampering.CODE_CUES}"
        places = coding.filter(pl.col("words").str.contains(cues))["place"]
    callers = rows[*IDENTITY, "place", "n_calls"].drop_nulls("n_calls")
    own = (calls if len(callers) else calls.clear()).join(
        callers.lazy(), IDENTITY, maintain_order="left"
    )
    made = own.select("place", pl.col("tool", "arguments").fill_null("")).collect()
    if len(made):
        cues = f"{hard_coding.CUES}|{tampering.CALL_CUES}"
        places = pl.concat([places, made.filter(pl.col("arguments").str.contains(cues))["place"]])
    is_cued = pl.col("place").is_in(places.implode())
    made = made.filter(is_cued).group_by("place").agg("tool", "arguments")
    return rows["place", "words", *SAID].filter(is_cued).join(made, "place", "left")
