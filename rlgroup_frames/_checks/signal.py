"""Checks on whether the rewards within a group give a useful gradient."""

import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped, Wording, check
from rlgroup_frames._checks.queries import (
    aggregate,
    count_rows,
    describe,
    list_evidence,
    select_comparable,
    short,
    skip_if_many_components,
    sum_rewards,
)
from rlgroup_frames._engine.registry import Tables, empty
from rlgroup_frames._tables.runs import choose_length_column
from rlgroup_frames._transforms.frames import (
    GROUP_KEY,
    IS_TRAINING,
    TOLERANCE,
    finite,
    is_flat,
    succeeds,
)
from rlgroup_frames._transforms.groups import FLAT
from rlgroup_frames._words import list_some, pluralize

_CLASSES = {
    "all_min": "at the lowest reward",
    "all_max": "at the highest",
    "constant": "in between",
}
_ADVICE = {
    "all_min": "In many groups every rollout fails. Check that the grader accepts a good answer to "
    "those prompts, then add easier ones or sample larger groups (`rlgroup whatif`).",
    "all_max": "Retire solved prompts (`rlgroup prompts`), or try dynamic sampling "
    "(`rlgroup whatif`).",
    "constant": "Read what gets this reward. The grader may be too coarse to rank the rollouts.",
}
# Below this share of flat groups, there is nothing to do about them.
_NORMAL_SHARE = 0.2
# If wrong answers get more distinct rewards than this, the shaping is continuous and not a format
# bonus.
_MOST_BONUS_LEVELS = 6
# Reward follows brevity if its correlation with length, among siblings, is below this.
_FOLLOWS_BREVITY = -0.5
_ALL_EQUAL = describe("all {} rewards are {}", "n_scored", short("reward_mean"))
# An advantage below this share of its run's largest is rounding noise.
_NEGLIGIBLE = 1e-3
_ADVICE_ON_ADVANTAGES = (
    "Check whether those advantages are intended. They can come from a penalty that is not in the "
    "logged reward, or from a baseline that groups share."
)


_NEEDS_GROUPS: dict[str, list[str]] = {"group_facts": []}


def _add_advantage(groups: pl.LazyFrame) -> pl.LazyFrame:
    """Add `advantage`: a group's largest absolute advantage, or null if that is negligible."""
    size = pl.coalesce("max_logged", "max_computed")
    noise = (_NEGLIGIBLE * size.max().over("run_id")).clip(TOLERANCE)
    return groups.with_columns(advantage=pl.when(size > noise).then(size))


def _describe_advantages(found: pl.DataFrame) -> str:
    """Say how many flat groups have a nonzero advantage."""
    count, top = found["advantage"].count(), aggregate(found, pl.max("advantage"))
    return f"Yet the advantages are not 0 in {count:,} of them, and reach {top:.2g}."


@check(
    "warning",
    "groups",
    needs={**_NEEDS_GROUPS, "suspicions": []},
    threshold=(
        0.75,
        "it warns if this share of the groups in a run's second half are flat and unsolved",
    ),
)
def flat_groups(t: Tables, _: float) -> Evidence:
    """All rollouts of a training group have the same reward. It is a warning only if the run is
    stuck: either every group is flat, or most groups in its second half are flat below the highest
    reward.

    Every advantage in a flat group is 0, so generating it gives no gradient. The finding says so if
    the logged advantages are not 0, as with a separate length penalty or a batch-wide baseline.

    Every healthy run has some flat groups, especially with binary rewards and small groups. That is
    only info.

    Where all rollouts succeed, retire the prompts (`rlgroup prompts`). Where all fail, test the
    grader, and then add easier prompts or sample larger groups (`rlgroup whatif`).
    """
    groups = select_comparable(t)
    flat = _add_advantage(groups).filter(pl.col("signal").is_in(FLAT))
    columns = ["signal", "reward_mean", "response_chars", "response_tokens", "advantage"]
    return Evidence(count_rows(groups), list_evidence(flat, _ALL_EQUAL, *columns))


