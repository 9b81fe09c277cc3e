"""The report's timelines: for each run, and each of its data sources, curves on one step axis."""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from rlgroup_frames._queries import Catalog, curves
from rlgroup_frames._queries.curves import Scope
from rlgroup_frames._queries.groups import Row
from rlgroup_frames._report.outline import Change
from rlgroup_frames._report.result import Result
from rlgroup_frames._report.svg import SHARES, Axis, Plot, Point, is_drawable
from rlgroup_frames._report.trends import label
from rlgroup_frames._transforms.frames import SOURCE_KEY, training

# A name, a look and points.
Curve = tuple[str, str, list[Point]]
MOST_BEHAVIORS = 4
# The points of one curve, summed over all timelines, and their bounds in each.
_ALL_POINTS, _FEWEST_POINTS, _MOST_POINTS = 2400, 20, 300
_FIGURES = {
    "length": ("Length", "The mean length of a response, in {unit}"),
    "flat_share": ("Flat groups", "The share of groups whose rewards are all equal"),
}


@dataclass
class Timeline:
    run_id: str
    data_source: str | None
    steps: Axis
    changes: list[Change]
    # The main plots are drawn large.
    main: list[Plot]
    lesser: list[Plot]


def timelines(data: Catalog, result: Result, wanted: list[Scope]) -> Iterator[Timeline]:
    """Those of the wanted ones that span more than one step."""
    most = max(_FEWEST_POINTS, min(_MOST_POINTS, _ALL_POINTS // max(1, len(wanted))))
    rewards = _by_scope(curves.rewards(data, most, False))
    rewards |= _by_scope(curves.rewards(data, most, True))
    shares = _by_scope(curves.shares(data, curves.leading_behaviors(data, MOST_BEHAVIORS), most))
    figures = _by_scope(curves.figures(data, list(_FIGURES), most))
    trainer = curves.trainer_curves(data, most).partition_by("run_id", as_dict=True)
    spans = curves.step_spans(data)
    changes = {run.run_id: run.outline.changes for run in result.runs}
    for scope in wanted:
        run, source = scope
        if run not in spans:
            continue
        line = Timeline(run, source, Axis.spanning(spans[run], "steps"), changes[run], [], [])
        unit = curves.length_unit(data, run)
        if scope in rewards:
            line.main += _reward_plots(line, rewards[scope])
        if scope in shares:
            taught = [
                (label(rows[0]), f"c{n + 2}", _points(rows, "share"))
                for n, rows in enumerate(_split(shares[scope], "place"))
                if rows[0]["kind"] != "trait" or len({row["share"] for row in rows}) > 1
            ]
            line.main += _plot(
                line, "Behaviors", "The share of responses with each", taught, SHARES
            )
        for rows in _split(training(figures[scope]), "metric") if scope in figures else []:
            title, note = _FIGURES[rows[0]["metric"]]
            y = SHARES if rows[0]["metric"] == "flat_share" else None
            curve = ("", "c0", _points(rows, "value"))
            line.lesser += _plot(line, title, note.format(unit=unit), [curve], y)
        for rows in _split(trainer[run,], "name") if (run,) in trainer else []:
            points = [p for p in _points(rows, "value") if spans[run][0] <= p[0] <= spans[run][1]]
            note = (
                "The trainer's own curve, for all sources" if source else "The trainer's own curve"
            )
            if len({value for _, value in points}) > 1:
                line.lesser += _plot(line, rows[0]["name"], note, [("", "c0", points)])
        if line.main or line.lesser:
            yield line


def _reward_plots(line: Timeline, frame: pl.DataFrame) -> list[Plot]:
    rewards, right = [], []
    for rows in _split(frame, "split"):
        held_out = rows[0]["split"] == "validation"
        where, dashes = (" in validation", " dashed") if held_out else ("", "")
        rewards.append((f"reward{where}", f"c0 wide{dashes}", _points(rows, "reward")))
        right.append((f"right answers{where}", f"c1{dashes}", _points(rows, "right")))
    has_answers = any(points for _, _, points in right)
    if has_answers and all(0 <= y <= 1 for _, _, points in rewards for _, y in points):
        note = "The mean reward, and the share of answers that match the reference"
        return _plot(line, "Reward and right answers", note, rewards + right, Axis(0, 1))
    note = "The share of answers that match the reference"
    return _plot(line, "Reward", "The mean", rewards) + _plot(
        line, "Right answers", note, right, SHARES
    )


def _plot(
    line: Timeline, title: str, note: str, found: list[Curve], y: Axis | None = None
) -> list[Plot]:
    """One plot, or none if there is no point to draw."""
    values = [value for _, _, points in found for _, value in points]
    plot = Plot(title, note, line.steps, y or Axis.spanning(values))
    # Cutting a smooth training curve where validation changed would draw a jump that is not there.
    breaks = [change.step for change in line.changes if change.split != "validation"]
    for name, look, points in found:
        if points:
            plot.add_curve(name, look, points, breaks)
    return [plot] if values else []


def _by_scope(frame: pl.DataFrame) -> dict[tuple[object, ...], pl.DataFrame]:
    return frame.partition_by(SOURCE_KEY, as_dict=True)


def _split(frame: pl.DataFrame, column: str) -> list[list[Row]]:
    return list(frame.rows_by_key(column, named=True, include_key=True).values())


def _points(rows: list[Row], column: str) -> list[Point]:
    return [(row["step"], row[column]) for row in rows if is_drawable(row[column])]
