"""Checks on the advantages that the trainer computed."""

import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped, Wording, check
from rlgroup_frames._checks.needs import NO_TURNS
from rlgroup_frames._checks.queries import (
    aggregate,
    count_rows,
    describe,
    describe_wrong_signs,
    list_evidence,
    select_whole_groups,
    short,
)
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._tables.replay.causes import CAUSES
from rlgroup_frames._tables.runs import count_with_value, has_quirk
from rlgroup_frames._transforms.frames import IS_TRAINING, TOLERANCE
from rlgroup_frames._words import list_some, pluralize, shorten_id
from rlgroup_frames.schema._quirks import Quirk

_CAUSE = pl.col("cause")
_NEEDS_REPLAY = {"coverage": ["logged_advantage"], "group_facts": []}


def _select_replayed(t: Tables) -> pl.LazyFrame:
    """The groups whose logged advantages could be compared with recomputed ones."""
    groups = select_whole_groups(t).drop_nulls("explained")
    if count_rows(groups):
        return groups
    if not aggregate(t["group_facts"], pl.col("max_logged").sum()):
        remedy = "Check that the advantages are logged after they are computed."
        raise Skipped("no advantage other than 0", remedy)
    remedy = "The cause can be a critic, an unlogged KL or length penalty, or a wrong --group-by."
    raise Skipped("advantages that no estimator preset explains", remedy)


def _format_numbers(name: str) -> pl.Expr:
    values = pl.col(name).list.head(8).list.eval(short(pl.element().round(3) + 0.0).fill_null("–"))
    more = pl.when(pl.col(name).list.len() > 8).then(pl.lit(" …")).otherwise(pl.lit(""))
    return values.list.join(" ") + more


@check("error", "groups", needs=_NEEDS_REPLAY)
def advantage_mismatch(t: Tables, _: float) -> Evidence:
    """In some groups, the logged advantages differ from those that the best-fitting estimator
    computes from the rewards. The check tests for six causes: groups that share a baseline, a group
    that was split up, a batch-wide baseline, groups formed by row position, rewards attached to the
    wrong rows, and a baseline that counts every turn.

    These rollouts were trained on with an advantage of the wrong size, and some with the wrong
    sign.

    This is fine if your algorithm uses a batch-wide baseline, or if the log holds only part of each
    group. Where either could explain a whole run, the finding is only a warning.

    Compare how the trainer grouped these rollouts with the groups in the evidence.
    """
    groups = _select_replayed(t)
    wrong = groups.filter(~pl.col("explained")).sort(_CAUSE.is_null(), maintain_order=True)
    # List one group of each cause first, so that the examples show every cause.
    wrong = wrong.sort(pl.int_range(pl.len()).over("cause") > 0, maintain_order=True)
    label = _CAUSE.fill_null("unexplained")
    detail = describe(
        "{}: logged {}, expected {}", label, _format_numbers("logged"), _format_numbers("expected")
    )
    columns = ["cause", "shared_with", "wrong_signs", "rewards", "logged", "expected"]
    return Evidence(count_rows(groups), list_evidence(wrong, detail, *columns))


@advantage_mismatch.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    causes, one_step = [], found.select("run_id", "step").n_unique() == 1
    ordered = found.sort("cause", nulls_last=True, maintain_order=True)
    for (cause,), same in ordered.group_by("cause", maintain_order=True):
        words = f"{len(same):,} " + (
            f"{cause} ({CAUSES[cause]})" if cause else "with no known cause"
        )
        if len(same) <= 4 and one_step:
            words += ": " + list_some(shorten_id(name) for name in same["group_id"].fill_null("–"))
        causes.append(words)
    wording = Wording(
        f"In {pluralize(len(found), 'group')} the logged advantages do not follow from the "
        f"rewards: {'; '.join(causes)}. {describe_wrong_signs(int(found['wrong_signs'].sum()))}"
    )
    by_role = has_quirk(t, Quirk.CUTS_PROMPT_BY_ROLE) & _CAUSE.is_in(["merged", "split"])
    if aggregate(found, by_role.any()):
        wording.message += " The likely cause is role-based prompt extraction."
        wording.action = (
            "Upgrade to NeMo RL 0.7.0 or later, which ends a prompt by length, not by role."
        )
    fitting = t["group_facts"].filter("explained", pl.col("signal") == "mixed")
    doubtful = ~pl.col("run_id").is_in(
        aggregate(fitting, pl.col("run_id").unique().implode()).implode()
    )
    doubtful &= ~by_role.fill_null(False) & _CAUSE.is_in(["batch", "split"]).fill_null(True)
    if aggregate(found, doubtful.all()):
        wording.severity = "warning"
    return wording