@flat_groups.wording
def _(t: Tables, found: pl.DataFrame, threshold: float) -> Wording:
    length, trained = choose_length_column(t), aggregate(found, IS_TRAINING.any())
    spent = aggregate(
        t["group_facts"].filter(IS_TRAINING if trained else ~IS_TRAINING), pl.col(length).sum()
    )
    share = len(found) / count_rows(select_comparable(t))
    sizes = {name: len(found.filter(signal=name)) for name in _CLASSES}
    parts = list_some(f"{n:,} {_CLASSES[name]}" for name, n in sizes.items() if n)
    if not trained:
        message = f"In {share:.0%} of the evaluation's groups all rewards are equal: {parts}."
        return Wording(message, "info", "Nothing: no gradient comes from an evaluation.")
    unit = "tokens" if length == "response_tokens" else "text"
    cost = f" ({found[length].sum() / spent:.0%} of generated {unit})" if spent else ""
    message = (
        f"{share:.0%} of groups{cost} give no gradient, because their rewards are all equal: "
        f"{parts}."
    )
    if n_nonzero := found["advantage"].count():
        message = f"{share:.0%} of groups{cost} have equal rewards: {parts}. "
        message += _describe_advantages(found)
    stuck = found.join(_find_stuck_runs(t, threshold), "run_id", "semi")
    if stuck.is_empty() and 2 * n_nonzero > len(found):
        return Wording(message, "info", _ADVICE_ON_ADVANTAGES)
    if stuck.is_empty() and share < _NORMAL_SHARE:
        return Wording(message, "info", "Nothing. This many flat groups are normal.")
    relevant = stuck if len(stuck) else found
    unsolved = relevant.filter(pl.col("signal") != "all_max")
    kinds = (unsolved if len(stuck) and len(unsolved) else relevant)["signal"]
    kind = max(_CLASSES, key=lambda name: int((kinds == name).sum()))
    action = _ADVICE[kind]
    if share == 1 and aggregate(found, pl.max("reward_mean") <= 0):
        action = "No rollout was ever rewarded. Run the grader on a known good answer."
    elif kind == "all_max" and count_rows(t["suspicions"].join(relevant.lazy(), "run_id", "semi")):
        action = "Some passes are suspicious. Read them first, with `rlgroup behaviors`."
    return Wording(message, None if len(stuck) else "info", action)


def _find_stuck_runs(t: Tables, threshold: float) -> pl.DataFrame:
    """The runs in which every group is flat, or most later groups are flat and unsolved."""
    is_flat_group, step = pl.col("signal").is_in(FLAT), pl.col("step").fill_null(0)
    unsolved = is_flat_group & (pl.col("signal") != "all_max")
    lately = unsolved.filter(step >= step.median()).mean()
    runs = (
        select_comparable(t)
        .group_by("run_id")
        .agg(stuck=(lately >= threshold) | is_flat_group.all())
    )
    return runs.filter("stuck").collect()


@check("info", "groups", needs=_NEEDS_GROUPS)
def constant_reward_group(t: Tables, _: float) -> Evidence:
    """All rollouts of a group have the same reward, which is neither the lowest nor the highest
    possible.

    Like any flat group, it gives no policy gradient. But filters treat it differently: a filter on
    the standard deviation drops it, and a filter on the mean reward keeps it. Keeping it does not
    help a critic either, because GRPO's returns are 0 there.

    This is expected if the value is partial credit that every rollout gets, such as a format
    reward.

    Read what gets this reward. If the range is wrong, set it with --reward-range.
    """
    groups = select_comparable(t)
    constant = _add_advantage(groups).filter(signal="constant")
    return Evidence(
        count_rows(groups), list_evidence(constant, _ALL_EQUAL, "reward_mean", "advantage")
    )


@constant_reward_group.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    values = list_some(f"{v:g}" for v in found["reward_mean"].round(4).unique().sort())
    how = "declared" if t.settings.reward_range else "inferred"
    effect = "Such groups give no policy gradient."
    if found["advantage"].count():
        effect = _describe_advantages(found)
    return Wording(
        f"In {pluralize(len(found), 'group')} all rewards are equal at {values}, inside the {how} "
        f"reward range. {effect}"
    )


def _select_with_outcome(t: Tables) -> pl.LazyFrame:
    groups = select_comparable(t).filter(pl.col("n_outcomes") >= pl.col("n_scored"))
    if not count_rows(groups):
        remedy = "Log one, such as `acc`, and name it with --metric."
        raise Skipped("no outcome among its reward components", remedy)
    return groups


@check(
    "warning",
    "groups",
    needs={**_NEEDS_GROUPS, "grouped": []},
    threshold=(0.1, "it warns if this share of all advantage ranks wrong answers by their brevity"),
)
def shaping_only_signal(t: Tables, _: float) -> Evidence:
    """All rollouts of a group have the same outcome, such as accuracy, so only the rest of the
    reward (the shaping) ranks them. It is a warning if much of the run's advantage favors the
    shorter of several wrong answers. Otherwise it is info.

    Normalization makes a small shaping term as strong as a real success. If all answers are wrong,
    the shortest one wins, and dynamic sampling does not filter the group out.

    This is fine if you mean to rank equally right answers by length or format.

    Apply the shaping to right answers only, or filter groups on the outcome.
    """
    groups, low, high = _select_with_outcome(t), pl.col("outcome_min"), pl.col("outcome_max")
    shaped = groups.filter(pl.col("signal") == "mixed", is_flat(low, high))
    all_wrong = (~succeeds(high, t.settings.success_threshold)).alias("all_wrong")
    detail = describe(
        "outcome {}, rewards {} to {}", short(low), short("reward_min"), short("reward_max")
    )
    columns = [all_wrong, "reward_min", "reward_max", "advantage_mass"]
    return Evidence(count_rows(groups), list_evidence(shaped, detail, *columns))


