"""The command that asks a model about rollouts."""

from typing import Any

import click

import rlgroup_frames as rf
from rlgroup_frames._cli import layout, options


@layout.command(
    'rlgroup ask my-audit "Does it give up early?" --name gives_up \\\n'
    "      --endpoint http://127.0.0.1:8000/v1 --model my-model"
)
@click.argument("store", metavar="DIR")
@click.argument("question")
@click.option(
    "--name", required=True, metavar="NAME", help="Save the answers as a behavior of this name."
)
@click.option(
    "--endpoint",
    required=True,
    metavar="URL",
    help="An OpenAI-compatible API, such as http://127.0.0.1:8000/v1.",
)
@click.option(
    "--model", required=True, metavar="MODEL", help="The name of the model at that endpoint."
)
@click.option(
    "--sample", default=300, metavar="N", help="How many rollouts to ask about. [default: 300]"
)
@options.run_id
@click.option(
    "--concurrency",
    default=8,
    metavar="N",
    help="The most requests to send at a time. [default: 8]",
)
@click.option(
    "--timeout",
    default=120.0,
    metavar="SECONDS",
    help="How long to wait for each reply. [default: 120]",
)
@click.option(
    "--max-chars",
    default=16_000,
    metavar="N",
    help="Shorten rollouts to about N characters. [default: 16000]",
)
@click.option(
    "--param",
    "params",
    multiple=True,
    callback=options.parse_pairs,
    metavar="NAME=VALUE",
    help="An extra field for each request, as in max_tokens=500. Repeatable.",
)
@options.as_json
def ask(store: str, params: dict[str, str] | None, as_json: bool, **arguments: Any) -> None:
    """Ask a model a yes-or-no question about sampled rollouts.

    Prints the rate of YES by step, and whether rollouts with a YES are rewarded. The rollouts' text
    is sent to URL/chat/completions. An API key is read from RLGROUP_API_KEY. Replies are cached in
    DIR, so repeating the command sends only what is missing.
    """
    from rlgroup_frames._report import terminal

    fields = {name: _read_value(text) for name, text in (params or {}).items()}
    asked = rf.ask(rf.read(store, config=True), params=fields, **arguments)
    if as_json:
        return options.print_json(asked.to_dict())
    terminal.show(asked)


def _read_value(text: str) -> Any:
    """Parse JSON, or else keep the text as it is."""
    import msgspec

    try:
        return msgspec.json.decode(text)
    except ValueError:
        return text
