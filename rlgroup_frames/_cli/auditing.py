"""The commands around checks: audit, explain and repro."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

import click

import rlgroup_frames as rf
from rlgroup_frames._api.starting import head_start
from rlgroup_frames._cli import options


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option("--out", type=Path, metavar="DIR", help="The store for tables, evidence and report.")
@options.of_an_audit
@click.option(
    "--fail-on",
    type=click.Choice(["error", "warning", "info", "never"]),
    help="The severity that exits with 1. [error]",
)
@click.option(
    "--only-new",
    is_flag=True,
    default=None,
    help="Fail only on what the store's last audit did not find.",
)
@click.option("--verbose", is_flag=True, help="Print every finding, note and skipped check.")
@options.as_json
@click.option("--junit", type=options.FILE, metavar="FILE", help="Also write JUnit XML.")
@click.option("--accept-loss", is_flag=True, help="Go on without what a damaged store has lost.")
def audit(
    paths: tuple[str, ...],
    out: Path | None,
    no_report: bool,
    as_json: bool,
    verbose: bool,
    config: Path | None,
    **flags: Any,
) -> int:
    """Check logs, or a store again under other settings.

    Exits with 0 when nothing reaches --fail-on, 1 when something does, and 2 when the audit could
    not be done.
    """
    if out is None and all(Path(paths[0], name).exists() for name in ("manifest.json", "_store")):
        out = Path(paths[0])
    with head_start(paths, out, flags["workers"], flags["ray"]):
        result = rf.audit(paths, out=out, report=not no_report, config=config or True, **flags)
    from rlgroup_frames._report import screen, terminal

    if out is None and json.loads(result.to_json())["settings"]["only_new"]:
        raise rf.RlgroupError("--only-new needs a store. Add --out DIR.")
    if as_json:
        click.echo(result.to_json(), nl=False)
        return int(result.failed)
    terminal.show(result, verbose=verbose)
    console = terminal.console()
    hint = "Add --out DIR to keep the tables, the evidence and a report."
    if out:
        hint = screen.next_command(result._result, shlex.quote(str(out)))
        if not no_report:
            terminal.labelled(console, "Report", str(out / "report.html"))
    terminal.labelled(console, "Next", hint)
    return int(result.failed)


@click.command()
@click.argument("check", required=False)
@click.option(
    "--config", type=options.FILE, metavar="FILE", help="The settings that list your own checks."
)
def explain(check: str | None, config: Path | None) -> None:
    """Say what a check finds and what to do, or list the checks."""
    click.echo(rf.Audit.explain(check, config=config or True))


@click.command()
@click.argument("store", metavar="DIR")
@click.argument("check")
@click.option("--out", type=Path, metavar="PATH", help="Where to write. [repro-CHECK.jsonl]")
def repro(store: str, check: str, out: Path | None) -> None:
    """Write the smallest redacted log that triggers a check."""
    click.echo(rf.read(store, config=True).repro(check, out))


def _parse_steps(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (bounds := re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", text)):
        raise click.BadParameter(f"{text!r} is not FIRST-LAST, as in 100-200.")
    return int(bounds[1]), int(bounds[2] or bounds[1])


@click.command()
@click.argument("store", metavar="DIR")
@click.option(
    "--with",
    "function",
    required=True,
    metavar="FILE.py:FUNCTION",
    help="The grader, with verl's or TRL's signature; or math-verify.",
)
@click.option("--out", required=True, type=Path, metavar="NEW_DIR", help="The new store.")
@click.option(
    "--field",
    "fields",
    multiple=True,
    callback=options.pairs,
    metavar="NAME=FIELD",
    help="Give the grader what the log lacks: a field, text:VALUE, json:VALUE or none. Repeatable.",
)
@click.option(
    "--sample", type=click.IntRange(1), metavar="N", help="Grade about N rollouts, in whole groups."
)
@click.option(
    "--steps", callback=_parse_steps, metavar="FIRST-LAST", help="Grade only these steps."
)
@click.option(
    "--timeout", default=30.0, metavar="SECONDS", help="For each call of the grader. [30]"
)
@options.workers
@options.ray
@options.as_json
def rescore(store: str, function: str, out: Path, as_json: bool, **limits: Any) -> None:
    """Grade a run's rollouts anew, and say what that changes."""
    from rlgroup_frames._report import terminal

    run = rf.rescore(rf.read(store, config=True), function, out=out, **limits)
    if as_json:
        return options.print_json(run.sql("from rescored_sources").to_dicts())
    terminal.show(run)
    click.echo()
    if limits["sample"] or limits["steps"]:
        note = "The figures and the new store cover only the groups that were graded."
        terminal.labelled(terminal.console(), "Note", note)
    terminal.labelled(terminal.console(), "Next", f"rlgroup audit {shlex.quote(str(out))}")
