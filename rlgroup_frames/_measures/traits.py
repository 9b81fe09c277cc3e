"""Tables of how many turns rollouts take, and of how the texts within a group compare."""

import polars as pl

from rlgroup_frames._engine.registry import PartitionTables, empty, partition_table
from rlgroup_frames._measures.text import siblings
from rlgroup_frames._tables.groups import LONG_CHARS
from rlgroup_frames._tables.texts import load_texts
from rlgroup_frames._transforms.frames import GROUP_KEY, STEP_KEY, finite

# Only this many siblings are compared, and only by their ends, since a response's start may restate
# the task.
_MOST_SIBLINGS, _COMPARED_CHARS = 4, 1000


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
    about = [*GROUP_KEY, "data_source", "source_file", "source_line"]
    about += ["step_number", "prompt_row", "prompt_key"]
    rows = t.frame("readings")[*about, "group_number", "conversation", "opening"].filter(
        pl.col("conversation").is_not_null() | pl.col("opening").is_not_null()
    )
    words = pl.col("conversation").list.first().struct["words"]
    rows = rows.with_columns(sampled_words=words).filter(
        pl.col("sampled_words").is_not_null() | pl.col("opening").is_not_null()
    )
    if rows.is_empty():
        return empty("group_texts")
    long = pl.col("sampled_words").filter(pl.col("sampled_words").str.len_chars() >= LONG_CHARS)
    groups = rows.group_by("group_number", maintain_order=True).agg(
        pl.col(about).first(),
        size=pl.len(),
        long=long.head(_MOST_SIBLINGS).str.tail(_COMPARED_CHARS),
        n_long=long.len(),
        openings=pl.col("opening").drop_nulls().head(_MOST_SIBLINGS),
    )
    alike = [
        siblings.measure_similarity(texts) if len(texts) > 1 and 2 * n_long > size else None
        for texts, n_long, size in groups["long", "n_long", "size"].iter_rows()
    ]
    groups = groups.with_columns(similarity=pl.Series(alike, dtype=pl.Float64))
    return groups.join(_find_mismatches(groups, t), "group_number", "left", maintain_order="left")


def _find_mismatches(groups: pl.DataFrame, t: PartitionTables) -> pl.DataFrame:
    """For each checked group, whether its responses answer another group's prompt."""
    examined = load_texts(groups.filter(pl.col("openings").list.len() > 0), t.parts, ["prompt"])
    examined = examined.drop_nulls("prompt").filter(
        pl.col("prompt_key").n_unique().over("step_number") > 1
    )
    verdicts = []
    for _, step in examined.group_by("step_number"):
        others = siblings.find_answered_prompts(
            step["prompt"].str.tail(2000).to_list(), step["openings"].to_list()
        )
        names = step["group_id"].to_list()
        for number, other in zip(step["group_number"], others, strict=True):
            verdicts.append((number, other is not None, None if other is None else names[other]))
    schema = {"group_number": pl.UInt32, "is_mismatched": pl.Boolean, "answers_group": pl.String}
    return pl.DataFrame(verdicts, schema, orient="row")
