"""The command that shows sampler against trainer, token by token."""

from dataclasses import replace
from typing import Any

import click

import rlgroup_frames as rf
from rlgroup_frames._cli import options


@click.command()
@click.argument("store", metavar="DIR")
@click.argument("rollout_id", required=False, metavar="[ROLLOUT]")
@click.option("--step", type=int, metavar="N", help="Take the response from this step.")
@click.option("--run", "run_id", metavar="NAME", help="Look at one run of several.")
@click.option("--split", metavar="NAME", help="Look at this split, and not at training.")
@click.option(
    "--tokenizer", metavar="NAME", help="A tokenizer.json, its folder, or a name on the Hub."
)
@click.option("--full", is_flag=True, help="Show all of a long response.")
@options.as_json
def tokens(store: str, as_json: bool, **arguments: Any) -> None:
    """Show where and why the sampler's and the trainer's log-probabilities differ.

    It also prints one response with its tokens shaded: the worst, or the one whose id is ROLLOUT.
    """
    from rlgroup_frames._report import terminal
    from rlgroup_frames._report.tokens import spell_as_flags

    run = rf.read(store, config=True)
    try:
        found = rf.inspect_tokens(run, **arguments)
    except rf.RlgroupError as error:
        raise rf.RlgroupError(spell_as_flags(str(error))) from None
    if as_json:
        return options.print_json(found.to_dict())
    terminal.show(replace(found, _is_in_shell=True))
