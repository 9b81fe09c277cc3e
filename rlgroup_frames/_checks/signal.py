"""Checks on what the rewards within a group teach."""

import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped, Wording, check
from rlgroup_frames._checks.queries import (
    compared,
    height,
    in_components,
    listing,
    one,
    short,
    sum_rewards,
    worded,
)
from rlgroup_frames._engine.registry import Tables, empty
from rlgroup_frames._tables.runs import length_column
from rlgroup_frames._transforms.frames import (
    GROUP_KEY,
    IS_TRAINING,
    TOLERANCE,
    finite,
    is_flat,
    succeeds,
)
from rlgroup_frames._transforms.groups import FLAT
from rlgroup_frames._words import counted, listed

_CLASSES = {
    "all_min": "at the lowest reward",
    "all_max": "at the highest",
    "constant": "in between",
}
_CURES = {
    "all_min": "In many of them every rollout fails. Check that the grader passes a good answer to "
    "those prompts, then add easier ones or sample larger groups (`rlgroup whatif`).",
    "all_max": "Retire solved prompts (`rlgroup prompts`), or try dynamic sampling "
    "(`rlgroup whatif`).",
    "constant": "See what earns this reward. The grader may be too coarse to rank the rollouts.",
}
# From this share of flat groups on, it pays to do something about them.
_WORTH_A_CURE = 0.2
# A reward with more values than this among wrong answers is a measure, and no bonus for a format.
_MOST_BONUS_LEVELS = 6
# Reward follows brevity if its correlation with length, among siblings, is below this.
_FOLLOWS_BREVITY = -0.5
_ALL_EQUAL = worded("all {} rewards are {}", "n_scored", short("reward_mean"))
# An advantage below this share of its run's largest is rounding noise.
_NEGLIGIBLE = 1e-3
_FIND_THE_PUSH = (
    "See whether those advantages are meant. A penalty outside the logged reward gives them, and "
    "so does a baseline that groups share."
)


_NEEDS_GROUPS: dict[str, list[str]] = {"group_facts": []}


def _with_advantage(groups: pl.LazyFrame) -> pl.LazyFrame:
    """Add `advantage`: a group's largest in size, or null if all are as good as 0."""
    size = pl.coalesce("max_logged", "max_computed")
    noise = (_NEGLIGIBLE * size.max().over("run_id")).clip(TOLERANCE)
    return groups.with_columns(advantage=pl.when(size > noise).then(size))


def _tell_advantages(found: pl.DataFrame) -> str:
    """For flat groups, some of which were trained on."""
    count, top = found["advantage"].count(), one(found, pl.max("advantage"))
    return f"Yet the advantages are not 0 in {count:,} of them, and reach {top:.2g}."


@check(
    "warning",
    "groups",
    needs={**_NEEDS_GROUPS, "suspicions": []},
    threshold=(0.75, "the share of later groups, flat and unsolved, from which it is a warning"),
)
def flat_groups(t: Tables, _: float) -> Evidence:
    """Training groups whose rewards are all equal, with the share of generated text they took.
    It is a warning if a run is stuck: most groups of its later half are flat below the highest
    reward, or none of its groups has rewards that differ.

    Every advantage in such a group is 0, so generating it bought no gradient. Where the log shows
    other advantages, as under a length penalty or a batch-wide baseline, the finding says so.

    Every healthy run has some, most of all with binary rewards and small groups. That is info.

    Where all rollouts succeed, retire the prompts (`rlgroup prompts`). Where all fail, test the
    grader, and then add easier prompts or sample larger groups (`rlgroup whatif`).
    """
    groups = compared(t)
    flat = _with_advantage(groups).filter(pl.col("signal").is_in(FLAT))
    columns = ["signal", "reward_mean", "response_chars", "response_tokens", "advantage"]
    return Evidence(height(groups), listing(flat, _ALL_EQUAL, *columns))


