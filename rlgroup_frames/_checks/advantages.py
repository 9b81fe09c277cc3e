"""Checks on the advantages that the trainer computed."""

import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped, Wording, check
from rlgroup_frames._checks.queries import (
    height,
    listing,
    misdirected,
    one,
    short,
    whole_groups,
    worded,
)
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._tables.replay.causes import CAUSES
from rlgroup_frames._tables.runs import has_quirk, how_many_have
from rlgroup_frames._transforms.frames import IS_TRAINING, TOLERANCE
from rlgroup_frames._words import counted, listed, short_id
from rlgroup_frames.schema._quirks import Quirk

_CAUSE = pl.col("cause")
_NEEDS_REPLAY = {"coverage": ["logged_advantage"], "group_facts": []}


def _replayed(t: Tables) -> pl.LazyFrame:
    """The groups on which replay has a verdict."""
    groups = whole_groups(t).drop_nulls("explained")
    if height(groups):
        return groups
    if not one(t["group_facts"], pl.col("max_logged").sum()):
        remedy = "Check that they are logged after they are computed."
        raise Skipped("no advantage other than 0", remedy)
    remedy = "A critic or an unlogged KL or length penalty does this; so does a wrong --group-by."
    raise Skipped("advantages that no preset explains", remedy)


def _numbers(name: str) -> pl.Expr:
    values = pl.col(name).list.head(8).list.eval(short(pl.element().round(3) + 0.0).fill_null("–"))
    more = pl.when(pl.col(name).list.len() > 8).then(pl.lit(" …")).otherwise(pl.lit(""))
    return values.list.join(" ") + more


@check("error", "groups", needs=_NEEDS_REPLAY)
def advantage_mismatch(t: Tables, _: float) -> Evidence:
    """Groups whose logged advantages the best-fitting estimator does not give. Known causes are
    tested: groups sharing a baseline, a group split up, a batch-wide baseline, blocks by position,
    rewards detached from their rows, and a baseline that counts every turn.

    The trainer pushed these rollouts by the wrong amount, and some in the wrong direction.

    When a batch-wide baseline is the chosen algorithm, or the log holds only part of each group.
    A run in which no group fits as it stands is therefore only a warning for these causes.

    Compare the trainer's group keys for these rows with the groups here.
    """
    groups = _replayed(t)
    wrong = groups.filter(~pl.col("explained")).sort(_CAUSE.is_null(), maintain_order=True)
    # One group of each cause leads, so that the examples show them all.
    wrong = wrong.sort(pl.int_range(pl.len()).over("cause") > 0, maintain_order=True)
    label = _CAUSE.fill_null("unexplained")
    detail = worded("{}: logged {}, expected {}", label, _numbers("logged"), _numbers("expected"))
    columns = ["cause", "shared_with", "wrong_signs", "rewards", "logged", "expected"]
    return Evidence(height(groups), listing(wrong, detail, *columns))


@advantage_mismatch.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    causes, one_step = [], found.select("run_id", "step").n_unique() == 1
    ordered = found.sort("cause", nulls_last=True, maintain_order=True)
    for (cause,), same in ordered.group_by("cause", maintain_order=True):
        words = f"{len(same):,} " + (
            f"{cause} ({CAUSES[cause]})" if cause else "with no known cause"
        )
        if len(same) <= 4 and one_step:
            words += ": " + listed(short_id(name) for name in same["group_id"].fill_null("–"))
        causes.append(words)
    wording = Wording(
        f"In {counted(len(found), 'group')} the logged advantages do not follow from the rewards: "
        f"{'; '.join(causes)}. {misdirected(int(found['wrong_signs'].sum()))}"
    )
    by_role = has_quirk(t, Quirk.CUTS_PROMPT_BY_ROLE) & _CAUSE.is_in(["merged", "split"])
    if one(found, by_role.any()):
        wording.message += " The likely cause is role-based prompt extraction."
        wording.action = "Upgrade to NeMo RL 0.7.0 or later, which cuts prompts by length."
    fitting = t["group_facts"].filter("explained", pl.col("signal") == "mixed")
    doubtful = ~pl.col("run_id").is_in(one(fitting, pl.col("run_id").unique().implode()).implode())
    doubtful &= ~by_role.fill_null(False) & _CAUSE.is_in(["batch", "split"]).fill_null(True)
    if one(found, doubtful.all()):
        wording.severity = "warning"
    return wording


