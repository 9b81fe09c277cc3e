"""The commands for a live run."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click

import rlgroup_frames as rf
from rlgroup_frames._cli import layout, options
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._words import list_some, pluralize


@layout.command("rlgroup pull http://127.0.0.1:8080 --out rollouts.jsonl")
@click.argument("url")
@click.option(
    "--out",
    type=options.FILE,
    default="rollouts.jsonl",
    metavar="FILE",
    help="The file to append to. [default: rollouts.jsonl]",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=30,
    metavar="SECONDS",
    help="How long to wait for each request. [default: 30]",
)
def pull(url: str, out: Path, timeout: float) -> None:
    """Save the finished rollouts of an Agent Lightning server.

    The server's key is read from AGL_KEY. The server is not changed, and a second pull adds only
    new rollouts. The trainer deletes rollouts as it reads them, so use `rlgroup hook` to save them
    during training.
    """
    result = SimpleNamespace(**rf.pull(url, out, key=os.environ.get("AGL_KEY"), timeout=timeout))
    click.echo(f"Saved {pluralize(result.saved, 'rollout')} to {out}, which held {result.known:,}.")
    saved = ", though earlier pulls may have saved some" if result.known and result.deleted else ""
    click.echo(
        f"{result.vanished:,} vanished during this pull. {result.deleted:,} had been deleted "
        f"before they were listed{saved}."
    )
    if result.failed:
        raise RlgroupError(f"The server kept failing on {list_some(result.failed)}. Run it again.")


@layout.command("rlgroup hook > hook.py")
def hook() -> None:
    """Print a trainer hook that saves Agent Lightning rollouts.

    Save it as hook.py, and train with agentlightning.hooks=hook.py.
    """
    click.echo(
        (Path(__file__).parent.parent / "hooks" / "agent_lightning.py").read_bytes(), nl=False
    )


@layout.command(
    "rlgroup watch logs --out my-audit --every 300",
    "rlgroup watch logs --out my-audit --once --json",
    cls=layout.OptionsUnderHeadings,
)
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option(
    "--out",
    required=True,
    type=Path,
    metavar="DIR",
    help="The folder (the store) to keep up to date.",
)
@click.option(
    "--every",
    default=60.0,
    metavar="SECONDS",
    help="How long to wait between audits. [default: 60]",
)
@click.option("--once", is_flag=True, help="Audit once, and exit with 1 if there is an alert.")
@click.option(
    "--notify",
    multiple=True,
    metavar="URL",
    help="Send alerts to this Apprise URL, such as Slack or email. Repeatable.",
)
@click.option(
    "--notify-text", is_flag=True, help="Allow notifications to quote text from the logs."
)
@click.option("--json", "as_json", is_flag=True, help="Print each alert as a line of JSON.")
@options.add_audit_options
def watch(
    paths: tuple[str, ...], no_report: bool, as_json: bool, config: Path | None, **flags: Any
) -> int:
    """Audit growing logs repeatedly, and alert once per problem.

    PATH is a log file, folder, glob or URL, and need not exist yet. The store and its report are
    kept up to date. A problem alerts again only if it gets clearly worse, or goes away and returns.
    """
    from rlgroup_frames._report import terminal

    alerts, status = rf.watch(paths, report=not no_report, config=config or True, **flags), 0
    if not flags["once"]:
        click.echo(f"Watching, every {flags['every']:g} seconds. Ctrl-C stops.", err=True)
    for alert in alerts:
        if as_json:
            click.echo(json.dumps(alert))
        else:
            terminal.print_alert(terminal.open_console(), alert)
        sys.stdout.flush()
        status = 1
    return status
