"""Write everything that is generated from the code. Run it with `make docs`.

In a page, the text between `<!-- generated: NAME -->` and `<!-- end -->` is replaced by what
`SECTIONS[NAME]` returns.
"""

import inspect
import re
import textwrap
from collections.abc import Callable
from pathlib import Path

import click

import rlgroup_frames as rf
from rlgroup_frames import _cli
from rlgroup_frames._checks import CHECKS
from rlgroup_frames._transforms.presets import ESTIMATORS, Estimator
from rlgroup_frames.schema import TABLES
from tools.presets_sql import write_presets_sql

ROOT = Path(__file__).parent.parent


def format_table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def document_checks() -> str:
    sections = []
    for name, check in sorted(CHECKS.items()):
        limit = " Threshold {:g}: {}.".format(*check.threshold) if check.threshold else ""
        sections.append(
            f"### {name}\n\n{check.finds}\n\n- **Why:** {check.why}\n"
            f"- **Harmless:** {check.harmless}\n- **Do:** {check.action}\n"
            f"- Usually `{check.severity}`. Counts {check.unit}.{limit}"
        )
    return "\n\n".join(sections)


def document_tables() -> str:
    sections = []
    for name, known in TABLES.items():
        rows = [[f"`{c}`", str(dtype), meaning] for c, (dtype, meaning) in known.columns.items()]
        columns = format_table(["Column", "Type", "Meaning"], rows)
        sections.append(f"### {name}\n\n{known.row}.\n\n{columns}")
    return "\n\n".join(sections)


def format_formula(rule: Estimator) -> str:
    text = "r − μ₋" if rule.baseline == "loo" else "r − μ"
    scales = {"std": "s", "loo-std": "s₋", "batch-std": "S", "mean": "μ"}
    if rule.scale != "none":
        scale = f"({scales[rule.scale]} + {rule.epsilon:g})" if rule.epsilon else scales[rule.scale]
        text = f"({text}) / {scale}"
    notes = {
        "population standard deviation": rule.population,
        "not divided if the scale is 0": rule.at_zero == "undivided",
        "0 if the scale is not positive": rule.at_zero == "zero",
        "per component, then weighted": rule.per_component,
        f"clipped to ±{rule.clip or 0:g}": rule.clip,
        "whitened over the step's tokens": rule.whiten.startswith("tokens"),
        "whitened over the step's rows": rule.whiten == "rows",
    }
    return "; ".join([text, *(note for note, applies in notes.items() if applies)])


def document_estimators() -> str:
    rows = [
        [
            f"`{name}`",
            format_formula(rule),
            "r" if rule.singleton == "reward" else "0",
            rule.missing,
        ]
        for name, rule in ESTIMATORS.items()
    ]
    return format_table(["Preset", "Advantage", "Alone", "Missing reward"], rows)


def document_commands() -> str:
    """The help of `rlgroup`, and that of each of its commands."""
    # click caches each command's help option, so this context must name the same flags (-h) as
    # a real run does. Otherwise the page would depend on which of the two came first.
    root = click.Context(
        _cli.cli, info_name="rlgroup", terminal_width=96, **_cli.cli.context_settings
    )
    contexts = [root] + [
        click.Context(command, parent=root, info_name=name)
        for name, command in _cli.cli.commands.items()
    ]
    return "\n\n".join(f"## {c.command_path}\n\n```text\n{c.get_help()}\n```" for c in contexts)


def format_call(name: str, function: Callable[..., object]) -> str:
    """A function's parameters and defaults. Its docstring says what each one takes."""
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return textwrap.fill(f"{name}{inspect.Signature(parameters)}", 96, subsequent_indent="    ")


def describe(name: str, member: object, heading: str = "##") -> str:
    """The section on a public name. That of a class or a module includes its members."""
    text = inspect.getdoc(member) or ""
    if inspect.isfunction(member):
        text = f"{format_call(name, member)}\n\n{text}"
    if "\n" in text:
        text = f"```text\n{text}\n```"
    sections = [f"{heading} {name}\n\n{text}"]
    if inspect.ismodule(member):
        sections += [describe(f"{name}.{n}", getattr(member, n), "###") for n in member.__all__]
    elif inspect.isclass(member):
        sections += [
            describe(f"{member.__name__}.{n}", value, "###")
            for n, value in inspect.getmembers(member)
            if not n.startswith("_") and (inspect.isfunction(value) or isinstance(value, property))
        ]
    return "\n\n".join(sections)


def document_api() -> str:
    names = [name for name in rf.__all__ if name != "__version__"]
    names.sort(key=lambda name: name[0].isupper())  # functions, then classes
    return "\n\n".join(describe(f"rf.{name}", getattr(rf, name)) for name in names)


SECTIONS = {
    "api": document_api,
    "checks": document_checks,
    "commands": document_commands,
    "estimators": document_estimators,
    "tables": document_tables,
}


def generate_files() -> dict[Path, str]:
    """The up-to-date text of each file that has generated parts."""

    def fill(match: re.Match[str]) -> str:
        return f"<!-- generated: {match[1]} -->\n\n{SECTIONS[match[1]]()}\n\n<!-- end -->"

    pages = {
        path: re.sub(r"(?s)<!-- generated: (\w+) -->.*?<!-- end -->", fill, path.read_text("utf-8"))
        for path in (ROOT / "docs").glob("*.md")
    }
    return pages | {ROOT / "sql/00_presets.sql": write_presets_sql()}


if __name__ == "__main__":
    for path, text in generate_files().items():
        path.write_text(text, "utf-8")