@check(
    "error",
    "groups",
    needs={"group_facts": []},
    threshold=(100, "the largest absolute advantage allowed"),
)
def exploding_advantage(t: Tables, threshold: float) -> Evidence:
    """A huge advantage that the rewards' own range does not account for. NeMo RL's leave-one-out
    deviation comes near zero when all other rollouts score almost alike.

    One rollout then outweighs the rest of the batch.

    When the loss clips advantages after they are logged. A value recomputed under --estimator is
    only a warning.

    Normalise by the whole group's deviation, or clip advantages.
    """
    if not t.settings.estimator and not how_many_have(t, "logged_advantage"):
        raise Skipped("no advantages", "Log them, or recompute them with --estimator.")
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
    detail = worded("advantage {} from rewards {} to {}", short(largest), *rewards)
    return Evidence(
        height(groups), listing(huge, detail, "largest", logged.is_not_null().alias("is_logged"))
    )


@exploding_advantage.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    top = one(found, pl.col("largest").max())
    if found["is_logged"].any():
        return Wording(f"Logged advantages reach {top:,.0f}, far beyond the rewards' range.")
    return Wording(
        f"Recomputed advantages reach {top:,.0f}, far beyond the rewards' range.", "warning"
    )


@check("error", "groups", needs=_NEEDS_REPLAY)
def turn_weighted_baseline(t: Tables, _: float) -> Evidence:
    """Groups whose logged advantages come out only if each rollout counts once per turn.

    Long rollouts drag the baseline towards their own reward, which favours short ones.

    When each turn has a reward of its own and is meant to be a sample.

    Compute the advantage once per rollout, and copy it to the turns.
    """
    groups = _replayed(t).filter(pl.col("most_turns") > 1)
    if not (total := height(groups)):
        raise Skipped("no rollout with several turns", "Log `turn` and `rollout_id` on each row.")
    weighted = groups.filter(_CAUSE == "turn-weighted")
    detail = worded("logged {}, expected {}", _numbers("logged"), _numbers("expected"))
    return Evidence(
        total, listing(weighted, detail, "rewards", "logged", "expected", "wrong_signs")
    )


@turn_weighted_baseline.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    signs = counted(int(found["wrong_signs"].sum()), "rollout")
    return Wording(
        f"In {counted(len(found), 'group')} the baseline counts turns, not rollouts. "
        f"{signs} got the wrong sign."
    )


@check(
    "info",
    "groups",
    needs={"coverage": ["masked", "logged_advantage"], "group_facts": []},
    message="Masked rollouts count in the baseline of {count}.",
)
def masked_in_baseline(t: Tables, _: float) -> Evidence:
    """Groups in which a rollout that was masked out of the loss still moved the baseline.

    A sample judged unfit to train on still decides how its siblings rank.

    When that is intended, as it often is for overlong rollouts.

    If it is not, leave masked rollouts out of the group's mean and deviation.
    """
    groups = _replayed(t)
    shift = (pl.col("unmasked_mean") - pl.col("reward_mean")).abs()
    moved = groups.filter("explained", _CAUSE.is_null(), pl.col("n_masked") > 0, shift > TOLERANCE)
    detail = worded(
        "the mean is {}, or {} without them", short("reward_mean"), short("unmasked_mean")
    )
    return Evidence(
        height(groups), listing(moved, detail, "n_masked", "reward_mean", "unmasked_mean")
    )
