"""What `rlgroup show` prints: the prompt once, then each sibling turn by turn."""

import sys

from rich.console import Console
from rich.text import Text

from rlgroup_frames._queries.groups import LoadedGroup, Row
from rlgroup_frames._queries.turns import Line
from rlgroup_frames._report import sentences
from rlgroup_frames._report.terminal import print_labeled
from rlgroup_frames._words import (
    format_cell,
    list_some,
    make_printable,
    pluralize,
    shorten,
    shorten_around,
)

_LINE_CHARS = 88


def print_group(out: Console, found: LoadedGroup, most_chars: int) -> None:
    facts, rollouts = found.facts, found.rollouts
    labels = {"run_id": "run", "split": "split", "step": "step", "data_source": "source"}
    names = (f"{label} {facts[name]}" for name, label in labels.items() if facts[name] is not None)
    group = "none" if facts["group_id"] is None else facts["group_id"]
    print_labeled(out, "Group", f"{group} ({', '.join(names)})")
    print_labeled(
        out, "Signal", f"{facts['signal']}, mean reward {format_cell(facts['reward_mean'])}"
    )
    if opening := found.opening:
        print_labeled(out, "Prompt", shorten(opening.strip(), most_chars))
    if facts["n_references"] == 1 and rollouts[0]["reference"]:
        print_labeled(out, "Answer", shorten(rollouts[0]["reference"], most_chars))
    _draw_turns(out, found.shared, most_chars, [])
    if len(rollouts) > 1 and any(found.lines):
        print_labeled(out, "Siblings", sentences.describe_divergence(found))
    for row, lines, remarks in zip(rollouts, found.lines, found.remarks, strict=True):
        out.print()
        title = Text(make_printable("; ".join(sentences.describe_rollout(row))), "bold")
        print_labeled(out, row.get("side", "Rollout"), title)
        if own := (row["prompt"] or "")[len(opening) :]:
            print_labeled(out, "Prompt", shorten(own, most_chars))
        marks = row.get("marks", [])
        for call in row["calls"]:
            said = "" if lines else f": {shorten(call['response'] or '', most_chars // 4)}"
            if not lines or not call["trainable"]:
                print_labeled(out, f"Call {call['seq']}", sentences.describe_call(call) + said)
        _draw_turns(out, lines, most_chars, marks)
        if not row["calls"] and not lines:
            print_labeled(
                out, "", _highlight(sentences.format_response(row).strip(), marks, most_chars)
            )
        _draw_grades(out, row, remarks, most_chars)
    if len(others := facts.get("others", ())):
        out.print()
        steps = others["step"].drop_nulls().unique(maintain_order=True)
        where = f", at step {list_some(steps, 12)}" if len(steps) else ""
        advice = "Choose with --step, --run or more words."
        print_labeled(
            out, "Others", f"That also fits {pluralize(len(others), 'group')}{where}. {advice}"
        )


def _draw_grades(out: Console, row: Row, remarks: dict[str, str], most_chars: int) -> None:
    if components := sentences.list_components(row):
        print_labeled(out, "Scores", components)
    for mark in row.get("behaviors", []):
        print_labeled(out, "Mark", sentences.describe_mark(mark))
    for name, text in remarks.items():
        print_labeled(
            out, "Logged", f"{shorten(name, 60)}: {shorten(text.strip(), most_chars // 2)}"
        )


def _draw_turns(out: Console, lines: list[Line], most_chars: int, marks: list[str]) -> None:
    """Print every turn. Unless the full text is wanted, each call and result gets one line."""
    signs, turn, is_folded = {"call": "→ ", "result": "← "}, None, most_chars < sys.maxsize
    for line in lines:
        sign = signs.get(line.kind, "" if line.kind == "assistant" else f"{line.kind}: ")
        text = " ".join(line.text.split()) if is_folded else line.text
        folded = _LINE_CHARS if line.kind in signs else most_chars // 4
        body = _highlight(sign + text, marks, folded if is_folded else most_chars)
        body.style = "" if line.kind in ("assistant", "call") else "dim"
        print_labeled(out, "" if line.turn == turn else f"Turn {line.turn}", body)
        turn = line.turn


def _highlight(text: str, marks: list[str], most_chars: int) -> Text:
    shown = Text(make_printable(shorten_around(text, marks, most_chars)))
    if marks:
        shown.highlight_words(map(make_printable, marks), "reverse")
    return shown
