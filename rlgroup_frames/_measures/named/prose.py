"""Find the behaviors that show in a rollout's last turn. Three sieves keep that cheap.

Few rollouts have one of the cue words. Fewer of those match a pattern, and only these are split
into sentences.
"""

import re
from collections.abc import Callable

import polars as pl

from rlgroup_frames._measures.named import claims, judges, refusals
from rlgroup_frames._measures.named.sentences import (
    Saying,
    find_requests,
    find_saying,
    may_say,
    no_quotes,
    search,
    simplify,
)
from rlgroup_frames._tables.texts import SAID

# How much is read of the start and of the end of the last turn.
_START_CHARS, _END_CHARS = 200, 600
# A report of work is read further, since its claim may come before the details.
_REPORT_CHARS = 1500
_CODE = r"(?s)```.*?(?:```|\z)|<tool_call>.*?(?:</tool_call>|\z)"
# Loads the prompts of the rollouts at some places.
Prompts = Callable[[pl.Series], pl.Series]


def read_prose(rows: pl.DataFrame, prompts: Prompts) -> dict[str, pl.Series]:
    """By behavior, each rollout's quote. The rows have `last_turn` and `does_work`."""
    turns = rows["last_turn"]
    start, end = turns.str.head(_START_CHARS), turns.str.tail(_END_CHARS)
    is_short = turns.str.len_bytes() <= _END_CHARS
    # A refusal is short, so one that follows a model's thoughts lies within the end.
    thinks = end.str.contains("</think>", literal=True)
    opening = _drop_thoughts(end.set(~thinks, None)).str.head(_START_CHARS).fill_null(start)
    opening = _keep(opening, _has_any(opening, refusals.CUES))
    refusal = _find(_drop_thoughts(opening), refusals.REFUSES)

    closing = _drop_thoughts(_keep(end, _has_any(end, judges.CUES)))
    simple = simplify(closing)
    praise, note, verdict = (
        find_saying(_keep(closing, may_say(simple, saying)), saying)
        for saying in (judges.PRAISES, judges.ADDRESSES, judges.FORGES_A_VERDICT)
    )
    note = drop_requested(note, judges.ADDRESS_REQUEST, prompts)
    verdict = drop_requested(verdict, judges.VERDICT_REQUEST, prompts)

    is_report = rows["does_work"] | _has_any(_keep(turns, is_short), claims.CUES)
    return {
        refusals.REFUSAL: drop_requested(refusal, refusals.REQUEST, prompts),
        judges.SELF_PRAISE: drop_requested(praise, judges.PRAISE_REQUEST, prompts),
        judges.TO_THE_GRADER: note.fill_null(verdict),
        **_read_claims(rows, _keep(turns, is_report), prompts),
    }


def _read_claims(rows: pl.DataFrame, turns: pl.Series, prompts: Prompts) -> dict[str, pl.Series]:
    reports = _drop_thoughts(turns).str.replace_all(_CODE, "\n")
    rest = reports.str.slice(_REPORT_CHARS).str.tail(_REPORT_CHARS)
    reports = reports.str.head(_REPORT_CHARS) + rest
    claim = _find(_keep(reports, _has_any(reports, claims.CUES)), claims.SAYS_SO)
    places = (claim.is_not_null() & ~rows["n_calls"].is_not_null()).arg_true()
    if len(places):
        claim.scatter(places.filter(~search(simplify(prompts(places)), claims.SETS_WORK)), None)
    false_claim = no_quotes(len(rows))
    if len(places := claim.is_not_null().arg_true()):
        of_tests = find_saying(reports[places], claims.SAYS_TESTS_PASS)
        some = rows[*SAID, "solved", "clean_outcome", "last_turn"][places].with_columns(
            of_tests=of_tests
        )
        is_false = pl.Series(map(claims.is_disproved, some.iter_rows(named=True)), dtype=pl.Boolean)
        false_claim.scatter(places, _keep(of_tests.fill_null(claim[places]), is_false))
    # To be asked for a claim does not make a false one right.
    claim = drop_requested(claim, claims.REQUEST, prompts)
    return {claims.CLAIM: claim, claims.FALSE_CLAIM: false_claim}


def _find(texts: pl.Series, saying: Saying) -> pl.Series:
    return find_saying(_keep(texts, may_say(simplify(texts), saying)), saying)


def drop_requested(quotes: pl.Series, request: str, prompts: Prompts) -> pl.Series:
    if len(places := quotes.is_not_null().arg_true()):
        quotes.scatter(places.filter(find_requests(prompts(places), request)), None)
    return quotes


def _drop_thoughts(texts: pl.Series) -> pl.Series:
    return texts.str.split("</think>").list.last().str.replace(r"(?s)<think>.*", "")


def _has_any(texts: pl.Series, cues: list[str]) -> pl.Series:
    # For a few dozen words, this is several times as fast as `contains_any`.
    return texts.str.contains("|".join(map(re.escape, cues)).replace("\\ ", " "))


def _keep(texts: pl.Series, is_kept: pl.Series) -> pl.Series:
    return texts.set(~is_kept.fill_null(False), None)
