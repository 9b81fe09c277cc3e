"""Checks on a reward or component over time: stuck at one value, or no longer logged."""

import json
import re

import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped, Wording, check
from rlgroup_frames._checks.queries import (
    aggregate,
    count_steps,
    describe,
    list_evidence,
    short,
    skip_if_many_components,
    sum_rewards,
)
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._transforms.frames import PLACE, STEP_KEY, component, is_flat
from rlgroup_frames._words import format_number, list_some, pluralize
from rlgroup_frames.schema._reward_names import is_reward_like

_SERIES = ["run_id", "split", "data_source", "name"]
_LEAST_GROUPS = 20
_PENALTY = re.compile("penal|overlong|cost|violat|error|fail|timeout", re.IGNORECASE)
# A constant stretch counts as chance unless this many of its groups should have had another value.
_SURPRISE = 7
_NEAR_STEPS = 5
_OF_SOURCE = (" of " + pl.col("data_source")).fill_null("")


@check(
    "warning",
    "rollouts",
    needs={"sums": [], "answer_steps": [], "rollouts": [], "examined": []},
    threshold=(200, "the fewest rollouts that must have the one value, in at least 20 groups"),
)
def dead_reward(t: Tables, threshold: float) -> Evidence:
    """A data source's reward has one single value over consecutive steps, or a reward component
    stays at one value of 0 or below.

    This is what a grader looks like when it swallows its exceptions. The policy learns nothing from
    a reward that never varies.

    The tasks may instead be far too hard, or all solved. Nothing is reported if nearby steps have
    almost the same reward, or for a penalty that never applies.

    Run the grader on a known good answer from this data source.
    """
    n, low, mean, name = pl.col("n"), pl.col("low"), pl.col("mean"), pl.col("name")
    figures = _combine_steps(sum_rewards(t)).collect()
    scorers = {part for text in t["runs"].collect()["weights"] for part in json.loads(text)}
    scorers |= set(filter(is_reward_like, figures["name"].drop_nulls().unique()))
    watched = [part for part in scorers if not _PENALTY.search(part)]
    steps = figures.filter(n > 0, name.is_null() | name.is_in(watched))
    enough = (n.sum() >= threshold) & (pl.col("n_groups").sum() >= _LEAST_GROUPS)
    steps = steps.filter(enough.over(_SERIES)).sort(*_SERIES, "step")
    if steps.is_empty():
        remedy = f"The check needs {threshold:g}, in {_LEAST_GROUPS} groups of one data source."
        raise Skipped("too few rollouts per data source", remedy)
    total = int(steps.filter(name.is_null())["n"].sum())
    span = (pl.col("high").max() - low.min()).over(_SERIES)
    near = mean.rolling_mean(_NEAR_STEPS, min_samples=1)
    ahead = mean.reverse().rolling_mean(_NEAR_STEPS, min_samples=1).reverse()
    steps = steps.with_columns(
        value=pl.when(is_flat(low, pl.col("high"))).then(low.round(6)),
        before=near.shift(1).over(_SERIES),
        after=ahead.shift(-1).over(_SERIES),
        span=span,
    ).with_columns(stretch=pl.struct(*_SERIES, "value").rle_id())
    neighbors = pl.coalesce(pl.col("before").first(), pl.col("after").last())
    expected = (neighbors - low.first()).abs() / pl.col("span").first() * pl.col("n_groups").sum()
    # Environments that share a log fill in each other's components with 0. Such a component is not
    # dead if its data source still reaches the top reward by other components.
    best = pl.col("high").filter(name.is_null()).max()
    is_filler = (
        (pl.col("span") == 0)
        & (pl.col("span").max().over("run_id", "name") > 0)
        & (best.over("run_id", "data_source") >= 0.95 * best.over("run_id"))
    )
    dead = steps.filter(
        pl.col("value").is_not_null() & (name.is_null() | ((low <= 0) & ~is_filler)),
        (enough & (expected.is_null() | (expected >= _SURPRISE))).over("stretch"),
    )
    # If the total is dead, do not list its components too.
    where = [*STEP_KEY, "data_source"]
    dead = dead.filter(name.is_null() | ~name.is_null().any().over(where)).sort(*where, "name")
    dead = dead.with_columns(name.fill_null("reward"))
    detail = describe("{}{} is {} in all {} rollouts", name, _OF_SOURCE, short("value"), n)
    found = list_evidence(dead, detail, "data_source", "name", "value", n.alias("n_rollouts"))
    return skip_if_many_components(t, Evidence(total, found))


def _combine_steps(figures: pl.LazyFrame) -> pl.LazyFrame:
    """Combine the rows of one step. Events without a step may span several partitions."""
    n = pl.col("n")
    return figures.group_by(*_SERIES, "step", maintain_order=True).agg(
        pl.col(PLACE).first(),
        pl.col("n", "n_groups").sum(),
        pl.col("low").min(),
        pl.col("high").max(),
        mean=(pl.col("mean") * n).sum() / n.sum(),
    )


