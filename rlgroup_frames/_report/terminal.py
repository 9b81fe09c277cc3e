"""Terminal output. Log text is printed as plain `Text`, made safe by `printable`."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from io import StringIO
from typing import Any

import polars as pl
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from rlgroup_frames._checks.base import Check
from rlgroup_frames._report import sentences
from rlgroup_frames._report.result import Result
from rlgroup_frames._words import cut_middle, escape_controls, format_cell, make_printable, shorten

COLORS = {"error": "bold red", "warning": "bold yellow", "info": "bold blue"}
_LABEL, _WIDTH = 9, 100


class Shown:
    """An object that draws itself: in color on a terminal, and as plain text for `repr`."""

    def _draw(self, out: Console) -> None:
        raise NotImplementedError

    def _draw_at_length(self, out: Console) -> None:
        self._draw(out)

    def __repr__(self) -> str:
        return as_text(self._draw).rstrip()


@dataclass(repr=False)
class Explanation(Shown):
    check: Check

    def _draw(self, out: Console) -> None:
        check = self.check
        print_labeled(out, "Check", f"{check.name} ({check.severity}; counts {check.unit})")
        paragraphs = {"Finds": check.finds, "Why": check.why, "Harmless": check.harmless}
        for label, text in (paragraphs | {"Do": check.action}).items():
            if text:
                print_labeled(out, label, text)
        if check.threshold:
            print_labeled(out, "Limit", "{:g}: {}".format(*check.threshold))


def show(thing: Shown, *, verbose: bool = False) -> None:
    (thing._draw_at_length if verbose else thing._draw)(open_console())


def as_text(draw: Callable[[Console], None]) -> str:
    text = StringIO()
    draw(
        Console(file=text, width=_WIDTH, force_terminal=False, force_jupyter=False, highlight=False)
    )
    return text.getvalue()


def open_console(width: int = _WIDTH) -> Console:
    """A console for stdout. If that is no terminal, it has no color and a fixed width."""
    live = sys.stdout.isatty()
    return Console(force_terminal=live, width=None if live else width, highlight=False)


def print_labeled(
    out: Console, label: str, text: str | Text, style: str = "bold", most_lines: int | None = None
) -> None:
    """Print text that wraps beside its label."""
    body = text if isinstance(text, Text) else Text(make_printable(text))
    width = max(30, min(out.width, 120) - _LABEL)
    lines = list(body.wrap(out, width))
    if most_lines and len(lines) > most_lines:
        lines = lines[:most_lines]
        lines[-1].truncate(width - 2)
        lines[-1].rstrip()
        lines[-1].append(" …")
    for n, line in enumerate(lines):
        line.rstrip()
        margin = ("" if n else f"{label} ").ljust(_LABEL) if line else ""
        out.print(Text.assemble((margin, style), line), soft_wrap=True)


def print_overview(out: Console, result: Result) -> None:
    for label, text in [
        *sentences.list_overview(result, most_runs=6),
        *sentences.list_details(result),
    ]:
        print_labeled(out, label, text)


def print_alert(out: Console, found: dict[str, Any]) -> None:
    step = "" if found["step"] is None else f", step {found['step']}"
    again = "" if found["reason"] == "new" else f" ({found['reason']})"
    where = make_printable(f"  {found['run_id'] or ''}{step}{again}")
    title = Text.assemble((found["check"], "bold"), where)
    print_labeled(out, found["severity"].upper(), title, COLORS[found["severity"]])
    print_labeled(out, "", shorten(found["message"], 900))
    if found["also"]:
        print_labeled(out, "", f"Symptoms: {', '.join(found['also'])}")


def print_table(
    out: Console,
    frame: pl.DataFrame,
    most_chars: int = 60,
    figures: Sequence[str] = (),
    *,
    indent: bool = False,
    as_stored: bool = False,
    is_whole: bool = False,
) -> bool:
    """Print a table, and say whether any cell was cut to `most_chars`.

    `figures` names the columns of text that hold numbers. `as_stored` masks no secrets. With
    `is_whole`, long cells wrap instead, and keep their line breaks.
    """
    quote = escape_controls if as_stored else make_printable
    grid, is_cut = Table(box=None, pad_edge=False, header_style="bold"), False
    for name, dtype in frame.schema.items():
        side = "right" if dtype.is_numeric() or name in figures else "left"
        widest = max(most_chars, _WIDTH) if is_whole else None
        grid.add_column(Text(make_printable(name)), justify=side, overflow="fold", max_width=widest)  # type: ignore[arg-type]
    for row in frame.iter_rows():
        if is_whole:
            cells = [quote(str(v)) if isinstance(v, list) else format_cell(v, quote) for v in row]
        else:
            cells = [" ".join(format_cell(value, quote).split()) for value in row]
            is_cut |= any(len(cell) > most_chars for cell in cells)
            cells = [cut_middle(cell, most_chars) for cell in cells]
        grid.add_row(*map(Text, cells))
    print_trimmed(out, Padding(grid, (0, 0, 0, _LABEL if indent else 0), expand=False))
    return is_cut


def print_rescored(out: Console, sources: pl.DataFrame) -> None:
    """Print what a new grader changed, if the run was rescored."""
    if sources.is_empty():
        return
    names = ["run_id"] if sources["run_id"].n_unique() > 1 else []
    rewards = {
        "rollouts": "n_rollouts",
        "failed": "n_failed",
        "rewards changed": "n_changed",
        "old mean": "old_mean",
        "new mean": "new_mean",
        "correlation in groups": "correlation",
    }
    advantages = {
        "advantages reversed": "n_sign_changes",
        "now zero": "n_to_zero",
        "no longer zero": "n_from_zero",
        "groups now mixed": "groups_gained",
        "now flat": "groups_lost",
    }
    for figures in (rewards, advantages):
        out.print()
        print_table(out, sources.select(*names, source="data_source", **figures))
    if failures := sources["n_failed"].sum():
        most_common = sources.sort("n_failed")["error"][-1]
        out.print()
        text = f"{failures:,} rollouts have no new reward, and the second table leaves out their"
        print_labeled(out, "Failed", f"{text} groups. Most common error: {most_common}")


def print_trimmed(out: Console, content: RenderableType) -> None:
    """Print without padding at the ends of lines."""
    with out.capture() as captured:
        out.print(content)
    out.file.write("".join(line.rstrip() + "\n" for line in captured.get().splitlines()))
