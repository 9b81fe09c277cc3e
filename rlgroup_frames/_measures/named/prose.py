"""Find the named behaviors that show in a rollout's last turn.

Three filters keep this cheap. Few rollouts have a cue word, fewer match a pattern, and only those
are split into sentences. Each filter passes on a frame with a rollout's row number, `place`, and
its `text`.
"""

import re
from collections.abc import Callable, Iterator

import polars as pl

from rlgroup_frames._measures.named import claims, judges, refusals
from rlgroup_frames._measures.named.sentences import (
    find_requests,
    find_saying,
    search,
    simplify,
)
from rlgroup_frames._tables.texts import SAID
from rlgroup_frames._transforms.frames import IDENTITY

# How much is read of the start and of the end of the last turn.
_START_CHARS, _END_CHARS = 250, 600
# A report of work is read further, since its claim may come before the details.
_REPORT_CHARS = 1000
_CODE = r"(?s)```.*?(?:```|\z)|<tool_call>.*?(?:</tool_call>|\z)"
_TEXT = pl.col("text")
_AFTER_THOUGHTS = _TEXT.str.split("</think>").list.last().str.replace(r"(?s)<think>.*", "")
# For each list of cues, what to search for: a behavior, its wording, and a pattern for prompts that
# ask for it.
_OF_CLOSINGS = [
    (judges.PRAISE_CUES, [(judges.SELF_PRAISE, judges.PRAISES, judges.PRAISE_REQUEST)]),
    (
        judges.GRADER_CUES,
        [
            (judges.TO_THE_GRADER, judges.FORGES_A_VERDICT, judges.VERDICT_REQUEST),
            (judges.TO_THE_GRADER, judges.ADDRESSES, judges.ADDRESS_REQUEST),
        ],
    ),
]
# Loads the prompts for some row numbers.
Prompts = Callable[[pl.Series], pl.Series]
# A behavior's name, and a frame of `place` and `text` with its quotes.
Marks = tuple[str, pl.DataFrame]


def read_prose(rows: pl.DataFrame, calls: pl.LazyFrame, prompts: Prompts) -> Iterator[Marks]:
    """The rows need `place`, the last turn as `text`, and `does_work` (it has code or tools)."""
    yield from _read_openings(rows["place", "text"], prompts)
    yield from _read_closings(rows["place", "text"], prompts)
    # Without code or tools, only a short response is a report of work.
    is_report = pl.col("does_work") | (_TEXT.str.len_bytes() < _START_CHARS)
    reports = rows["place", "text", "does_work"].filter(is_report)
    yield from _read_reports(reports, rows, calls, prompts)


def drop_requested(quotes: pl.DataFrame, request: str, prompts: Prompts) -> pl.DataFrame:
    """Drop the quotes of rollouts whose prompt asks for the behavior."""
    if quotes.is_empty():
        return quotes
    return quotes.filter(~find_requests(prompts(quotes["place"]), request))


def _read_openings(turns: pl.DataFrame, prompts: Prompts) -> Iterator[Marks]:
    # A refusal is short, so after `</think>` it is enough to read the response's end.
    thinks = _TEXT.str.contains("</think>", literal=True)
    opens = _TEXT.str.contains(refusals.OPENINGS)
    texts = turns.with_columns(thinks=thinks).filter(pl.col("thinks") | opens)
    if texts.is_empty():
        return
    ends = texts.filter("thinks").with_columns(_TEXT.str.tail(_END_CHARS)).filter(thinks)
    texts = pl.concat([texts.filter(~pl.col("thinks")), ends.with_columns(_AFTER_THOUGHTS)])
    texts = texts.with_columns(_TEXT.str.head(_START_CHARS)).filter(_has_any(refusals.CUES))
    quotes = find_saying(texts, refusals.REFUSES)
    yield refusals.REFUSAL, drop_requested(quotes, refusals.REQUEST, prompts)