@shaping_only_signal.wording
def _(t: Tables, found: pl.DataFrame, threshold: float) -> Wording:
    mixed = _select_with_outcome(t).filter(signal="mixed")
    force = found["advantage_mass"].sum() / (aggregate(mixed, pl.col("advantage_mass").sum()) or 1)
    names = list_some(t["runs"].collect()["outcome"].drop_nulls().unique().sort())
    message = (
        f"In {pluralize(len(found), 'group')} all rollouts have the same outcome ({names}), "
        "so only "
        f"the rest of the reward (the shaping) ranks them. These groups carry {force:.0%} of all "
        f"advantage. In {found['all_wrong'].sum():,} of them every answer is wrong"
    )
    if _rewards_giving_up(t, found, threshold):
        return Wording(f"{message}, and the shorter wrong answer wins.")
    action = "Nothing, if the policy should learn what the shaping rewards, such as a format."
    return Wording(f"{message}.", "info", action)


def _rewards_giving_up(t: Tables, found: pl.DataFrame, threshold: float) -> bool:
    """Whether much of a run's advantage rewards brevity in groups where every answer is wrong."""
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
        .join(select_comparable(t).group_by("run_id").agg(whole=mass), "run_id")
    )
    return count_rows(runs.filter(pl.col("theirs") >= threshold * pl.col("whole"))) > 0


@check(
    "warning",
    "groups",
    needs={"group_facts": [], "sums": []},
    threshold=(
        0.8,
        "the share of the reward's variance within groups that the component must explain",
    ),
)
def dominant_component(t: Tables, threshold: float) -> Evidence:
    """A reward component other than the outcome decides the ranking in groups that have both right
    and wrong answers. The evidence lists the groups in which a wrong answer outranks a right one.

    The policy is trained to raise that component at the cost of the task.

    This is fine if the weights are meant that way, as for a safety penalty.

    Lower the component's weight, or normalize each component separately (GDPO).
    """
    contested = _select_with_outcome(t).filter(pl.col("outcome_min") < pl.col("outcome_max"))
    own, shared, whole = pl.col("own_squares"), pl.col("products"), pl.col("reward_squares")
    part = pl.col("variance_share")
    leaders = (
        sum_rewards(t)
        .drop_nulls("name")
        .group_by("run_id", "split", "name")
        .agg(own.sum(), shared.sum(), whole.sum())
        # Skip a component that is just a copy of the total.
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
    found = list_evidence(groups, detail, "component", "variance_share")
    return skip_if_many_components(t, Evidence(count_rows(contested), found))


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
    threshold=(0.1, "the largest share of a run's groups that may be mostly copies"),
)
def duplicate_responses(t: Tables, threshold: float) -> Evidence:
    """In some training groups, at most half of the long responses are distinct. A response is long
    if it has at least 32 tokens or 128 characters.

    Copies explore nothing, so the group is smaller than it looks. Common causes are samplers that
    share a seed, and a collapsed policy.

    This is expected with greedy decoding, or if the task has one natural response.

    If the copies were there from the start, check the sampler's seeds and temperature.
    """
    long = pl.col("n_long") - pl.col("n_repeats").fill_null(0)
    groups = t["group_facts"].filter(IS_TRAINING, long > 1, 2 * long > pl.col("n_rollouts"))
    if not (total := count_rows(groups)):
        raise Skipped("no training group of long responses", "Short ones can be equal by chance.")
    repeats = 2 * pl.col("n_distinct_long") <= long
    copied = groups.filter(repeats, repeats.mean().over("run_id") > threshold)
    detail = describe("{} long responses, {} distinct", "n_long", "n_distinct_long")
    copied = copied.collect().lazy()
    loops = (t["cases"] if count_rows(copied) else empty("cases").lazy()).filter(name="loop")
    looping = loops.select(GROUP_KEY).unique().with_columns(is_loop=True)
    copied = copied.join(looping, GROUP_KEY, "left", nulls_equal=True, maintain_order="left")
    columns = ["n_long", "n_distinct_long", pl.col("is_loop").fill_null(False)]
    return Evidence(total, list_evidence(copied, detail, *columns))


@duplicate_responses.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    copies = int((found["n_long"] - found["n_distinct_long"]).sum())
    wording = Wording(f"{pluralize(copies, 'response')} repeat a sibling word for word.")
    # Shared seeds would cause copies from the first step on.
    steps = t["group_facts"].join(found.lazy(), "run_id", "semi").filter(IS_TRAINING)
    first, last = steps.select(a=pl.min("step"), b=pl.max("step")).collect().row(0)
    began = aggregate(found, pl.col("step").quantile(0.1, "lower"))
    if aggregate(found, pl.col("is_loop").mean()) > 0.5:
        wording.action = (
            "The copies are loops. Use `rlgroup changes` to find what broke the policy."
        )
    elif first is not None and began is not None and began > first + (last - first) / 4:
        wording.action = "The policy has lost diversity. Check the entropy and the learning rate."
    return wording
