"""A run's changes in order, and both sides of one step, for the terminal."""

import math

import polars as pl
from rich.console import Console
from rich.text import Text

from rlgroup_frames._measures.behaviors import EDGE_SHARE
from rlgroup_frames._measures.time.causes import PROVES
from rlgroup_frames._measures.time.events import SUPPORTS
from rlgroup_frames._measures.time.wording import amount, label
from rlgroup_frames._queries.groups import Row
from rlgroup_frames._report import terminal
from rlgroup_frames._report.trends import trend_line
from rlgroup_frames._words import clipped

_MOST_MOVES, _MOST_SOURCES = 6, 8
_NO_STEPS = "no steps were found. If a field has them, audit with --column step=FIELD."
_NO_CHANGE = (
    "None is abrupt. `rlgroup behaviors` shows what drifted, and --around STEP looks closer at a "
    "step that you suspect."
)
_OVERVIEW = ["reward", "right_answers", "length"]


def story(out: Console, changes: pl.DataFrame, series: pl.DataFrame, metrics: pl.DataFrame) -> None:
    overall = series.filter(pl.col("data_source").is_null(), pl.col("metric").is_in(_OVERVIEW))
    for (run, split), own in overall.group_by("run_id", "split", maintain_order=True):
        first, last = own.select(a=pl.min("step"), b=pl.max("step")).row(0)
        steps = _NO_STEPS if first is None else f"steps {first} to {last}"
        terminal.labelled(out, "Run", f"{_named(run, split)}: {steps}")
        curves = metrics.filter(
            pl.col("role").is_not_null(), pl.lit(split != "validation"), run_id=run
        )
        lines = [(name, own.filter(metric=name)["value"]) for name in _OVERVIEW]
        lines[1:1] = _list_sources(series.filter(pl.col("split").eq_missing(split), run_id=run))
        lines += [
            (name, rows["value"]) for (name,), rows in curves.group_by("name", maintain_order=True)
        ]
        for name, values in lines:
            if len(values := values.filter(values.is_finite())) > 1:
                terminal.labelled(out, "", course(name, values.to_list(), 24, 20))
        events = changes.filter(pl.col("split").eq_missing(split), run_id=run)
        for _, rows in events.group_by("step", maintain_order=True):
            out.print()
            _event(out, rows, _MOST_MOVES)
        if events.is_empty() and first is not None:
            terminal.labelled(out, "Changes", _NO_CHANGE)
        out.print()


def _list_sources(series: pl.DataFrame) -> list[tuple[str, pl.Series]]:
    """The reward of each large source, since a rise in one can hide a fall in another."""
    rewards = series.drop_nulls("data_source").filter(metric="reward")
    sources = rewards.partition_by("data_source")
    sources.sort(key=lambda rows: -rows["n"].sum())
    named = [(f"  in {rows['data_source'][0]}", rows["value"]) for rows in sources[:_MOST_SOURCES]]
    return named if len(named) > 1 else []


def course(metric: str, values: list[float], points: int, width: int) -> str:
    """A figure's name, trend line, start and end."""
    edge, low = math.ceil(len(values) * EDGE_SHARE), min(0, *values)
    start, end = (amount(metric, sum(side) / edge) for side in (values[:edge], values[-edge:]))
    line = trend_line([value - low for value in values], points)
    return f"{clipped(label(metric), width):<{width}} {line}  {start} → {end}"


def sides(out: Console, rows: pl.DataFrame) -> None:
    """What `Run.around` returns."""
    for (run, split), own in rows.group_by("run_id", "split", maintain_order=True):
        terminal.labelled(out, "Run", _named(run, split))
        # A source's figure is listed only where it has shifted.
        has_shifted = pl.col("cause").is_not_null() & (pl.col("z").abs() >= SUPPORTS)
        shown = pl.col("data_source").is_null() | has_shifted
        is_constant = (pl.col("before") == 0) & (pl.col("after") == 0)
        _event(out, own.filter(shown, ~is_constant | (pl.col("metric") == "reward")), 30)
        out.print()


def _named(run: str, split: str | None) -> str:
    return f"{run}, validation" if split == "validation" else run


def _event(out: Console, rows: pl.DataFrame, most: int) -> None:
    first = rows.row(0, named=True)
    window = f"steps {first['first_step_before']} to {first['last_step_after']} compared"
    cause = f"Cause: {first['cause']}" if first["cause"] else "Nothing shifted beyond the trend"
    style = "bold yellow" if rows["is_harmful"].any() else "bold"
    terminal.labelled(out, f"Step {first['step']}", Text.assemble((cause, style), f" ({window})"))
    if first["evidence"]:
        terminal.labelled(out, "", first["evidence"])
    lines = pl.DataFrame([_line(row) for row in rows.head(most).iter_rows(named=True)])
    if len(lines) and not first["cause"]:
        lines = lines.drop("abrupt")
        terminal.labelled(
            out, "", "A change whose range leaves out 0 is real, but may have been gradual."
        )
    terminal.table(out, lines, 44, ["before", "after"], indent=True)
    for side in ("before", "after"):
        if example := first[f"example_{side}"]:
            terminal.labelled(out, side.title(), clipped(" ".join(example.split()), 180))


def _line(row: Row) -> dict[str, str]:
    metric, source = row["metric"], row["data_source"]
    bounds = [row["low"], row["high"]]
    if amount(metric, 1).endswith("%"):
        bounds = [min(max(bound, -row["before"]), 1 - row["before"]) for bound in bounds]
    low, high = (("+" if bound >= 0 else "") + amount(metric, bound) for bound in bounds)
    return {
        "figure": label(metric) + (f" in {clipped(source, 20)}" if source else ""),
        "before": amount(metric, row["before"]),
        "after": amount(metric, row["after"]),
        "change (95% sure)": f"{low} to {high}",
        "abrupt": _abruptness(row["z"]),
    }


def _abruptness(z: float) -> str:
    """How surely a change beats the run's own trend. The interval says only how large it is."""
    if abs(z) >= PROVES:
        return "yes"
    return "probably" if abs(z) >= SUPPORTS else ""