@flat_groups.wording
def _(t: Tables, found: pl.DataFrame, threshold: float) -> Wording:
    length, trained = length_column(t), one(found, IS_TRAINING.any())
    spent = one(
        t["group_facts"].filter(IS_TRAINING if trained else ~IS_TRAINING), pl.col(length).sum()
    )
    share = len(found) / height(compared(t))
    sizes = {name: len(found.filter(signal=name)) for name in _CLASSES}
    parts = listed(f"{n:,} {_CLASSES[name]}" for name, n in sizes.items() if n)
    if not trained:
        message = f"In {share:.0%} of the evaluation's groups all rewards are equal: {parts}."
        return Wording(message, "info", "Nothing: no gradient comes from an evaluation.")
    unit = "tokens" if length == "response_tokens" else "text"
    cost = f" and {found[length].sum() / spent:.0%} of generated {unit}" if spent else ""
    message = (
        f"{share:.0%} of groups{cost} bought no gradient, as all their rewards are equal: {parts}."
    )
    if pushed := found["advantage"].count():
        message = f"{share:.0%} of groups{cost} have equal rewards: {parts}. "
        message += _tell_advantages(found)
    stuck = found.join(_stuck_runs(t, threshold), "run_id", "semi")
    if stuck.is_empty() and 2 * pushed > len(found):
        return Wording(message, "info", _FIND_THE_PUSH)
    if stuck.is_empty() and share < _WORTH_A_CURE:
        return Wording(message, "info", "Nothing, at this share. Some flat groups are unavoidable.")
    told = stuck if len(stuck) else found
    unsolved = told.filter(pl.col("signal") != "all_max")
    kinds = (unsolved if len(stuck) and len(unsolved) else told)["signal"]
    kind = max(_CLASSES, key=lambda name: int((kinds == name).sum()))
    action = _CURES[kind]
    if share == 1 and one(found, pl.max("reward_mean") <= 0):
        action = "No rollout was ever rewarded. Run the grader on a known good answer."
    elif kind == "all_max" and height(t["suspicions"].join(told.lazy(), "run_id", "semi")):
        action = "Some passes may be unearned. Read them first, with `rlgroup behaviors`."
    return Wording(message, None if len(stuck) else "info", action)


def _stuck_runs(t: Tables, threshold: float) -> pl.DataFrame:
    """The runs that have next to nothing to learn from, and not for having solved their prompts."""
    is_flat_group, step = pl.col("signal").is_in(FLAT), pl.col("step").fill_null(0)
    unsolved = is_flat_group & (pl.col("signal") != "all_max")
    lately = unsolved.filter(step >= step.median()).mean()
    runs = compared(t).group_by("run_id").agg(stuck=(lately >= threshold) | is_flat_group.all())
    return runs.filter("stuck").collect()


@check("info", "groups", needs=_NEEDS_GROUPS)
def constant_reward_group(t: Tables, _: float) -> Evidence:
    """Groups that are flat at a reward strictly inside the reward range.

    They add no policy gradient, like any flat group, but filters disagree on them: a deviation
    rule drops them and a mean-in-range rule keeps them. Keeping them does not teach a critic
    their level either, because GRPO's returns are 0 there.

    When the value is partial credit that every sample earns, such as a format reward.

    See what earns this reward. Declare the true bounds with --reward-range.
    """
    groups = compared(t)
    constant = _with_advantage(groups).filter(signal="constant")
    return Evidence(height(groups), listing(constant, _ALL_EQUAL, "reward_mean", "advantage"))


@constant_reward_group.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    values = listed(f"{v:g}" for v in found["reward_mean"].round(4).unique().sort())
    how = "declared" if t.settings.reward_range else "inferred"
    effect = "Keeping them adds no policy gradient."
    if found["advantage"].count():
        effect = _tell_advantages(found)
    return Wording(
        f"In {counted(len(found), 'group')} all rewards are equal at {values}, inside the {how} "
        f"range. {effect}"
    )


def _with_outcome(t: Tables) -> pl.LazyFrame:
    groups = compared(t).filter(pl.col("n_outcomes") >= pl.col("n_scored"))
    if not height(groups):
        remedy = "Log one, such as `acc`, and name it with --metric."
        raise Skipped("no outcome among its reward components", remedy)
    return groups


