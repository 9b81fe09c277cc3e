"""The command that asks a model about rollouts."""

from typing import Any

import click

import rlgroup_frames as rf
from rlgroup_frames._cli import options


@click.command()
@click.argument("store", metavar="DIR")
@click.argument("question")
@click.option("--name", required=True, metavar="NAME", help="The behavior that keeps the answers.")
@click.option(
    "--endpoint",
    required=True,
    metavar="URL",
    help="An OpenAI-compatible API, such as http://127.0.0.1:8000/v1.",
)
@click.option("--model", required=True, metavar="MODEL", help="The model's name there.")
@click.option("--sample", default=300, metavar="N", help="How many rollouts to ask about. [300]")
@click.option("--run", "run_id", metavar="NAME", help="Sample one run of several.")
@click.option("--concurrency", default=8, metavar="N", help="The most requests at once. [8]")
@click.option("--timeout", default=120.0, metavar="SECONDS", help="For each reply. [120]")
@click.option("--max-chars", default=16_000, metavar="N", help="Shorten longer rollouts. [16000]")
@click.option(
    "--param",
    "params",
    multiple=True,
    callback=options.pairs,
    metavar="NAME=VALUE",
    help="A further field of each request, as in max_tokens=500. Repeatable.",
)
@options.as_json
def ask(store: str, params: dict[str, str] | None, as_json: bool, **arguments: Any) -> None:
    """Ask a model a yes-or-no question about sampled rollouts.

    It prints the rate of YES, by step, and whether that is rewarded. The rollouts' text is sent to
    URL/chat/completions, with the key in RLGROUP_API_KEY if that is set.
    """
    from rlgroup_frames._report import terminal

    fields = {name: _read_value(text) for name, text in (params or {}).items()}
    asked = rf.ask(rf.read(store, config=True), params=fields, **arguments)
    if as_json:
        return options.print_json(asked.to_dict())
    terminal.show(asked)


def _read_value(text: str) -> Any:
    """JSON, or else plain text."""
    import msgspec

    try:
        return msgspec.json.decode(text)
    except ValueError:
        return text
