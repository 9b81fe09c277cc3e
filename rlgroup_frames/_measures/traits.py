"""What each partition shows of the built-in traits, the user's patterns, and its groups' text."""

import polars as pl

from rlgroup_frames._engine.registry import PartitionTables, empty, partition_table
from rlgroup_frames._measures.text import siblings
from rlgroup_frames._measures.text.pushes import Siblings
from rlgroup_frames._tables.groups import LONG_CHARS
from rlgroup_frames._tables.texts import with_texts
from rlgroup_frames._transforms.frames import GROUP_KEY, STEP_KEY, finite

LENGTH = "length"
TRAITS = {
    LENGTH: pl.col("response_chars"),
    "loop": pl.col("is_loop"),
    "gibberish": pl.col("is_gibberish"),
    "cut off": pl.col("cut_off"),
    "another script": pl.col("other_script").is_not_null(),
    "text after the answer": pl.col("after_answer").is_not_null(),
    "has a final answer": pl.when(pl.col("form").is_not_null()).then(
        pl.col("answer").is_not_null()
    ),
    "turns": pl.col("n_turns"),
    "tool use": pl.col("n_calls").fill_null(0) > 0,
    "tool error": pl.col("n_errors").fill_null(0) > 0,
    "repeated call": pl.col("n_repeated").fill_null(0) > 0,
}
# The last turn is idle too, if it has no answer where others have.
_IDLE = pl.col("had_idle_turn").fill_null(False) | (
    pl.col("form").is_not_null()
    & pl.col("answer").is_null()
    & ~pl.col("cut_off").fill_null(False)
    & (pl.col("last_call").fill_null(0) < pl.col("n_turns"))
)
# Siblings are compared a few at a time, and by this much of their end. A start may restate the
# task.
_MOST_SIBLINGS, _COMPARED_CHARS = 4, 1000


@partition_table(["readings"], uses=["patterns"])
def trait_sums(t: PartitionTables) -> pl.DataFrame:
    rows = t.frame("readings")
    if not t.plan.gradings:
        return empty("trait_sums")
    wanted = TRAITS | ({"turn with no call or answer": _IDLE} if t.plan.has_calls else {})
    traits = rows.select(value.cast(pl.Float64).alias(name) for name, value in wanted.items())
    groups = Siblings(rows)
    sums = [groups.sums({s.name: s.to_numpy() for s in traits}).with_columns(kind=pl.lit("trait"))]
    if patterns := t.settings.patterns:
        hits = {
            name: rows["patterns"].list.get(n).cast(pl.Float64).to_numpy()
            for n, name in enumerate(patterns)
        }
        sums.append(groups.sums(hits).with_columns(kind=pl.lit("pattern")))
    return (
        pl.concat(sums)
        .filter(pl.col("n") > 0)
        .with_columns(
            pattern=pl.col("name").replace_strict(patterns, default=None, return_dtype=pl.String),
            n_tests=pl.lit(None, pl.Int64),
            span=pl.lit(None, pl.Float64),
            in_prompts=pl.lit(None, pl.Boolean),
        )
    )


@partition_table(["readings"])
def marked(t: PartitionTables) -> pl.LazyFrame:
    unusual = (
        pl.col("is_loop")
        | pl.col("is_gibberish")
        | (pl.col("cut_off") & pl.col("finish_reason").is_null())
    )
    strayed = pl.col("other_script").is_not_null() | pl.col("after_answer").is_not_null()
    return t["readings"].filter(unusual | strayed)


@partition_table(["readings"])
def tool_use(t: PartitionTables) -> pl.LazyFrame:
    return t["readings"].filter(pl.col("n_calls").is_not_null() | (pl.col("n_turns") > 1))


@partition_table(["grouped"])
def turn_counts(t: PartitionTables) -> pl.LazyFrame:
    reward = finite(pl.col("reward"))
    return (
        t["grouped"]
        .group_by(*STEP_KEY, "data_source", "n_turns", maintain_order=True)
        .agg(
            n=pl.len().cast(pl.Int64),
            n_scored=reward.count().cast(pl.Int64),
            total=reward.sum(),
            lowest=reward.min(),
        )
    )


@partition_table(["readings"])
def group_texts(t: PartitionTables) -> pl.DataFrame:
    rows = t.frame("readings").filter(
        pl.col("sampled_words").is_not_null() | pl.col("opening").is_not_null()
    )
    if rows.is_empty():
        return empty("group_texts")
    long = pl.col("sampled_words").filter(pl.col("sampled_words").str.len_chars() >= LONG_CHARS)
    groups = rows.group_by("group_number", maintain_order=True).agg(
        pl.col(*GROUP_KEY, "data_source", "source_file", "source_line").first(),
        pl.col("step_number", "prompt_row", "prompt_key").first(),
        size=pl.len(),
        long=long.head(_MOST_SIBLINGS).str.tail(_COMPARED_CHARS),
        n_long=long.len(),
        openings=pl.col("opening").drop_nulls().head(_MOST_SIBLINGS),
    )
    alike = [
        siblings.similarity(texts) if len(texts) > 1 and 2 * n_long > size else None
        for texts, n_long, size in groups["long", "n_long", "size"].iter_rows()
    ]
    groups = groups.with_columns(similarity=pl.Series(alike, dtype=pl.Float64))
    return groups.join(_mismatches(groups, t), "group_number", "left", maintain_order="left")


def _mismatches(groups: pl.DataFrame, t: PartitionTables) -> pl.DataFrame:
    examined = with_texts(groups.filter(pl.col("openings").list.len() > 0), t.parts, ["prompt"])
    examined = examined.drop_nulls("prompt").filter(
        pl.col("prompt_key").n_unique().over("step_number") > 1
    )
    verdicts = []
    for _, step in examined.group_by("step_number"):
        others = siblings.answered_prompts(
            step["prompt"].str.tail(2000).to_list(), step["openings"].to_list()
        )
        names = step["group_id"].to_list()
        for number, other in zip(step["group_number"], others, strict=True):
            verdicts.append((number, other is not None, None if other is None else names[other]))
    schema = {"group_number": pl.UInt32, "is_mismatched": pl.Boolean, "answers_group": pl.String}
    return pl.DataFrame(verdicts, schema, orient="row")
