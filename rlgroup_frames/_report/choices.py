"""What `rlgroup whatif` and `rlgroup prompts` print."""

import polars as pl
from rich.console import Console

from rlgroup_frames._queries.questions import shorten_questions
from rlgroup_frames._report.terminal import print_labeled, print_table
from rlgroup_frames._words import format_number, format_share, list_some, pluralize, shorten

_SIGN_CHANGES = {"sign_changes": "reversed", "to_zero": "now 0", "from_zero": "no longer 0"}
_LARGEST = pl.col("max_advantage").round_sig_figs(3).alias("largest advantage")


def print_whatif(
    out: Console, options: pl.DataFrame, sizes: pl.DataFrame, components: dict[str, list[str]]
) -> None:
    """`components` names the components of each run's reward."""
    for (run,), rows in options.group_by("run_id", maintain_order=True):
        estimators, filters = (rows.filter(kind=kind) for kind in ("estimator", "filter"))
        current = estimators.filter("current").row(0, named=True)
        text = f"{run}: {pluralize(filters['n_groups'][0], 'group')}, with {current['name']}."
        if current["max_advantage"] is not None:
            text += f" The largest advantage is {format_number(current['max_advantage'])}."
        print_labeled(out, "Run", text)
        _print_estimators(out, estimators)
        _print_filters(out, filters)
        print_group_sizes(out, sizes.filter(run_id=run), components[run])
    text = "These are estimates on fixed rollouts. Other settings would have sampled other ones."
    print_labeled(out, "Note", text)


def _print_estimators(out: Console, estimators: pl.DataFrame) -> None:
    """Estimators with equal results share a row. Those equal to the run's own get one line."""
    merged = estimators.group_by(*_SIGN_CHANGES, _LARGEST, maintain_order=True).agg(
        pl.col("current").any(), estimators=pl.col("name").filter(~pl.col("current")).str.join(", ")
    )
    if same := merged.filter("current")["estimators"][0]:
        print_labeled(
            out, "Same", f"These estimators give the same signs and largest advantage: {same}."
        )
    others = merged.filter(~pl.col("current")).drop("current")
    if len(others):
        others = others.sort(*_SIGN_CHANGES, "largest advantage", descending=True)
        unused = [name for name in _SIGN_CHANGES if not others[name].sum()]
        text = "Other estimators, with the number of advantages whose sign they change:"
        if len(unused) == len(_SIGN_CHANGES):
            text = "Other estimators change the size of advantages, but never their sign:"
        out.print()
        print_labeled(out, "Others", text)
        print_table(out, others.drop(unused).rename(_SIGN_CHANGES, strict=False), 400)
    out.print()


def _print_filters(out: Console, filters: pl.DataFrame) -> None:
    """Filters with equal results share a row."""
    if not filters["groups_kept"].count():
        print_labeled(out, "Filters", "This run lacks the component that --metric names.")
        out.print()
        return
    dropped = [
        "–" if share is None else format_share(share) for share in filters["dropped_generation"]
    ]
    merged = filters.group_by(
        pl.col("groups_kept").alias("groups kept"),
        pl.col("rollouts_kept").alias("rollouts kept"),
        pl.lit(pl.Series("text dropped", dropped)),
        _LARGEST,
        maintain_order=True,
    ).agg(filters=pl.col("name").str.join(", "))
    if len(merged) == 1 and merged["groups kept"][0] == filters["n_groups"][0]:
        print_labeled(out, "Filters", "No group filter would drop a group.")
    else:
        print_labeled(out, "Filters", "What each group filter would keep:")
        print_table(out, merged, 400, ["text dropped"])
    out.print()


def print_group_sizes(out: Console, sizes: pl.DataFrame, components: list[str]) -> None:
    """Print one run's estimates for other group sizes."""
    if len(known := sizes.drop_nulls("flat_share")):
        unit = "tokens" if known["tokens_per_informative"].count() else "chars"
        costs = [f"{name}_per_informative" for name in ("rollouts", unit)]
        figures = [pl.col(costs[0]).round(1), pl.col(costs[1]).round().cast(pl.Int64)]
        text = "The share of flat groups, and the cost of one mixed (informative) group:"
        print_labeled(out, "Sizes", text)
        print_table(
            out, known.select("group_size", pl.col("flat_share").round(3), *figures, "method")
        )
        out.print()
    if len(known) < len(sizes):
        text = "Larger groups can be estimated only from a reward with two values."
        if components:
            text += (
                f" If one of its components ({list_some(components, 6)}) has two, name it with "
                "--metric to estimate from that."
            )
        print_labeled(out, "Note", text)


