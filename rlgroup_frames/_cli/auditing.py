"""The commands that run checks or graders: audit, explain, repro and rescore."""

import json
import re
import shlex
from pathlib import Path
from typing import Any

import click

import rlgroup_frames as rf
from rlgroup_frames._api.starting import start_workers_early
from rlgroup_frames._cli import layout, options


@layout.command(
    "rlgroup audit logs --out my-audit",
    "rlgroup audit logs --out my-audit --column reward=info.score",
    "rlgroup audit my-audit --group-by task",
    cls=layout.OptionsUnderHeadings,
)
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option(
    "--out",
    type=Path,
    metavar="DIR",
    help="Keep the tables, evidence and report in this folder (the store). A later audit into "
    "it parses only new lines.",
)
@options.add_audit_options
@click.option(
    "--fail-on",
    type=click.Choice(["error", "warning", "info", "never"]),
    help="Exit with 1 if a finding is at least this severe. [default: error]",
)
@click.option(
    "--only-new",
    is_flag=True,
    default=None,
    help="Fail only on findings that are new since the store's last audit.",
)
@click.option("--verbose", is_flag=True, help="Print every finding, note and skipped check.")
@options.as_json
@click.option("--junit", type=options.FILE, metavar="FILE", help="Also write JUnit XML.")
@click.option(
    "--accept-loss",
    is_flag=True,
    help="If the store is damaged and its logs are gone, continue without the lost rows.",
)
def audit(
    paths: tuple[str, ...],
    out: Path | None,
    no_report: bool,
    as_json: bool,
    verbose: bool,
    config: Path | None,
    **flags: Any,
) -> int:
    """Check rollout logs for faults, and rank what is found.

    PATH is a log file, folder, glob or URL. It can also be a store, to audit it again with other
    settings.

    Exits with 0 if no finding reaches --fail-on, 1 if one does, and 2 if the audit could not run.
    """
    if out is None and all(Path(paths[0], name).exists() for name in ("manifest.json", "_store")):
        out = Path(paths[0])
    with start_workers_early(paths, out, flags["workers"], flags["ray"]):
        result = rf.audit(paths, out=out, report=not no_report, config=config or True, **flags)
    from rlgroup_frames._report import screen, terminal

    if out is None and json.loads(result.to_json())["settings"]["only_new"]:
        raise rf.RlgroupError("--only-new needs a store. Add --out DIR.")
    if as_json:
        click.echo(result.to_json(), nl=False)
        return int(result.failed)
    terminal.show(result, verbose=verbose)
    console = terminal.open_console()
    hint = "Add --out DIR to keep the tables, the evidence and a report."
    if out:
        hint = screen.suggest_command(result._result, shlex.quote(str(out)))
        if not no_report:
            terminal.print_labeled(console, "Report", str(out / "report.html"))
    terminal.print_labeled(console, "Next", hint)
    return int(result.failed)


@layout.command("rlgroup explain flat-groups")
@click.argument("check", required=False)
@click.option(
    "--config",
    type=options.FILE,
    metavar="FILE",
    help="A settings file that lists your own SQL checks.",
)
def explain(check: str | None, config: Path | None) -> None:
    """Explain what a check finds, why it matters and what to do.

    Without CHECK, list all checks.
    """
    click.echo(rf.Audit.explain(check, config=config or True))


@layout.command("rlgroup repro my-audit non-finite-reward")
@click.argument("store", metavar="DIR")
@click.argument("check")
@click.option(
    "--out", type=Path, metavar="PATH", help="Where to write the log. [default: repro-CHECK.jsonl]"
)
def repro(store: str, check: str, out: Path | None) -> None:
    """Write a small, redacted log that triggers a check.

    The log has none of your text or ids, so you can attach it to a bug report.
    """
    click.echo(rf.read(store, config=True).repro(check, out))


def _parse_steps(_: click.Context, __: click.Parameter, text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    if not (bounds := re.fullmatch(r"(\d{1,18})(?:-(\d{1,18}))?", text)):
        raise click.BadParameter(f"{text!r} is not FIRST-LAST, as in 100-200.")
    return int(bounds[1]), int(bounds[2] or bounds[1])


@layout.command("rlgroup rescore my-audit --with grader.py:compute_score --out rescored")
@click.argument("store", metavar="DIR")
@click.option(
    "--with",
    "function",
    required=True,
    metavar="FILE.py:FUNCTION",
    help="The grader: a function with verl's or TRL's signature, or one that takes (response, "
    "reference). Or give math-verify.",
)
@click.option(
    "--out", required=True, type=Path, metavar="NEW_DIR", help="A new folder for the rescored run."
)
@click.option(
    "--field",
    "fields",
    multiple=True,
    callback=options.parse_pairs,
    metavar="NAME=FIELD",
    help="Supply a value that the grader needs and the log lacks. FIELD is a logged field, "
    "text:VALUE, json:VALUE or none. Repeatable.",
)
@click.option(
    "--sample", type=click.IntRange(1), metavar="N", help="Grade about N rollouts, in whole groups."
)
@click.option(
    "--steps", callback=_parse_steps, metavar="FIRST-LAST", help="Grade only these steps."
)
@click.option(
    "--timeout",
    default=30.0,
    metavar="SECONDS",
    help="The time limit for each call of the grader. [default: 30]",
)
@options.workers
@options.ray
@options.as_json
def rescore(store: str, function: str, out: Path, as_json: bool, **limits: Any) -> None:
    """Grade the rollouts with another grader, and show what changes.

    DIR is not changed. NEW_DIR becomes a store that the other commands can read.
    """
    from rlgroup_frames._report import terminal

    run = rf.rescore(rf.read(store, config=True), function, out=out, **limits)
    if as_json:
        return options.print_json(run.sql("from rescored_sources").to_dicts())
    terminal.show(run)
    click.echo()
    if limits["sample"] or limits["steps"]:
        note = "These results and the new store cover only the groups that were graded."
        terminal.print_labeled(terminal.open_console(), "Note", note)
    terminal.print_labeled(
        terminal.open_console(), "Next", f"rlgroup audit {shlex.quote(str(out))}"
    )