@check(
    "error",
    "groups",
    needs={"group_facts": []},
    threshold=(100, "the largest absolute advantage allowed"),
)
def exploding_advantage(t: Tables, threshold: float) -> Evidence:
    """An advantage is huge, and far larger than the spread of its group's rewards. This happens
    with NeMo RL's leave-one-out standard deviation, which is near zero when all the other siblings
    score almost the same.

    That one rollout outweighs the rest of the batch.

    This is fine if the loss clips the advantages after they are logged. An advantage that was only
    recomputed with --estimator is a warning.

    Normalize by the standard deviation of the whole group, or clip the advantages.
    """
    if not t.settings.estimator and not count_with_value(t, "logged_advantage"):
        remedy = "Log the advantages, or recompute them with --estimator."
        raise Skipped("no advantages, and no estimator is set", remedy)
    logged, largest = pl.col("max_logged"), pl.col("largest")
    groups = (
        t["group_facts"]
        .filter(IS_TRAINING | logged.is_not_null())
        .with_columns(
            largest=pl.coalesce(logged, "max_computed") if t.settings.estimator else logged
        )
        .drop_nulls("largest")
    )
    spread = pl.col("reward_max") - pl.col("reward_min")
    huge = groups.filter(largest > threshold, largest > 10 * spread, pl.col("signal") == "mixed")
    rewards = short("reward_min"), short("reward_max")
    detail = describe("advantage {} from rewards {} to {}", short(largest), *rewards)
    return Evidence(
        count_rows(groups),
        list_evidence(huge, detail, "largest", logged.is_not_null().alias("is_logged")),
    )


@exploding_advantage.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    top = aggregate(found, pl.col("largest").max())
    size = f"advantages reach {top:,.0f}, far beyond the range of the rewards."
    if found["is_logged"].any():
        return Wording(f"Logged {size}")
    return Wording(f"Recomputed {size}", "warning")


@check("error", "groups", needs=_NEEDS_REPLAY)
def turn_weighted_baseline(t: Tables, _: float) -> Evidence:
    """The baseline counts each rollout once for every turn that it has. Only then do the logged
    advantages follow from the rewards.

    Rollouts with many turns pull the baseline toward their own reward, which favors short rollouts.

    This is fine if each turn has its own reward and is meant to be a separate sample.

    Compute the advantage once per rollout, and copy it to the turns.
    """
    groups = _select_replayed(t).filter(pl.col("most_turns") > 1)
    if not (total := count_rows(groups)):
        raise Skipped(*NO_TURNS)
    weighted = groups.filter(_CAUSE == "turn-weighted")
    detail = describe(
        "logged {}, expected {}", _format_numbers("logged"), _format_numbers("expected")
    )
    return Evidence(
        total, list_evidence(weighted, detail, "rewards", "logged", "expected", "wrong_signs")
    )


@turn_weighted_baseline.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    signs = pluralize(int(found["wrong_signs"].sum()), "rollout")
    return Wording(
        f"In {pluralize(len(found), 'group')} the baseline counts turns, not rollouts. "
        f"The advantage has the wrong sign for {signs}."
    )


@check(
    "info",
    "groups",
    needs={"coverage": ["masked", "logged_advantage"], "group_facts": []},
    message="Masked rollouts count in the baseline of {count}.",
)
def masked_in_baseline(t: Tables, _: float) -> Evidence:
    """A rollout that was masked out of the loss still counts in its group's baseline.

    The rollout was judged unfit to train on, yet it changes the advantages of its siblings.

    This is often intended, such as for rollouts that hit the length limit.

    If this is not intended, leave masked rollouts out of the group's mean and standard deviation.
    """
    groups = _select_replayed(t)
    shift = (pl.col("unmasked_mean") - pl.col("reward_mean")).abs()
    moved = groups.filter("explained", _CAUSE.is_null(), pl.col("n_masked") > 0, shift > TOLERANCE)
    detail = describe(
        "mean reward {}, or {} without the masked rollouts",
        short("reward_mean"),
        short("unmasked_mean"),
    )
    return Evidence(
        count_rows(groups), list_evidence(moved, detail, "n_masked", "reward_mean", "unmasked_mean")
    )
