"""What `rlgroup changes` prints: a run's trends and abrupt changes, or both sides of a step."""

import polars as pl
from rich.console import Console
from rich.text import Text

from rlgroup_frames._queries.story import IS_MAIN, choose_moves, describe_move, list_trends
from rlgroup_frames._report import terminal
from rlgroup_frames._report.trends import draw_bars
from rlgroup_frames._words import shorten

_MOST_MOVES, _MOST_MOVES_AROUND = 6, 30
_NO_STEPS = "no steps were found. If a field has them, audit with --column step=FIELD."
_NO_CHANGE = (
    "Nothing changed abruptly. `rlgroup behaviors` shows gradual changes, and --around STEP "
    "compares before and after a step that you suspect."
)
_GRADUAL = "A change whose interval excludes 0 is real, but may have been gradual."


def print_story(
    out: Console, changes: pl.DataFrame, series: pl.DataFrame, metrics: pl.DataFrame
) -> None:
    for (run, split), own in series.filter(IS_MAIN).group_by(
        "run_id", "split", maintain_order=True
    ):
        first, last = own.select(a=pl.min("step"), b=pl.max("step")).row(0)
        steps = _NO_STEPS if first is None else f"steps {first} to {last}"
        terminal.print_labeled(out, "Run", f"{_name_run(run, split)}: {steps}")
        is_own = (pl.col("run_id") == run) & pl.col("split").eq_missing(split)
        trainer = metrics.filter(pl.lit(split != "validation"), run_id=run)
        for name, values, start, end in list_trends(series.filter(is_own), trainer):
            low = min(0, *values)
            bars = draw_bars([value - low for value in values], 24)
            terminal.print_labeled(out, "", f"{shorten(name, 20):<20} {bars}  {start} → {end}")
        events = changes.filter(is_own)
        for _, rows in events.group_by("step", maintain_order=True):
            out.print()
            _print_event(out, rows, _MOST_MOVES)
        if events.is_empty() and first is not None:
            terminal.print_labeled(out, "Changes", _NO_CHANGE)
        out.print()


def print_sides(out: Console, rows: pl.DataFrame) -> None:
    """Print the result of `Run.around`."""
    for (run, split), own in rows.group_by("run_id", "split", maintain_order=True):
        terminal.print_labeled(out, "Run", _name_run(run, split))
        _print_event(out, choose_moves(own), _MOST_MOVES_AROUND)
        out.print()


def _name_run(run: str, split: str | None) -> str:
    return f"{run}, validation" if split == "validation" else run


def _print_event(out: Console, rows: pl.DataFrame, most: int) -> None:
    first = rows.row(0, named=True)
    window = f"steps {first['first_step_before']} to {first['last_step_after']} compared"
    cause = f"Cause: {first['cause']}" if first["cause"] else "Nothing shifted beyond the trend"
    style = "bold yellow" if rows["is_harmful"].any() else "bold"
    terminal.print_labeled(
        out, f"Step {first['step']}", Text.assemble((cause, style), f" ({window})")
    )
    if first["evidence"]:
        terminal.print_labeled(out, "", first["evidence"])
    lines = pl.DataFrame([describe_move(row) for row in rows.head(most).iter_rows(named=True)])
    if len(lines) and not first["cause"]:
        lines = lines.drop("abrupt")
        terminal.print_labeled(out, "", _GRADUAL)
    terminal.print_table(out, lines, 44, ["before", "after"], indent=True)
    for side in ("before", "after"):
        if example := first[f"example_{side}"]:
            terminal.print_labeled(out, side.title(), shorten(" ".join(example.split()), 180))
