"""The command that serves the viewer."""

import webbrowser
from contextlib import suppress

import click

import rlgroup_frames as rf


@click.command()
@click.argument("store", metavar="DIR")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8642,
    metavar="N",
    help="The port on 127.0.0.1. With 0, a free one is picked. [8642]",
)
@click.option("--no-browser", is_flag=True, help="Only print the address.")
def view(store: str, port: int, no_browser: bool) -> None:
    """Search and read every rollout in a browser.

    The first line is the address, with the token that it needs. The pages follow later audits of
    DIR, and change nothing.
    """
    with rf.read(store, config=True).view(port=port) as viewer, suppress(KeyboardInterrupt):
        click.echo(viewer.url)
        click.echo("Press Ctrl-C to stop.", err=True)
        if not no_browser:
            webbrowser.open(viewer.url)
        viewer.wait()
