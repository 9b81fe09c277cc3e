"""Charts as Vega-Lite specifications. Their rows come from `_queries`, at a bounded size."""

from collections.abc import Callable
from typing import Any

import polars as pl

from rlgroup_frames._errors import RlgroupError, make_unknown_error
from rlgroup_frames._queries import Catalog, chart_rows, curves
from rlgroup_frames._secrets import mask_column
from rlgroup_frames._transforms.groups import SIGNALS
from rlgroup_frames._words import make_printable

Spec = dict[str, Any]
_MOST_SERIES = 6
# The colors differ in lightness too, so that they stay distinct in grayscale.
_SIGNAL_COLORS = ["#1b4f8a", "#e8913a", "#bfe0c4", "#9c5aa6", "#8d949c", "#2b2b2b"]
_LINE_COLORS = ["#1b4f8a", "#d9730d", "#2e8b57", "#9c5aa6", "#8d949c", "#2b2b2b"]
_STYLE = {
    "width": 380,
    "height": 210,
    "config": {
        "font": "Helvetica, Arial, sans-serif",
        "view": {"stroke": None},
        "title": {
            "anchor": "start",
            "fontSize": 14,
            "subtitleColor": "#555",
            "subtitleFontSize": 11,
        },
        "axis": {"labelFontSize": 11, "titleFontWeight": "normal", "gridColor": "#ececec"},
        "legend": {"orient": "bottom", "labelFontSize": 11, "columns": 3},
        "range": {"category": _LINE_COLORS},
    },
}
_STEP = {"field": "step", "type": "quantitative", "scale": {"zero": False, "nice": False}}
_STEP["axis"] = {"format": "d", "tickMinStep": 1, "grid": False}
_STEP_BANDS = {
    "field": "step",
    "type": "ordinal",
    "axis": {"labelAngle": 0, "labelOverlap": True, "labelSeparation": 6},
}


def build_chart(data: Catalog, name: str, by_source: bool = False) -> Spec:
    if name not in CHARTS:
        raise make_unknown_error("chart", name, CHARTS)
    if by_source and name not in _CURVES:
        raise RlgroupError(f"Only these charts split by data source: {', '.join(_CURVES)}.")
    if by_source and not chart_rows.has_sources(data):
        raise RlgroupError("The log names no data source. Map one with --column data_source=FIELD.")
    try:
        spec = _CURVES[name](data, by_source) if name in _CURVES else CHARTS[name](data)
    except _NoData as need:
        raise RlgroupError(f"The {name} chart needs {need}.") from None
    if name in _CURVES:
        spec = _mark_changes(data, spec)
    return _STYLE | {key: _escape(value) for key, value in spec.items()}


class _NoData(RlgroupError):
    """The message says what the chart needs."""


