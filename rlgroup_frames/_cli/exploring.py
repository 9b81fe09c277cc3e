"""The commands that look into a run. Each takes a store, or logs."""

import shlex
from pathlib import Path
from typing import Any

import click

import rlgroup_frames as rf
from rlgroup_frames._cli import layout, options

_MOST_ROWS = 100


@layout.command(
    'rlgroup sql my-audit "select step, reward_mean from steps"',
    "rlgroup sql my-audit \"from groups where signal = 'constant'\"",
)
@click.argument("store", metavar="DIR")
@click.argument("query")
@click.option("--full", is_flag=True, help="Print every row, and do not shorten text.")
@options.as_json
def sql(store: str, query: str, full: bool, as_json: bool) -> None:
    """Query the tables and evidence with DuckDB SQL."""
    from rlgroup_frames._report import terminal

    frame = rf.read(store, config=True).sql(query)
    if as_json:
        return options.print_json(frame.to_dicts(), as_stored=True)
    rows = frame if full else frame.head(_MOST_ROWS)
    cell_width = max(60, 240 // (frame.width or 1))
    console = terminal.open_console(width=10_000)
    is_cut = terminal.print_table(console, rows, cell_width, as_stored=True, is_whole=full)
    if len(rows) < len(frame):
        click.echo(f"{len(frame):,} rows. --full or --json prints them all.")
    elif is_cut:
        click.echo("Long text is cut. --full prints it whole.", err=True)
    elif frame.is_empty():
        click.echo("0 rows.")


@layout.command("rlgroup show my-audit --step 20", 'rlgroup show my-audit "words from the prompt"')
@click.argument("store", metavar="DIR")
@click.argument("group_id", required=False, metavar="[GROUP]")
@click.option("--step", type=int, metavar="N", help="Use only this step.")
@options.run_id
@click.option("--split", type=click.Choice(["train", "validation"]), help="Use only this split.")
@click.option("--source", "data_source", metavar="NAME", help="Use only this data source.")
@click.option("--full", is_flag=True, help="Do not shorten long text.")
def show(store: str, **where: Any) -> None:
    """Print one group: its prompt, responses and rewards.

    GROUP is a group's id or its first characters, a rollout's id or its FILE:LINE, a task's id, or
    words from the prompt. Without it, the first group whose rewards differ is shown.
    """
    from rlgroup_frames._report import terminal

    terminal.show(rf.read(store, config=True).show(**where))


@layout.command(
    "rlgroup behaviors my-audit", "rlgroup behaviors my-audit apology --pattern 'apology=(?i)sorry'"
)
@click.argument("store", metavar="DIR")
@click.argument("name", required=False, metavar="[BEHAVIOR]")
@options.patterns
@options.behaviors
@click.option(
    "--labels",
    type=options.FILE,
    metavar="FILE",
    help="Measure BEHAVIOR's precision and recall against your labels: a CSV, JSON Lines or "
    "Parquet file with rollout_id and label.",
)
@click.option("--source", metavar="NAME", help="Use only this data source.")
@options.run_id
@click.option(
    "--top",
    default=12,
    type=click.IntRange(1),
    metavar="N",
    help="How many behaviors to list. [default: 12]",
)
@options.as_json
def behaviors(
    store: str,
    name: str | None,
    patterns: dict[str, str] | None,
    behaviors: dict[str, str] | None,
    labels: Path | None,
    source: str | None,
    run_id: str | None,
    top: int,
    as_json: bool,
) -> None:
    """List the behaviors that are rewarded, spreading or dying out.

    Also shows an example: two rollouts of one group, with and without a behavior. To see only the
    example for one behavior, give its name, part of its name, or its rank as BEHAVIOR.
    """
    import polars as pl

    from rlgroup_frames._report import taught, terminal, trends

    run = rf.read(store, config=True, patterns=patterns, behaviors=behaviors)
    if labels:
        if name is None:
            raise click.UsageError("--labels needs the name of a BEHAVIOR.")
        score = rf.score(run, name, labels)
        if not as_json:
            return terminal.show(score)
        tables = {"figures": score.figures, "disagreements": score.disagreements}
        found = {key: table.to_dicts() for key, table in tables.items()}
        return options.print_json(found | {"n_unmeasured": score.n_unmeasured})
    rows = run.behaviors.collect()
    if rows.is_empty():
        raise rf.RlgroupError(
            "The log has no text. Log the responses, or name their field with "
            "--column response=FIELD, and audit without --no-text."
        )
    rows = options.narrow_rows(rows, run_id=run_id, data_source=source)
    rows = taught.add_trends(rows, run.behavior_steps)
    if as_json:
        return options.print_json(rows.to_dicts())
    console = terminal.open_console()
    if name is None:
        taught.print_behaviors(console, rows, top, source)
        taught.print_tools(
            console, run.tools.filter(pl.col("run_id").is_in(set(rows["run_id"]))).collect()
        )
        first = rows.sort(~pl.col("is_suspect"), pl.col("data_source").ne_missing(source), "rank")
        if not len(first := first.drop_nulls("example_sibling")):
            return None
        name, run_id = first.select("name", "run_id").row(0)
        console.print()
        terminal.print_labeled(
            console, "Example", trends.format_name(first.row(0, named=True), 200)
        )
    return terminal.show(run.show(behavior=name, run_id=run_id))


@layout.command("rlgroup factors my-audit")
@click.argument("store", metavar="DIR")
@click.option("--source", metavar="NAME", help="Use only this data source.")
@options.run_id
@options.as_json
def factors(store: str, source: str | None, run_id: str | None, as_json: bool) -> None:
    """Show what the reward favors: length, format or behaviors.

    Compares rollouts within each group. It does so for the total reward, and for each reward
    component, such as the criteria of a rubric.
    """
    from rlgroup_frames._report import terminal
    from rlgroup_frames._report.factors import print_factors
    from rlgroup_frames._words import list_some

    rows = options.narrow_rows(rf.read(store, config=True).reward_factors.collect(), run_id=run_id)
    if source is not None:
        fitted = rows["data_source"].drop_nulls().unique().sort()
        if source not in fitted:
            raise rf.RlgroupError(
                f"The data source {source!r} has no fit of its own. A source is fitted separately "
                "only if it is large and the run has several. Fitted here: "
                f"{list_some(fitted, 12) or 'none'}."
            )
        rows = rows.filter(data_source=source)
    if as_json:
        return options.print_json(rows.to_dicts())
    return print_factors(terminal.open_console(), rows, source)


@layout.command("rlgroup changes my-audit", "rlgroup changes my-audit --around 120")
@click.argument("store", metavar="DIR")
@click.option(
    "--around",
    type=int,
    metavar="STEP",
    help="Instead, compare the steps before STEP with the steps from STEP on.",
)
@click.option(
    "--width",
    default=10,
    metavar="N",
    help="How many steps to use on each side of --around. [default: 10]",
)
@options.run_id
@options.as_json
def changes(store: str, around: int | None, width: int, run_id: str | None, as_json: bool) -> None:
    """Show when a run changed abruptly, and the likely cause."""
    from rlgroup_frames._report import story, terminal

    run = rf.read(store, config=True)
    series = options.narrow_rows(run.series.collect(), run_id=run_id)
    rows = run.changes.collect() if around is None else run.around(around, width=width)
    rows = rows.filter(run_id=run_id) if run_id else rows
    if as_json:
        options.print_json(rows.to_dicts())
    elif around is None:
        story.print_story(terminal.open_console(), rows, series, run.metrics.collect())
    else:
        story.print_sides(terminal.open_console(), rows)


@layout.command("rlgroup whatif my-audit", "rlgroup whatif my-audit --group-size 4 --group-size 16")
@click.argument("store", metavar="DIR")
@options.estimator
@click.option(
    "--metric", metavar="NAME", help="The reward component by which filters keep or drop a group."
)
@click.option(
    "--group-size",
    "sizes",
    type=int,
    multiple=True,
    metavar="N",
    help="Show only the estimate for groups of N rollouts. Repeatable.",
)
@options.as_json
def whatif(store: str, sizes: tuple[int, ...], as_json: bool, **changes: Any) -> None:
    """Try other advantage estimators, group filters and group sizes.

    These are estimates on the logged rollouts. They do not predict how training would go.
    """
    from rlgroup_frames._report import choices, terminal

    run, console = rf.read(store, config=True, **changes), terminal.open_console()
    if as_json:
        return options.print_json((run.group_sizes(sizes) if sizes else run.whatif()).to_dicts())
    components = dict(run.sql("select run_id, components from runs").iter_rows())
    if not sizes:
        return choices.print_whatif(console, run.whatif(), run.group_sizes(), components)
    estimates = run.group_sizes(sizes)
    if estimates.is_empty():
        raise rf.RlgroupError("No training group has two scored rollouts to estimate from.")
    for (run_id,), rows in estimates.group_by("run_id", maintain_order=True):
        terminal.print_labeled(console, "Run", run_id)
        choices.print_group_sizes(console, rows, components[str(run_id)])


@layout.command(
    "rlgroup prompts my-audit",
    "rlgroup prompts my-audit --dataset train.parquet --out next.parquet",
)
@click.argument("store", metavar="DIR")
@click.option(
    "--dataset",
    type=options.FILE,
    metavar="FILE",
    help="Your dataset: .parquet, .jsonl, .json or .csv.",
)
@click.option(
    "--out",
    type=options.FILE,
    metavar="FILE",
    help="Write a copy of --dataset without the retired prompts.",
)
@click.option(
    "--retire-at",
    default=0.9,
    metavar="RATE",
    help="Retire a prompt whose pass rate is at least RATE. [default: 0.9]",
)
@click.option("--last", type=int, metavar="N", help="Judge each prompt by its latest N groups.")
@options.add_success_options
@options.as_json
def prompts(
    store: str,
    dataset: Path | None,
    out: Path | None,
    retire_at: float,
    last: int | None,
    as_json: bool,
    **changes: Any,
) -> None:
    """List the prompts to keep, retire or review.

    A prompt is retired when the policy nearly always solves it. With --dataset and --out, this also
    writes your dataset without the retired prompts.
    """
    from rlgroup_frames._report import choices, terminal

    if out and not dataset:
        raise rf.RlgroupError(
            "--out writes your dataset without the retired prompts, so it needs --dataset FILE. "
            "For the list of decisions, use --json."
        )
    run, console = rf.read(store, config=True, **changes), terminal.open_console()
    rows = run.next_dataset(dataset, out, retire_at=retire_at, last=last) if dataset else None
    decided = run.curate(retire_at, last=last)
    if as_json:
        return options.print_json(decided.to_dicts())
    harmful, hacks = run.changes.filter("is_harmful"), run.behaviors.filter("is_suspect")
    choices.print_cautions(console, harmful.collect(), hacks.collect())
    choices.print_curation(console, decided, run.backtest(retire_at, last=last))
    if rows is None:
        advice = "Add --dataset FILE to filter your dataset, or --json for the whole list."
        return terminal.print_labeled(console, "Next", advice)
    choices.print_dataset(console, rows, len(decided))
    retired = len(rows.filter(decision="retire"))
    left = f"{len(rows) - retired:,} of {len(rows):,} rows, without the {retired:,} retired"
    if out:
        return terminal.print_labeled(console, "Wrote", f"{out}: {left}.")
    return terminal.print_labeled(console, "Next", f"Add --out FILE to write {left}.")


@layout.command(
    "rlgroup compare baseline experiment", "rlgroup compare my-audit@1-100 my-audit@101-200"
)
@click.argument("a")
@click.argument("b")
@options.add_success_options
@click.option("--by-source", is_flag=True, help="Also compare each data source separately.")
@options.as_json
def compare(a: str, b: str, as_json: bool, **choices: Any) -> None:
    """Compare two runs or step ranges on the prompts they share.

    A and B are stores or logs. Append @FIRST-LAST to choose a range of steps, and @NAME to choose
    one run of several. Differences are B minus A.
    """
    from rlgroup_frames._report import terminal

    result = rf.compare(a, b, config=True, **choices)
    for given, side in ((a, "A"), (b, "B")):
        if len(names := result.sides.filter(side=side)["run_id"]) > 1:
            one = shlex.quote(f"{given}@{names[0]}")
            raise rf.RlgroupError(f"{given} holds {len(names)} runs. Choose one, as in {one}.")
    if as_json:
        tables = {
            name: getattr(result, name).to_dicts() for name in ("summary", "prompts", "sides")
        }
        options.print_json(tables | {"warning": result.warning})
    else:
        terminal.show(result)
