"""Lay out --help: commands by task, options under headings, and an example at the end."""

from collections.abc import Callable
from typing import Any

import click

# Headings for the many options of `audit` and `watch`. Any other option goes under "Other options".
_HEADINGS = {
    "What to read": "--format --column --no-text --all-tokens",
    "How to interpret it": "--group-by --sampled --reward-range --reward-weights --estimator "
    "--metric --success-threshold --answer-form --length-cap --tool-error",
    "Checks": "--pattern --behavior --fail-on --only-new",
    "Alerts": "--every --once --notify --notify-text",
    "Output": "--out --no-report --verbose --json --junit",
    "Speed and disk space": "--workers --ray --compress",
}


class Tasks(click.Group):
    """Lists its commands by task, each with the whole first line of its help."""

    def __init__(self, name: str, tasks: dict[str, list[click.Command]], **kwargs: Any) -> None:
        super().__init__(name, commands=[c for some in tasks.values() for c in some], **kwargs)
        self._tasks = tasks

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, self.commands))
        for task, commands in self._tasks.items():
            with formatter.section(task):
                formatter.write_dl(
                    [(f"{c.name:{width}}", (c.help or "").partition("\n")[0]) for c in commands]
                )


class WithExamples(click.Command):
    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        """Unlike click, do not rewrap the examples."""
        formatter.write(f"\n{self.epilog}\n")


class OptionsUnderHeadings(WithExamples):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = {p.opts[0]: row for p in self.get_params(ctx) if (row := p.get_help_record(ctx))}
        rows = {flag: row for flag, row in rows.items() if flag.startswith("-")}
        sections = {
            heading: [rows.pop(flag) for flag in flags.split() if flag in rows]
            for heading, flags in _HEADINGS.items()
        }
        for heading, section in (sections | {"Other options": list(rows.values())}).items():
            if section:
                with formatter.section(heading):
                    formatter.write_dl(section)


def command(
    *examples: str, cls: type[WithExamples] = WithExamples
) -> Callable[[Callable[..., Any]], click.Command]:
    """Like `click.command`, for a command whose help ends with these examples."""
    heading = "Example:" if len(examples) == 1 else "Examples:"
    return click.command(cls=cls, epilog="\n  ".join([heading, *examples]))
