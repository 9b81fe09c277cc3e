"""The command that compares the sampler's and the trainer's log-probabilities."""

from dataclasses import replace
from typing import Any

import click

import rlgroup_frames as rf
from rlgroup_frames._cli import layout, options


@layout.command("rlgroup tokens my-audit --tokenizer my-model/tokenizer.json")
@click.argument("store", metavar="DIR")
@click.argument("rollout_id", required=False, metavar="[ROLLOUT]")
@click.option("--step", type=int, metavar="N", help="Choose the response to print from this step.")
@options.run_id
@click.option("--split", metavar="NAME", help="The split to examine. [default: train]")
@click.option(
    "--tokenizer",
    metavar="NAME",
    help="Decode token ids with a tokenizer.json, its folder, or a model on the Hugging Face Hub.",
)
@click.option("--full", is_flag=True, help="Do not shorten a long response.")
@options.as_json
def tokens(store: str, as_json: bool, **arguments: Any) -> None:
    """Show where sampler and trainer log-probabilities differ.

    Names the likely cause, and prints one response with each token shaded by its difference. That
    is the response with the largest difference, unless you give a rollout's id as ROLLOUT.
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
