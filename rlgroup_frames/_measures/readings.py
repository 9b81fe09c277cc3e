"""The `readings` table: the one pass over a partition's text.

It computes everything that later tables need from the text, one batch of rollouts at a time.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from threading import Semaphore

import polars as pl
from xxhash import xxh3_64_intdigest

from rlgroup_frames._engine.registry import (
    PartitionTables,
    add_null_columns,
    empty,
    partition_table,
    select_declared,
)
from rlgroup_frames._measures.base import list_cheap_measures
from rlgroup_frames._measures.facts.logprobs import with_mismatch
from rlgroup_frames._measures.named.marking import with_named_behaviors, without_named_behaviors
from rlgroup_frames._measures.search.examined import hash_groups, split_conversations
from rlgroup_frames._measures.text.pushes import NO_ANSWER, RIGHT, WRONG
from rlgroup_frames._secrets import mask_texts
from rlgroup_frames._tables.answers import add_answers
from rlgroup_frames._tables.grading import LOGGED
from rlgroup_frames._tables.groups import has_failed
from rlgroup_frames._tables.length_cap import reaches_cap
from rlgroup_frames._tables.text import degenerate
from rlgroup_frames._tables.texts import ROW_OF, load_own_words, load_texts, split_by_part
from rlgroup_frames._tables.tools import add_tool_use
from rlgroup_frames._transforms.frames import IDENTITY
from rlgroup_frames.schema import TEXT_COLUMNS
from rlgroup_frames.schema._quirks import Quirk

_OPENING_CHARS, _QUOTED_CHARS = 600, 200
# Each thread holds one batch of text in memory.
_MOST_THREADS = 2
# Partitions may be read in parallel too. More batches at once than cores would only use memory.
_CORES = Semaphore(pl.thread_pool_size())
_WANTS_A_NUMBER = pl.col("reference").str.strip_chars().str.contains(r"^[0-9]{1,9}$")


@partition_table(["replayed", "calls", "rollouts", "tool_calls", "rollout_mismatch"], version=9)
def readings(t: PartitionTables) -> pl.DataFrame:
    plan = t.plan
    rows = t.frame("replayed")
    if rows.is_empty():
        return empty("readings")
    number = pl.col("group_number")
    rows = with_mismatch(rows, t).with_columns(
        run_has_calls=plan.has_calls, draw=hash_groups(rows), opens_group=number.is_first_distinct()
    )
    if plan.gradings:
        rows = rows.with_columns(in_sampled_step=_choose_steps(rows, plan.sample_rate))
        rows = add_tool_use(rows, t["tool_calls"])
    is_sampled = pl.col("draw") < plan.sample_rate
    calls = t["tool_calls"].select(
        *IDENTITY, "tool", "arguments", "error", "result_column", "result_start"
    )
    sampled = rows.lazy().filter(is_sampled).select(IDENTITY)
    sampled_calls = calls.join(sampled, IDENTITY, "semi", maintain_order="left").collect()

    def read(batch: tuple[pl.DataFrame, pl.LazyFrame | None]) -> pl.DataFrame:
        some, file = batch
        with _CORES:
            if file is not None:
                some = some.hstack(file.select(TEXT_COLUMNS).collect())
            some = _read(some, calls, t) if plan.gradings else _read_no_text(some, t)
            some = select_declared(_with_conversations(some, sampled_calls, t), "readings")
            t.parts.forget_text()
        return some

    # Polars uses one core for a column of text, and releases the GIL meanwhile.
    with ThreadPoolExecutor(min(_MOST_THREADS, pl.thread_pool_size())) as pool:
        frames = list(pool.map(read, _list_batches(rows, t)))
    return pl.concat(frames)


def _list_batches(
    rows: pl.DataFrame, t: PartitionTables
) -> Iterator[tuple[pl.DataFrame, pl.LazyFrame | None]]:
    """The batches of rows. A batch comes with a file if its text is not in the stored parts."""
    batches = split_by_part(rows, t.parts)
    if len(t.frame("calls")) or Quirk.NO_TOTAL_REWARD in t.parts.partition.quirks:
        # `rollouts` merged turns or moved fields, and wrote a file for each part.
        yield from zip((some for _, some in batches), t.each("rollouts"), strict=True)
    elif t.parts.holds_events:
        yield from ((some, None) for _, some in batches)
    else:
        # A batch costs dozens of queries, so small parts are read together.
        for _, near in groupby(batches, lambda batch: t.parts.neighbourhoods[batch[0]]):
            yield pl.concat(some for _, some in near), None


def _with_conversations(
    rows: pl.DataFrame, calls: pl.DataFrame, t: PartitionTables
) -> pl.DataFrame:
    is_sampled = rows["draw"] < t.plan.sample_rate
    if not is_sampled.any():
        return rows
    at_hand = [name for name in ("words", *TEXT_COLUMNS) if name in rows]
    some = rows[*IDENTITY, "opens_group", *set(ROW_OF.values()), *at_hand].filter(is_sampled)
    some = load_texts(some, t.parts, [name for name in TEXT_COLUMNS if name not in some])
    if not t.plan.gradings:
        some = load_own_words(some, t.parts)
    places = (is_sampled.cum_sum().cast(pl.Int64) - 1).set(~is_sampled, None)
    return rows.with_columns(conversation=split_conversations(some, calls).gather(places))


def _read_no_text(rows: pl.DataFrame, t: PartitionTables) -> pl.DataFrame:
    rows = add_null_columns(_with_clean_outcome(rows, t, pl.lit(False)), "readings")
    rows = without_named_behaviors(rows)
    return _with_measures(rows.with_columns(words=pl.lit(None, pl.String)))


def _read(rows: pl.DataFrame, calls: pl.LazyFrame, t: PartitionTables) -> pl.DataFrame:
    gradings, words = t.plan.gradings, pl.col("words")
    needs_extra = any(grading.form == LOGGED for grading in gradings.values())
    rows = load_own_words(rows, t.parts, ["reference", "extra"] if needs_extra else ["reference"])
    rows = add_null_columns(add_answers(rows, gradings), "readings")
    # A response is not cut off if it is right, rewarded and ends a sentence, even at the limit.
    is_right = pl.when(pl.col("reference").is_null()).then("solved").otherwise("matches_reference")
    finished = is_right & (pl.col("success") > 0) & words.str.tail(1).is_in(list(".!。"))
    last_turns = _cut_last_turns(rows)
    rows = _with_clean_outcome(rows, t, finished.fill_null(False)).with_columns(
        is_loop=degenerate.detect_loops(last_turns),
        is_gibberish=degenerate.detect_gibberish(rows["words"]),
    )
    rows = with_named_behaviors(rows, last_turns, calls, t.parts)
    single_turn = pl.col("n_turns").fill_null(1) <= 1
    after = degenerate.find_another_turn(rows["words"])
    if "tags" in rows["form"]:
        after = degenerate.find_text_after_answer(rows["words"], rows["form"]).fill_null(after)
    degenerates = rows["words"].set(~(rows["is_loop"] | rows["is_gibberish"]), None)
    rows = rows.with_columns(
        other_script=_find_other_scripts(rows, t),
        after_answer=pl.when(single_turn).then(after),
        rightness=_rightness(),
        wants_a_number=_WANTS_A_NUMBER,
        opening=pl.when("in_sampled_step", single_turn).then(words).str.head(_OPENING_CHARS),
        ending=mask_texts(degenerates).str.tail(80),
    )
    # A slice keeps its whole text in memory. Adding "" copies it.
    copies = pl.col("opening", "ending", "after_answer", "answer") + ""
    return _with_measures(rows.with_columns(copies))


def _with_measures(rows: pl.DataFrame) -> pl.DataFrame:
    """Fill in `measures` and `quotes`. The rows have `words` and all other columns."""
    measures = list_cheap_measures()
    values = pl.struct(one.value.alias(one.name) for one in measures)
    rows = rows.with_columns(measures=values)
    quotes = rows.select(
        pl.when(one.stored_value > 0).then(one.quote).cast(pl.String).alias(one.name)
        for one in measures
        if one.has_cases() and one.quote is not None
    )
    shown = (mask_texts(quote).str.head(_QUOTED_CHARS) + "" for quote in quotes if quote.count())
    return rows.with_columns(quotes=quotes.with_columns(shown).to_struct())


def _cut_last_turns(rows: pl.DataFrame) -> pl.Series:
    """Each rollout's last turn. Loops are sought only there, since turns are often alike."""
    if not (rows["n_turns"] > 1).any():
        return rows["words"]
    length = pl.col("message_spans").str.extract_all(
        r'"assistant","column":"response","start":\d+,"length":\d+'
    )
    last = length.list.last().str.extract(r"(\d+)$").cast(pl.Int64)
    return rows.select(pl.coalesce(pl.col("words").str.tail(last), "words")).to_series()


