"""A check on whether the reward puts right answers above wrong ones."""

import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped, Wording, check
from rlgroup_frames._checks.queries import (
    ROLLOUT_KEY,
    aggregate,
    describe,
    list_evidence,
    name_source,
    short,
)
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._tables.answers import LACKS_THE_FORM
from rlgroup_frames._transforms.frames import GROUP_KEY, IS_TRAINING, PLACE, SOURCE_KEY, finite
from rlgroup_frames._words import format_share, shorten

_RIGHT, _REWARD = pl.col("is_right"), pl.col("rounded")
_FEWEST_GROUPS = 5
# A component is named as the cause if it favors this share of the wrong answers.
_MOST_OF_THEM = 0.8


def _judge_rollouts(t: Tables) -> pl.LazyFrame:
    """Training's rollouts that are known to be right or wrong, and were not cut off."""
    by_reference = pl.when(LACKS_THE_FORM).then(True).otherwise("matches_reference")
    # A logged outcome says what is right only if it is always 0 or 1.
    runs = t["runs"].drop_nulls("outcome").collect()["run_id"]
    is_verdict = pl.col("outcome").is_in([0.0, 1.0]).all().over(SOURCE_KEY)
    is_logged = pl.col("run_id").is_in(runs.implode()) & is_verdict if len(runs) else pl.lit(False)
    return (
        t["answers"]
        .drop_nulls(["outcome", "group_id"])
        .filter(IS_TRAINING)
        .with_columns(
            is_right=pl.coalesce(by_reference, pl.when(is_logged).then(pl.col("outcome") == 1)),
            rounded=finite(pl.col("reward")).round(6),
        )
        .drop_nulls(["is_right", "rounded"])
    )


def _compare_siblings(t: Tables) -> pl.LazyFrame:
    """One row per group that has a right and a wrong answer."""
    return (
        _judge_rollouts(t)
        .group_by(*GROUP_KEY, "data_source")
        .agg(
            n_right=_RIGHT.sum().cast(pl.Int64),
            n_wrong=(~_RIGHT).sum().cast(pl.Int64),
            lowest_right=pl.when(_RIGHT).then(_REWARD).min(),
            highest_wrong=pl.when(~_RIGHT).then(_REWARD).max(),
        )
        .drop_nulls(["lowest_right", "highest_wrong"])
    )


@check(
    "warning",
    "rollouts",
    needs={"answers": ["outcome"], "components": []},
    threshold=(
        0.1,
        "it warns from this share of a data source's pairs of right and wrong siblings",
    ),
)
def wrong_answer_preferred(t: Tables, _: float) -> Evidence:
    """A wrong answer gets more reward than a right answer in the same group. The reference
    determines which is right. Without one, a logged outcome such as `accuracy` does.

    The policy is trained away from the right answer, and toward whatever outweighed it.

    This is fine if format or conduct is meant to matter more than the answer. Responses that were
    cut off are not counted.

    Weight the reward so that the worst right answer beats the best wrong one.
    """
    groups = _compare_siblings(t).collect()
    if groups.is_empty():
        raise Skipped("no group with a right and a wrong answer", "Log `reference` or `accuracy`.")
    inverted = groups.filter(pl.col("highest_wrong") > pl.col("lowest_right"))
    judged = _judge_rollouts(t)
    found = (
        (judged if len(inverted) else judged.clear())
        .join(inverted.lazy(), [*GROUP_KEY, "data_source"], nulls_equal=True)
        # Among equal rewards the wrong answers sort first, so a tie does not count.
        .sort(_REWARD, _RIGHT)
        .with_columns(n_outranked=_RIGHT.cum_sum().over(GROUP_KEY).cast(pl.Int64))
        .filter(~_RIGHT, pl.col("n_outranked") > 0)
        .sort("run_id", "step", *PLACE, "rollout_id")
    )
    detail = describe(
        "wrong, and got {}, where a right sibling got {}", short("reward"), short("lowest_right")
    )
    total = int(groups["n_wrong"].sum())
    return Evidence(total, list_evidence(found, detail, "data_source", "n_outranked"))


@wrong_answer_preferred.wording
def _(t: Tables, found: pl.DataFrame, threshold: float) -> Wording:
    pairs = (pl.col("n_right") * pl.col("n_wrong")).sum()
    sources = (
        found.group_by(SOURCE_KEY)
        .agg(pl.col("n_outranked").sum(), n_groups=pl.struct(GROUP_KEY).n_unique())
        .join(
            _compare_siblings(t).group_by(SOURCE_KEY).agg(n_pairs=pairs).collect(),
            SOURCE_KEY,
            nulls_equal=True,
        )
        .with_columns(share=pl.col("n_outranked") / pl.col("n_pairs"))
        .with_columns(
            is_often=(pl.col("share") >= threshold) & (pl.col("n_groups") >= _FEWEST_GROUPS)
        )
    )
    worst = sources.sort("is_often", "share", *SOURCE_KEY).row(-1, named=True)
    where = name_source(worst["data_source"])
    message = (
        f"A wrong answer outranks a right one in {format_share(worst['share'])} of the "
        f"{worst['n_pairs']:,} pairs of a right and a wrong sibling{where}."
    )
    if name := _find_outweighing(t, found):
        message += f" The wrong answer wins on the component `{shorten(name, 40)}`."
    return Wording(message, None if worst["is_often"] else "info")


def _find_outweighing(t: Tables, found: pl.DataFrame) -> str | None:
    """The reward component on which most of these wrong answers beat a right sibling."""
    value = pl.col("value")
    rollouts = _judge_rollouts(t).select(*ROLLOUT_KEY, *PLACE, "is_right", "reward")
    parts = (
        rollouts.join(found.lazy(), GROUP_KEY, "semi", nulls_equal=True)
        .join(t["components"], [*ROLLOUT_KEY, *PLACE], nulls_equal=True)
        # Skip a component that is just a copy of the total.
        .filter((value != pl.col("reward")).any().over("name"))
        .with_columns(lowest_right=pl.when(_RIGHT).then(value).min().over(*GROUP_KEY, "name"))
        .join(found.lazy(), [*ROLLOUT_KEY, *PLACE], "semi", nulls_equal=True)
        .group_by("name")
        .agg(wins=(value > pl.col("lowest_right")).mean())
        .filter(pl.col("wins") >= _MOST_OF_THEM)
    )
    name: str | None = aggregate(parts, pl.col("name").sort_by("wins", "name").last())
    return name
