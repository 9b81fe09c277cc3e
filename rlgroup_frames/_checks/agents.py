"""Checks on tool calls and turns."""

import polars as pl

from rlgroup_frames._checks.base import Evidence, Skipped, Wording, check
from rlgroup_frames._checks.levels import word_level
from rlgroup_frames._checks.needs import NO_TURNS
from rlgroup_frames._checks.queries import (
    IS_UNMASKED,
    ROLLOUT_KEY,
    count_rollouts,
    count_rows,
    describe,
    list_evidence,
    name_source,
    select_having,
    short,
)
from rlgroup_frames._engine.registry import Tables
from rlgroup_frames._secrets import mask_column
from rlgroup_frames._tables.runs import has_quirk
from rlgroup_frames._transforms.frames import IDENTITY, IS_TRAINING, PLACE, SOURCE_KEY, count
from rlgroup_frames._words import list_some, pluralize, shorten
from rlgroup_frames.schema._blame import CALL_ERROR, SERVICE_ERROR
from rlgroup_frames.schema._quirks import Quirk

_NEEDS_CALLS = {"tool_calls": ["position"], "rollouts": [], "cases": [], "turn_counts": []}
_ENDS_THE_EPISODE = (
    r"(?i)finish|submit|final|answer|done|(?:^|_)end|stop|terminate|transfer|respond|exit|complete"
    r"|give_?up"
)
_FEWEST_CALLS, _FEWEST_GROUPS = 10, 3
# An error's share is taken over this many steps at a time.
_OUTAGE_STEPS = 3
# An error begins suddenly if its share is this many times what it was in all earlier steps.
_SUDDEN = 5


def _count_rollouts_by_step(t: Tables) -> pl.DataFrame:
    return t["turn_counts"].group_by(*SOURCE_KEY, "step").agg(pl.col("n").sum()).collect()


@check(
    "warning",
    "rollouts",
    needs=_NEEDS_CALLS,
    threshold=(0.05, "it warns from this share of a data source's rollouts"),
)
def malformed_tool_call(t: Tables, _: float) -> Evidence:
    """The policy writes tool calls that are not closed, do not parse, name no tool, or never get a
    reply.

    Each such call ends the episode or wastes a turn. When they become more frequent, a collapse
    often follows.

    A few are normal. The check ignores responses that were cut off, a last call at the turn limit,
    tools that end the episode, and tasks that grade calls without running them.

    Compare these calls with what the parser accepts. Mask or penalize the rollouts that have them.
    """
    answered, is_well_formed = pl.col("is_error").is_not_null(), pl.col("well_formed")
    calls, tool = t["tool_calls"], [*SOURCE_KEY, "tool"]
    sources = calls.group_by(SOURCE_KEY).agg(runs_calls=answered.any() | ~is_well_formed.any())
    tools = calls.group_by(tool).agg(is_answered=answered.mean() > 0.5)
    limits = (
        t["turn_counts"].group_by(SOURCE_KEY).agg(most=pl.max("n_turns"), lowest=pl.min("lowest"))
    )
    cut_off = t["cases"].filter(name="cut off").select(*IDENTITY, "cut_off")
    facts = t["rollouts"].select(*IDENTITY, "reward", "status").join(cut_off, IDENTITY, "left")
    suspects = calls.filter(~is_well_formed | ~answered).with_columns(
        mask_column(pl.col("arguments")).str.head(60)
    )
    for table, key in (
        (sources, SOURCE_KEY),
        (tools, tool),
        (limits, SOURCE_KEY),
        (facts.unique(IDENTITY), IDENTITY),
    ):
        suspects = suspects.join(table, key, nulls_equal=True, maintain_order="left")
    is_last = pl.col("turn") >= pl.col("n_turns")
    is_terminal = ~pl.col("is_answered") & (
        pl.col("tool").str.contains(_ENDS_THE_EPISODE)
        | (pl.col("reward") > pl.col("lowest")).any().over(tool)
    )
    # In an event log a result appears only in the next call, so the last result is never logged.
    is_unseen = (pl.col("n_turns") >= pl.col("most")) | has_quirk(t, Quirk.LOGS_EVENTS)
    was_stopped = (pl.col("cut_off") | (pl.col("status") == "error")).fill_null(False)
    excused = is_last & (was_stopped | (is_well_formed & (is_terminal | is_unseen)))
    rows = suspects.filter("runs_calls", ~excused.fill_null(False)).unique(
        IDENTITY, keep="first", maintain_order=True
    )
    problem = pl.col("problem").fill_null("never answered")
    detail = describe(
        "{}: {} {}", problem, "tool", pl.col("arguments").str.replace_all(r"\s+", " ")
    )
    total = count_rollouts(t)
    return Evidence(total, list_evidence(rows, detail, "data_source", "tool", problem))


@malformed_tool_call.wording
def _(t: Tables, found: pl.DataFrame, threshold: float) -> Wording:
    counts = found["problem"].value_counts().sort("count", "problem", descending=True)
    kinds = list_some(f"{n:,} {problem}" for problem, n in counts.iter_rows())
    what = f"rollouts{{}} have a broken tool call: {kinds}"
    return word_level(found, _count_rollouts_by_step(t), threshold, what)