def _with_clean_outcome(rows: pl.DataFrame, t: PartitionTables, finished: pl.Expr) -> pl.DataFrame:
    cut_off = pl.col("finish_reason") == "length"
    if cap := t.plan.length_cap:
        cut_off = pl.coalesce(cut_off, reaches_cap(cap) & ~finished)
    # `clean_outcome` is null where a low score has another reason than the answer.
    excused = pl.col("cut_off").fill_null(False) | has_failed() | pl.col("masked").fill_null(False)
    return rows.with_columns(cut_off=cut_off).with_columns(
        clean_outcome=pl.when(~excused).then("success")
    )


def _rightness() -> pl.Expr:
    """RIGHT, WRONG or NO_ANSWER, and null where it cannot be proved.

    A response that does not contain its numeric reference anywhere is certainly not right.
    """
    right, reference = pl.col("matches_reference"), pl.col("reference").str.strip_chars()
    is_numeric = pl.col("form").is_not_null() & _WANTS_A_NUMBER
    unproved = (
        pl.when(right.is_null() & is_numeric)
        .then(pl.col("words"))
        .str.replace_all(",", "", literal=True)
    )
    lacks_it = ~unproved.str.contains(reference.fill_null(""), literal=True)
    wrong = pl.when(pl.col("answer").is_null()).then(NO_ANSWER).otherwise(WRONG)
    return pl.when(right).then(RIGHT).when(~right | lacks_it).then(wrong).cast(pl.Int64)


