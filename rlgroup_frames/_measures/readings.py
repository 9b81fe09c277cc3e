"""The one pass over a partition's text. All that later tables need of it is taken here."""

from concurrent.futures import ThreadPoolExecutor

import polars as pl
from xxhash import xxh3_64_intdigest

from rlgroup_frames._engine.registry import (
    PartitionTables,
    as_declared,
    partition_table,
    with_nulls,
)
from rlgroup_frames._measures.base import list_cheap_measures
from rlgroup_frames._measures.text.pushes import NO_ANSWER, RIGHT, WRONG
from rlgroup_frames._secrets import mask_column
from rlgroup_frames._tables.answers import with_answers
from rlgroup_frames._tables.grading import LOGGED
from rlgroup_frames._tables.groups import failed
from rlgroup_frames._tables.length_cap import reaches
from rlgroup_frames._tables.text import degenerate
from rlgroup_frames._tables.texts import SAID, by_part, with_own_words, with_texts
from rlgroup_frames._tables.tools import with_tool_use

# Of a longer response, the sample keeps both ends.
SAMPLED_CHARS = 8000
_OPENING_CHARS, _QUOTED_CHARS = 600, 200
# Each holds a part's text in memory.
_MOST_THREADS = 3
_WANTS_A_NUMBER = pl.col("reference").str.strip_chars().str.contains(r"^[0-9]{1,9}$")


@partition_table(["replayed", "calls", "rollouts", "tool_calls"], uses=["patterns"], version=3)
def readings(t: PartitionTables) -> pl.DataFrame:
    plan = t.plan
    rows = t.frame("replayed").with_columns(run_has_calls=plan.has_calls)
    if not plan.gradings:
        rows = with_nulls(_with_clean_outcome(rows, t, pl.lit(False)), "readings")
        return _take_measures(rows.with_columns(words=pl.lit(None, pl.String)))
    rows = rows.with_columns(
        in_sample=_chosen(rows, ["step", "group_id"], "group_number", plan.sample_rate),
        in_sampled_step=_chosen(rows, ["step"], "step_number", plan.sample_rate),
    )
    rows = with_tool_use(rows, t["tool_calls"])
    shares = [some for _, some in by_part(rows, t.parts)]
    # `rollouts` has put the turns together again, in a file for each of these shares.
    files = t.each("rollouts") if len(t.frame("calls")) else [None] * len(shares)

    def read(some: pl.DataFrame, file: pl.LazyFrame | None) -> pl.DataFrame:
        return _read(some if file is None else some.hstack(file.select(SAID).collect()), t)

    # Polars reads one column of text on one core, and lets other threads run meanwhile.
    with ThreadPoolExecutor(min(_MOST_THREADS, pl.thread_pool_size())) as pool:
        frames = list(pool.map(read, shares, files))
    t.parts.forget_text()
    return pl.concat(frames)


