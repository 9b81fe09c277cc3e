"""The commands for a live run."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import click

import rlgroup_frames as rf
from rlgroup_frames._cli import options
from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._words import counted, listed


@click.command()
@click.argument("url")
@click.option(
    "--out",
    type=options.FILE,
    default="rollouts.jsonl",
    metavar="FILE",
    help="The archive to append to. [rollouts.jsonl]",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=30,
    metavar="SECONDS",
    help="For each request. [30]",
)
def pull(url: str, out: Path, timeout: float) -> None:
    """Save the finished rollouts of an Agent Lightning server.

    The key comes from AGL_KEY. Nothing on the server is changed, and a second pull adds only what
    is new. A trainer deletes rollouts as it reads them, so during training use `rlgroup hook`.
    """
    result = SimpleNamespace(**rf.pull(url, out, key=os.environ.get("AGL_KEY"), timeout=timeout))
    click.echo(f"Saved {counted(result.saved, 'rollout')} to {out}, which held {result.known:,}.")
    saved = ", though earlier pulls may have saved some" if result.known and result.deleted else ""
    click.echo(
        f"{result.vanished:,} vanished during this pull. {result.deleted:,} had been deleted "
        f"before they were listed{saved}."
    )
    if result.failed:
        raise RlgroupError(f"The server kept failing on {listed(result.failed)}. Run it again.")


@click.command()
def hook() -> None:
    """Print a trainer hook that archives Agent Lightning rollouts.

    Save it with `rlgroup hook > hook.py`, and train with agentlightning.hooks=hook.py.
    """
    click.echo(
        (Path(__file__).parent.parent / "hooks" / "agent_lightning.py").read_bytes(), nl=False
    )


@click.command()
@click.argument("paths", nargs=-1, required=True, metavar="PATH...")
@click.option("--out", required=True, type=Path, metavar="DIR", help="The store to keep current.")
@click.option("--every", default=60.0, metavar="SECONDS", help="The pause between looks. [60]")
@click.option("--once", is_flag=True, help="Look once, and exit with 1 if that gave an alert.")
@click.option(
    "--notify", multiple=True, metavar="URL", help="Send alerts through Apprise. Repeatable."
)
@click.option("--notify-text", is_flag=True, help="Let notifications quote the logs.")
@click.option("--json", "as_json", is_flag=True, help="Print each alert as a line of JSON.")
@options.of_an_audit
def watch(
    paths: tuple[str, ...], no_report: bool, as_json: bool, config: Path | None, **flags: Any
) -> int:
    """Follow growing logs, keep the store and report current, and alert once per incident."""
    from rlgroup_frames._report import terminal

    alerts, status = rf.watch(paths, report=not no_report, config=config or True, **flags), 0
    if not flags["once"]:
        click.echo(f"Watching, every {flags['every']:g} seconds. Ctrl-C stops.", err=True)
    for alert in alerts:
        if as_json:
            click.echo(json.dumps(alert))
        else:
            terminal.alert(terminal.console(), alert)
        sys.stdout.flush()
        status = 1
    return status