def _escape(value: Any) -> Any:
    """Escape the characters that XML forbids, since they make the SVG renderer abort."""
    if isinstance(value, dict):
        return {key: _escape(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_escape(inner) for inner in value]
    if isinstance(value, str):
        return make_printable(value).translate({0xFFFE: "\\ufffe", 0xFFFF: "\\uffff"})
    return value


def _mark_changes(data: Catalog, spec: Spec) -> Spec:
    """Add a dashed line at each of the first few abrupt changes."""
    rules = [
        {
            "transform": [{"sample": 1}],
            "mark": {"type": "rule", "strokeDash": [4, 3], "color": "#b3261e"},
            "encoding": {"x": {"datum": step, "type": "quantitative"}},
        }
        for step in curves.list_change_steps(data)[:_MOST_SERIES]
    ]
    if not rules:
        return spec
    layers = spec.pop("layer", None) or [{key: spec.pop(key) for key in ("mark", "encoding")}]
    spec["title"]["subtitle"] = [spec["title"]["subtitle"], "Red lines mark abrupt changes"]
    return spec | {"layer": layers + rules}


def _build_spec(title: str, subtitle: str, rows: pl.DataFrame, need: str, **parts: Any) -> Spec:
    if rows.is_empty():
        raise _NoData(need)
    rows = rows.with_columns(pl.col(pl.Float64).round_sig_figs(5))
    rows = rows.with_columns(pl.when(pl.col(pl.Float64).is_finite()).then(pl.col(pl.Float64)))
    return {
        "title": {"text": title, "subtitle": subtitle},
        "data": {"values": rows.to_dicts()},
        **parts,
    }


def _encode_number(field: str, title: str, **more: Any) -> Spec:
    return {"field": field, "type": "quantitative", "title": title, **more}


def _encode_lines(field: str, y: Spec, legend: bool = True) -> Spec:
    series = {"field": field, "type": "nominal", "title": None}
    encoding = {
        "x": _STEP,
        "y": y,
        "color": series | {"legend": {"symbolType": "stroke"} if legend else None},
        # With a legend of its own, a layered chart would name each series twice.
        "strokeDash": series | {"legend": None},
    }
    return {"mark": {"type": "line", "point": {"size": 12}}, "encoding": encoding}


def _list_line_keys(data: Catalog, by_source: bool) -> list[str]:
    """The columns that distinguish one line from another."""
    names = ["run_id"] if chart_rows.has_several_runs(data) else []
    return [*names, "data_source"] if by_source else names


def _plot_reward(data: Catalog, by_source: bool = False) -> Spec:
    names = [*_list_line_keys(data, by_source=True), "split"]
    series = mask_column(pl.concat_str(names, separator=" ", ignore_nulls=True)).str.slice(-40)
    rows = curves.load_rewards(data, 120, by_source).select(
        series.alias("series"), pl.exclude("run_id", "data_source", "split")
    )
    rows = rows.filter(pl.col("series").rank("dense") <= _MOST_SERIES)
    line = _encode_lines(
        "series",
        _encode_number("reward", "reward", scale={"zero": False}),
        rows["series"].n_unique() > 1,
    )
    band = {
        "x": _STEP,
        "y": _encode_number("low", "reward"),
        "y2": {"field": "high"},
        "color": line["encoding"]["color"],
    }
    layers = [{"mark": {"type": "area", "opacity": 0.13}, "encoding": band}, line]
    subtitle = "Mean, and one standard deviation"
    if by_source:
        layers, subtitle = [line], "The mean in each data source"
    elif rows["right"].count():
        right = {"x": _STEP, "y": _encode_number("right", "reward"), "detail": {"field": "series"}}
        layers.append({"mark": {"type": "line", "color": "#2e8b57"}, "encoding": right})
        subtitle += ". Green is the share of right answers"
    return _build_spec(
        "Reward by step", subtitle, rows.sort("series", "step"), "rewards", layer=layers
    )


def _plot_behaviors(data: Catalog, by_source: bool = False) -> Spec:
    top = curves.choose_top_behaviors(data, _MOST_SERIES)
    top = top.filter(pl.col("data_source").is_not_null() == by_source).head(_MOST_SERIES)
    prefixes = [
        mask_column(pl.col(name)).str.slice(-16) + ":" for name in _list_line_keys(data, by_source)
    ]
    behavior = pl.concat_str(*prefixes, pl.col("name").str.slice(0, 56), separator=" ")
    rows = curves.load_shares(data, top, 40).select(behavior.alias("behavior"), "step", "share")
    rows = rows.sort("behavior", "step")
    lines = _encode_lines(
        "behavior", _encode_number("share", "share of responses", axis={"format": ".0%"})
    )
    lines["encoding"]["color"] |= {
        "sort": top.select(behavior).to_series().to_list(),
        "legend": {"columns": 1, "labelLimit": 360},
    }
    return _build_spec("Behaviors by step", "The top-ranked behaviors", rows, "responses", **lines)


def _plot_signal(data: Catalog) -> Spec:
    rows = chart_rows.count_signals(data)
    used = sorted(set(rows["order"]))
    scale = {"domain": [SIGNALS[n] for n in used], "range": [_SIGNAL_COLORS[n] for n in used]}
    encoding = {
        "x": _STEP_BANDS,
        "y": _encode_number("groups", "share of groups", stack="normalize"),
        "color": {"field": "signal", "type": "nominal", "scale": scale, "title": None},
        "order": {"field": "order", "type": "quantitative"},
    }
    subtitle = "Only mixed groups (at the bottom) have rewards that differ"
    return _build_spec("Signal by step", subtitle, rows, "groups", mark="bar", encoding=encoding)


def _plot_pass_rates(data: Catalog) -> Spec:
    rows, parts = chart_rows.count_pass_rates(data)
    axis = {"format": ".0%", "labelAngle": 0, "labelOverlap": True}
    x = {"field": "pass_rate", "type": "ordinal", "title": "pass rate of the group", "axis": axis}
    x["scale"] = {
        "domain": sorted(
            {*(round(k / parts, 5) for k in range(parts + 1)), *rows["pass_rate"].round(5)}
        )
    }
    encoding = {"x": x, "y": _encode_number("groups", "groups", axis={"tickMinStep": 1})}
    mark = {"type": "bar", "color": _LINE_COLORS[0]}
    rows = rows.with_columns(pl.col("pass_rate").round(5))
    return _build_spec(
        "Pass rates",
        chart_rows.describe_success(data),
        rows,
        "rewards",
        mark=mark,
        encoding=encoding,
    )


def _plot_lengths(data: Catalog, by_source: bool = False) -> Spec:
    rows, unit = chart_rows.average_lengths(data, by_source)
    y = _encode_number("length", f"mean {unit}")
    if by_source:
        outcome = pl.concat_str(
            mask_column(pl.col("data_source")).str.slice(-32), "outcome", separator=" "
        )
        rows = rows.with_columns(outcome=outcome).drop("data_source")
        rows = rows.filter(pl.col("outcome").rank("dense") <= _MOST_SERIES)
    rows = rows.filter(pl.col("length").is_finite()).sort("outcome", "step")
    return _build_spec(
        "Length by outcome",
        chart_rows.describe_success(data),
        rows,
        "responses",
        **_encode_lines("outcome", y),
    )


def _plot_prompts(data: Catalog) -> Spec:
    rows, picked, total = chart_rows.track_prompts(data)
    legend = {"format": ".0%", "gradientLength": 140}
    encoding = {
        "x": _STEP_BANDS,
        "y": {
            "field": "prompt",
            "type": "ordinal",
            "title": "prompts, easiest first",
            "axis": {"labels": False, "ticks": False},
        },
        "color": _encode_number(
            "pass_rate", "pass rate", scale={"domain": [0, 1], "scheme": "cividis"}, legend=legend
        ),
        "tooltip": [{"field": "name", "type": "nominal"}, _encode_number("pass_rate", "pass rate")],
    }
    subtitle = f"The {picked} most used of {total:,} prompts"
    need = "prompts that were used twice"
    return _build_spec("Prompts by step", subtitle, rows, need, mark="rect", encoding=encoding)


def _plot_advantages(data: Catalog) -> Spec:
    rows, estimators = chart_rows.pair_advantages(data)
    kind = {"field": "agreement", "type": "nominal", "title": None}
    domain = {"domain": ["agrees", "differs"]}
    encoding = {
        "x": _encode_number("recomputed", "recomputed"),
        "y": _encode_number("logged", "logged"),
        "color": kind | {"scale": domain},
        "shape": kind | {"scale": domain | {"range": ["circle", "cross"]}},
    }
    subtitle = f"Logged, against recomputed with {', '.join(estimators)}"
    mark = {"type": "point", "filled": True, "size": 45}
    return _build_spec(
        "Advantages", subtitle, rows, "logged advantages", mark=mark, encoding=encoding
    )


def _plot_reward_factors(data: Catalog) -> Spec:
    rows, reason = chart_rows.label_factors(data)
    run = mask_column(pl.col("run_id")).str.slice(-16) + ": "
    label = run + pl.col("factor") if chart_rows.has_several_runs(data) else pl.col("factor")
    rows = rows.with_columns(factor=label).drop("run_id")
    y: Spec = {"field": "factor", "type": "nominal", "title": None, "sort": None}
    y["axis"] = {"labelLimit": 260}
    scale = {
        "domain": ["rewarded", "penalized", "unclear"],
        "range": [*_LINE_COLORS[:2], _LINE_COLORS[4]],
    }
    both = {"y": y, "color": {"field": "verdict", "type": "nominal", "title": None, "scale": scale}}
    title = "effect on the reward, among siblings"
    layers = [
        {"mark": {"type": "rule", "color": "#555"}, "encoding": {"x": {"datum": 0}}},
        {
            "mark": {"type": "rule", "strokeWidth": 2},
            "encoding": both | {"x": _encode_number("low", title), "x2": {"field": "high"}},
        },
        {
            "mark": {"type": "point", "filled": True, "size": 60, "opacity": 1},
            "encoding": both | {"x": _encode_number("effect", title)},
        },
    ]
    subtitle = "With the other factors held fixed, and 95% intervals"
    spec = _build_spec("What is rewarded", subtitle, rows, f"more data. {reason}", layer=layers)
    return spec | {"height": {"step": 20}}


# The line charts. They mark abrupt changes, and can split by data source.
_CURVES: dict[str, Callable[[Catalog, bool], Spec]] = {
    "reward": _plot_reward,
    "behaviors": _plot_behaviors,
    "lengths": _plot_lengths,
}
CHARTS: dict[str, Callable[[Catalog], Spec]] = {
    "reward": _plot_reward,
    "behaviors": _plot_behaviors,
    "signal": _plot_signal,
    "pass_rates": _plot_pass_rates,
    "lengths": _plot_lengths,
    "prompts": _plot_prompts,
    "advantages": _plot_advantages,
    "reward_factors": _plot_reward_factors,
}
