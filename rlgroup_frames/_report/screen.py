"""An audit on the terminal: one screen that names the causes, or everything at length."""

from collections.abc import Iterator
from dataclasses import dataclass

import msgspec
import polars as pl
from rich.console import Console
from rich.text import Text

from rlgroup_frames._checks.folding import DOUBTS_GROUPS, is_minor
from rlgroup_frames._checks.results import Finding
from rlgroup_frames._report import sentences
from rlgroup_frames._report.result import Result
from rlgroup_frames._report.terminal import COLOURS, as_text, labelled
from rlgroup_frames._words import clipped, printable

# The command adds two lines, and a screen has 40.
_MOST_LINES = 38
# The command that looks closer at a finding, where that is no query.
_LOOK = {
    "rewarded-phrase": "behaviors {}",
    "rewarded-length": "behaviors {} length",
    "sudden-change": "changes {}",
}


@dataclass(frozen=True)
class _Room:
    """How much of each thing is shown."""

    runs: int
    notes: int
    causes: int
    examples: int
    # The lines that one entry may wrap to.
    lines: int
    explains_info: bool = False


# The first that fits the screen is taken, and the last always fits.
_ROOMS = [
    _Room(runs=6, notes=6, causes=6, examples=3, lines=5, explains_info=True),
    _Room(runs=4, notes=4, causes=6, examples=1, lines=4),
    _Room(runs=3, notes=3, causes=5, examples=0, lines=3),
    *(_Room(runs=2, notes=2, causes=n, examples=0, lines=2) for n in (5, 4, 3, 2, 1)),
    _Room(runs=1, notes=0, causes=1, examples=0, lines=1),
]


def brief(out: Console, result: Result) -> None:
    _draw(out, result, next((room for room in _ROOMS if _fits(result, room)), _ROOMS[-1]))


def at_length(out: Console, result: Result) -> None:
    for label, text in [*sentences.overview(result, len(result.runs)), *sentences.details(result)]:
        labelled(out, label, text)
    for cause, symptoms in sentences.causes(result):
        for check in (cause, *symptoms):
            out.print()
            _finding(out, check, result, examples=3)
            if check.explained_by:
                labelled(out, "", f"Explained by: {check.explained_by}")
            labelled(out, "", f"Do: {check.action}")
    out.print()
    for checks in sentences.skipped_by_lack(result).values():
        names = ", ".join(check.name for check in checks)
        labelled(out, "Skipped", Text(printable(f"{names}. {checks[0].message}"), "dim"))
    labelled(out, "Result", Text(sentences.verdict(result), "bold"))


def next_command(findings: pl.DataFrame, store: str) -> str:
    """What to run next on an audit's store."""
    flagged = msgspec.convert(findings.filter(status="flagged").to_dicts(), list[Finding])
    if not flagged:
        return f"rlgroup show {store}"
    # Healthy runs have flat groups and a few odd rows too, so a change is the better thing to see.
    telling = (
        check.name
        for check in flagged
        if check.name in _LOOK or not is_minor(check.name, check.count, check.total)
    )
    if command := _LOOK.get(next(telling, "")):
        return f"rlgroup {command.format(store)}"
    return f'rlgroup sql {store} "{flagged[0].query}"'


def _fits(result: Result, room: _Room) -> bool:
    return as_text(lambda out: _draw(out, result, room)).count("\n") <= _MOST_LINES


def _draw(out: Console, result: Result, room: _Room) -> None:
    for label, text in _heading(result, room):
        labelled(out, label, text, most_lines=room.lines)
    causes = sentences.causes(result)
    serious = [cause for cause in causes if cause[0].severity != "info"]
    shown = (causes if room.explains_info or not serious else serious)[: room.causes]
    for n, (check, symptoms) in enumerate(shown):
        is_aside = check.severity == "info" and bool(serious)
        if not is_aside or n == len(serious):
            out.print()
        examples = room.examples if n == 0 else min(room.examples, 1)
        _finding(out, check, result, 0 if check.severity == "info" and n else examples, room.lines)
        if symptoms:
            lead = "Wrong groups also explain" if check.name in DOUBTS_GROUPS else "Also explains"
            names = ", ".join(symptom.name for symptom in symptoms)
            labelled(out, "", f"{lead}: {names}", most_lines=room.lines)
        if not is_aside:
            labelled(out, "", f"Do: {check.action}", most_lines=room.lines)
    out.print()
    if rest := [check for check, _ in causes[len(shown) :]]:
        names = ", ".join(f"{check.name} ({check.severity})" for check in rest)
        labelled(out, "Also", names, most_lines=max(room.lines, 3))
    if skipped := sentences.what_to_log(result):
        labelled(out, "Skipped", Text(skipped, "dim"), most_lines=1)
    labelled(out, "Result", Text(sentences.verdict(result), "bold"))


def _heading(result: Result, room: _Room) -> Iterator[tuple[str, str]]:
    yield from sentences.overview(result, room.runs)
    notes = list(sentences.notes(result))
    yield from notes[: room.notes]
    if len(notes) > room.notes:
        yield "Note", f"--verbose has {len(notes) - room.notes} more on how the logs were read."


def _finding(
    out: Console, check: Finding, result: Result, examples: int, most_lines: int | None = None
) -> None:
    title = Text.assemble((printable(check.name), "bold"), "  ", sentences.extent(check, result))
    labelled(out, check.severity.upper(), title, COLOURS[check.severity], most_lines=most_lines)
    labelled(out, "", clipped(check.message, 600), most_lines=most_lines)
    # The heading has told of these already.
    is_told = most_lines and check.name == "sudden-change"
    for row in [] if is_told else check.examples[:examples]:
        place, words = map(printable, sentences.example(row, len(result.runs) > 1))
        if place or words:
            line = Text.assemble((place, "cyan"), "  " if place else "", words)
            labelled(out, "", line, most_lines=most_lines and 2)
