"""The command that serves the viewer."""

import webbrowser
from contextlib import suppress

import click

import rlgroup_frames as rf
from rlgroup_frames._cli import layout


@layout.command("rlgroup view my-audit")
@click.argument("store", metavar="DIR")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8642,
    metavar="N",
    help="The port on 127.0.0.1. With 0, a free one is picked. [default: 8642]",
)
@click.option("--no-browser", is_flag=True, help="Print the address, but do not open a browser.")
def view(store: str, port: int, no_browser: bool) -> None:
    """Search and read every rollout in a browser.

    Prints the address to open, which includes an access token. The pages update after each later
    audit of DIR. The viewer never changes the store.
    """
    with rf.read(store, config=True).view(port=port) as viewer, suppress(KeyboardInterrupt):
        click.echo(viewer.url)
        click.echo("Press Ctrl-C to stop.", err=True)
        if not no_browser:
            webbrowser.open(viewer.url)
        viewer.wait()