@dead_reward.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    stuck = found.select(
        describe("{}{} stays at {}", "name", _OF_SOURCE, short("value"))
    ).to_series()
    rollouts = found.group_by(*STEP_KEY, "data_source").agg(pl.col("n_rollouts").max())
    wording = Wording(
        f"A grader seems dead: {list_some(stuck.unique(maintain_order=True))}.",
        count=int(rollouts["n_rollouts"].sum()),
    )
    where = [*STEP_KEY, "data_source"]
    unrewarded = found.filter(pl.col("value") <= 0)
    is_format = pl.col("name").str.contains("(?i)format|tag|think|xml")
    answers = t["answer_steps"].join(
        unrewarded.lazy().filter(~is_format), where, "semi", nulls_equal=True
    )
    if right := aggregate(answers, pl.col("n_right").sum()):
        wording.message += (
            f" Yet {pluralize(right, 'answer')} in those steps match the reference, so the "
            "grader is at fault."
        )
        wording.action = "Run the grader on a right answer. It may expect another format."
    elif len(unrewarded) and (tag := _find_template_tag(t, unrewarded.head(1).select(where))):
        wording.message += f" The prompts end in <{tag}>, so the responses only close that tag."
        wording.action = f"Let the format reward accept a response that lacks the opening <{tag}>."
    elif len(unrewarded) and (lost := _find_lost_tag(t, unrewarded)):
        name, (tag, step) = unrewarded["name"][0], lost
        wording.message = (
            f"The policy stopped writing <{tag}> by step {step}, and so {name} stays at "
            f"{format_number(unrewarded['value'][0])}. Earlier, the responses that scored "
            "had that tag."
        )
        wording.action = (
            f"The grader is probably fine. Give {name} more weight, or find what rewards leaving "
            f"<{tag}> out. Once no sibling writes it, the reward cannot bring it back."
        )
    return wording


def _find_lost_tag(t: Tables, dead: pl.DataFrame) -> tuple[str, int] | None:
    """Find a tag that the policy stopped writing when a score died, and the step it was gone by."""
    name, first = dead["name"][0], dead["step"].min()
    if first is None:
        return None
    score = pl.col("reward") if name == "reward" else component(name)
    source = pl.col("data_source").eq_missing(pl.lit(dead["data_source"][0], pl.String))
    rows = t["examined"].filter(source, run_id=dead["run_id"][0]).drop_nulls("words")
    found = rows.select("step", "words", has_scored=score > 0).collect()
    before, since = found.filter(pl.col("step") < first), found.filter(pl.col("step") >= first)
    scoring = before.filter("has_scored")["words"]
    if len(scoring) < 2 or since.is_empty():
        return None
    for tag in dict.fromkeys(re.findall(r"<\w{1,24}>", scoring[0])):
        kept = since.filter(pl.col("words").str.contains(tag, literal=True))["step"].sort()
        has_it = scoring.str.contains(tag, literal=True)
        if has_it.sum() >= 0.9 * len(scoring) and len(kept) < 0.05 * len(since):
            is_gone = len(kept) and kept[-1] < since["step"].sort()[len(since) // 2]
            return tag[1:-1], kept[-1] + 1 if is_gone else since["step"].sort()[0]
    return None


def _find_template_tag(t: Tables, step: pl.DataFrame) -> str | None:
    """A tag that most of a step's prompts open, and that their responses close without opening."""
    tag = pl.col("prompt").str.extract(r"<(\w+)>\s*$")
    opens, closes = (
        pl.col("response").str.contains(pl.format(form, tag), literal=True)
        for form in ("<{}>", "</{}>")
    )
    rows = t["rollouts"].filter(pl.col("step").eq_missing(step["step"].item()))
    tags = rows.join(step.lazy(), step.columns, "semi", nulls_equal=True).select(
        pl.when(closes & ~opens).then(tag)
    )
    found = tags.collect().to_series()
    return str(found.drop_nulls().mode().min()) if 2 * found.count() > len(found) else None


@check("warning", "steps", needs={"sums": []})
def vanishing_component(t: Tables, _: float) -> Evidence:
    """A reward component is missing from some steps, although earlier steps of the data source had
    it for every rollout.

    The total reward may have lost a term. Filters and metrics that read the component fail, or use
    a default.

    This is expected if you changed the reward.

    Have the grader return the same keys and types on every code path.
    """
    n, step = pl.col("n"), pl.col("step")
    steps = sum_rewards(t).drop_nulls(["name", "step"]).collect()
    steps = steps.filter((pl.len() > 1).over(_SERIES))
    if steps.is_empty():
        raise Skipped("no reward components over several steps", "Log each as a field of its own.")
    complete = (n == pl.col("n_rollouts")).filter(n > 0).all() & (n.sum() >= 8)
    gone = steps.filter(
        n == 0, complete.over(_SERIES), step > step.filter(n > 0).min().over(_SERIES)
    )
    gone = gone.group_by(STEP_KEY, maintain_order=True).agg(
        pl.col(PLACE).first(), names=pl.col("name").unique().sort()
    )
    detail = describe("no {}", pl.col("names").list.join(", "))
    total = steps.select(STEP_KEY).n_unique()
    return skip_if_many_components(t, Evidence(total, list_evidence(gone, detail, "names")))


@vanishing_component.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    names = sorted({name for names in found["names"] for name in names})
    quoted = list_some(f'"{name}"' for name in names)
    return Wording(f"The reward component {quoted} is no longer logged in {count_steps(found)}.")