def print_dataset(out: Console, rows: pl.DataFrame, n_logged: int) -> None:
    """`n_logged` is how many prompts the log has."""
    counts = {word: len(rows.filter(match=word)) for word in ("matched", "unmatched", "ambiguous")}
    figures = ", ".join(f"{n:,} {word}" for word, n in counts.items())
    fields = " and ".join(rows["matched_on"].drop_nulls().unique(maintain_order=True))
    by = f" Matched on {fields}." if fields else ""
    print_labeled(out, "Dataset", f"{pluralize(len(rows), 'row')}: {figures}.{by}")
    doubts = rows.filter(match="ambiguous").group_by("reason", maintain_order=True)
    for reason, n, first in doubts.agg(pl.len(), pl.col("row").first()).iter_rows():
        print_labeled(
            out, "", f"{n:,} kept as ambiguous, such as row {first} (counting from 0): {reason}."
        )
    if not fields:
        text = "No row has a logged prompt's id or question. Is this the dataset of this run?"
        print_labeled(out, "Note", text)
    elif 2 * (counts["matched"] + counts["ambiguous"]) < min(n_logged, len(rows)):
        text = f"Most of the log's {n_logged:,} prompts are missing. Is it this run's dataset?"
        print_labeled(out, "Caution", text)


def print_cautions(out: Console, changes: pl.DataFrame, hacks: pl.DataFrame) -> None:
    """Warn if a run broke or was hacked, since its rewards then say little about its prompts."""
    worst = hacks.unique("run_id", keep="first", maintain_order=True)
    for run, phrase in worst.select("run_id", "name").rows():
        text = (
            f'{run} rewards the phrase "{shorten(phrase, 80)}" for its own sake, so pass '
            "rates may be too high."
        )
        print_labeled(out, "Caution", text)
    for run, step in changes.group_by("run_id", maintain_order=True).agg(pl.min("step")).rows():
        text = (
            f"{run} changed for the worse at step {step}, so later pass rates may be wrong. "
            "If you restart from before that step, use only the logs up to it."
        )
        print_labeled(out, "Caution", text)


def print_curation(out: Console, prompts: pl.DataFrame, backtests: pl.DataFrame) -> None:
    counts = (
        f"{(prompts['decision'] == word).sum():,} {word}" for word in ("keep", "retire", "review")
    )
    print_labeled(out, "Prompts", f"{', '.join(counts)}.")
    if prompts["reason"].str.contains("success threshold").any():
        text = (
            "The reward that counts as solved, 1 by default, does not fit this grader, so pass "
            "rates are wrong, and the affected prompts are kept. Set --success-threshold between "
            "the rewards of wrong and right answers."
        )
        print_labeled(out, "Caution", text)
    if n_suspicious := prompts["reason"].str.contains("suspicious").sum():
        text = (
            f"{pluralize(int(n_suspicious), 'prompt')} would retire, but too many passes are "
            "suspicious. Such a pass has a wrong answer, no answer or a phrase that fools the "
            "grader, or comes from a data source that shows signs of a hack. Read a few with "
            "`rlgroup show`, and fix the grader if it is at fault."
        )
        print_labeled(out, "Review", text)
    if prompts.filter(decision="retire")["reference"].null_count():
        text = (
            "Some retired prompts have no logged reference answer, so a hack could have passed "
            "them. Read a few with `rlgroup show`."
        )
        print_labeled(out, "Note", text)
    for run in backtests.iter_rows(named=True):
        saved = (
            ""
            if run["generation_saved"] is None
            else f" ({run['generation_saved']:.1%} of generation)"
        )
        text = (
            f"{run['run_id']}: retiring prompts during this run would have skipped "
            f"{run['groups_skipped']:,} of {run['n_groups']:,} groups{saved}, and lost "
            f"{run['informative_lost']:,} of {run['n_informative']:,} mixed groups (those whose "
            "outcomes differ)."
        )
        if len(prompts) >= backtests["n_groups"].sum():
            text = (
                f"{run['run_id']}: no prompt was used twice, so each decision rests on one group. "
                "There are no later groups to test it on, and --last changes nothing."
            )
        print_labeled(out, "Backtest", text)
    names = prompts.select(pl.coalesce("question", "task_id", "prompt_key")).to_series()
    ids = ["task_id"] if prompts["task_id"].count() and prompts["question"].count() else []
    shown = shorten_questions(names.to_list(), prompts["data_source"].to_list(), 32 if ids else 44)
    some = prompts.select("decision", "reason", *ids, prompt=pl.Series(shown, dtype=pl.String))
    some = (
        some.filter(pl.col("decision") != "keep").group_by("decision", maintain_order=True).head(5)
    )
    if len(some):
        out.print()
        print_table(out, some, 50)
        out.print()
