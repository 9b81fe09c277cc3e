"""Checks on single rewards: missing, not finite, or given to the wrong thing."""

import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped, Wording, check
from rlgroup_frames._checks.queries import (
    aggregate,
    count_rollouts,
    count_rows,
    describe,
    list_evidence,
    select_having,
    select_in_groups,
    short,
)
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._tables.answers import NO_REFERENCE
from rlgroup_frames._tables.groups import has_errored, has_failed
from rlgroup_frames._tables.runs import has_quirk
from rlgroup_frames._transforms.frames import GROUP_KEY, IS_TRAINING, STEP_KEY, finite, sign
from rlgroup_frames._words import list_some, pluralize
from rlgroup_frames.schema._quirks import Quirk

_NEEDS_GROUPS: dict[str, list[str]] = {"group_figures": [], "grouped": []}


@check("warning", "rollouts", needs=_NEEDS_GROUPS, per_partition=True, version=2)
def missing_reward(t: Tables, _: float) -> Evidence:
    """Some rollouts have no reward, and the trainer did not mask them. The audit keeps their reward
    as null.

    Some trainers fill in 0, as Agent Lightning does by default. That penalizes the policy for a
    failure of the grader.

    This is fine if the trainer leaves them out of the baseline, as TRL does, or if they are still
    running.

    Find why the grader returned nothing, and which value the trainer uses instead.
    """
    rows = select_in_groups(t, pl.col("n_scored") < pl.col("n_rollouts"))
    rows = rows.filter(pl.col("reward").is_null(), pl.col("masked").ne_missing(True))
    broke = pl.col("status") == "error"
    detail = pl.when(broke).then(pl.lit("failed, with no reward")).otherwise(pl.lit("no reward"))
    unmasked = count_rollouts(t) - count_rows(select_having(t, "masked").filter("masked"))
    return Evidence(unmasked, list_evidence(rows, detail, "status"))


@missing_reward.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    unscored = has_quirk(t, Quirk.NO_TOTAL_REWARD) & (pl.col("components").list.len() == 0)
    if aggregate(t["runs"], unscored.all()):
        raise Skipped("no reward column", "TRL writes one per reward function.")
    message = f"The reward is missing for {pluralize(len(found), 'rollout')}."
    message += " The audit leaves them out of its statistics."
    masked = select_having(t, "masked").filter("masked")
    if n_masked := count_rows(masked):
        message += (
            f" This does not count the {pluralize(n_masked, 'rollout')} that the trainer masked, "
            f"{aggregate(masked, pl.col('reward').null_count()):,} of them without a reward."
        )
    if not aggregate(found, IS_TRAINING.any()):
        action = (
            "Find why the grader returned nothing, and whether the reported score counts them as 0."
        )
        return Wording(message, action=action)
    if aggregate(found, has_quirk(t, Quirk.FILLS_MISSING_REWARD).any()):
        message += " By default Agent Lightning trains on them with reward 0."
    return Wording(message)


@check(
    "error",
    "rollouts",
    needs=_NEEDS_GROUPS | {"grouped": ["reward"]},
    per_partition=True,
    version=2,
)
def non_finite_reward(t: Tables, _: float) -> Evidence:
    """A reward is NaN or infinite, or an advantage is although all the rewards of its step are
    finite.

    In most trainers, one NaN spreads to the advantages of its whole group. With whitening, it
    spreads to the whole batch.

    It is almost never harmless. A reward component that uses NaN to mean "does not apply" is not
    reported.

    For an infinite reward, look for a division by zero, such as an overlong buffer of length 0.
    """
    reward, advantage = pl.col("reward"), pl.col("logged_advantage")
    bad = (~reward.is_finite()).fill_null(False)
    unexplained = ~advantage.is_finite() & reward.is_not_null() & ~bad.any().over(STEP_KEY)
    rows = select_in_groups(t, pl.col("n_non_finite") > 0).filter(bad | unexplained)
    detail = (
        pl.when(bad)
        .then(describe("the reward is {}", reward))
        .otherwise(describe("the advantage is {}", advantage))
    )
    is_excused = has_errored() | pl.col("masked") | (pl.col("finish_reason") == "length")
    is_marker = (reward.is_nan() & is_excused).fill_null(False).alias("is_marker")
    return Evidence(
        count_rollouts(t), list_evidence(rows, detail, "reward", "logged_advantage", is_marker)
    )


@non_finite_reward.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    spoiled = pluralize(found.select(GROUP_KEY).n_unique(), "group")
    wording = Wording(
        f"A reward or advantage is NaN or infinite in {pluralize(len(found), 'rollout')}, "
        f"which can spoil {spoiled} in training. The audit leaves them out of its statistics."
    )
    leave_out = "make sure that the trainer leaves them out of the baseline, or give them no reward"
    if found["is_marker"].all():
        wording.message += " All of these rollouts failed, were cut off or were masked."
        wording.action = f"NaN seems to mark them on purpose, so {leave_out}."
    elif found["reward"].is_nan().all(ignore_nulls=False):
        wording.action = (
            f"If NaN marks rollouts that could not be scored, {leave_out}. If not, run the grader "
            "on these responses."
        )
    elif not found["reward"].is_infinite().any():
        wording.action = (
            "Check the trainer's normalization: a standard deviation of 0 needs an epsilon."
        )
    return wording