@check(
    "warning",
    "rollouts",
    needs={**_NEEDS_CALLS, "tool_calls": ["is_error"]},
    threshold=(0.2, "one error's largest allowed share of a tool's results, over three steps"),
)
def tool_outage(t: Tables, threshold: float) -> Evidence:
    """A tool returns the same error for many different calls and several prompts, within a few
    steps. The error must blame a service, as a timeout does, or begin suddenly without blaming the
    call. Any other error must make up 80% of the tool's results.

    The policy is graded in a broken environment, and learns to avoid the tool.

    The tool may be fine if the policy keeps making the same mistake.

    Fix the tool, and leave the rollouts in which it failed out of the loss.
    """
    error, tool = pl.col("error"), ["run_id", "tool"]
    kind = (
        pl.when(error.str.contains(SERVICE_ERROR))
        .then(error.str.replace_all(r"\b[0-9a-f]{8,}\b|\d+", "N"))
        .otherwise(error)
    )
    results = t["tool_calls"].drop_nulls("is_error")
    steps = results.group_by(*tool, "step").len("n").sort("step").collect()
    failures = results.filter("is_error").select(
        *ROLLOUT_KEY, *PLACE, "tool", "error", kind=kind, call=pl.col("arguments").hash()
    )
    varied = (pl.col("call").n_unique() >= _FEWEST_CALLS) & (
        pl.struct("step", "group_id").n_unique() >= _FEWEST_GROUPS
    )
    errors = failures.filter(varied.over(*tool, "kind")).collect()
    hits, cases = (
        pl.col(name).rolling_sum(_OUTAGE_STEPS, min_samples=1).over(*tool, "kind")
        for name in ("k", "n")
    )
    earlier_hits, earlier_cases = (
        pl.col(name).cum_sum().shift(_OUTAGE_STEPS, fill_value=0).over(*tool, "kind")
        for name in ("k", "n")
    )
    is_sudden = (earlier_cases >= _FEWEST_CALLS) & (
        _SUDDEN * earlier_hits / earlier_cases < hits / cases
    )
    says = pl.col("kind").str.contains
    is_suspect = says(SERVICE_ERROR) | (is_sudden & ~says(CALL_ERROR))
    least = pl.when(is_suspect).then(threshold).otherwise(max(0.8, threshold))
    outages = (
        steps.join(
            errors.select(*tool, "kind").unique(), tool, nulls_equal=True, maintain_order="left"
        )
        .join(
            errors.group_by(*tool, "kind", "step").len("k"),
            [*tool, "kind", "step"],
            "left",
            nulls_equal=True,
            maintain_order="left",
        )
        .with_columns(pl.col("k").fill_null(0))
        .filter(
            hits >= _FEWEST_CALLS, hits - 2 * (least * (1 - least) * cases).sqrt() > least * cases
        )
    )
    rows = errors.join(outages, [*tool, "kind"], "semi", nulls_equal=True, maintain_order="left")
    # The most frequent error comes first, so that the examples show the one in the message.
    rows = (
        rows.with_columns(n_calls=pl.len().over(*tool, "kind"))
        .sort("n_calls", descending=True, maintain_order=True)
        .unique(IDENTITY, keep="first", maintain_order=True)
    )
    total = count_rollouts(t)
    return Evidence(
        total, list_evidence(rows, describe("{}: {}", "tool", "error"), "tool", "error", "n_calls")
    )


@tool_outage.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    run, tool, error, n = (
        found.sort("n_calls", descending=True, maintain_order=True)
        .select("run_id", "tool", "error", "n_calls")
        .row(0)
    )
    total = count_rows(t["tool_calls"].filter(pl.col("tool").eq_missing(tool), run_id=run))
    message = (
        f'The tool "{shorten(str(tool), 40)}" answered {n:,} of its {pluralize(total, "call")} '
        f'with "{shorten(error, 100)}".'
    )
    if others := found["tool"].n_unique() - 1:
        message += f" {pluralize(others, 'other tool')} failed too."
    return Wording(message)