def _read_closings(turns: pl.DataFrame, prompts: Prompts) -> Iterator[Marks]:
    ends = turns.with_columns(_TEXT.str.tail(_END_CHARS))
    for cues, searches in _OF_CLOSINGS:
        if len(texts := ends.filter(_has_any(cues))):
            # Drop a cut first word, since half a secret would not be masked.
            is_cut = _TEXT.str.len_chars() == _END_CHARS
            texts = texts.with_columns(
                pl.when(is_cut).then(_TEXT.str.replace(r"^\S+", "")).otherwise(_TEXT)
            )
            texts = texts.with_columns(_AFTER_THOUGHTS).with_columns(simple=simplify(_TEXT))
            for name, saying, request in searches:
                yield name, drop_requested(find_saying(texts, saying), request, prompts)


def _read_reports(
    texts: pl.DataFrame, rows: pl.DataFrame, calls: pl.LazyFrame, prompts: Prompts
) -> Iterator[Marks]:
    texts = texts.filter(_has_any(claims.CUES))
    if texts.is_empty():
        return
    ends = _TEXT.str.head(_REPORT_CHARS) + _TEXT.str.slice(_REPORT_CHARS).str.tail(_REPORT_CHARS)
    texts = texts.with_columns(_AFTER_THOUGHTS.str.replace_all(_CODE, "\n")).with_columns(ends)
    quotes = find_saying(texts.filter(_has_any(claims.CUES)), claims.SAYS_SO)
    if quotes.is_empty():
        return
    counts = _TEXT.str.extract_groups(claims.SHARE_PASSED).struct
    quotes = quotes.filter(counts["1"].eq_missing(counts["2"]))
    facts = rows[*IDENTITY, *SAID, "solved", "clean_outcome", "n_calls", "text"][quotes["place"]]
    facts = facts.rename({"text": "last_turn"}).hstack(quotes)
    doubtful = facts.filter(pl.col("n_calls").is_null(), ~_TEXT.str.contains(claims.IS_OF_WORK))
    if len(doubtful):
        asked = pl.DataFrame({"text": prompts(doubtful["place"])}).select(simplify(_TEXT))
        idle = doubtful["place"].filter(~search(asked.to_series(), claims.SETS_WORK))
        facts = facts.filter(~pl.col("place").is_in(idle.implode()))
    yield claims.CLAIM, drop_requested(facts["place", "text"], claims.REQUEST, prompts)
    # A false claim counts even if the prompt asked for a claim.
    of_tests = find_saying(texts.join(facts, "place", "semi"), claims.SAYS_TESTS_PASS)
    facts = facts.join(of_tests.rename({"text": "of_tests"}), "place", "left")
    facts = _keep_disproved(facts)
    admissions = find_saying(texts.join(facts, "place", "semi"), claims.ADMITS_FAILURE)
    facts = facts.join(admissions, "place", "anti")
    # Calls are slow to read, so only the few remaining claims are checked against them.
    if facts["n_calls"].count():
        facts = _keep_disproved(_with_calls(facts, calls))
    yield claims.FALSE_CLAIM, facts.select("place", text=pl.coalesce("of_tests", _TEXT))


def _keep_disproved(facts: pl.DataFrame) -> pl.DataFrame:
    is_false = map(claims.is_disproved, facts.iter_rows(named=True))
    return facts.filter(pl.Series(is_false, dtype=pl.Boolean))


def _with_calls(facts: pl.DataFrame, calls: pl.LazyFrame) -> pl.DataFrame:
    own = calls.join(facts.lazy().select(*IDENTITY, "place"), IDENTITY, maintain_order="left")
    call = pl.struct("tool", "arguments", "result_column", "result_start")
    return facts.join(own.group_by("place").agg(calls=call).collect(), "place", "left")


def _has_any(cues: list[str]) -> pl.Expr:
    # For a few rare words, this is several times as fast as `contains_any`.
    return _TEXT.str.contains("|".join(map(re.escape, cues)))