@check(
    "warning",
    "groups",
    needs={**_NEEDS_GROUPS, "grouped": []},
    threshold=(0.1, "the share of all advantage that may go to brevity among wrong answers"),
)
def shaping_only_signal(t: Tables, _: float) -> Evidence:
    """Groups whose outcome, such as accuracy, is flat while their total reward is not. It is a
    warning if much of a run's advantage goes to the shorter of wrong answers, and otherwise info.

    Normalisation gives a small shaping term the force of a full success. In an all-wrong group
    the shortest wrong answer wins, and the group slips past dynamic sampling.

    When ranking equally right answers by length or format is intended.

    Apply the shaping to right answers only, or filter groups on the outcome.
    """
    groups, low, high = _with_outcome(t), pl.col("outcome_min"), pl.col("outcome_max")
    shaped = groups.filter(pl.col("signal") == "mixed", is_flat(low, high))
    all_wrong = (~succeeds(high, t.settings.success_threshold)).alias("all_wrong")
    detail = worded(
        "outcome {}, rewards {} to {}", short(low), short("reward_min"), short("reward_max")
    )
    columns = [all_wrong, "reward_min", "reward_max", "advantage_mass"]
    return Evidence(height(groups), listing(shaped, detail, *columns))


@shaping_only_signal.wording
def _(t: Tables, found: pl.DataFrame, threshold: float) -> Wording:
    mixed = _with_outcome(t).filter(signal="mixed")
    force = found["advantage_mass"].sum() / (one(mixed, pl.col("advantage_mass").sum()) or 1)
    names = listed(t["runs"].collect()["outcome"].drop_nulls().unique().sort())
    message = (
        f"In {counted(len(found), 'group')} the outcome ({names}) is flat, so the rest of the "
        "reward (the shaping) alone ranks the rollouts. These "
        f"groups carry {force:.0%} of all advantage. All-wrong groups among them: "
        f"{found['all_wrong'].sum():,}."
    )
    if _pays_for_giving_up(t, found, threshold):
        return Wording(f"{message} In those, the shorter wrong answer wins.")
    action = "Keep it, if you mean to teach what the shaping rewards, such as a format."
    return Wording(message, "info", action)


def _pays_for_giving_up(t: Tables, found: pl.DataFrame, threshold: float) -> bool:
    """Whether much of some run's advantage goes to being brief where every answer is wrong."""
    wrong, mass = found.lazy().filter("all_wrong", IS_TRAINING), pl.col("advantage_mass").sum()
    reward, length = finite(pl.col("reward")), pl.coalesce("response_tokens", "response_chars")
    rows = (
        t["grouped"]
        .join(wrong, GROUP_KEY, "semi", nulls_equal=True)
        .select(*GROUP_KEY, reward=reward, length=length)
        .drop_nulls(["reward", "length"])
    )
    apart = [pl.col(name) - pl.col(name).mean().over(GROUP_KEY) for name in ("reward", "length")]
    runs = (
        rows.with_columns(*apart, level=pl.col("reward").round(6))
        .group_by("run_id")
        .agg(levels=pl.col("level").n_unique(), correlation=pl.corr("reward", "length"))
        .filter(pl.col("levels") > _MOST_BONUS_LEVELS, pl.col("correlation") < _FOLLOWS_BREVITY)
        .join(wrong.group_by("run_id").agg(theirs=mass), "run_id")
        .join(compared(t).group_by("run_id").agg(whole=mass), "run_id")
    )
    return height(runs.filter(pl.col("theirs") >= threshold * pl.col("whole"))) > 0


