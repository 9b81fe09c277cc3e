"""Options that several commands share. Each sets the setting of the same name."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from rlgroup_frames._errors import make_unknown_error

if TYPE_CHECKING:
    import polars as pl

Command = TypeVar("Command", bound=Callable[..., Any])
FILE = click.Path(dir_okay=False, path_type=Path)


def parse_pairs(
    _: click.Context, option: click.Parameter, given: tuple[str, ...]
) -> dict[str, Any] | None:
    """Parse a repeated `NAME=VALUE` option. Weights may also be separated by commas."""
    weights = option.name == "reward_weights"
    result: dict[str, Any] = {}
    for item in (part for text in given for part in (text.split(",") if weights else [text])):
        name, _equals, value = item.partition("=")
        # Spaces are part of a regular expression.
        is_regex = option.name in ("patterns", "behaviors")
        name, value = name.strip(), value if is_regex else value.strip()
        if not name or not value:
            raise click.BadParameter(f"{item!r} is not {option.metavar}.")
        result[name] = click.FLOAT(value, option) if weights else value
    return result or None


def add_success_options(command: Command) -> Command:
    threshold = click.option(
        "--success-threshold",
        type=float,
        metavar="X",
        help="The value of --metric that counts as solved. [default: 1]",
    )
    metric = click.option(
        "--metric",
        metavar="NAME",
        help="The reward component that says whether the task was solved, or `reward` for the "
        "total.",
    )
    return metric(threshold(command))


estimator = click.option(
    "--estimator",
    metavar="NAME",
    help="How the trainer computes advantages: a preset such as verl/grpo.",
)
run_id = click.option(
    "--run", "run_id", metavar="NAME", help="Use only this run, if DIR has several."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
workers = click.option(
    "--workers",
    type=click.IntRange(1),
    metavar="N",
    help="The most processes to use. [default: one per core]",
)
ray = click.option("--ray", metavar="ADDRESS", help="Spread the work over a running Ray cluster.")


def print_json(value: Any, *, as_stored: bool = False) -> None:
    from rlgroup_frames._report.result import as_json

    click.echo(as_json(value, as_stored=as_stored), nl=False)


def narrow_rows(rows: "pl.DataFrame", **wanted: str | None) -> "pl.DataFrame":
    """Keep the rows of one run or data source, if an option names one."""
    for column, value in wanted.items():
        if value is not None:
            known = rows[column].drop_nulls().unique().sort().to_list()
            if value not in known:
                raise make_unknown_error(column.removesuffix("_id").replace("_", " "), value, known)
            rows = rows.filter(rows[column] == value)
    return rows


patterns = click.option(
    "--pattern",
    "patterns",
    multiple=True,
    callback=parse_pairs,
    metavar="NAME=REGEX",
    help="Like --behavior, but always read as a regular expression. Repeatable.",
)
behaviors = click.option(
    "--behavior",
    "behaviors",
    multiple=True,
    callback=parse_pairs,
    metavar="NAME=HOW",
    help="Track a behavior of your own. HOW is a regular expression, field:FIELD or "
    "FILE.py:FUNCTION. Repeatable.",
)

_AUDIT_OPTIONS: list[Callable[[Any], Any]] = [
    click.option(
        "--format", metavar="NAME", help="The log format, such as verl or trl. [default: detected]"
    ),
    click.option(
        "--group-by",
        metavar="KEY",
        help="What forms a group: prompt, task, a field's name, position:N (N consecutive rows) or "
        "cycle:N (every Nth row). [default: auto]",
    ),
    click.option(
        "--column",
        "columns",
        multiple=True,
        callback=parse_pairs,
        metavar="NAME=FIELD",
        help="Say which logged field holds a column, as in reward=info.score. FIELD can also be "
        "none, text:VALUE (a constant) or path:REGEX (part of the file's path). Repeatable.",
    ),
    click.option(
        "--reward-range",
        type=(float, float),
        metavar="LO HI",
        help="The lowest and highest possible reward.",
    ),
    click.option(
        "--reward-weights",
        multiple=True,
        callback=parse_pairs,
        metavar="NAME=WEIGHT",
        help="Build the reward from components, as in accuracy=1,format=0.5.",
    ),
    estimator,
    add_success_options,
    click.option(
        "--answer-form",
        metavar="FORM",
        help="Where a response gives its final answer, such as boxed, tags or last_number. "
        "[default: detected]",
    ),
    click.option(
        "--length-cap",
        type=click.IntRange(0),
        metavar="N",
        help="The response length limit, for logs without finish reasons: in tokens if those are "
        "logged, or else characters. 0 means no limit.",
    ),
    patterns,
    behaviors,
    click.option(
        "--tool-error",
        metavar="REGEX",
        help="Count a tool's result as an error if it matches REGEX.",
    ),
    click.option(
        "--sampled/--whole-groups",
        default=None,
        help="Whether the log holds only some rollouts of each group, or all of them. [default: "
        "detected]",
    ),
    click.option("--no-text", is_flag=True, default=None, help="Store no prompt or response text."),
    click.option(
        "--all-tokens/--sampled-tokens",
        default=None,
        help="Keep per-token values for every rollout of a large log, or only for a sample. "
        "[default: a sample]",
    ),
    click.option(
        "--compress/--no-compress",
        default=None,
        help="Compress the stored rollouts, which is smaller but slower.",
    ),
    click.option("--no-report", is_flag=True, help="Do not write report.html."),
    click.option(
        "--config",
        type=FILE,
        metavar="FILE",
        help="The settings file. [default: the nearest rlgroup.toml or pyproject.toml]",
    ),
    click.option(
        "--unset",
        multiple=True,
        metavar="SETTING",
        help="Reset a setting from the store or the settings file to its default. behaviors.NAME "
        "drops one behavior. Repeatable.",
    ),
    workers,
    ray,
]


def add_audit_options(command: Command) -> Command:
    """Add the options that `audit` and `watch` share."""
    for option in reversed(_AUDIT_OPTIONS):
        command = option(command)
    return command
