"""What-if estimates and the choice of prompts, for the terminal."""

import polars as pl
from rich.console import Console

from rlgroup_frames._queries.questions import telling_parts
from rlgroup_frames._report.terminal import labelled, table
from rlgroup_frames._words import clipped, counted, listed

_CRITIC_GAP = "critic_gap is the kept groups' mean reward, which a critic of GRPO's returns misses."


def whatif(
    out: Console, options: pl.DataFrame, sizes: pl.DataFrame, components: dict[str, list[str]]
) -> None:
    """`components` names the parts of each run's reward."""
    for (run,), rows in options.group_by("run_id", maintain_order=True):
        estimators, filters = (rows.filter(kind=kind) for kind in ("estimator", "filter"))
        current = estimators.filter("current")["name"][0]
        labelled(out, "Run", f"{run}: {filters['n_groups'][0]:,} groups, compared with {current}")
        out.print()
        figures = [
            "sign_changes",
            "to_zero",
            "from_zero",
            pl.col("max_advantage").round_sig_figs(3),
        ]
        alike = estimators.group_by(figures, maintain_order=True).agg(
            estimators=pl.col("name").str.join(", ")
        )
        table(out, alike, 400)
        out.print()
        names = [
            "groups_kept",
            "rollouts_kept",
            "dropped_generation",
            "max_advantage",
            "critic_gap",
        ]
        if filters["groups_kept"].count():
            table(out, filters.select(pl.col("name").alias("filter"), *names))
            labelled(out, "", _CRITIC_GAP)
        else:
            labelled(out, "Note", "This run lacks the component that --metric names.")
        out.print()
        group_sizes(out, sizes.filter(run_id=run), components[run])
    labelled(
        out,
        "Note",
        "These are estimates on fixed rollouts. Other settings would have sampled others.",
    )


def group_sizes(out: Console, sizes: pl.DataFrame, components: list[str]) -> None:
    """The estimates for one run."""
    if len(known := sizes.drop_nulls("flat_share")):
        unit = "tokens" if known["tokens_per_informative"].count() else "chars"
        costs = [f"{name}_per_informative" for name in ("rollouts", unit)]
        figures = [pl.col(costs[0]).round(1), pl.col(costs[1]).round().cast(pl.Int64)]
        table(out, known.select("group_size", pl.col("flat_share").round(3), *figures, "method"))
        out.print()
    if len(known) < len(sizes):
        text = "Larger groups can be estimated only from a reward with two values."
        if components:
            text += (
                f" If one of its components ({listed(components, 6)}) has two, name it with "
                "--metric. A group then counts as flat if that component is."
            )
        labelled(out, "Note", text)
        out.print()


def dataset(out: Console, rows: pl.DataFrame, n_logged: int) -> None:
    """`n_logged` is how many prompts the log has."""
    counts = {word: len(rows.filter(match=word)) for word in ("matched", "unmatched", "ambiguous")}
    figures = ", ".join(f"{n:,} {word}" for word, n in counts.items())
    fields = " and ".join(rows["matched_on"].drop_nulls().unique(maintain_order=True))
    by = f" Matched on {fields}." if fields else ""
    labelled(out, "Dataset", f"{counted(len(rows), 'row')}: {figures}.{by}")
    doubts = rows.filter(match="ambiguous").group_by("reason", maintain_order=True)
    for reason, n, first in doubts.agg(pl.len(), pl.col("row").first()).iter_rows():
        labelled(out, "", f"{n:,} kept in doubt, such as row {first} (from 0): {reason}.")
    if not fields:
        text = "No row has a logged prompt's id or question. Is this the dataset of this run?"
        labelled(out, "Note", text)
    elif 2 * (counts["matched"] + counts["ambiguous"]) < min(n_logged, len(rows)):
        text = f"Most of the log's {n_logged:,} prompts are not in it. Is it this run's dataset?"
        labelled(out, "Caution", text)


def harm(out: Console, changes: pl.DataFrame, hacks: pl.DataFrame) -> None:
    """Say where a run broke or was hacked, since its rewards then say little about its prompts."""
    worst = hacks.unique("run_id", keep="first", maintain_order=True)
    for run, phrase in worst.select("run_id", "name").rows():
        text = (
            f'{run} was paid for "{clipped(phrase, 80)}" itself, so rewards may misjudge a prompt.'
        )
        labelled(out, "Caution", text)
    for run, step in changes.group_by("run_id", maintain_order=True).agg(pl.min("step")).rows():
        text = (
            f"{run} changed for the worse at step {step}, so later rewards may misjudge a prompt. "
            "If you go back to before it, use only the logs up to there."
        )
        labelled(out, "Caution", text)


def curation(out: Console, prompts: pl.DataFrame, backtests: pl.DataFrame) -> None:
    counts = (
        f"{(prompts['decision'] == word).sum():,} {word}" for word in ("keep", "retire", "review")
    )
    labelled(out, "Prompts", f"{', '.join(counts)}.")
    if prompts["reason"].str.contains("success threshold").any():
        text = (
            "The reward that counts as solved, 1 by default, does not fit this grader, so pass "
            "rates are wrong and doubtful prompts are kept. Set --success-threshold between what "
            "wrong and right answers earn."
        )
        labelled(out, "Caution", text)
    if unearned := prompts["reason"].str.contains("unearned").sum():
        text = (
            f"{counted(int(unearned), 'prompt')} would retire but for passes that look unearned: "
            "paid with a wrong answer or none, with a phrase that fools the grader, or in a source "
            "that one phrase took over or whose validation stays behind. Read a few "
            "with `rlgroup show`, and mend the grader if it is at fault."
        )
        labelled(out, "Review", text)
    if prompts.filter(decision="retire")["reference"].null_count():
        text = (
            "Some retired prompts have no logged reference answer, so a hack could have passed "
            "them. Read a few with `rlgroup show`."
        )
        labelled(out, "Note", text)
    for run in backtests.iter_rows(named=True):
        saved = (
            ""
            if run["generation_saved"] is None
            else f" ({run['generation_saved']:.1%} of generation)"
        )
        text = (
            f"{run['run_id']}: judging by earlier steps alone, retiring would have skipped "
            f"{run['groups_skipped']:,} of {run['n_groups']:,} groups{saved}, and lost "
            f"{run['informative_lost']:,} of {run['n_informative']:,} informative ones, whose "
            "outcomes differ."
        )
        if len(prompts) >= backtests["n_groups"].sum():
            text = (
                f"{run['run_id']}: no prompt was drawn twice. Each verdict rests on one group, so "
                "there is nothing to test it on, and --last changes nothing."
            )
        labelled(out, "Backtest", text)
    names = prompts.select(pl.coalesce("question", "task_id", "prompt_key")).to_series()
    ids = ["task_id"] if prompts["task_id"].count() and prompts["question"].count() else []
    shown = telling_parts(names.to_list(), prompts["data_source"].to_list(), 32 if ids else 44)
    some = prompts.select("decision", "reason", *ids, prompt=pl.Series(shown, dtype=pl.String))
    some = (
        some.filter(pl.col("decision") != "keep").group_by("decision", maintain_order=True).head(5)
    )
    if len(some):
        out.print()
        table(out, some, 50)
        out.print()