def _find_other_scripts(rows: pl.DataFrame, t: PartitionTables) -> pl.Series:
    """The text in which a response switches to a script that its prompt lacks, or null."""
    suspects = degenerate.may_have_another_script(rows["words"])
    if t.plan.asks_without_latin:
        suspects |= rows["words"].str.contains(degenerate.LATIN_SENTENCE)
    suspects = (suspects & ~rows["is_gibberish"]).fill_null(False)
    scripts = pl.repeat(None, len(rows), dtype=pl.String, eager=True)
    if suspects.any():
        some = rows.filter(suspects)
        some = some if "prompt" in some else load_texts(some, t.parts, ["prompt"])
        found = some.select(degenerate.other_script(pl.col("words"), pl.col("prompt")))
        scripts = scripts.scatter(suspects.arg_true(), found.to_series())
    return scripts


def _choose_steps(rows: pl.DataFrame, rate: float) -> pl.Expr:
    """A share of the steps, by a hash that is the same in every audit."""
    if rate >= 1:
        return pl.lit(True)
    chosen = [
        number
        for number, step in rows["step_number", "step"].unique("step_number").iter_rows()
        if xxh3_64_intdigest(repr([step]).encode()) < rate * 2**64
    ]
    return pl.col("step_number").is_in(pl.Series(chosen, dtype=pl.UInt32).implode())