@check(
    "error",
    "rollouts",
    needs=_NEEDS_GROUPS | {"grouped": ["status|response_chars|response_tokens|failure"]},
    per_partition=True,
)
def failure_scored(t: Tables, _: float) -> Evidence:
    """A rollout ended in an error or is empty, but it has a reward and is not masked. The evidence
    also names the siblings whose advantage changes sign because of it. A logged field such as
    `sandbox_error: 1` marks a failure too, but that is only a warning.

    The policy is penalized for a failure of the harness, and the siblings get an advantage that
    they do not deserve.

    This is fine if the policy caused the failure, such as by running out of time. A few empty
    responses without an error may be the policy's own, so they are only a warning.

    Give failed rollouts no reward, and leave them out of the baseline.
    """
    reward = finite(pl.col("reward"))
    broken = has_failed() & reward.is_not_null()
    with_them = sign(reward - reward.mean().over("group_number"))
    without = sign(reward - reward.filter(~broken).mean().over("group_number"))
    rows = select_in_groups(t, (pl.col("n_failed") > 0) & pl.col("cause").ne_missing("left-out"))
    flipped = rows.filter(~broken, with_them != without)
    siblings = flipped.group_by("group_number").agg(flipped_siblings="rollout_id")
    failures = rows.filter(broken).join(siblings, "group_number", "left", maintain_order="left")
    how = (
        pl.when(pl.col("status") == "error")
        .then(pl.lit("errored"))
        .otherwise(pl.col("failure").fill_null("empty"))
    )
    detail = describe("{}, with reward {}", how, short("reward"))
    return Evidence(
        count_rollouts(t),
        list_evidence(failures, detail, "status", "reward", "flipped_siblings", "failure"),
    )


@failure_scored.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    errors = int((found["status"] == "error").sum())
    marked = found.filter(pl.col("status").ne_missing("error"))["failure"].drop_nulls()
    if not errors and marked.is_empty() and len(found) == count_rollouts(t):
        return Wording(
            "Every response is empty, yet scored. Either generation failed or the log lost them."
        )
    kinds = {"errored": errors, f"with {list_some(marked.unique().sort())}": len(marked)}
    kinds["empty"] = len(found) - errors - len(marked)
    flips = aggregate(found.unique(GROUP_KEY), pl.col("flipped_siblings").list.len().sum())
    parts = " and ".join(f"{n:,} {kind}" for kind, n in kinds.items() if n)
    message = f"{pluralize(len(found), 'rollout')} failed, yet got a reward: {parts}."
    message += f" They change the sign of the advantage for {pluralize(flips, 'sibling')}."
    mostly = (2 * pl.col("n_failed").sum() > pl.col("n_rollouts").sum()).over("run_id").any()
    return Wording(
        message,
        "error"
        if errors or (marked.is_empty() and aggregate(t["group_figures"], mostly))
        else "warning",
    )


@check(
    "warning",
    "rollouts",
    needs={"grouped": ["prediction_found"]},
    per_partition=True,
    threshold=(
        0.2,
        "the largest share of a step's predictions that may be absent from their responses",
    ),
    message="In {count}, the grader's prediction (`pred`) is not in the response, so the scores "
    "seem to belong to other rows.",
)
def misaligned_reward(t: Tables, threshold: float) -> Evidence:
    """In some steps, the number that the grader extracted (`pred`) is often not in the response on
    the same row. This happens in verl's DAPO recipe, which saves the grader's extra fields before
    it reorders the batch.

    `score` and the other extra fields then belong to other rows, so the audit sees the wrong
    rewards in each group. The rewards that the trainer used may still be right.

    This is expected if the grader rewrites predictions, such as by evaluating a fraction.

    Reorder the extra fields together with the batch before it is logged.
    """
    rows, absent = select_having(t, "prediction_found"), ~pl.col("prediction_found")
    found = rows.filter(absent, ((absent.mean() > threshold) & (absent.sum() > 2)).over(STEP_KEY))
    return Evidence(
        count_rows(rows), list_evidence(found, pl.lit("`pred` does not occur in the response"))
    )


@check(
    "warning",
    "groups",
    needs={"group_facts": ["reference_key"]},
    message="In {count} the reference is empty, and every answer is accepted.",
)
def empty_reference(t: Tables, _: float) -> Evidence:
    """A group's reference is empty, and all its rollouts get the full reward. Only data sources
    that otherwise have references are checked.

    Graders often give the full reward when they cannot parse the reference. That inflates the
    reward curve, and the policy learns nothing from the group.

    This is fine if these tasks are graded without a reference.

    Fix or drop these prompts, and have the grader return no reward when the reference is empty.
    """
    groups = t["group_facts"].drop_nulls("reference_key")
    empty = pl.col("reference_key").is_in(NO_REFERENCE)
    usual = (empty.mean() < 0.5).over("run_id", "data_source")
    free = groups.filter(empty, usual, pl.col("signal") == "all_max")
    detail = describe("no reference, yet all rewards are {}", short("reward_mean"))
    return Evidence(count_rows(groups), list_evidence(free, detail))
