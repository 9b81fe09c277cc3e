"""Options that several commands share. Each sets the setting of the same name."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from rlgroup_frames._errors import unknown

if TYPE_CHECKING:
    import polars as pl

Command = TypeVar("Command", bound=Callable[..., Any])
FILE = click.Path(dir_okay=False, path_type=Path)


def pairs(
    _: click.Context, option: click.Parameter, given: tuple[str, ...]
) -> dict[str, Any] | None:
    """`NAME=VALUE`, repeated. Weights may also be separated by commas."""
    weights = option.name == "reward_weights"
    result: dict[str, Any] = {}
    for item in (part for text in given for part in (text.split(",") if weights else [text])):
        name, _equals, value = (word.strip() for word in item.partition("="))
        if not name or not value:
            raise click.BadParameter(f"{item!r} is not {option.metavar}.")
        result[name] = click.FLOAT(value, option) if weights else value
    return result or None


def success(command: Command) -> Command:
    threshold = click.option(
        "--success-threshold",
        type=float,
        metavar="X",
        help="The metric's value that counts as solved. [1]",
    )
    metric = click.option(
        "--metric", metavar="NAME", help="The reward component that holds the outcome, or `reward`."
    )
    return metric(threshold(command))


estimator = click.option(
    "--estimator", metavar="NAME", help="The preset for computed advantages, such as verl/grpo."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
workers = click.option(
    "--workers", type=click.IntRange(1), metavar="N", help="The most processes. [one per core]"
)
ray = click.option("--ray", metavar="ADDRESS", help="Spread the work over a running Ray cluster.")


def print_json(value: Any, *, as_stored: bool = False) -> None:
    from rlgroup_frames._report.result import as_json

    click.echo(as_json(value, as_stored=as_stored), nl=False)


def narrowed(rows: "pl.DataFrame", **wanted: str | None) -> "pl.DataFrame":
    """The rows of one run or data source, where an option names one."""
    for column, value in wanted.items():
        if value is not None:
            known = rows[column].drop_nulls().unique().sort().to_list()
            if value not in known:
                raise unknown(column.removesuffix("_id").replace("_", " "), value, known)
            rows = rows.filter(rows[column] == value)
    return rows


patterns = click.option(
    "--pattern",
    "patterns",
    multiple=True,
    callback=pairs,
    metavar="NAME=REGEX",
    help="Follow a pattern as a behavior. Repeatable.",
)
behaviors = click.option(
    "--behavior",
    "behaviors",
    multiple=True,
    callback=pairs,
    metavar="NAME=HOW",
    help="Follow field:FIELD, FILE.py:FUNCTION or a regular expression as a behavior. Repeatable.",
)

_OF_AN_AUDIT: list[Callable[[Any], Any]] = [
    click.option("--format", metavar="NAME", help="The log format, where detection fails."),
    click.option(
        "--group-by",
        metavar="KEY",
        help="prompt, task, position:N, cycle:N, a field's name, or auto.",
    ),
    click.option(
        "--column",
        "columns",
        multiple=True,
        callback=pairs,
        metavar="NAME=FIELD",
        help="Map a field, as in reward=info.score, or give none, text:VALUE or path:REGEX.",
    ),
    click.option(
        "--reward-range", type=(float, float), metavar="LO HI", help="The reward's bounds."
    ),
    click.option(
        "--reward-weights",
        multiple=True,
        callback=pairs,
        metavar="NAME=WEIGHT",
        help="Build the reward from components, as in accuracy=1,format=0.5.",
    ),
    estimator,
    success,
    click.option(
        "--answer-form", metavar="FORM", help="Where answers stand, such as boxed or last_number."
    ),
    click.option(
        "--length-cap",
        type=click.IntRange(0),
        metavar="N",
        help="The length limit, for logs without finish reasons.",
    ),
    patterns,
    behaviors,
    click.option(
        "--tool-error", metavar="REGEX", help="What a tool's result has if it is an error."
    ),
    click.option(
        "--sampled/--whole-groups",
        default=None,
        help="Whether the log holds only some rollouts of each group.",
    ),
    click.option("--no-text", is_flag=True, default=None, help="Store no prompt or response text."),
    click.option(
        "--all-tokens/--sampled-tokens",
        default=None,
        help="Whether the tokens table holds every rollout of a large log, or a sample.",
    ),
    click.option(
        "--compress/--no-compress",
        default=None,
        help="Compress the rollouts that are stored: less space, more time.",
    ),
    click.option("--no-report", is_flag=True, help="Write no report.html."),
    click.option(
        "--config",
        type=FILE,
        metavar="FILE",
        help="The settings. [the nearest rlgroup.toml or pyproject.toml]",
    ),
    click.option(
        "--unset",
        multiple=True,
        metavar="SETTING",
        help="Drop a setting that the store remembers or the file gives, or behaviors.NAME.",
    ),
    workers,
    ray,
]


def of_an_audit(command: Command) -> Command:
    """How logs are read and interpreted."""
    for option in reversed(_OF_AN_AUDIT):
        command = option(command)
    return command
