"""What `rlgroup audit` prints: one screen of leads, or everything with --verbose."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from rich.console import Console
from rich.text import Text

from rlgroup_frames._checks.findings import name_evidence_view
from rlgroup_frames._checks.folding import is_minor
from rlgroup_frames._checks.results import Example
from rlgroup_frames._leads.lead import Lead
from rlgroup_frames._report import lead_lines, sentences
from rlgroup_frames._report.result import Result
from rlgroup_frames._report.terminal import COLORS, as_text, print_labeled
from rlgroup_frames._words import list_some, make_printable, pluralize, shorten

# The command adds two lines, and a screen has 30.
_MOST_LINES = 28
# The command to suggest for a check. Other checks get a query of their evidence.
_NEXT_COMMANDS = {
    "rewarded-phrase": "behaviors {}",
    "rewarded-length": "behaviors {} length",
    "sudden-change": "changes {}",
}


@dataclass(frozen=True)
class _Room:
    """How much of each thing is shown."""

    leads: int
    # The first lead's examples. The others get one at most.
    examples: int
    # The lines that one entry may wrap to.
    lines: int
    # The lines each for data sources, learned behaviors and changes.
    story: int
    notes: int
    runs: int = 18


# The first layout that fits the screen is used.
_ROOMS = [
    _Room(leads=6, examples=3, lines=5, story=4, notes=6),
    _Room(leads=5, examples=1, lines=4, story=4, notes=4),
    _Room(leads=4, examples=1, lines=4, story=2, notes=3),
    _Room(leads=3, examples=1, lines=3, story=2, notes=3),
    _Room(leads=3, examples=1, lines=3, story=0, notes=2),
    _Room(leads=3, examples=1, lines=2, story=0, notes=2),
    _Room(leads=3, examples=0, lines=2, story=0, notes=1),
]
# Last resorts. One run keeps three leads, and several keep a line each. The last always fits.
_LAST_FOR_ONE = [_Room(leads=3, examples=0, lines=1, story=0, notes=n) for n in (2, 0)]
_LAST_FOR_SEVERAL = [
    *(_Room(leads=n, examples=1, lines=2, story=0, notes=2) for n in (2, 1)),
    _Room(leads=1, examples=1, lines=2, story=0, notes=2, runs=10),
    _Room(leads=1, examples=0, lines=1, story=0, notes=0, runs=8),
]


def print_brief(out: Console, result: Result) -> None:
    rooms = [*_ROOMS, *(_LAST_FOR_ONE if len(result.runs) == 1 else _LAST_FOR_SEVERAL)]
    _draw(out, result, next((room for room in rooms if _fits_screen(result, room)), rooms[-1]))


def print_verbose(out: Console, result: Result) -> None:
    _draw_runs(out, result, len(result.runs), most_lines=None)
    for label, text in [
        *sentences.list_overview(result, len(result.runs)),
        *sentences.list_details(result),
    ]:
        print_labeled(out, label, text)
    for lead in result.leads:
        out.print()
        _draw_lead(out, lead, result, examples=3, most_lines=None)
        for symptom in lead_lines.find_symptoms(result, lead):
            out.print()
            print_labeled(out, symptom.severity.upper(), symptom.message, COLORS[symptom.severity])
            print_labeled(
                out, "", _format_context(symptom.name, sentences.describe_extent(symptom, result))
            )
            _draw_examples(out, symptom.examples, most_lines=None)
            print_labeled(out, "", f"Explained by: {symptom.explained_by}")
            print_labeled(out, "", f"Do: {symptom.action}")
    out.print()
    for checks in sentences.group_skipped(result).values():
        names = ", ".join(check.name for check in checks)
        print_labeled(out, "Skipped", Text(make_printable(f"{names}. {checks[0].message}"), "dim"))
    print_labeled(out, "Result", Text(lead_lines.count_leads(result), "bold"))


def suggest_command(result: Result, store: str) -> str:
    """The command to suggest running next on an audit's store."""
    leads = lead_lines.sort_leads(result)
    names = [lead.check for lead in leads]
    if not names:
        return f"rlgroup show {store}"
    # Skip minor findings, such as a few flat groups, which healthy runs have too.
    minor = {c.name for c in result.checks if is_minor(c.name, c.count, c.total)}
    notable = (name for name in names if name in _NEXT_COMMANDS or name not in minor)
    if command := _NEXT_COMMANDS.get(next(notable, "")):
        return f"rlgroup {command.format(store)}"
    if names[0] == "rewarded-behavior" and leads[0].examples:
        # Its advice is to compare an example with its siblings.
        row = leads[0].examples[0]
        place = f"{os.path.basename(row.source_file or '')}:{row.source_line}"
        return f"rlgroup show {store} {shlex.quote(place)}"
    return f'rlgroup sql {store} "from {name_evidence_view(names[0])}"'


def _fits_screen(result: Result, room: _Room) -> bool:
    return as_text(lambda out: _draw(out, result, room)).count("\n") <= _MOST_LINES