def _read(rows: pl.DataFrame, t: PartitionTables) -> pl.DataFrame:
    gradings, words = t.plan.gradings, pl.col("words")
    needs_extra = any(grading.form == LOGGED for grading in gradings.values())
    rows = with_own_words(rows, t.parts, ["reference", "extra"] if needs_extra else ["reference"])
    rows = with_nulls(
        with_answers(rows if needs_extra else rows.with_columns(extra=None), gradings), "readings"
    )
    # A right, paid answer in a finished sentence lost nothing, even if it just reached the limit.
    is_right = pl.when(pl.col("reference").is_null()).then("solved").otherwise("matches_reference")
    finished = is_right & (pl.col("success") > 0) & words.str.tail(1).is_in(list(".!。"))
    rows = _with_clean_outcome(rows, t, finished.fill_null(False)).with_columns(
        is_loop=degenerate.loops(_last_turns(rows)),
        is_gibberish=degenerate.gibberish(rows["words"]),
    )
    single_turn = pl.col("n_turns").fill_null(1) <= 1
    after = degenerate.after_the_answer(words, pl.col("form")) if "tags" in rows["form"] else None
    half = SAMPLED_CHARS // 2
    is_degenerate = pl.col("is_loop") | pl.col("is_gibberish")
    sampled = pl.col("sampled_words")
    both_ends = pl.concat_str(sampled.str.head(half), sampled.str.tail(half), separator="\n")
    patterns = [words.str.contains(pattern) for pattern in t.settings.patterns.values()]
    rows = rows.with_columns(
        other_script=_other_scripts(rows, t),
        after_answer=pl.when(single_turn).then(
            pl.coalesce(after, degenerate.another_turn(rows["words"]))
        ),
        rightness=_rightness(),
        wants_a_number=_WANTS_A_NUMBER,
        patterns=pl.concat_list(patterns) if patterns else pl.col("patterns"),
        sampled_words=mask_column(pl.when("in_sample").then(words)),
        opening=pl.when("in_sampled_step", single_turn).then(words).str.head(_OPENING_CHARS),
    ).with_columns(
        sampled_words=pl.when(sampled.str.len_chars() > SAMPLED_CHARS)
        .then(both_ends)
        .otherwise(sampled),
        ending=mask_column(pl.when(is_degenerate).then(words)).str.tail(80),
    )
    kept = as_declared(_take_measures(rows), "readings")
    # Slices of text keep all of it in memory until they are copied.
    return kept.with_columns(
        pl.col("sampled_words", "opening", "ending", "after_answer", "answer") + ""
    )


def _take_measures(rows: pl.DataFrame) -> pl.DataFrame:
    """Fill in `measures` and `quotes`. The rows have `words` and all other columns."""
    values, quotes = [], [pl.lit(None, pl.String)]
    for n, one in enumerate(list_cheap_measures()):
        values.append(one.value.cast(pl.Float64).alias(f"_value{n}"))
        if one.has_cases() and one.quote is not None:
            quote = mask_column(pl.when(pl.col(f"_value{n}") > 0).then(one.quote))
            quotes.insert(-1, quote.str.head(_QUOTED_CHARS))
    return (
        rows.with_columns(values)
        .with_columns(
            measures=pl.concat_arr(pl.col(r"^_value\d+$")).arr.to_list(),
            quotes=pl.concat_list(quotes),
        )
        .drop(r"^_value\d+$")
    )


def _last_turns(rows: pl.DataFrame) -> pl.Series:
    """Turns resemble each other by nature, so a loop is looked for in the last alone."""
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
        cut_off = pl.coalesce(cut_off, reaches(cap) & ~finished)
    # A response that was cut off, or whose harness failed, may rightly go unpaid.
    excused = pl.col("cut_off").fill_null(False) | failed() | pl.col("masked").fill_null(False)
    return rows.with_columns(cut_off=cut_off).with_columns(
        clean_outcome=pl.when(~excused).then("success")
    )


def _rightness() -> pl.Expr:
    """Null where nothing is proved. A text without its numeric reference is right in no form."""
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


def _other_scripts(rows: pl.DataFrame, t: PartitionTables) -> pl.Series:
    suspects = degenerate.may_have_another_script(rows["words"])
    if t.plan.asks_without_latin:
        suspects |= rows["words"].str.contains(degenerate.LATIN_SENTENCE)
    suspects = (suspects & ~rows["is_gibberish"]).fill_null(False)
    scripts = pl.repeat(None, len(rows), dtype=pl.String, eager=True)
    if suspects.any():
        some = with_texts(rows.filter(suspects), t.parts, ["prompt"])
        found = some.select(degenerate.other_script(pl.col("words"), pl.col("prompt")))
        scripts = scripts.scatter(suspects.arg_true(), found.to_series())
    return scripts


def _chosen(rows: pl.DataFrame, key: list[str], number: str, rate: float) -> pl.Expr:
    """A share of the groups or steps, by a hash that is the same in every audit."""
    if rate >= 1:
        return pl.lit(True)
    firsts = rows.unique(number).select(number, *key, pl.col("source_line"))
    chosen = [
        own
        for own, *names, line in firsts.iter_rows()
        if xxh3_64_intdigest(repr([*names, line] if None in names[1:] else names).encode())
        < rate * 2**64
    ]
    return pl.col(number).is_in(pl.Series(chosen, dtype=pl.UInt32).implode())