@check(
    "warning",
    "groups",
    needs={"group_facts": [], "sums": []},
    threshold=(0.8, "the share of within-group reward variance that it explains"),
)
def dominant_component(t: Tables, threshold: float) -> Evidence:
    """An auxiliary component that decides the ranking in groups with right and wrong answers.
    The evidence is the groups in which a wrong answer outranks a right one.

    The policy is pushed towards that component at the cost of the task.

    When the weights are meant that way, as for a safety penalty.

    Lower its weight, or normalise each component apart (GDPO).
    """
    contested = _with_outcome(t).filter(pl.col("outcome_min") < pl.col("outcome_max"))
    own, shared, whole = pl.col("own_squares"), pl.col("products"), pl.col("reward_squares")
    part = pl.col("variance_share")
    leaders = (
        sum_rewards(t)
        .drop_nulls("name")
        .group_by("run_id", "split", "name")
        .agg(own.sum(), shared.sum(), whole.sum())
        # A copy of the total explains everything and nothing.
        .filter(own > 0, whole > 0, own + whole - 2 * shared > 1e-9 * whole)
        .with_columns(variance_share=shared**2 / (own * whole))
        .filter(part == part.max().over("run_id", "split"), part > threshold)
        .join(t["runs"].select("run_id", name="outcome"), ["run_id", "name"], "anti")
        .sort("name")
        .unique(["run_id", "split"], keep="first")
        .select("run_id", "split", "variance_share", component="name")
    )
    inverted = pl.col("inverted").fill_null(False)
    groups = contested.filter(
        (inverted.mean() >= 0.1).over("run_id"), inverted, pl.len().over("run_id") > 2
    )
    groups = groups.join(leaders, ["run_id", "split"], nulls_equal=True, maintain_order="left")
    detail = pl.lit("a wrong answer outranks a right one")
    found = listing(groups, detail, "component", "variance_share")
    return in_components(t, Evidence(height(contested), found))


@dominant_component.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    name, share = found.select("component", "variance_share").row(0)
    return Wording(
        f'The component "{name}" explains {share:.0%} of the reward\'s variance among right and '
        "wrong siblings."
    )


@check(
    "warning",
    "groups",
    needs={"coverage": ["response_key"], "group_facts": [], "cases": []},
    threshold=(0.1, "the share of a run's groups that may repeat themselves"),
)
def duplicate_responses(t: Tables, threshold: float) -> Evidence:
    """Training groups in which at most half of the long responses (32 tokens or 128 characters)
    are distinct.

    Copies explore nothing, so the group is smaller than it looks. Samplers that share a seed are
    one cause, and a collapsed policy another.

    With greedy decoding, or a task that has one natural answer.

    If it was so from the start, check the sampler's seeds and temperature.
    """
    long = pl.col("n_long") - pl.col("n_repeats").fill_null(0)
    groups = t["group_facts"].filter(IS_TRAINING, long > 1, 2 * long > pl.col("n_rollouts"))
    if not (total := height(groups)):
        raise Skipped("no training group of long responses", "Short answers repeat by chance.")
    repeats = 2 * pl.col("n_distinct_long") <= long
    copied = groups.filter(repeats, repeats.mean().over("run_id") > threshold)
    detail = worded("{} long responses, {} distinct", "n_long", "n_distinct_long")
    copied = copied.collect().lazy()
    loops = (t["cases"] if height(copied) else empty("cases").lazy()).filter(name="loop")
    looping = loops.select(GROUP_KEY).unique().with_columns(is_loop=True)
    copied = copied.join(looping, GROUP_KEY, "left", nulls_equal=True, maintain_order="left")
    columns = ["n_long", "n_distinct_long", pl.col("is_loop").fill_null(False)]
    return Evidence(total, listing(copied, detail, *columns))


@duplicate_responses.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    copies = int((found["n_long"] - found["n_distinct_long"]).sum())
    wording = Wording(f"{counted(copies, 'response')} repeat a sibling word for word.")
    # Shared seeds repeat themselves from the first step on.
    steps = t["group_facts"].join(found.lazy(), "run_id", "semi").filter(IS_TRAINING)
    first, last = steps.select(a=pl.min("step"), b=pl.max("step")).collect().row(0)
    began = one(found, pl.col("step").quantile(0.1, "lower"))
    if one(found, pl.col("is_loop").mean()) > 0.5:
        wording.action = "They are loops. Find what broke the policy, with `rlgroup changes`."
    elif first is not None and began is not None and began > first + (last - first) / 4:
        wording.action = "The policy has lost its variety. Look at the entropy and learning rate."
    return wording
