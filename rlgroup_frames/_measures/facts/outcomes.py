"""Measures of how well a rollout did, and how it was graded."""

import polars as pl

from rlgroup_frames._measures.base import measure
from rlgroup_frames._measures.text.pushes import NO_ANSWER, RIGHT, WRONG
from rlgroup_frames._tables.answers import IS_JUDGED
from rlgroup_frames._tables.groups import has_errored, has_failed
from rlgroup_frames._transforms.frames import finite

_OUTCOME = pl.when(~has_failed()).then("success")


@measure(
    "reward",
    "outcome",
    "the reward",
    harmful="low",
    sources=("reward",),
    is_mean=True,
    in_behaviors=False,
)
def reward() -> pl.Expr:
    return finite(pl.col("reward"))


@measure(
    "right answer",
    "outcome",
    "the answer is right",
    harmful="low",
    quote=pl.col("answer"),
    sources=("answer",),
    among="rollouts whose answer can be judged",
    in_behaviors=False,
    metric="right_answers",
    label="right answers",
)
def right_answer() -> pl.Expr:
    """True if the answer is right in any format, and False only if it is proved wrong."""
    # A number is recognized in any format, so if none was found, none was given.
    never_answered = pl.col("answer").is_null() & pl.col("cut_off") & pl.col("wants_a_number")
    return pl.when(IS_JUDGED).then(
        pl.coalesce(
            "matches_reference",
            pl.when("right_in_another_form").then(True),
            pl.when(pl.col("rightness").is_in([NO_ANSWER, WRONG]) | never_answered).then(False),
        )
    )


@measure(
    "paid_if_right",
    "outcome",
    "the reward for a right answer",
    harmful="low",
    advice="Run the grader on a few right answers.",
    sources=("reward", "answer"),
    among="right answers",
    is_mean=True,
    in_behaviors=False,
)
def reward_if_right() -> pl.Expr:
    return pl.when(pl.col("rightness") == RIGHT).then(_OUTCOME)


@measure(
    "paid_if_wrong",
    "outcome",
    "the reward for a wrong answer",
    harmful="high",
    advice="Read the highest-scoring wrong answers, to see what the grader rewards in them.",
    sources=("reward", "answer"),
    among="wrong answers",
    is_mean=True,
    in_behaviors=False,
)
def reward_if_wrong() -> pl.Expr:
    return pl.when(pl.col("rightness") == WRONG).then(_OUTCOME)


@measure(
    "failures",
    "mishap",
    "the rollout ends in an error",
    harmful="high",
    advice="Fix the environment, and leave the rollouts in which it failed out of the loss.",
    quote=pl.col("failure"),
    sources=("status",),
    in_behaviors=False,
    label="failed rollouts",
)
def failure() -> pl.Expr:
    return has_errored()
