"""The curves of a run in the report, all on one step axis."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import polars as pl

from rlgroup_frames._queries import Catalog, curves
from rlgroup_frames._queries.groups import Row
from rlgroup_frames._queries.summary import RunSummary
from rlgroup_frames._report.line_chart import SHARES, Axis, Chart, Curve, Point, is_drawable
from rlgroup_frames._report.trends import format_name
from rlgroup_frames._transforms.frames import select_training

_MOST_BEHAVIORS, _MOST_SOURCES = 4, 12
# The points per curve: a budget for all runs together, and the bounds for one run.
_ALL_POINTS, _FEWEST_POINTS, _MOST_POINTS = 900, 20, 150
_METRICS = {
    "length": ("Length", "The mean length of a response, in {unit}"),
    "flat_share": ("Flat groups", "The share of groups whose rewards are all equal"),
}


@dataclass
class Timeline:
    # The main charts are drawn large.
    main: list[Chart] = field(default_factory=list)
    by_source: list[Chart] = field(default_factory=list)
    lesser: list[Chart] = field(default_factory=list)
    sources_left_out: int = 0


def draw_runs(data: Catalog, runs: list[RunSummary]) -> Iterator[Timeline]:
    """A timeline for each run. It is empty if the run has fewer than two steps."""
    most = max(_FEWEST_POINTS, min(_MOST_POINTS, _ALL_POINTS // max(1, len(runs))))
    is_overall = pl.col("data_source").is_null()
    rewards, by_source = (curves.load_rewards(data, most, apart) for apart in (False, True))
    behaviors = curves.choose_top_behaviors(data, _MOST_BEHAVIORS).filter(is_overall)
    shares = curves.load_shares(data, behaviors, most)
    figures = select_training(curves.load_metrics(data, list(_METRICS), most)).filter(is_overall)
    trainer, spans = curves.load_trainer_curves(data, most), curves.find_step_spans(data)
    for run in runs:
        line, name, sources = Timeline(), run.run_id, run.outline.sources
        if name in spans:
            # The outline has `right_share` only if it adds something to the reward.
            line.main += _draw_rewards(rewards.filter(run_id=name), bool(run.outline.right_share))
            line.main += _draw_behaviors(shares.filter(run_id=name))
            for source in sources[:_MOST_SOURCES]:
                rows = by_source.filter(run_id=name, data_source=source.data_source or "")
                line.by_source += _draw_rewards(rows, bool(source.right_share), source.data_source)
            line.sources_left_out = len(sources[_MOST_SOURCES:])
            line.lesser += _draw_metrics(
                figures.filter(run_id=name), curves.find_length_unit(data, name)
            )
            within = pl.col("step").is_between(*spans[name])
            line.lesser += _draw_trainer(trainer.filter(within, run_id=name))
        for n, chart in enumerate([*line.main, *line.by_source, *line.lesser]):
            chart.steps = Axis.span(spans[name], "steps")
            chart.changes = [(c.step, "" if n else c.what) for c in run.outline.changes]
        yield line


def _draw_rewards(
    frame: pl.DataFrame, with_right: bool, source: str | None = None
) -> Iterator[Chart]:
    rewards, right, where = [], [], f" in {source}" if source else ""
    for rows in _split(frame, "split"):
        about = {"split": rows[0]["split"], "source": source}
        split, dashes = (
            (" in validation", " dashed") if rows[0]["split"] == "validation" else ("", "")
        )
        if points := _list_points(rows, "reward"):
            rewards.append(Curve(f"reward{split}", points, f"c0{dashes}", about=about))
        if with_right and (points := _list_points(rows, "right")):
            about = about | {"answer": "right"}
            right.append(Curve(f"right answers{split}", points, f"c1{dashes}", about=about))
    is_share = all(0 <= y <= 1 for curve in rewards for _, y in curve.points)
    if rewards and right and is_share:
        note = "The mean reward, and the share of answers that match the reference"
        yield Chart(f"Reward and right answers{where}", note, rewards + right, values=Axis(0, 1))
        return
    if rewards:
        yield Chart(
            f"Reward{where}", "The mean by step", rewards, values=Axis(0, 1) if is_share else None
        )
    if right:
        note = "The share of answers that match the reference"
        yield Chart(f"Right answers{where}", note, right, values=SHARES)


def _draw_behaviors(frame: pl.DataFrame) -> Iterator[Chart]:
    found = [
        Curve(
            format_name(rows[0]),
            _list_points(rows, "share"),
            f"c{n + 2}",
            about={"behavior": rows[0]["name"]},
        )
        for n, rows in enumerate(_split(frame, "place"))
        if rows[0]["kind"] != "trait" or len({row["share"] for row in rows}) > 1
    ]
    if found:
        yield Chart(
            "Behaviors", "The share of responses that show each behavior", found, values=SHARES
        )


def _draw_metrics(frame: pl.DataFrame, unit: str) -> Iterator[Chart]:
    for rows in _split(frame, "metric"):
        title, note = _METRICS[rows[0]["metric"]]
        values = SHARES if rows[0]["metric"] == "flat_share" else None
        curve = Curve("", _list_points(rows, "value"), about={"split": rows[0]["split"]})
        yield Chart(title, note.format(unit=unit), [curve], values=values)


def _draw_trainer(frame: pl.DataFrame) -> Iterator[Chart]:
    for rows in _split(frame, "name"):
        points = _list_points(rows, "value")
        if len({value for _, value in points}) > 1:
            yield Chart(rows[0]["name"], "As logged by the trainer", [Curve("", points)])


def _split(frame: pl.DataFrame, column: str) -> list[list[Row]]:
    return list(frame.rows_by_key(column, named=True, include_key=True).values())


def _list_points(rows: list[Row], column: str) -> list[Point]:
    return [(row["step"], row[column]) for row in rows if is_drawable(row[column])]
