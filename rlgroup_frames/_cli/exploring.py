"""The commands that look into a run. Each takes a store, or logs."""

import shlex
from pathlib import Path
from typing import Any

import click

import rlgroup_frames as rf
from rlgroup_frames._cli import options

_MOST_ROWS = 100


@click.command()
@click.argument("store", metavar="DIR")
@click.argument("query")
@click.option("--full", is_flag=True, help="Print every row, with its text whole.")
@options.as_json
def sql(store: str, query: str, full: bool, as_json: bool) -> None:
    """Run DuckDB SQL over the tables, evidence and macros.

    Example: rlgroup sql DIR "from groups where signal = 'constant'"
    """
    from rlgroup_frames._report import terminal

    frame = rf.read(store, config=True).sql(query)
    if as_json:
        return options.print_json(frame.to_dicts(), as_stored=True)
    rows = frame if full else frame.head(_MOST_ROWS)
    cell_width = max(60, 240 // (frame.width or 1))
    console = terminal.console(width=10_000)
    is_cut = terminal.table(console, rows, cell_width, as_stored=True, is_whole=full)
    if len(rows) < len(frame):
        click.echo(f"{len(frame):,} rows. --full or --json prints them all.")
    elif is_cut:
        click.echo("Long text is cut. --full prints it whole.", err=True)
    elif frame.is_empty():
        click.echo("0 rows.")


@click.command()
@click.argument("store", metavar="DIR")
@click.argument("group_id", required=False, metavar="[GROUP]")
@click.option("--step", type=int, metavar="N", help="The group's step.")
@click.option("--run", "run_id", metavar="NAME", help="Its run.")
@click.option("--split", type=click.Choice(["train", "validation"]), help="Its split.")
@click.option("--source", "data_source", metavar="NAME", help="Its data source.")
@click.option("--full", is_flag=True, help="Do not shorten long text.")
def show(store: str, **where: Any) -> None:
    """Print one group: its prompt, its responses, and how each was graded.

    GROUP is a group's id, the start of it, a rollout's id, a task's id, or some words of the
    prompt. Without it, the first mixed group of the chosen step is shown.
    """
    from rlgroup_frames._report import terminal

    terminal.show(rf.read(store, config=True).show(**where))


@click.command()
@click.argument("store", metavar="DIR")
@click.argument("name", required=False, metavar="[BEHAVIOR]")
@options.patterns
@options.behaviors
@click.option("--labels", type=options.FILE, metavar="FILE", help="Score BEHAVIOR against these.")
@click.option("--source", metavar="NAME", help="Look at one data source.")
@click.option("--run", "run_id", metavar="NAME", help="Look at one run of several.")
@click.option(
    "--top", default=12, type=click.IntRange(1), metavar="N", help="How many to list. [12]"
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
    """List the phrases and traits that a run teaches, and show one in a pair of siblings.

    BEHAVIOR is a name, some words of it, or a rank. Without it, the first is shown.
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
    rows = options.narrowed(rows, run_id=run_id, data_source=source)
    rows = taught.with_trends(rows, run.behavior_steps)
    if as_json:
        return options.print_json(rows.to_dicts())
    console = terminal.console()
    if name is None:
        taught.behaviors(console, rows, top, source)
        taught.tools(
            console, run.tools.filter(pl.col("run_id").is_in(set(rows["run_id"]))).collect()
        )
        first = rows.sort(~pl.col("is_suspect"), pl.col("data_source").ne_missing(source), "rank")
        if not len(first := first.drop_nulls("example_sibling")):
            return None
        name, run_id = first.select("name", "run_id").row(0)
        console.print()
        terminal.labelled(console, "Example", trends.label(first.row(0, named=True), 200))
    return terminal.show(run.show(behavior=name, run_id=run_id))


@click.command()
@click.argument("store", metavar="DIR")
@click.option("--source", metavar="NAME", help="Look at one data source.")
@click.option("--run", "run_id", metavar="NAME", help="Look at one run of several.")
@options.as_json
def factors(store: str, source: str | None, run_id: str | None, as_json: bool) -> None:
    """Say what the reward pays for: length, format, behaviors and components.

    It compares siblings, for the total reward and for each component, such as a rubric's criteria.
    """
    from rlgroup_frames._report import terminal
    from rlgroup_frames._report.factors import print_factors
    from rlgroup_frames._words import listed

    rows = options.narrowed(rf.read(store, config=True).reward_factors.collect(), run_id=run_id)
    if source is not None:
        fitted = rows["data_source"].drop_nulls().unique().sort()
        if source not in fitted:
            raise rf.RlgroupError(
                f"The data source {source!r} has no fit of its own. Only the large ones among "
                f"several do: {listed(fitted, 12) or 'here, none'}."
            )
        rows = rows.filter(data_source=source)
    if as_json:
        return options.print_json(rows.to_dicts())
    return print_factors(terminal.console(), rows, source)


@click.command()
@click.argument("store", metavar="DIR")
@click.option("--around", type=int, metavar="STEP", help="Compare both sides of this step.")
@click.option("--width", default=10, metavar="N", help="The steps on each side of it. [10]")
@click.option("--run", "run_id", metavar="NAME", help="Look at one run of several.")
@options.as_json
def changes(store: str, around: int | None, width: int, run_id: str | None, as_json: bool) -> None:
    """Say when a run changed abruptly, and why."""
    from rlgroup_frames._report import story, terminal

    run = rf.read(store, config=True)
    series = options.narrowed(run.series.collect(), run_id=run_id)
    rows = run.changes.collect() if around is None else run.around(around, width=width)
    rows = rows.filter(run_id=run_id) if run_id else rows
    if as_json:
        options.print_json(rows.to_dicts())
    elif around is None:
        story.story(terminal.console(), rows, series, run.metrics.collect())
    else:
        story.sides(terminal.console(), rows)


@click.command()
@click.argument("store", metavar="DIR")
@options.estimator
@click.option("--metric", metavar="NAME", help="The reward component that the filters test.")
@click.option(
    "--group-size",
    "sizes",
    type=int,
    multiple=True,
    metavar="N",
    help="Estimate this group size, and nothing else. Repeat it for several.",
)
@options.as_json
def whatif(store: str, sizes: tuple[int, ...], as_json: bool, **changes: Any) -> None:
    """Compare estimators, filters and group sizes on this run's rollouts."""
    from rlgroup_frames._report import choices, terminal

    run, console = rf.read(store, config=True, **changes), terminal.console()
    if as_json:
        return options.print_json((run.group_sizes(sizes) if sizes else run.whatif()).to_dicts())
    components = dict(run.sql("select run_id, components from runs").iter_rows())
    if not sizes:
        return choices.whatif(console, run.whatif(), run.group_sizes(), components)
    estimates = run.group_sizes(sizes)
    if estimates.is_empty():
        raise rf.RlgroupError("No training group has two scored rollouts to estimate from.")
    for (run_id,), rows in estimates.group_by("run_id", maintain_order=True):
        terminal.labelled(console, "Run", run_id)
        choices.group_sizes(console, rows, components[str(run_id)])


@click.command()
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
    help="Write --dataset less the retired prompts.",
)
@click.option("--retire-at", default=0.9, metavar="RATE", help="The pass rate that retires. [0.9]")
@click.option("--last", type=int, metavar="N", help="Judge each prompt by its latest N groups.")
@options.success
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
    """List the prompts to keep, retire or review, and write your dataset less the retired.

    DIR is a folder of logs, or the store of an audit.
    """
    from rlgroup_frames._report import choices, terminal

    if out and not dataset:
        raise rf.RlgroupError(
            "--out writes your dataset less the retired prompts, so it needs --dataset FILE. For "
            "the list of decisions, use --json."
        )
    run, console = rf.read(store, config=True, **changes), terminal.console()
    rows = run.next_dataset(dataset, out, retire_at=retire_at, last=last) if dataset else None
    decided = run.curate(retire_at, last=last)
    if as_json:
        return options.print_json(decided.to_dicts())
    harmful, hacks = run.changes.filter("is_harmful"), run.behaviors.filter("is_suspect")
    choices.harm(console, harmful.collect(), hacks.collect())
    choices.curation(console, decided, run.backtest(retire_at, last=last))
    if rows is None:
        advice = "Add --dataset FILE to filter your dataset, or --json for the whole list."
        return terminal.labelled(console, "Next", advice)
    choices.dataset(console, rows, len(decided))
    retired = len(rows.filter(decision="retire"))
    left = f"{len(rows) - retired:,} of {len(rows):,} rows, without the {retired:,} retired"
    if out:
        return terminal.labelled(console, "Wrote", f"{out}: {left}.")
    return terminal.labelled(console, "Next", f"Add --out FILE to write {left}.")


@click.command()
@click.argument("a")
@click.argument("b")
@options.success
@click.option("--by-source", is_flag=True, help="Compare each data source apart too.")
@options.as_json
def compare(a: str, b: str, as_json: bool, **choices: Any) -> None:
    """Compare two runs or step ranges on the prompts they share.

    A and B are stores or logs. Append @FIRST-LAST for a range of steps, and @NAME for one run of
    several. Example: rlgroup compare DIR@1-100 DIR@101-200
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