def _draw(out: Console, result: Result, room: _Room) -> None:
    _draw_runs(out, result, room.runs, most_lines=1)
    for label, text in _list_heading(result, room):
        print_labeled(out, label, text, most_lines=room.lines)
    leads = lead_lines.sort_leads(result)
    if len(result.runs) > 1:
        leads = [lead for lead in leads if lead.severity != "info"] or leads
    shown, follows_aside = leads[: room.leads], False
    for n, lead in enumerate(shown):
        is_aside = lead.severity == "info" and n > 0
        if not (is_aside and follows_aside):
            out.print()
        if follows_aside := is_aside:
            aside = Text.assemble(
                _format_sentence(lead, result), " ", (f"({make_printable(lead.check)})", "dim")
            )
            print_labeled(out, "INFO", aside, COLORS["info"], most_lines=min(room.lines, 3))
        else:
            examples = min(room.examples, 1) if n or lead.severity == "info" else room.examples
            _draw_lead(out, lead, result, examples, room.lines)
    out.print()
    listed_above = [
        lead for _, lead in lead_lines.sort_runs(result)[: room.runs] if len(result.runs) > 1
    ]
    if rest := [lead for lead in leads[len(shown) :] if lead not in listed_above]:
        names = ", ".join(dict.fromkeys(f"{lead.check} ({lead.severity})" for lead in rest))
        also = Text(make_printable(f"{len(rest):,} more with --verbose: {names}"))
        print_labeled(out, "Also", also, most_lines=min(room.lines, 2))
    if skipped := sentences.suggest_logging(result):
        print_labeled(out, "Skipped", Text(skipped, "dim"), most_lines=1)
    print_labeled(out, "Result", Text(lead_lines.count_leads(result), "bold"), most_lines=2)


def _draw_runs(out: Console, result: Result, most: int, most_lines: int | None) -> None:
    """One line for each of several runs."""
    if len(result.runs) == 1:
        return
    runs = lead_lines.sort_runs(result)
    names = [
        make_printable(shorten(run.run_id, 28 if most_lines else 200)) for run, _ in runs[:most]
    ]
    width = min(28, max(map(len, names)))
    for name, (run, lead) in zip(names, runs, strict=False):
        said = lead.sentence if lead else f"No warning. Reward {sentences.describe_reward(run)}"
        text = Text.assemble(
            (name.ljust(width), "bold"), "  ", " ".join(make_printable(said).split())
        )
        label, style = (lead.severity.upper(), COLORS[lead.severity]) if lead else ("Run", "bold")
        print_labeled(out, label, text, style, most_lines=most_lines)
    if rest := runs[most:]:
        flagged = sum(lead is not None for _, lead in rest)
        more = f"{pluralize(len(rest), 'more run')}, {flagged:,} with a warning or error"
        print_labeled(out, "", f"and {more} (see --verbose)")
    out.print()


def _list_heading(result: Result, room: _Room) -> Iterator[tuple[str, str]]:
    yield from sentences.list_overview(result, most_runs=0, most_story=room.story)
    notes = list(sentences.list_notes(result))
    yield from notes[: room.notes]
    if len(notes) > room.notes:
        yield "Note", f"--verbose has {len(notes) - room.notes} more on how the logs were read."


def _draw_lead(
    out: Console, lead: Lead, result: Result, examples: int, most_lines: int | None
) -> None:
    label, style = lead.severity.upper(), COLORS[lead.severity]
    print_labeled(
        out, label, _format_sentence(lead, result), style, most_lines=most_lines and most_lines + 1
    )
    new = sum(check.new for check in result.checks if check.name == lead.check)
    # `new` covers all runs.
    shows_new = result.settings.only_new and len(result.runs) == 1
    context = f"{lead.context} New since the last audit: {new:,}." if shows_new else lead.context
    print_labeled(out, "", _format_context(lead.check, context), most_lines=most_lines)
    # A lead about the whole run has only its own sentence as evidence.
    rows = [row for row in lead.examples if row.step is not None or row.detail != lead.sentence]
    rows = rows[:examples]
    if lead.quote and examples:
        text = f"Example: {' '.join(shorten(lead.quote, 300).split())}"
        is_first_row = bool(rows) and rows[0].detail == lead.quote
        if most_lines:
            # The quote replaces the first example, and any others that say the same.
            if is_first_row and (place := sentences.describe_example(rows[0], False)[0]):
                text += f" ({place})"
            rows = [row for row in rows[1:] if row.detail != lead.quote]
        if most_lines or not is_first_row:
            print_labeled(out, "", text, most_lines=most_lines and 2)
    # The sentence already describes a sudden change.
    if not (most_lines and lead.check == "sudden-change"):
        _draw_examples(out, rows, most_lines and 2)
    if lead.explains:
        print_labeled(
            out, "", _list_symptoms(lead.explains, most_lines), most_lines=most_lines and 1
        )
    print_labeled(out, "", f"Do: {lead.advice}", most_lines=most_lines)


def _list_symptoms(names: list[str], most_lines: int | None) -> str:
    """Name the symptoms. Without --verbose, name only as many as fit one line."""
    lines = (f"Symptoms: {list_some(names, n)}" for n in range(len(names), 0, -1))
    return next((line for line in lines if not most_lines or len(line) <= 90), names[0])


def _format_sentence(lead: Lead, result: Result) -> Text:
    run = f"{shorten(lead.run_id, 40)}: " if lead.run_id and len(result.runs) > 1 else ""
    return Text.assemble((make_printable(run), "bold"), make_printable(shorten(lead.sentence, 600)))


def _format_context(check: str, context: str) -> Text:
    return Text.assemble(
        (make_printable(check), "bold"), ": " if context else "", make_printable(context)
    )


def _draw_examples(out: Console, examples: list[Example], most_lines: int | None) -> None:
    for row in examples:
        place, words = map(make_printable, sentences.describe_example(row, several_runs=False))
        if place or words:
            line = Text.assemble((place, "cyan"), "  " if place else "", words)
            print_labeled(out, "", line, most_lines=most_lines)
