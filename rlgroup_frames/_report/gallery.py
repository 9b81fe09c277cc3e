"""The report's charts of all runs together, drawn from the rows that `Run.chart` has."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import polars as pl

from rlgroup_frames._errors import RlgroupError
from rlgroup_frames._queries import Catalog
from rlgroup_frames._report import charts
from rlgroup_frames._report.svg import SHARES, Axis, Plot, is_drawable
from rlgroup_frames._transforms.groups import SIGNALS

_SHADES = ["under 20%", "20 to 40%", "40 to 60%", "60 to 80%", "80% or more"]


def plots(data: Catalog) -> Iterator[Plot]:
    """Those that have more than one mark to show."""
    for name, draw in _DRAWINGS.items():
        try:
            spec = charts.CHARTS[name](data)
        except RlgroupError:
            continue
        rows = [row for row in spec["data"]["values"] if all(map(_is_usable, row.values()))]
        across = {"lengths": "step", "prompts": "prompt"}.get(name)
        if len({row[across] for row in rows} if across else rows) > 1:
            plot = Plot(spec["title"]["text"], spec["title"]["subtitle"], SHARES, None)
            draw(plot, pl.DataFrame(rows))
            yield plot


def _is_usable(value: str | float | None) -> bool:
    return isinstance(value, str) or is_drawable(value)


def _bands(plot: Plot, rows: pl.DataFrame) -> dict[int, int]:
    """Give the plot its step axis, and return where each step's band ends."""
    steps = sorted(set(rows["step"]))
    steps.append(steps[-1] + (steps[-1] - steps[-2] if len(steps) > 1 else 1))
    plot.x = Axis.spanning(steps, "steps")
    return dict(pairwise(steps))


def _signal(plot: Plot, rows: pl.DataFrame) -> None:
    ends, groups, plot.y = _bands(plot, rows), pl.col("groups"), SHARES
    rows = rows.with_columns(
        bottom=((groups.cum_sum() - groups) / groups.sum()).over("step"),
        top=(groups.cum_sum() / groups.sum()).over("step"),
    )
    for n, signal in enumerate(SIGNALS):
        if own := rows.filter(signal=signal).select("step", "bottom", "top").rows():
            boxes = [((step, bottom), (ends[step], top)) for step, bottom, top in own]
            plot.add_boxes(signal, f"c{[0, 2, 1, 3, 4, 5][n]}", boxes)


def _pass_rates(plot: Plot, rows: pl.DataFrame) -> None:
    half = 0.4 * min(0.2, *(b - a for a, b in pairwise(rows["pass_rate"])))
    plot.x, plot.x_title = Axis(-half, 1 + half, "share"), "pass rate of the group"
    plot.y = Axis.spanning([0, 5, *rows["groups"]])
    plot.add_boxes("groups", "c0", [((x - half, 0), (x + half, n)) for x, n in rows.iter_rows()])


def _lengths(plot: Plot, rows: pl.DataFrame) -> None:
    plot.x, plot.y = Axis.spanning(rows["step"], "steps"), Axis.spanning([0, *rows["length"]])
    for outcome, name, look in [("right", "succeeded", "c0"), ("wrong", "failed", "c2")]:
        if points := rows.filter(outcome=outcome).select("step", "length").rows():
            plot.add_curve(name, look, points, [])


def _prompts(plot: Plot, rows: pl.DataFrame) -> None:
    ends, height = _bands(plot, rows), 1 / max(rows["prompt"])
    plot.note += ". Each row is a prompt, easiest first, shaded by its pass rate"
    rows = rows.with_columns(shade=(pl.col("pass_rate") * 5).floor().clip(0, 4))
    for n, name in enumerate(_SHADES):
        cells = rows.filter(shade=n).select("step", 1 - pl.col("prompt") * height).rows()
        plot.add_boxes(name, f"shade{n}", [((x, y), (ends[x], y + height)) for x, y in cells])


def _advantages(plot: Plot, rows: pl.DataFrame) -> None:
    plot.x = plot.y = Axis.spanning([*rows["recomputed"], *rows["logged"]])
    plot.x_title = "recomputed"
    for agreement, look in {"agrees": "c0", "differs": "c2"}.items():
        if points := rows.filter(agreement=agreement).select("recomputed", "logged").rows():
            plot.add_dots(agreement, look, points)


_DRAWINGS: dict[str, Callable[[Plot, pl.DataFrame], None]] = {
    "signal": _signal,
    "pass_rates": _pass_rates,
    "lengths": _lengths,
    "prompts": _prompts,
    "advantages": _advantages,
}