@check(
    "warning",
    "rollouts",
    needs={"coverage": ["n_turns"], "turn_counts": [], "tool_calls": [], "rollouts": []},
    threshold=(0.15, "it warns from this share of a data source's episodes"),
)
def turn_limit(t: Tables, threshold: float) -> Evidence:
    """Episodes pile up at the highest number of turns, so a turn limit seems to stop them. They
    count only if they end on a tool call, or if other episodes come close to the limit, and if they
    score less than the other episodes.

    A stopped episode is scored as a failure, so the policy learns to finish early.

    This is fine if the limit is meant to encourage short episodes, or if the task has a fixed
    number of turns.

    Read a few with `rlgroup show`. Raise the limit if they were making progress.
    """
    turns, n = pl.col("n_turns"), pl.col("n")
    counts = (
        t["turn_counts"]
        .drop_nulls("n_turns")
        .group_by(*SOURCE_KEY, "n_turns")
        .agg(pl.col("n", "n_scored", "total").sum(), pl.col("lowest").min())
    )
    calling = (
        t["tool_calls"]
        .group_by(*dict.fromkeys([*IDENTITY, *SOURCE_KEY]), "n_turns")
        .agg(last_call=pl.col("turn").max())
        .group_by(*SOURCE_KEY, "n_turns")
        .agg(calling=count(turns == pl.col("last_call")))
    )
    counts = counts.join(calling, [*SOURCE_KEY, "n_turns"], "left", nulls_equal=True)
    at_cap = turns == turns.max()

    def share_calling(where: pl.Expr) -> pl.Expr:
        return pl.col("calling").filter(where).sum() / n.filter(where).sum()

    def mean(where: pl.Expr) -> pl.Expr:
        return (
            pl.col("total").filter(where).sum() / pl.col("n_scored").filter(where).sum()
        ).fill_nan(None)

    sources = (
        counts.group_by(SOURCE_KEY)
        .agg(
            cap=turns.max(),
            n=n.sum(),
            pile=n.filter(at_cap).sum(),
            below=n.filter(turns.is_between(turns.max() - 3, turns.max() - 1)).sum()
            / (turns.max() - 1).clip(1, 3),
            next=n.filter(turns == turns.max() - 1).sum(),
            lengths=pl.len(),
            at_cap=mean(at_cap),
            others=mean(~at_cap),
            all_fail=mean(at_cap) <= pl.col("lowest").min() + 1e-9,
            is_approached=(~at_cap & (2 * turns > turns.max())).any(),
            # If the other episodes also end on a call, that call just submits the answer.
            ends_on_a_call=share_calling(at_cap) > share_calling(~at_cap) + 0.5,
        )
        .filter(pl.col("cap") > 1)
        .collect()
    )
    if sources.is_empty():
        raise Skipped(*NO_TURNS)
    pile = pl.col("pile")
    # If every episode at the limit fails, compare their number only with that of episodes one turn
    # shorter.
    usual = pl.when("all_fail").then("next").otherwise(pl.max_horizontal("below", "next"))
    piled = sources.filter(
        pl.col("cap") > 2,
        pl.col("lengths") > 1,
        pile >= 8,
        pile >= 0.03 * n,
        pile > 2 * usual + 2 * usual.sqrt(),
        pl.col("is_approached") | pl.col("ends_on_a_call"),
        # Many tasks simply take a fixed number of turns.
        (pl.col("at_cap") < pl.col("others")).fill_null(True),
    )
    if piled.is_empty():
        return Evidence(int(sources["n"].sum()))
    rows = t["rollouts"].select(*ROLLOUT_KEY, *PLACE, "data_source", "n_turns", "reward")
    rows = rows.join(piled.lazy(), SOURCE_KEY, nulls_equal=True, maintain_order="left")
    detail = describe("stopped after {} turns, with reward {}", turns, short("reward"))
    share = (pile / n).alias("share")
    found = list_evidence(
        rows.filter(turns == pl.col("cap")), detail, "data_source", "cap", share, "at_cap", "others"
    )
    return Evidence(int(sources["n"].sum()), found)


@turn_limit.wording
def _(t: Tables, found: pl.DataFrame, threshold: float) -> Wording:
    worst = found.sort("share", descending=True, maintain_order=True).row(0, named=True)
    where = name_source(worst["data_source"])
    message = (
        f"{worst['share']:.0%} of episodes{where} are stopped at the limit of {worst['cap']} turns."
    )
    if None not in (worst["at_cap"], worst["others"]):
        message += f" Their mean reward is {worst['at_cap']:.2f} (others: {worst['others']:.2f})."
    return Wording(message, None if worst["share"] >= threshold else "info")


@check(
    "warning",
    "rollouts",
    needs={"grouped": ["foreign_loss_tokens"]},
    per_partition=True,
)
def loss_on_tool_output(t: Tables, _: float) -> Evidence:
    """The loss mask covers text that a tool or the environment wrote. The check looks for tokens in
    the loss that the sampler never scored, and for a mask of all ones over a tool's result.

    The policy is trained to predict what tools return, and then starts to make up their results.

    This is fine if you train on observations on purpose.

    Set the mask to 0 on every token that the policy did not sample.
    """
    rows, covered = select_having(t, "foreign_loss_tokens"), pl.col("foreign_loss_tokens")
    trained = rows.filter(covered > 0, IS_TRAINING, IS_UNMASKED)
    return Evidence(
        count_rows(rows),
        list_evidence(trained, describe("{} tool tokens are in the loss", covered), covered),
    )


@loss_on_tool_output.wording
def _(t: Tables, found: pl.DataFrame, _: float) -> Wording:
    tokens = pluralize(int(found["foreign_loss_tokens"].sum()), "token")
    return Wording(f"The loss covers about {tokens} that a tool or the environment wrote.")
